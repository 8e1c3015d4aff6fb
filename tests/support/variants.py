"""Arguments of `save_model` that between them use every family and every setting.

Each variant is compared with transformers, and must give the same bits however it is scheduled and
for any number of ranks.
"""

import torch

from tests.support.families import nemotron, qwen_hybrids, sparse

LLAMA3 = {
    "rope_type": "llama3",
    "rope_theta": 500000.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
YARN = {
    "rope_type": "yarn",
    "rope_theta": 10000.0,
    "factor": 4.0,
    "original_max_position_embeddings": 2048,
}
LONGROPE = {  # for 12 rotated pairs
    "rope_type": "longrope",
    "rope_theta": 10000.0,
    "short_factor": [1 + pair / 8 for pair in range(12)],
    "long_factor": [1.0 + pair * pair for pair in range(12)],
    "original_max_position_embeddings": 64,
}
QWEN_WINDOW = {"use_sliding_window": True, "sliding_window": 37}
MIXTRAL = {"family": "mixtral", "num_local_experts": 4, "num_experts_per_tok": 2}
QWEN3_MOE = {
    "family": "qwen3_moe",
    "num_experts": 10,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 44,
}
_LATENT = {
    "num_key_value_heads": 6,
    "head_dim": 8,
    "q_lora_rank": 36,
    "kv_lora_rank": 48,
    "qk_nope_head_dim": 24,
    "qk_rope_head_dim": 8,
    "v_head_dim": 16,
}
_SHARED_EXPERTS = {
    "first_k_dense_replace": 1,
    "moe_intermediate_size": 44,
    "n_routed_experts": 12,
    "num_experts_per_tok": 3,
    "n_group": 4,
    "topk_group": 2,
    "routed_scaling_factor": 1.5,
}
_ONE_GROUP = _SHARED_EXPERTS | {"n_group": 1, "topk_group": 1}
DEEPSEEK_V3 = {
    "family": "deepseek_v3",
    **_LATENT,
    **_SHARED_EXPERTS,
    "rope_parameters": YARN | {"mscale": 1.0, "mscale_all_dim": 0.8},
}
MOONLIGHT = {
    "family": "deepseek_v3",
    **_LATENT,
    **_ONE_GROUP,
    "q_lora_rank": None,
    "n_shared_experts": 2,
    "rms_norm_eps": 0.01,  # which the norm of the latent must not take
}
MISTRAL4 = {
    "family": "mistral4",
    **_LATENT,
    **_ONE_GROUP,
    "head_dim": 32,
    "first_k_dense_replace": 0,
    "rope_parameters": {
        "rope_type": "yarn",
        "rope_theta": 10000.0,
        "factor": 256.0,
        "original_max_position_embeddings": 32,  # queries grow after each such run of positions
        "mscale": 1.0,
        "mscale_all_dim": 1.0,
        "llama_4_scaling_beta": 0.1,
    },
}
GLM4_MOE = {"family": "glm4_moe", **_SHARED_EXPERTS, "attention_bias": True, "use_qk_norm": True}
MINIMAX_M2 = {
    "family": "minimax_m2",
    "intermediate_size": 44,
    "num_local_experts": 10,
    "num_experts_per_tok": 3,
    "rotary_dim": 12,
}
GPT_OSS = {
    "family": "gpt_oss",
    "intermediate_size": 44,
    "num_local_experts": 10,
    "num_experts_per_tok": 3,
    "sliding_window": 21,
    "swiglu_limit": 2.0,  # so that it clamps
    "rope_parameters": YARN | {"truncate": False},
}
GEMMA3 = {
    "family": "gemma3_text",
    "num_hidden_layers": 3,
    "sliding_window": 21,
    "sliding_window_pattern": 3,
    "query_pre_attn_scalar": 17,
    "rope_scaling": {"rope_type": "linear", "factor": 8.0},
    "rope_local_base_freq": 500.0,
}

VARIANTS = {
    "bfloat16": {},
    "float16, tied": {"dtype": torch.float16, "tie_word_embeddings": True},
    "float32, sharded": {"dtype": torch.float32, "shard_size": "100KB"},
    "no grouping": {"num_key_value_heads": 6, "head_dim": 12},
    "llama3 rope": {"rope_parameters": LLAMA3},
    "linear rope": {"rope_parameters": {"rope_type": "linear", "factor": 4.0, "rope_theta": 1e4}},
    "longrope": {"rope_parameters": LONGROPE},
    "llama, biases": {"attention_bias": True},
    "mistral": {"family": "mistral", "sliding_window": None},
    "mistral, window": {"family": "mistral", "sliding_window": 21},
    "mistral, layer types": {
        "family": "mistral",
        "sliding_window": 21,
        "layer_types": ["full_attention", "sliding_attention"],
    },
    "qwen2, yarn": {"family": "qwen2", "rope_parameters": YARN, "tie_word_embeddings": True},
    "qwen2, late window": {"family": "qwen2", **QWEN_WINDOW, "max_window_layers": 1},
    "qwen3": {"family": "qwen3"},
    "qwen3, biases, layer types": {
        "family": "qwen3",
        "attention_bias": True,
        **QWEN_WINDOW,
        "layer_types": ["sliding_attention", "full_attention"],
    },
    "qwen3 moe": {**QWEN3_MOE, "norm_topk_prob": True},
    "qwen3 moe, dense layers, window": {
        **QWEN3_MOE,
        **QWEN_WINDOW,
        "num_hidden_layers": 4,
        "decoder_sparse_step": 2,
        "mlp_only_layers": [3],
    },
    "mixtral": MIXTRAL,
    "mixtral, window, sharded": {**MIXTRAL, "sliding_window": 32, "shard_size": "100KB"},
    "phi3, longrope, partial rope, window": {
        "family": "phi3",
        "hidden_size": 192,
        "head_dim": 32,
        "pad_token_id": None,
        "sliding_window": 47,
        "original_max_position_embeddings": 4,  # so that transformers too uses the long factors
        "rope_parameters": LONGROPE | {"partial_rotary_factor": 0.75, "factor": 2.0},
    },
    "deepseek v3": DEEPSEEK_V3,
    "deepseek v3, direct queries": MOONLIGHT,
    "mistral4": MISTRAL4,
    "glm4 moe": GLM4_MOE,
    "glm4 moe lite, biases, rope by halves": {
        "family": "glm4_moe_lite",
        **_LATENT,
        **_ONE_GROUP,
        "mlp_layer_types": ["sparse", "dense"],
        "attention_bias": True,
        "rope_interleave": False,
        "norm_topk_prob": False,
    },
    "minimax m2": MINIMAX_M2,
    "gpt-oss": GPT_OSS,
    "gemma3": GEMMA3,
    **qwen_hybrids.VARIANTS,
    **nemotron.VARIANTS,
    **sparse.VARIANTS,
}
# The slower tests choose among the variants of these families, and take all those of any other.
_CHOSEN_AMONG = {"llama", "mistral", "mixtral", "qwen2", "qwen3", "qwen3_moe"}
OF_OTHER_FAMILIES = [
    name
    for name, variant in VARIANTS.items()
    if variant.get("family", "llama") not in _CHOSEN_AMONG
]
