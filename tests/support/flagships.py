"""The config.json of each family's best-known models, as published and at their real sizes.

Settings that only concern training are left out, and so are those of vision towers.
"""

import json

_FP8_BLOCKS = {
    "quant_method": "fp8",
    "fmt": "e4m3",
    "activation_scheme": "dynamic",
    "weight_block_size": [128, 128],
}
_DEEPSEEK_YARN = {
    "type": "yarn",
    "factor": 40,
    "original_max_position_embeddings": 4096,
    "beta_fast": 32,
    "beta_slow": 1,
    "mscale": 1.0,
    "mscale_all_dim": 1.0,
}
_DEEPSEEK_V3 = {
    "architectures": ["DeepseekV3ForCausalLM"],
    "model_type": "deepseek_v3",
    "torch_dtype": "bfloat16",
    "vocab_size": 129280,
    "hidden_size": 7168,
    "intermediate_size": 18432,
    "hidden_act": "silu",
    "num_hidden_layers": 61,
    "num_nextn_predict_layers": 1,
    "rms_norm_eps": 1e-6,
    "tie_word_embeddings": False,
    "num_attention_heads": 128,
    "num_key_value_heads": 128,
    "attention_bias": False,
    "q_lora_rank": 1536,
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
    "max_position_embeddings": 163840,
    "rope_theta": 10000,
    "first_k_dense_replace": 3,
    "moe_layer_freq": 1,
    "moe_intermediate_size": 2048,
    "n_routed_experts": 256,
    "n_shared_experts": 1,
    "num_experts_per_tok": 8,
    "n_group": 8,
    "topk_group": 4,
    "topk_method": "noaux_tc",
    "scoring_func": "sigmoid",
    "norm_topk_prob": True,
    "routed_scaling_factor": 2.5,
    "bos_token_id": 0,
    "eos_token_id": 1,
}
_ONE_GROUP = {
    "first_k_dense_replace": 1,
    "n_group": 1,
    "topk_group": 1,
    "num_nextn_predict_layers": 0,
}
_KIMI_K2 = {
    **_DEEPSEEK_V3,
    **_ONE_GROUP,
    "model_type": "kimi_k2",
    "vocab_size": 163840,
    "num_attention_heads": 64,
    "num_key_value_heads": 64,
    "max_position_embeddings": 131072,
    "rope_theta": 50000.0,
    "n_routed_experts": 384,
    "routed_scaling_factor": 2.827,
    "bos_token_id": 163584,
    "eos_token_id": 163585,
}
KIMI_INT4 = {
    "quant_method": "compressed-tensors",
    "format": "pack-quantized",
    "quantization_status": "compressed",
    "config_groups": {
        "group_0": {
            "targets": ["Linear"],
            "input_activations": None,
            "weights": {
                "type": "int",
                "num_bits": 4,
                "strategy": "group",
                "group_size": 32,
                "symmetric": True,
                "dynamic": False,
                "actorder": None,
            },
        }
    },
    "ignore": [
        "lm_head",
        "re:.*self_attn.*",
        "re:.*shared_experts.*",
        r"re:.*mlp\.(gate|up|gate_up|down)_proj.*",
    ],
    "kv_cache_scheme": None,
}
_GPT_OSS = {
    "architectures": ["GptOssForCausalLM"],
    "model_type": "gpt_oss",
    "vocab_size": 201088,
    "hidden_size": 2880,
    "intermediate_size": 2880,
    "hidden_act": "silu",
    "swiglu_limit": 7.0,
    "rms_norm_eps": 1e-5,
    "tie_word_embeddings": False,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "head_dim": 64,
    "attention_bias": True,
    "sliding_window": 128,
    "max_position_embeddings": 131072,
    "initial_context_length": 4096,
    "rope_theta": 150000,
    "rope_scaling": {
        "rope_type": "yarn",
        "factor": 32.0,
        "original_max_position_embeddings": 4096,
        "beta_fast": 32.0,
        "beta_slow": 1.0,
        "truncate": False,
    },
    "num_experts_per_tok": 4,
    "experts_per_token": 4,
    "eos_token_id": 200002,
    "pad_token_id": 199999,
    "quantization_config": {
        "quant_method": "mxfp4",
        "modules_to_not_convert": [
            "model.layers.*.self_attn",
            "model.layers.*.mlp.router",
            "model.embed_tokens",
            "lm_head",
        ],
    },
}
_GLM_4_5 = {
    "architectures": ["Glm4MoeForCausalLM"],
    "model_type": "glm4_moe",
    "torch_dtype": "bfloat16",
    "vocab_size": 151552,
    "hidden_size": 5120,
    "intermediate_size": 12288,
    "hidden_act": "silu",
    "num_hidden_layers": 92,
    "num_nextn_predict_layers": 1,
    "rms_norm_eps": 1e-5,
    "tie_word_embeddings": False,
    "num_attention_heads": 96,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "attention_bias": True,
    "use_qk_norm": True,
    "max_position_embeddings": 131072,
    "partial_rotary_factor": 0.5,
    "rope_theta": 1000000,
    "rope_scaling": None,
    "first_k_dense_replace": 3,
    "moe_intermediate_size": 1536,
    "n_routed_experts": 160,
    "n_shared_experts": 1,
    "num_experts_per_tok": 8,
    "n_group": 1,
    "topk_group": 1,
    "norm_topk_prob": True,
    "routed_scaling_factor": 2.5,
    "eos_token_id": [151329, 151336, 151338],
    "pad_token_id": 151329,
}
_GLM_FP8 = {
    "quant_method": "compressed-tensors",
    "format": "float-quantized",
    "quantization_status": "compressed",
    "config_groups": {
        "group_0": {
            "targets": ["Linear"],
            "weights": {"type": "float", "num_bits": 8, "strategy": "channel", "symmetric": True},
            "input_activations": {
                "type": "float",
                "num_bits": 8,
                "strategy": "token",
                "dynamic": True,
            },
        }
    },
    "ignore": [
        "lm_head",
        "model.embed_tokens",
        *(f"model.layers.{layer}.mlp.gate" for layer in range(3, 93)),
    ],
}

