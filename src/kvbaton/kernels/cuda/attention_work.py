"""Cuts a batch's attention into items of work, each for a Triton program for each KV head.

A prompt's chunk is cut by queries, into tiles. A decode has one query, so a long one is cut by keys
instead, into pieces whose results are merged afterwards, as in flash-decoding.

In sparse attention a token has at most `max_keys` keys, and they count from 0 in its own list.
"""

import math
import sys
from collections.abc import Sequence
from typing import NamedTuple

from kvbaton.kernels.interface import Span

# Keys are summed in segments at fixed positions, and the segments are merged in order. So one
# program and many give the same bits.
SEGMENT_KEYS = 256
MAX_PARTS = 4096  # segments' results that can wait in memory for their merge
_MAX_PART_VALUES = 64 << 20  # in all of them together
# A batch's decodes are cut into enough pieces to fill a GPU with programs.
DECODE_PROGRAMS = 256
MIN_PIECES = 64
_MAX_SPANS = 256
_MAX_GRID_HEIGHT = 65_535  # CUDA's limit
_NO_MERGE = -1


class WorkLimits(NamedTuple):
    """How finely an attention kernel wants its work cut. The cut never changes a bit."""

    tile_tokens: int  # the most that an item may have
    max_pieces: int  # that a batch's decodes are cut into
    max_parts: int
    max_keys: int = sys.maxsize  # that a token attends to

    @classmethod
    def of(cls, *, tile_tokens: int, programs_per_item: int, values_per_part: int) -> "WorkLimits":
        return cls(
            tile_tokens=tile_tokens,
            max_pieces=max(MIN_PIECES, DECODE_PROGRAMS // programs_per_item),
            max_parts=min(MAX_PARTS, _MAX_PART_VALUES // values_per_part),
        )

    @classmethod
    def within(cls, all_limits: Sequence["WorkLimits"]) -> "WorkLimits":
        """Returns limits that suit each of these kernels. With none, a span is one item."""
        max_keys = {each.max_keys for each in all_limits}
        if len(max_keys) > 1:
            raise ValueError("a model's attention must be all dense, or all sparse with one top-k")
        return cls(
            tile_tokens=min((each.tile_tokens for each in all_limits), default=sys.maxsize),
            max_pieces=min((each.max_pieces for each in all_limits), default=MIN_PIECES),
            max_parts=min((each.max_parts for each in all_limits), default=MAX_PARTS),
            max_keys=min(max_keys, default=sys.maxsize),
        )

    def likely_max_items(self, num_rows: int) -> int:
        """Sizes a kernel's grid. With more items than that, programs take several each."""
        num_items = num_rows // self.tile_tokens + min(num_rows, _MAX_SPANS) + self.max_pieces
        return min(num_items, _MAX_GRID_HEIGHT)


class Item(NamedTuple):
    row: int
    tokens: int
    position: int  # of the first token
    table: int  # where the sequence's block table begins
    first_key: int
    end_key: int
    part: int  # where the sequence's segments go; negative if this item has all of its keys


class Merge(NamedTuple):
    row: int
    last_key: int
    part: int


class Work(NamedTuple):
    items: list[Item]
    merges: list[Merge]


def divide(spans: Sequence[Span], table_offsets: Sequence[int], limits: WorkLimits) -> Work:
    """However long the contexts, decodes give at most `max_pieces` items more than one each."""
    work = Work([], [])
    decode_keys = sum(min(span.start + 1, limits.max_keys) for span in spans if span.length == 1)
    piece_keys = SEGMENT_KEYS * math.ceil(decode_keys / (limits.max_pieces * SEGMENT_KEYS))
    row = 0
    num_parts = 0
    for (start, length, _), table in zip(spans, table_offsets, strict=True):
        end = start + length
        num_keys = min(end, limits.max_keys)
        num_segments = math.ceil(num_keys / SEGMENT_KEYS)
        if length == 1 and num_keys > piece_keys and num_parts + num_segments <= limits.max_parts:
            for first_key in range(0, num_keys, piece_keys):
                end_key = min(first_key + piece_keys, num_keys)
                work.items.append(Item(row, 1, start, table, first_key, end_key, num_parts))
            work.merges.append(Merge(row, num_keys - 1, num_parts))
            num_parts += num_segments
        else:
            for position in range(start, end, limits.tile_tokens):
                count = min(limits.tile_tokens, end - position)
                tile_row = row + position - start
                end_key = min(position + count, num_keys)
                work.items.append(Item(tile_row, count, position, table, 0, end_key, _NO_MERGE))
        row += length
    # The longest items come first, so that none of them is left to run alone at the end.
    work.items.sort(key=lambda item: item.end_key - item.first_key, reverse=True)
    return work
