"""A model that is saved in another form, which transformers reads as the same, is the same here."""

import copy
import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from kvbaton.errors import SetupError
from tests.support.families.qwen_hybrids import QWEN3_5, QWEN3_5_MOE, QWEN3_NEXT
from tests.support.tiny_model import edit_json, load, save_model
from tests.support.variants import LLAMA3, MIXTRAL, QWEN3_MOE, YARN

EMBEDDINGS = "model.embed_tokens.weight"
DELTA_NET = "model.layers.0.linear_attn"
DEFAULT_ROPE = {"rope_type": "default", "rope_theta": 10000.0}
LINEAR = DEFAULT_ROPE | {"rope_type": "linear", "factor": 2.0}
TIED = {"tie_word_embeddings": True}


def config(**changes):
    return lambda folder: edit_json(folder / "config.json", **changes)


def tensors(change):
    def rewrite(folder):
        path = folder / "model.safetensors"
        stored = {name: values.clone() for name, values in load_file(path).items()}
        save_file(change(stored), path, {"format": "pt"})

    return rewrite


def renamed(old, new):
    return tensors(lambda stored: {name.replace(old, new): v for name, v in stored.items()})


def extra(*names):
    return tensors(lambda stored: stored | {name: torch.ones(1, 72) for name in names})


def without(name):
    return tensors(lambda stored: {key: stored[key] for key in stored if key != name})


def changed(name, change):
    return tensors(lambda stored: stored | {name: change(stored[name]).contiguous()})


def fuse_experts(folder):
    model = AutoModelForCausalLM.from_pretrained(folder)
    model.save_pretrained(folder / "fused", save_original_format=False)
    (folder / "fused/model.safetensors").replace(folder / "model.safetensors")
    assert "model.layers.0.mlp.experts.gate_up_proj" in load_file(folder / "model.safetensors")


def leave_an_index_of_deleted_shards(folder):
    shards = dict.fromkeys(load_file(folder / "model.safetensors"), "model-1-of-2.safetensors")
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": shards}))


def leave_older_shards(folder):
    older = {name: values * 2 for name, values in load_file(folder / "model.safetensors").items()}
    older["v_head.weight"] = torch.ones(1)
    save_file(older, folder / "older.safetensors", {"format": "pt"})
    index = {"metadata": {}, "weight_map": dict.fromkeys(older, "older.safetensors")}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))


def named_in_config(name):
    def rewrite(folder):
        shutil.copy(folder / "model.safetensors", folder / "new.safetensors")
        shards = dict.fromkeys(load_file(folder / "new.safetensors"), "new.safetensors")
        index = json.dumps({"metadata": {}, "weight_map": shards})
        (folder / "new.safetensors.index.json").write_text(index)
        tensors(lambda stored: {key: values * 2 for key, values in stored.items()})(folder)
        config(transformers_weights=name)(folder)

    return rewrite


FORMS = {
    "older shards beside the single file": ({}, leave_older_shards),
    "a file that the config names": ({}, named_in_config("new.safetensors")),
    "an index that the config names": ({}, named_in_config("new.safetensors.index.json")),
    "attention's old buffers": (
        {},
        extra("model.layers.0.self_attn.masked_bias", "model.layers.0.self_attn.bias"),
    ),
    "tied, with a head of its own": ({}, config(**TIED)),
    "the base model's architecture": (TIED, config(architectures=["LlamaModel"])),
    "tied, stored as the head": (TIED, renamed(EMBEDDINGS, "lm_head.weight")),
    "no model. prefix": (TIED, renamed("model.", "")),
    "a value head and draft layers": ({}, extra("v_head.summary.weight", "model.mtp.0.fc.weight")),
    "rope's tables": ({}, extra("model.layers.1.self_attn.rotary_emb.cos_cached")),
    "fused experts, mixtral": (MIXTRAL, fuse_experts),
    "fused experts, qwen3": (QWEN3_MOE, fuse_experts),
    "mixtral's experts under mlp": (MIXTRAL, renamed("block_sparse_moe", "mlp")),
    "a stale index": ({}, leave_an_index_of_deleted_shards),
    "yarn, foreign settings": (
        {"family": "qwen3", "rope_parameters": YARN},
        config(rope_parameters=YARN | {"attn_factor": 0.87, "finetuned": True, "beta_fast": 0}),
    ),
    "another type's settings": (
        {"rope_parameters": LINEAR},
        config(rope_parameters=LINEAR | {"low_freq_factor": 9.0, "attention_factor": 2.0}),
    ),
    "a context written as a float": (
        {"rope_parameters": LLAMA3},
        config(rope_parameters=LLAMA3 | {"original_max_position_embeddings": 64.0}),
    ),
    "default rope with a factor": ({}, config(rope_parameters=DEFAULT_ROPE | {"factor": 4.0})),
    "dynamic rope": ({}, config(rope_parameters=LINEAR | {"rope_type": "dynamic"})),
    "swish": ({}, config(hidden_act="swish")),
    "llama's first spelling": ({}, config(architectures=["LLaMAForCausalLM"])),
    "a relative's architecture": ({}, config(architectures=["MistralForCausalLM"])),
    "qwen's switch in mistral": (
        {"family": "mistral", "sliding_window": 5},
        config(use_sliding_window=False),
    ),
}


@torch.no_grad()
def logits_of_transformers(folder):
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    return model(torch.arange(20)[None]).logits


