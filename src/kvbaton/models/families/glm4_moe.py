"""GLM-4.5 to 4.7: grouped-query attention with partial rope, and DeepSeek V3's experts."""

from kvbaton.models.architecture import Architecture, ConfigReader, FamilySettings
from kvbaton.models.families import deepseek_v3, llama, qwen3
from kvbaton.models.family import Family
from kvbaton.models.layers import Builder


class GlmSettings(FamilySettings, frozen=True):
    use_qk_norm: bool = False


def forward(model: Builder) -> None:
    has_head_norms = model.family_settings(GlmSettings).use_qk_norm
    self_attention = qwen3.self_attention if has_head_norms else llama.self_attention
    hidden = model.embedding("model.embed_tokens")
    cos_sin = model.rotary_table()
    for layer in model.layers("model.layers"):
        self_attention(layer, hidden, cos_sin)
        deepseek_v3.feed_forward(layer, hidden)
    model.lm_head(model.rms_norm(hidden, "model.norm"), "lm_head")


def read_architecture(config: ConfigReader) -> Architecture:
    return config.architecture(
        windows=config.no_windows(),
        qkv_bias=config.get("attention_bias", bool, False),
        experts=deepseek_v3.read_experts(config),
        family_settings=GlmSettings,
    )


FAMILY = Family(
    class_name="Glm4MoeForCausalLM",
    defaults={
        "vocab_size": 151552,
        "hidden_size": 4096,
        "intermediate_size": 10944,
        "num_hidden_layers": 46,
        "num_attention_heads": 96,
        "num_key_value_heads": 8,
        "max_position_embeddings": 131072,
        "rms_norm_eps": 1e-5,
        "partial_rotary_factor": 0.5,
        "first_k_dense_replace": 1,
        "moe_intermediate_size": 1408,
        "n_routed_experts": 128,
        "n_shared_experts": 1,
        "num_experts_per_tok": 8,
        "n_group": 1,
        "topk_group": 1,
        "norm_topk_prob": True,
        "routed_scaling_factor": 1.0,
    },
    fixed=deepseek_v3.FAMILY.fixed,
    has_partial_rope=True,
    read_architecture=read_architecture,
    forward=forward,
)
