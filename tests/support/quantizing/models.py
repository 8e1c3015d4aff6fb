"""Settings of small models that every layout can quantise."""

# Every width is a multiple of 32 but not of 128, and three ranks cut the matrices at odd rows.
SETTINGS = {
    "vocab_size": 304,
    "hidden_size": 160,
    "intermediate_size": 224,
    "num_attention_heads": 10,
    "head_dim": 16,
    "initializer_range": 0.1,
}
MODELS = {
    "llama": {},
    "tied": {"tie_word_embeddings": True},
    "qwen2": {"family": "qwen2"},
    "phi3": {"family": "phi3", "pad_token_id": None},
    "mixtral": {"family": "mixtral", "num_local_experts": 3, "num_experts_per_tok": 2},
    "qwen3 moe": {
        "family": "qwen3_moe",
        "num_experts": 4,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 96,
        "mlp_only_layers": [1],
    },
}
