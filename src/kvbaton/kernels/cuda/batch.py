"""A batch as the kernels see it: one buffer of integers on the device, filled by one copy."""

from collections.abc import Sequence
from itertools import chain
from typing import NamedTuple

import numpy as np
import triton
import triton.language as tl
from numpy.typing import NDArray
from torch import Tensor

from kvbaton.kernels.cuda.attention_work import Item, Merge, WorkLimits, divide
from kvbaton.kernels.cuda.block_tables import BlockTables, TableShape, TableUpdate
from kvbaton.kernels.cuda.state_work import first_rows_of, max_state_work, pack_state_work
from kvbaton.kernels.interface import NO_ADAPTER, Batch, BatchLimits, Span
from kvbaton.kernels.padding import round_up
from kvbaton.protocol.record import BLOCK_TOKENS, blocks_for

# The places of the header's values.
NUM_LIVE_ROWS = tl.constexpr(0)  # without padding
NUM_ITEMS = tl.constexpr(1)
NUM_MERGES = tl.constexpr(2)
MERGES_AT = tl.constexpr(3)  # within `work`
NUM_NEW_BLOCKS = tl.constexpr(4)
NEW_BLOCKS_AT = tl.constexpr(5)  # within `work`: their offsets in the tables, and then the blocks
NUM_STATE_ITEMS = tl.constexpr(6)
STATE_ITEMS_AT = tl.constexpr(7)  # within `work`; each live row's StateRow follows them
_HEADER_SIZE = 8
_NUM_COLUMNS = 5  # from `tokens` to `table_offsets`; then comes each cache group's slot_mapping
# Triton compiles a kernel anew for a pointer that is not a multiple of 16 bytes.
_COLUMN_MULTIPLE = 4


class DeviceBatch(NamedTuple):
    """Views of the buffer, and the block tables.

    In one program, where each part lies depends on `num_rows` alone. So a CUDA graph that was
    recorded for one batch serves every batch that fits into as many rows.
    """

    num_rows: int  # with padding
    header: Tensor
    tokens: Tensor
    positions: Tensor
    logits_indices: Tensor
    adapter_slots: Tensor
    table_offsets: Tensor  # where each row's block table begins; 0 for padding
    # [cache group, row]: each row's place in the cache; negative for padding, which writes no KV
    slot_mapping: Tensor
    work: Tensor  # attention's items and merges, the new blocks, and recurrent layers' items
    block_tables: Tensor  # outside the buffer, since they last from step to step
    max_context: int  # no row's position reaches it
    has_adapters: bool = False  # such a batch has graphs of its own, with more kernels

    @classmethod
    def over(
        cls, buffer: Tensor, tables: BlockTables, num_rows: int, num_groups: int
    ) -> "DeviceBatch":
        work_at = _work_offset(num_rows, num_groups)
        columns = buffer[_HEADER_SIZE:work_at].view(_NUM_COLUMNS + num_groups, -1)
        tokens, positions, logits_indices, adapter_slots, table_offsets = columns[:_NUM_COLUMNS]
        return cls(
            num_rows=num_rows,
            header=buffer[:_HEADER_SIZE],
            tokens=tokens,
            positions=positions,
            logits_indices=logits_indices,
            adapter_slots=adapter_slots,
            table_offsets=table_offsets,
            slot_mapping=columns[_NUM_COLUMNS:],
            work=buffer[work_at:],
            block_tables=tables.storage,
            max_context=tables.shape.width * BLOCK_TOKENS,
        )


def buffer_size(
    limits: BatchLimits, work_limits: WorkLimits, num_groups: int, num_state_blocks: int = 0
) -> int:
    """No batch within these limits packs into more integers than this."""
    max_spans = limits.max_logits_rows
    items = (limits.max_tokens + work_limits.max_pieces) * len(Item._fields)
    merges = max_spans * len(Merge._fields)
    tables = TableShape.for_limits(limits)
    # Each block comes with its offset.
    new_blocks = 2 * tables.num_slots * tables.row_size(num_groups, num_state_blocks)
    state_work = max_state_work(max_spans, limits.max_tokens) if num_state_blocks else 0
    return _work_offset(limits.max_tokens, num_groups) + items + merges + new_blocks + state_work


