"""Converts to and from E4M3, whose codes are held as uint8. Ampere has no instruction for that."""

import triton
import triton.language as tl

E4M3_MAX = tl.constexpr(448.0)
_MIN_NORMAL = tl.constexpr(2.0**-6)
_NAN = tl.constexpr(0x7F)


@triton.jit
def round_to_e4m3(x: tl.tensor) -> tl.tensor:
    """Rounds float32 to the nearest code, and ties to the even one. It saturates, and NaN stays."""
    magnitude = tl.minimum(tl.abs(x), E4M3_MAX)
    bits = magnitude.to(tl.int32, bitcast=True)
    rounded = (bits + 0x7FFFF + ((bits >> 20) & 1)) >> 20  # the mantissa loses 20 of its 23 bits
    normal = rounded - ((127 - 7) << 3)  # the exponent's bias changes
    # The last place of 2 ** 14 in float32 is that of a subnormal code, so the addition rounds.
    subnormal = (magnitude + 2.0**14).to(tl.int32, bitcast=True) & 0xF
    codes = tl.where(magnitude < _MIN_NORMAL, subnormal, normal)
    signs = (x.to(tl.int32, bitcast=True) >> 24) & 0x80
    return tl.where(x == x, signs | codes, _NAN).to(tl.uint8)


@triton.jit
def widen_e4m3(codes: tl.tensor, HAS_FP8: tl.constexpr) -> tl.tensor:
    """Returns float16, which holds every code's value exactly. NaN stays."""
    if HAS_FP8:
        values = codes.to(tl.float8e4nv, bitcast=True).to(tl.float16)
    else:
        wide = codes.to(tl.uint16)
        magnitudes = (wide & 0x7F) << 7
        magnitudes |= (magnitudes + 0x80) & 0x4000  # only NaN carries, and so fills the exponent
        values = ((wide & 0x80) << 8 | magnitudes).to(tl.float16, bitcast=True) * 2.0 ** (15 - 7)
    return values
