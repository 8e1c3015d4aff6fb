"""GLM-5: DeepSeek V3.2's layers, of which some may share the choice of an earlier indexer."""

from typing import Annotated, Literal

from msgspec import Meta

from kvbaton.models.architecture import Architecture, ConfigReader
from kvbaton.models.families import deepseek_v3, deepseek_v32
from kvbaton.models.family import Family

_IndexerTypes = list[Literal["full", "shared"]]
_Pattern = Annotated[str, Meta(pattern="^[FS]*$")]  # a letter for each layer: full or shared


def read_shared_layers(config: ConfigReader) -> list[int]:
    """Goes by the first that is given of a list, a pattern and a period, as transformers does."""
    if kinds := config.get("indexer_types", _IndexerTypes, []):
        setting = "indexer_types"
        is_shared = [kind == "shared" for kind in kinds]
    elif kinds := config.get("index_topk_pattern", _Pattern | _IndexerTypes, []):
        setting = "index_topk_pattern"
        is_shared = [kind in ("S", "shared") for kind in kinds]
    else:
        setting = "index_skip_topk_offset"
        period = max(config.get("index_topk_freq", int), 1)
        last_leading = config.get(setting, int) - 1  # all layers up to this one have an indexer
        distances = [max(layer - last_leading, 0) for layer in range(config.num_layers)]
        is_shared = [distance % period != 0 for distance in distances]
    if len(is_shared) != config.num_layers:
        raise ValueError(f"{setting} must have num_hidden_layers entries")
    if is_shared[0]:
        raise ValueError(f"{setting} leaves the first layer without an indexer")
    return [layer for layer in range(config.num_layers) if is_shared[layer]]


def read_architecture(config: ConfigReader) -> Architecture:
    return deepseek_v32.read_architecture(config, read_shared_layers(config))


FAMILY = Family(
    class_name="GlmMoeDsaForCausalLM",
    defaults={
        **deepseek_v32.FAMILY.defaults,
        "vocab_size": 154880,
        "hidden_size": 6144,
        "intermediate_size": 12288,
        "num_hidden_layers": 78,
        "num_attention_heads": 64,
        "max_position_embeddings": 202752,
        "rms_norm_eps": 1e-5,
        "q_lora_rank": 2048,
        "qk_nope_head_dim": 192,
        "v_head_dim": 256,
        "n_group": 1,
        "topk_group": 1,
        "index_n_heads": 32,
        "indexer_rope_interleave": True,
        "index_topk_freq": 1,
        "index_skip_topk_offset": 2,
    },
    fixed={**deepseek_v3.FAMILY.fixed, "rope_interleave": True, "indexer_rope_interleave": True},
    normalize=deepseek_v32.normalize,
    read_architecture=read_architecture,
    forward=deepseek_v32.forward,
)
