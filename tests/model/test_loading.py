import json
import math

import pytest
import torch
from safetensors.torch import load_file, save_file

from kvbaton.checkpoint.files import Checkpoint
from kvbaton.errors import SetupError
from kvbaton.executor import weights
from kvbaton.models.config import ModelConfig
from kvbaton.models.memory_plan import plan_memory
from kvbaton.models.options import ModelOptions
from tests.support.real_model import REAL_MODEL
from tests.support.tiny_model import edit_json, load, save_model


def read(folder):
    return ModelConfig.read(Checkpoint(folder))


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"architectures": ["MambaForCausalLM"]}, "architecture MambaForCausalLM is not supported"),
        ({"architectures": None, "model_type": "gpt2"}, "architecture gpt2 is not supported"),
        ({"attention_bias": True}, "no tensor model.layers.0.self_attn.q_proj.bias"),
        ({"mlp_bias": True}, "mlp_bias = True is not supported"),
        ({"hidden_act": "gelu"}, "hidden_act = 'gelu' is not supported"),
        ({"quantization_config": {"bits": 4}}, "quantization_config"),
        ({"rope_scaling": {"type": "dynamic"}, "rope_parameters": None}, "rope type 'dynamic'"),
        ({"rope_parameters": {"rope_type": "longrope"}}, "rope type 'longrope'"),
        ({"hidden_size": None}, "hidden_size is missing"),
        ({"vocab_size": "many"}, "vocab_size"),
        ({"num_key_value_heads": 4}, "multiple of num_key_value_heads"),
        ({"intermediate_size": 99}, r"gate_proj.weight is \[100, 72\].*implies \[99, 72\]"),
        ({"num_hidden_layers": 3}, "no tensor model.layers.2"),
        ({"num_hidden_layers": 1}, "has the tensor model.layers.1"),
        ({"dtype": "float8_e4m3fn"}, "float8_e4m3fn is not supported"),
    ],
)
def test_an_unsupported_or_wrong_config_is_refused_by_name(tiny_copy, changes, cause):
    edit_json(tiny_copy / "config.json", **changes)
    with pytest.raises(SetupError, match=cause):
        load(tiny_copy)


def test_every_spelling_of_rope_means_the_same(tiny_copy):
    scaling = {"factor": 8, "original_max_position_embeddings": 64}
    configs = []
    for spelling in (
        {"rope_parameters": {"rope_type": "llama3", "rope_theta": 500000, **scaling}},
        {"rope_parameters": None, "rope_theta": 5e5, "rope_scaling": {"type": "llama3", **scaling}},
        {"rope_scaling": {"rope_type": "llama3", **scaling}},
    ):
        edit_json(tiny_copy / "config.json", **spelling)
        configs.append(read(tiny_copy).rope)
    assert [(rope.rope_type, rope.rope_theta) for rope in configs] == [("llama3", 5e5)] * 3
    assert len(set(configs)) == 1


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_files_saved_on_windows_give_the_same_model(tiny, tiny_copy, encoding):
    for path in tiny_copy.glob("*.json"):
        path.write_bytes(path.read_text().replace("\n", "\r\n").encode(encoding))
    assert load(tiny_copy).fingerprint == load(tiny).fingerprint


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("config.json", b'{"a": 1,}', "config.json is not valid JSON.*line 1"),
        ("config.json", b"[]", "must hold a JSON object"),
        ("config.json", b'{"\xe9": 1}', "not UTF-8"),
        ("config.json", None, "cannot read .*config.json"),
        ("tokenizer.json", None, "cannot read .*tokenizer.json"),
        ("model.safetensors", None, "model.safetensors is missing"),
        ("model.safetensors", b"version https://git-lfs", "cannot read the weights in"),
        ("model.safetensors.index.json", b'{"weight_map": []}', "weight_map"),
        ("model.safetensors.index.json", b'{"weight_map": {"a": "b.safetensors"}}', "b.safet"),
    ],
)
def test_a_damaged_folder_names_the_file(tiny_copy, name, content, cause):
    (tiny_copy / name).write_bytes(content) if content else (tiny_copy / name).unlink()
    with pytest.raises(SetupError, match=cause):
        load(tiny_copy)


