"""The kernel that makes a matrix multiplication's 16-bit operand, with an RMS norm on the way."""

import triton
import triton.language as tl
from torch import Tensor

from kvbaton.kernels.cuda.device import Device, pdl_wait
from kvbaton.kernels.cuda.tiles import row_options
from kvbaton.kernels.ops import RmsNorm


def normalize(
    device: Device,
    x: Tensor,
    norm: RmsNorm[Tensor] | None,
    out: Tensor,
    num_rows: int,
    row_indices: Tensor | None = None,
) -> None:
    """Row i of `out` comes from row `row_indices[i]` of `x`, or without those from its row i."""
    device.launch(
        _normalize,
        grid=(num_rows,),
        x=x,
        row_indices=row_indices,
        weight=norm.weight if norm else None,
        out=out,
        EPSILON=norm.epsilon if norm else 0.0,
        **row_options(x.shape[1]),
    )


@triton.jit
def _normalize(
    x: tl.tensor, row_indices: tl.tensor, weight: tl.tensor, out: tl.tensor, EPSILON: tl.constexpr,
    WIDTH: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    pdl_wait(PDL)
    row = tl.program_id(0).to(tl.int64)
    at = tl.arange(0, BLOCK)
    x_row = row if row_indices is None else tl.load(row_indices + row).to(tl.int64)
    values = tl.load(x + x_row * WIDTH + at, at < WIDTH, 0.0).to(tl.float32)
    if weight is not None:
        weights = tl.load(weight + at, at < WIDTH, 0.0)
        values = values * tl.rsqrt(tl.sum(values * values) / WIDTH + EPSILON) * weights
    tl.store(out + row * WIDTH + at, values.to(out.dtype.element_ty), at < WIDTH)
