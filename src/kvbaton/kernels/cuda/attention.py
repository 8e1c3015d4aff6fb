"""Paged attention. Prompts and lone tokens share one kernel and one tile, and so get the same bits.

A tile's rows are tokens times the query heads of one KV head. Keys come in tiles and segments at
absolute positions; one that a row cannot see leaves its sums exactly as they were.
"""

import math
from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from kvbaton.kernels.cuda.cache import SLOTS
from kvbaton.kernels.cuda.device import Device, pdl_wait
from kvbaton.kernels.cuda.step import Step
from kvbaton.kernels.cuda.work import MAX_PIECES, SEGMENT_KEYS, Item, Merge

_TILE_ROWS, _TILE_KEYS, _WARPS, _STAGES = 64, 32, 4, 5
_MAX_SPANS = 256  # programs beyond the grid's bound take several items each
_SEGMENT = tl.constexpr(SEGMENT_KEYS)
_ITEM, _MERGE = tl.constexpr(len(Item._fields)), tl.constexpr(len(Merge._fields))
_NO_SCORE = tl.constexpr(-1e30)  # finite, so that two of them differ by 0 and not by NaN


class Parts(NamedTuple):
    """Segments that wait for their merge."""

    sums: Tensor  # [part, head, size]
    scales: Tensor  # [part, head, 2]: the best score and the total weight


def order() -> str:
    """Names the sizes that set the order of the sums, for the fingerprint."""
    return f"{_TILE_KEYS}x{SEGMENT_KEYS}"


