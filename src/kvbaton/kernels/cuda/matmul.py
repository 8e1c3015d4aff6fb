"""Matrix products on tensor cores. Each output is one sum over k, in order, whatever the tile."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from kvbaton.kernels.cuda.device import Device, pdl_wait
from kvbaton.kernels.cuda.tiles import choose_tile

_BAND = tl.constexpr(16)  # tiles of rows that run together, so that they share weights in cache


class Matrix(NamedTuple):
    """[expert, row, input]. Gate and up rows alternate, so that a tile holds whole pairs."""

    values: Tensor
    gated: bool

    def fill(self, first_row: int, rows: Tensor) -> None:
        experts, height, width = self.values.shape
        halves = self.values.view(experts, -1, 1 + self.gated, width).transpose(1, 2)
        run = height // (1 + self.gated)  # rows that are evenly spaced in memory
        while len(rows):
            (expert, half), at = divmod(first_row // run, 1 + self.gated), first_row % run
            count = min(len(rows), run - at)
            halves[expert, half, at : at + count] = rows[:count]
            first_row, rows = first_row + count, rows[count:]


@triton.jit
def activate(pairs: tl.tensor, ROWS: tl.constexpr, COLUMNS: tl.constexpr) -> tl.tensor:
    gate, up = tl.split(tl.reshape(pairs, (ROWS, COLUMNS // 2, 2)))
    return gate / (1.0 + tl.exp(-gate)) * up


@triton.jit
def sum_tile(
    x_rows: tl.tensor, live: tl.tensor, weights: tl.tensor, column_tile: tl.tensor,
    HEIGHT: tl.constexpr, WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """`x_rows` points at the start of each row. `weights` is HEIGHT by WIDTH."""
    columns, k = column_tile * COLUMNS + tl.arange(0, COLUMNS), tl.arange(0, DEPTH)
    a_at = x_rows[:, None] + k[None, :]
    b_at = weights + (columns % HEIGHT).to(tl.int64)[None, :] * WIDTH + k[:, None]
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    for done in range(0, WIDTH, DEPTH):
        if WIDTH % DEPTH == 0:
            a, b = tl.load(a_at, live[:, None], 0.0), tl.load(b_at)
        else:
            a = tl.load(a_at, live[:, None] & (k[None, :] < WIDTH - done), 0.0)
            b = tl.load(b_at, k[:, None] < WIDTH - done, 0.0)
        total = tl.dot(a, b, total)
        a_at += DEPTH
        b_at += DEPTH
    return total


@triton.jit
def store_tile(
    total: tl.tensor, out_rows: tl.tensor, live: tl.tensor, bias: tl.tensor, column_tile: tl.tensor,
    HEIGHT: tl.constexpr, GATED: tl.constexpr, ADD: tl.constexpr, ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    columns = column_tile * COLUMNS + tl.arange(0, COLUMNS)
    # With `+`, the compiler may start the sum from the other term, which changes the order.
    if bias is not None:
        total = tl.fma(total, 1.0, tl.load(bias + columns, columns < HEIGHT, 0.0)[None, :])
    if GATED:
        total = activate(total, ROWS, COLUMNS)
        columns = column_tile * (COLUMNS // 2) + tl.arange(0, COLUMNS // 2)
    out_at = out_rows[:, None] + columns[None, :]
    inside = live[:, None] & (columns[None, :] < HEIGHT // (1 + GATED))
    if ADD:
        total = tl.fma(total, 1.0, tl.load(out_at, inside, 0.0))
    tl.store(out_at, total.to(out_rows.dtype.element_ty), inside)


@triton.jit(do_not_specialize=["count"])
def _multiply(
    x: tl.tensor, weights: tl.tensor, bias: tl.tensor, out: tl.tensor, count: tl.tensor,
    HEIGHT: tl.constexpr, WIDTH: tl.constexpr, GATED: tl.constexpr, ADD: tl.constexpr,
    COPIED: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    pdl_wait(PDL)
    in_band = _BAND * tl.cdiv(HEIGHT, COLUMNS)
    first, within = tl.program_id(0) // in_band * _BAND, tl.program_id(0) % in_band
    band = tl.minimum(tl.cdiv(count, ROWS) - first, _BAND)
    row, column_tile = (first + within % band) * ROWS, within // band
    rows = (row + tl.arange(0, ROWS)).to(tl.int64)
    live = rows < count
    if COPIED:  # `x` and `weights` are descriptors, which read zeros beyond their edges
        total = tl.zeros((ROWS, COLUMNS), tl.float32)
        for k in range(0, WIDTH, DEPTH):
            total = tl.dot(x.load([row, k]), weights.load([column_tile * COLUMNS, k]).T, total)
    else:
        x_rows = x + rows * WIDTH
        total = sum_tile(x_rows, live, weights, column_tile, HEIGHT, WIDTH, ROWS, COLUMNS, DEPTH)
    out_rows = out + rows * (HEIGHT // (1 + GATED))
    store_tile(total, out_rows, live, bias, column_tile, HEIGHT, GATED, ADD, ROWS, COLUMNS)


def multiply(
    device: Device,
    x: Tensor,
    matrix: Matrix,
    bias: Tensor | None,
    out: Tensor,
    rows: int,
    add: bool,
) -> None:
    _, height, width = matrix.values.shape
    copied = device.has_tma and width % 8 == 0  # the copy engine needs rows of whole 16 bytes
    # Launched early, two short tiles can land on one processor and leave another idle.
    tile = choose_tile(device, max(rows, 64) if copied else rows, height)
    grid = (triton.cdiv(rows, tile.rows) * triton.cdiv(height, tile.columns),)
    operands: list[object] = [x, matrix.values]
    if copied:
        operands = [
            TensorDescriptor.from_tensor(x, [tile.rows, tile.depth]),
            TensorDescriptor.from_tensor(matrix.values[0], [tile.columns, tile.depth]),
        ]
    shape = (height, width, matrix.gated, add, copied)
    device.launch(_multiply, grid, *operands, bias, out, rows, *shape, **tile.options())


@triton.jit
def _activate(
    pairs: tl.tensor, out: tl.tensor, HEIGHT: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr
) -> None:
    pdl_wait(PDL)
    row, at = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[None, :]
    values = activate(tl.load(pairs + row * HEIGHT + at, at < HEIGHT, 0.0).to(tl.float32), 1, BLOCK)
    at = tl.program_id(1) * (BLOCK // 2) + tl.arange(0, BLOCK // 2)[None, :]
    tl.store(out + row * (HEIGHT // 2) + at, values.to(out.dtype.element_ty), at < HEIGHT // 2)


def multiply_by_cublas(
    device: Device,
    x: Tensor,
    matrix: Matrix,
    bias: Tensor | None,
    out: Tensor,
    rows: int,
    add: bool,
) -> None:
    """cuBLAS splits k as it sees fit, so a row's bits vary with the number of rows."""
    x, weights, out = x[:rows], matrix.values[0].T, out[:rows]
    if matrix.gated:
        height, block = weights.shape[1], 2048
        device.launch(
            _activate, (rows, triton.cdiv(height, block)), x @ weights, out, height, block
        )
    elif add:
        torch.addmm(out, x, weights, out_dtype=out.dtype, out=out)
    else:
        torch.mm(x, weights, out_dtype=out.dtype, out=out)
    if bias is not None:
        out += bias
