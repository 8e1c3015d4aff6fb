"""The back end for CPUs. Each operation is lowered in C++, by its file in `csrc/ops/`."""

import contextlib
import dataclasses
import itertools
import math
import mmap
import re
from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

from kvbaton.kernels.core_board import CoreBoard
from kvbaton.kernels.cpu import _native, pairs
from kvbaton.kernels.formats import INT8_BY_ROW, Encoding, QuantizedRows, WeightFormat
from kvbaton.kernels.interface import (
    Backend,
    Batch,
    Program,
    Sample,
    SampleParams,
    UnsupportedOperation,
)
from kvbaton.kernels.ops import HostCall, Matrix, Op
from kvbaton.kernels.padding import round_up

_SLAB_BYTES = 256 << 20
_ALIGNMENT = 4096


def instruction_sets() -> list[str]:
    """Returns those that this processor can run, best first."""
    return _native.instruction_sets()


class CpuBackend(Backend):
    """Runs C++ kernels on its own threads, without the GIL.

    Every instruction set and every number of threads gives the same bits. With `narrow`, a matrix
    multiplication's inputs have 16 bits, which gives other bits: bfloat16 for bfloat16 and FP8
    weights, and scaled integers for the other formats of checkpoints. With a `board`, each
    operation uses only as many of the threads as other ranks leave cores idle.
    """

    has_exchange = True

    def __init__(
        self,
        threads: int,
        isa: str | None = None,
        *,
        narrow: bool = False,
        board: CoreBoard | None = None,
    ) -> None:
        isa = isa or instruction_sets()[0]
        self.name = "cpu-bfloat16" if narrow else "cpu"
        self.weight_layout = f"{self.name}-{isa}"
        self.description = _describe(isa, threads, narrow=narrow, lends=board is not None)
        self._narrow = narrow
        self._bfloat16 = pairs.choose_kernel(isa) if narrow else _native.Dtype.bfloat16
        self._device = _native.Device(isa, threads, board)
        self._slab = memoryview(b"")

    def allowed_threads(self) -> int:
        """Counts the threads that an operation would use now."""
        return self._device.allowed_threads()

    def progress(self) -> int:
        return self._device.progress()

    def zeros(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        # A step reads every weight, which small pages slow down. Slabs let small matrices share
        # huge pages; what is never touched costs no memory.
        count = math.prod(shape)
        size = round_up(count * dtype.itemsize, _ALIGNMENT)
        if size > len(self._slab):
            slab = mmap.mmap(-1, max(size, _SLAB_BYTES), flags=mmap.MAP_PRIVATE)
            with contextlib.suppress(OSError):
                slab.madvise(mmap.MADV_HUGEPAGE)
            self._slab = memoryview(slab)
        taken = self._slab[:size]
        self._slab = self._slab[size:]
        return torch.frombuffer(taken, dtype=dtype, count=count).view(*shape)

    def wants_lora_in_pairs(self, dtype: torch.dtype) -> bool:
        return self._narrow and dtype == torch.bfloat16

    def _matrix_storage(self, matrix: Matrix[Tensor], dtype: torch.dtype) -> Tensor:
        size = self._device.matrix_bytes(self._layout_of(matrix))
        return self.zeros([size], torch.uint8)

    def fill(self, matrix: Matrix[Tensor], first_row: int, rows: Tensor) -> None:
        self._device.fill(self._packed(matrix), first_row, rows)

    def fill_quantized(
        self, matrix: Matrix[Tensor], first_row: int, rows: QuantizedRows[Tensor]
    ) -> None:
        scale_bytes = rows.scales.reshape(-1).contiguous().view(torch.uint8)
        self._device.fill_quantized(
            self._packed(matrix),
            first_row,
            rows.codes,
            scale_bytes.view(len(rows.codes), -1),
            rows.row_scales,
            rows.zero_points,
            rows.input_order,
        )

    def lower(self, ops: Sequence[Op[Tensor]]) -> Program:
        """Operations that follow one another run in one call into C++, up to a HostCall."""
        stages: list[Callable[[Batch], None]] = []
        for is_host_call, group in itertools.groupby(ops, lambda op: isinstance(op, HostCall)):
            if is_host_call:
                stages += [partial(_call, op) for op in group if isinstance(op, HostCall)]
            else:
                stages.append(partial(self._run, [self._lower_natively(op) for op in group]))
        return _Stages(stages)

    def sample(self, logits: Tensor, params: Sequence[SampleParams]) -> list[Sample]:
        samples = self._device.sample(logits, [_native_params(each) for each in params])
        return [Sample(token, logprob, top) for token, logprob, top in samples]

    def _run(self, ops: list[_native.Op], batch: Batch) -> None:
        self._device.run(
            ops, batch.tokens, batch.spans, batch.logits_indices, batch.adapter_slots, batch.states
        )

    def _lower_natively(self, op: Op[Tensor]) -> _native.Op:
        """The operation ExpertsDown, for example, is in `csrc/ops/experts_down.h`."""
        name = re.sub(r"(?<!^)([A-Z])", r"_\1", type(op).__name__).lower()
        processor = {"has_pair_instruction": self._bfloat16 == _native.Dtype.pairs}
        lowered = self._device.lower(name, self._fields_of(op) | processor)
        if lowered is None:
            raise UnsupportedOperation(op, "CPU")
        return lowered

    def _fields_of(self, value: object, prefix: str = "") -> dict[str, object]:
        """Flattens an operation for C++, with names such as `norm.weight`. None is left out."""
        fields: dict[str, object] = {}
        for name, field in vars(value).items():
            if isinstance(field, Matrix):
                fields[prefix + name] = self._packed(field)
            elif dataclasses.is_dataclass(field):
                fields |= self._fields_of(field, f"{prefix}{name}.")
            elif isinstance(field, tuple):
                fields |= {f"{prefix}{name}.{index}": each for index, each in enumerate(field)}
            elif field is not None:
                fields[prefix + name] = field
        return fields

    def _packed(self, matrix: Matrix[Tensor]) -> _native.Packed:
        return self._device.packed(matrix.storage, self._layout_of(matrix))

    def _layout_of(self, matrix: Matrix[Tensor]) -> _native.Matrix:
        weight_format = None if matrix.format == INT8_BY_ROW else matrix.format
        return _native.Matrix(
            outputs=matrix.num_outputs,
            inputs=matrix.num_inputs,
            dtype=self._native_dtype(matrix),
            gated=matrix.gated,
            experts=matrix.num_experts,
            format=_native_format(weight_format) if weight_format else None,
        )

    def _native_dtype(self, matrix: Matrix[Tensor]) -> _native.Dtype:
        """Returns the type of the weights, or for a checkpoint's format that of the inputs."""
        if matrix.format is None:
            return self._bfloat16 if matrix.dtype == "bfloat16" else _native.Dtype[matrix.dtype]
        if matrix.format == INT8_BY_ROW:
            return _native.Dtype.int8
        if not self._narrow:
            return _native.Dtype.float32
        return self._bfloat16 if matrix.format.encoding is Encoding.E4M3 else _native.Dtype.int16


class _Stages(Program):
    def __init__(self, stages: list[Callable[[Batch], None]]) -> None:
        self._stages = stages

    def run(self, batch: Batch) -> None:
        for stage in self._stages:
            stage(batch)


def _describe(isa: str, threads: int, *, narrow: bool, lends: bool) -> str:
    operands = "16-bit" if narrow else "float32"
    count = f"{threads} threads" if threads > 1 else "1 thread"
    return f"{isa} kernels on {'up to ' if lends else ''}{count}, {operands} activations"


def _call(op: HostCall[Tensor], batch: Batch) -> None:
    num_rows = len(batch.logits_indices if op.logits_only else batch.tokens)
    if num_rows:
        op.action(num_rows)


def _native_format(weight_format: WeightFormat) -> _native.Format:
    return _native.Format(
        _native.Encoding[weight_format.encoding],
        weight_format.group_size or 0,
        _native.Dtype[weight_format.scale_dtype],
        weight_format.has_zero_points,
        weight_format.is_reordered,
    )


def _native_params(params: SampleParams) -> _native.SampleParams:
    return _native.SampleParams(
        params.temperature,
        params.top_k,
        params.top_p,
        params.min_p,
        params.uniform,
        params.repetition_penalty,
        params.frequency_penalty,
        params.presence_penalty,
        params.prompt[:],  # a list is converted faster than a view
        params.output[:],
        params.bias,
        params.logprobs,
        params.allowed,
    )
