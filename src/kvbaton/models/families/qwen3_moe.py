"""Qwen3 MoE: Qwen3's attention, and a sparse mixture of experts in some or all of the layers."""

from kvbaton.models.architecture import Architecture, ConfigReader, Experts
from kvbaton.models.families import llama, qwen2, qwen3
from kvbaton.models.family import Family
from kvbaton.models.layers import Builder
from kvbaton.models.layers.basic import Normed
from kvbaton.models.symbols import Activation


def forward(model: Builder) -> None:
    experts = model.architecture.experts
    hidden = model.embedding("model.embed_tokens")
    cos_sin = model.rotary_table()
    for layer in model.layers("model.layers"):
        qwen3.self_attention(layer, hidden, cos_sin)
        if experts and layer.index in experts.layers:
            sparse_moe(layer, hidden, experts)
        else:
            llama.mlp(layer, hidden)
    model.lm_head(model.rms_norm(hidden, "model.norm"), "lm_head")


def sparse_moe(layer: Builder, hidden: Activation, experts: Experts) -> None:
    routed_experts(layer, layer.rms_norm(hidden, "post_attention_layernorm"), hidden, experts)


def routed_experts(layer: Builder, x: Normed, hidden: Activation, experts: Experts) -> None:
    router_logits = layer.router(x, "mlp.gate", experts)
    layer.swiglu_experts(
        x,
        router_logits,
        experts,
        gate="mlp.experts.{}.gate_proj",
        up="mlp.experts.{}.up_proj",
        down="mlp.experts.{}.down_proj",
        add_to=hidden,
    )


def read_architecture(config: ConfigReader) -> Architecture:
    """As in transformers, a window applies to every layer, whatever `max_window_layers` says."""
    bias = config.get("attention_bias", bool, False)
    return config.architecture(
        windows=config.sliding_windows(), qkv_bias=bias, output_bias=bias, experts=config.experts()
    )


FAMILY = Family(
    class_name="Qwen3MoeForCausalLM",
    defaults={
        **qwen2.FAMILY.defaults,
        "hidden_size": 2048,
        "intermediate_size": 6144,
        "num_hidden_layers": 24,
        "num_key_value_heads": 4,
        "moe_intermediate_size": 768,
        "num_local_experts": 128,
        "num_experts_per_tok": 8,
        "norm_topk_prob": False,
    },
    read_architecture=read_architecture,
    forward=forward,
)