def tile_tokens(group: int) -> int:
    return max(1, _TILE_ROWS // group)


@triton.jit
def _join(
    best: tl.tensor, total: tl.tensor, sums: tl.tensor,
    new_best: tl.tensor, new_total: tl.tensor, new_sums: tl.tensor,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:  # fmt: skip
    joint = tl.maximum(best, new_best)
    old, new = tl.exp2(best - joint), tl.exp2(new_best - joint)
    sums = tl.fma(sums, old[:, None], new_sums * new[:, None])
    return joint, tl.fma(total, old, new_total * new), sums


@triton.jit
def _segment(
    q: tl.tensor, positions: tl.tensor, head: tl.tensor, table: tl.tensor, first: tl.tensor,
    end: tl.tensor, BLOCK_STRIDE: tl.constexpr, SIZE: tl.constexpr, SCALE: tl.constexpr,
    WINDOW: tl.constexpr, ROWS: tl.constexpr, KEYS: tl.constexpr, WIDE: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:  # fmt: skip
    best, total = tl.full((ROWS,), _NO_SCORE, tl.float32), tl.zeros((ROWS,), tl.float32)
    sums, at = tl.zeros((ROWS, WIDE), tl.float32), tl.arange(0, WIDE)[None, :]
    for start in range(first, end, KEYS):
        keys = start + tl.arange(0, KEYS)
        blocks = tl.load(table + keys // SLOTS, keys < end, 0).to(tl.int64)
        k_at = head + (blocks * BLOCK_STRIDE + keys % SLOTS * SIZE)[:, None] + at
        written = (keys < end)[:, None] & (at < SIZE)  # the rest of a block may hold anything
        scores = tl.dot(q, tl.trans(tl.load(k_at, written, 0.0))) * SCALE
        seen = keys[None, :] <= positions[:, None]
        if WINDOW:
            seen &= keys[None, :] > positions[:, None] - WINDOW
        scores = tl.where(seen, scores, float("-inf"))
        new_best = tl.maximum(best, tl.max(scores, 1))
        weights, old = tl.exp2(scores - new_best[:, None]), tl.exp2(best - new_best)
        values = tl.load(k_at + SLOTS * SIZE, written, 0.0)
        sums = tl.dot(weights.to(values.dtype), values, sums * old[:, None])
        best, total = new_best, tl.fma(total, old, tl.sum(weights, 1))
    return best, total, sums


@triton.jit
def _attend(
    header: tl.tensor, work: tl.tensor, part_sums: tl.tensor, part_scales: tl.tensor,
    out: tl.tensor, queries: tl.tensor, layer: tl.tensor, HEAD_STRIDE: tl.constexpr,
    SCALE: tl.constexpr, KEYS: tl.constexpr, ROWS: tl.constexpr, KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr, SIZE: tl.constexpr, WIDE: tl.constexpr, WINDOW: tl.constexpr,
    PDL: tl.constexpr,
) -> None:  # fmt: skip
    pdl_wait(PDL)
    kv_head, at = tl.program_id(0), tl.arange(0, WIDE)[None, :]
    token, head = tl.arange(0, ROWS) // GROUP, kv_head * GROUP + tl.arange(0, ROWS) % GROUP
    for index in range(tl.program_id(1), tl.load(header + 1), tl.num_programs(1)):
        item = work + index * _ITEM
        row, live, position = tl.load(item), token < tl.load(item + 1), tl.load(item + 2)
        table = work + tl.load(header + 4) + tl.load(item + 3)
        first, end, part = tl.load(item + 4), tl.load(item + 5), tl.load(item + 6)
        if WINDOW:
            first = tl.maximum(first, tl.maximum(position - WINDOW + 1, 0) // KEYS * KEYS)
        own = (((row + token).to(tl.int64) * KV_HEADS * GROUP + head) * SIZE)[:, None] + at
        inside = live[:, None] & (at < SIZE)
        q = tl.load(queries + own, inside, 0.0)

        best, total = tl.full((ROWS,), _NO_SCORE, tl.float32), tl.zeros((ROWS,), tl.float32)
        sums = tl.zeros((ROWS, WIDE), tl.float32)
        for start in range(first // _SEGMENT * _SEGMENT, end, _SEGMENT):
            new_best, new_total, new_sums = _segment(
                q, position + token, layer + kv_head * HEAD_STRIDE, table, tl.maximum(start, first),
                tl.minimum(start + _SEGMENT, end), KV_HEADS * HEAD_STRIDE, SIZE, SCALE, WINDOW,
                ROWS, KEYS, WIDE,
            )  # fmt: skip
            if part >= 0:
                slot = (part + start // _SEGMENT) * KV_HEADS * GROUP + head
                tl.store(part_sums + slot[:, None] * SIZE + at, new_sums, inside)
                tl.store(part_scales + 2 * slot, new_best, live)
                tl.store(part_scales + 2 * slot + 1, new_total, live)
            else:
                best, total, sums = _join(best, total, sums, new_best, new_total, new_sums)
        if part < 0:
            tl.store(out + own, (sums / total[:, None]).to(out.dtype.element_ty), inside)


@triton.jit
def _merge(
    header: tl.tensor, work: tl.tensor, part_sums: tl.tensor, part_scales: tl.tensor,
    out: tl.tensor, HEADS: tl.constexpr, SIZE: tl.constexpr, WIDE: tl.constexpr,
    WINDOW: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """One warp to a head: the joins are a chain, which a barrier in each would lengthen."""
    pdl_wait(PDL)
    head, at = tl.program_id(0) + tl.arange(0, 1), tl.arange(0, WIDE)[None, :]
    for index in range(tl.program_id(1), tl.load(header + 2), tl.num_programs(1)):
        merge = work + tl.load(header + 3) + index * _MERGE
        row, position, part = tl.load(merge), tl.load(merge + 1), tl.load(merge + 2)
        first = tl.maximum(position - WINDOW + 1, 0) // _SEGMENT if WINDOW else 0
        best, total = tl.full((1,), _NO_SCORE, tl.float32), tl.zeros((1,), tl.float32)
        sums = tl.zeros((1, WIDE), tl.float32)
        for segment in tl.range(first, position // _SEGMENT + 1, loop_unroll_factor=8):
            slot = (part + segment) * HEADS + head
            best, total, sums = _join(
                best, total, sums, tl.load(part_scales + 2 * slot),
                tl.load(part_scales + 2 * slot + 1),
                tl.load(part_sums + slot[:, None] * SIZE + at, at < SIZE, 0.0),
            )  # fmt: skip
        own = ((row.to(tl.int64) * HEADS + head) * SIZE)[:, None] + at
        tl.store(out + own, (sums / total[:, None]).to(out.dtype.element_ty), at < SIZE)


def attend(
    device: Device,
    queries: Tensor,
    layer: Tensor,
    parts: Parts,
    out: Tensor,
    window: int | None,
    step: Step,
) -> None:
    _, kv_heads, group, size = queries.shape
    members, wide = triton.next_power_of_2(group), max(16, triton.next_power_of_2(size))
    buffers = (step.header, step.work, *parts, out)
    heads, shape = kv_heads * group, (size, wide, window or 0)
    items = step.rows // tile_tokens(group) + min(step.rows, _MAX_SPANS) + MAX_PIECES
    stage_bytes = 4 * _TILE_KEYS * wide
    device.launch(
        _attend, (kv_heads, items), *buffers, queries, layer, layer.stride(1),
        math.log2(math.e) / math.sqrt(size), _TILE_KEYS, max(_TILE_ROWS, members), kv_heads, group,
        *shape, num_warps=_WARPS, num_stages=min(_STAGES, device.shared_bytes // stage_bytes),
    )  # fmt: skip
    device.launch(_merge, (heads, min(step.rows, MAX_PIECES)), *buffers, heads, *shape, num_warps=1)
