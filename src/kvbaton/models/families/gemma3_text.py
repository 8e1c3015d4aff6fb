"""Gemma 3: a norm before and after each block, GeGLU, and five window layers to each full one."""

import math
from typing import Annotated

from msgspec import Meta

from kvbaton.kernels.ops import GEGLU
from kvbaton.models.architecture import Architecture, ConfigReader, FamilySettings
from kvbaton.models.families import llama
from kvbaton.models.family import Family
from kvbaton.models.fields import Positive, Settings, Size, field, without_nulls
from kvbaton.models.layers import Builder
from kvbaton.models.layers.basic import Normed
from kvbaton.models.rope import Rope
from kvbaton.models.symbols import Activation

_SLIDING, _FULL = "sliding_attention", "full_attention"
_NORM_OFFSET = 1.0  # a norm multiplies by one plus its stored weights


class GemmaSettings(FamilySettings, frozen=True):
    layer_types: tuple[str, ...]  # they choose the rope, even if a window spans the context
    rope_local_base_freq: Annotated[float, Meta(gt=1)] = 10000.0  # rope_theta of window layers
    query_pre_attn_scalar: Positive = 256.0


def forward(model: Builder) -> None:
    settings = model.family_settings(GemmaSettings)
    scale = math.sqrt(model.architecture.hidden_size)
    hidden = model.embedding("model.embed_tokens", scale=scale, replicated=True)
    cos_sin = {
        _FULL: model.rotary_table(),
        _SLIDING: model.rotary_table(Rope.plain(settings.rope_local_base_freq)),
    }
    for layer in model.layers("model.layers"):
        self_attention(layer, hidden, cos_sin[settings.layer_types[layer.index]])
        mlp(layer, hidden)
    model.lm_head(norm(model, hidden, "model.norm"), "lm_head")


def self_attention(layer: Builder, hidden: Activation, cos_sin: Activation) -> None:
    x = norm(layer, hidden, "input_layernorm")
    heads = layer.attention(
        layer.qkv_linear(x, *llama.QKV, bias=layer.architecture.qkv_bias),
        cos_sin,
        query_norm=layer.head_norm("self_attn.q_norm", offset=_NORM_OFFSET),
        key_norm=layer.head_norm("self_attn.k_norm", offset=_NORM_OFFSET),
        scale=layer.family_settings(GemmaSettings).query_pre_attn_scalar ** -0.5,
    )
    branch = layer.branch_linear(heads, "self_attn.o_proj", bias=layer.architecture.output_bias)
    layer.add_norm(norm(layer, branch, "post_attention_layernorm"), add_to=hidden)


def mlp(layer: Builder, hidden: Activation) -> None:
    size = layer.architecture.intermediate_size
    x = norm(layer, hidden, "pre_feedforward_layernorm")
    gated = layer.swiglu_linear(x, "mlp.gate_proj", "mlp.up_proj", size=size, glu=GEGLU)
    branch = layer.branch_linear(gated, "mlp.down_proj")
    layer.add_norm(norm(layer, branch, "post_feedforward_layernorm"), add_to=hidden)


def norm(layer: Builder, x: Activation, name: str) -> Normed:
    return layer.rms_norm(x, name, offset=_NORM_OFFSET)


def normalize(settings: Settings) -> Settings:
    """transformers 5 has rope_parameters for each layer type. This returns to the older names."""
    period = field(settings, "sliding_window_pattern", Size)
    layers = range(1, field(settings, "num_hidden_layers", Size) + 1)
    layer_types = [_FULL if number % period == 0 else _SLIDING for number in layers]
    settings = {"layer_types": layer_types} | settings
    by_type = without_nulls(field(settings, "rope_parameters", dict[str, Settings | None], {}))
    local = without_nulls(by_type.get(_SLIDING, {}))
    if "rope_theta" in local:
        settings["rope_local_base_freq"] = local.pop("rope_theta")
    if local not in ({}, {"rope_type": "default"}):
        raise ValueError(f"rope_parameters: {local} is not supported for {_SLIDING}")
    return settings | {"rope_parameters": by_type.get(_FULL, {})}


def read_architecture(config: ConfigReader) -> Architecture:
    bias = config.get("attention_bias", bool, False)
    windows = config.sliding_windows(follows_layer_types=True)
    return config.architecture(
        windows=windows, qkv_bias=bias, output_bias=bias, family_settings=GemmaSettings
    )


FAMILY = Family(
    class_name="Gemma3ForCausalLM",
    defaults={
        "vocab_size": 262208,
        "hidden_size": 2304,
        "intermediate_size": 9216,
        "num_hidden_layers": 26,
        "num_attention_heads": 8,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "max_position_embeddings": 131072,
        "rope_theta": 1e6,
        "sliding_window": 4096,
        "sliding_window_pattern": 6,
        "tie_word_embeddings": True,
    },
    fixed={
        "hidden_activation": "gelu_pytorch_tanh",
        "attn_logit_softcapping": None,
        "final_logit_softcapping": None,
        "use_bidirectional_attention": False,
    },
    ignored=("hidden_act", "use_sliding_window"),
    normalize=normalize,
    read_architecture=read_architecture,
    forward=forward,
)
