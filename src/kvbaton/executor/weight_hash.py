"""Hashes the weights as they are loaded, to the same digest for any number of ranks."""

import itertools
from typing import NamedTuple

import torch
import xxhash
from torch import Tensor

from kvbaton.kernels.formats import QuantizedRows

_HASH_LIMIT = 1 << 63

Rows = Tensor | QuantizedRows[Tensor]


class WeightHash(NamedTuple):
    """One rank's part of the fingerprint's `weights`."""

    row_sum: int
    common: str

    def digest(self, row_sums: list[int]) -> str:
        """Returns the fingerprint's `weights`, given every rank's `row_sum`."""
        return f"{sum(row_sums) % _HASH_LIMIT:016x}{self.common}"


class WeightHasher:
    def __init__(self) -> None:
        # Each row of a matrix is hashed by one rank. A sum is the same however they share the rows.
        self.row_sum = 0
        self._common = xxhash.xxh3_64()

    def add_common(self, rows: Rows) -> None:
        """Adds values that every rank reads, in the same order."""
        tensors = list(_by_row(rows).values())
        if isinstance(rows, QuantizedRows) and rows.input_order is not None:
            tensors.append(rows.input_order)
        for values in tensors:
            self._common.update(values.flatten().view(torch.uint8).numpy().data)

    def add_rows(self, name: str, first_row: int, rows: Rows) -> None:
        """Leaves out the order of the inputs, which `add_common` takes from any one row."""
        for suffix, values in _by_row(rows).items():
            first_seed = (xxhash.xxh32_intdigest(f"{name}{suffix}".encode()) << 32) | first_row
            row_bytes = values.flatten().view(torch.uint8).view(len(values), -1).numpy()
            hashes = map(xxhash.xxh3_64_intdigest, row_bytes, itertools.count(first_seed))
            self.row_sum = (self.row_sum + sum(hashes)) % _HASH_LIMIT

    def result(self) -> WeightHash:
        return WeightHash(self.row_sum, self._common.hexdigest())


def _by_row(rows: Rows) -> dict[str, Tensor]:
    """Returns the tensors that have a row for each of the matrix's, by a suffix for their name."""
    if isinstance(rows, Tensor):
        return {"": rows}
    tensors = {".codes": rows.codes, ".scales": rows.scales, ".row_scales": rows.row_scales}
    if rows.zero_points is not None:
        tensors[".zero_points"] = rows.zero_points
    return tensors
