"""gpt-oss: attention with sinks, a window in every other layer, and experts with clamped SwiGLU."""

from kvbaton.kernels.ops import Glu
from kvbaton.models.architecture import Architecture, ConfigReader, Experts, FamilySettings
from kvbaton.models.families import llama
from kvbaton.models.family import Family
from kvbaton.models.fields import Positive, Settings, Size, field
from kvbaton.models.layers import Builder
from kvbaton.models.rope import stated_rope
from kvbaton.models.symbols import Activation, Split

_DEFAULT_ROPE = {
    "rope_type": "yarn",
    "factor": 32.0,
    "original_max_position_embeddings": 4096,
    "truncate": False,
}


class GptOssSettings(FamilySettings, frozen=True):
    swiglu_alpha: Positive = 1.702
    swiglu_limit: Positive = 7.0


def forward(model: Builder) -> None:
    hidden = model.embedding("model.embed_tokens")
    cos_sin = model.rotary_table()
    for layer in model.layers("model.layers"):
        self_attention(layer, hidden, cos_sin)
        sparse_moe(layer, hidden)
    model.lm_head(model.rms_norm(hidden, "model.norm"), "lm_head")


def self_attention(layer: Builder, hidden: Activation, cos_sin: Activation) -> None:
    architecture = layer.architecture
    x = layer.rms_norm(hidden, "input_layernorm")
    qkv = layer.qkv_linear(x, *llama.QKV, bias=architecture.qkv_bias)
    sinks = layer.vector("self_attn.sinks", architecture.num_attention_heads, Split.BY_QUERY_HEAD)
    heads = layer.attention(qkv, cos_sin, sinks=sinks)
    layer.linear(heads, "self_attn.o_proj", bias=architecture.output_bias, add_to=hidden)


def sparse_moe(layer: Builder, hidden: Activation) -> None:
    settings = layer.family_settings(GptOssSettings)
    experts = layer.architecture.experts
    assert experts
    x = layer.rms_norm(hidden, "post_attention_layernorm")
    router_logits = layer.router(x, "mlp.router", experts, bias=True)
    layer.swiglu_experts(
        x,
        router_logits,
        experts,
        gate="mlp.experts.{}.gate_proj",
        up="mlp.experts.{}.up_proj",
        down="mlp.experts.{}.down_proj",
        bias=True,
        glu=Glu(alpha=settings.swiglu_alpha, up_offset=1.0, limit=settings.swiglu_limit),
        add_to=hidden,
    )


def normalize(settings: Settings) -> Settings:
    rope, others = stated_rope(settings, default=_DEFAULT_ROPE)
    layers = range(field(settings, "num_hidden_layers", Size))
    alternating = ["full_attention" if layer % 2 else "sliding_attention" for layer in layers]
    return {"layer_types": alternating, "rope_parameters": rope} | others


def read_architecture(config: ConfigReader) -> Architecture:
    bias = config.get("attention_bias", bool)
    experts = Experts(
        num_experts=config.get("num_local_experts", Size),
        top_k=config.get("num_experts_per_tok", Size),
        intermediate_size=config.get("intermediate_size", Size),
        renormalize=True,  # which makes it a softmax over the chosen experts
        layers=tuple(range(config.num_layers)),
    )
    return config.architecture(
        windows=config.sliding_windows(follows_layer_types=True),
        qkv_bias=bias,
        output_bias=bias,
        experts=experts,
        family_settings=GptOssSettings,
    )


FAMILY = Family(
    class_name="GptOssForCausalLM",
    defaults={
        "vocab_size": 201088,
        "hidden_size": 2880,
        "intermediate_size": 2880,
        "num_hidden_layers": 36,
        "num_attention_heads": 64,
        "num_key_value_heads": 8,
        "head_dim": 64,
        "max_position_embeddings": 131072,
        "rms_norm_eps": 1e-5,
        "rope_theta": 150000.0,
        "sliding_window": 128,
        "attention_bias": True,
        "num_local_experts": 128,
        "num_experts_per_tok": 4,
        "torch_dtype": "bfloat16",  # the published config.json names none
    },
    ignored=("use_sliding_window",),
    interleaves_experts=True,
    normalize=normalize,
    read_architecture=read_architecture,
    forward=forward,
)
