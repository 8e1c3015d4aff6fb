"""Qwen3-Next: three gated delta nets to each gated attention, and experts with a shared one."""

from typing import Literal

import msgspec

from kvbaton.kernels.recurrent_ops import StateHead
from kvbaton.models.architecture import (
    ATTENTION,
    RECURRENT,
    Architecture,
    ConfigReader,
    Experts,
    FamilySettings,
)
from kvbaton.models.families import llama, qwen3_moe
from kvbaton.models.family import Family
from kvbaton.models.fields import Settings, Size, field
from kvbaton.models.layers import Builder
from kvbaton.models.layers.basic import Normed
from kvbaton.models.symbols import Activation

_NORM_OFFSET = 1.0  # every norm but the delta net's multiplies by one plus its stored weights


class DeltaNetSettings(FamilySettings, frozen=True):
    layer_types: tuple[Literal["full_attention", "linear_attention"], ...]
    linear_num_key_heads: Size
    linear_num_value_heads: Size
    linear_key_head_dim: Size
    linear_value_head_dim: Size
    linear_conv_kernel_dim: Size

    def __post_init__(self) -> None:
        if self.linear_num_value_heads % self.linear_num_key_heads:
            raise ValueError("linear_num_value_heads must be a multiple of linear_num_key_heads")

    @property
    def state_head(self) -> StateHead:
        return StateHead(
            key_dim=self.linear_key_head_dim,
            value_dim=self.linear_value_head_dim,
            num_value_heads=self.linear_num_value_heads // self.linear_num_key_heads,
            conv_size=self.linear_conv_kernel_dim,
        )


def forward(model: Builder, *, interleaved: bool = True) -> None:
    """`interleaved` says how the delta nets' projections are stored; see `gated_delta_net`."""
    settings = model.family_settings(DeltaNetSettings)
    experts = model.architecture.experts
    hidden = model.embedding("model.embed_tokens")
    cos_sin = model.rotary_table()
    for layer in model.layers("model.layers"):
        if settings.layer_types[layer.index] == ATTENTION:
            self_attention(layer, hidden, cos_sin)
        else:
            linear_attention(layer, hidden, settings.state_head, interleaved=interleaved)
        if experts and layer.index in experts.layers:
            sparse_moe(layer, hidden, experts)
        else:
            mlp(layer, hidden)
    model.lm_head(norm(model, hidden, "model.norm"), "lm_head")


def self_attention(layer: Builder, hidden: Activation, cos_sin: Activation) -> None:
    x = norm(layer, hidden, "input_layernorm")
    qkv, gates = layer.gated_qkv_linear(x, *llama.QKV, bias=layer.architecture.qkv_bias)
    query_norm = layer.head_norm("self_attn.q_norm", offset=_NORM_OFFSET)
    key_norm = layer.head_norm("self_attn.k_norm", offset=_NORM_OFFSET)
    heads = layer.attention(qkv, cos_sin, query_norm=query_norm, key_norm=key_norm)
    layer.sigmoid_gate(heads, gates)
    layer.linear(heads, "self_attn.o_proj", bias=layer.architecture.output_bias, add_to=hidden)


def linear_attention(
    layer: Builder, hidden: Activation, head: StateHead, *, interleaved: bool
) -> None:
    x = norm(layer, hidden, "input_layernorm")
    heads = layer.gated_delta_net(x, "linear_attn", head, interleaved=interleaved)
    layer.linear(heads, "linear_attn.out_proj", add_to=hidden)


def mlp(layer: Builder, hidden: Activation) -> None:
    size = layer.architecture.intermediate_size
    x = norm(layer, hidden, "post_attention_layernorm")
    gated = layer.swiglu_linear(x, "mlp.gate_proj", "mlp.up_proj", size=size)
    layer.linear(gated, "mlp.down_proj", add_to=hidden)


def sparse_moe(layer: Builder, hidden: Activation, experts: Experts) -> None:
    x = norm(layer, hidden, "post_attention_layernorm")
    shared_gate = layer.gate_linear(x, "mlp.shared_expert_gate")
    shared = layer.swiglu_linear(
        x, "mlp.shared_expert.gate_proj", "mlp.shared_expert.up_proj", size=experts.shared_size
    )
    # The gate is one number, so it may come before the down projection instead of after it.
    layer.sigmoid_gate(shared, shared_gate)
    qwen3_moe.routed_experts(layer, x, hidden, experts)
    layer.linear(shared, "mlp.shared_expert.down_proj", add_to=hidden)


def norm(layer: Builder, x: Activation, name: str) -> Normed:
    return layer.rms_norm(x, name, offset=_NORM_OFFSET)


def normalize(settings: Settings) -> Settings:
    """`layer_types` overrules `full_attention_interval`."""
    period = field(settings, "full_attention_interval", Size, 4)
    layers = range(1, field(settings, "num_hidden_layers", Size) + 1)
    layer_types = [ATTENTION if number % period == 0 else RECURRENT for number in layers]
    settings = {"layer_types": layer_types} | settings
    if settings.get("output_gate_type") == "swish":  # another name for the same function
        settings["output_gate_type"] = "silu"
    return settings


def read_architecture(config: ConfigReader) -> Architecture:
    experts = config.experts()
    if experts:
        shared_size = config.get("shared_expert_intermediate_size", Size)
        experts = msgspec.structs.replace(experts, shared_size=shared_size)
    return read_dense_or_sparse(config, experts)


def read_dense_or_sparse(config: ConfigReader, experts: Experts | None = None) -> Architecture:
    bias = config.get("attention_bias", bool, False)
    return config.hybrid_architecture(
        config.get("layer_types", list[str]),
        num_state_heads=config.get("linear_num_key_heads", Size),
        qkv_bias=bias,
        output_bias=bias,
        experts=experts,
        family_settings=DeltaNetSettings,
    )


# Those that Qwen3.5 has too.
COMMON_DEFAULTS = {
    "num_attention_heads": 16,
    "head_dim": 256,
    "max_position_embeddings": 32768,
    "partial_rotary_factor": 0.25,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_conv_kernel_dim": 4,
}

FAMILY = Family(
    class_name="Qwen3NextForCausalLM",
    defaults={
        **COMMON_DEFAULTS,
        "vocab_size": 151936,
        "hidden_size": 2048,
        "intermediate_size": 5632,
        "num_hidden_layers": 48,
        "num_key_value_heads": 2,
        "moe_intermediate_size": 512,
        "shared_expert_intermediate_size": 512,
        "num_local_experts": 512,
        "num_experts_per_tok": 10,
        "norm_topk_prob": True,
    },
    # transformers ignores these, but vLLM does not. `output_gate_type` is the delta net's.
    fixed={"attn_output_gate": True, "output_gate_type": "silu", "layer_scale": False},
    has_partial_rope=True,
    normalize=normalize,
    read_architecture=read_architecture,
    forward=forward,
)
