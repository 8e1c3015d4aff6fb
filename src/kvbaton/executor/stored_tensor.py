"""Reads parts of one tensor in a safetensors file."""

import math
import mmap
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from kvbaton.errors import SetupError

# The types that can be read, by safetensors' names.
DTYPES = {
    "BF16": torch.bfloat16,
    "F16": torch.float16,
    "F32": torch.float32,
    "F64": torch.float64,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E8M0": torch.float8_e8m0fnu,
    "I8": torch.int8,
    "U8": torch.uint8,
    "I32": torch.int32,
    "I64": torch.int64,
}
FLOATS = ("BF16", "F16", "F32", "F64")
_WINDOW_BYTES = 8 << 20


class StoredTensor(NamedTuple):
    """A tensor in a file, or some rows of one. Failing to read it raises a SetupError.

    Each call maps only what it reads, since the pages of a file that stayed mapped would be a
    second copy of the weights.
    """

    path: Path
    name: str  # as the file spells it
    dtype: str
    shape: list[int]
    offset: int  # of its first byte in the file
    # How many values lie from one row to the next, and from one of a row's values to the next.
    # With None, all values follow one another.
    strides: tuple[int, int] | None = None

    def section(self, rows: range) -> "StoredTensor":
        row_stride, value_stride = self._strides
        is_dense = self.strides is None and rows.step == 1
        return self._replace(
            shape=[len(rows), *self.shape[1:]],
            offset=self.offset + rows.start * row_stride * DTYPES[self.dtype].itemsize,
            strides=None if is_dense else (row_stride * rows.step, value_stride),
        )

    def transposed(self) -> "StoredTensor":
        row_stride, value_stride = self._strides
        return self._replace(shape=self.shape[::-1], strides=(value_stride, row_stride))

    def whole(self) -> Tensor:
        """The result keeps its part of the file mapped. Writing to it does not change the file."""
        if self.strides is None:
            return self._map(math.prod(self.shape)).view(self.shape)
        sizes = (self.shape[0], math.prod(self.shape[1:]))
        last = sum((size - 1) * stride for size, stride in zip(sizes, self.strides, strict=True))
        spread = self._map(last + 1).as_strided(sizes, self.strides)
        return spread.clone(memory_format=torch.contiguous_format).view(self.shape)

    def _map(self, num_values: int) -> Tensor:
        dtype = DTYPES[self.dtype]
        num_bytes = num_values * dtype.itemsize
        lead = self.offset % mmap.ALLOCATIONGRANULARITY
        try:
            with self.path.open("rb") as file:
                mapping = mmap.mmap(
                    file.fileno(),
                    lead + num_bytes,
                    offset=self.offset - lead,
                    access=mmap.ACCESS_COPY,
                )
        except (OSError, ValueError) as error:
            raise SetupError(f"cannot read the weights in {self.path}: {error}") from error
        data = torch.frombuffer(mapping, dtype=torch.uint8, offset=lead)
        if self.offset % dtype.itemsize:  # the format does not require alignment
            data = data.clone()
        return data.view(dtype)

    def rows(self, rows: range) -> Tensor:
        return self.section(rows).whole()

    def columns(self, columns: range) -> Tensor:
        """Copies some columns of a matrix, with only a few megabytes of it mapped at a time."""
        num_rows = self.shape[0]
        result = torch.empty(num_rows, len(columns), dtype=DTYPES[self.dtype])
        for rows in slices(range(num_rows), _WINDOW_BYTES // self._row_bytes):
            result[rows.start : rows.stop] = self.rows(rows)[:, columns.start : columns.stop]
        return result

    @property
    def _strides(self) -> tuple[int, int]:
        return self.strides or (math.prod(self.shape[1:]), 1)

    @property
    def _row_bytes(self) -> int:
        return math.prod(self.shape[1:]) * DTYPES[self.dtype].itemsize


def slices(rows: range, max_rows: int) -> Iterator[range]:
    """Cuts a range into consecutive ones. Each has at least one row, whatever `max_rows` is."""
    step = max(1, max_rows)
    for first in range(0, len(rows), step):
        yield rows[first : first + step]
