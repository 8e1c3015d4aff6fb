"""Takes packed codes apart into a byte each. In a byte or a word, the lowest bits come first."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from kvbaton.errors import SetupError
from kvbaton.executor.stored_tensor import StoredTensor
from kvbaton.kernels.formats import Encoding

_SLICES_PER_PASS = 16


def unpack_along_rows(packed: Tensor, bits: int, num_inputs: int) -> Tensor:
    """Each byte or word of `packed` has consecutive codes of one row."""
    codes = packed.flatten().view(torch.uint8)
    if bits == 4:  # each byte becomes two, with its low half in the first
        pairs = codes.to(torch.int16)
        pairs |= pairs << 4
        pairs &= 0x0F0F
        codes = pairs.view(torch.uint8)
    return codes.view(len(packed), -1)[:, :num_inputs]


def unpack_across_rows(words: Tensor, places: Sequence[int], rows: range) -> Tensor:
    """Each word has a code of several consecutive rows: that of the i-th is at `places[i]`.

    `words` has the rows of words that `words_with(rows, len(places))` names.
    """
    bits = 32 // len(places)
    codes = torch.empty(len(words), len(places), words.shape[1], dtype=torch.uint8)
    for row, place in enumerate(places):
        codes[:, row] = words >> (place * bits)  # this keeps the lowest byte
    codes &= (1 << bits) - 1
    first = rows.start % len(places)
    return codes.flatten(0, 1)[first : first + len(rows)]


def as_unsigned(signed: Tensor, encoding: Encoding, stored: StoredTensor) -> Tensor:
    """Adds the encoding's default zero point to int8 values, which come from `stored`."""
    unsigned = signed.view(torch.uint8) + encoding.default_zero_point
    if int(unsigned.amax()) >> encoding.bits:
        raise SetupError(f"the tensor {stored.name} has a value beyond {encoding.bits} bits")
    return unsigned


def words_with(rows: range, rows_per_word: int) -> range:
    """Returns the rows of words, or of blocks, that hold something of these rows."""
    return range(rows.start // rows_per_word, (rows.stop - 1) // rows_per_word + 1)


def transposed_slices(tensor: StoredTensor, slices: Sequence[range]) -> Iterator[Tensor]:
    """Yields each slice of a matrix's columns, as rows. The slices must be in rising order.

    Columns are spread over all of a tensor's pages, so each pass over those serves several slices.
    """
    for first in range(0, len(slices), _SLICES_PER_PASS):
        of_pass = slices[first : first + _SLICES_PER_PASS]
        start = of_pass[0].start
        band = tensor.columns(range(start, of_pass[-1].stop))
        for columns in of_pass:
            within_band = slice(columns.start - start, columns.stop - start)
            yield band[:, within_band].contiguous().t().contiguous()
        del band  # before the next one is allocated
