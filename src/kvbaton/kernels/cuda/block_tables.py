"""The block tables that stay on the device, and which of a batch's blocks they still lack."""

from typing import NamedTuple

import torch

from kvbaton.kernels.cuda.slots import Slots
from kvbaton.kernels.interface import Batch, BatchLimits
from kvbaton.protocol.record import blocks_for

_MIN_WIDTH = 32  # the start-up probe has a longer context than a small --max-model-len allows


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


class TableUpdate(NamedTuple):
    """Offsets count from the start of `BlockTables.storage`."""

    table_offsets: list[int]  # where each span's block table begins
    new_block_offsets: list[int]  # where each of `new_blocks` goes
    new_blocks: list[int]


class BlockTables:
    """One row of blocks for each slot. The storage never moves, so CUDA graphs may point at it.

    In a row the cache groups' blocks are interleaved, as they are in a span.
    """

    def __init__(self, shape: TableShape, num_groups: int, place: torch.device) -> None:
        self.shape = shape
        self._num_groups = num_groups
        size = shape.num_slots * shape.width * num_groups
        self.storage = torch.zeros(size, dtype=torch.int32, device=place)
        self._slots = Slots(shape.num_slots)

    def update_for(self, batch: Batch) -> TableUpdate:
        """The batch must fit the shape. The caller must queue each update's writes, in order."""
        update = TableUpdate([], [], [])
        slots = self._slots.assign(batch.sequence_keys or [None] * len(batch.spans))
        for slot, (start, length, blocks) in zip(slots, batch.spans, strict=True):
            offset = slot.index * self.shape.width * self._num_groups
            update.table_offsets.append(offset)
            num_blocks = blocks_for(start + length) * self._num_groups
            if num_blocks > slot.num_sent:
                update.new_block_offsets.extend(range(offset + slot.num_sent, offset + num_blocks))
                update.new_blocks.extend(blocks[slot.num_sent : num_blocks])
                slot.num_sent = num_blocks
        return update
