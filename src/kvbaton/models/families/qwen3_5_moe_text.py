"""Qwen3.5 MoE and later: dense Qwen3.5's attention, and Qwen3-Next's experts in every layer."""

from kvbaton.models.families import qwen3_5_text, qwen3_next
from kvbaton.models.family import Family
from kvbaton.models.fields import Settings, Size, field


def normalize(settings: Settings) -> Settings:
    """It has no `intermediate_size`. The only MLP that every token uses is the shared expert."""
    shared_size = field(settings, "shared_expert_intermediate_size", Size)
    return qwen3_next.normalize(settings) | {"intermediate_size": shared_size}


FAMILY = Family(
    class_name="Qwen3_5MoeForCausalLM",
    other_model_types=("qwen3_5_moe",),
    defaults={
        **qwen3_next.COMMON_DEFAULTS,
        "vocab_size": 248320,
        "hidden_size": 2048,
        "num_hidden_layers": 40,
        "num_key_value_heads": 2,
        "moe_intermediate_size": 512,
        "shared_expert_intermediate_size": 512,
        "num_local_experts": 256,
        "num_experts_per_tok": 8,
        "norm_topk_prob": True,
    },
    fixed={
        **qwen3_next.FAMILY.fixed,
        "norm_topk_prob": True,
        "decoder_sparse_step": 1,
        "mlp_only_layers": [],
    },
    has_partial_rope=True,
    normalize=normalize,
    read_architecture=qwen3_next.read_architecture,
    forward=qwen3_5_text.forward,
)
