"""Mistral Small 4: DeepSeek V3's layers, with softmax routing and queries that grow by position."""

import math
from typing import Annotated

import msgspec

from kvbaton.checkpoint.files import MISTRAL_PARAMS
from kvbaton.models.architecture import Architecture, ConfigReader
from kvbaton.models.families import deepseek_v3
from kvbaton.models.family import Family
from kvbaton.models.fields import Settings, Size, field
from kvbaton.models.rope import stated_rope

_BETA = "llama_4_scaling_beta"
_MAX_POSITION_SCALES = 1 << 16
_DEFAULT_ROPE = {
    "rope_type": "yarn",
    "factor": 128.0,
    "original_max_position_embeddings": 8192,
    "mscale": 1.0,
    "mscale_all_dim": 1.0,
    _BETA: 0.1,
}


class _Yarn(msgspec.Struct, frozen=True):
    # Whether YaRN's factor multiplies the attention scores. config.json has no such setting.
    apply_scale: bool = True


class _Params(msgspec.Struct):
    yarn: _Yarn = _Yarn()


def normalize(settings: Settings) -> Settings:
    """Takes from rope's settings those that are about the attention."""
    rope, others = stated_rope(settings, default=_DEFAULT_ROPE)
    rotated = field(settings, "qk_rope_head_dim", Size)
    share = rotated / (field(settings, "qk_nope_head_dim", Size) + rotated)
    for place in (rope, others):
        if place.pop("partial_rotary_factor", share) != share:
            raise ValueError("partial_rotary_factor must be qk_rope_head_dim's share of a head")
    rope.pop("max_position_embeddings", None)
    beta = rope.pop(_BETA, 0.0)
    return others | {"rope_parameters": rope, _BETA: beta}


def read_architecture(config: ConfigReader) -> Architecture:
    period = config.rope.original_max_position_embeddings
    num_periods = math.ceil(config.context / period)
    if num_periods > _MAX_POSITION_SCALES:
        raise ValueError("original_max_position_embeddings is too small for so long a context")
    latent = msgspec.structs.replace(
        config.latent(),
        llama_4_scaling_beta=config.get(_BETA, Annotated[float, msgspec.Meta(ge=0)]),
        positions_per_scale=period,
        num_position_scales=num_periods,
    )
    if not config.get(MISTRAL_PARAMS, _Params).yarn.apply_scale:
        query_dim = latent.qk_nope_head_dim + latent.qk_rope_head_dim
        latent = msgspec.structs.replace(latent, scale=1 / math.sqrt(query_dim))
    return config.latent_architecture(latent, deepseek_v3.read_experts(config, sigmoid=False))


FAMILY = Family(
    class_name="Mistral4ForCausalLM",
    defaults={
        **deepseek_v3.FAMILY.defaults,
        "vocab_size": 131072,
        "hidden_size": 4096,
        "intermediate_size": 12288,
        "num_hidden_layers": 36,
        "num_attention_heads": 32,
        "max_position_embeddings": 1048576,
        "q_lora_rank": 1024,
        "kv_lora_rank": 256,
        "qk_nope_head_dim": 64,
        "first_k_dense_replace": 0,
        "n_routed_experts": 128,
        "num_experts_per_tok": 4,
        "n_group": 1,
        "topk_group": 1,
        "routed_scaling_factor": 1.0,
    },
    fixed={"scoring_func": "softmax"},
    other_files=(MISTRAL_PARAMS,),
    normalize=normalize,
    read_architecture=read_architecture,
    forward=deepseek_v3.forward,
)
