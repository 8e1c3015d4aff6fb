"""An indexer's scores of every key that a row can see. Prefill and decode share one tile.

A tile's rows are keys, and its columns are the heads of a few tokens, so that a prompt's tokens
share each load of keys. A score depends on one row of the tile and on one token's columns alone. So
neither a token's neighbours nor the cutting of its keys into pieces changes a bit.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from kvbaton.kernels.cuda.device import Device, pdl_wait
from kvbaton.kernels.cuda.kv_cache import PAGE, LayerCache, load_kv
from kvbaton.kernels.cuda.tiles import padded_for_dot

_TILE_KEYS = 64
_TILE_COLUMNS = 128
_WARPS = 4
_STAGES = 5
# The keys are cut into pieces, each for one program. It loads its queries once, which pays only for
# a piece of some length. One row gets enough pieces to fill the GPU, and many rows get fewer each.
_MIN_PIECE_KEYS = 256
_PIECES_PER_PROCESSOR = 2  # of one row
_PROGRAMS_PER_PROCESSOR = 16


class IndexQueries(NamedTuple):
    """Each field has a row for each token that is to be scored."""

    rotated: Tensor  # [row, head, head size], of the type of the keys in a tile
    head_weights: Tensor
    positions: Tensor
    table_offsets: Tensor  # where the sequence's block table begins

    def of_rows(self, rows: slice) -> "IndexQueries":
        return IndexQueries(*(field[rows] for field in self))


def score_keys(
    device: Device,
    queries: IndexQueries,
    cache: LayerCache,
    block_tables: Tensor,
    scores: Tensor,
    *,
    top_k: int,
) -> None:
    """Writes `scores`, which is [row, key], for each row that has more than `top_k` keys.

    The cache already has the batch's keys. What lies after a row's own position is undefined.
    """
    num_rows, num_heads, head_dim = queries.rotated.shape
    padded_heads = triton.next_power_of_2(num_heads)
    num_pieces = min(
        _PIECES_PER_PROCESSOR * device.processors,
        triton.cdiv(_PROGRAMS_PER_PROCESSOR * device.processors, num_rows),
        triton.cdiv(scores.shape[1], _MIN_PIECE_KEYS),
    )
    device.launch(
        _score,
        grid=(num_rows, num_pieces),
        queries=queries.rotated,
        head_weights=queries.head_weights,
        positions=queries.positions,
        table_offsets=queries.table_offsets,
        block_tables=block_tables[cache.group :],
        kv_cache=cache.storage,
        scores=scores,
        scores_stride=scores.stride(0),
        CACHE_GROUPS=cache.num_groups,
        BLOCK_STRIDE=cache.storage.stride(0),
        TOP_K=top_k,
        HEADS=num_heads,
        PADDED_HEADS=padded_heads,
        HEAD_DIM=head_dim,
        PADDED_DIM=padded_for_dot(head_dim),
        TOKENS=max(1, _TILE_COLUMNS // padded_heads),
        KEYS=_TILE_KEYS,
        MIN_PIECE_KEYS=_MIN_PIECE_KEYS,
        HAS_FP8=device.has_fp8,
        num_warps=_WARPS,
        num_stages=_STAGES,
    )


@triton.jit(do_not_specialize_on_alignment=["positions", "table_offsets", "block_tables"])
def _score(
    queries: tl.tensor, head_weights: tl.tensor, positions: tl.tensor, table_offsets: tl.tensor,
    block_tables: tl.tensor, kv_cache: tl.tensor, scores: tl.tensor, scores_stride: tl.tensor,
    CACHE_GROUPS: tl.constexpr, BLOCK_STRIDE: tl.constexpr, TOP_K: tl.constexpr,
    HEADS: tl.constexpr, PADDED_HEADS: tl.constexpr, HEAD_DIM: tl.constexpr,
    PADDED_DIM: tl.constexpr, TOKENS: tl.constexpr, KEYS: tl.constexpr,
    MIN_PIECE_KEYS: tl.constexpr, HAS_FP8: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """In each group of `TOKENS` rows, a sequence's first row works for all of its rows."""
    pdl_wait(PDL)
    row = tl.program_id(0)
    table_offset = tl.load(table_offsets + row)
    if tl.load(table_offsets + row - 1, row % TOKENS > 0, -1) == table_offset:
        return
    first_row = row // TOKENS * TOKENS
    rows = first_row + tl.arange(0, TOKENS)
    live = tl.load(table_offsets + rows, rows < tl.num_programs(0), -1) == table_offset
    num_keys = tl.max(tl.load(positions + rows, live, 0)) + 1
    piece_keys = tl.maximum(tl.cdiv(num_keys, tl.num_programs(1) * KEYS) * KEYS, MIN_PIECE_KEYS)
    first = tl.program_id(1) * piece_keys
    end = tl.minimum(first + piece_keys, num_keys)
    if (num_keys <= TOP_K) | (first >= end):
        return

    # The columns of other sequences' tokens are computed too, but not stored.
    column = tl.arange(0, TOKENS * PADDED_HEADS)
    column_row = first_row + column // PADDED_HEADS
    head = column % PADDED_HEADS
    has_query = (column_row < tl.num_programs(0)) & (head < HEADS)
    query = column_row * HEADS + head
    at = tl.arange(0, PADDED_DIM)[None, :]
    q = tl.load(queries + query[:, None] * HEAD_DIM + at, has_query[:, None] & (at < HEAD_DIM), 0.0)
    weights = tl.load(head_weights + query, has_query, 0.0)[None, :]

    table = block_tables + table_offset
    out = scores + rows[None, :] * scores_stride
    for start in range(first, end, KEYS):
        keys = start + tl.arange(0, KEYS)
        blocks = tl.load(table + keys // PAGE * CACHE_GROUPS, keys < end, 0).to(tl.int64)
        k_at = kv_cache + (blocks * BLOCK_STRIDE + keys % PAGE * HEAD_DIM)[:, None]
        written = (keys < end)[:, None]
        k = load_kv(k_at + at, written & (at < HEAD_DIM), HAS_FP8)
        by_head = tl.maximum(tl.dot(k, tl.trans(q)), 0.0, tl.PropagateNan.ALL) * weights
        by_token = tl.sum(tl.reshape(by_head, (KEYS, TOKENS, PADDED_HEADS)), 2)
        tl.store(out + keys[:, None], by_token, written & live[None, :])
