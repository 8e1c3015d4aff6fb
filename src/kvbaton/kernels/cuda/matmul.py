"""Matrix multiplication on tensor cores. Each output is one sum over k, in order, in any tile."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from kvbaton.kernels.cuda.device import Device, pdl_wait
from kvbaton.kernels.cuda.tiles import choose_tile
from kvbaton.kernels.ops import Glu, Matrix

_ACTIVATE_BLOCK = 2048
_BAND = tl.constexpr(16)  # tiles of rows that run together, so that they share weights in cache


class Epilogue(NamedTuple):
    """What a matrix multiplication does with its sums before it stores them, in this order."""

    bias: Tensor | None = None  # in the order in which the matrix's rows are stored
    squared_relu: bool = False
    glu: Glu | None = None  # of a gated matrix, and of no other
    accumulate: bool = False  # add the result to what `out` holds

    def kernel_arguments(self) -> dict[str, object]:
        return {
            "bias": self.bias,
            "SQUARED_RELU": self.squared_relu,
            "GLU": self.glu,
            "ADD": self.accumulate,
        }


def fill(matrix: Matrix[Tensor], first_row: int, rows: Tensor) -> None:
    """Copies rows into a matrix's storage, which is [expert, row, input]."""
    for source, expert, stored in runs_of_rows(matrix, first_row, len(rows)):
        matrix.storage[expert, stored] = rows[source]


def runs_of_rows(
    matrix: Matrix[Tensor], first_row: int, num_rows: int
) -> Iterator[tuple[slice, int, slice]]:
    """Yields a run of the given rows, its expert, and the rows of that expert that store it.

    In storage gate and up rows alternate, so that a tile holds whole pairs.
    """
    stride = 2 if matrix.gated else 1
    done = 0
    while done < num_rows:
        expert, row_in_expert = divmod(first_row + done, matrix.rows_per_expert)
        half, output = divmod(row_in_expert, matrix.num_outputs)
        count = min(num_rows - done, matrix.num_outputs - output)
        stored = slice(stride * output + half, stride * (output + count), stride)
        yield slice(done, done + count), expert, stored
        done += count


