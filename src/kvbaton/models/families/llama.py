"""Llama 2 and 3: pre-norm layers of grouped-query attention with rope, and a SwiGLU MLP."""

from kvbaton.models.architecture import Architecture, ConfigReader
from kvbaton.models.family import Family
from kvbaton.models.layers import Builder
from kvbaton.models.symbols import Activation

QKV = ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj")


def forward(model: Builder) -> None:
    hidden = model.embedding("model.embed_tokens")
    cos_sin = model.rotary_table()
    for layer in model.layers("model.layers"):
        self_attention(layer, hidden, cos_sin)
        mlp(layer, hidden)
    model.lm_head(model.rms_norm(hidden, "model.norm"), "lm_head")


def self_attention(layer: Builder, hidden: Activation, cos_sin: Activation) -> None:
    x = layer.rms_norm(hidden, "input_layernorm")
    qkv = layer.qkv_linear(x, *QKV, bias=layer.architecture.qkv_bias)
    heads = layer.attention(qkv, cos_sin)
    layer.linear(heads, "self_attn.o_proj", bias=layer.architecture.output_bias, add_to=hidden)


def mlp(layer: Builder, hidden: Activation) -> None:
    size = layer.architecture.intermediate_size
    x = layer.rms_norm(hidden, "post_attention_layernorm")
    gated = layer.swiglu_linear(x, "mlp.gate_proj", "mlp.up_proj", size=size)
    layer.linear(gated, "mlp.down_proj", add_to=hidden)


def read_architecture(config: ConfigReader) -> Architecture:
    bias = config.get("attention_bias", bool, False)
    return config.architecture(windows=config.no_windows(), qkv_bias=bias, output_bias=bias)


FAMILY = Family(
    class_name="LlamaForCausalLM",
    defaults={
        "vocab_size": 32000,
        "hidden_size": 4096,
        "intermediate_size": 11008,
        "num_hidden_layers": 32,
        "num_attention_heads": 32,
        "max_position_embeddings": 2048,
    },
    read_architecture=read_architecture,
    forward=forward,
)