def test_weights_that_give_nan_stop_start_up(tiny_copy):
    tensors = {k: v.clone() for k, v in load_file(tiny_copy / "model.safetensors").items()}
    tensors["model.norm.weight"][3] = math.nan
    save_file(tensors, tiny_copy / "model.safetensors")
    with pytest.raises(SetupError, match="not finite"):
        load(tiny_copy)


def test_a_stray_shard_and_old_rope_buffers_are_left_alone(tiny, tiny_copy):
    tensors = load_file(tiny / "model.safetensors")
    tensors["model.layers.0.self_attn.rotary_emb.inv_freq"] = torch.ones(12)
    save_file(tensors, tiny_copy / "part.safetensors")
    (tiny_copy / "model.safetensors").write_bytes(b"stale")
    index = {"weight_map": dict.fromkeys(tensors, "part.safetensors")}
    (tiny_copy / "model.safetensors.index.json").write_text(json.dumps(index))
    assert load(tiny_copy).fingerprint == load(tiny).fingerprint


def test_a_stored_copy_of_tied_embeddings_changes_nothing(tmp_path):
    expected = load(save_model(tmp_path, tie_word_embeddings=True)).fingerprint
    tensors = {k: v.clone() for k, v in load_file(tmp_path / "model.safetensors").items()}
    tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"].clone()
    save_file(tensors, tmp_path / "model.safetensors")
    assert load(tmp_path).fingerprint == expected


def test_loading_in_slices_gives_the_same_model(tiny, monkeypatch):
    whole = load(tiny).fingerprint
    monkeypatch.setattr(weights, "_SLICE_VALUES", 500)
    assert load(tiny).fingerprint == whole


@pytest.mark.parametrize(
    ("model", "cause"),
    [
        ("./nowhere", "nowhere is not a folder"),
        ("a/b/c", "a/b/c"),
        ("nobody/nothing", "cannot get the model nobody/nothing"),
    ],
)
def test_an_unknown_model_is_named(model, cause, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    with pytest.raises(SetupError, match=cause):
        Checkpoint.find(model)


def test_the_pool_fits_the_memory_or_the_message_says_why_not():
    config = ModelConfig.read(Checkpoint.find(REAL_MODEL))
    roomy = plan_memory(config, ModelOptions(), 8 << 30)
    assert (roomy.weight_bytes, roomy.block_bytes) == (2 * 134_515_008, 16 * 23040)
    assert (roomy.blocks, roomy.max_len) == (2048, 8192)
    tight = plan_memory(config, ModelOptions(), 900 << 20)
    assert 1024 <= tight.max_len == tight.blocks * 16 < 8192
    with pytest.raises(SetupError, match=r"not enough memory.*256 MiB of weights.*has 700 MiB"):
        plan_memory(config, ModelOptions(), 700 << 20)
    with pytest.raises(SetupError, match="1,000,000 tokens of KV"):
        plan_memory(config, ModelOptions(kv_cache_tokens=1_000_000), 8 << 30)
    with pytest.raises(SetupError, match="--max-model-len 9000 exceeds the model's 8192"):
        plan_memory(config, ModelOptions(max_model_len=9000), 8 << 30)


@pytest.mark.parametrize(
    ("options", "gpu", "cause"),
    [
        ({"activation_dtype": "float16"}, True, "needs float16 weights"),
        ({"activation_dtype": "float16", "dtype": "float16"}, False, "needs a GPU"),
        ({"dtype": "float32"}, True, "a GPU computes in 16 bits"),
        ({"kv_dtype": "float32"}, True, "a GPU computes in 16 bits"),
        ({"activation_dtype": "float32"}, True, "a GPU computes in 16 bits"),
        ({"activation_dtype": "bfloat16", "quantization": "int8"}, False, "--quantization int8"),
        ({"activation_dtype": "bfloat16", "dtype": "float16"}, False, "needs bfloat16 weights"),
    ],
)
def test_a_format_that_the_device_cannot_compute_is_refused(options, gpu, cause):
    config = ModelConfig.read(Checkpoint.find(REAL_MODEL))
    with pytest.raises(SetupError, match=cause):
        plan_memory(config, ModelOptions(**options), 80 << 30, gpu=gpu)
