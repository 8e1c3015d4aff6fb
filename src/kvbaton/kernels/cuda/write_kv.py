"""One kernel that norms and rotates queries and keys, and writes keys and values to the cache."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from kvbaton.kernels.cuda.batch import DeviceBatch
from kvbaton.kernels.cuda.device import Device, pdl_wait
from kvbaton.kernels.cuda.kv_cache import PAGE, LayerCache, store_kv
from kvbaton.kernels.ops import RmsNorm


class HeadNorms(NamedTuple):
    """See Attention's `query_norm`, `key_norm` and `head_squares`."""

    query: RmsNorm[Tensor] | None
    key: RmsNorm[Tensor] | None
    squares: Tensor | None


def rotate_and_write_kv(
    device: Device,
    qkv: Tensor,
    cos_sin: Tensor | None,
    norms: HeadNorms,
    queries: Tensor,
    cache: LayerCache,
    batch: DeviceBatch,
) -> None:
    """The rotated queries go to `queries`, which is [row, KV head, group, head size]."""
    _, num_kv_heads, group, head_dim = queries.shape
    num_all_heads = 1 if norms.squares is None else norms.squares.shape[1] // 2
    device.launch(
        _write_kv,
        grid=(batch.num_rows * num_kv_heads,),
        qkv=qkv,
        cos_sin=cos_sin,
        slot_mapping=batch.slot_mapping[cache.group],
        queries=queries,
        kv_cache=cache.storage,
        kv_scales=cache.scales,
        q_weight=norms.query.weight if norms.query else None,
        Q_EPSILON=norms.query.epsilon if norms.query else 0.0,
        k_weight=norms.key.weight if norms.key else None,
        K_EPSILON=norms.key.epsilon if norms.key else 0.0,
        head_squares=norms.squares,
        ALL_HEADS=num_all_heads,
        ALL_HEADS_BLOCK=triton.next_power_of_2(num_all_heads),
        KV_HEADS=num_kv_heads,
        GROUP=group,
        HEAD_DIM=head_dim,
        ROTARY_DIM=head_dim if cos_sin is None else cos_sin.shape[1],
        HEAD_STRIDE=cache.storage.stride(1),
        LARGEST=torch.finfo(queries.dtype).max,
        GROUP_BLOCK=triton.next_power_of_2(group),
        HALF_BLOCK=triton.next_power_of_2(head_dim // 2),
        num_warps=1,
    )


@triton.jit
def _write_kv(
    qkv: tl.tensor, cos_sin: tl.tensor, slot_mapping: tl.tensor, queries: tl.tensor,
    kv_cache: tl.tensor, kv_scales: tl.tensor, q_weight: tl.tensor, Q_EPSILON: tl.constexpr,
    k_weight: tl.tensor, K_EPSILON: tl.constexpr, head_squares: tl.tensor, ALL_HEADS: tl.constexpr,
    ALL_HEADS_BLOCK: tl.constexpr, KV_HEADS: tl.constexpr, GROUP: tl.constexpr,
    HEAD_DIM: tl.constexpr, ROTARY_DIM: tl.constexpr, HEAD_STRIDE: tl.constexpr,
    LARGEST: tl.constexpr, GROUP_BLOCK: tl.constexpr, HALF_BLOCK: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """Each program has one row and one KV head, with that head's group of query heads."""
    pdl_wait(PDL)
    row = (tl.program_id(0) // KV_HEADS).to(tl.int64)
    kv_head = tl.program_id(0) % KV_HEADS
    slot = tl.load(slot_mapping + row).to(tl.int64)
    at = tl.arange(0, HALF_BLOCK)[None, :]
    one_head = tl.zeros((1, 1), tl.int32)  # makes a column of one pointer
    if cos_sin is None:  # every angle is zero
        cos = tl.full((1, HALF_BLOCK), 1.0, tl.float32)
        sin = tl.zeros((1, HALF_BLOCK), tl.float32)
    else:
        cos = tl.load(cos_sin + row * ROTARY_DIM + at, at < ROTARY_DIM // 2, 0.0)
        sin = tl.load(cos_sin + row * ROTARY_DIM + ROTARY_DIM // 2 + at, at < ROTARY_DIM // 2, 0.0)
    qkv_row = qkv + row * (GROUP + 2) * KV_HEADS * HEAD_DIM
    key = qkv_row + (GROUP * KV_HEADS + kv_head) * HEAD_DIM
    whole = tl.arange(0, 2 * HALF_BLOCK)
    value = tl.load(key + KV_HEADS * HEAD_DIM + whole, whole < HEAD_DIM, 0.0)

    member = tl.arange(0, GROUP_BLOCK)[:, None]
    heads = (kv_head * GROUP + member) * HEAD_DIM
    q_squares, k_squares = None, None
    if head_squares is not None:  # the norms span all heads, and each head has its own weights
        q_squares = _mean_over_heads(head_squares, row, ALL_HEADS, ALL_HEADS_BLOCK)
        k_squares = _mean_over_heads(head_squares + 1, row, ALL_HEADS, ALL_HEADS_BLOCK)
        q_weight += (kv_head * GROUP + member % GROUP) * HEAD_DIM
        k_weight += kv_head * HEAD_DIM
    rotated_queries = queries + row * GROUP * KV_HEADS * HEAD_DIM + heads
    _rotate(
        qkv_row + heads, rotated_queries, None, at, member < GROUP, cos, sin,
        q_weight, q_squares, Q_EPSILON, HEAD_DIM, ROTARY_DIM // 2, HALF_BLOCK, LARGEST,
    )  # fmt: skip

    # A weight of 0 does not hide a NaN value from earlier tokens, but a mask hides a NaN key.
    # So a NaN in the value is moved to the key.
    cos = tl.where(tl.max((value != value).to(tl.int32)) > 0, float("nan"), cos)
    value = tl.where(value == value, value, 0.0)
    key_scale = None if kv_scales is None else tl.load(kv_scales + kv_head)
    value_scale = None if kv_scales is None else tl.load(kv_scales + KV_HEADS + kv_head)
    cached_key = (
        kv_cache + (slot // PAGE * KV_HEADS + kv_head) * HEAD_STRIDE + slot % PAGE * HEAD_DIM
    )
    _rotate(
        key + one_head, cached_key + one_head, key_scale, at, slot >= 0, cos, sin,
        k_weight, k_squares, K_EPSILON, HEAD_DIM, ROTARY_DIM // 2, HALF_BLOCK, LARGEST,
    )  # fmt: skip
    inside = (whole < HEAD_DIM) & (slot >= 0)
    store_kv(cached_key + PAGE * HEAD_DIM + whole, value, inside, value_scale, LARGEST)


@triton.jit
def _mean_over_heads(
    squares: tl.tensor, row: tl.tensor, ALL_HEADS: tl.constexpr, BLOCK: tl.constexpr
) -> tl.tensor:
    head = tl.arange(0, BLOCK)
    return (
        tl.sum(tl.load(squares + 2 * (row * ALL_HEADS + head), head < ALL_HEADS, 0.0)) / ALL_HEADS
    )


@triton.jit
def _rotate(
    heads: tl.tensor, out: tl.tensor, out_scale: tl.tensor, at: tl.tensor, live: tl.tensor,
    cos: tl.tensor, sin: tl.tensor, weight: tl.tensor, squares: tl.tensor, EPSILON: tl.constexpr,
    HEAD_DIM: tl.constexpr, PAIRS: tl.constexpr, HALF_BLOCK: tl.constexpr, LARGEST: tl.constexpr,
) -> None:  # fmt: skip
    """`heads` and `out` are columns of pointers, one to each head.

    If `squares` is given, the norm takes that for each head's sum of squares.
    """
    inside = live & (at < PAIRS)
    a = tl.load(heads + at, inside, 0.0)
    b = tl.load(heads + PAIRS + at, inside, 0.0)
    is_partial: tl.constexpr = 2 * PAIRS < HEAD_DIM
    if is_partial:
        rest_at = 2 * PAIRS + tl.arange(0, 2 * HALF_BLOCK)[None, :]
        rest_inside = live & (rest_at < HEAD_DIM)
        rest = tl.load(heads + rest_at, rest_inside, 0.0)
    if weight is not None:
        if squares is None:
            squares = tl.sum(a * a + b * b, 1, keep_dims=True)
            if is_partial:
                squares += tl.sum(rest * rest, 1, keep_dims=True)
        scale = tl.rsqrt(squares / HEAD_DIM + EPSILON)
        a = a * scale * tl.load(weight + at, at < PAIRS, 0.0)
        b = b * scale * tl.load(weight + PAIRS + at, at < PAIRS, 0.0)
        if is_partial:
            rest = rest * scale * tl.load(weight + rest_at, rest_at < HEAD_DIM, 0.0)
    store_kv(out + at, a * cos - b * sin, inside, out_scale, LARGEST)
    store_kv(out + PAIRS + at, b * cos + a * sin, inside, out_scale, LARGEST)
    if is_partial:
        store_kv(out + rest_at, rest, rest_inside, out_scale, LARGEST)
