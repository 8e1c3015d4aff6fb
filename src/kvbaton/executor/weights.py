"""Streams a checkpoint's tensors into a back end, a slice at a time, and hashes them on the way."""

import itertools
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, Generic, NamedTuple

import torch
import xxhash
from torch import Tensor

from kvbaton.executor.tensors import StoredTensors
from kvbaton.kernels.interface import Backend, Matrix

EMBEDDINGS = "model.embed_tokens.weight"
HEAD = "lm_head.weight"
_SLICE_VALUES = 8 << 20
_HASH_LIMIT = 1 << 63


class Rows(NamedTuple):
    """The part of a tensor that one rank keeps."""

    total: int
    own: range
    copy: bool = False  # an earlier rank has the same rows

    def slices(self, inputs: int) -> Iterator[tuple[int, int]]:
        step = max(1, _SLICE_VALUES // inputs)
        return ((first, min(first + step, self.own.stop)) for first in self.own[::step])

    def progress(self, row: int) -> int:
        """In rows of the whole tensor, once this rank has come to `row`."""
        return (row - self.own.start) * self.total // len(self.own)


def has_own_head(files: list[Path], vocab_size: int, width: int) -> bool:
    """Whether the head and the embeddings are both stored, and differ."""
    tensors, shape = StoredTensors(files), [vocab_size, width]
    if HEAD not in tensors or EMBEDDINGS not in tensors:
        return False
    return not all(
        torch.equal(tensors.read(HEAD, shape, *span), tensors.read(EMBEDDINGS, shape, *span))
        for span in Rows(vocab_size, range(vocab_size)).slices(width)
    )


class WeightLoader(Generic[Matrix]):
    def __init__(
        self,
        files: list[Path],
        kernels: Backend[Matrix, Any],
        dtype: torch.dtype,
        on_values: Callable[[int], None],
        *,
        quantize: bool = False,
    ) -> None:
        self._quantize = quantize
        self._kernels = kernels
        self.dtype = dtype
        self._on_values = on_values
        # A sum over rows is the same however ranks share them.
        self.row_hashes = 0
        self._common_hash = xxhash.xxh3_64()  # of what every rank reads
        self._tensors = StoredTensors(files)

    def digest(self, row_hashes: list[int]) -> str:
        """Of the values loaded so far, given every rank's `row_hashes`."""
        return f"{sum(row_hashes) % _HASH_LIMIT:016x}{self._common_hash.hexdigest()}"

    def refuse_leftovers(self) -> None:
        self._tensors.refuse_leftovers()

    def tie(self, name: str, original: str) -> None:
        """A tied matrix may be stored under either name, or both. It is read as `original`."""
        if name not in self._tensors:
            return
        if original in self._tensors:
            self._tensors.discard(name)
        else:
            self._tensors.rename(name, original)

    def vector(self, name: str, size: int) -> Tensor:
        self._hash_common(values := self._read(name, [size], 0, size))
        self._on_values(size)
        return values.to(torch.float32, copy=True)

    def matrix(
        self,
        parts: dict[str, Rows],
        inputs: int,
        *,
        gated: bool = False,
        experts: int = 1,
        exact: bool = False,
    ) -> Matrix:
        """Stacks the named tensors, or this rank's rows of them, expert after expert.

        An `exact` matrix is never quantised.
        """
        outputs = sum(len(rows.own) for rows in parts.values()) // experts // (2 if gated else 1)
        quantize = self._quantize and not exact
        kept, given = (torch.int8, torch.float32) if quantize else (self.dtype, self.dtype)
        matrix = self._kernels.matrix(outputs, inputs, kept, gated=gated, experts=experts)
        offset = 0
        for name, rows in parts.items():
            # Ranks compare this sample, which shows one whose host has another checkpoint.
            self._hash_common(self._read(name, [rows.total, inputs], 0, 1))
            for first, end in rows.slices(inputs):
                values = self._read(name, [rows.total, inputs], first, end)
                if not rows.copy:
                    self._hash_rows(name, first, values)
                self._kernels.fill(matrix, offset, values.to(given))
                self._on_values((rows.progress(end) - rows.progress(first)) * inputs)
                offset += end - first
        return matrix

    def _hash_common(self, values: Tensor) -> None:
        self._common_hash.update(values.view(torch.uint8).numpy().data)

    def _hash_rows(self, name: str, first: int, values: Tensor) -> None:
        seeds = itertools.count(xxhash.xxh32_intdigest(name.encode()) << 32 | first)
        hashes = map(xxhash.xxh3_64_intdigest, values.view(torch.uint8).numpy(), seeds)
        self.row_hashes = (self.row_hashes + sum(hashes)) % _HASH_LIMIT

    def _read(self, name: str, shape: list[int], first: int, end: int) -> Tensor:
        return self._tensors.read(name, shape, first, end)
