"""Mixtral: Mistral, with a sparse mixture of experts in the place of each MLP."""

from kvbaton.models.architecture import Architecture, ConfigReader, Experts
from kvbaton.models.families import llama, mistral
from kvbaton.models.family import Family
from kvbaton.models.layers import Builder
from kvbaton.models.symbols import Activation


def forward(model: Builder) -> None:
    experts = model.architecture.experts
    hidden = model.embedding("model.embed_tokens")
    cos_sin = model.rotary_table()
    for layer in model.layers("model.layers"):
        llama.self_attention(layer, hidden, cos_sin)
        if experts and layer.index in experts.layers:
            sparse_moe(layer, hidden, experts)
        else:
            llama.mlp(layer, hidden)
    model.lm_head(model.rms_norm(hidden, "model.norm"), "lm_head")


def sparse_moe(layer: Builder, hidden: Activation, experts: Experts) -> None:
    x = layer.rms_norm(hidden, "post_attention_layernorm")
    router_logits = layer.router(x, "block_sparse_moe.gate", experts)
    layer.swiglu_experts(
        x,
        router_logits,
        experts,
        gate="block_sparse_moe.experts.{}.w1",
        up="block_sparse_moe.experts.{}.w3",
        down="block_sparse_moe.experts.{}.w2",
        add_to=hidden,
    )


def read_architecture(config: ConfigReader) -> Architecture:
    return config.architecture(windows=config.sliding_windows(), experts=config.experts())


FAMILY = Family(
    class_name="MixtralForCausalLM",
    defaults={
        **mistral.SIZES,
        "rms_norm_eps": 1e-5,
        "rope_theta": 1e6,
        "num_local_experts": 8,
        "num_experts_per_tok": 2,
        "norm_topk_prob": True,
    },
    fixed={"attention_bias": False, "norm_topk_prob": True},
    ignored=("use_sliding_window",),
    read_architecture=read_architecture,
    forward=forward,
)
