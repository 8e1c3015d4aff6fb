"""Runs lowered operations, from a CUDA graph that was recorded for the next size up."""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from kvbaton.kernels.cuda.attention_work import WorkLimits
from kvbaton.kernels.cuda.batch import DeviceBatch, buffer_size, pack
from kvbaton.kernels.cuda.block_tables import BlockTables, TableShape, TableUpdate
from kvbaton.kernels.cuda.device import Device
from kvbaton.kernels.cuda.lowering import Lowered
from kvbaton.kernels.interface import Batch, BatchLimits


def capture_sizes(max_rows: int) -> list[int]:
    """Returns the numbers of rows for which graphs are recorded.

    Padding is free while reading the weights bounds a step, and at most an eighth after that.
    """
    sizes = [1, 2, 4, 8, 16, 32, 64, 96, 128, 192, 256]
    while sizes[-1] < max_rows:
        sizes.append(sizes[-1] + 128 * max(1, sizes[-1] // 1024))
    return [size for size in sizes if size < max_rows] + [max_rows]


class _Graph(NamedTuple):
    batch: DeviceBatch
    replay: Callable[[], None]


class Graphs:
    """One program's CUDA graphs, the buffer through which they get a batch, and the block tables.

    A batch that no graph holds runs by plain launches, with the same bits. The number of logits'
    rows varies apart from the number of tokens, so the operations on those stay out of the graphs.

    If it `takes_adapters`, each size has a second graph, so the base model alone pays nothing.
    """

    def __init__(
        self, device: Device, ops: Sequence[Lowered], *, takes_adapters: bool = False
    ) -> None:
        self._device = device
        self.takes_adapters = takes_adapters
        self._body = [op for op in ops if not op.logits_only]
        self._head = [op for op in ops if op.logits_only]
        self._work_limits = WorkLimits.within([op.work_limits for op in ops if op.work_limits])
        self.num_cache_groups = max(op.num_cache_groups for op in ops)
        self._num_state_blocks = max(op.num_state_blocks for op in ops)
        self._buffer = torch.zeros(0, dtype=torch.int32, device=device.place)
        self._tables = self._new_tables(TableShape(0, 0))
        # By the number of rows, ascending, and then by whether the batch has adapters.
        self._graphs: dict[int, dict[bool, _Graph]] = {}

    def record(self, limits: BatchLimits) -> None:
        """After this, no batch within the limits moves the buffer or the block tables."""
        size = buffer_size(limits, self._work_limits, self.num_cache_groups, self._num_state_blocks)
        self._grow_buffer(size)
        self._grow_tables(TableShape.for_limits(limits))
        for num_rows in capture_sizes(limits.max_tokens):
            only_padding = self._pack(Batch([], [], []), TableUpdate.empty(), num_rows)
            self._device.upload(only_padding, self._buffer)
            self._device.synchronize()
            self._graphs[num_rows] = {False: self._record(num_rows, has_adapters=False)}
            if self.takes_adapters:
                self._graphs[num_rows][True] = self._record(num_rows, has_adapters=True)

    def _record(self, num_rows: int, *, has_adapters: bool) -> _Graph:
        batch = self._on_device(num_rows, has_adapters=has_adapters)
        return _Graph(batch, self._device.record(partial(_launch_all, self._body, batch)))

    def run(self, batch: Batch, min_rows: int = 0) -> None:
        """Queues the batch's step, padded to at least `min_rows`."""
        num_rows = self._padded(max(len(batch.tokens), min_rows))
        self._grow_tables(TableShape.for_batch(batch))
        packed = self._pack(batch, self._tables.update_for(batch), num_rows)
        self._grow_buffer(len(packed))
        self._device.upload(packed, self._buffer)
        has_adapters = self.takes_adapters and bool(batch.adapter_slots)
        graph = self._graphs.get(num_rows, {}).get(has_adapters)
        if graph:
            on_device = graph.batch
            graph.replay()
        else:
            on_device = self._on_device(num_rows, has_adapters=has_adapters)
            _launch_all(self._body, on_device)
        if batch.logits_indices:
            _launch_all(self._head, on_device._replace(num_rows=len(batch.logits_indices)))

    def _pack(self, batch: Batch, update: TableUpdate, num_rows: int) -> NDArray[np.int32]:
        return pack(batch, update, num_rows, self._work_limits, self.num_cache_groups)

    def _on_device(self, num_rows: int, *, has_adapters: bool) -> DeviceBatch:
        views = DeviceBatch.over(self._buffer, self._tables, num_rows, self.num_cache_groups)
        return views._replace(has_adapters=has_adapters)

    def _padded(self, num_rows: int) -> int:
        sizes = list(self._graphs)
        index = bisect_left(sizes, num_rows)
        return sizes[index] if index < len(sizes) else num_rows

    def _grow_buffer(self, size: int) -> None:
        if size > len(self._buffer):
            self._graphs = {}  # they point into the old buffer
            self._buffer = self._buffer.new_zeros(size)

    def _grow_tables(self, needed: TableShape) -> None:
        shape = self._tables.shape.widened_to(needed)
        if shape != self._tables.shape:
            self._graphs = {}  # they point into the old tables
            self._tables = self._new_tables(shape)

    def _new_tables(self, shape: TableShape) -> BlockTables:
        return BlockTables(shape, self.num_cache_groups, self._device.place, self._num_state_blocks)


def _launch_all(ops: Sequence[Lowered], batch: DeviceBatch) -> None:
    for op in ops:
        op.launch(batch)
