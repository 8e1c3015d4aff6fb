"""Chooses the positions of each row's highest scores by radix selection, in linear time.

A score becomes an unsigned integer of the same order, with four digits of a byte each. For each
digit in turn, one pass counts its values among the scores that agree with the k-th highest score so
far, and those counts give that score's digit. A last pass writes the positions of all higher scores
and of the first ties, in order.

A row may be cut into pieces, each for one program. A pass then needs the counts of all pieces from
the pass before, so each pass is a launch of its own. The result is the same for any cut.
"""

import triton
import triton.language as tl
from torch import Tensor

from kvbaton.kernels.cuda.device import Device, pdl_wait
from kvbaton.kernels.cuda.ranking import ordered_bits

MAX_PROGRAMS = 1024  # of one launch, and so also the most rows
_MAX_PIECES = 32  # of one row
_TILE = 2048
_WARPS = 8
_DIGIT_BITS = tl.constexpr(8)
_DIGITS = tl.constexpr(32 // _DIGIT_BITS.value)  # also the number of the pass that writes
_BINS = tl.constexpr(1 << _DIGIT_BITS.value)
_VECTOR = tl.constexpr(4)  # scores in one load of a thread
COUNTS_SHAPE = (MAX_PROGRAMS, _DIGITS.value, _BINS.value)


def select_top_k(
    device: Device, scores: Tensor, positions: Tensor, counts: Tensor, out: Tensor, *, spread: bool
) -> None:
    """Fills each row of `out` from that row's scores up to its position, by the rules of `Indexer`.

    The rows of `scores` are a multiple of 4 long. `counts` is int32 scratch space. With `spread`,
    several programs share a long row, at the price of five launches in place of one.
    """
    num_rows, max_keys = scores.shape
    num_pieces = 1
    if spread:
        num_pieces = min(_MAX_PIECES, MAX_PROGRAMS // num_rows, triton.cdiv(max_keys, _TILE))
    num_passes = _DIGITS.value + 1
    passes_per_launch = num_passes if num_pieces == 1 else 1
    for first_pass in range(0, num_passes, passes_per_launch):
        device.launch(
            _select,
            grid=(num_rows, num_pieces),
            scores=scores,
            positions=positions,
            counts=counts,
            out=out,
            scores_stride=scores.stride(0),
            first_pass=first_pass,
            last_pass=first_pass + passes_per_launch - 1,
            TOP_K=out.shape[1],
            MAX_PIECES=_MAX_PIECES,
            TILE=_TILE,
            num_warps=_WARPS,
        )


@triton.jit(
    do_not_specialize=["first_pass", "last_pass"], do_not_specialize_on_alignment=["positions"]
)
def _select(
    scores: tl.tensor, positions: tl.tensor, counts: tl.tensor, out: tl.tensor,
    scores_stride: tl.tensor, first_pass: tl.tensor, last_pass: tl.tensor, TOP_K: tl.constexpr,
    MAX_PIECES: tl.constexpr, TILE: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """Only the counts last from launch to launch. Every program derives the digits from them."""
    pdl_wait(PDL)
    row, piece = tl.program_id(0), tl.program_id(1)
    num_keys = tl.load(positions + row) + 1
    piece_keys = tl.cdiv(num_keys, tl.num_programs(1) * TILE) * TILE
    first = piece * piece_keys
    end = tl.minimum(first + piece_keys, num_keys)
    if (num_keys <= TOP_K) | (first >= end):
        return
    scores += row * scores_stride
    counts += row * tl.num_programs(1) * _DIGITS * _BINS  # [piece, digit, bin]
    bins = tl.arange(0, _BINS)
    pieces = tl.arange(0, MAX_PIECES)[:, None]

    threshold = tl.full((), 0, tl.uint32)  # the k-th highest score's digits so far, and then zeros
    wanted = tl.full((), TOP_K, tl.int32)  # of the scores that agree with those digits
    num_above = 0  # the earlier pieces' scores that are known to be higher
    num_ties = 0  # and those that agree
    for digit in range(tl.minimum(last_pass + 1, _DIGITS)):
        shift = tl.cast((_DIGITS - 1 - digit) * _DIGIT_BITS, tl.uint32)
        if digit >= first_pass:
            own_counts = _count(scores, first, end, threshold, shift, TILE)
            tl.store(counts + (piece * _DIGITS + digit) * _BINS + bins, own_counts)
            tl.debug_barrier()  # other threads of this program may read them next
        if digit < last_pass:
            counts_at = counts + (pieces * _DIGITS + digit) * _BINS + bins[None, :]
            by_piece = tl.load(counts_at, pieces * piece_keys < num_keys, 0)
            in_row = tl.sum(by_piece, 0)
            in_earlier_pieces = tl.sum(tl.where(pieces < piece, by_piece, 0), 0)
            in_higher_bins = tl.sum(in_row) - tl.cumsum(in_row, 0)
            found = tl.sum((in_higher_bins >= wanted).to(tl.int32))
            threshold |= found.to(tl.uint32) << shift
            wanted -= tl.sum(tl.where(bins > found, in_row, 0))
            num_above += tl.sum(tl.where(bins > found, in_earlier_pieces, 0))
            num_ties = tl.sum(tl.where(bins == found, in_earlier_pieces, 0))
    if last_pass == _DIGITS:
        _write(scores, out + row * TOP_K, first, end, threshold, wanted, num_above, num_ties, TILE)


@triton.jit
def _load_ordered(scores: tl.tensor, keys: tl.tensor, end: tl.tensor) -> tl.tensor:
    """Returns unsigned integers in the order of the scores. Those from `end` on are undefined."""
    values = tl.load(scores + keys, keys < tl.cdiv(end, _VECTOR) * _VECTOR, 0.0)
    values = tl.where(values == values, values, float("inf"))
    return ordered_bits(values).to(tl.uint32, bitcast=True) ^ 0x80000000


@triton.jit
def _count(
    scores: tl.tensor, first: tl.tensor, end: tl.tensor, threshold: tl.tensor, shift: tl.tensor,
    TILE: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Counts the values of the digit at `shift`, where the higher digits are the threshold's."""
    counts = tl.zeros((_BINS,), tl.int32)
    for start in range(first, end, TILE):
        keys = start + tl.arange(0, TILE)
        difference = (_load_ordered(scores, keys, end) ^ threshold) >> shift
        agrees = (difference < _BINS) & (keys < end)
        counts += tl.histogram((difference % _BINS).to(tl.int32), _BINS, agrees)
    return counts


@triton.jit
def _write(
    scores: tl.tensor, out: tl.tensor, first: tl.tensor, end: tl.tensor, threshold: tl.tensor,
    wanted_ties: tl.tensor, num_above: tl.tensor, num_ties: tl.tensor, TILE: tl.constexpr,
) -> None:  # fmt: skip
    """`num_above` and `num_ties` count the row's scores before `first`."""
    for start in range(first, end, TILE):
        keys = start + tl.arange(0, TILE)
        ordered = _load_ordered(scores, keys, end)
        is_above = (ordered > threshold) & (keys < end)
        is_tie = (ordered == threshold) & (keys < end)
        above_so_far = num_above + tl.cumsum(is_above.to(tl.int32), 0)
        ties_so_far = num_ties + tl.cumsum(is_tie.to(tl.int32), 0)
        is_chosen = is_above | (is_tie & (ties_so_far <= wanted_ties))
        tl.store(out + above_so_far + tl.minimum(ties_so_far, wanted_ties) - 1, keys, is_chosen)
        num_above = tl.max(above_so_far)
        num_ties = tl.max(ties_so_far)
