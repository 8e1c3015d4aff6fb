"""Sparse attention's mathematics in plain torch."""

import torch
from torch import Tensor
from torch.nn import functional

from kvbaton.kernels.reference.ops import (
    Indices,
    cache_latents,
    compute,
    read_cache,
    rotate_pairs,
    saturate,
)
from kvbaton.kernels.sparse_ops import Indexer, SparseLatentAttention
from kvbaton.protocol.record import BLOCK_TOKENS


@compute.register(Indexer)
def _indexer(op: Indexer[Tensor], batch: Indices) -> None:
    num_rows, head_dim, top_k = batch.num_rows, op.key.shape[1], op.out.shape[1]
    cos_sin = op.cos_sin[:num_rows]
    # Each is [head, row, head size], and there is one head of keys.
    queries = op.queries[:num_rows].unflatten(1, (-1, head_dim)).transpose(0, 1)
    keys = op.key[None, :num_rows]
    keys = functional.layer_norm(keys, [head_dim], op.norm_weight, op.norm_bias, op.epsilon)
    queries = rotate_pairs(queries, cos_sin, op.interleaved)
    keys = rotate_pairs(keys, cos_sin, op.interleaved)

    # It is [head, block, token, head size].
    cache = op.kv_cache[:, :, 0].unflatten(2, (head_dim, BLOCK_TOKENS)).permute(1, 0, 3, 2)
    key_scale = 1.0 if op.kv_scales is None else float(op.kv_scales[0, 0])
    cache[:, batch.blocks(op), batch.offsets] = saturate(keys / key_scale, cache.dtype)

    for span, rows in batch.span_rows():
        (cached,) = read_cache(op, cache, span)
        for num_keys, row in enumerate(range(rows.start, rows.stop), span.start + 1):
            if num_keys > top_k:
                by_head = (cached[:num_keys] @ queries[:, row].T).relu()
                op.out[row] = _choose((by_head * op.head_weights[row]).sum(1), top_k)


@compute.register(SparseLatentAttention)
def _sparse_latent_attention(op: SparseLatentAttention[Tensor], batch: Indices) -> None:
    latent_dim, top_k = len(op.norm.weight), op.chosen.shape[1]
    queries, cache, key_scale = cache_latents(op, batch)
    for span, rows in batch.span_rows():
        (cached,) = read_cache(op, cache, span) * key_scale
        for num_keys, row in enumerate(range(rows.start, rows.stop), span.start + 1):
            keys = cached[op.chosen[row]] if num_keys > top_k else cached[:num_keys]
            weights = (queries[:, row] @ keys.T).softmax(1)
            op.out[row] = (weights @ keys[:, :latent_dim]).flatten()


def _choose(scores: Tensor, top_k: int) -> Tensor:
    scores = torch.where(scores.isnan(), torch.inf, scores)
    best_first = scores.argsort(descending=True, stable=True)
    return best_first[:top_k].sort().values
