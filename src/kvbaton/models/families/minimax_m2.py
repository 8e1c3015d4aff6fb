"""MiniMax M2: norms over all query heads and all key heads, partial rope, and sigmoid routing."""

from typing import Literal

from kvbaton.models.architecture import Architecture, ConfigReader, Experts
from kvbaton.models.families import llama
from kvbaton.models.family import Family
from kvbaton.models.fields import Settings, Size, field
from kvbaton.models.layers import Builder
from kvbaton.models.symbols import Activation


def forward(model: Builder) -> None:
    hidden = model.embedding("model.embed_tokens")
    cos_sin = model.rotary_table()
    for layer in model.layers("model.layers"):
        self_attention(layer, hidden, cos_sin)
        sparse_moe(layer, hidden)
    model.lm_head(model.rms_norm(hidden, "model.norm"), "lm_head")


def self_attention(layer: Builder, hidden: Activation, cos_sin: Activation) -> None:
    qkv = layer.qkv_linear(layer.rms_norm(hidden, "input_layernorm"), *llama.QKV)
    q_norm, k_norm, squares = layer.norms_over_heads(qkv, "self_attn.q_norm", "self_attn.k_norm")
    heads = layer.attention(qkv, cos_sin, query_norm=q_norm, key_norm=k_norm, head_squares=squares)
    layer.linear(heads, "self_attn.o_proj", add_to=hidden)


def sparse_moe(layer: Builder, hidden: Activation) -> None:
    experts = layer.architecture.experts
    assert experts
    x = layer.rms_norm(hidden, "post_attention_layernorm")
    router_logits = layer.router(x, "block_sparse_moe.gate", experts)
    correction_bias = layer.vector("block_sparse_moe.e_score_correction_bias", experts.num_experts)
    layer.swiglu_experts(
        x,
        router_logits,
        experts,
        gate="block_sparse_moe.experts.{}.w1",
        up="block_sparse_moe.experts.{}.w3",
        down="block_sparse_moe.experts.{}.w2",
        correction_bias=correction_bias,
        add_to=hidden,
    )


def normalize(settings: Settings) -> Settings:
    if "rotary_dim" not in settings:
        return settings
    share = field(settings, "rotary_dim", Size) / field(settings, "head_dim", Size)
    return {"partial_rotary_factor": share} | settings


def read_architecture(config: ConfigReader) -> Architecture:
    config.get("attn_type_list", list[Literal[1]], [])  # 0 would be linear attention
    experts = Experts(
        num_experts=config.get("num_local_experts", Size),
        top_k=config.get("num_experts_per_tok", Size),
        intermediate_size=config.get("intermediate_size", Size),
        renormalize=True,
        layers=tuple(range(config.num_layers)),
        sigmoid=True,
    )
    return config.architecture(windows=config.no_windows(), experts=experts)


FAMILY = Family(
    class_name="MiniMaxM2ForCausalLM",
    defaults={
        "vocab_size": 200064,
        "hidden_size": 3072,
        "intermediate_size": 1536,
        "num_hidden_layers": 62,
        "num_attention_heads": 48,
        "num_key_value_heads": 8,
        "head_dim": 128,
        "max_position_embeddings": 196608,
        "rope_theta": 5e6,
        "num_local_experts": 256,
        "num_experts_per_tok": 8,
        "torch_dtype": "bfloat16",  # the published config.json names none
    },
    fixed={
        "attention_bias": False,
        "use_qk_norm": True,
        "qk_norm_type": "per_layer",
        "scoring_func": "sigmoid",
        "use_routing_bias": True,
        "shared_intermediate_size": 0,
    },
    has_partial_rope=True,
    normalize=normalize,
    read_architecture=read_architecture,
    forward=forward,
)
