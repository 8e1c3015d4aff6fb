"""The kernel that makes a matrix multiplication's operand, in one pass over each row.

On the way it can apply an RMS norm, reorder the inputs and quantise them to FP8.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from kvbaton.kernels.cuda.device import Device, pdl_wait
from kvbaton.kernels.cuda.e4m3 import E4M3_MAX
from kvbaton.kernels.cuda.tiles import row_options
from kvbaton.kernels.ops import RmsNorm

_MIN_LARGEST = tl.constexpr(1e-30)  # keeps the scale of a row of zeros finite


class Operand(NamedTuple):
    values: Tensor  # 16 bits wide, or E4M3
    scales: Tensor | None = None  # an E4M3 row stands for its values times its scale


def make_operand(
    device: Device,
    x: Tensor,
    norm: RmsNorm[Tensor] | None,
    out: Operand,
    num_rows: int,
    *,
    row_indices: Tensor | None = None,
    repeats: int = 1,
    input_order: Tensor | None = None,
    experts: Tensor | None = None,
    num_experts: int = 1,
) -> None:
    """Row i of `out` comes from row `row_indices[i]` of `x`, or else from its row `i // repeats`.

    `input_order` is [expert, input]. Row i takes the order of `experts[i]`, or else of expert 0.
    It is skipped if that is not one of the `num_experts` on this rank.
    """
    device.launch(
        _make_operand,
        grid=(num_rows,),
        x=x,
        row_indices=row_indices,
        input_order=input_order,
        experts=experts,
        weight=norm.weight if norm else None,
        out=out.values,
        out_scales=out.scales,
        REPEATS=repeats,
        EXPERTS=0 if experts is None else num_experts,
        EPSILON=norm.epsilon if norm else 0.0,
        **row_options(x.shape[1]),
    )


@triton.jit
def _make_operand(
    x: tl.tensor, row_indices: tl.tensor, input_order: tl.tensor, experts: tl.tensor,
    weight: tl.tensor, out: tl.tensor, out_scales: tl.tensor, REPEATS: tl.constexpr,
    EXPERTS: tl.constexpr, EPSILON: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:  # fmt: skip
    pdl_wait(PDL)
    row = tl.program_id(0).to(tl.int64)
    expert = 0
    if experts is not None:
        expert = tl.load(experts + row)
        if (expert < 0) | (expert >= EXPERTS):
            return
    at = tl.arange(0, BLOCK)
    x_row = row // REPEATS if row_indices is None else tl.load(row_indices + row).to(tl.int64)
    x_at = at
    if input_order is not None:
        x_at = tl.load(input_order + expert * WIDTH + at, at < WIDTH, 0)
    values = tl.load(x + x_row * WIDTH + x_at, at < WIDTH, 0.0).to(tl.float32)
    if weight is not None:
        weights = tl.load(weight + x_at, at < WIDTH, 0.0)
        values = values * tl.rsqrt(tl.sum(values * values) / WIDTH + EPSILON) * weights
    if out_scales is not None:
        scale = tl.div_rn(tl.maximum(tl.max(tl.abs(values)), _MIN_LARGEST), E4M3_MAX)
        tl.store(out_scales + row, scale)
        values *= tl.div_rn(1.0, scale)
    tl.store(out + row * WIDTH + at, values.to(out.dtype.element_ty), at < WIDTH)
