"""Nemotron-H, Nemotron Nano v2 and Nemotron 3: Mamba-2, attention without rope, squared ReLU.

Each layer has just one mixer: Mamba-2, attention, an MLP or a mixture of experts.
"""

import math
from typing import Annotated, Literal

import msgspec
from msgspec import Meta

from kvbaton.kernels.recurrent_ops import StateHead
from kvbaton.models.architecture import (
    ATTENTION,
    RECURRENT,
    Architecture,
    ConfigReader,
    Experts,
    FamilySettings,
)
from kvbaton.models.families import deepseek_v3
from kvbaton.models.family import Family
from kvbaton.models.fields import Settings, Size, field
from kvbaton.models.layers import Builder
from kvbaton.models.layers.basic import Normed
from kvbaton.models.symbols import Activation

_LAYER_TYPES_BY_LETTER = {"M": RECURRENT, "*": ATTENTION, "-": "mlp", "E": "moe"}
_OLDER_LAYER_TYPES = {"mamba": RECURRENT, "attention": ATTENTION}
# Each of these prevails over today's name, as in transformers.
_OLDER_NAMES = {
    "mamba_n_groups": "n_groups",
    "mamba_d_conv": "conv_kernel",
    "mamba_dt_limit": "time_step_limit",
    "mamba_conv_bias": "use_conv_bias",
    "num_local_experts": "n_routed_experts",
    "layer_types": "layers_block_type",
}
_TAGGED_INFINITY = {"__float__": "Infinity"}  # how transformers writes it in JSON
_LARGEST_FLOAT32 = 3.4028234663852886e38


class NemotronSettings(FamilySettings, frozen=True):
    layers_block_type: tuple[Literal["linear_attention", "full_attention", "mlp", "moe"], ...]
    ssm_state_size: Size
    mamba_num_heads: Size
    mamba_head_dim: Size
    conv_kernel: Size
    use_conv_bias: bool
    time_step_limit: tuple[float, float]
    moe_latent_size: Size | None = None


def forward(model: Builder) -> None:
    mixers = {RECURRENT: mamba, ATTENTION: self_attention, "mlp": mlp, "moe": sparse_moe}
    layer_types = model.family_settings(NemotronSettings).layers_block_type
    hidden = model.embedding("backbone.embeddings")
    for layer in model.layers("backbone.layers"):
        mixer = mixers[layer_types[layer.index]]
        mixer(layer, layer.rms_norm(hidden, "norm"), hidden)
    model.lm_head(model.rms_norm(hidden, "backbone.norm_f"), "lm_head")


def mamba(layer: Builder, x: Normed, hidden: Activation) -> None:
    settings = layer.family_settings(NemotronSettings)
    group = StateHead(
        key_dim=settings.ssm_state_size,
        value_dim=settings.mamba_head_dim,
        num_value_heads=settings.mamba_num_heads // layer.architecture.num_state_heads,
        conv_size=settings.conv_kernel,
    )
    min_dt, max_dt = settings.time_step_limit
    heads = layer.mamba2(
        x, "mixer", group, conv_bias=settings.use_conv_bias, min_dt=min_dt, max_dt=max_dt
    )
    layer.linear(heads, "mixer.out_proj", add_to=hidden)


def self_attention(layer: Builder, x: Normed, hidden: Activation) -> None:
    qkv = layer.qkv_linear(x, "mixer.q_proj", "mixer.k_proj", "mixer.v_proj")
    heads = layer.attention(qkv, cos_sin=None, name="mixer")
    layer.linear(heads, "mixer.o_proj", add_to=hidden)


def mlp(layer: Builder, x: Normed, hidden: Activation) -> None:
    inner = layer.squared_relu_linear(x, "mixer.up_proj", size=layer.architecture.intermediate_size)
    layer.linear(inner, "mixer.down_proj", add_to=hidden)


def sparse_moe(layer: Builder, x: Normed, hidden: Activation) -> None:
    """Latent experts work in a narrower space. The router and the shared expert never do."""
    experts = layer.architecture.experts
    assert experts
    shared = layer.squared_relu_linear(x, "mixer.shared_experts.up_proj", size=experts.shared_size)
    router_logits = layer.router(x, "mixer.gate", experts)

    def routed_experts(inputs: Normed | Activation, add_to: Activation | None = None) -> Activation:
        return layer.squared_relu_experts(
            inputs,
            router_logits,
            experts,
            up="mixer.experts.{}.up_proj",
            down="mixer.experts.{}.down_proj",
            correction_bias=layer.vector("mixer.gate.e_score_correction_bias", experts.num_experts),
            add_to=add_to,
        )

    if latent_size := layer.family_settings(NemotronSettings).moe_latent_size:
        latent = layer.latent_linear(x, "mixer.fc1_latent_proj", size=latent_size)
        layer.linear(routed_experts(latent), "mixer.fc2_latent_proj", add_to=hidden)
    else:
        routed_experts(x, add_to=hidden)
    layer.linear(shared, "mixer.shared_experts.down_proj", add_to=hidden)


