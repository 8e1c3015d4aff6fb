"""From a checkpoint to a runner with its KV pool and its fingerprint."""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from msgspec.structs import replace
from torch import Tensor

from kvbaton.core.budget import max_logits_rows
from kvbaton.kernels.interface import Kernels, Queueing
from kvbaton.model.checkpoint import Checkpoint
from kvbaton.model.collectives import Alone, Collectives, gather_numbers
from kvbaton.model.config import ModelConfig
from kvbaton.model.decoder import Decoder
from kvbaton.model.fingerprint import config_digest, probe_digest, rope_digest
from kvbaton.model.grammar import Compiler, Guides
from kvbaton.model.identity import identify
from kvbaton.model.probes import PROBE_TOKENS
from kvbaton.model.runner import Runner
from kvbaton.model.sizing import Sizes
from kvbaton.model.spread import Spreader
from kvbaton.model.weights import EMBEDDINGS, HEAD, WeightLoader, has_own_head
from kvbaton.protocol.fingerprint import Fingerprint
from kvbaton.protocol.messages import ModelIdentity
from kvbaton.protocol.record import BLOCK_TOKENS

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Model:
    config: ModelConfig
    sizes: Sizes
    kernels: Kernels[Any, Any]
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
    sizes: Sizes,
    kernels: Kernels[Any, Any],
    on_progress: Callable[[float], None] = lambda _: None,
    collectives: Collectives | None = None,
) -> Model:
    """Loads one rank's part. With `collectives`, all ranks must call this."""
    config = _untie_own_head(checkpoint, config)
    shape, loaded, collectives = config.shape, 0, collectives or Alone()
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
    if isinstance(kernels, Queueing):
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
    runner = Runner(decoder, kernels, guides)
    identity = identify(checkpoint, served_names=())
    return Model(
        config, sizes, kernels, decoder, guides, runner, cache, heads, fingerprint, identity
    )


def _untie_own_head(checkpoint: Checkpoint, config: ModelConfig) -> ModelConfig:
    """A stored head that differs from the embeddings overrules config.json, as in transformers."""
    shape, files = config.shape, checkpoint.weight_files()
    if not (shape.tie_word_embeddings and has_own_head(files, shape.vocab_size, shape.hidden_size)):
        return config
    log.warning(
        "%s differs from %s, so both are used; set tie_word_embeddings to false in config.json, "
        "or the memory plan counts only one",
        HEAD,
        EMBEDDINGS,
    )
    return replace(config, shape=replace(shape, tie_word_embeddings=False))
