"""DeepSeek V3 and R1, Kimi K2 and Moonlight: latent attention, and routed and shared experts."""

from collections.abc import Iterable
from typing import Literal

from kvbaton.models.architecture import Architecture, ConfigReader, Experts
from kvbaton.models.families import llama
from kvbaton.models.family import Family
from kvbaton.models.fields import Count, Positive, Size
from kvbaton.models.layers import Builder
from kvbaton.models.layers.basic import Normed
from kvbaton.models.symbols import Activation


def forward(model: Builder) -> None:
    hidden = model.embedding("model.embed_tokens")
    cos_sin = model.rotary_table()
    for layer in model.layers("model.layers"):
        self_attention(layer, hidden, cos_sin)
        feed_forward(layer, hidden)
    model.lm_head(model.rms_norm(hidden, "model.norm"), "lm_head")


def self_attention(layer: Builder, hidden: Activation, cos_sin: Activation) -> None:
    sizes = layer.architecture.latent
    assert sizes
    x = layer.rms_norm(hidden, "input_layernorm")
    if sizes.q_lora_rank:
        queries = layer.query_linear(query_latent(layer, x), "self_attn.q_b_proj")
    else:
        queries = layer.query_linear(x, "self_attn.q_proj")
    attend(layer, x, queries, cos_sin)


def query_latent(layer: Builder, x: Normed) -> Normed:
    sizes = layer.architecture.latent
    assert sizes
    assert sizes.q_lora_rank
    bias = layer.architecture.qkv_bias
    compressed = layer.down_linear(x, "self_attn.q_a_proj", size=sizes.q_lora_rank, bias=bias)
    return Normed(compressed, layer.latent_norm("self_attn.q_a_layernorm", sizes.q_lora_rank))


def attend(
    layer: Builder,
    x: Normed,
    queries: Activation,
    cos_sin: Activation,
    chosen: Activation | None = None,
) -> None:
    """`x` is the norm of the residual stream, to which the result is added."""
    sizes = layer.architecture.latent
    assert sizes
    bias = layer.architecture.qkv_bias
    cached_size = sizes.kv_lora_rank + sizes.qk_rope_head_dim
    latent = layer.down_linear(x, "self_attn.kv_a_proj_with_mqa", size=cached_size, bias=bias)
    norm = layer.latent_norm("self_attn.kv_a_layernorm", sizes.kv_lora_rank)
    heads = layer.latent_attention(
        queries, latent, cos_sin, norm=norm, up="self_attn.kv_b_proj", chosen=chosen
    )
    layer.linear(heads, "self_attn.o_proj", bias=layer.architecture.output_bias, add_to=x.x)


def feed_forward(layer: Builder, hidden: Activation) -> None:
    experts = layer.architecture.experts
    if experts and layer.index in experts.layers:
        sparse_moe(layer, hidden, experts)
    else:
        llama.mlp(layer, hidden)


def sparse_moe(layer: Builder, hidden: Activation, experts: Experts) -> None:
    x = layer.rms_norm(hidden, "post_attention_layernorm")
    shared = layer.swiglu_linear(
        x, "mlp.shared_experts.gate_proj", "mlp.shared_experts.up_proj", size=experts.shared_size
    )
    router_logits = layer.router(x, "mlp.gate", experts)
    correction_bias = layer.vector("mlp.gate.e_score_correction_bias", experts.num_experts)
    layer.swiglu_experts(
        x,
        router_logits,
        experts,
        gate="mlp.experts.{}.gate_proj",
        up="mlp.experts.{}.up_proj",
        down="mlp.experts.{}.down_proj",
        correction_bias=correction_bias if experts.sigmoid else None,
        add_to=hidden,
    )
    layer.linear(shared, "mlp.shared_experts.down_proj", add_to=hidden)


def read_experts(
    config: ConfigReader, layers: Iterable[int] | None = None, *, sigmoid: bool = True
) -> Experts | None:
    """By default, all layers after the first `first_k_dense_replace` have experts."""
    if layers is None:
        layers = range(config.get("first_k_dense_replace", Count), config.num_layers)
    size = config.get("moe_intermediate_size", Size)
    experts = Experts(
        num_experts=config.get("n_routed_experts", Size),
        top_k=config.get("num_experts_per_tok", Size),
        intermediate_size=size,
        renormalize=config.get("norm_topk_prob", bool),
        layers=tuple(layers),
        sigmoid=sigmoid,
        num_groups=config.get("n_group", Size),
        top_groups=config.get("topk_group", Size),
        scaling=config.get("routed_scaling_factor", Positive),
        shared_size=size * config.get("n_shared_experts", Size),
    )
    return experts if experts.layers else None


def read_sparse_layers(config: ConfigReader, *, usual_dense_layers: int) -> list[int]:
    """Reads which layers have experts. Without `mlp_layer_types`, all but the first few have."""
    if_absent = [
        "dense" if layer < usual_dense_layers else "sparse" for layer in range(config.num_layers)
    ]
    kinds = config.get("mlp_layer_types", list[Literal["dense", "sparse"]], if_absent)
    if len(kinds) != config.num_layers:
        raise ValueError("mlp_layer_types must have num_hidden_layers entries")
    return [layer for layer, kind in enumerate(kinds) if kind == "sparse"]


def read_architecture(config: ConfigReader) -> Architecture:
    return config.latent_architecture(config.latent(), read_experts(config))


FAMILY = Family(
    class_name="DeepseekV3ForCausalLM",
    other_model_types=("kimi_k2",),
    defaults={
        "vocab_size": 129280,
        "hidden_size": 7168,
        "intermediate_size": 18432,
        "num_hidden_layers": 61,
        "num_attention_heads": 128,
        "max_position_embeddings": 4096,
        "q_lora_rank": 1536,
        "kv_lora_rank": 512,
        "qk_nope_head_dim": 128,
        "qk_rope_head_dim": 64,
        "v_head_dim": 128,
        "rope_interleave": True,
        "first_k_dense_replace": 3,
        "moe_intermediate_size": 2048,
        "n_routed_experts": 256,
        "n_shared_experts": 1,
        "num_experts_per_tok": 8,
        "n_group": 8,
        "topk_group": 4,
        "norm_topk_prob": True,
        "routed_scaling_factor": 2.5,
    },
    fixed={"scoring_func": "sigmoid", "topk_method": "noaux_tc", "moe_layer_freq": 1},
    read_architecture=read_architecture,
    forward=forward,
)
