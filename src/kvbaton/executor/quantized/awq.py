"""Reads AWQ's gemm layout. Its tensors are transposed, and a word has codes of eight outputs."""

from collections.abc import Iterator, Sequence

from torch import Tensor

from kvbaton.executor.quantized.module import QuantizedModule
from kvbaton.executor.quantized.reader import Reader
from kvbaton.executor.quantized.scales import Scales
from kvbaton.executor.quantized.unpacking import transposed_slices, unpack_across_rows, words_with
from kvbaton.executor.stored_tensor import StoredTensor

_PLACES = (0, 4, 1, 5, 2, 6, 3, 7)  # a word has its even outputs first


class AwqReader(Reader):
    def __init__(self, module: QuantizedModule) -> None:
        num_words = module.num_words(module.num_rows)
        self._codes = module.open("qweight", [module.num_inputs, num_words], ["I32"])
        super().__init__(
            module,
            Scales(module, "scales", is_transposed=True),
            module.open_zero_points("qzeros", [module.num_groups, num_words], ["I32"]),
        )

    def _read_codes(self, slices: Sequence[range]) -> Iterator[Tensor]:
        columns = [words_with(rows, len(_PLACES)) for rows in slices]
        for rows, words in zip(slices, transposed_slices(self._codes, columns), strict=True):
            yield unpack_across_rows(words, _PLACES, rows)

    def _read_zero_points(self, stored: StoredTensor, rows: range) -> Tensor:
        words = stored.columns(words_with(rows, len(_PLACES))).t()
        return unpack_across_rows(words, _PLACES, rows)
