"""DeepSeek V3.2: V3's layers, in which an indexer chooses the keys that each token attends to."""

from collections.abc import Sequence
from typing import Literal

import msgspec

from kvbaton.models.architecture import Architecture, ConfigReader, FamilySettings
from kvbaton.models.families import deepseek_v3
from kvbaton.models.family import Family
from kvbaton.models.fields import Count, Settings, Size, field
from kvbaton.models.layers import Builder

# transformers has had both names for the one kind of layer.
_LayerType = Literal["indexed_attention", "deepseek_sparse_attention"]


class IndexerSettings(FamilySettings, frozen=True):
    index_n_heads: int
    index_head_dim: int
    index_topk: int
    indexer_rope_interleave: bool
    shared_layers: tuple[int, ...] = ()  # they have no indexer, and take the latest one's choice


def forward(model: Builder) -> None:
    settings = model.family_settings(IndexerSettings)
    hidden = model.embedding("model.embed_tokens")
    cos_sin = model.rotary_table()
    for layer in model.layers("model.layers"):
        x = layer.rms_norm(hidden, "input_layernorm")
        query_latent = deepseek_v3.query_latent(layer, x)
        if layer.index not in settings.shared_layers:  # which the first layer never is
            chosen = layer.indexer(
                x,
                query_latent,
                cos_sin,
                "self_attn.indexer",
                num_heads=settings.index_n_heads,
                head_dim=settings.index_head_dim,
                top_k=settings.index_topk,
                interleaved=settings.indexer_rope_interleave,
            )
        queries = layer.query_linear(query_latent, "self_attn.q_b_proj")
        deepseek_v3.attend(layer, x, queries, cos_sin, chosen)
        deepseek_v3.feed_forward(layer, hidden)
    model.lm_head(model.rms_norm(hidden, "model.norm"), "lm_head")


def read_architecture(config: ConfigReader, shared_layers: Sequence[int] = ()) -> Architecture:
    latent = config.latent()
    if latent.q_lora_rank is None:
        raise ValueError("q_lora_rank must be given, since the indexer reads the queries' latent")
    settings = IndexerSettings(
        index_n_heads=config.get("index_n_heads", Size),
        index_head_dim=config.get("index_head_dim", Size),
        index_topk=config.get("index_topk", Size),
        indexer_rope_interleave=config.get("indexer_rope_interleave", bool),
        shared_layers=tuple(shared_layers),
    )
    if settings.index_head_dim < latent.qk_rope_head_dim:
        raise ValueError("index_head_dim must be at least qk_rope_head_dim")
    num_dense = config.get("first_k_dense_replace", Count)
    sparse_layers = deepseek_v3.read_sparse_layers(config, usual_dense_layers=num_dense)
    experts = deepseek_v3.read_experts(config, sparse_layers)
    architecture = config.latent_architecture(latent, experts)
    return msgspec.structs.replace(architecture, family_settings=settings)


def normalize(settings: Settings) -> Settings:
    """Checks `layer_types` and drops it, since for other families it is about sliding windows."""
    field(settings, "layer_types", list[_LayerType], [])
    if "num_experts" in settings:  # in transformers, this name overrules the usual one
        settings = settings | {"n_routed_experts": settings["num_experts"]}
    return {name: value for name, value in settings.items() if name != "layer_types"}


# transformers ignores the settings of rope and of shared layers here, while other servers follow
# them. So only the values on which all agree are accepted.
FAMILY = Family(
    class_name="DeepseekV32ForCausalLM",
    defaults={
        **deepseek_v3.FAMILY.defaults,
        "max_position_embeddings": 163840,
        "index_n_heads": 64,
        "index_head_dim": 128,
        "index_topk": 2048,
        "indexer_rope_interleave": False,
    },
    fixed={
        **deepseek_v3.FAMILY.fixed,
        "rope_interleave": True,
        "indexer_rope_interleave": False,
        "index_topk_freq": 1,
        "index_topk_pattern": None,
        "indexer_types": None,
    },
    normalize=normalize,
    read_architecture=read_architecture,
    forward=forward,
)
