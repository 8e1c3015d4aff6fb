"""Cuts a batch's attention into items of work, each for one Triton program and KV head.

A prompt's chunk is cut by queries, into tiles. A decode has one query, so a long one is cut by keys
instead, into pieces whose results are merged afterwards, as in flash-decoding.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

from kvbaton.kernels.interface import Span

# Keys are summed in segments at fixed positions, and the segments are merged in order. So one
# program and many give the same bits.
SEGMENT_KEYS = 256
MAX_PARTS = 4096  # segments' results that can wait in memory for their merge
MAX_PIECES = 64  # that a batch's decodes are cut into; times the KV heads, enough to fill a GPU
_NO_MERGE = -1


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
    position: int
    part: int


class Work(NamedTuple):
    items: list[Item]
    merges: list[Merge]


def divide(spans: Sequence[Span], table_offsets: Sequence[int], tile_tokens: int) -> Work:
    """However long the contexts, decodes give at most MAX_PIECES items more than one each."""
    work = Work([], [])
    decode_keys = sum(span.start + 1 for span in spans if span.length == 1)
    piece_keys = SEGMENT_KEYS * math.ceil(decode_keys / (MAX_PIECES * SEGMENT_KEYS))
    row = 0
    num_parts = 0
    for (start, length, _), table in zip(spans, table_offsets, strict=True):
        end = start + length
        num_segments = math.ceil(end / SEGMENT_KEYS)
        if length == 1 and end > piece_keys and num_parts + num_segments <= MAX_PARTS:
            for first_key in range(0, end, piece_keys):
                end_key = min(first_key + piece_keys, end)
                work.items.append(Item(row, 1, start, table, first_key, end_key, num_parts))
            work.merges.append(Merge(row, start, num_parts))
            num_parts += num_segments
        else:
            for position in range(start, end, tile_tokens):
                count = min(tile_tokens, end - position)
                tile_row = row + position - start
                item = Item(tile_row, count, position, table, 0, position + count, _NO_MERGE)
                work.items.append(item)
        row += length
    # The longest items come first, so that none of them is left to run alone at the end.
    work.items.sort(key=lambda item: item.end_key - item.first_key, reverse=True)
    return work
