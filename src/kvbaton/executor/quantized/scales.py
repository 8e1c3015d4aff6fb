"""Reads a module's scales, in any of the extents that one scale may cover."""

import math

import torch
from torch import Tensor

from kvbaton.errors import SetupError
from kvbaton.executor.quantized.module import QuantizedModule
from kvbaton.executor.quantized.unpacking import words_with
from kvbaton.executor.stored_tensor import DTYPES, FLOATS, StoredTensor
from kvbaton.kernels.formats import Encoding

# The stored types that are kept as another. A byte is the exponent of a power of two.
_KEPT_AS = {"F64": torch.float32, "U8": torch.float8_e8m0fnu}


class Scales:
    """The scales of a module's groups, and the one scale of its whole tensor, if it has that.

    `is_transposed` says that they are stored as [group, row]. A SetupError names a tensor that is
    missing, misshapen, of a wrong type or not finite.
    """

    def __init__(self, module: QuantizedModule, kind: str, *, is_transposed: bool = False) -> None:
        self._module = module
        self._is_transposed = is_transposed
        self._of_groups: StoredTensor | None = None
        self._of_rows = torch.ones(module.num_rows)
        self.dtype = torch.float32
        if module.scheme.is_per_tensor:
            self.multiply_by(kind)
            return
        shape = [module.num_groups, module.num_rows] if is_transposed else grid_shape(module)
        self._of_groups = module.open(kind, shape, _allowed_dtypes(module))
        self.dtype = _KEPT_AS.get(self._of_groups.dtype, DTYPES[self._of_groups.dtype])

    def multiply_by(self, kind: str) -> None:
        stored, factors = self._read_for_each_row(kind)
        self._of_rows = _finite(self._of_rows * factors, stored)

    def divide_by(self, kind: str) -> None:
        stored, divisors = self._read_for_each_row(kind)
        self._of_rows = _finite(self._of_rows / divisors, stored)

    def of_groups(self, rows: range) -> Tensor:
        stored = self._of_groups
        if stored is None:
            return torch.ones(len(rows), 1)
        if self._is_transposed:
            scales = stored.columns(rows).t().contiguous()
        else:
            scales = read_grid(self._module, stored, rows)
        scales = scales.view(self.dtype) if stored.dtype == "U8" else scales.to(self.dtype)
        return _finite(scales, stored)

    def of_rows(self, rows: range) -> Tensor:
        return self._of_rows[rows.start : rows.stop]

    def _read_for_each_row(self, kind: str) -> tuple[StoredTensor, Tensor]:
        """Instead of one scale, a module may have one for each fused part, or for each row."""
        module = self._module
        found = module.find(kind)
        count = math.prod(found.shape) if found else 1
        rows_per_value = list(module.part_sizes)
        if count in (1, module.num_rows):
            rows_per_value = [module.num_rows // count] * count
        stored = module.open(kind, [len(rows_per_value)], FLOATS)
        values = _finite(stored.whole().float(), stored)
        return stored, values.repeat_interleave(torch.tensor(rows_per_value))


def grid_shape(module: QuantizedModule) -> list[int]:
    """Returns the shape of a tensor with one value for each group, block or whole tensor."""
    return [math.ceil(module.num_rows / _rows_per_scale(module)), module.num_groups]


def read_grid(module: QuantizedModule, stored: StoredTensor, rows: range) -> Tensor:
    """Reads a tensor of `grid_shape` as [row, group], with a block's value in each of its rows."""
    height = _rows_per_scale(module)
    blocks = words_with(rows, height)
    values = stored.rows(blocks)
    if height == 1:
        return values
    return values[torch.arange(rows.start, rows.stop) // height - blocks.start]


def _rows_per_scale(module: QuantizedModule) -> int:
    return module.scheme.rows_per_scale or module.num_rows


def _allowed_dtypes(module: QuantizedModule) -> tuple[str, ...]:
    scheme = module.scheme
    if scheme.has_global_scale:
        return ("F8_E4M3", *FLOATS)
    if scheme.group_size and scheme.encoding in (Encoding.E4M3, Encoding.E2M1):
        return (*FLOATS, "F8_E8M0", "U8")
    return FLOATS


def _finite(scales: Tensor, stored: StoredTensor) -> Tensor:
    if not scales.float().isfinite().all():
        raise SetupError(f"the tensor {stored.name} gives a scale that is not finite")
    return scales
