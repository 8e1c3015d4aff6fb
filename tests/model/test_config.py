"""config.json means to us what it means to transformers, or is refused by name."""

import dataclasses
import json
import re

import pytest
import torch
from transformers import AutoConfig
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from kvbaton.checkpoint.files import Checkpoint
from kvbaton.errors import SetupError
from kvbaton.models.config import ModelConfig
from kvbaton.models.families import FAMILIES
from tests.support.tiny_model import auto_model, num_stored_values
from tests.support.variants import LLAMA3, LONGROPE, QWEN_WINDOW, YARN

REQUIRED = {
    "vocab_size": 300_000,  # above every family's default ids of special tokens
    "hidden_size": 4096,
    "intermediate_size": 512,
    "num_hidden_layers": 30,
    "num_attention_heads": 64,
}
SLIDING, FULL, LINEAR = "sliding_attention", "full_attention", "linear_attention"


@pytest.fixture
def read(tmp_path):
    def read(family, **settings):
        stored = {"model_type": family} | REQUIRED | settings
        (tmp_path / "config.json").write_text(json.dumps(stored))
        return ModelConfig.read(Checkpoint(tmp_path))

    return read


def modules_with(child, layers):
    """Finds transformers' modules that have this child, by the number of their layer."""
    return {
        index: module
        for index, layer in enumerate(layers)
        for module in layer.children()
        if hasattr(module, child)
    }


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        *((family, {}) for family in FAMILIES),
        *((family, {"use_sliding_window": True}) for family in ("qwen2", "qwen3", "qwen3_moe")),
        ("mistral", {"sliding_window": None}),
        ("qwen2", {"sliding_window": 100, "max_window_layers": 0, "num_key_value_heads": None}),
        ("qwen2", {"use_sliding_window": True, "sliding_window": None}),
        ("qwen3_moe", {"num_experts": 16, "decoder_sparse_step": 4, "mlp_only_layers": [7]}),
        ("qwen3_moe", {"num_local_experts": 16, "attention_bias": True}),
        ("qwen3_moe", {"num_experts": 0}),
        ("qwen3_5_text", {"full_attention_interval": 3, "attention_bias": True}),
        ("qwen3_5_text", {"full_attention_interval": 3, "layer_types": [FULL, LINEAR] * 15}),
        ("qwen3_next", {"num_experts": 16, "decoder_sparse_step": 4, "mlp_only_layers": [7]}),
    ],
    ids=str,
)
def test_what_is_left_out_has_the_default_of_transformers(read, tmp_path, family, settings):
    config, expected = read(family, **settings), AutoConfig.from_pretrained(tmp_path)
    with torch.device("meta"):
        model = auto_model().from_config(expected)
    architecture, layers = config.architecture, model.model.layers
    assert config.family.class_name == type(model).__name__
    assert config.context == expected.max_position_embeddings
    if ropes := getattr(expected, "rope_parameters", None):
        rope = ropes.get(FULL, ropes)
        assert config.rope.rope_theta == rope["rope_theta"]
        assert config.rope.factor == rope.get("factor", 1)
        if config.family.has_partial_rope:
            assert config.rope.partial_rotary_factor == rope.get("partial_rotary_factor", 1)
    epsilon_name = "rms_norm_eps" if hasattr(expected, "rms_norm_eps") else "layer_norm_epsilon"
    assert architecture.rms_norm_eps == getattr(expected, epsilon_name)
    assert config.graph.num_parameters == num_stored_values(model)
    window = getattr(expected, "sliding_window", None)
    attentions = modules_with("o_proj", layers)
    assert {i: architecture.windows[i] for i in attentions} == {
        i: getattr(attention, "sliding_window", window) for i, attention in attentions.items()
    }
    modules = [op.kv_scales.module for op in config.graph.cache_ops]  # an indexer has None
    assert [int(re.search(r"\d+", name)[0]) for name in modules if name] == list(attentions)
    if architecture.experts:
        assert architecture.experts.top_k == expected.num_experts_per_tok
        assert architecture.experts.renormalize == getattr(expected, "norm_topk_prob", True)
        assert architecture.experts.num_groups == getattr(expected, "n_group", 1)
        assert architecture.experts.top_groups == getattr(expected, "topk_group", 1)
        assert architecture.experts.scaling == getattr(expected, "routed_scaling_factor", 1)
        assert architecture.experts.layers == tuple(modules_with("experts", layers))


