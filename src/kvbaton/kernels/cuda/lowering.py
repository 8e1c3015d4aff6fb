"""How an operation becomes Triton launches. Each module in `ops/` registers with `lower`."""

from collections.abc import Callable, Sequence
from functools import singledispatch
from typing import NamedTuple

import torch
from torch import Tensor

from kvbaton.errors import SetupError
from kvbaton.kernels.cuda.batch import DeviceBatch
from kvbaton.kernels.cuda.device import Device
from kvbaton.kernels.interface import UnsupportedOperation
from kvbaton.kernels.ops import Op, RmsNorm


class Lowered(NamedTuple):
    """An operation that is ready to run."""

    # It may only queue work, and must queue the same for all batches with as many rows, since it
    # is recorded into a CUDA graph.
    launch: Callable[[DeviceBatch], None]
    logits_only: bool = False  # it is given a batch whose `num_rows` counts the logits' rows
    tile_tokens: int | None = None  # the most tokens that an item of attention's work may have


class Workspace:
    """What lowered operations share: the device, and scratch buffers on it."""

    def __init__(self, device: Device, sampled_tokens: Tensor, *, exact: bool) -> None:
        self.device = device
        self.sampled_tokens = sampled_tokens
        self.exact = exact  # false for --numerics fast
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

    def norm_on_device(self, norm: RmsNorm[Tensor] | None) -> RmsNorm[Tensor] | None:
        if norm is None:
            return None
        return RmsNorm(norm.weight.to(self.device.place), norm.epsilon)


@singledispatch
def lower(op: Op[Tensor], workspace: Workspace) -> Lowered:
    raise UnsupportedOperation(op, "GPU")
