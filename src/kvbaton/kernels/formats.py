"""How a quantised matrix stands for its weights, whichever layout its checkpoint has.

For row r and input k, which is in group g:

    weight[r, k] = (value(codes[r, k]) - zero_points[r, g]) * scales[r, g] * row_scales[r]

Nothing here imports torch, so that the memory plan can count a format's bytes.
"""

import math
from dataclasses import dataclass
from enum import StrEnum
from typing import Generic, TypeVar

T = TypeVar("T")  # a tensor

GROUP_MULTIPLE = 16  # every group size is a multiple of this
# The types in which scales are kept, by torch's names, with their bytes.
SCALE_BYTES = {"float32": 4, "bfloat16": 2, "float16": 2, "float8_e4m3fn": 1, "float8_e8m0fnu": 1}
E2M1_VALUES = (0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6)  # by code


class Encoding(StrEnum):
    """What the bits of one weight's code mean."""

    UINT4 = "uint4"  # an unsigned integer, whose zero point is 8 unless the matrix has its own
    UINT8 = "uint8"  # the same, with 128
    E2M1 = "e2m1"  # FP4
    E4M3 = "e4m3"  # FP8, as torch's float8_e4m3fn; a matrix never holds its two codes for NaN
    INT8 = "int8"  # a signed integer; only INT8_BY_ROW has it

    @property
    def bits(self) -> int:
        return 4 if self in (Encoding.UINT4, Encoding.E2M1) else 8

    @property
    def default_zero_point(self) -> int:
        return 1 << (self.bits - 1) if self in (Encoding.UINT4, Encoding.UINT8) else 0


@dataclass(frozen=True)
class WeightFormat:
    """All that a kernel must know about a quantised matrix, apart from its shape."""

    encoding: Encoding
    # This many consecutive inputs share a scale, and a row's last group may be shorter.
    # With None, a whole row is one group.
    group_size: int | None = None
    scale_dtype: str = "float32"
    has_zero_points: bool = False  # only unsigned integers can have them
    is_reordered: bool = False  # the rows come with an `input_order`

    def num_groups(self, num_inputs: int) -> int:
        return math.ceil(num_inputs / self.group_size) if self.group_size else 1

    def row_bytes(self, num_inputs: int) -> int:
        """Counts one row's codes, scales and zero points, without a back end's padding."""
        group_bytes = SCALE_BYTES[self.scale_dtype] + (1 if self.has_zero_points else 0)
        code_bytes = math.ceil(num_inputs * self.encoding.bits / 8)
        return code_bytes + self.num_groups(num_inputs) * group_bytes + SCALE_BYTES["float32"]


# What `--quantization int8` makes of 16-bit weights. Its `scales` are all 1. It is the only format
# that an embedding table can have.
INT8_BY_ROW = WeightFormat(Encoding.INT8)


@dataclass(frozen=True, eq=False, kw_only=True)
class QuantizedRows(Generic[T]):
    """Consecutive rows of one expert's matrix, on their way from a checkpoint to a back end."""

    codes: T  # uint8 [row, input], with a byte for each code
    scales: T  # [row, group], of the format's `scale_dtype`
    row_scales: T  # float32 [row]
    zero_points: T | None = None  # uint8 [row, group]
    # int32 [input]. Column k of `codes` multiplies input `input_order[k]`, and groups are made of
    # consecutive columns. All rows of one expert have the same order.
    input_order: T | None = None