@pytest.mark.parametrize("family", FAMILIES)
def test_sizes_that_are_left_out_are_those_of_transformers(tmp_path, family):
    # GLM-4.5's default sizes give a head of 42 values, half of which are no whole pairs.
    (tmp_path / "config.json").write_text(json.dumps({"model_type": family, "head_dim": 64}))
    architecture = ModelConfig.read(Checkpoint(tmp_path)).architecture
    expected = AutoConfig.from_pretrained(tmp_path)
    names = [name for name in REQUIRED if hasattr(expected, name)]
    assert [getattr(architecture, name) for name in names] == [getattr(expected, n) for n in names]


@pytest.mark.parametrize(
    "rope",
    [
        {"type": "linear", "factor": 2},
        LLAMA3 | {"original_max_position_embeddings": 8192},
        {"type": "yarn", "factor": 4.0},
        YARN,
        YARN | {"factor": None},
        YARN | {"attention_factor": 0.9},
        YARN | {"mscale": 1.5, "mscale_all_dim": 0.7},
        YARN | {"mscale": 1.5},
        YARN | {"beta_fast": 16, "beta_slow": 2, "truncate": False},
        YARN | {"original_max_position_embeddings": 64},
        YARN | {"rope_theta": 10.0},
    ],
    ids=str,
)
def test_rope_is_that_of_transformers(read, tmp_path, rope):
    ours = read("qwen3", rope_theta=1e6, rope_scaling=rope).rope
    frequencies, scale = ROPE_INIT_FUNCTIONS[ours.rope_type](AutoConfig.from_pretrained(tmp_path))
    assert ours.frequencies(128) == pytest.approx(frequencies.tolist(), rel=2e-6)
    assert ours.scale == pytest.approx(scale)


@pytest.mark.parametrize("context", [64, 65])
@pytest.mark.parametrize(
    "settings", [{}, {"factor": 4.0}, {"factor": 0.5}, {"attention_factor": 0.9}], ids=str
)
def test_longrope_is_that_of_transformers_for_the_longest_sequence(
    read, tmp_path, settings, context
):
    ours = read("llama", head_dim=24, rope_scaling=LONGROPE | settings).for_context(context).rope
    theirs = AutoConfig.from_pretrained(tmp_path)
    frequencies, scale = ROPE_INIT_FUNCTIONS["longrope"](theirs, seq_len=context)
    assert ours.frequencies(24) == pytest.approx(frequencies.tolist(), rel=2e-6)
    assert ours.scale == pytest.approx(scale)


@pytest.fixture
def partial_llama(monkeypatch):
    family = dataclasses.replace(FAMILIES["llama"], has_partial_rope=True)
    monkeypatch.setitem(FAMILIES, "llama", family)


@pytest.mark.usefixtures("partial_llama")
@pytest.mark.parametrize(
    "settings",
    [
        {"partial_rotary_factor": 0.75, "rope_scaling": YARN},
        {"rope_scaling": YARN | {"partial_rotary_factor": 0.75}},
    ],
    ids=["beside", "within"],
)
def test_partial_rope_is_that_of_transformers(read, tmp_path, settings):
    ours = read("llama", **settings).rope
    frequencies, _ = ROPE_INIT_FUNCTIONS["yarn"](AutoConfig.from_pretrained(tmp_path))
    assert len(frequencies) == 24
    assert ours.frequencies(64) == pytest.approx(frequencies.tolist(), rel=2e-6)


@pytest.mark.usefixtures("partial_llama")
@pytest.mark.parametrize("factor", [0.3, 0.001, 0, 1.5, "half"])
def test_partial_rope_must_leave_whole_pairs_within_a_head(read, factor):
    with pytest.raises(SetupError, match="partial_rotary_factor"):
        read("llama", partial_rotary_factor=factor)


