"""The plain-torch back end: its memory, and a loop over the operations."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from kvbaton.kernels.formats import QuantizedRows
from kvbaton.kernels.interface import (
    Backend,
    Batch,
    Program,
    Sample,
    SampleParams,
    UnsupportedOperation,
)
from kvbaton.kernels.ops import Matrix, Op
from kvbaton.kernels.quantize import dequantize
from kvbaton.kernels.reference import recurrent, sparse  # noqa: F401 (they register operations)
from kvbaton.kernels.reference.ops import Indices, compute
from kvbaton.kernels.reference.sampler import sample_row


class ReferenceBackend(Backend):
    """Keeps every matrix as float32 rows, whatever type was asked for."""

    name = "reference"
    description = "plain torch"

    def __init__(self) -> None:
        self._num_finished_ops = 0

    def progress(self) -> int:
        return self._num_finished_ops

    def zeros(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        return torch.zeros(*shape, dtype=dtype)

    def _matrix_storage(self, matrix: Matrix[Tensor], dtype: torch.dtype) -> Tensor:
        return torch.zeros(matrix.num_experts * matrix.rows_per_expert, matrix.num_inputs)

    def fill(self, matrix: Matrix[Tensor], first_row: int, rows: Tensor) -> None:
        matrix.storage[first_row : first_row + len(rows)] = rows

    def fill_quantized(
        self, matrix: Matrix[Tensor], first_row: int, rows: QuantizedRows[Tensor]
    ) -> None:
        assert matrix.format
        self.fill(matrix, first_row, dequantize(rows, matrix.format))

    def lower(self, ops: Sequence[Op[Tensor]]) -> Program:
        for op in ops:
            if type(op) not in compute.registry:
                raise UnsupportedOperation(op, "plain-torch")
        return _Loop(ops, self._count_op)

    def sample(self, logits: Tensor, params: Sequence[SampleParams]) -> list[Sample]:
        return [sample_row(logits[row], each) for row, each in enumerate(params)]

    def _count_op(self) -> None:
        self._num_finished_ops += 1


class _Loop(Program):
    def __init__(self, ops: Sequence[Op[Tensor]], on_op_finished: Callable[[], None]) -> None:
        self._ops = ops
        self._on_op_finished = on_op_finished

    def run(self, batch: Batch) -> None:
        indices = Indices(batch)
        for op in self._ops:
            compute(op, indices)
            self._on_op_finished()
