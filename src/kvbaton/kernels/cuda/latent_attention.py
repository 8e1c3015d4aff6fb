"""Absorbed multi-head latent attention. Prefill and decode share one kernel and one tile.

All heads have the same keys, so a tile's rows are tokens times heads, or some heads of one token.
A tile of latents is loaded once, and serves as the keys and as the values. Segments and pieces are
those of paged attention. The tile depends only on the card, so the number of heads changes no bit.

Sparse attention is the same kernel, which then finds each key's position in the token's list of
chosen ones. Tiles and segments count places in that list, and a tile has the heads of one token.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from kvbaton.kernels.cuda.attention_work import Item, WorkLimits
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

_ITEM = tl.constexpr(len(Item._fields))


class _Tile(NamedTuple):
    rows: int
    keys: int
    warps: int
    tiles_ahead: int  # of keys, which are loaded while an earlier one is multiplied


class Queries(NamedTuple):
    """Both parts have the type of the keys in a tile.

    On Hopper, Triton keeps an operand in shared memory only if it comes straight from a load. A
    conversion in the kernel would put the queries into registers, which the sums already fill.
    """

    absorbed: Tensor  # [row, head * latent]; the results may replace it
    rotated: Tensor  # [row, head, rotated value]
    scale: float  # of the scores
    position_scales: Tensor | None
    positions_per_scale: int
    chosen: Tensor | None  # of sparse attention: [row, top-k]


def _tile_for(device: Device) -> _Tile:
    if device.has_wgmma:
        return _Tile(rows=64, keys=32, warps=8, tiles_ahead=2)
    return _Tile(rows=16, keys=32, warps=4, tiles_ahead=1)


def work_limits(device: Device, queries: Queries) -> WorkLimits:
    num_heads = queries.rotated.shape[1]
    rows = _tile_for(device).rows
    limits = WorkLimits.of(
        tile_tokens=max(1, rows // num_heads),
        programs_per_item=triton.cdiv(num_heads, rows),
        values_per_part=queries.absorbed.shape[1],
    )
    if queries.chosen is None:
        return limits
    return limits._replace(tile_tokens=1, max_keys=queries.chosen.shape[1])


def attend(
    device: Device,
    queries: Queries,
    cache: LayerCache,
    parts: Parts,
    out: Tensor,
    batch: DeviceBatch,
) -> None:
    """The cache already has the batch's keys."""
    _, num_heads, rotary_dim = queries.rotated.shape
    latent_dim = queries.absorbed.shape[1] // num_heads
    tile = _tile_for(device)
    limits = work_limits(device, queries)
    position_scales, chosen = queries.position_scales, queries.chosen
    # Triton shares its stages among loads that wait for each other: position, block and latent.
    chained_loads = 2 if chosen is None else 3
    device.launch(
        _attend,
        grid=(triton.cdiv(num_heads, tile.rows), limits.likely_max_items(batch.num_rows)),
        header=batch.header,
        work=batch.work,
        part_sums=parts.sums,
        part_scales=parts.scales,
        out=out,
        absorbed=queries.absorbed,
        rotated=queries.rotated,
        position_scales=position_scales,
        chosen=chosen,
        kv_cache=cache.storage,
        kv_scales=cache.scales,
        block_tables=batch.block_tables[cache.group :],
        CACHE_GROUPS=cache.num_groups,
        BLOCK_STRIDE=cache.storage.stride(0),
        SCALE=LOG2_E.value * queries.scale,
        POSITIONS_PER_SCALE=queries.positions_per_scale,
        LAST_SCALE=0 if position_scales is None else len(position_scales) - 1,
        TOP_K=0 if chosen is None else chosen.shape[1],
        HEADS=num_heads,
        TILE_HEADS=min(num_heads, tile.rows),
        LATENT_DIM=latent_dim,
        PADDED_LATENT=padded_for_dot(latent_dim),
        ROTARY_DIM=rotary_dim,
        PADDED_ROTARY=padded_for_dot(rotary_dim),
        ROWS=tile.rows,
        KEYS=tile.keys,
        HAS_FP8=device.has_fp8,
        num_warps=tile.warps,
        num_stages=1 + chained_loads * tile.tiles_ahead,
    )
    merge_parts(device, parts, out, batch)