def test_yarn_added_to_a_saved_config_takes_effect_and_stretches_the_context(read):
    config = read(
        "qwen2",
        rope_parameters={"rope_type": "default", "rope_theta": 1e6},
        rope_scaling={"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32768},
    )
    assert (config.rope.rope_type, config.rope.rope_theta) == ("yarn", 1e6)
    assert config.context == 131072


def test_a_hybrid_family_with_only_attention_has_no_state_to_share_among_ranks(read):
    config = read("qwen3_5_text", full_attention_interval=1)
    assert config.graph.state_layout is None
    assert config.architecture.num_state_heads == 0


def test_a_window_as_long_as_the_context_is_no_window(read):
    assert read("mistral", sliding_window=131072) == read("mistral", sliding_window=None)
    assert read("llama", sliding_window=2048) == read("llama")


@pytest.mark.parametrize(
    ("family", "settings", "cause"),
    [
        ("qwen2_moe", {}, "architecture qwen2_moe is not supported"),
        ("deepseek_v4", {}, "architecture deepseek_v4 is not supported"),
        ("deepseek_v4", {"architectures": ["DeepseekV4ForCausalLM"]}, "V4ForCausalLM is not supp"),
        ("deepseek_v4", {"architectures": ["DeepseekV3ForCausalLM"]}, "model_type deepseek_v4"),
        ("qwen3", {"architectures": ["Qwen3ForTokenClassification"]}, "Classification is not supp"),
        ("gemma", {"architectures": ["LlamaForCausalLM"]}, "model_type gemma"),
        ("llama", {"sliding_window": 100}, "sliding_window is not supported for LlamaFor"),
        ("llama", {"is_causal": False}, "is_causal = False"),
        ("mistral", {"attention_bias": True}, "attention_bias = True"),
        ("mistral", {"sliding_window": 0}, "sliding_window"),
        ("mixtral", {"norm_topk_prob": False}, "norm_topk_prob = False"),
        ("mixtral", {"num_experts_per_tok": 9}, "num_experts_per_tok exceeds the 8"),
        ("qwen2", {"dual_chunk_attention_config": {"chunk_size": 9}}, "dual_chunk_attention"),
        ("qwen2", {"layer_types": [FULL]}, "layer_types must have num_hidden_layers"),
        ("qwen2", {"layer_types": [SLIDING] * 30}, "no sliding_window is in use"),
        ("qwen3", {"layer_types": ["linear_attention"] * 30}, "layer_types.*linear_attention"),
        ("qwen3_moe", QWEN_WINDOW | {"layer_types": [FULL, SLIDING] * 15}, "layer_types is not"),
        ("qwen3_moe", {"num_experts": 8, "num_local_experts": 9}, "num_local_experts differ"),
        ("qwen3_next", {"layer_types": [LINEAR] * 30}, "no full_attention in its layer_types"),
        ("qwen3_next", {"num_hidden_layers": 3}, "no full_attention in its layer_types"),
        ("qwen3_next", {"layer_types": [LINEAR, FULL]}, "layer_types must have num_hidden_layers"),
        ("qwen3_next", {"layer_types": [FULL, SLIDING] * 15}, "sliding_attention.*layer_types"),
        ("qwen3_next", {"full_attention_interval": 0}, "full_attention_interval"),
        ("qwen3_next", QWEN_WINDOW, "sliding_window is not supported for Qwen3Next"),
        ("qwen3_next", {"shared_expert_intermediate_size": 0}, "shared_expert_intermediate_size"),
        ("qwen3_5_text", {"linear_num_value_heads": 24}, "multiple of linear_num_key_heads"),
        ("qwen3_5_text", {"linear_conv_kernel_dim": 0}, "linear_conv_kernel_dim"),
        ("qwen3_5_text", {"attn_output_gate": False}, "attn_output_gate = False"),
        ("qwen3_5_text", {"output_gate_type": "sigmoid"}, "output_gate_type = 'sigmoid'"),
        ("qwen3_5_moe_text", {"norm_topk_prob": False}, "norm_topk_prob = False"),
        ("qwen3_5_moe_text", {"mlp_only_layers": [0]}, "mlp_only_layers"),
        ("qwen3", {"rope_parameters": {FULL: YARN}}, "full_attention is not supported"),
        ("qwen3", {"rope_scaling": YARN | {"llama_4_scaling_beta": 0.1}}, "llama_4_scaling_beta"),
        ("qwen3", {"rope_scaling": YARN | {"partial_rotary_factor": 0.5}}, "partial_rotary_factor"),
        ("llama", {"partial_rotary_factor": 0.5}, "partial_rotary_factor is not supported for Ll"),
        ("qwen3", {"rope_scaling": YARN | {"beta_slow": 99}}, "beta_fast"),
        ("qwen3", {"rope_scaling": {"factor": 2.0}}, "factor is not supported with.*'default'"),
        ("qwen3", {"rope_scaling": LONGROPE}, "a long_factor of 64 numbers each"),
        ("qwen3", {"rope_scaling": LONGROPE | {"long_factor": [0] * 64}}, "> 0.*long_factor"),
        ("qwen3", {"rope_scaling": LONGROPE, "original_max_position_embeddings": 1}, "exceed 1"),
        ("qwen3", {"rope_scaling": {"type": "su"}}, "rope type 'su' is not supported"),
        ("qwen3", {"rope_scaling": {"type": "linear"}}, "needs a factor"),
    ],
)
def test_a_setting_that_the_decoder_lacks_is_refused_by_name(read, family, settings, cause):
    with pytest.raises(SetupError, match=cause):
        read(family, **settings)