FLAGSHIPS = {
    "DeepSeek-V3": {
        **_DEEPSEEK_V3,
        "rope_scaling": _DEEPSEEK_YARN,
        "quantization_config": _FP8_BLOCKS,
    },
    "Kimi-K2": {
        **_KIMI_K2,
        "rope_scaling": _DEEPSEEK_YARN | {"factor": 32.0, "beta_fast": 1.0},
        "quantization_config": _FP8_BLOCKS,
    },
    "Kimi-K2.5": {
        "architectures": ["KimiK25ForConditionalGeneration"],
        "model_type": "kimi_k25",
        "dtype": "bfloat16",
        "tie_word_embeddings": False,
        "bos_token_id": 163584,
        "eos_token_id": 163585,
        "text_config": {
            **_KIMI_K2,
            "rms_norm_eps": 1e-5,
            "max_position_embeddings": 262144,
            "rope_scaling": _DEEPSEEK_YARN | {"factor": 64.0},
            "quantization_config": KIMI_INT4,
        },
    },
    "Moonlight-16B-A3B": {
        **_DEEPSEEK_V3,
        **_ONE_GROUP,
        "vocab_size": 163840,
        "hidden_size": 2048,
        "intermediate_size": 11264,
        "num_hidden_layers": 27,
        "rms_norm_eps": 1e-5,
        "num_attention_heads": 16,
        "num_key_value_heads": 16,
        "q_lora_rank": None,
        "max_position_embeddings": 8192,
        "rope_theta": 50000.0,
        "moe_intermediate_size": 1408,
        "n_routed_experts": 64,
        "n_shared_experts": 2,
        "num_experts_per_tok": 6,
        "routed_scaling_factor": 2.446,
        "bos_token_id": 163584,
        "eos_token_id": 163585,
    },
    "Mistral-Small-4": {
        "architectures": ["Mistral3ForConditionalGeneration"],
        "model_type": "mistral3",
        "dtype": "bfloat16",
        "tie_word_embeddings": False,
        "quantization_config": {
            "quant_method": "fp8",
            "activation_scheme": "static",
            "weight_block_size": None,
            "modules_to_not_convert": [
                "model.vision_tower",
                "model.multi_modal_projector",
                "lm_head",
            ],
        },
        "text_config": {
            "model_type": "mistral4",
            "vocab_size": 131072,
            "hidden_size": 4096,
            "intermediate_size": 12288,
            "hidden_act": "silu",
            "mlp_bias": False,
            "num_hidden_layers": 36,
            "rms_norm_eps": 1e-6,
            "tie_word_embeddings": False,
            "num_attention_heads": 32,
            "num_key_value_heads": 32,
            "head_dim": 128,
            "q_lora_rank": 1024,
            "kv_lora_rank": 256,
            "qk_nope_head_dim": 64,
            "qk_rope_head_dim": 64,
            "v_head_dim": 128,
            "sliding_window": None,
            "max_position_embeddings": 1048576,
            "rope_interleave": True,
            "rope_parameters": {
                **_DEEPSEEK_YARN,
                "rope_type": "yarn",
                "rope_theta": 10000.0,
                "factor": 128.0,
                "original_max_position_embeddings": 8192,
                "llama_4_scaling_beta": 0.1,
            },
            "first_k_dense_replace": 0,
            "moe_intermediate_size": 2048,
            "n_routed_experts": 128,
            "n_shared_experts": 1,
            "num_experts_per_tok": 4,
            "n_group": 1,
            "topk_group": 1,
            "norm_topk_prob": True,
            "routed_scaling_factor": 1.0,
            "bos_token_id": 1,
            "eos_token_id": 2,
        },
    },
    "GLM-4.5": _GLM_4_5,
    "GLM-4.5-FP8": _GLM_4_5 | {"quantization_config": _GLM_FP8},
    "GLM-4.7-Flash": {
        "architectures": ["Glm4MoeLiteForCausalLM"],
        "model_type": "glm4_moe_lite",
        "dtype": "bfloat16",
        "vocab_size": 154880,
        "hidden_size": 2048,
        "intermediate_size": 10240,
        "num_hidden_layers": 47,
        "num_attention_heads": 20,
        "num_key_value_heads": 20,
        "q_lora_rank": 768,
        "kv_lora_rank": 512,
        "qk_nope_head_dim": 192,
        "qk_rope_head_dim": 64,
        "v_head_dim": 256,
        "max_position_embeddings": 202752,
        "rope_theta": 1000000,
        "first_k_dense_replace": 1,
        "moe_intermediate_size": 1536,
        "n_routed_experts": 64,
        "n_shared_experts": 1,
        "num_experts_per_tok": 4,
        "routed_scaling_factor": 1.8,
    },
    "MiniMax-M2": {
        "architectures": ["MiniMaxM2ForCausalLM"],
        "model_type": "minimax_m2",
        "vocab_size": 200064,
        "hidden_size": 3072,
        "intermediate_size": 1536,
        "hidden_act": "silu",
        "num_hidden_layers": 62,
        "attn_type_list": [1] * 62,
        "use_mtp": True,
        "num_mtp_modules": 3,
        "rms_norm_eps": 1e-6,
        "tie_word_embeddings": False,
        "num_attention_heads": 48,
        "num_key_value_heads": 8,
        "head_dim": 128,
        "use_qk_norm": True,
        "qk_norm_type": "per_layer",
        "max_position_embeddings": 196608,
        "rope_theta": 5000000,
        "rotary_dim": 64,
        "num_local_experts": 256,
        "num_experts_per_tok": 8,
        "shared_intermediate_size": 0,
        "scoring_func": "sigmoid",
        "use_routing_bias": True,
        "quantization_config": {
            **_FP8_BLOCKS,
            "fmt": "float8_e4m3fn",
            "modules_to_not_convert": ["gate", "e_score_correction_bias", "lm_head"],
        },
    },
    "gpt-oss-120b": {
        **_GPT_OSS,
        "num_hidden_layers": 36,
        "layer_types": ["sliding_attention", "full_attention"] * 18,
        "num_local_experts": 128,
    },
    "gpt-oss-20b": {
        **_GPT_OSS,
        "num_hidden_layers": 24,
        "layer_types": ["sliding_attention", "full_attention"] * 12,
        "num_local_experts": 32,
    },
    "gemma-3-27b": {
        "architectures": ["Gemma3ForConditionalGeneration"],
        "model_type": "gemma3",
        "torch_dtype": "bfloat16",
        "eos_token_id": [1, 106],
        "text_config": {
            "model_type": "gemma3_text",
            "hidden_size": 5376,
            "intermediate_size": 21504,
            "num_hidden_layers": 62,
            "num_attention_heads": 32,
            "num_key_value_heads": 16,
            "head_dim": 128,
            "query_pre_attn_scalar": 168,
            "sliding_window": 1024,
            "rope_scaling": {"rope_type": "linear", "factor": 8.0},
        },
    },
}


def save_flagship_config(folder, name, **changes):
    """Writes only config.json. `changes` go to the text model, such as `num_hidden_layers=4`."""
    config = json.loads(json.dumps(FLAGSHIPS[name]))
    text = config.get("text_config", config)
    text |= changes
    if "layer_types" in text:
        del text["layer_types"][text["num_hidden_layers"] :]
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def save_empty_tensors(path, tensors):
    """Writes the names and shapes as bfloat16, in a sparse file that takes no room on the disk."""
    header, size = {}, 0
    for name, tensor in tensors.items():
        end = size + 2 * tensor.numel()
        header[name] = {"dtype": "BF16", "shape": list(tensor.shape), "data_offsets": [size, end]}
        size = end
    text = json.dumps(header).encode()
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        file.truncate(file.tell() + size)
    return path