@triton.jit
def locate_tile(
    count: tl.tensor, HEIGHT: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Returns the first row and the tile of columns that this program computes."""
    in_band = _BAND * tl.cdiv(HEIGHT, COLUMNS)
    first = tl.program_id(0) // in_band * _BAND
    within = tl.program_id(0) % in_band
    band = tl.minimum(tl.cdiv(count, ROWS) - first, _BAND)
    return (first + within % band) * ROWS, within // band


@triton.jit
def apply_glu(
    pairs: tl.tensor, GLU: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr
) -> tl.tensor:
    """Gate and up columns alternate in `pairs`, so the result is half as wide."""
    gate, up = tl.split(tl.reshape(pairs, (ROWS, COLUMNS // 2, 2)))
    if GLU.limit is not None:
        gate = tl.minimum(gate, GLU.limit, tl.PropagateNan.ALL)
        up = tl.minimum(up, GLU.limit, tl.PropagateNan.ALL)
        up = tl.maximum(up, -GLU.limit, tl.PropagateNan.ALL)
    if GLU.up_offset != 0:
        up += GLU.up_offset
    slope = GLU.alpha if GLU.cubic == 0 else gate * gate * GLU.cubic + GLU.alpha
    return gate / (1.0 + tl.exp(-(gate * slope))) * up


@triton.jit
def apply_squared_relu(values: tl.tensor) -> tl.tensor:
    return tl.where(values < 0, 0.0, values * values)  # NaN stays NaN


@triton.jit
def sum_tile(
    x_rows: tl.tensor, live: tl.tensor, weights: tl.tensor, column_tile: tl.tensor,
    HEIGHT: tl.constexpr, WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """`x_rows` points at the start of each row. `weights` is HEIGHT by WIDTH.

    Rows of float32 are rounded to the type of the weights.
    """
    columns = column_tile * COLUMNS + tl.arange(0, COLUMNS)
    k = tl.arange(0, DEPTH)
    a_at = x_rows[:, None] + k[None, :]
    b_at = weights + (columns % HEIGHT).to(tl.int64)[None, :] * WIDTH + k[:, None]
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    for done in range(0, WIDTH, DEPTH):
        if WIDTH % DEPTH == 0:
            a = tl.load(a_at, live[:, None], 0.0)
            b = tl.load(b_at)
        else:
            a = tl.load(a_at, live[:, None] & (k[None, :] < WIDTH - done), 0.0)
            b = tl.load(b_at, k[:, None] < WIDTH - done, 0.0)
        total = tl.dot(a.to(b.dtype), b, total)
        a_at += DEPTH
        b_at += DEPTH
    return total


@triton.jit
def add_deltas(
    total: tl.tensor, deltas: tl.tensor, items: tl.tensor, live: tl.tensor, column_tile: tl.tensor,
    HEIGHT: tl.constexpr, COLUMNS: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Adds the adapters' updates from `lora.py`, unless `deltas` is None."""
    if deltas is not None:
        columns = column_tile * COLUMNS + tl.arange(0, COLUMNS)[None, :]
        inside = live[:, None] & (columns < HEIGHT)
        found = tl.load(deltas + items[:, None] * HEIGHT + columns, inside, 0.0)
        total = tl.fma(total, 1.0, found.to(tl.float32))
    return total


@triton.jit
def store_tile(
    total: tl.tensor, out_rows: tl.tensor, live: tl.tensor, bias: tl.tensor, column_tile: tl.tensor,
    HEIGHT: tl.constexpr, GLU: tl.constexpr, ADD: tl.constexpr, ROWS: tl.constexpr,
    COLUMNS: tl.constexpr, SQUARED_RELU: tl.constexpr = False,
) -> None:  # fmt: skip
    """GLU is None unless the matrix is gated. Only the final result is rounded to 16 bits."""
    columns = column_tile * COLUMNS + tl.arange(0, COLUMNS)
    # With `+`, the compiler may start the sum from the other term, which changes the order.
    if bias is not None:
        total = tl.fma(total, 1.0, tl.load(bias + columns, columns < HEIGHT, 0.0)[None, :])
    if SQUARED_RELU:
        total = apply_squared_relu(total)
    if GLU is not None:
        total = apply_glu(total, GLU, ROWS, COLUMNS)
        columns = column_tile * (COLUMNS // 2) + tl.arange(0, COLUMNS // 2)
    out_at = out_rows[:, None] + columns[None, :]
    inside = live[:, None] & (columns[None, :] < (HEIGHT if GLU is None else HEIGHT // 2))
    if ADD:
        total = tl.fma(total, 1.0, tl.load(out_at, inside, 0.0))
    tl.store(out_at, total.to(out_rows.dtype.element_ty), inside)


@triton.jit(do_not_specialize=["count"])
def _multiply(
    x: tl.tensor, weights: tl.tensor, bias: tl.tensor, deltas: tl.tensor, out: tl.tensor,
    count: tl.tensor, HEIGHT: tl.constexpr, WIDTH: tl.constexpr, GLU: tl.constexpr,
    SQUARED_RELU: tl.constexpr, ADD: tl.constexpr, TMA: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    pdl_wait(PDL)
    row, column_tile = locate_tile(count, HEIGHT, ROWS, COLUMNS)
    rows = (row + tl.arange(0, ROWS)).to(tl.int64)
    live = rows < count
    if TMA:  # `x` and `weights` are descriptors, which read zeros beyond their edges
        total = tl.zeros((ROWS, COLUMNS), tl.float32)
        for k in range(0, WIDTH, DEPTH):
            total = tl.dot(x.load([row, k]), weights.load([column_tile * COLUMNS, k]).T, total)
    else:
        x_rows = x + rows * WIDTH
        total = sum_tile(x_rows, live, weights, column_tile, HEIGHT, WIDTH, ROWS, COLUMNS, DEPTH)
    total = add_deltas(total, deltas, rows, live, column_tile, HEIGHT, COLUMNS)
    out_rows = out + rows * (HEIGHT if GLU is None else HEIGHT // 2)
    store_tile(
        total, out_rows, live, bias, column_tile, HEIGHT, GLU, ADD, ROWS, COLUMNS, SQUARED_RELU
    )


def multiply(
    device: Device,
    x: Tensor,
    matrix: Matrix[Tensor],
    out: Tensor,
    num_rows: int,
    epilogue: Epilogue,
    deltas: Tensor | None = None,
) -> None:
    """Writes the first `num_rows` rows of `out`. `deltas` are the adapters' updates, if any."""
    height = matrix.rows_per_expert
    width = matrix.num_inputs
    uses_tma = device.has_tma and width % 8 == 0  # TMA needs rows of whole 16 bytes
    # Launched early, two short tiles can land on one multiprocessor and leave another idle.
    tile = choose_tile(device, max(num_rows, 64) if uses_tma else num_rows, height)
    x_operand: object = x
    weights: object = matrix.storage
    if uses_tma:
        x_operand = TensorDescriptor.from_tensor(x, [tile.rows, tile.depth])
        weights = TensorDescriptor.from_tensor(matrix.storage[0], [tile.columns, tile.depth])
    device.launch(
        _multiply,
        grid=(triton.cdiv(num_rows, tile.rows) * triton.cdiv(height, tile.columns),),
        x=x_operand,
        weights=weights,
        deltas=deltas,
        out=out,
        count=num_rows,
        HEIGHT=height,
        WIDTH=width,
        TMA=uses_tma,
        **epilogue.kernel_arguments(),
        **tile.options(),
    )


@triton.jit
def _activate(
    products: tl.tensor, out: tl.tensor, HEIGHT: tl.constexpr, GLU: tl.constexpr,
    BLOCK: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """Applies GLU, or squared ReLU if that is None."""
    pdl_wait(PDL)
    row = tl.program_id(0).to(tl.int64)
    at = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[None, :]
    values = tl.load(products + row * HEIGHT + at, at < HEIGHT, 0.0).to(tl.float32)
    if GLU is None:
        values = apply_squared_relu(values)
    else:
        values = apply_glu(values, GLU, 1, BLOCK)
        at = tl.program_id(1) * (BLOCK // 2) + tl.arange(0, BLOCK // 2)[None, :]
    width: tl.constexpr = HEIGHT if GLU is None else HEIGHT // 2
    tl.store(out + row * width + at, values.to(out.dtype.element_ty), at < width)


def multiply_by_cublas(
    device: Device,
    x: Tensor,
    matrix: Matrix[Tensor],
    out: Tensor,
    num_rows: int,
    epilogue: Epilogue,
) -> None:
    """cuBLAS splits k as it sees fit, so a row's bits vary with the number of rows."""
    x = x[:num_rows]
    out = out[:num_rows]
    weights = matrix.storage[0].T
    if epilogue.glu or epilogue.squared_relu:
        height = matrix.rows_per_expert
        device.launch(
            _activate,
            grid=(num_rows, triton.cdiv(height, _ACTIVATE_BLOCK)),
            products=x @ weights,
            out=out,
            HEIGHT=height,
            GLU=epilogue.glu,
            BLOCK=_ACTIVATE_BLOCK,
        )
    elif epilogue.accumulate:
        torch.addmm(out, x, weights, out_dtype=out.dtype, out=out)
    else:
        torch.mm(x, weights, out_dtype=out.dtype, out=out)
    if epilogue.bias is not None:
        out += epilogue.bias
