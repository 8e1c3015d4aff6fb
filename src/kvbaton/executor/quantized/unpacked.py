"""Reads FP8 or integer codes that are stored in `weight`, with a byte for each."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from kvbaton.errors import SetupError
from kvbaton.executor.quantized.module import QuantizedModule
from kvbaton.executor.quantized.reader import Reader
from kvbaton.executor.quantized.scales import Scales, grid_shape, read_grid
from kvbaton.executor.quantized.unpacking import as_unsigned
from kvbaton.executor.stored_tensor import FLOATS, StoredTensor
from kvbaton.kernels.formats import Encoding

_E4M3_NAN = 0x7F  # with either sign


class UnpackedReader(Reader):
    def __init__(self, module: QuantizedModule) -> None:
        self._is_fp8 = module.scheme.encoding is Encoding.E4M3
        shape = [module.num_rows, module.num_inputs]
        self._codes = module.open("weight", shape, ["F8_E4M3" if self._is_fp8 else "I8"])
        # Despite its name, the codes are multiplied by `weight_scale_inv` too.
        scale_kind = "weight_scale_inv" if module.find("weight_scale_inv") else "weight_scale"
        if not module.find(scale_kind):
            raise SetupError(
                f"the checkpoint has no tensor {module.name}.weight_scale or weight_scale_inv, "
                f"which the quantised {self._codes.name} needs"
            )
        zero_dtypes = ["F8_E4M3", "I8", "U8", *FLOATS] if self._is_fp8 else ["I8"]
        super().__init__(
            module,
            Scales(module, scale_kind),
            module.open_zero_points("weight_zero_point", grid_shape(module), zero_dtypes),
            module.open_g_idx("weight_g_idx"),
        )

    def _read_codes(self, slices: Sequence[range]) -> Iterator[Tensor]:
        for rows in slices:
            codes = self._codes.rows(rows)
            if not self._is_fp8:
                yield as_unsigned(codes, self.format.encoding, self._codes)
                continue
            codes = codes.view(torch.uint8)
            if (codes & _E4M3_NAN).amax() == _E4M3_NAN:
                raise SetupError(f"the tensor {self._codes.name} has a weight that is NaN")
            yield codes

    def _read_zero_points(self, stored: StoredTensor, rows: range) -> Tensor:
        if not self._is_fp8:
            return super()._read_zero_points(stored, rows)
        # FP8 is always symmetric, so all that matters is whether they are zero.
        return (read_grid(self._module, stored, rows).float() != 0).to(torch.uint8)
