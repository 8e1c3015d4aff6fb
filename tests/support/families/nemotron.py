"""Small Nemotron models, with three Mamba groups so that up to three ranks can share them."""

_NEMOTRON = {
    "family": "nemotron_h",
    "pad_token_id": None,
    "n_groups": 3,
    "mamba_num_heads": 6,
    "mamba_head_dim": 12,
    "ssm_state_size": 16,
    "chunk_size": 32,
    "moe_intermediate_size": 44,
    "moe_shared_expert_intermediate_size": 52,
    "n_routed_experts": 12,
    "num_experts_per_tok": 3,
    "routed_scaling_factor": 1.5,
    # A squared ReLU of the usual weights would drown the other mixers.
    "initializer_range": 0.12,
}
NEMOTRON_H = {
    **_NEMOTRON,
    "hybrid_override_pattern": "M-*ME",
    "n_group": 4,
    "topk_group": 2,
    "layer_norm_epsilon": 0.01,
}
LATENT_EXPERTS = {
    **_NEMOTRON,
    "hybrid_override_pattern": "ME*E",
    "moe_latent_size": 40,
    "time_step_limit": [0.3, 1.5],
    "use_conv_bias": False,
    "conv_kernel": 3,
}

VARIANTS = {"nemotron h": NEMOTRON_H, "nemotron h, latent experts": LATENT_EXPERTS}
