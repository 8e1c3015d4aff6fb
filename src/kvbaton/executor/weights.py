"""Copies a rank's share of a checkpoint's tensors into a back end, a slice at a time."""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from kvbaton.executor.quantized.matrix import QuantizedPart, open_parts, shared_format
from kvbaton.executor.stored_tensor import slices
from kvbaton.executor.tensors import StoredTensors
from kvbaton.executor.weight_hash import Rows, WeightHasher
from kvbaton.kernels.formats import INT8_BY_ROW, QuantizedRows, WeightFormat
from kvbaton.kernels.interface import Backend
from kvbaton.kernels.ops import Matrix
from kvbaton.kernels.quantize import dequantize, quantize_to_int8
from kvbaton.models.architecture import Architecture
from kvbaton.models.graph import Graph, weight_of
from kvbaton.models.quantization.rules import Quantization
from kvbaton.models.shard import Shard
from kvbaton.models.symbols import ConvWeight, Outputs, Stored, Symbol, Weight, module_of

_SLICE_VALUES = 8 << 20
_CONVERSION_FACTOR = 8  # a slice is this much smaller if it is unpacked, quantised or dequantised


class _Share(NamedTuple):
    rows: range
    is_first_holder: bool  # no earlier rank has the same rows


class WeightLoader:
    """Loads one rank's share of the weights that a graph names.

    It raises a SetupError for a tensor that is missing or has another shape. `on_values` is told of
    progress, in values of the whole model. The order of the calls enters the digest.

    `quantization` is the checkpoint's own, and `to_int8` converts 16-bit weights to int8.
    """

    def __init__(
        self,
        tensors: StoredTensors,
        backend: Backend,
        architecture: Architecture,
        shard: Shard,
        *,
        dtype: torch.dtype,
        quantization: Quantization | None = None,
        to_int8: bool = False,
        on_values: Callable[[int], None] = lambda _: None,
    ) -> None:
        self.dtype = dtype
        self.hasher = WeightHasher()
        # Loaders with the same `packing` turn the same weights into the same bytes.
        self.packing = (backend.weight_layout, shard, dtype, to_int8)
        # What is in shared memory already. These are returned as they are, and not hashed again.
        self.packed_vectors: dict[Weight, Tensor] = {}
        self.packed_matrices: dict[Matrix[Symbol], Matrix[Tensor]] = {}
        # The first module of each matrix that is quantised in the checkpoint, but not in memory.
        self.dequantized: list[str] = []
        self._tensors = tensors
        self._quantization = quantization
        self._backend = backend
        self._to_int8 = to_int8
        self._on_values = on_values
        self._share_of = functools.cache(functools.partial(_share_of, shard, architecture))

    def load_vector(self, weight: Weight) -> Tensor:
        if weight in self.packed_vectors:
            return self.packed_vectors[weight]
        pieces = []
        for part in weight.parts:
            size = part.outputs.size
            if isinstance(weight, ConvWeight):
                values = self._read_conv_weight(part, weight.conv_size)
            else:
                values = self._read(part, range(size))
            self.hasher.add_common(values)
            self._on_values(size)
            own = self._share_of(part.outputs).rows
            pieces.append(values[own.start : own.stop])
        vector = torch.cat(pieces).to(torch.float32)
        if isinstance(weight, ConvWeight):
            return vector.view(-1, weight.conv_size).t().flatten()
        return vector + weight.offset if weight.offset else vector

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
        num_rows = self.num_own_rows(weight)
        has_whole_experts = weight.parts[0].outputs.owner is not None
        num_experts = declared.num_experts
        if has_whole_experts:
            num_experts = num_rows // declared.rows_per_expert
        return self._backend.new_matrix(
            num_rows // num_experts // (2 if declared.gated else 1),
            declared.num_inputs,
            self.dtype,
            gated=declared.gated,
            num_experts=num_experts,
            weight_format=self._choose_format(declared),
        )

    def fill_matrix(
        self,
        declared: Matrix[Symbol],
        matrix: Matrix[Tensor],
        on_slice: Callable[[float], None] = lambda _: None,
    ) -> None:
        """After each slice, `on_slice` is told what share of the matrix is filled."""
        num_filled = 0
        parts = weight_of(declared).parts
        for part, quantized in zip(parts, self._open_parts(declared), strict=True):
            for rows in self._own_slices(part, quantized, matrix):
                if isinstance(rows, QuantizedRows) and matrix.format:
                    self._backend.fill_quantized(matrix, num_filled, _ordered(rows, matrix.format))
                    num_filled += len(rows.codes)
                else:
                    values = _as_values(rows, part, quantized)
                    self._fill(matrix, num_filled, values)
                    num_filled += len(values)
                on_slice(num_filled / (matrix.num_experts * matrix.rows_per_expert))

    def _choose_format(self, declared: Matrix[Symbol]) -> WeightFormat | None:
        weight = weight_of(declared)
        if weight.is_by_head:
            return None
        if self._to_int8:
            return None if weight.is_router else INT8_BY_ROW
        parts = self._open_parts(declared)
        weight_format = None if weight.is_embedding else shared_format(parts, declared.num_experts)
        if any(parts) and weight_format is None:
            self.dequantized.append(module_of(weight.parts[0].name))
        return weight_format

    def _open_parts(self, declared: Matrix[Symbol]) -> list[QuantizedPart | None]:
        if self._quantization is None:
            return [None] * len(weight_of(declared).parts)
        return open_parts(self._tensors, self._quantization, declared)

    def _fill(self, matrix: Matrix[Tensor], first_row: int, rows: Tensor) -> None:
        if matrix.format == INT8_BY_ROW:
            self._backend.fill_quantized(matrix, first_row, quantize_to_int8(rows))
        else:
            self._backend.fill(matrix, first_row, rows.to(self.dtype))

    def _own_slices(
        self, part: Stored, quantized: QuantizedPart | None, matrix: Matrix[Tensor]
    ) -> Iterator[Rows]:
        num_inputs = matrix.num_inputs

        def read(ranges: list[range]) -> Iterable[Rows]:
            if quantized:
                return quantized.read(ranges)
            return (self._read(part, rows, part.tensor_columns(num_inputs)) for rows in ranges)

        # Every rank hashes the first row, which shows a rank whose host has another checkpoint.
        (first_row,) = read([range(1)])
        self.hasher.add_common(first_row)
        share = self._share_of(part.outputs)
        if not share.rows:
            self._on_values(part.outputs.size * num_inputs)
            return
        if part.transposed_rows:  # it is one head's, so it is small, and one rank has all of it
            (values,) = read([range(part.transposed_rows)])
            self.hasher.add_rows(part.name, part.rows_before, values)
            yield values
            self._on_values(part.outputs.size * num_inputs)
            return
        max_rows = _SLICE_VALUES // num_inputs
        if quantized or matrix.format:
            max_rows //= _CONVERSION_FACTOR
        ranges = list(slices(share.rows, max_rows))
        num_reported = 0
        for rows, values in zip(ranges, read(ranges), strict=True):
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

    def _read_conv_weight(self, part: Stored, conv_size: int) -> Tensor:
        first = part.rows_before // conv_size
        channels = range(first, first + part.outputs.size // conv_size)
        shape = [part.tensor_rows // conv_size, 1, conv_size]
        return self._tensors.read(part.name, shape, channels).flatten()


def has_own_head(tensors: StoredTensors, graph: Graph) -> bool:
    """Says whether the head and the embeddings are both stored, and differ."""
    names = (graph.lm_head_name, graph.embedding_name)
    codes = [tensors.codes_of(module_of(name)) for name in names]
    if not all(each or name in tensors for each, name in zip(codes, names, strict=True)):
        return False
    if any(codes):
        return True
    vocab_size, width = graph.architecture.vocab_size, graph.architecture.hidden_size
    for rows in slices(range(vocab_size), _SLICE_VALUES // width):
        head = tensors.read(graph.lm_head_name, [vocab_size, width], rows)
        embeddings = tensors.read(graph.embedding_name, [vocab_size, width], rows)
        if not torch.equal(head, embeddings):
            return True
    return False


def _share_of(shard: Shard, architecture: Architecture, outputs: Outputs) -> _Share:
    parts = [each.part_of(outputs, architecture) for each in shard.everyone()]
    own = parts[shard.rank]
    return _Share(own, is_first_holder=parts.index(own) == shard.rank)


def _as_values(rows: Rows, part: Stored, quantized: QuantizedPart | None) -> Tensor:
    """Turns rows of a tensor into rows of a matrix that is not quantised."""
    if isinstance(rows, QuantizedRows):
        assert quantized
        rows = dequantize(rows, quantized.reader.format)
    return rows.t().contiguous() if part.transposed_rows else rows


def _ordered(rows: QuantizedRows[Tensor], weight_format: WeightFormat) -> QuantizedRows[Tensor]:
    """If one expert's inputs are reordered, the others need an order too."""
    if weight_format.is_reordered and rows.input_order is None:
        as_they_are = torch.arange(rows.codes.shape[1], dtype=torch.int32)
        return dataclasses.replace(rows, input_order=as_they_are)
    return rows
