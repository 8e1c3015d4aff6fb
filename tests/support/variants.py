"""Arguments of `save_model` that between them use every family and every setting.

Each variant is compared with transformers, and must give the same bits however it is scheduled and
for any number of ranks.
"""

import torch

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
}
# The slower tests choose among the variants of these families, and take all those of any other.
_CHOSEN_AMONG = {"llama", "mistral", "mixtral", "qwen2", "qwen3", "qwen3_moe"}
OF_OTHER_FAMILIES = [
    name
    for name, variant in VARIANTS.items()
    if variant.get("family", "llama") not in _CHOSEN_AMONG
]