@triton.jit(do_not_specialize_on_alignment=["block_tables"])
def _attend(
    header: tl.tensor, work: tl.tensor, part_sums: tl.tensor, part_scales: tl.tensor,
    out: tl.tensor, absorbed: tl.tensor, rotated: tl.tensor, position_scales: tl.tensor,
    chosen: tl.tensor, kv_cache: tl.tensor, kv_scales: tl.tensor, block_tables: tl.tensor,
    CACHE_GROUPS: tl.constexpr, BLOCK_STRIDE: tl.constexpr, SCALE: tl.constexpr,
    POSITIONS_PER_SCALE: tl.constexpr, LAST_SCALE: tl.constexpr, TOP_K: tl.constexpr,
    HEADS: tl.constexpr, TILE_HEADS: tl.constexpr, LATENT_DIM: tl.constexpr,
    PADDED_LATENT: tl.constexpr, ROTARY_DIM: tl.constexpr, PADDED_ROTARY: tl.constexpr,
    ROWS: tl.constexpr, KEYS: tl.constexpr, HAS_FP8: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    pdl_wait(PDL)
    at = tl.arange(0, PADDED_LATENT)[None, :]
    rotary_at = tl.arange(0, PADDED_ROTARY)[None, :]
    token = tl.arange(0, ROWS) // TILE_HEADS
    head = tl.program_id(0) * TILE_HEADS + tl.arange(0, ROWS) % TILE_HEADS
    for index in range(tl.program_id(1), tl.load(header + NUM_ITEMS), tl.num_programs(1)):
        item = work + index * _ITEM
        row = tl.load(item)  # an item's values are in the order of Item's fields
        live = (token < tl.load(item + 1)) & (head < HEADS)
        position = tl.load(item + 2)
        positions = position + token
        table = block_tables + tl.load(item + 3)
        first = tl.load(item + 4)
        end = tl.load(item + 5)
        part = tl.load(item + 6)
        last_keys = positions if chosen is None else tl.minimum(positions, TOP_K - 1)
        own_chosen = None if chosen is None else chosen + row * TOP_K

        query = ((row + token).to(tl.int64) * HEADS + head)[:, None]
        inside = live[:, None] & (at < LATENT_DIM)
        rotary_inside = live[:, None] & (rotary_at < ROTARY_DIM)
        q_rotated = tl.load(rotated + query * ROTARY_DIM + rotary_at, rotary_inside, 0.0)
        q = tl.load(absorbed + query * LATENT_DIM + at, inside, 0.0)
        score_scale = SCALE if kv_scales is None else SCALE * tl.load(kv_scales)
        if position_scales is not None:
            place = tl.minimum(positions // POSITIONS_PER_SCALE, LAST_SCALE)
            score_scale = tl.load(position_scales + place)[:, None] * score_scale

        best, total, sums = start_softmax(None, None, ROWS, PADDED_LATENT)
        for start in range(first, end, SEGMENT):
            new_best, new_total, new_sums = _segment(
                q, q_rotated, last_keys, own_chosen, position >= TOP_K, kv_cache, table,
                start, tl.minimum(start + SEGMENT, end), score_scale,
                CACHE_GROUPS, BLOCK_STRIDE, LATENT_DIM, ROTARY_DIM, KEYS, HAS_FP8,
            )  # fmt: skip
            if kv_scales is not None:
                new_sums *= tl.load(kv_scales)
            if part >= 0:
                slot = (part + start // SEGMENT) * HEADS + head
                tl.store(part_sums + slot[:, None] * LATENT_DIM + at, new_sums, inside)
                tl.store(part_scales + 2 * slot, new_best, live)
                tl.store(part_scales + 2 * slot + 1, new_total, live)
            else:
                best, total, sums = join(best, total, sums, new_best, new_total, new_sums)
        if part < 0:
            result = (sums / total[:, None]).to(out.dtype.element_ty)
            tl.store(out + query * LATENT_DIM + at, result, inside)


@triton.jit
def _segment(
    q: tl.tensor, q_rotated: tl.tensor, last_keys: tl.tensor, chosen: tl.tensor,
    has_choice: tl.tensor, kv_cache: tl.tensor, table: tl.tensor, first: tl.tensor, end: tl.tensor,
    score_scale: tl.tensor, CACHE_GROUPS: tl.constexpr, BLOCK_STRIDE: tl.constexpr,
    LATENT_DIM: tl.constexpr, ROTARY_DIM: tl.constexpr, KEYS: tl.constexpr, HAS_FP8: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:  # fmt: skip
    """The online softmax of a tile of queries over the keys from `first` to `end`.

    Those are positions, unless there is a list of `chosen` ones and the token `has_choice`.
    """
    best, total, sums = start_softmax(None, None, q.shape[0], q.shape[1])
    at = tl.arange(0, q.shape[1])[None, :]
    rotary_at = tl.arange(0, q_rotated.shape[1])[None, :]
    for start in range(first, end, KEYS):
        keys = start + tl.arange(0, KEYS)
        positions = keys
        if chosen is not None:
            listed = tl.load(chosen + keys, has_choice & (keys < end), 0)
            positions = tl.where(has_choice, listed, keys)
        blocks = tl.load(table + positions // PAGE * CACHE_GROUPS, keys < end, 0).to(tl.int64)
        in_block = positions % PAGE * (LATENT_DIM + ROTARY_DIM)
        k_at = kv_cache + (blocks * BLOCK_STRIDE + in_block)[:, None]
        written = (keys < end)[:, None]  # the rest of a block may hold anything
        latents = load_kv(k_at + at, written & (at < LATENT_DIM), HAS_FP8)
        k_rotated = load_kv(
            k_at + LATENT_DIM + rotary_at, written & (rotary_at < ROTARY_DIM), HAS_FP8
        )
        scores = tl.dot(q, tl.trans(latents), tl.dot(q_rotated, tl.trans(k_rotated))) * score_scale
        seen = keys[None, :] <= last_keys[:, None]
        best, total, weights, old = add_keys(best, total, tl.where(seen, scores, float("-inf")))
        sums = tl.dot(weights.to(latents.dtype), latents, sums * old[:, None])
    return best, total, sums
