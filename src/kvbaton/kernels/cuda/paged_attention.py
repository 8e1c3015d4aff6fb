"""Paged attention. Prefill and decode share one kernel and one tile, and so get the same bits.

A tile's rows are tokens times the query heads of one KV head. Keys come in tiles and segments at
absolute positions; one that a row cannot see leaves its sums exactly as they were.
"""

import math
from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from kvbaton.kernels.cuda.attention_work import MAX_PIECES, SEGMENT_KEYS, Item, Merge
from kvbaton.kernels.cuda.batch import MERGES_AT, NUM_ITEMS, NUM_MERGES, DeviceBatch
from kvbaton.kernels.cuda.device import Device, pdl_wait
from kvbaton.kernels.cuda.e4m3 import widen_e4m3
from kvbaton.kernels.cuda.write_kv import PAGE

_TILE_ROWS = 64
_TILE_KEYS = 32
_WARPS = 4
_STAGES = 5
_MAX_SPANS = 256  # with more items than the grid holds, programs take several each
_SEGMENT = tl.constexpr(SEGMENT_KEYS)
_ITEM = tl.constexpr(len(Item._fields))
_MERGE = tl.constexpr(len(Merge._fields))
_NO_SCORE = tl.constexpr(-1e30)  # finite, so that two of them differ by 0 and not by NaN


class Parts(NamedTuple):
    """The results of segments that wait for their merge."""

    sums: Tensor  # [part, head, size]
    scales: Tensor  # [part, head, 2]: the best score and the total weight


def summation_order() -> str:
    """Names the sizes that set the order of the sums, for the fingerprint."""
    return f"{_TILE_KEYS}x{SEGMENT_KEYS}"


