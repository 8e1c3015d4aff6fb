"""Nemotron's config.json and tensors, in each of the forms in which they are published."""

import json
import math

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM

from kvbaton.checkpoint.files import Checkpoint
from kvbaton.errors import SetupError
from kvbaton.models.config import ModelConfig
from tests.support.families.nemotron import LATENT_EXPERTS
from tests.support.tiny_model import edit_json, load, num_stored_values, save_model


@pytest.fixture
def read(tmp_path):
    def read(**settings):
        (tmp_path / "config.json").write_text(json.dumps({"model_type": "nemotron_h"} | settings))
        return ModelConfig.read(Checkpoint(tmp_path))

    return read


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"hybrid_override_pattern": "M-M*-", "num_hidden_layers": 9, "rms_norm_eps": 0.5},
        {"layers_block_type": ["mamba", "attention", "moe"], "hybrid_override_pattern": "M*"},
        {"layer_types": ["full_attention", "moe"], "num_local_experts": 5, "moe_latent_size": 64},
        {"mamba_n_groups": 4, "mamba_d_conv": 2, "mamba_conv_bias": False, "conv_kernel": 3},
        {"mamba_dt_limit": [0.1, 2.0]},
    ],
    ids=str,
)
def test_a_config_means_what_it_means_to_transformers(read, tmp_path, settings):
    config, expected = read(**settings), AutoConfig.from_pretrained(tmp_path)
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(expected)
    architecture, own = config.architecture, config.architecture.family_settings
    assert config.family.class_name == type(model).__name__
    assert config.context == expected.max_position_embeddings
    assert config.graph.num_parameters == num_stored_values(model)
    assert architecture.rms_norm_eps == expected.layer_norm_epsilon
    assert own.layers_block_type == tuple(layer.block_type for layer in model.model.layers)
    assert own.time_step_limit == tuple(expected.time_step_limit)
    if experts := architecture.experts:
        assert experts.top_k == expected.num_experts_per_tok
        assert experts.renormalize == expected.norm_topk_prob
        assert (experts.num_groups, experts.top_groups) == (expected.n_group, expected.topk_group)
        assert experts.scaling == expected.routed_scaling_factor


@pytest.mark.parametrize(
    "settings",
    [
        {"time_step_limit": [0, math.inf]},
        {"time_step_limit": [0.0, 1e308]},
        {"time_step_limit": [0.0, {"__float__": "Infinity"}]},
        {"rope_theta": 500, "partial_rotary_factor": 0.5},
        {"num_nextn_predict_layers": 1, "mtp_hybrid_override_pattern": "*E"},
        {"moe_latent_size": None, "sliding_window": None},
    ],
    ids=str,
)
def test_these_are_the_defaults_in_other_words(read, settings):
    assert read(**settings) == read()


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"mlp_hidden_act": "silu"}, "mlp_hidden_act"),
        ({"mamba_hidden_act": "relu"}, "mamba_hidden_act"),
        ({"mlp_bias": True}, "mlp_bias"),
        ({"use_bias": True}, "use_bias"),
        ({"mamba_proj_bias": True}, "mamba_proj_bias"),
        ({"attention_bias": True}, "attention_bias"),
        ({"sliding_window": 100}, "sliding_window"),
        ({"n_shared_experts": 2}, "n_shared_experts"),
        ({"block_configs": [{"block_type": "moe"}]}, "block_configs"),
        ({"hybrid_override_pattern": "M*|M"}, r"'\|' in hybrid_override_pattern"),
        ({"hybrid_override_pattern": "M-"}, "no full_attention"),
        ({"layers_block_type": ["attention", "conv"]}, "'conv'.*layers_block_type"),
        ({"n_groups": 3}, "multiple of n_groups"),
        ({"conv_kernel": 0}, "conv_kernel"),
        ({"moe_latent_size": 0}, "moe_latent_size"),
        ({"layer_norm_epsilon": -1}, "layer_norm_epsilon"),
        ({"time_step_limit": [2.0, 1.0]}, "time_step_limit"),
        ({"time_step_limit": [0.0, math.nan]}, "time_step_limit"),
        ({"time_step_limit": [0.0]}, "time_step_limit"),
    ],
    ids=str,
)
def test_what_is_not_implemented_or_makes_no_sense_is_refused_by_name(read, settings, cause):
    with pytest.raises(SetupError, match=cause):
        read(**settings)


def test_the_published_tensors_and_those_in_transformers_memory_are_one_model(tmp_path, caplog):
    published = save_model(tmp_path / "published", **LATENT_EXPERTS)
    fused = save_model(tmp_path / "fused", **LATENT_EXPERTS)
    model = AutoModelForCausalLM.from_pretrained(published, dtype=torch.bfloat16)
    model.save_pretrained(fused, save_original_format=False)
    assert "model.layers.1.mixer.experts.up_proj" in load_file(fused / "model.safetensors")

    path = published / "model.safetensors"
    tensors = {name: each.clone() for name, each in load_file(path).items()}
    assert "backbone.layers.1.mixer.experts.0.up_proj.weight" in tensors
    save_file(tensors | {"mtp.layers.0.mixer.q_proj.weight": torch.ones(1, 72)}, path)
    ours, theirs = load(published).fingerprint, load(fused).fingerprint
    assert (ours.config, ours.probe) == (theirs.config, theirs.probe)
    assert "ignoring" not in caplog.text

    edit_json(published / "config.json", layers_block_type=["mamba", "moe", "attention"])
    with pytest.raises(SetupError, match=r"has the tensor backbone\.layers\.3"):
        load(published)
