"""One kernel that norms and rotates queries and keys, and writes keys and values to the cache."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from kvbaton.kernels.cuda.device import Device, pdl_wait
from kvbaton.kernels.cuda.step import Step
from kvbaton.kernels.interface import Norm
from kvbaton.protocol.record import BLOCK_TOKENS

SLOTS = tl.constexpr(BLOCK_TOKENS)


@triton.jit
def _saturate(x: tl.tensor, LARGEST: tl.constexpr) -> tl.tensor:
    return tl.where(x > LARGEST, LARGEST, tl.where(x < -LARGEST, -LARGEST, x))  # NaN stays


@triton.jit
def _rotate(
    source: tl.tensor, target: tl.tensor, at: tl.tensor, live: tl.tensor, cos: tl.tensor,
    sin: tl.tensor, weight: tl.tensor, EPSILON: tl.constexpr, HALF: tl.constexpr,
    LARGEST: tl.constexpr,
) -> None:  # fmt: skip
    """`source` and `target` are columns of pointers, one to each head."""
    inside = live & (at < HALF)
    a, b = tl.load(source + at, inside, 0.0), tl.load(source + HALF + at, inside, 0.0)
    if weight is not None:
        scale = tl.rsqrt(tl.sum(a * a + b * b, 1, keep_dims=True) / (2 * HALF) + EPSILON)
        a = a * scale * tl.load(weight + at, at < HALF, 0.0)
        b = b * scale * tl.load(weight + HALF + at, at < HALF, 0.0)
    kind = target.dtype.element_ty
    tl.store(target + at, _saturate(a * cos - b * sin, LARGEST).to(kind), inside)
    tl.store(target + HALF + at, _saturate(b * cos + a * sin, LARGEST).to(kind), inside)


@triton.jit
def _store(
    qkv: tl.tensor, rotary: tl.tensor, slots: tl.tensor, queries: tl.tensor, layer: tl.tensor,
    q_weight: tl.tensor, Q_EPSILON: tl.constexpr, k_weight: tl.tensor, K_EPSILON: tl.constexpr,
    KV_HEADS: tl.constexpr, GROUP: tl.constexpr, SIZE: tl.constexpr, HEAD_STRIDE: tl.constexpr,
    LARGEST: tl.constexpr, GROUP_BLOCK: tl.constexpr, HALF_BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:  # fmt: skip
    pdl_wait(PDL)
    row, kv_head = (tl.program_id(0) // KV_HEADS).to(tl.int64), tl.program_id(0) % KV_HEADS
    slot = tl.load(slots + row).to(tl.int64)
    at, one = tl.arange(0, HALF_BLOCK)[None, :], tl.zeros((1, 1), tl.int32)
    cos = tl.load(rotary + row * SIZE + at, at < SIZE // 2, 0.0)
    sin = tl.load(rotary + row * SIZE + SIZE // 2 + at, at < SIZE // 2, 0.0)
    source = qkv + row * (GROUP + 2) * KV_HEADS * SIZE
    key = source + (GROUP * KV_HEADS + kv_head) * SIZE
    whole = tl.arange(0, 2 * HALF_BLOCK)
    value = tl.load(key + KV_HEADS * SIZE + whole, whole < SIZE, 0.0)

    member = tl.arange(0, GROUP_BLOCK)[:, None]
    heads = (kv_head * GROUP + member) * SIZE
    target = queries + row * GROUP * KV_HEADS * SIZE + heads
    _rotate(
        source + heads,
        target,
        at,
        member < GROUP,
        cos,
        sin,
        q_weight,
        Q_EPSILON,
        SIZE // 2,
        LARGEST,
    )

    # A weight of 0 does not hide a NaN value from earlier tokens, but a mask hides a NaN key.
    cos = tl.where(tl.max((value != value).to(tl.int32)) > 0, float("nan"), cos)
    value = _saturate(tl.where(value == value, value, 0.0), LARGEST)
    target = layer + (slot // SLOTS * KV_HEADS + kv_head) * HEAD_STRIDE + slot % SLOTS * SIZE
    _rotate(
        key + one, target + one, at, slot >= 0, cos, sin, k_weight, K_EPSILON, SIZE // 2, LARGEST
    )
    inside = (whole < SIZE) & (slot >= 0)
    tl.store(target + SLOTS * SIZE + whole, value.to(layer.dtype.element_ty), inside)


def store(
    device: Device,
    qkv: Tensor,
    rotary: Tensor,
    norms: tuple[Norm, Norm] | None,
    queries: Tensor,
    layer: Tensor,
    step: Step,
) -> None:
    """`layer` is one layer's view of the cache, and `queries` is [row, KV head, group, size]."""
    _, kv_heads, group, size = queries.shape
    q_norm, k_norm = norms or ((None, 0.0), (None, 0.0))
    device.launch(
        _store, (step.rows * kv_heads,), qkv, rotary, step.slots, queries, layer, *q_norm, *k_norm,
        kv_heads, group, size, layer.stride(1), torch.finfo(layer.dtype).max,
        triton.next_power_of_2(group), triton.next_power_of_2(size // 2), num_warps=1,
    )  # fmt: skip
