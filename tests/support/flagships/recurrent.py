"""Hybrid models, most of whose layers keep a recurrent state."""

from tests.support.flagships.formats import (
    FP8_BLOCKS,
    MODELOPT_FP8,
    MODELOPT_FP8_KV,
    MODELOPT_NVFP4,
    in_layers,
)

_WRAPPED = "model.language_model"
_DELTA_NET = {
    "full_attention_interval": 4,
    "linear_conv_kernel_dim": 4,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_num_key_heads": 16,
    "head_dim": 256,
    "hidden_act": "silu",
    "rms_norm_eps": 1e-6,
    "max_position_embeddings": 262144,
    "mlp_only_layers": [],
}


def _qwen3_5(num_layers, **sizes):
    is_moe = "num_experts" in sizes
    model_type = "qwen3_5_moe" if is_moe else "qwen3_5"
    return {
        "architectures": [f"Qwen3_5{'Moe' if is_moe else ''}ForConditionalGeneration"],
        "model_type": model_type,
        "tie_word_embeddings": False,
        "text_config": {
            **_DELTA_NET,
            **sizes,
            "model_type": f"{model_type}_text",
            "dtype": "bfloat16",
            "mamba_ssm_dtype": "float32",
            "vocab_size": 248320,
            "num_hidden_layers": num_layers,
            "layer_types": (["linear_attention"] * 3 + ["full_attention"]) * (num_layers // 4),
            "mtp_num_hidden_layers": 1,
            "mtp_use_dedicated_embeddings": False,
            "attention_bias": False,
            "attn_output_gate": True,
            "rope_parameters": {
                "rope_type": "default",
                "rope_theta": 10000000,
                "partial_rotary_factor": 0.25,
                "mrope_interleaved": True,
                "mrope_section": [11, 11, 10],
            },
            "eos_token_id": 248044,
        },
    }


def _delta_nets(num_layers):
    return [layer for layer in range(num_layers) if layer % 4 != 3]


def _attentions(num_layers):
    return range(3, num_layers, 4)


_27B = {
    "hidden_size": 5120,
    "intermediate_size": 17408,
    "num_attention_heads": 24,
    "num_key_value_heads": 4,
    "linear_num_value_heads": 48,
}
_35B = {
    "hidden_size": 2048,
    "num_attention_heads": 16,
    "num_key_value_heads": 2,
    "linear_num_value_heads": 32,
    "num_experts": 256,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 512,
    "shared_expert_intermediate_size": 512,
}
_397B = {
    "hidden_size": 4096,
    "num_attention_heads": 32,
    "num_key_value_heads": 2,
    "linear_num_value_heads": 64,
    "num_experts": 512,
    "num_experts_per_tok": 10,
    "moe_intermediate_size": 1024,
    "shared_expert_intermediate_size": 1024,
}
_27B_IN_FP8 = [
    *in_layers(_WRAPPED, _delta_nets(64), "linear_attn.in_proj_qkv", "linear_attn.in_proj_z"),
    *in_layers(_WRAPPED, _delta_nets(64), "linear_attn.out_proj"),
    *in_layers(_WRAPPED, _attentions(64), *(f"self_attn.{letter}_proj" for letter in "qkvo")),
]
_27B_IN_NVFP4 = [
    "lm_head",
    *in_layers(_WRAPPED, range(64), "mlp.gate_proj", "mlp.up_proj", "mlp.down_proj"),
]
_QWEN = {
    "Qwen3.5-27B": _qwen3_5(64, **_27B),
    "Qwen3.6-27B-NVFP4": {
        **_qwen3_5(64, **_27B, output_gate_type="swish", partial_rotary_factor=0.25),
        "dtype": "bfloat16",
        "quantization_config": {
            **MODELOPT_FP8_KV,
            "quant_algo": "MIXED_PRECISION",
            "quantized_layers": {
                **dict.fromkeys(_27B_IN_FP8, MODELOPT_FP8),
                **dict.fromkeys(_27B_IN_NVFP4, MODELOPT_NVFP4 | {"quant_algo": "W4A16_NVFP4"}),
            },
            "ignore": ["mtp*", "mtp.layers.0*"],
        },
    },
    "Qwen3.5-35B-A3B-GPTQ-Int4": {
        **_qwen3_5(40, **_35B),
        "quantization_config": {
            "quant_method": "gptq",
            "bits": 4,
            "group_size": 128,
            "sym": True,
            "desc_act": False,
            "modules_to_not_convert": [],
            "dynamic": {
                "lm_head": {},
                f"{_WRAPPED}.embed_tokens": {},
                "-:.*attn.*": {},
                "-:.*shared_expert.*": {},
                "-:.*mtp.*": {},
                "-:.*visual.*": {},
            },
        },
    },
    "Qwen3.5-397B-A17B-FP8": {
        **_qwen3_5(60, **_397B),
        "quantization_config": {
            **FP8_BLOCKS,
            "modules_to_not_convert": [
                *("lm_head", f"{_WRAPPED}.embed_tokens", "mtp.fc"),
                *in_layers(_WRAPPED, _delta_nets(60), "linear_attn.conv1d"),
                *in_layers(_WRAPPED, _delta_nets(60), "linear_attn.in_proj_a"),
                *in_layers(_WRAPPED, _delta_nets(60), "linear_attn.in_proj_b"),
                *in_layers(_WRAPPED, range(60), "mlp.gate", "mlp.shared_expert_gate"),
            ],
        },
    },
    "Qwen3.5-397B-A17B-NVFP4": {
        **_qwen3_5(60, **_397B, partial_rotary_factor=0.25),
        "dtype": "bfloat16",
        "quantization_config": {
            **MODELOPT_FP8_KV,
            "quant_algo": "NVFP4",
            "ignore": [
                *("lm_head", "*.mlp.shared_expert.*", "model.visual*", "mtp.layers.0*"),
                *in_layers(_WRAPPED, _delta_nets(60), "linear_attn*"),
                *in_layers(_WRAPPED, _attentions(60), "self_attn*"),
                *in_layers(_WRAPPED, range(60), "mlp.shared_expert*", "mlp.shared_expert_gate"),
            ],
        },
    },
    "Qwen3-Next-80B-A3B-FP8": {
        **_DELTA_NET,
        **_35B,
        "architectures": ["Qwen3NextForCausalLM"],
        "model_type": "qwen3_next",
        "torch_dtype": "bfloat16",
        "vocab_size": 151936,
        "intermediate_size": 5120,
        "num_hidden_layers": 48,
        "tie_word_embeddings": False,
        "use_sliding_window": False,
        "partial_rotary_factor": 0.25,
        "rope_theta": 10000000,
        "rope_scaling": None,
        "decoder_sparse_step": 1,
        "num_experts": 512,
        "num_experts_per_tok": 10,
        "norm_topk_prob": True,
        "bos_token_id": 151643,
        "eos_token_id": 151645,
        "quantization_config": {
            **FP8_BLOCKS,
            "modules_to_not_convert": [
                "lm_head",
                *in_layers("model", _delta_nets(48), "linear_attn.conv1d"),
                *in_layers("model", _delta_nets(48), "linear_attn.in_proj_ba"),
                *in_layers("model", range(48), "mlp.gate", "mlp.shared_expert_gate"),
            ],
        },
    },
}

_NANO_LAYERS = "MEMEM*EMEMEM*EMEMEM*EMEMEM*EMEMEM*EMEMEMEM*EMEMEMEME"
_SUPER_LAYERS = (
    "MEMEMEM*EMEMEMEM*EMEMEMEM*EMEMEMEMEM*EMEMEMEMEM*EMEMEMEMEM*EMEMEMEMEM*EMEMEMEM*EMEMEMEME"
)
_NANO = {
    "architectures": ["NemotronHForCausalLM"],
    "model_type": "nemotron_h",
    "torch_dtype": "bfloat16",
    "vocab_size": 131072,
    "hidden_size": 2688,
    "intermediate_size": 1856,
    "mlp_hidden_act": "relu2",
    "mlp_bias": False,
    "num_hidden_layers": 52,
    "hybrid_override_pattern": _NANO_LAYERS,
    "layer_norm_epsilon": 1e-5,
    "norm_eps": 1e-5,
    "residual_in_fp32": False,
    "tie_word_embeddings": False,
    "num_attention_heads": 32,
    "num_key_value_heads": 2,
    "head_dim": 128,
    "attention_bias": False,
    "sliding_window": None,
    "max_position_embeddings": 262144,
    "partial_rotary_factor": 1.0,
    "rope_theta": 10000,
    "mamba_num_heads": 64,
    "mamba_head_dim": 64,
    "mamba_hidden_act": "silu",
    "mamba_proj_bias": False,
    "mamba_ssm_cache_dtype": "float32",
    "ssm_state_size": 128,
    "n_groups": 8,
    "expand": 2,
    "chunk_size": 128,
    "conv_kernel": 4,
    "use_bias": False,
    "use_conv_bias": True,
    "use_mamba_kernels": True,
    "time_step_min": 0.001,
    "time_step_max": 0.1,
    "time_step_floor": 0.0001,
    "moe_intermediate_size": 1856,
    "moe_shared_expert_intermediate_size": 3712,
    "n_routed_experts": 128,
    "n_shared_experts": 1,
    "num_experts_per_tok": 6,
    "n_group": 1,
    "topk_group": 1,
    "norm_topk_prob": True,
    "routed_scaling_factor": 2.5,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "pad_token_id": 0,
}
_SUPER = {
    **_NANO,
    "hidden_size": 4096,
    "intermediate_size": 2688,
    "num_hidden_layers": 88,
    "hybrid_override_pattern": _SUPER_LAYERS,
    "num_nextn_predict_layers": 1,
    "mtp_hybrid_override_pattern": "*E",
    "mamba_num_heads": 128,
    "time_step_limit": [0.0, float("inf")],
    "moe_latent_size": 1024,
    "moe_intermediate_size": 2688,
    "moe_shared_expert_intermediate_size": 5376,
    "moe_shared_expert_overlap": False,
    "n_routed_experts": 512,
    "num_experts_per_tok": 22,
    "routed_scaling_factor": 5.0,
}


def _mixers(pattern, kind, *modules):
    """Lists the modules of each layer at which the pattern goes on with `kind`."""
    layers = [layer for layer in range(len(pattern)) if pattern.startswith(kind, layer)]
    return in_layers("backbone", layers, *(f"mixer.{module}" for module in modules))


_SUPER_IN_FP8 = [
    *_mixers(_SUPER_LAYERS, "M", "in_proj", "out_proj"),
    *_mixers(_SUPER_LAYERS, "E", "shared_experts.up_proj", "shared_experts.down_proj"),
]
_SUPER_IN_NVFP4 = [
    *_mixers(_SUPER_LAYERS, "E", *(f"experts.{expert}.up_proj" for expert in range(512))),
    *_mixers(_SUPER_LAYERS, "E", *(f"experts.{expert}.down_proj" for expert in range(512))),
]

FLAGSHIPS = _QWEN | {"Nemotron-3-Nano-NVFP4": _NANO, "Nemotron-3-Super-NVFP4": _SUPER}
SIDE_FILES = {
    "Nemotron-3-Nano-NVFP4": {
        "quantization": {
            **MODELOPT_NVFP4,
            "kv_cache_quant_algo": "FP8",
            "exclude_modules": [
                "lm_head",
                *_mixers(_NANO_LAYERS, "M", "conv1d"),
                *_mixers(_NANO_LAYERS, "M*", "in_proj", "out_proj"),
                *_mixers(_NANO_LAYERS, "*", "q_proj", "k_proj", "v_proj", "o_proj"),
            ],
        }
    },
    # This follows the recipe that NVIDIA publishes for it.
    "Nemotron-3-Super-NVFP4": {
        "quantization": {
            "quant_algo": "MIXED_PRECISION",
            "kv_cache_quant_algo": "FP8",
            "quantized_layers": {
                **dict.fromkeys(_SUPER_IN_FP8, MODELOPT_FP8),
                **dict.fromkeys(_SUPER_IN_NVFP4, MODELOPT_NVFP4),
            },
        }
    },
}
