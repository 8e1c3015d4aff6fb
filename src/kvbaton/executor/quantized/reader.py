"""What the readers of all layouts have in common."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from kvbaton.errors import SetupError
from kvbaton.executor.quantized.module import QuantizedModule
from kvbaton.executor.quantized.scales import Scales, read_grid
from kvbaton.executor.quantized.unpacking import as_unsigned
from kvbaton.executor.stored_tensor import StoredTensor
from kvbaton.kernels.formats import QuantizedRows, WeightFormat
from kvbaton.kernels.interface import dtype_name


class Reader(ABC):
    """Reads rows of one quantised module. A subclass knows one layout.

    Its constructor checks the names, shapes and types of the module's tensors, and `read` checks
    the values of the rows that it reads. Both raise a SetupError that names the tensor at fault.
    """

    def __init__(
        self,
        module: QuantizedModule,
        scales: Scales,
        zero_points: StoredTensor | None = None,
        g_idx: StoredTensor | None = None,
    ) -> None:
        _check_unpacked_shape(module)
        self._module = module
        self._scales = scales
        self._zero_points = zero_points
        self.input_order = _input_order(module, g_idx) if g_idx else None
        scheme = module.scheme
        self.format = WeightFormat(
            scheme.encoding,
            scheme.group_size,
            dtype_name(scales.dtype),
            scheme.has_zero_points,
            is_reordered=self.input_order is not None,
        )

    def read(self, slices: Sequence[range]) -> Iterator[QuantizedRows[Tensor]]:
        """Yields the rows of each slice. The slices must follow one another, from any row on."""
        for rows, codes in zip(slices, self._read_codes(slices), strict=True):
            if self.input_order is not None:
                codes = torch.from_numpy(codes.numpy().take(self.input_order.numpy(), axis=1))
            yield QuantizedRows(
                codes=codes.contiguous(),
                scales=self._scales.of_groups(rows),
                row_scales=self._scales.of_rows(rows),
                zero_points=self._checked_zero_points(rows),
                input_order=self.input_order,
            )

    @abstractmethod
    def _read_codes(self, slices: Sequence[range]) -> Iterator[Tensor]:
        """Yields uint8 [row, input] for each slice, with the inputs in their own order."""

    def _read_zero_points(self, stored: StoredTensor, rows: range) -> Tensor:
        """Returns uint8 [row, group]. A layout that packs its zero points overrides this."""
        return as_unsigned(read_grid(self._module, stored, rows), self.format.encoding, stored)

    def _checked_zero_points(self, rows: range) -> Tensor | None:
        if self._zero_points is None:
            return None
        zero_points = self._read_zero_points(self._zero_points, rows)
        if self.format.has_zero_points:
            return zero_points.contiguous()
        if (zero_points != self.format.encoding.default_zero_point).any():
            raise SetupError(
                f"the tensor {self._zero_points.name} has zero points that are off centre, "
                "but the checkpoint's config says that its weights are symmetric"
            )
        return None


def _input_order(module: QuantizedModule, stored: StoredTensor) -> Tensor | None:
    """Returns the order that makes each group's inputs consecutive, or None if they are."""
    g_idx = stored.whole().long()
    group_size = module.scheme.group_size or module.num_inputs
    consecutive = torch.arange(module.num_inputs) // group_size
    is_unset = not module.scheme.needs_g_idx and bool((g_idx == -1).all())
    if is_unset or torch.equal(g_idx, consecutive):
        return None
    groups, order = g_idx.sort(stable=True)
    if not torch.equal(groups, consecutive):
        raise SetupError(
            f"the tensor {stored.name} does not put {group_size} inputs into each of "
            f"{module.num_groups} groups, as config.json implies"
        )
    return order.int()


def _check_unpacked_shape(module: QuantizedModule) -> None:
    if not module.find("weight_shape"):
        return
    stored = module.open("weight_shape", [2], ["I64", "I32"])
    stated = stored.whole().tolist()
    implied = [module.num_rows, module.num_inputs]
    if stated != implied:
        raise SetupError(
            f"the tensor {stored.name} says {stated}, but config.json implies {implied}"
        )
