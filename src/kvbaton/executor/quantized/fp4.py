"""Reads NVFP4 and MXFP4. Their layouts all have two codes in a byte, but differ in names."""

from collections.abc import Iterator, Sequence

from torch import Tensor

from kvbaton.executor.quantized.module import QuantizedModule
from kvbaton.executor.quantized.reader import Reader
from kvbaton.executor.quantized.scales import Scales
from kvbaton.executor.quantized.unpacking import unpack_along_rows
from kvbaton.executor.stored_tensor import StoredTensor

_BYTES_PER_MX_BLOCK = 16


class Fp4Reader(Reader):
    def __init__(self, module: QuantizedModule, codes: StoredTensor, scales: Scales) -> None:
        self._codes = codes
        super().__init__(module, scales)

    def _read_codes(self, slices: Sequence[range]) -> Iterator[Tensor]:
        for rows in slices:
            yield unpack_along_rows(self._codes.rows(rows), 4, self._module.num_inputs)


def open_compressed_tensors(module: QuantizedModule) -> Reader:
    codes = _open_pairs(module, "weight_packed")
    scales = Scales(module, "weight_scale")
    if module.scheme.has_global_scale:
        scales.divide_by("weight_global_scale")
    return Fp4Reader(module, codes, scales)


def open_modelopt(module: QuantizedModule) -> Reader:
    codes = _open_pairs(module, "weight")
    scales = Scales(module, "weight_scale")
    scales.multiply_by("weight_scale_2")
    return Fp4Reader(module, codes, scales)


def open_blocks(module: QuantizedModule) -> Reader:
    shape = [module.num_rows, module.num_groups, _BYTES_PER_MX_BLOCK]
    codes = module.open("weight_blocks", shape, ["U8"])
    return Fp4Reader(module, codes, Scales(module, "weight_scales"))


def _open_pairs(module: QuantizedModule, kind: str) -> StoredTensor:
    return module.open(kind, [module.num_rows, (module.num_inputs + 1) // 2], ["U8"])
