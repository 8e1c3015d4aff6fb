"""One recurrent layer's part of the paged states, as the kernels see it.

Within a state head come first the value heads' matrices, each as [value, key] with its padding.
Then come the convolution's earlier inputs, the oldest token first, each as query, key and values.
"""

import math
from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from kvbaton.kernels.cuda.batch import NUM_STATE_ITEMS, STATE_ITEMS_AT, DeviceBatch
from kvbaton.kernels.cuda.state_work import StateItem, StateRow
from kvbaton.kernels.recurrent_ops import LinearAttention

ITEM_SIZE = tl.constexpr(len(StateItem._fields))
ROW_SIZE = tl.constexpr(len(StateRow._fields))
_VECTOR = tl.constexpr(4)  # float32 values in one 16-byte load
_MAX_SPAN_PROGRAMS = 64


class StatePool:
    """Tells kernels where one layer's values lie in the blocks of each sequence's state."""

    def __init__(self, op: LinearAttention[Tensor]) -> None:
        block_stride, page = op.state.stride(0), op.state.shape[1]
        if block_stride % _VECTOR.value:
            raise ValueError("the kernels need the pool's blocks to be aligned to 16 bytes")
        self.num_heads = op.out.shape[1] // op.head.num_values
        end = (self.num_heads - 1) * op.state_stride + op.state_offset + op.head.state_size
        self.num_blocks = math.ceil(end / page)
        self._arguments = {
            "pool": op.state,
            "page": page,
            "block_vectors": block_stride // _VECTOR.value,
            "state_offset": op.state_offset,
            "state_stride": op.state_stride,
        }

    def arguments(self, batch: DeviceBatch) -> dict[str, Any]:
        """Returns what a kernel needs to find the batch's states."""
        of_batch = {"header": batch.header, "work": batch.work, "block_tables": batch.block_tables}
        return of_batch | self._arguments


def num_span_programs(batch: DeviceBatch) -> int:
    """Sizes a grid's axis of spans. With more spans than that, programs take several each."""
    return min(batch.num_rows, _MAX_SPAN_PROGRAMS)


@triton.jit
def state_items(header: tl.tensor, work: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Returns a pointer to the first StateItem, and their number."""
    return work + tl.load(header + STATE_ITEMS_AT), tl.load(header + NUM_STATE_ITEMS)


@triton.jit
def read_leg(item: tl.tensor, leg: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Returns the end and the table of one of a StateItem's legs."""
    return tl.load(item + 2 + 2 * leg), tl.load(item + 3 + 2 * leg)


@triton.jit
def locate(
    table: tl.tensor, number: tl.tensor, wanted: tl.tensor, page: tl.tensor,
    block_vectors: tl.tensor,
) -> tl.tensor:  # fmt: skip
    """Returns the 64-bit offset in the pool of a state's value. `table` points to its blocks."""
    block = tl.load(table + number // page, wanted, 0)
    return block.to(tl.int64) * block_vectors * _VECTOR + number % page
