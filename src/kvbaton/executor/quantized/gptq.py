"""Reads GPTQ's layout. Its tensors are transposed, and a word has codes of consecutive inputs."""

from collections.abc import Iterator, Sequence

from torch import Tensor

from kvbaton.executor.quantized.module import QuantizedModule
from kvbaton.executor.quantized.reader import Reader
from kvbaton.executor.quantized.scales import Scales
from kvbaton.executor.quantized.unpacking import (
    transposed_slices,
    unpack_across_rows,
    unpack_along_rows,
    words_with,
)
from kvbaton.executor.stored_tensor import FLOATS, StoredTensor
from kvbaton.models.quantization.scheme import Layout

_ONES = {4: 0x11111111, 8: 0x01010101}  # by bits: a word with a one in each place


class GptqReader(Reader):
    def __init__(self, module: QuantizedModule) -> None:
        shape = [module.num_words(module.num_inputs), module.num_rows]
        self._codes = module.open("qweight", shape, ["I32"])
        zeros_shape = [module.num_groups, module.num_words(module.num_rows)]
        _accept_zero_bias(module)
        super().__init__(
            module,
            Scales(module, "scales", is_transposed=True),
            module.open_zero_points("qzeros", zeros_shape, ["I32"]),
            module.open_g_idx("g_idx"),
        )

    def _read_codes(self, slices: Sequence[range]) -> Iterator[Tensor]:
        for words in transposed_slices(self._codes, slices):
            yield unpack_along_rows(words, self.format.encoding.bits, self._module.num_inputs)

    def _read_zero_points(self, stored: StoredTensor, rows: range) -> Tensor:
        """Here a word has the zero points of consecutive outputs."""
        per_word = self._module.codes_per_word
        words = stored.columns(words_with(rows, per_word)).t()
        if self._module.scheme.layout is Layout.GPTQ:
            # GPTQModel subtracts from whole words, so a zero point of 0 borrows from the next one.
            words = words + _ONES[self.format.encoding.bits]
        return unpack_across_rows(words, range(per_word), rows)


def _accept_zero_bias(module: QuantizedModule) -> None:
    """Old releases of AutoGPTQ give every module a bias. If it is zeros, it counts as read."""
    bias = module.find("bias")
    if bias and bias.dtype in FLOATS and bias.shape == [module.num_rows] and not bias.whole().any():
        module.open("bias", bias.shape, FLOATS)
