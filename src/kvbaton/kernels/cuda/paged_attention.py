"""Paged attention. Prefill and decode share one kernel and one tile, and so get the same bits.

A tile's rows are tokens times the query heads of one KV head. Keys come in tiles and segments at
absolute positions; one that a row cannot see leaves its sums exactly as they were.
"""

import math

import triton
import triton.language as tl
from torch import Tensor

from kvbaton.kernels.cuda.attention_work import SEGMENT_KEYS, Item, WorkLimits
from kvbaton.kernels.cuda.batch import NUM_ITEMS, DeviceBatch
from kvbaton.kernels.cuda.device import Device, pdl_wait
from kvbaton.kernels.cuda.kv_cache import PAGE, LayerCache, load_kv
from kvbaton.kernels.cuda.partial_softmax import (
    LOG2_E,
    SEGMENT,
    Parts,
    add_keys,
    join,
    merge_parts,
    start_softmax,
)
from kvbaton.kernels.cuda.tiles import padded_for_dot

_TILE_ROWS = 64
_TILE_KEYS = 32
_WARPS = 4
_STAGES = 5
_ITEM = tl.constexpr(len(Item._fields))


def summation_order() -> str:
    """Names the sizes that set the order of the sums, for the fingerprint."""
    return f"{_TILE_KEYS}x{SEGMENT_KEYS}"


def work_limits(num_kv_heads: int, group: int, head_dim: int) -> WorkLimits:
    return WorkLimits.of(
        tile_tokens=max(1, _TILE_ROWS // group),
        programs_per_item=num_kv_heads,
        values_per_part=num_kv_heads * group * head_dim,
    )


def attend(
    device: Device,
    queries: Tensor,
    cache: LayerCache,
    parts: Parts,
    out: Tensor,
    batch: DeviceBatch,
    *,
    window: int | None,
    scale: float | None,
    sinks: Tensor | None,
) -> None:
    """`queries` is [row, KV head, group, head size], and the cache already has the batch's KV."""
    _, num_kv_heads, group, head_dim = queries.shape
    padded_dim = padded_for_dot(head_dim)
    limits = work_limits(num_kv_heads, group, head_dim)
    stage_bytes = 4 * _TILE_KEYS * padded_dim
    device.launch(
        _attend,
        grid=(num_kv_heads, limits.likely_max_items(batch.num_rows)),
        header=batch.header,
        work=batch.work,
        part_sums=parts.sums,
        part_scales=parts.scales,
        out=out,
        queries=queries,
        kv_cache=cache.storage,
        kv_scales=cache.scales,
        sinks=sinks,
        block_tables=batch.block_tables[cache.group :],
        CACHE_GROUPS=cache.num_groups,
        HEAD_STRIDE=cache.storage.stride(1),
        SCALE=LOG2_E.value / math.sqrt(head_dim) if scale is None else LOG2_E.value * scale,
        KEYS=_TILE_KEYS,
        ROWS=max(_TILE_ROWS, triton.next_power_of_2(group)),
        KV_HEADS=num_kv_heads,
        GROUP=group,
        HEAD_DIM=head_dim,
        PADDED_DIM=padded_dim,
        WINDOW=window or 0,
        HAS_FP8=device.has_fp8,
        num_warps=_WARPS,
        num_stages=min(_STAGES, device.shared_bytes // stage_bytes),
    )
    merge_parts(device, parts, out, batch, window=window, sinks=sinks)


@triton.jit(do_not_specialize_on_alignment=["block_tables"])
def _attend(
    header: tl.tensor, work: tl.tensor, part_sums: tl.tensor, part_scales: tl.tensor,
    out: tl.tensor, queries: tl.tensor, kv_cache: tl.tensor, kv_scales: tl.tensor,
    sinks: tl.tensor, block_tables: tl.tensor, CACHE_GROUPS: tl.constexpr,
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
        oldest = tl.maximum(position - WINDOW + 1, 0)  # of the keys that a window shows the item
        if WINDOW:
            first = tl.maximum(first, oldest // KEYS * KEYS)
        own = (((row + token).to(tl.int64) * KV_HEADS * GROUP + head) * HEAD_DIM)[:, None] + at
        inside = live[:, None] & (at < HEAD_DIM)
        q = tl.load(queries + own, inside, 0.0)

        best, total, sums = start_softmax(sinks, head, ROWS, PADDED_DIM)
        for start in range(first // SEGMENT * SEGMENT, end, SEGMENT):
            new_best, new_total, new_sums = _segment(
                q, position + token, kv_cache + kv_head * HEAD_STRIDE, table, oldest,
                tl.maximum(start, first), tl.minimum(start + SEGMENT, end), score_scale,
                CACHE_GROUPS, KV_HEADS * HEAD_STRIDE, HEAD_DIM, WINDOW, ROWS, KEYS, PADDED_DIM,
                HAS_FP8,
            )  # fmt: skip
            if kv_scales is not None:
                new_sums *= tl.load(kv_scales + KV_HEADS + kv_head)
            if part >= 0:
                slot = (part + start // SEGMENT) * KV_HEADS * GROUP + head
                tl.store(part_sums + slot[:, None] * HEAD_DIM + at, new_sums, inside)
                tl.store(part_scales + 2 * slot, new_best, live)
                tl.store(part_scales + 2 * slot + 1, new_total, live)
            else:
                best, total, sums = join(best, total, sums, new_best, new_total, new_sums)
        if part < 0:
            tl.store(out + own, (sums / total[:, None]).to(out.dtype.element_ty), inside)


@triton.jit
def _segment(
    q: tl.tensor, positions: tl.tensor, head: tl.tensor, table: tl.tensor, oldest: tl.tensor,
    first: tl.tensor, end: tl.tensor, score_scale: tl.tensor, CACHE_GROUPS: tl.constexpr,
    BLOCK_STRIDE: tl.constexpr, HEAD_DIM: tl.constexpr, WINDOW: tl.constexpr, ROWS: tl.constexpr,
    KEYS: tl.constexpr, PADDED_DIM: tl.constexpr, HAS_FP8: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:  # fmt: skip
    """The online softmax of a tile of queries over the keys from `first` to `end`."""
    best, total, sums = start_softmax(None, None, ROWS, PADDED_DIM)
    at = tl.arange(0, PADDED_DIM)[None, :]
    for start in range(first, end, KEYS):
        keys = start + tl.arange(0, KEYS)
        needed = keys < end  # the rest of a block may hold anything
        if WINDOW:
            needed &= keys >= oldest  # and so may a block that the window has left
        blocks = tl.load(table + keys // PAGE * CACHE_GROUPS, keys < end, 0).to(tl.int64)
        k_at = head + (blocks * BLOCK_STRIDE + keys % PAGE * HEAD_DIM)[:, None] + at
        written = needed[:, None] & (at < HEAD_DIM)
        scores = tl.dot(q, tl.trans(load_kv(k_at, written, HAS_FP8))) * score_scale
        seen = keys[None, :] <= positions[:, None]
        if WINDOW:
            seen &= keys[None, :] > positions[:, None] - WINDOW
        best, total, weights, old = add_keys(best, total, tl.where(seen, scores, float("-inf")))
        values = load_kv(k_at + PAGE * HEAD_DIM, written, HAS_FP8)
        sums = tl.dot(weights.to(values.dtype), values, sums * old[:, None])
    return best, total, sums