@pytest.mark.parametrize("form", FORMS)
def test_the_form_changes_nothing(tmp_path, form):
    settings, rewrite = FORMS[form]
    original = save_model(tmp_path / "original", **copy.deepcopy(settings))
    rewrite(other := shutil.copytree(original, tmp_path / "other"))
    assert torch.equal(logits_of_transformers(other), logits_of_transformers(original))
    assert load(other).fingerprint == load(original).fingerprint


@pytest.mark.parametrize("settings", [QWEN3_5, QWEN3_5_MOE], ids=["dense", "moe"])
def test_qwen3_5_as_it_is_published_is_its_text_model(tmp_path, settings, caplog):
    expected = load(save_model(tmp_path, **settings)).fingerprint
    if "num_experts" in settings:
        fuse_experts(tmp_path)
    changed(f"{DELTA_NET}.A_log", torch.Tensor.float)(tmp_path)
    renamed("model.layers.", "model.language_model.layers.")(tmp_path)
    extra("model.visual.blocks.0.norm1.bias", "mtp.layers.0.mlp.gate.weight")(tmp_path)
    text = json.loads((tmp_path / "config.json").read_text())
    text |= {"attn_output_gate": True, "output_gate_type": "swish", "mlp_only_layers": []}
    wrapper = {
        "architectures": [
            text.pop("architectures")[0].replace("CausalLM", "ConditionalGeneration")
        ],
        "model_type": text["model_type"].removesuffix("_text"),
        "text_config": text,
        "vision_config": {"depth": 1},
    }
    (tmp_path / "config.json").write_text(json.dumps(wrapper))
    published = load(tmp_path).fingerprint
    assert (published.config, published.probe) == (expected.config, expected.probe)
    assert "ignoring" not in caplog.text


def test_float64_is_computed_in_float32(tmp_path):
    wide = save_model(tmp_path / "wide", dtype=torch.float64)
    narrow = save_model(tmp_path / "narrow", dtype=torch.float32)
    assert torch.equal(logits_of_transformers(wide), logits_of_transformers(narrow))
    assert load(wide).fingerprint.probe == load(narrow).fingerprint.probe


def test_a_head_that_differs_only_in_its_last_row_is_not_tied(tmp_path, caplog, monkeypatch):
    monkeypatch.setattr("kvbaton.executor.weights._SLICE_VALUES", 500)
    tied = load(save_model(tmp_path, **TIED)).fingerprint
    head = load_file(tmp_path / "model.safetensors")[EMBEDDINGS].clone()
    head[-1] += 1
    tensors(lambda stored: stored | {"lm_head.weight": head})(tmp_path)
    assert load(tmp_path).fingerprint.weights != tied.weights
    assert "lm_head.weight differs from model.embed_tokens.weight" in caplog.text


def test_what_is_ignored_is_named(tiny_copy, caplog):
    extra("score.weight")(tiny_copy)
    config(rope_parameters=YARN | {"attn_factor": 0.87})(tiny_copy)
    load(tiny_copy)
    assert "ignoring the tensor score.weight" in caplog.text
    assert "ignoring attn_factor" in caplog.text


@pytest.mark.parametrize(
    ("settings", "rewrites", "cause"),
    [
        ({}, [without(EMBEDDINGS)], "no tensor model.embed"),
        (TIED, [config(architectures=["LlamaModel"], tie_word_embeddings=False)], "no tensor lm_h"),
        ({}, [config(transformers_weights="../model.safetensors")], "transformers_weights"),
        ({}, [config(transformers_weights="adapter_model.bin")], "transformers_weights"),
        ({}, [config(transformers_weights=["a.safetensors"])], "transformers_weights"),
        ({}, [config(transformers_weights="a.safetensors")], "a.safetensors is missing"),
        ({}, [config(transformers_weights="a.safetensors.index.json")], "a.safetensors.index"),
        ({}, [extra("norm.weight")], "has both model.norm.weight and norm.weight"),
        ({}, [extra("lm_head.bias")], "has the tensor lm_head.bias"),
        ({}, [extra("model.layers.0.mlp.up_proj.lora_A.weight")], "has the tensor .*lora_A"),
        (TIED, [renamed("model.", ""), config(num_hidden_layers=1)], "has the tensor .*layers.1"),
        (QWEN3_5, [without(f"{DELTA_NET}.A_log")], "no tensor .*A_log"),
        (QWEN3_NEXT, [extra(f"{DELTA_NET}.A_log")], "has the tensor .*A_log"),
        (QWEN3_NEXT, [extra(f"{DELTA_NET}.dt_bias")], "has the tensor .*dt_bias"),
        (QWEN3_5, [extra(f"{DELTA_NET}.D")], r"has the tensor .*\.D,"),
        # MLX stores it so, and has then also added one to the norms' weights.
        (QWEN3_5, [changed(f"{DELTA_NET}.conv1d.weight", lambda w: w.mT)], "conv1d.weight is"),
        (MIXTRAL, [fuse_experts, config(intermediate_size=50)], r"is \[100, 72\].*\[50, 72\]"),
    ],
)
def test_no_form_hides_a_tensor_that_is_wrong(tmp_path, settings, rewrites, cause):
    save_model(tmp_path, **settings)
    for rewrite in rewrites:
        rewrite(tmp_path)
    with pytest.raises(SetupError, match=cause):
        load(tmp_path)
