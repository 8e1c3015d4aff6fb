"""Multiplies each expert's tasks by its matrix. A tile's rows are tasks of one expert."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from kvbaton.kernels.cuda.device import Device, pdl_wait
from kvbaton.kernels.cuda.matmul import add_deltas, store_tile, sum_tile
from kvbaton.kernels.cuda.operand import Operand
from kvbaton.kernels.cuda.packing import PackedMatrix
from kvbaton.kernels.cuda.quantized_matmul import kernel_arguments, sum_quantized_tile
from kvbaton.kernels.cuda.quantized_tiles import choose_quantized_tile
from kvbaton.kernels.cuda.routing import Routing
from kvbaton.kernels.cuda.tiles import choose_tile
from kvbaton.kernels.ops import Glu, Matrix


class Experts(NamedTuple):
    """One projection of the experts that this rank has."""

    matrix: Matrix[Tensor]
    packed: PackedMatrix | None
    bias: Tensor | None  # in the order in which the rows are stored
    glu: Glu | None  # if the matrix is gated
    squared_relu: bool = False


def multiply_tasks(
    device: Device,
    x: Operand,
    tasks_per_row: int,
    experts: Experts,
    routing: Routing,
    out: Tensor,
    num_rows: int,
    deltas: Tensor | None,
) -> None:
    """`out` has a row for each task. Those of other ranks' experts stay as they are."""
    matrix, packed = experts.matrix, experts.packed
    max_rows, top_k = routing.experts.shape
    num_all_experts = len(routing.counts)
    num_shares = triton.cdiv(num_all_experts, matrix.num_experts)  # of which this rank has one
    height = matrix.rows_per_expert
    num_tasks = num_rows * top_k
    all_busy_experts = min(num_tasks, num_all_experts)
    likely_rows = min(num_rows, 2 * num_tasks // all_busy_experts)  # of one expert
    likely_columns = triton.cdiv(all_busy_experts, num_shares) * height
    if packed:
        tile = choose_quantized_tile(device, packed.packing, likely_rows, likely_columns)
        kernel = _multiply_quantized
        operands = kernel_arguments(x, packed, tile)
    else:
        tile = choose_tile(device, likely_rows, likely_columns)
        kernel = _multiply
        operands = {"x": x.values, "weights": matrix.storage, "WIDTH": matrix.num_inputs}
    # The grid is for a fair share of the tasks. If this rank gets more, programs take more turns.
    max_busy_experts = min(num_tasks, matrix.num_experts)
    max_further_tiles = (num_tasks - max_busy_experts) // tile.rows
    num_row_tiles = max_busy_experts + triton.cdiv(max_further_tiles, num_shares)
    device.launch(
        kernel,
        grid=(triton.cdiv(height, tile.columns), num_row_tiles),
        bias=experts.bias,
        deltas=deltas,
        out=out,
        tasks=routing.tasks,
        counts=routing.counts,
        EXPERTS=matrix.num_experts,
        HEIGHT=height,
        GLU=experts.glu,
        SQUARED_RELU=experts.squared_relu,
        TASKS_PER_ROW=tasks_per_row,
        MAX_ROWS=max_rows,
        TAKES_TURNS=num_shares > 1,
        BLOCK=triton.next_power_of_2(matrix.num_experts),
        **operands,
        **tile.options(),
    )


@triton.jit
def _multiply(
    x: tl.tensor, weights: tl.tensor, bias: tl.tensor, deltas: tl.tensor, out: tl.tensor,
    tasks: tl.tensor, counts: tl.tensor, EXPERTS: tl.constexpr, HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr, GLU: tl.constexpr, SQUARED_RELU: tl.constexpr, TASKS_PER_ROW: tl.constexpr,
    MAX_ROWS: tl.constexpr, TAKES_TURNS: tl.constexpr, BLOCK: tl.constexpr, ROWS: tl.constexpr,
    COLUMNS: tl.constexpr, DEPTH: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    pdl_wait(PDL)
    tiles = _count_tiles(counts, EXPERTS, BLOCK, ROWS)
    for turn in tl.range(_count_turns(tiles) if TAKES_TURNS else 1, disable_licm=True):
        expert, first = _locate_tasks(tiles, turn, ROWS)
        if expert < EXPERTS:
            task, live = _load_tasks(tasks, counts, expert, first, MAX_ROWS, ROWS)
            x_rows = x + task // TASKS_PER_ROW * WIDTH
            column_tile = tl.program_id(0)
            own = weights + expert.to(tl.int64) * HEIGHT * WIDTH
            total = sum_tile(x_rows, live, own, column_tile, HEIGHT, WIDTH, ROWS, COLUMNS, DEPTH)
            _store_tasks(
                total, out, task, live, bias, deltas, expert,
                HEIGHT, GLU, SQUARED_RELU, ROWS, COLUMNS,
            )  # fmt: skip


@triton.jit
def _multiply_quantized(
    x: tl.tensor, x_scales: tl.tensor, codes: tl.tensor, groups: tl.tensor, row_scales: tl.tensor,
    bias: tl.tensor, deltas: tl.tensor, out: tl.tensor, tasks: tl.tensor, counts: tl.tensor,
    PACKING: tl.constexpr, EXPERTS: tl.constexpr, HEIGHT: tl.constexpr, GLU: tl.constexpr,
    SQUARED_RELU: tl.constexpr, TASKS_PER_ROW: tl.constexpr, MAX_ROWS: tl.constexpr,
    TAKES_TURNS: tl.constexpr, BLOCK: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr, STAGES: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    pdl_wait(PDL)
    tiles = _count_tiles(counts, EXPERTS, BLOCK, ROWS)
    for turn in tl.range(_count_turns(tiles) if TAKES_TURNS else 1, disable_licm=True):
        expert, first = _locate_tasks(tiles, turn, ROWS)
        if expert < EXPERTS:
            task, live = _load_tasks(tasks, counts, expert, first, MAX_ROWS, ROWS)
            total = sum_quantized_tile(
                x, x_scales, task // TASKS_PER_ROW, live, None, codes, groups, row_scales,
                expert, tl.program_id(0), PACKING, ROWS, COLUMNS, DEPTH, STAGES,
            )  # fmt: skip
            _store_tasks(
                total, out, task, live, bias, deltas, expert,
                HEIGHT, GLU, SQUARED_RELU, ROWS, COLUMNS,
            )  # fmt: skip


@triton.jit
def _count_tiles(
    counts: tl.tensor, EXPERTS: tl.constexpr, BLOCK: tl.constexpr, ROWS: tl.constexpr
) -> tl.tensor:
    """Returns how many tiles of rows each expert's tasks take."""
    ids = tl.arange(0, BLOCK)
    return (tl.load(counts + ids, ids < EXPERTS, 0) + ROWS - 1) // ROWS


@triton.jit
def _count_turns(tiles: tl.tensor) -> tl.tensor:
    return tl.cdiv(tl.sum(tiles) - tl.program_id(1), tl.num_programs(1))


@triton.jit
def _locate_tasks(
    tiles: tl.tensor, turn: tl.tensor, ROWS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Returns this program's expert, and where in that expert's list its tasks begin.

    A program that has no tasks in this turn gets an expert beyond the last.
    """
    tile = turn * tl.num_programs(1) + tl.program_id(1)
    before = tl.cumsum(tiles, 0) <= tile
    return tl.sum(before.to(tl.int32)), (tile - tl.sum(tl.where(before, tiles, 0))) * ROWS


@triton.jit
def _load_tasks(
    tasks: tl.tensor, counts: tl.tensor, expert: tl.tensor, first: tl.tensor,
    MAX_ROWS: tl.constexpr, ROWS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    """Returns a task for each row of the tile, and which of the rows have one."""
    at = first + tl.arange(0, ROWS)
    live = at < tl.load(counts + expert)
    return tl.load(tasks + expert * MAX_ROWS + at, live, 0).to(tl.int64), live


@triton.jit
def _store_tasks(
    total: tl.tensor, out: tl.tensor, task: tl.tensor, live: tl.tensor, bias: tl.tensor,
    deltas: tl.tensor, expert: tl.tensor, HEIGHT: tl.constexpr, GLU: tl.constexpr,
    SQUARED_RELU: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    total = add_deltas(total, deltas, task, live, tl.program_id(0), HEIGHT, COLUMNS)
    out_rows = out + task * (HEIGHT if GLU is None else HEIGHT // 2)
    own_bias = None if bias is None else bias + expert * HEIGHT
    store_tile(
        total, out_rows, live, own_bias, tl.program_id(0),
        HEIGHT, GLU, False, ROWS, COLUMNS, SQUARED_RELU,
    )  # fmt: skip