def tile_tokens(group: int) -> int:
    return max(1, _TILE_ROWS // group)


@triton.jit
def _join(
    best: tl.tensor, total: tl.tensor, sums: tl.tensor,
    new_best: tl.tensor, new_total: tl.tensor, new_sums: tl.tensor,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:  # fmt: skip
    """Merges two partial softmaxes. Each is a best score, a total weight and weighted values."""
    joint = tl.maximum(best, new_best)
    old = tl.exp2(best - joint)
    new = tl.exp2(new_best - joint)
    sums = tl.fma(sums, old[:, None], new_sums * new[:, None])
    return joint, tl.fma(total, old, new_total * new), sums


@triton.jit
def _load_kv(at: tl.tensor, written: tl.tensor, HAS_FP8: tl.constexpr) -> tl.tensor:
    """Returns 16-bit numbers, also from an FP8 cache, whose scales are left to the caller."""
    if at.dtype.element_ty == tl.uint8:
        values = widen_e4m3(tl.load(at, written, 0), HAS_FP8)
    else:
        values = tl.load(at, written, 0.0)
    return values


@triton.jit
def _segment(
    q: tl.tensor, positions: tl.tensor, head: tl.tensor, table: tl.tensor, first: tl.tensor,
    end: tl.tensor, score_scale: tl.tensor, BLOCK_STRIDE: tl.constexpr, HEAD_DIM: tl.constexpr,
    WINDOW: tl.constexpr, ROWS: tl.constexpr, KEYS: tl.constexpr, PADDED_DIM: tl.constexpr,
    HAS_FP8: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:  # fmt: skip
    """The online softmax of a tile of queries over the keys from `first` to `end`."""
    best = tl.full((ROWS,), _NO_SCORE, tl.float32)
    total = tl.zeros((ROWS,), tl.float32)
    sums = tl.zeros((ROWS, PADDED_DIM), tl.float32)
    at = tl.arange(0, PADDED_DIM)[None, :]
    for start in range(first, end, KEYS):
        keys = start + tl.arange(0, KEYS)
        blocks = tl.load(table + keys // PAGE, keys < end, 0).to(tl.int64)
        k_at = head + (blocks * BLOCK_STRIDE + keys % PAGE * HEAD_DIM)[:, None] + at
        written = (keys < end)[:, None] & (at < HEAD_DIM)  # the rest of a block may hold anything
        scores = tl.dot(q, tl.trans(_load_kv(k_at, written, HAS_FP8))) * score_scale
        seen = keys[None, :] <= positions[:, None]
        if WINDOW:
            seen &= keys[None, :] > positions[:, None] - WINDOW
        scores = tl.where(seen, scores, float("-inf"))
        new_best = tl.maximum(best, tl.max(scores, 1))
        weights = tl.exp2(scores - new_best[:, None])
        old = tl.exp2(best - new_best)
        values = _load_kv(k_at + PAGE * HEAD_DIM, written, HAS_FP8)
        sums = tl.dot(weights.to(values.dtype), values, sums * old[:, None])
        best = new_best
        total = tl.fma(total, old, tl.sum(weights, 1))
    return best, total, sums


@triton.jit
def _attend(
    header: tl.tensor, work: tl.tensor, part_sums: tl.tensor, part_scales: tl.tensor,
    out: tl.tensor, queries: tl.tensor, kv_cache: tl.tensor, kv_scales: tl.tensor,
    block_tables: tl.tensor,
    HEAD_STRIDE: tl.constexpr, SCALE: tl.constexpr, KEYS: tl.constexpr, ROWS: tl.constexpr,
    KV_HEADS: tl.constexpr, GROUP: tl.constexpr, HEAD_DIM: tl.constexpr, PADDED_DIM: tl.constexpr,
    WINDOW: tl.constexpr, HAS_FP8: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    pdl_wait(PDL)
    kv_head = tl.program_id(0)
    score_scale = SCALE if kv_scales is None else SCALE * tl.load(kv_scales + kv_head)
    at = tl.arange(0, PADDED_DIM)[None, :]
    token = tl.arange(0, ROWS) // GROUP
    head = kv_head * GROUP + tl.arange(0, ROWS) % GROUP
    for index in range(tl.program_id(1), tl.load(header + NUM_ITEMS), tl.num_programs(1)):
        item = work + index * _ITEM
        row = tl.load(item)  # an item's values are in the order of Item's fields
        live = token < tl.load(item + 1)
        position = tl.load(item + 2)
        table = block_tables + tl.load(item + 3)
        first = tl.load(item + 4)
        end = tl.load(item + 5)
        part = tl.load(item + 6)
        if WINDOW:
            first = tl.maximum(first, tl.maximum(position - WINDOW + 1, 0) // KEYS * KEYS)
        own = (((row + token).to(tl.int64) * KV_HEADS * GROUP + head) * HEAD_DIM)[:, None] + at
        inside = live[:, None] & (at < HEAD_DIM)
        q = tl.load(queries + own, inside, 0.0)

        best = tl.full((ROWS,), _NO_SCORE, tl.float32)
        total = tl.zeros((ROWS,), tl.float32)
        sums = tl.zeros((ROWS, PADDED_DIM), tl.float32)
        for start in range(first // _SEGMENT * _SEGMENT, end, _SEGMENT):
            new_best, new_total, new_sums = _segment(
                q, position + token, kv_cache + kv_head * HEAD_STRIDE, table,
                tl.maximum(start, first), tl.minimum(start + _SEGMENT, end), score_scale,
                KV_HEADS * HEAD_STRIDE, HEAD_DIM, WINDOW, ROWS, KEYS, PADDED_DIM, HAS_FP8,
            )  # fmt: skip
            if kv_scales is not None:
                new_sums *= tl.load(kv_scales + KV_HEADS + kv_head)
            if part >= 0:
                slot = (part + start // _SEGMENT) * KV_HEADS * GROUP + head
                tl.store(part_sums + slot[:, None] * HEAD_DIM + at, new_sums, inside)
                tl.store(part_scales + 2 * slot, new_best, live)
                tl.store(part_scales + 2 * slot + 1, new_total, live)
            else:
                best, total, sums = _join(best, total, sums, new_best, new_total, new_sums)
        if part < 0:
            tl.store(out + own, (sums / total[:, None]).to(out.dtype.element_ty), inside)


@triton.jit
def _merge(
    header: tl.tensor, work: tl.tensor, part_sums: tl.tensor, part_scales: tl.tensor,
    out: tl.tensor, HEADS: tl.constexpr, HEAD_DIM: tl.constexpr, PADDED_DIM: tl.constexpr,
    WINDOW: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """One warp to a head: the joins are a chain, which a barrier in each would lengthen."""
    pdl_wait(PDL)
    head = tl.program_id(0) + tl.arange(0, 1)
    at = tl.arange(0, PADDED_DIM)[None, :]
    for index in range(tl.program_id(1), tl.load(header + NUM_MERGES), tl.num_programs(1)):
        merge = work + tl.load(header + MERGES_AT) + index * _MERGE
        row = tl.load(merge)
        position = tl.load(merge + 1)
        part = tl.load(merge + 2)
        first = tl.maximum(position - WINDOW + 1, 0) // _SEGMENT if WINDOW else 0
        best = tl.full((1,), _NO_SCORE, tl.float32)
        total = tl.zeros((1,), tl.float32)
        sums = tl.zeros((1, PADDED_DIM), tl.float32)
        for segment in tl.range(first, position // _SEGMENT + 1, loop_unroll_factor=8):
            slot = (part + segment) * HEADS + head
            best, total, sums = _join(
                best, total, sums, tl.load(part_scales + 2 * slot),
                tl.load(part_scales + 2 * slot + 1),
                tl.load(part_sums + slot[:, None] * HEAD_DIM + at, at < HEAD_DIM, 0.0),
            )  # fmt: skip
        own = ((row.to(tl.int64) * HEADS + head) * HEAD_DIM)[:, None] + at
        tl.store(out + own, (sums / total[:, None]).to(out.dtype.element_ty), at < HEAD_DIM)


def attend(
    device: Device,
    queries: Tensor,
    kv_cache: Tensor,
    kv_scales: Tensor | None,
    parts: Parts,
    out: Tensor,
    window: int | None,
    batch: DeviceBatch,
) -> None:
    """`queries` is [row, KV head, group, head size], and the cache already has the batch's KV."""
    _, num_kv_heads, group, head_dim = queries.shape
    num_heads = num_kv_heads * group
    padded_dim = max(16, triton.next_power_of_2(head_dim))
    max_items = batch.num_rows // tile_tokens(group) + min(batch.num_rows, _MAX_SPANS) + MAX_PIECES
    stage_bytes = 4 * _TILE_KEYS * padded_dim
    shared = {
        "header": batch.header,
        "work": batch.work,
        "part_sums": parts.sums,
        "part_scales": parts.scales,
        "out": out,
        "HEAD_DIM": head_dim,
        "PADDED_DIM": padded_dim,
        "WINDOW": window or 0,
    }
    device.launch(
        _attend,
        grid=(num_kv_heads, max_items),
        queries=queries,
        kv_cache=kv_cache,
        kv_scales=kv_scales,
        block_tables=batch.block_tables,
        HEAD_STRIDE=kv_cache.stride(1),
        SCALE=math.log2(math.e) / math.sqrt(head_dim),  # the softmax is computed in base 2
        KEYS=_TILE_KEYS,
        ROWS=max(_TILE_ROWS, triton.next_power_of_2(group)),
        KV_HEADS=num_kv_heads,
        GROUP=group,
        HAS_FP8=device.has_fp8,
        num_warps=_WARPS,
        num_stages=min(_STAGES, device.shared_bytes // stage_bytes),
        **shared,
    )
    merge_grid = (num_heads, min(batch.num_rows, MAX_PIECES))
    device.launch(_merge, merge_grid, HEADS=num_heads, num_warps=1, **shared)
