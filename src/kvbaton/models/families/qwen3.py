"""Qwen3: Llama's layers, with an RMS norm on each query head and each key head."""

from kvbaton.models.architecture import Architecture, ConfigReader
from kvbaton.models.families import llama, qwen2
from kvbaton.models.family import Family
from kvbaton.models.layers import Builder
from kvbaton.models.symbols import Activation


def forward(model: Builder) -> None:
    hidden = model.embedding("model.embed_tokens")
    cos_sin = model.rotary_table()
    for layer in model.layers("model.layers"):
        self_attention(layer, hidden, cos_sin)
        llama.mlp(layer, hidden)
    model.lm_head(model.rms_norm(hidden, "model.norm"), "lm_head")


def self_attention(layer: Builder, hidden: Activation, cos_sin: Activation) -> None:
    x = layer.rms_norm(hidden, "input_layernorm")
    qkv = layer.qkv_linear(x, *llama.QKV, bias=layer.architecture.qkv_bias)
    query_norm = layer.head_norm("self_attn.q_norm")
    key_norm = layer.head_norm("self_attn.k_norm")
    heads = layer.attention(qkv, cos_sin, query_norm=query_norm, key_norm=key_norm)
    layer.linear(heads, "self_attn.o_proj", bias=layer.architecture.output_bias, add_to=hidden)


def read_architecture(config: ConfigReader) -> Architecture:
    bias = config.get("attention_bias", bool, False)
    return config.architecture(windows=qwen2.read_windows(config), qkv_bias=bias, output_bias=bias)


FAMILY = Family(
    class_name="Qwen3ForCausalLM",
    defaults=qwen2.FAMILY.defaults | {"head_dim": 128},
    read_architecture=read_architecture,
    forward=forward,
)
