"""The variants of Qwen3.5 and Qwen3-Next, which mix gated delta nets with attention."""

LINEAR, FULL = "linear_attention", "full_attention"

_HYBRID = {
    "initializer_range": 0.1,  # half the usual, since these norms add one to their random weights
    "linear_num_key_heads": 3,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 24,
    "linear_value_head_dim": 20,
}
_EXPERTS = {
    "num_experts": 10,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 44,
    "shared_expert_intermediate_size": 52,
}
QWEN3_5 = {
    "family": "qwen3_5_text",
    **_HYBRID,
    "num_hidden_layers": 3,
    "layer_types": [LINEAR, FULL, LINEAR],
    "tie_word_embeddings": True,
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 1000.0,
        "partial_rotary_factor": 0.5,
        "mrope_section": [2, 2, 2],
        "mrope_interleaved": True,
    },
}
QWEN3_5_MOE = {"family": "qwen3_5_moe_text", **_HYBRID, **_EXPERTS, "full_attention_interval": 2}
QWEN3_NEXT = {
    "family": "qwen3_next",
    **_HYBRID,
    **_EXPERTS,
    "linear_num_key_heads": 4,  # which three ranks share unevenly
    "linear_num_value_heads": 12,
    "linear_conv_kernel_dim": 3,
    "layer_types": [FULL, LINEAR],
    "mlp_only_layers": [0],
    "norm_topk_prob": False,
    "attention_bias": True,
}

VARIANTS = {"qwen3.5": QWEN3_5, "qwen3.5 moe": QWEN3_5_MOE, "qwen3 next, biases": QWEN3_NEXT}
