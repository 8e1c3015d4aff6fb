"""Copies a rank's share of a checkpoint's tensors into a back end, a slice at a time."""

import functools
import itertools
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
import xxhash
from torch import Tensor

from kvbaton.executor.tensors import StoredTensors
from kvbaton.kernels.interface import Backend
from kvbaton.kernels.ops import Matrix
from kvbaton.models.architecture import Architecture
from kvbaton.models.graph import Graph, weight_of
from kvbaton.models.shard import Shard
from kvbaton.models.symbols import Outputs, Stored, Symbol, Weight

_SLICE_VALUES = 8 << 20
_HASH_LIMIT = 1 << 63


class WeightHash(NamedTuple):
    """One rank's part of the fingerprint's `weights`."""

    row_sum: int
    common: str

    def digest(self, row_sums: list[int]) -> str:
        """Returns the fingerprint's `weights`, given every rank's `row_sum`."""
        return f"{sum(row_sums) % _HASH_LIMIT:016x}{self.common}"


class WeightHasher:
    """Hashes the weights as they are loaded, to the same digest for any number of ranks."""

    def __init__(self) -> None:
        # Each row of a matrix is hashed by one rank. A sum is the same however they share the rows.
        self.row_sum = 0
        self._common = xxhash.xxh3_64()

    def add_common(self, values: Tensor) -> None:
        """Adds values that every rank reads, in the same order."""
        self._common.update(values.view(torch.uint8).numpy().data)

    def add_rows(self, name: str, first_row: int, rows: Tensor) -> None:
        first_seed = (xxhash.xxh32_intdigest(name.encode()) << 32) | first_row
        row_bytes = rows.view(torch.uint8).numpy()
        hashes = map(xxhash.xxh3_64_intdigest, row_bytes, itertools.count(first_seed))
        self.row_sum = (self.row_sum + sum(hashes)) % _HASH_LIMIT

    def result(self) -> WeightHash:
        return WeightHash(self.row_sum, self._common.hexdigest())


class _Share(NamedTuple):
    rows: range
    is_first_holder: bool  # no earlier rank has the same rows


class WeightLoader:
    """Loads one rank's share of the weights that a graph names.

    It raises a SetupError for a tensor that is missing or has another shape. `on_values` is told of
    progress, in values of the whole model. The order of the calls enters the digest.
    """

    def __init__(
        self,
        tensors: StoredTensors,
        backend: Backend,
        architecture: Architecture,
        shard: Shard,
        *,
        dtype: torch.dtype,
        quantize: bool = False,
        on_values: Callable[[int], None] = lambda _: None,
    ) -> None:
        self.dtype = dtype
        self.hasher = WeightHasher()
        # Loaders with the same `packing` turn the same weights into the same bytes.
        self.packing = (backend.weight_layout, shard, dtype, quantize)
        # What is in shared memory already. These are returned as they are, and not hashed again.
        self.packed_vectors: dict[Weight, Tensor] = {}
        self.packed_matrices: dict[Matrix[Symbol], Matrix[Tensor]] = {}
        self._tensors = tensors
        self._backend = backend
        self._quantize = quantize
        self._on_values = on_values
        self._share_of = functools.cache(functools.partial(_share_of, shard, architecture))

    def load_vector(self, weight: Weight) -> Tensor:
        if weight in self.packed_vectors:
            return self.packed_vectors[weight]
        pieces = []
        for part in weight.parts:
            size = part.outputs.size
            values = self._read(part, range(size))
            self.hasher.add_common(values)
            self._on_values(size)
            own = self._share_of(part.outputs).rows
            pieces.append(values[own.start : own.stop])
        return torch.cat(pieces).to(torch.float32)

    def load_matrix(self, declared: Matrix[Symbol]) -> Matrix[Tensor]:
        if declared in self.packed_matrices:
            return self.packed_matrices[declared]
        matrix = self.new_matrix(declared)
        self.fill_matrix(declared, matrix)
        return matrix

    def num_own_rows(self, weight: Weight) -> int:
        """Counts this rank's rows of a matrix, or its values of a vector."""
        return sum(len(self._share_of(part.outputs).rows) for part in weight.parts)

    def new_matrix(self, declared: Matrix[Symbol]) -> Matrix[Tensor]:
        """Allocates zeros for this rank's share of a matrix."""
        weight = weight_of(declared)
        rows_per_output = weight.num_rows // declared.num_outputs  # over experts, gate and up
        return self._backend.new_matrix(
            self.num_own_rows(weight) // rows_per_output,
            declared.num_inputs,
            torch.int8 if self._is_quantized(weight) else self.dtype,
            gated=declared.gated,
            num_experts=declared.num_experts,
        )

    def fill_matrix(
        self,
        declared: Matrix[Symbol],
        matrix: Matrix[Tensor],
        on_slice: Callable[[float], None] = lambda _: None,
    ) -> None:
        """After each slice, `on_slice` is told what share of the matrix is filled."""
        weight = weight_of(declared)
        dtype = torch.float32 if self._is_quantized(weight) else self.dtype
        num_filled = 0
        for part in weight.parts:
            for rows in self._own_slices(part, declared.num_inputs):
                self._backend.fill(matrix, num_filled, rows.to(dtype))
                num_filled += len(rows)
                on_slice(num_filled / (matrix.num_experts * matrix.rows_per_expert))

    def _is_quantized(self, weight: Weight) -> bool:
        return self._quantize and not weight.is_router

    def _own_slices(self, part: Stored, num_inputs: int) -> Iterator[Tensor]:
        # Every rank hashes the first row, which shows a rank whose host has another checkpoint.
        self.hasher.add_common(self._read(part, range(1), num_inputs))
        share = self._share_of(part.outputs)
        num_reported = 0
        for rows in _slices(share.rows, num_inputs):
            values = self._read(part, rows, num_inputs)
            if share.is_first_holder:
                self.hasher.add_rows(part.name, part.rows_before + rows.start, values)
            yield values
            # The other ranks are taken to be as far with their rows.
            num_done = (rows.stop - share.rows.start) * part.outputs.size // len(share.rows)
            self._on_values((num_done - num_reported) * num_inputs)
            num_reported = num_done

    def _read(self, part: Stored, rows: range, *row_shape: int) -> Tensor:
        stored_rows = range(part.rows_before + rows.start, part.rows_before + rows.stop)
        return self._tensors.read(part.name, [part.tensor_rows, *row_shape], stored_rows)


def has_own_head(tensors: StoredTensors, graph: Graph) -> bool:
    """Says whether the head and the embeddings are both stored, and differ."""
    if graph.lm_head_name not in tensors or graph.embedding_name not in tensors:
        return False
    vocab_size, width = graph.architecture.vocab_size, graph.architecture.hidden_size
    for rows in _slices(range(vocab_size), width):
        head = tensors.read(graph.lm_head_name, [vocab_size, width], rows)
        embeddings = tensors.read(graph.embedding_name, [vocab_size, width], rows)
        if not torch.equal(head, embeddings):
            return True
    return False


def _share_of(shard: Shard, architecture: Architecture, outputs: Outputs) -> _Share:
    parts = [each.part_of(outputs, architecture) for each in shard.everyone()]
    own = parts[shard.rank]
    return _Share(own, is_first_holder=parts.index(own) == shard.rank)


def _slices(rows: range, num_inputs: int) -> Iterator[range]:
    step = max(1, _SLICE_VALUES // num_inputs)
    for first in range(0, len(rows), step):
        yield rows[first : first + step]
