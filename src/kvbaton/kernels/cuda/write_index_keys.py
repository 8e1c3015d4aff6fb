"""One kernel that rotates an indexer's queries, and writes its keys to the cache."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from kvbaton.kernels.cuda.batch import DeviceBatch
from kvbaton.kernels.cuda.device import Device, pdl_wait
from kvbaton.kernels.cuda.kv_cache import PAGE, LayerCache, store_kv
from kvbaton.kernels.cuda.write_latents import pair_columns, rotate, store_rotated
from kvbaton.kernels.sparse_ops import Indexer

_TILE_HEADS = 16


def rotate_and_write_index_keys(
    device: Device,
    op: Indexer[Tensor],
    rotated_queries: Tensor,
    cache: LayerCache,
    batch: DeviceBatch,
) -> None:
    """The operation's norm must be on the device. `rotated_queries` is [row, head, head size]."""
    _, num_heads, head_dim = rotated_queries.shape
    rotary_dim = op.cos_sin.shape[1]
    device.launch(
        _write_index_keys,
        grid=(batch.num_rows, 1 + triton.cdiv(num_heads, _TILE_HEADS)),
        queries=op.queries,
        keys=op.key,
        cos_sin=op.cos_sin,
        weight=op.norm_weight,
        bias=op.norm_bias,
        slot_mapping=batch.slot_mapping[cache.group],
        rotated_queries=rotated_queries,
        kv_cache=cache.storage,
        kv_scales=cache.scales,
        EPSILON=op.epsilon,
        HEADS=num_heads,
        HEAD_DIM=head_dim,
        ROTARY_DIM=rotary_dim,
        INTERLEAVED=op.interleaved,
        BLOCK_STRIDE=cache.storage.stride(0),
        LARGEST=torch.finfo(cache.dtype).max,
        TILE_HEADS=_TILE_HEADS,
        HEAD_BLOCK=triton.next_power_of_2(head_dim),
        PAIRS_BLOCK=triton.next_power_of_2(rotary_dim // 2),
        num_warps=1,
    )


@triton.jit
def _write_index_keys(
    queries: tl.tensor, keys: tl.tensor, cos_sin: tl.tensor, weight: tl.tensor, bias: tl.tensor,
    slot_mapping: tl.tensor, rotated_queries: tl.tensor, kv_cache: tl.tensor, kv_scales: tl.tensor,
    EPSILON: tl.constexpr, HEADS: tl.constexpr, HEAD_DIM: tl.constexpr, ROTARY_DIM: tl.constexpr,
    INTERLEAVED: tl.constexpr, BLOCK_STRIDE: tl.constexpr, LARGEST: tl.constexpr,
    TILE_HEADS: tl.constexpr, HEAD_BLOCK: tl.constexpr, PAIRS_BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:  # fmt: skip
    """A row's first program has its key, and each of the others has some of its queries."""
    pdl_wait(PDL)
    row = tl.program_id(0).to(tl.int64)
    pairs: tl.constexpr = ROTARY_DIM // 2
    pair = tl.arange(0, PAIRS_BLOCK)[None, :]
    cos = tl.load(cos_sin + row * ROTARY_DIM + pair, pair < pairs, 0.0)
    sin = tl.load(cos_sin + row * ROTARY_DIM + pairs + pair, pair < pairs, 0.0)
    at = tl.arange(0, HEAD_BLOCK)[None, :]
    unrotated = (at >= ROTARY_DIM) & (at < HEAD_DIM)
    if tl.program_id(1) > 0:
        head = (tl.program_id(1) - 1) * TILE_HEADS + tl.arange(0, TILE_HEADS)[:, None]
        query = (row * HEADS + head) * HEAD_DIM
        live = head < HEADS
        rest = tl.load(queries + query + at, live & unrotated, 0.0)
        store_kv(rotated_queries + query + at, rest, live & unrotated, None, LARGEST)
        rotate(
            queries + query, rotated_queries + query, None, pair, live, cos, sin,
            pairs, INTERLEAVED, LARGEST,
        )  # fmt: skip
    else:
        slot = tl.load(slot_mapping + row).to(tl.int64)
        key = keys + row * HEAD_DIM
        cached = kv_cache + slot // PAGE * BLOCK_STRIDE + slot % PAGE * HEAD_DIM
        scale = None if kv_scales is None else tl.load(kv_scales)
        values = tl.load(key + at, at < HEAD_DIM, 0.0)
        mean = tl.sum(values) / HEAD_DIM
        centred = tl.where(at < HEAD_DIM, values - mean, 0.0)
        inverse_std = tl.rsqrt(tl.sum(centred * centred) / HEAD_DIM + EPSILON)

        values = _layer_norm(key, weight, bias, at, unrotated, mean, inverse_std)
        store_kv(cached + at, values, unrotated & (slot >= 0), scale, LARGEST)
        first, second = pair_columns(pair, pairs, INTERLEAVED)
        inside = (pair < pairs) & (slot >= 0)
        a = _layer_norm(key, weight, bias, first, inside, mean, inverse_std)
        b = _layer_norm(key, weight, bias, second, inside, mean, inverse_std)
        store_rotated(cached + pair, scale, inside, a, b, cos, sin, pairs, LARGEST)


@triton.jit
def _layer_norm(
    key: tl.tensor, weight: tl.tensor, bias: tl.tensor, at: tl.tensor, inside: tl.tensor,
    mean: tl.tensor, inverse_std: tl.tensor,
) -> tl.tensor:  # fmt: skip
    """Returns the columns `at` of the normalised key."""
    values = (tl.load(key + at, inside, 0.0) - mean) * inverse_std
    return values * tl.load(weight + at, inside, 0.0) + tl.load(bias + at, inside, 0.0)
