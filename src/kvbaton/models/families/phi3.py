"""Phi-3, 3.5 and 4: Llama's layers with fused projections, longrope and partial rope."""

from kvbaton.models.architecture import Architecture, ConfigReader
from kvbaton.models.family import Family
from kvbaton.models.layers import Builder


def forward(model: Builder) -> None:
    size = model.architecture.intermediate_size
    hidden = model.embedding("model.embed_tokens")
    cos_sin = model.rotary_table()
    for layer in model.layers("model.layers"):
        x = layer.rms_norm(hidden, "input_layernorm")
        qkv = layer.qkv_linear(x, "self_attn.qkv_proj")
        heads = layer.attention(qkv, cos_sin)
        layer.linear(heads, "self_attn.o_proj", add_to=hidden)

        x = layer.rms_norm(hidden, "post_attention_layernorm")
        gated = layer.swiglu_linear(x, "mlp.gate_up_proj", size=size)
        layer.linear(gated, "mlp.down_proj", add_to=hidden)
    model.lm_head(model.rms_norm(hidden, "model.norm"), "lm_head")


def read_architecture(config: ConfigReader) -> Architecture:
    return config.architecture(windows=config.sliding_windows())


FAMILY = Family(
    class_name="Phi3ForCausalLM",
    defaults={
        "vocab_size": 32064,
        "hidden_size": 3072,
        "intermediate_size": 8192,
        "num_hidden_layers": 32,
        "num_attention_heads": 32,
        "max_position_embeddings": 4096,
        "original_max_position_embeddings": 4096,
        "rms_norm_eps": 1e-5,
    },
    fixed={"attention_bias": False},
    ignored=("use_sliding_window",),
    has_partial_rope=True,
    rope_type_aliases={"su": "longrope", "yarn": "longrope"},
    read_architecture=read_architecture,
    forward=forward,
)
