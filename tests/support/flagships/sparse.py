"""Models whose latent attention reads only the keys that an indexer chooses."""

from tests.support.flagships.formats import FP8_BLOCKS, MODELOPT_FP8_KV, in_layers
from tests.support.flagships.latent import DEEPSEEK_V3, DEEPSEEK_YARN

_GLM_5 = {
    "architectures": ["GlmMoeDsaForCausalLM"],
    "model_type": "glm_moe_dsa",
    "dtype": "bfloat16",
    "vocab_size": 154880,
    "hidden_size": 6144,
    "intermediate_size": 12288,
    "hidden_act": "silu",
    "num_hidden_layers": 78,
    "num_nextn_predict_layers": 1,
    "rms_norm_eps": 1e-5,
    "tie_word_embeddings": False,
    "num_attention_heads": 64,
    "num_key_value_heads": 64,
    "attention_bias": False,
    "head_dim": 64,
    "q_lora_rank": 2048,
    "kv_lora_rank": 512,
    "qk_head_dim": 256,
    "qk_nope_head_dim": 192,
    "qk_rope_head_dim": 64,
    "v_head_dim": 256,
    "index_n_heads": 32,
    "index_head_dim": 128,
    "index_topk": 2048,
    "indexer_rope_interleave": True,
    "max_position_embeddings": 202752,
    "rope_interleave": True,
    "rope_parameters": {"rope_type": "default", "rope_theta": 1000000},
    "first_k_dense_replace": 3,
    "moe_layer_freq": 1,
    "moe_intermediate_size": 2048,
    "n_routed_experts": 256,
    "n_shared_experts": 1,
    "num_experts_per_tok": 8,
    "n_group": 1,
    "topk_group": 1,
    "topk_method": "noaux_tc",
    "scoring_func": "sigmoid",
    "norm_topk_prob": True,
    "routed_scaling_factor": 2.5,
    "eos_token_id": [154820, 154827, 154829],
    "pad_token_id": 154820,
}
_GLM_5_2 = {
    **_GLM_5,
    "head_dim": 192,
    "max_position_embeddings": 1048576,
    "rope_parameters": {"rope_type": "default", "rope_theta": 8000000},
    "mlp_layer_types": ["dense"] * 3 + ["sparse"] * 75,
    "indexer_types": ["full"] * 2 + ["full", "shared", "shared", "shared"] * 19,
    "index_topk_freq": 4,
    "index_skip_topk_offset": 3,
    "index_topk_pattern": None,
    "index_share_for_mtp_iteration": True,
}


def _glm_fp8(layers_with_indexers):
    """The list calls the indexer's `weights_proj` by a name that no tensor has."""
    norms = ["input_layernorm", "post_attention_layernorm"]
    norms += ["self_attn.q_a_layernorm", "self_attn.kv_a_layernorm"]
    indexer = ["self_attn.indexers_proj", "self_attn.indexer.k_norm"]
    return FP8_BLOCKS | {
        "modules_to_not_convert": [
            *("lm_head", "model.embed_tokens", "model.norm"),
            *in_layers("model", range(79), *norms),
            *in_layers("model", layers_with_indexers, *indexer),
            *in_layers("model", range(3, 79), "mlp.gate", "mlp.gate.e_score_correction_bias"),
            *in_layers("model", [78], "eh_proj", "enorm", "hnorm", "shared_head.norm"),
        ]
    }


FLAGSHIPS = {
    "DeepSeek-V3.2": {
        **DEEPSEEK_V3,
        "architectures": ["DeepseekV32ForCausalLM"],
        "model_type": "deepseek_v32",
        "index_n_heads": 64,
        "index_head_dim": 128,
        "index_topk": 2048,
        "rope_scaling": DEEPSEEK_YARN,
        "quantization_config": FP8_BLOCKS | {"scale_fmt": "ue8m0"},
    },
    "GLM-5": _GLM_5,
    "GLM-5.2-FP8": {
        **_GLM_5_2,
        "moe_router_dtype": "float32",
        "quantization_config": _glm_fp8([0, 1, *range(2, 79, 4)]),
    },
    "GLM-5.2-NVFP4": {
        **_GLM_5_2,
        "layer_types": ["deepseek_sparse_attention"] * 78,
        "num_experts": 256,
        "quantization_config": {
            **MODELOPT_FP8_KV,
            "quant_algo": "NVFP4",
            "ignore": [
                *("lm_head", "model.embed_tokens"),
                *("model.layers.0*", "model.layers.1.*", "model.layers.2.*", "model.layers.78*"),
                *in_layers("model", range(3, 78), "mlp.shared_experts*", "self_attn*"),
            ],
        },
    },
}
