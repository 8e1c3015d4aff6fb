"""One kernel that norms and rotates queries and keys, and writes keys and values to the cache."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from kvbaton.kernels.cuda.batch import DeviceBatch
from kvbaton.kernels.cuda.device import Device, pdl_wait
from kvbaton.kernels.cuda.e4m3 import round_to_e4m3
from kvbaton.kernels.ops import RmsNorm
from kvbaton.protocol.record import BLOCK_TOKENS

PAGE = tl.constexpr(BLOCK_TOKENS)  # in a kernel, BLOCK is the width of a tile


def rotate_and_write_kv(
    device: Device,
    qkv: Tensor,
    cos_sin: Tensor,
    query_norm: RmsNorm[Tensor] | None,
    key_norm: RmsNorm[Tensor] | None,
    queries: Tensor,
    kv_cache: Tensor,
    kv_scales: Tensor | None,
    batch: DeviceBatch,
) -> None:
    """The rotated queries go to `queries`, which is [row, KV head, group, head size].

    With `kv_scales`, the cache holds E4M3 codes as uint8.
    """
    _, num_kv_heads, group, head_dim = queries.shape
    device.launch(
        _write_kv,
        grid=(batch.num_rows * num_kv_heads,),
        qkv=qkv,
        cos_sin=cos_sin,
        slot_mapping=batch.slot_mapping,
        queries=queries,
        kv_cache=kv_cache,
        kv_scales=kv_scales,
        q_weight=query_norm.weight if query_norm else None,
        Q_EPSILON=query_norm.epsilon if query_norm else 0.0,
        k_weight=key_norm.weight if key_norm else None,
        K_EPSILON=key_norm.epsilon if key_norm else 0.0,
        KV_HEADS=num_kv_heads,
        GROUP=group,
        HEAD_DIM=head_dim,
        ROTARY_DIM=cos_sin.shape[1],
        HEAD_STRIDE=kv_cache.stride(1),
        LARGEST=torch.finfo(queries.dtype).max,
        GROUP_BLOCK=triton.next_power_of_2(group),
        HALF_BLOCK=triton.next_power_of_2(head_dim // 2),
        num_warps=1,
    )


@triton.jit
def _write_kv(
    qkv: tl.tensor, cos_sin: tl.tensor, slot_mapping: tl.tensor, queries: tl.tensor,
    kv_cache: tl.tensor, kv_scales: tl.tensor, q_weight: tl.tensor, Q_EPSILON: tl.constexpr,
    k_weight: tl.tensor, K_EPSILON: tl.constexpr, KV_HEADS: tl.constexpr, GROUP: tl.constexpr,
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
    cos = tl.load(cos_sin + row * ROTARY_DIM + at, at < ROTARY_DIM // 2, 0.0)
    sin = tl.load(cos_sin + row * ROTARY_DIM + ROTARY_DIM // 2 + at, at < ROTARY_DIM // 2, 0.0)
    qkv_row = qkv + row * (GROUP + 2) * KV_HEADS * HEAD_DIM
    key = qkv_row + (GROUP * KV_HEADS + kv_head) * HEAD_DIM
    whole = tl.arange(0, 2 * HALF_BLOCK)
    value = tl.load(key + KV_HEADS * HEAD_DIM + whole, whole < HEAD_DIM, 0.0)

    member = tl.arange(0, GROUP_BLOCK)[:, None]
    heads = (kv_head * GROUP + member) * HEAD_DIM
    rotated_queries = queries + row * GROUP * KV_HEADS * HEAD_DIM + heads
    _rotate(
        qkv_row + heads, rotated_queries, None, at, member < GROUP, cos, sin,
        q_weight, Q_EPSILON, HEAD_DIM, ROTARY_DIM // 2, HALF_BLOCK, LARGEST,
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
        k_weight, K_EPSILON, HEAD_DIM, ROTARY_DIM // 2, HALF_BLOCK, LARGEST,
    )  # fmt: skip
    inside = (whole < HEAD_DIM) & (slot >= 0)
    _store(cached_key + PAGE * HEAD_DIM + whole, value, inside, value_scale, LARGEST)


@triton.jit
def _rotate(
    heads: tl.tensor, out: tl.tensor, out_scale: tl.tensor, at: tl.tensor, live: tl.tensor,
    cos: tl.tensor, sin: tl.tensor, weight: tl.tensor, EPSILON: tl.constexpr,
    HEAD_DIM: tl.constexpr, PAIRS: tl.constexpr, HALF_BLOCK: tl.constexpr, LARGEST: tl.constexpr,
) -> None:  # fmt: skip
    """`heads` and `out` are columns of pointers, one to each head."""
    inside = live & (at < PAIRS)
    a = tl.load(heads + at, inside, 0.0)
    b = tl.load(heads + PAIRS + at, inside, 0.0)
    is_partial: tl.constexpr = 2 * PAIRS < HEAD_DIM
    if is_partial:
        rest_at = 2 * PAIRS + tl.arange(0, 2 * HALF_BLOCK)[None, :]
        rest_inside = live & (rest_at < HEAD_DIM)
        rest = tl.load(heads + rest_at, rest_inside, 0.0)
    if weight is not None:
        squares = tl.sum(a * a + b * b, 1, keep_dims=True)
        if is_partial:
            squares += tl.sum(rest * rest, 1, keep_dims=True)
        scale = tl.rsqrt(squares / HEAD_DIM + EPSILON)
        a = a * scale * tl.load(weight + at, at < PAIRS, 0.0)
        b = b * scale * tl.load(weight + PAIRS + at, at < PAIRS, 0.0)
        if is_partial:
            rest = rest * scale * tl.load(weight + rest_at, rest_at < HEAD_DIM, 0.0)
    _store(out + at, a * cos - b * sin, inside, out_scale, LARGEST)
    _store(out + PAIRS + at, b * cos + a * sin, inside, out_scale, LARGEST)
    if is_partial:
        _store(out + rest_at, rest, rest_inside, out_scale, LARGEST)


@triton.jit
def _store(
    out: tl.tensor, x: tl.tensor, inside: tl.tensor, scale: tl.tensor, LARGEST: tl.constexpr
) -> None:
    """With a `scale`, it stores the E4M3 codes of `x / scale`."""
    if scale is None:
        saturated = tl.where(x > LARGEST, LARGEST, tl.where(x < -LARGEST, -LARGEST, x))  # NaN stays
        tl.store(out, saturated.to(out.dtype.element_ty), inside)
    else:
        tl.store(out, round_to_e4m3(tl.div_rn(x, scale)), inside)
