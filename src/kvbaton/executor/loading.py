"""From a checkpoint to a runner with its KV pool and its fingerprint."""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from msgspec.structs import replace
from torch import Tensor

from kvbaton.checkpoint.files import Checkpoint
from kvbaton.checkpoint.identity import identify
from kvbaton.core.budget import max_logits_rows
from kvbaton.executor.collectives import Alone, Collectives, gather_numbers
from kvbaton.executor.decoder import Decoder
from kvbaton.executor.fingerprint import config_digest, probe_digest, rope_digest
from kvbaton.executor.probes import PROBE_TOKENS
from kvbaton.executor.runner import Broadcast, Runner
from kvbaton.executor.sharding import Spreader
from kvbaton.executor.weights import EMBEDDINGS, HEAD, WeightLoader, has_own_head
from kvbaton.grammar.compiler import Compiler
from kvbaton.grammar.guides import Guides
from kvbaton.kernels.interface import AsyncBackend, Backend
from kvbaton.models.config import ModelConfig
from kvbaton.models.memory_plan import MemoryPlan
from kvbaton.protocol.fingerprint import Fingerprint
from kvbaton.protocol.messages import ModelIdentity
from kvbaton.protocol.record import BLOCK_TOKENS

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Model:
    config: ModelConfig
    memory_plan: MemoryPlan
    backend: Backend[Any, Any]
    decoder: Decoder
    guides: Guides
    runner: Runner
    cache: Tensor
    kv_heads: range  # that `cache` holds
    fingerprint: Fingerprint
    identity: ModelIdentity


def load_model(
    checkpoint: Checkpoint,
    config: ModelConfig,
    sizes: MemoryPlan,
    kernels: Backend[Any, Any],
    on_progress: Callable[[float], None] = lambda _: None,
    collectives: Collectives | None = None,
    broadcast: Broadcast = lambda _: None,
) -> Model:
    """Loads one rank's part. With `collectives`, all ranks must call this."""
    config = _untie_own_head(checkpoint, config)
    shape, loaded, collectives = config.architecture, 0, collectives or Alone()
    heads = collectives.shard.kv_heads(shape)

    def on_values(count: int) -> None:
        nonlocal loaded
        loaded += count
        on_progress(loaded / shape.parameters)

    # All layers of a block and KV head lie together, so that a transfer moves large pieces.
    layout = [shape.num_key_value_heads, shape.num_hidden_layers, 2, BLOCK_TOKENS * shape.head_dim]
    cache = kernels.zeros([sizes.blocks, len(heads), *layout[1:]], getattr(torch, sizes.kv_dtype))
    cache.zero_()  # pages that are first touched by a handoff slow it, and the steps beside it
    dtype = getattr(torch, sizes.dtype)
    weights = WeightLoader(
        checkpoint.weight_files(), kernels, dtype, on_values, quantize=sizes.weights == "int8"
    )
    max_rows = max(sizes.max_batch_tokens, PROBE_TOKENS)
    max_spans = min(max_rows, max_logits_rows(sizes.max_running))
    spreader = Spreader(kernels, collectives)
    decoder = Decoder(config, kernels, weights, spreader, cache, max_rows, max_spans)
    weights.refuse_leftovers()
    row_hashes = gather_numbers(collectives, weights.row_hashes)
    if isinstance(kernels, AsyncBackend):
        kernels.prepare(decoder.ops, max_rows, max_spans, sizes.max_len)
    fingerprint = Fingerprint(
        weights=weights.digest(row_hashes),
        config=config_digest(shape),
        tokenizer=checkpoint.tokenizer_digest(),
        rope=rope_digest(config.rope, shape.head_dim),
        dtype=sizes.weights,
        kv_dtype=sizes.kv_dtype,
        block_layout="x".join(map(str, layout)),
        kernels=kernels.name,
        probe=probe_digest(decoder, kernels, shape.vocab_size),
    )
    guides = Guides(Compiler(checkpoint), shape.vocab_size)
    runner = Runner(decoder, kernels, guides, broadcast)
    identity = identify(checkpoint, served_names=())
    return Model(
        config, sizes, kernels, decoder, guides, runner, cache, heads, fingerprint, identity
    )


def _untie_own_head(checkpoint: Checkpoint, config: ModelConfig) -> ModelConfig:
    """A stored head that differs from the embeddings overrules config.json, as in transformers."""
    shape, files = config.architecture, checkpoint.weight_files()
    if not (shape.tie_word_embeddings and has_own_head(files, shape.vocab_size, shape.hidden_size)):
        return config
    log.warning(
        "%s differs from %s, so both are used; set tie_word_embeddings to false in config.json, "
        "or the memory plan counts only one",
        HEAD,
        EMBEDDINGS,
    )
    return replace(config, architecture=replace(shape, tie_word_embeddings=False))
