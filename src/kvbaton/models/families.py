"""The supported architectures, as their differences from Llama. Defaults are transformers'."""

import re
from typing import Literal

from msgspec import Struct

from kvbaton.models.fields import Settings, field


class MlpNames(Struct, frozen=True):
    """Within a layer's tensor names."""

    module: str = "mlp"
    gate: str = "gate_proj"
    up: str = "up_proj"
    down: str = "down_proj"


class Family(Struct, frozen=True):
    architecture: str
    defaults: Settings = {}  # for what config.json leaves out
    fixed: Settings = {}  # what other families may set, and this one may not
    ignored: tuple[str, ...] = ()  # what other families read, and this one does not
    qkv_bias: bool = False  # whatever attention_bias says
    head_norms: bool = False
    # Where sliding_window applies: "late" is from max_window_layers on.
    windowed: Literal["none", "all", "late"] = "none"
    layer_types: bool = False  # whether that setting can overrule `windowed`
    experts: MlpNames | None = None


_LLAMA = {
    "vocab_size": 32000,
    "hidden_size": 4096,
    "intermediate_size": 11008,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "max_position_embeddings": 2048,
}
_MISTRAL = _LLAMA | {
    "intermediate_size": 14336,
    "max_position_embeddings": 131072,
    "num_key_value_heads": 8,
}
_QWEN = _LLAMA | {
    "vocab_size": 151936,
    "intermediate_size": 22016,
    "max_position_embeddings": 32768,
    "num_key_value_heads": 32,
    "use_sliding_window": False,
    "sliding_window": 4096,
    "max_window_layers": 28,
}

# By model_type.
FAMILIES = {
    "llama": Family("LlamaForCausalLM", _LLAMA),
    "mistral": Family(
        "MistralForCausalLM",
        _MISTRAL | {"sliding_window": 4096},
        fixed={"attention_bias": False},
        ignored=("use_sliding_window",),
        windowed="all",
        layer_types=True,
    ),
    "mixtral": Family(
        "MixtralForCausalLM",
        _MISTRAL
        | {"rms_norm_eps": 1e-5, "rope_theta": 1e6}
        | {"num_local_experts": 8, "num_experts_per_tok": 2, "norm_topk_prob": True},
        fixed={"attention_bias": False, "norm_topk_prob": True},
        ignored=("use_sliding_window",),
        windowed="all",
        experts=MlpNames("block_sparse_moe", "w1", "w3", "w2"),
    ),
    "qwen2": Family("Qwen2ForCausalLM", _QWEN, qkv_bias=True, windowed="late", layer_types=True),
    "qwen3": Family(
        "Qwen3ForCausalLM",
        _QWEN | {"head_dim": 128},
        head_norms=True,
        windowed="late",
        layer_types=True,
    ),
    "qwen3_moe": Family(
        "Qwen3MoeForCausalLM",
        _QWEN
        | {"hidden_size": 2048, "intermediate_size": 6144, "num_hidden_layers": 24}
        | {"num_key_value_heads": 4, "moe_intermediate_size": 768}
        | {"num_local_experts": 128, "num_experts_per_tok": 8, "norm_topk_prob": False},
        head_norms=True,
        windowed="all",
        experts=MlpNames(),
    ),
}


def find_family(raw: Settings) -> Family:
    """By model_type, as in transformers, provided that `architectures` names a supported one."""
    named = field(raw, "architectures", list[str], [])
    model_type = field(raw, "model_type", str, "")
    # The first Llamas say LLaMAForCausalLM. A base model, such as LlamaModel, may have a head too.
    lowered = [re.sub("Model$", "ForCausalLM", name).lower() for name in named]
    matches = [family for family in FAMILIES.values() if family.architecture.lower() in lowered]
    if model_type in FAMILIES and (matches or not named):
        return FAMILIES[model_type]
    if matches and model_type:
        raise ValueError(f"model_type {model_type} does not go with {matches[0].architecture}")
    if matches:
        return matches[0]
    found = ", ".join(named) or model_type or "(none)"
    supported = ", ".join(family.architecture for family in FAMILIES.values())
    raise ValueError(f"the architecture {found} is not supported; these are: {supported}")