def normalize(given: Settings) -> Settings:
    """The layers' types decide their number, whatever `num_hidden_layers` says."""
    settings = given | {
        name: given[older] for older, name in _OLDER_NAMES.items() if older in given
    }
    layer_types = _read_layer_types(settings)
    return settings | {
        "layers_block_type": layer_types,
        "num_hidden_layers": len(layer_types),
        "rms_norm_eps": field(settings, "layer_norm_epsilon", Annotated[float, Meta(ge=0)]),
        "time_step_limit": _read_time_step_limit(settings),
    }


def _read_layer_types(settings: Settings) -> list[str]:
    if "layers_block_type" in settings:
        names = field(settings, "layers_block_type", list[str])
        return [_OLDER_LAYER_TYPES.get(name, name) for name in names]
    pattern = field(settings, "hybrid_override_pattern", str)
    for letter in pattern:
        if letter not in _LAYER_TYPES_BY_LETTER:
            raise ValueError(f"the layer {letter!r} in hybrid_override_pattern is not supported")
    return [_LAYER_TYPES_BY_LETTER[letter] for letter in pattern]


def _read_time_step_limit(settings: Settings) -> tuple[float, float]:
    """Checkpoints have three spellings for no upper limit, and all give one fingerprint."""
    given = field(settings, "time_step_limit", list)
    untagged = [math.inf if limit == _TAGGED_INFINITY else limit for limit in given]
    lower, upper = field({"time_step_limit": untagged}, "time_step_limit", tuple[float, float])
    if not 0 <= lower <= upper or lower > _LARGEST_FLOAT32:
        raise ValueError("time_step_limit must be a finite lower limit and an upper one, from 0 up")
    return lower, math.inf if upper > _LARGEST_FLOAT32 else upper


def _read_experts(config: ConfigReader, layer_types: list[str]) -> Experts | None:
    layers = [index for index, layer_type in enumerate(layer_types) if layer_type == "moe"]
    experts = deepseek_v3.read_experts(config, layers)
    if experts is None:
        return None
    if config.get("n_shared_experts", Size) != 1:
        raise ValueError("n_shared_experts other than 1 is not supported")
    shared_size = config.get("moe_shared_expert_intermediate_size", Size)
    return msgspec.structs.replace(experts, shared_size=shared_size)


def read_architecture(config: ConfigReader) -> Architecture:
    layer_types = config.get("layers_block_type", list[str])
    num_groups = config.get("n_groups", Size)
    if config.get("mamba_num_heads", Size) % num_groups:
        raise ValueError("mamba_num_heads must be a multiple of n_groups")
    return config.hybrid_architecture(
        layer_types,
        num_state_heads=num_groups,
        experts=_read_experts(config, layer_types),
        family_settings=NemotronSettings,
    )


FAMILY = Family(
    class_name="NemotronHForCausalLM",
    defaults={
        "vocab_size": 131072,
        "hidden_size": 4096,
        "intermediate_size": 21504,
        "hybrid_override_pattern": "ME*-",
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
        "head_dim": 128,
        "max_position_embeddings": 4096,
        "layer_norm_epsilon": 1e-5,
        "ssm_state_size": 128,
        "mamba_num_heads": 128,
        "mamba_head_dim": 64,
        "n_groups": 8,
        "conv_kernel": 4,
        "use_conv_bias": True,
        "time_step_limit": [0.0, math.inf],
        "moe_intermediate_size": 7688,
        "moe_shared_expert_intermediate_size": 7688,
        "n_routed_experts": 8,
        "n_shared_experts": 1,
        "num_experts_per_tok": 2,
        "n_group": 1,
        "topk_group": 1,
        "norm_topk_prob": True,
        "routed_scaling_factor": 1.0,
    },
    fixed={
        "mlp_hidden_act": "relu2",
        "mamba_hidden_act": "silu",
        "attention_bias": False,
        "use_bias": False,
        "mamba_proj_bias": False,
        "block_configs": None,  # sizes that differ from layer to layer
    },
    # Published checkpoints state some of these, although no layer has rope.
    ignored=("rope_theta", "rope_scaling", "rope_parameters", "partial_rotary_factor"),
    normalize=normalize,
    read_architecture=read_architecture,
    forward=forward,
)
