"""Variants of the families with sparse attention. The tests' sequences go far past their top-k."""

_COMMON = {
    "num_key_value_heads": 6,
    "head_dim": 8,
    "q_lora_rank": 36,
    "kv_lora_rank": 48,
    "qk_nope_head_dim": 24,
    "qk_rope_head_dim": 8,
    "v_head_dim": 16,
    "moe_intermediate_size": 44,
    "n_routed_experts": 6,
    "num_experts_per_tok": 2,
    "n_group": 1,
    "topk_group": 1,
    # With few heads, the ReLU would often make scores tie, and transformers breaks ties anyhow.
    "index_n_heads": 22,
    "index_head_dim": 20,
}
DEEPSEEK_V32 = {
    "family": "deepseek_v32",
    **_COMMON,
    "index_topk": 21,
    "first_k_dense_replace": 1,
    "rope_parameters": {
        "rope_type": "yarn",
        "rope_theta": 10000.0,
        "factor": 4.0,
        "original_max_position_embeddings": 2048,
        "mscale": 1.0,
        "mscale_all_dim": 0.8,
    },
}
GLM_MOE_DSA = {
    "family": "glm_moe_dsa",
    **_COMMON,
    "index_topk": 13,
    "num_hidden_layers": 3,
    "indexer_types": ["full", "full", "shared"],
    "mlp_layer_types": ["dense", "sparse", "dense"],
    "rms_norm_eps": 0.01,  # which the norms of latents and index keys must not take
}

VARIANTS = {"deepseek v32": DEEPSEEK_V32, "glm moe dsa, shared indexer": GLM_MOE_DSA}
