"""Widens packed codes to 16 bits, exactly, with instructions that every card has.

As in Marlin, the work is done on pairs: 32-bit words that hold two neighbouring weights. Triton
widens in the registers that the tensor cores read only if all that leads to a weight is a load, a
constant, or elementwise. So nothing here takes a scalar or an `arange`.
"""

import triton
import triton.language as tl

from kvbaton.kernels.cuda.packing import THREADS_PER_ROW

_THREADS = tl.constexpr(THREADS_PER_ROW)
_TWICE = tl.constexpr(0x10001)  # times 16 bits, it gives the pair that has them in both halves
_SIGNS = tl.constexpr(0x80008000)


@triton.jit
def widen_codes(
    words: tl.tensor, zero_points: tl.tensor, scale_words: tl.tensor, DTYPE: tl.constexpr,
    PACKING: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Turns one step's [row, word] into [row, input]: each code's value less its zero point.

    `zero_points` is a column, or None for the encoding's own. With `scale_words`, a column of
    words that each hold the scales of a row's four groups, the weights are scaled too.
    """
    pairs = _pairs_of(words.to(tl.uint32), PACKING)
    if PACKING.encoding == "e2m1":
        pairs = _widen_floats(pairs, 2, 1, DTYPE)
    elif PACKING.encoding == "e4m3":
        pairs = _widen_floats(pairs, 4, 3, DTYPE)
    elif PACKING.encoding == "uint4":
        zeros = tl.full((1, 1), 8, tl.uint32) if zero_points is None else zero_points.to(tl.uint32)
        pairs = _subtract(_offset(pairs, 0xF, DTYPE), _offset(zeros * _TWICE, 0x7F, DTYPE), DTYPE)
    else:
        pairs = _widen_signed_bytes(pairs, DTYPE)
        if zero_points is not None:
            zeros = (zero_points.to(tl.uint32) ^ 0x80) * _TWICE  # 128 less, as the codes are
            pairs = _subtract(pairs, _widen_signed_bytes(zeros, DTYPE), DTYPE)
    if scale_words is not None:
        pairs = _multiply(pairs, _scale_pairs(scale_words.to(tl.uint32), DTYPE, PACKING), DTYPE)
    halves = tl.join(pairs.to(tl.uint16), (pairs >> 16).to(tl.uint16))
    return tl.reshape(halves, (words.shape[0], PACKING.step)).to(DTYPE, bitcast=True)


@triton.jit
def _pairs_of(words: tl.tensor, PACKING: tl.constexpr) -> tl.tensor:
    """Returns [row, pair] in the order of the inputs. Above each half's code is garbage."""
    if PACKING.code_bits == 8:
        pairs = tl.join(words, words >> 8)
    else:
        pairs = tl.join(tl.join(words, words >> 8), tl.join(words >> 4, words >> 12))
    rows: tl.constexpr = words.shape[0]
    runs: tl.constexpr = PACKING.step // (_THREADS * PACKING.run)
    by_thread = tl.reshape(pairs, (rows, _THREADS, runs, PACKING.run // 2))
    return tl.reshape(tl.permute(by_thread, (0, 2, 1, 3)), (rows, PACKING.step // 2))


@triton.jit
def _scale_pairs(words: tl.tensor, DTYPE: tl.constexpr, PACKING: tl.constexpr) -> tl.tensor:
    """Returns [row, pair], with each weight's scale in its place."""
    rows: tl.constexpr = words.shape[0]
    codes = tl.join(tl.join(words, words >> 16), tl.join(words >> 8, words >> 24)) & 0xFF
    codes = tl.reshape(codes, (rows, 4, 1))
    if PACKING.scale_dtype == "float8_e4m3fn":
        scales = _widen_floats(codes * _TWICE, 4, 3, DTYPE)
    else:  # E8M0 is the exponent of a bfloat16, but its least value is subnormal there
        scales = tl.maximum(codes << 7, 1 << 6) * _TWICE
    by_group = tl.broadcast_to(scales, (rows, 4, PACKING.group_size // 2))
    return tl.reshape(by_group, (rows, PACKING.step // 2))


@triton.jit
def _widen_floats(
    pairs: tl.tensor, EXPONENT_BITS: tl.constexpr, MANTISSA_BITS: tl.constexpr, DTYPE: tl.constexpr
) -> tl.tensor:
    """Moves the fields to their places in the wider type, and then corrects the exponent's bias."""
    shift: tl.constexpr = DTYPE.fp_mantissa_width - MANTISSA_BITS
    magnitude_mask: tl.constexpr = ((1 << (EXPONENT_BITS + MANTISSA_BITS)) - 1) << shift
    magnitudes = (pairs << shift) & (magnitude_mask * _TWICE)
    signs = (pairs << (15 - EXPONENT_BITS - MANTISSA_BITS)) & _SIGNS
    bias: tl.constexpr = (1 << (EXPONENT_BITS - 1)) - 1
    return _multiply(signs | magnitudes, _power_of_two(DTYPE.exponent_bias - bias, DTYPE), DTYPE)


@triton.jit
def _widen_signed_bytes(pairs: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """A signed byte is its low seven bits less its high bit."""
    return _subtract(_offset(pairs, 0x7F, DTYPE), _offset(pairs, 0x80, DTYPE), DTYPE)


@triton.jit
def _offset(pairs: tl.tensor, MASK: tl.constexpr, DTYPE: tl.constexpr) -> tl.tensor:
    """Returns each half's masked bits as a number, plus the power of two whose last place is 1.

    It is `pairs & mask | offset`, for which the compiler would take two instructions.
    """
    mask = tl.full((1, 1), MASK * _TWICE, tl.uint32)
    offset = _power_of_two(DTYPE.fp_mantissa_width, DTYPE)
    return _instruction("lop3.b32 $0, $1, $2, $3, 0xEA;", pairs, mask, offset)


@triton.jit
def _subtract(a: tl.tensor, b: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    return _fma(b, _power_of_two(0, DTYPE) | _SIGNS, a, DTYPE)


@triton.jit
def _multiply(a: tl.tensor, b: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    return _fma(a, b, tl.full((1, 1), _SIGNS, tl.uint32), DTYPE)  # adding -0 changes nothing


@triton.jit
def _fma(a: tl.tensor, b: tl.tensor, c: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """It is Ampere's only arithmetic on pairs of bfloat16."""
    if DTYPE.is_fp16():
        result = _instruction("fma.rn.f16x2 $0, $1, $2, $3;", a, b, c)
    else:
        result = _instruction("fma.rn.bf16x2 $0, $1, $2, $3;", a, b, c)
    return result


@triton.jit
def _power_of_two(EXPONENT: tl.constexpr, DTYPE: tl.constexpr) -> tl.tensor:
    bits: tl.constexpr = (DTYPE.exponent_bias + EXPONENT) << DTYPE.fp_mantissa_width
    return tl.full((1, 1), bits * _TWICE, tl.uint32)


@triton.jit
def _instruction(PTX: tl.constexpr, a: tl.tensor, b: tl.tensor, c: tl.tensor) -> tl.tensor:
    return tl.inline_asm_elementwise(PTX, "=r,r,r,r", [a, b, c], tl.uint32, is_pure=True, pack=1)
