"""GLM-4.7-Flash: DeepSeek V3's layers, with a list of those that have experts."""

from kvbaton.models.architecture import Architecture, ConfigReader
from kvbaton.models.families import deepseek_v3
from kvbaton.models.family import Family


def read_architecture(config: ConfigReader) -> Architecture:
    sparse_layers = deepseek_v3.read_sparse_layers(config, usual_dense_layers=1)
    experts = deepseek_v3.read_experts(config, sparse_layers)
    return config.latent_architecture(config.latent(), experts)


FAMILY = Family(
    class_name="Glm4MoeLiteForCausalLM",
    defaults={
        **deepseek_v3.FAMILY.defaults,
        "vocab_size": 154880,
        "hidden_size": 2048,
        "intermediate_size": 10240,
        "num_hidden_layers": 47,
        "num_attention_heads": 20,
        "max_position_embeddings": 202752,
        "rms_norm_eps": 1e-5,
        "q_lora_rank": 768,
        "qk_nope_head_dim": 192,
        "v_head_dim": 256,
        "moe_intermediate_size": 1536,
        "n_routed_experts": 64,
        "num_experts_per_tok": 4,
        "n_group": 1,
        "topk_group": 1,
        "routed_scaling_factor": 1.8,
    },
    fixed=deepseek_v3.FAMILY.fixed,
    read_architecture=read_architecture,
    forward=deepseek_v3.forward,
)