def pack(
    batch: Batch, update: TableUpdate, num_rows: int, work_limits: WorkLimits, num_groups: int
) -> NDArray[np.int32]:
    """Returns the buffer's contents for a batch that is padded to `num_rows`."""
    work = divide(batch.spans, update.table_offsets, work_limits)
    items = list(chain.from_iterable(work.items))
    merges = list(chain.from_iterable(work.merges))
    work_values = items + merges + update.new_block_offsets + update.new_blocks
    num_live_rows = len(batch.tokens)
    work_at = _work_offset(num_rows, num_groups)

    packed = np.zeros(work_at + len(work_values), np.int32)
    packed[NUM_LIVE_ROWS.value] = num_live_rows
    packed[NUM_ITEMS.value] = len(work.items)
    packed[NUM_MERGES.value] = len(work.merges)
    packed[MERGES_AT.value] = len(items)
    packed[NUM_NEW_BLOCKS.value] = len(update.new_blocks)
    packed[NEW_BLOCKS_AT.value] = len(items) + len(merges)
    packed[work_at:] = work_values

    columns = packed[_HEADER_SIZE:work_at].reshape(_NUM_COLUMNS + num_groups, -1)
    tokens, positions, logits_indices, adapter_slots, table_offsets = columns[:_NUM_COLUMNS]
    slot_mapping = columns[_NUM_COLUMNS:]
    tokens[:num_live_rows] = batch.tokens
    logits_indices[: len(batch.logits_indices)] = batch.logits_indices
    adapter_slots[:] = NO_ADAPTER
    if batch.adapter_slots:
        adapter_slots[:num_live_rows] = batch.adapter_slots_by_row()
    lengths = [span.length for span in batch.spans]
    table_offsets[:num_live_rows] = np.array(update.table_offsets, np.int32).repeat(lengths)
    live_positions, live_slots = _locate_rows(batch.spans, num_groups)
    positions[:num_live_rows] = live_positions
    slot_mapping[:, :num_live_rows] = live_slots
    slot_mapping[:, num_live_rows:] = -1
    if not update.state_tables:
        return packed
    packed[NUM_STATE_ITEMS.value] = len(batch.spans)
    packed[STATE_ITEMS_AT.value] = len(work_values)
    return np.concatenate([packed, pack_state_work(batch, update.state_tables)])


def _locate_rows(
    spans: Sequence[Span], num_groups: int
) -> tuple[NDArray[np.int32], NDArray[np.int32]]:
    """Returns each row's position, and its place in the cache as [cache group, row]."""
    positions: list[int] = []
    written_blocks: list[int] = []
    for start, length, blocks in spans:
        positions += range(start, start + length)
        first_block = start // BLOCK_TOKENS
        written_blocks += blocks[first_block * num_groups : blocks_for(start + length) * num_groups]
    row_positions = np.array(positions, np.int32)
    offsets = row_positions % BLOCK_TOKENS
    opens_block = offsets == 0
    opens_block[first_rows_of(spans)] = True
    blocks_by_group = np.array(written_blocks, np.int32).reshape(-1, num_groups).T
    block_of_row = opens_block.cumsum() - 1  # its index among the written blocks of its group
    return row_positions, blocks_by_group[:, block_of_row] * BLOCK_TOKENS + offsets


@triton.jit
def resolve_placeholders(tokens: tl.tensor, sampled: tl.tensor) -> tl.tensor:
    """The placeholder `~i` stands for the latest sample i, which the host has not seen yet."""
    return tl.where(tokens < 0, tl.load(sampled + (-1 - tokens), tokens < 0, 0), tokens)


def _work_offset(num_rows: int, num_groups: int) -> int:
    return _HEADER_SIZE + (_NUM_COLUMNS + num_groups) * round_up(num_rows, _COLUMN_MULTIPLE)
