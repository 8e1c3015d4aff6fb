"""Finds the readers for the parts of one of a graph's matrices, and the format that they share."""

import dataclasses
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from kvbaton.errors import SetupError
from kvbaton.executor.quantized import fp4
from kvbaton.executor.quantized.awq import AwqReader
from kvbaton.executor.quantized.gptq import GptqReader
from kvbaton.executor.quantized.module import QuantizedModule
from kvbaton.executor.quantized.packed_int import PackedIntReader
from kvbaton.executor.quantized.reader import Reader
from kvbaton.executor.quantized.unpacked import UnpackedReader
from kvbaton.executor.tensors import StoredTensors
from kvbaton.kernels.formats import QuantizedRows, WeightFormat
from kvbaton.kernels.ops import Matrix
from kvbaton.models.graph import weight_of
from kvbaton.models.quantization.rules import Quantization
from kvbaton.models.quantization.scheme import Layout
from kvbaton.models.symbols import Symbol, module_of

_READERS: dict[Layout, Callable[[QuantizedModule], Reader]] = {
    Layout.UNPACKED: UnpackedReader,
    Layout.PACKED_INT: PackedIntReader,
    Layout.PACKED_FP4: fp4.open_compressed_tensors,
    Layout.MODELOPT_FP4: fp4.open_modelopt,
    Layout.MXFP4_BLOCKS: fp4.open_blocks,
    Layout.AWQ: AwqReader,
    Layout.GPTQ: GptqReader,
    Layout.GPTQ_V2: GptqReader,
}


class QuantizedPart(NamedTuple):
    """One part of a matrix, such as its keys or one expert's gate."""

    reader: Reader
    first_row: int  # in the reader's module, which may be a fused one

    def read(self, slices: Sequence[range]) -> Iterator[QuantizedRows[Tensor]]:
        first = self.first_row
        return self.reader.read([range(first + rows.start, first + rows.stop) for rows in slices])


def open_parts(
    tensors: StoredTensors, quantization: Quantization, matrix: Matrix[Symbol]
) -> list[QuantizedPart | None]:
    """Gives None for a part whose tensors are not quantised. Raises SetupError as a Reader does."""
    parts = weight_of(matrix).parts
    sizes_by_module = defaultdict(list)
    for part in parts:
        sizes_by_module[module_of(part.name)].append(part.outputs.size)

    readers: dict[str, Reader] = {}
    opened: list[QuantizedPart | None] = []
    for index, part in enumerate(parts):
        name = module_of(part.name)
        stored_name = name
        sizes = sizes_by_module[name]
        first_row = part.rows_before
        if weight_of(matrix).is_by_head:  # the matrix has only some of the module's rows
            sizes = [part.tensor_rows]
        gate_up = f"{module_of(name)}.gate_up_proj"
        if matrix.gated and gate_up != name and tensors.codes_of(gate_up):  # as in fused experts
            stored_name = gate_up
            sizes = [part.outputs.size] * 2
            is_up = index % 2 == 1  # gates and ups take turns
            first_row = part.outputs.size if is_up else 0
        codes = tensors.codes_of(stored_name)
        if codes is None:
            opened.append(None)
            continue
        if stored_name not in readers:
            scheme = quantization.stored_scheme(name)
            if scheme is None:
                raise SetupError(
                    f"the tensor {codes.name} is quantised, but the checkpoint's quantisation "
                    "config does not say by which of its schemes"
                )
            num_columns = part.tensor_columns(matrix.num_inputs)
            module = QuantizedModule(tensors, stored_name, scheme, sizes, num_columns)
            readers[stored_name] = _READERS[scheme.layout](module)
        opened.append(QuantizedPart(readers[stored_name], first_row))
    return opened


def shared_format(parts: Sequence[QuantizedPart | None], num_experts: int) -> WeightFormat | None:
    """Returns None unless all parts have one format, and those of each expert one input order."""
    readers = [part.reader for part in parts if part]
    formats = {dataclasses.replace(reader.format, is_reordered=False) for reader in readers}
    if len(readers) < len(parts) or len(formats) != 1:
        return None
    parts_per_expert = len(readers) // num_experts
    for index, reader in enumerate(readers):
        first_of_expert = readers[index - index % parts_per_expert]
        if not _is_same_order(reader.input_order, first_of_expert.input_order):
            return None
    is_reordered = any(reader.format.is_reordered for reader in readers)
    return dataclasses.replace(formats.pop(), is_reordered=is_reordered)


def _is_same_order(a: Tensor | None, b: Tensor | None) -> bool:
    if a is None or b is None:
        return a is None and b is None
    return torch.equal(a, b)
