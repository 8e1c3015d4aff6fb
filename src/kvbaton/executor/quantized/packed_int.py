"""Reads compressed-tensors' pack-quantized integers, which have half their range added."""

from collections.abc import Iterator, Sequence

from torch import Tensor

from kvbaton.executor.quantized.module import QuantizedModule
from kvbaton.executor.quantized.reader import Reader
from kvbaton.executor.quantized.scales import Scales, grid_shape
from kvbaton.executor.quantized.unpacking import unpack_across_rows, unpack_along_rows, words_with
from kvbaton.executor.stored_tensor import StoredTensor


class PackedIntReader(Reader):
    def __init__(self, module: QuantizedModule) -> None:
        shape = [module.num_rows, module.num_words(module.num_inputs)]
        self._codes = module.open("weight_packed", shape, ["I32"])
        super().__init__(
            module,
            Scales(module, "weight_scale"),
            _open_zero_points(module),
            module.open_g_idx("weight_g_idx"),
        )

    def _read_codes(self, slices: Sequence[range]) -> Iterator[Tensor]:
        bits = self.format.encoding.bits
        for rows in slices:
            yield unpack_along_rows(self._codes.rows(rows), bits, self._module.num_inputs)

    def _read_zero_points(self, stored: StoredTensor, rows: range) -> Tensor:
        if stored.dtype == "I8":
            return super()._read_zero_points(stored, rows)
        per_word = self._module.codes_per_word
        return unpack_across_rows(stored.rows(words_with(rows, per_word)), range(per_word), rows)


def _open_zero_points(module: QuantizedModule) -> StoredTensor | None:
    """Those of groups and channels are packed, except by the library's first releases."""
    kind = "weight_zero_point"
    stored = module.find(kind)
    if stored and stored.dtype != "I8" and module.scheme.rows_per_scale == 1:
        return module.open(kind, [module.num_words(module.num_rows), module.num_groups], ["I32"])
    return module.open_zero_points(kind, grid_shape(module), ["I8"])
