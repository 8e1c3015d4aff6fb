"""One kernel that prepares the queries of latent attention, and writes its keys to the cache."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from kvbaton.kernels.cuda.batch import DeviceBatch
from kvbaton.kernels.cuda.device import Device, pdl_wait
from kvbaton.kernels.cuda.kv_cache import PAGE, LayerCache, store_kv
from kvbaton.kernels.cuda.latent_attention import Queries
from kvbaton.kernels.ops import LatentAttention, RmsNorm

_TILE_HEADS = 4


def rotate_and_write_latents(
    device: Device,
    op: LatentAttention[Tensor],
    norm: RmsNorm[Tensor],
    queries: Queries,
    cache: LayerCache,
    batch: DeviceBatch,
) -> None:
    """`norm` is the operation's, on the device. It writes both parts of `queries`."""
    _, num_heads, rotary_dim = queries.rotated.shape
    latent_dim = len(norm.weight)
    device.launch(
        _write_latents,
        grid=(batch.num_rows, 1 + triton.cdiv(num_heads, _TILE_HEADS)),
        absorbed=op.absorbed,
        queries=op.queries,
        latent=op.latent,
        cos_sin=op.cos_sin,
        weight=norm.weight,
        slot_mapping=batch.slot_mapping[cache.group],
        converted=None if queries.absorbed is op.absorbed else queries.absorbed,
        rotated_queries=queries.rotated,
        kv_cache=cache.storage,
        kv_scales=cache.scales,
        EPSILON=norm.epsilon,
        HEADS=num_heads,
        QUERY_DIM=op.queries.shape[1] // num_heads,
        LATENT_DIM=latent_dim,
        ROTARY_DIM=rotary_dim,
        INTERLEAVED=op.interleaved,
        BLOCK_STRIDE=cache.storage.stride(0),
        LARGEST=torch.finfo(cache.dtype).max,
        TILE_HEADS=_TILE_HEADS,
        LATENT_BLOCK=triton.next_power_of_2(latent_dim),
        PAIRS_BLOCK=triton.next_power_of_2(rotary_dim // 2),
        num_warps=1,
    )


@triton.jit
def _write_latents(
    absorbed: tl.tensor, queries: tl.tensor, latent: tl.tensor, cos_sin: tl.tensor,
    weight: tl.tensor, slot_mapping: tl.tensor, converted: tl.tensor, rotated_queries: tl.tensor,
    kv_cache: tl.tensor, kv_scales: tl.tensor,
    EPSILON: tl.constexpr, HEADS: tl.constexpr, QUERY_DIM: tl.constexpr, LATENT_DIM: tl.constexpr,
    ROTARY_DIM: tl.constexpr, INTERLEAVED: tl.constexpr, BLOCK_STRIDE: tl.constexpr,
    LARGEST: tl.constexpr, TILE_HEADS: tl.constexpr, LATENT_BLOCK: tl.constexpr,
    PAIRS_BLOCK: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """A row's first program has its key, and each of the others has some of its queries."""
    pdl_wait(PDL)
    row = tl.program_id(0).to(tl.int64)
    pairs: tl.constexpr = ROTARY_DIM // 2
    pair = tl.arange(0, PAIRS_BLOCK)[None, :]
    cos = tl.load(cos_sin + row * ROTARY_DIM + pair, pair < pairs, 0.0)
    sin = tl.load(cos_sin + row * ROTARY_DIM + pairs + pair, pair < pairs, 0.0)
    slot = tl.load(slot_mapping + row).to(tl.int64)
    if tl.program_id(1) > 0:
        head = (tl.program_id(1) - 1) * TILE_HEADS + tl.arange(0, TILE_HEADS)[:, None]
        query = row * HEADS + head
        if converted is not None:
            column = tl.arange(0, LATENT_BLOCK)[None, :]
            inside = (head < HEADS) & (column < LATENT_DIM) & (slot >= 0)
            q = tl.load(absorbed + query * LATENT_DIM + column, inside, 0.0).to(tl.float32)
            store_kv(converted + query * LATENT_DIM + column, q, inside, None, LARGEST)
        rotate(
            queries + (query + 1) * QUERY_DIM - ROTARY_DIM, rotated_queries + query * ROTARY_DIM,
            None, pair, head < HEADS, cos, sin, pairs, INTERLEAVED, LARGEST,
        )  # fmt: skip
    else:
        key = latent + row * (LATENT_DIM + ROTARY_DIM)
        cached = kv_cache + slot // PAGE * BLOCK_STRIDE + slot % PAGE * (LATENT_DIM + ROTARY_DIM)
        scale = None if kv_scales is None else tl.load(kv_scales)
        at = tl.arange(0, LATENT_BLOCK)
        values = tl.load(key + at, at < LATENT_DIM, 0.0)
        values *= tl.rsqrt(tl.sum(values * values) / LATENT_DIM + EPSILON)
        values *= tl.load(weight + at, at < LATENT_DIM, 0.0)
        # A weight of 0 does not hide a NaN value from earlier tokens, but a mask hides a NaN key.
        # So a NaN in the latent is moved to the rotated values, which are only a key.
        key_cos = tl.where(tl.max((values != values).to(tl.int32)) > 0, float("nan"), cos)
        values = tl.where(values == values, values, 0.0)
        store_kv(cached + at, values, (at < LATENT_DIM) & (slot >= 0), scale, LARGEST)
        rotate(
            key + LATENT_DIM, cached + LATENT_DIM, scale, pair, slot >= 0, key_cos, sin,
            pairs, INTERLEAVED, LARGEST,
        )  # fmt: skip


@triton.jit
def rotate(
    x: tl.tensor, out: tl.tensor, out_scale: tl.tensor, pair: tl.tensor, live: tl.tensor,
    cos: tl.tensor, sin: tl.tensor, PAIRS: tl.constexpr, INTERLEAVED: tl.constexpr,
    LARGEST: tl.constexpr,
) -> None:  # fmt: skip
    inside = live & (pair < PAIRS)
    first, second = pair_columns(pair, PAIRS, INTERLEAVED)
    a = tl.load(x + first, inside, 0.0)
    b = tl.load(x + second, inside, 0.0)
    store_rotated(out + pair, out_scale, inside, a, b, cos, sin, PAIRS, LARGEST)


@triton.jit
def pair_columns(
    pair: tl.tensor, PAIRS: tl.constexpr, INTERLEAVED: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    first = 2 * pair if INTERLEAVED else pair
    return first, first + (1 if INTERLEAVED else PAIRS)


@triton.jit
def store_rotated(
    out: tl.tensor, out_scale: tl.tensor, inside: tl.tensor, a: tl.tensor, b: tl.tensor,
    cos: tl.tensor, sin: tl.tensor, PAIRS: tl.constexpr, LARGEST: tl.constexpr,
) -> None:  # fmt: skip
    """Rotates the pairs of `a` and `b`, and stores their first values and then the second ones."""
    store_kv(out, a * cos - b * sin, inside, out_scale, LARGEST)
    store_kv(out + PAIRS, b * cos + a * sin, inside, out_scale, LARGEST)
