"""How an operation becomes Triton launches. Each module in `ops/` registers with `lower`."""

from collections.abc import Callable, Sequence
from functools import singledispatch
from typing import NamedTuple

import torch
from torch import Tensor

from kvbaton.errors import SetupError
from kvbaton.kernels.cuda.attention_work import WorkLimits
from kvbaton.kernels.cuda.batch import DeviceBatch
from kvbaton.kernels.cuda.device import Device
from kvbaton.kernels.cuda.operand import Operand
from kvbaton.kernels.cuda.packing import PackedMatrix, Packing
from kvbaton.kernels.interface import UnsupportedOperation, dtype_name
from kvbaton.kernels.ops import Matrix, Op, RmsNorm


class Lowered(NamedTuple):
    """An operation that is ready to run."""

    # It may only queue work, and must queue the same for all batches with as many rows, since it
    # is recorded into a CUDA graph.
    launch: Callable[[DeviceBatch], None]
    logits_only: bool = False  # it is given a batch whose `num_rows` counts the logits' rows
    work_limits: WorkLimits | None = None  # of attention
    num_cache_groups: int = 1  # whose blocks are interleaved in each block table
    num_state_blocks: int = 0  # it reaches this many of the blocks of a sequence's state


class Workspace:
    """What lowered operations share: the device, and scratch buffers on it."""

    def __init__(
        self, device: Device, sampled_tokens: Tensor, *, exact: bool, fp8_activations: bool
    ) -> None:
        self.device = device
        self.sampled_tokens = sampled_tokens
        self.exact = exact  # false for --numerics fast
        self._fp8_activations = fp8_activations
        self._scratch: dict[object, Tensor] = {}

    def zeros(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        try:
            return torch.zeros(*shape, dtype=dtype, device=self.device.place)
        except torch.OutOfMemoryError as error:
            raise SetupError(
                f"the {self.device.name} ran out of memory; if it is shared, lower "
                "--gpu-memory-utilization or --kv-cache-tokens"
            ) from error

    def scratch(self, purpose: str, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        """Returns the same buffer for the same arguments, since layers run one after another."""
        key = (purpose, tuple(shape), dtype)
        if key not in self._scratch:
            self._scratch[key] = self.zeros(shape, dtype)
        return self._scratch[key]

    def packing_of(self, matrix: Matrix[Tensor]) -> Packing:
        return Packing.of(matrix, self.device, fp8_activations=self._fp8_activations)

    def packed(self, matrix: Matrix[Tensor]) -> PackedMatrix | None:
        """Returns the parts of a quantised matrix, or None for any other."""
        return PackedMatrix.over(matrix, self.packing_of(matrix)) if matrix.format else None

    def operand_for(self, matrix: Matrix[Tensor], max_rows: int) -> Operand:
        """Returns scratch buffers for the matrix's input."""
        shape = [max_rows, matrix.num_inputs]
        if matrix.format and self.packing_of(matrix).fp8_activations:
            scales = self.scratch("operand scales", [max_rows], torch.float32)
            return Operand(self.scratch("operand", shape, torch.float8_e4m3fn), scales)
        return Operand(self.scratch("operand", shape, getattr(torch, matrix.dtype)))

    def is_operand(self, x: Tensor, matrix: Matrix[Tensor]) -> bool:
        """Says whether the matrix can multiply `x` as it is."""
        if dtype_name(x.dtype) != matrix.dtype:
            return False
        if matrix.format is None:
            return True
        return not (matrix.format.is_reordered or self.packing_of(matrix).fp8_activations)

    def vector_on_device(self, vector: Tensor | None) -> Tensor | None:
        return None if vector is None else vector.to(self.device.place).contiguous()

    def norm_on_device(self, norm: RmsNorm[Tensor] | None) -> RmsNorm[Tensor] | None:
        if norm is None:
            return None
        return RmsNorm(norm.weight.to(self.device.place), norm.epsilon)


@singledispatch
def lower(op: Op[Tensor], workspace: Workspace) -> Lowered:
    raise UnsupportedOperation(op, "GPU")
