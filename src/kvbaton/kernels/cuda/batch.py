"""A batch as the kernels see it: one buffer of integers on the device, filled by one copy."""

from itertools import chain
from typing import NamedTuple

import numpy as np
import torch
import triton
import triton.language as tl
from numpy.typing import NDArray
from torch import Tensor

from kvbaton.kernels.cuda.attention_work import MAX_PIECES, Item, Merge, divide
from kvbaton.kernels.cuda.block_tables import TableShape, TableUpdate
from kvbaton.kernels.interface import Batch, BatchLimits
from kvbaton.protocol.record import BLOCK_TOKENS, blocks_for

# The places of the header's values.
NUM_LIVE_ROWS = tl.constexpr(0)  # without padding
NUM_ITEMS = tl.constexpr(1)
NUM_MERGES = tl.constexpr(2)
MERGES_AT = tl.constexpr(3)  # within `work`
NUM_NEW_BLOCKS = tl.constexpr(4)
NEW_BLOCKS_AT = tl.constexpr(5)  # within `work`: their offsets in the tables, and then the blocks
_HEADER_SIZE = 8
_NUM_COLUMNS = 4  # tokens, positions, slot_mapping and logits_indices


class DeviceBatch(NamedTuple):
    """Views of the buffer, and the block tables.

    Where each part lies depends on `num_rows` alone, so a CUDA graph that was recorded for one
    batch serves every batch that fits into as many rows.
    """

    num_rows: int  # with padding
    header: Tensor
    tokens: Tensor
    positions: Tensor
    slot_mapping: Tensor  # each row's place in the cache; negative for padding, which writes no KV
    logits_indices: Tensor
    work: Tensor  # attention's items and merges, and then the new blocks
    block_tables: Tensor  # outside the buffer, since they last from step to step

    @classmethod
    def over(cls, buffer: Tensor, block_tables: Tensor, num_rows: int) -> "DeviceBatch":
        edges = [_HEADER_SIZE + column * _aligned(num_rows) for column in range(_NUM_COLUMNS + 1)]
        header, tokens, positions, slot_mapping, indices, work = torch.tensor_split(buffer, edges)
        return cls(num_rows, header, tokens, positions, slot_mapping, indices, work, block_tables)


def buffer_size(limits: BatchLimits) -> int:
    """No batch within these limits packs into more integers than this."""
    max_spans = limits.max_logits_rows
    items = (limits.max_tokens + MAX_PIECES) * len(Item._fields)
    merges = max_spans * len(Merge._fields)
    tables = TableShape.for_limits(limits)
    new_blocks = 2 * tables.num_slots * tables.width  # each comes with its offset
    return _work_offset(limits.max_tokens) + items + merges + new_blocks


def pack(batch: Batch, update: TableUpdate, num_rows: int, tile_tokens: int) -> NDArray[np.int32]:
    """Returns the buffer's contents for a batch that is padded to `num_rows`."""
    work = divide(batch.spans, update.table_offsets, tile_tokens)
    items = list(chain.from_iterable(work.items))
    merges = list(chain.from_iterable(work.merges))
    work_values = items + merges + update.new_block_offsets + update.new_blocks
    num_live_rows = len(batch.tokens)
    work_at = _work_offset(num_rows)

    packed = np.zeros(work_at + len(work_values), np.int32)
    packed[NUM_LIVE_ROWS.value] = num_live_rows
    packed[NUM_ITEMS.value] = len(work.items)
    packed[NUM_MERGES.value] = len(work.merges)
    packed[MERGES_AT.value] = len(items)
    packed[NUM_NEW_BLOCKS.value] = len(update.new_blocks)
    packed[NEW_BLOCKS_AT.value] = len(items) + len(merges)
    packed[work_at:] = work_values

    columns = packed[_HEADER_SIZE:work_at].reshape(_NUM_COLUMNS, -1)
    tokens, positions, slot_mapping, logits_indices = columns
    tokens[:num_live_rows] = batch.tokens
    logits_indices[: len(batch.logits_indices)] = batch.logits_indices
    slot_mapping[num_live_rows:] = -1
    row = 0
    for start, length, blocks in batch.spans:
        if length == 1:  # numpy's cost per call would dominate a large batch of decodes
            positions[row] = start
            slot_mapping[row] = blocks[start // BLOCK_TOKENS] * BLOCK_TOKENS + start % BLOCK_TOKENS
        else:
            span_positions = np.arange(start, start + length)
            first_block = start // BLOCK_TOKENS
            own_blocks = blocks[first_block : blocks_for(start + length)]
            block_indices = span_positions // BLOCK_TOKENS - first_block
            block_starts = np.take(own_blocks, block_indices) * BLOCK_TOKENS
            positions[row : row + length] = span_positions
            slot_mapping[row : row + length] = block_starts + span_positions % BLOCK_TOKENS
        row += length
    return packed


@triton.jit
def resolve_placeholders(tokens: tl.tensor, sampled: tl.tensor) -> tl.tensor:
    """The placeholder `~i` stands for the latest sample i, which the host has not seen yet."""
    return tl.where(tokens < 0, tl.load(sampled + (-1 - tokens), tokens < 0, 0), tokens)


def _work_offset(num_rows: int) -> int:
    return _HEADER_SIZE + _NUM_COLUMNS * _aligned(num_rows)


def _aligned(num_rows: int) -> int:
    """Triton compiles a kernel anew for a pointer that is not a multiple of 16 bytes."""
    return (num_rows + 3) // 4 * 4
