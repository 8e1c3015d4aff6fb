"""The kernel interface over the C++ extension."""

import contextlib
import itertools
import math
import mmap
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from kvbaton.kernels.cpu import _native
from kvbaton.kernels.cpu._native import Op, Packed
from kvbaton.kernels.interface import Batch, Norm, Sample, SampleParams

_SLAB_BYTES = 256 << 20
_ALIGNMENT = 4096


def instruction_sets() -> list[str]:
    """Those that this processor can run, best first."""
    return _native.instruction_sets()


class _Call(NamedTuple):
    action: Callable[[int], None]
    picked: bool


class CpuBackend:
    def __init__(self, threads: int, isa: str | None = None, *, narrow: bool = False) -> None:
        """`narrow` rounds the inputs of products with bfloat16 weights to bfloat16."""
        self.name = "cpu-bfloat16" if narrow else "cpu"  # every instruction set gives the same bits
        self._narrow = narrow
        isa = isa or instruction_sets()[0]
        self.description = f"{isa} kernels on {threads} thread{'s' if threads > 1 else ''}"
        self._device = _native.Device(isa, threads)
        self._slab = memoryview(b"")
        self._has_calls = False
        self.can_narrow = self._device.has_pairs()

    def progress(self) -> int:
        return self._device.progress()

    def zeros(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        # A step streams every weight, which small pages slow down. Slabs let small matrices
        # share huge pages; what is never touched costs no memory.
        count = math.prod(shape)
        size = -(-count * dtype.itemsize // _ALIGNMENT) * _ALIGNMENT
        if size > len(self._slab):
            slab = mmap.mmap(-1, max(size, _SLAB_BYTES), flags=mmap.MAP_PRIVATE)
            with contextlib.suppress(OSError):
                slab.madvise(mmap.MADV_HUGEPAGE)
            self._slab = memoryview(slab)
        taken, self._slab = self._slab[:size], self._slab[size:]
        return torch.frombuffer(taken, dtype=dtype, count=count).view(*shape)

    def operand_dtype(self, weights: torch.dtype) -> torch.dtype:
        return torch.float32

    def matrix(
        self,
        outputs: int,
        inputs: int,
        dtype: torch.dtype,
        *,
        gated: bool = False,
        experts: int = 1,
    ) -> Packed:
        paired = self._narrow and dtype is torch.bfloat16
        kept = _native.Dtype["pairs" if paired else str(dtype).removeprefix("torch.")]
        layout = kept, outputs, inputs, gated, experts
        storage = self.zeros([self._device.matrix_bytes(*layout)], torch.uint8)
        return self._device.matrix(storage, *layout)

    def fill(self, matrix: Packed, first_row: int, rows: Tensor) -> None:
        self._device.fill(matrix, first_row, rows)

    def call(self, action: Callable[[int], None], out: Tensor, *, picked: bool = False) -> _Call:
        self._has_calls = True
        return _Call(action, picked)

    def embed(self, table: Packed, out: Tensor, *, first: int | None = None) -> Op:
        return self._device.embed(table, out, first)

    def rotary(self, frequencies: Tensor, out: Tensor, scale: float = 1.0) -> Op:
        return self._device.rotary(frequencies, out, scale)

    def linear(
        self,
        x: Tensor,
        matrix: Packed,
        out: Tensor,
        *,
        norm: Norm | None = None,
        bias: Tensor | None = None,
        add: bool = False,
        picked: bool = False,
    ) -> Op:
        return self._device.linear(x, matrix, out, norm, bias, add, picked)

    def experts(
        self,
        x: Tensor,
        scores: Tensor,
        gate_up: Packed,
        down: Packed,
        out: Tensor,
        *,
        inner: tuple[Tensor, Tensor],
        norm: Norm,
        chosen: int,
        renormalize: bool,
    ) -> tuple[Op, Op]:
        return (
            self._device.experts(x, scores, gate_up, inner[0], norm, chosen, renormalize),
            self._device.experts(inner[1], scores, down, out, None, chosen, renormalize),
        )

    def attention(
        self,
        qkv: Tensor,
        rotary: Tensor,
        cache: Tensor,
        layer: int,
        out: Tensor,
        *,
        head_norms: tuple[Norm, Norm] | None = None,
        window: int | None = None,
    ) -> Op:
        query_norm, key_norm = head_norms or (None, None)
        return self._device.attention(qkv, rotary, cache, layer, out, query_norm, key_norm, window)

    def run(self, ops: Sequence[Any], batch: Batch) -> None:
        if not self._has_calls:  # a walk over the operations would cost Python's time
            self._device.run(ops, *batch)
            return
        for kind, group in itertools.groupby(ops, type):
            if kind is not _Call:
                self._device.run(list(group), *batch)
                continue
            for action, picked in group:
                if rows := len(batch.picks if picked else batch.tokens):
                    action(rows)

    def sample(self, logits: Tensor, draws: Sequence[SampleParams]) -> list[Sample]:
        samples = self._device.sample(logits, list(map(_native_draw, draws)))
        return [Sample(*sample) for sample in samples]


def _native_draw(draw: SampleParams) -> _native.Draw:
    native = _native.Draw(*draw[:-1])
    if draw.allowed:
        native.allow(draw.allowed)
    return native
