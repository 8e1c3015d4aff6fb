"""Copies entries of the prefix cache between a rank's KV pool and arrays in host memory."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from kvbaton.core.tier_actions import TierEntry
from kvbaton.offload.entries import Bytes, Parts
from kvbaton.state_layout import page_bytes

_STAGING_BYTES = 16 << 20  # for each direction


class _Piece(NamedTuple):
    """A block of KV, or a page of a state."""

    block: int
    data: Bytes  # a view of the entry's array, for the start of that block


class PoolCopier:
    """Reads and writes a pool beside the steps, and never makes one wait.

    One thread may `read` while another calls `write`. Each returns once its copy has ended. Neither
    is ordered with any step, so the caller must know that the steps which matter have ended.
    """

    def __init__(self, cache: Tensor, parts: Parts, activate: Callable[[], None]) -> None:
        self._parts = parts
        blocks = cache.view(torch.uint8).view(len(cache), -1)
        self._out = _Direct(blocks) if cache.is_cpu else _Staged(blocks, activate)
        self._in = _Direct(blocks) if cache.is_cpu else _Staged(blocks, activate)

    def read(self, entries: Sequence[TierEntry]) -> list[Bytes]:
        sizes = [self._parts.of(is_state=entry.is_state).num_bytes for entry in entries]
        arrays = [np.empty(size, np.uint8) for size in sizes]
        self._out.read(self._pieces(entries, arrays))
        return arrays

    def write(self, entries: Sequence[TierEntry], arrays: Sequence[Bytes]) -> None:
        self._in.write(self._pieces(entries, arrays))

    def _pieces(self, entries: Sequence[TierEntry], arrays: Sequence[Bytes]) -> list[_Piece]:
        page = page_bytes(self._parts.kv.num_bytes)
        pieces = []
        for entry, data in zip(entries, arrays, strict=True):
            if not entry.is_state:
                pieces.append(_Piece(entry.blocks[0], data))
                continue
            # A rank with fewer state heads than another leaves the last blocks unused.
            for number, start in enumerate(range(0, len(data), page)):
                pieces.append(_Piece(entry.blocks[number], data[start : start + page]))
        return pieces


class _Direct:
    """For a pool in host memory. numpy copies without the GIL."""

    def __init__(self, blocks: Tensor) -> None:
        self._blocks = blocks.numpy()

    def read(self, pieces: list[_Piece]) -> None:
        for block, data in pieces:
            data[:] = self._blocks[block, : len(data)]

    def write(self, pieces: list[_Piece]) -> None:
        for block, data in pieces:
            self._blocks[block, : len(data)] = data


class _Staged:
    """For a pool on a GPU. It copies through pinned memory on a stream of its own, with no kernel.

    The pinned memory is allocated once, since allocating it can make the whole device wait.
    """

    def __init__(self, blocks: Tensor, activate: Callable[[], None]) -> None:
        self._blocks = blocks
        self._activate = activate
        block_bytes = blocks.shape[1]
        self._num_rows = max(1, _STAGING_BYTES // block_bytes)
        activate()
        self._stream = torch.cuda.Stream(blocks.device)
        self._pinned = torch.empty(self._num_rows, block_bytes, dtype=torch.uint8, pin_memory=True)
        self._staging = _Direct(self._pinned)

    def read(self, pieces: list[_Piece]) -> None:
        for some in self._fills(pieces):
            with self._copying():
                for rows, blocks in _runs(some):
                    self._pinned[rows].copy_(self._blocks[blocks], non_blocking=True)
            self._staging.read(_in_rows(some))

    def write(self, pieces: list[_Piece]) -> None:
        for some in self._fills(pieces):
            self._staging.write(_in_rows(some))
            with self._copying():
                for rows, blocks in _runs(some):
                    self._blocks[blocks].copy_(self._pinned[rows], non_blocking=True)

    def _fills(self, pieces: list[_Piece]) -> Iterator[list[_Piece]]:
        """Divides the pieces into lists that fit the pinned memory, in the order of the pool."""
        ordered = sorted(pieces, key=lambda piece: piece.block)
        for start in range(0, len(ordered), self._num_rows):
            yield ordered[start : start + self._num_rows]

    @contextlib.contextmanager
    def _copying(self) -> Iterator[None]:
        """Puts the copies within it on this stream, and then sleeps until they have ended."""
        self._activate()
        with torch.cuda.stream(self._stream):
            yield
            ended = torch.cuda.Event(blocking=True)
            ended.record()
        ended.synchronize()


def _in_rows(pieces: list[_Piece]) -> list[_Piece]:
    return [_Piece(row, piece.data) for row, piece in enumerate(pieces)]


def _runs(pieces: list[_Piece]) -> Iterator[tuple[slice, slice]]:
    """Yields the rows of pinned memory and the blocks for each run of consecutive blocks."""
    first = 0
    for end, last in enumerate(pieces, 1):
        if end == len(pieces) or pieces[end].block != last.block + 1:
            yield slice(first, end), slice(pieces[first].block, last.block + 1)
            first = end
