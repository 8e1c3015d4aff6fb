"""The block tables that stay on the device, and which of a batch's blocks they still lack."""

from collections.abc import Sequence
from typing import NamedTuple

import torch

from kvbaton.kernels.cuda.slots import Slot, Slots
from kvbaton.kernels.interface import Batch, BatchLimits, SpanState
from kvbaton.protocol.record import blocks_for

NO_TABLE = -1
# For a span without a sequence key: it begins with zeros wherever it starts, and stores no state.
NO_STATE = SpanState(blocks=())
_MIN_WIDTH = 32  # the start-up probe has a longer context than a small --max-model-len allows
_STATE_LISTS = 3  # in each row: the sequence's own blocks, an initial state's and a checkpoint's


class TableShape(NamedTuple):
    num_slots: int
    width: int  # in blocks of each cache group

    @classmethod
    def for_limits(cls, limits: BatchLimits) -> "TableShape":
        return cls(limits.max_logits_rows, max(blocks_for(limits.max_len), _MIN_WIDTH))

    @classmethod
    def for_batch(cls, batch: Batch) -> "TableShape":
        longest = max((start + length for start, length, _ in batch.spans), default=0)
        return cls(len(batch.spans), blocks_for(longest))

    def widened_to(self, other: "TableShape") -> "TableShape":
        return TableShape(max(self.num_slots, other.num_slots), max(self.width, other.width))

    def row_size(self, num_groups: int, num_state_blocks: int) -> int:
        return self.width * num_groups + _STATE_LISTS * num_state_blocks


class StateTables(NamedTuple):
    """Where the lists of blocks of a span's recurrent state begin. Each may be NO_TABLE."""

    source: int
    own: int
    checkpoint: int


class TableUpdate(NamedTuple):
    """Offsets count from the start of `BlockTables.storage`."""

    table_offsets: list[int]  # where each span's block table begins
    new_block_offsets: list[int]  # where each of `new_blocks` goes
    new_blocks: list[int]
    state_tables: list[StateTables]  # one for each span, if the model has recurrent layers

    @classmethod
    def empty(cls) -> "TableUpdate":
        return cls([], [], [], [])

    def write(self, offset: int, blocks: Sequence[int]) -> None:
        self.new_block_offsets.extend(range(offset, offset + len(blocks)))
        self.new_blocks.extend(blocks)


class BlockTables:
    """One row of blocks for each slot. The storage never moves, so CUDA graphs may point at it.

    In a row the cache groups' blocks are interleaved, as they are in a span. If the model has
    recurrent layers, the blocks of the sequence's state follow, which are sent once. Last comes
    room for those of an initial state and of a checkpoint, which hold for one step.
    """

    def __init__(
        self, shape: TableShape, num_groups: int, place: torch.device, num_state_blocks: int = 0
    ) -> None:
        self.shape = shape
        self._num_groups = num_groups
        self._num_state_blocks = num_state_blocks
        self._row_size = shape.row_size(num_groups, num_state_blocks)
        size = shape.num_slots * self._row_size
        self.storage = torch.zeros(size, dtype=torch.int32, device=place)
        self._slots = Slots(shape.num_slots)

    def update_for(self, batch: Batch) -> TableUpdate:
        """The batch must fit the shape. The caller must queue each update's writes, in order."""
        update = TableUpdate.empty()
        slots = self._slots.assign(batch.sequence_keys or [None] * len(batch.spans))
        if self._num_state_blocks:
            if len(batch.states) != len(batch.spans):
                raise ValueError("a model with recurrent layers needs a state for each span")
            for slot, span, state in zip(slots, batch.spans, batch.states, strict=True):
                update.state_tables.append(self._place_state(update, slot, span.start, state))
        for slot, (start, length, blocks) in zip(slots, batch.spans, strict=True):
            offset = slot.index * self._row_size
            update.table_offsets.append(offset)
            num_blocks = blocks_for(start + length) * self._num_groups
            if num_blocks > slot.num_sent:
                update.write(offset + slot.num_sent, blocks[slot.num_sent : num_blocks])
                slot.num_sent = num_blocks
        return update

    def _place_state(
        self, update: TableUpdate, slot: Slot, start: int, state: SpanState
    ) -> StateTables:
        """Adds the lists that the slot lacks to `update`."""
        if state is NO_STATE:
            return StateTables(NO_TABLE, NO_TABLE, NO_TABLE)
        own = slot.index * self._row_size + self.shape.width * self._num_groups
        if slot.num_sent == 0:
            self._write_state(update, own, state.blocks)
        source = own
        if start == 0:
            source = NO_TABLE
        elif state.initial:
            source = own + self._num_state_blocks
            self._write_state(update, source, state.initial)
        checkpoint = NO_TABLE
        if state.checkpoint:
            checkpoint = own + 2 * self._num_state_blocks
            self._write_state(update, checkpoint, state.checkpoint)
        return StateTables(source, own, checkpoint)

    def _write_state(self, update: TableUpdate, offset: int, blocks: Sequence[int]) -> None:
        needed = self._num_state_blocks
        if len(blocks) < needed:
            raise ValueError(f"a state needs {needed} blocks, and was given {len(blocks)}")
        update.write(offset, blocks[:needed])
