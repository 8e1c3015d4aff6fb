"""A mixture of experts: choose, group the rows by expert, multiply, and sum in order of rank."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from kvbaton.kernels.cuda.device import Device, pdl_wait
from kvbaton.kernels.cuda.matmul import Matrix, store_tile, sum_tile
from kvbaton.kernels.cuda.step import Step
from kvbaton.kernels.cuda.tiles import choose_tile

_BLOCK = 1024


class Routing(NamedTuple):
    """A task is one row with one of its experts: row * chosen + rank."""

    experts: Tensor  # [row, rank]
    weights: Tensor  # [row, rank]
    tasks: Tensor  # [expert, at most one for each row]
    counts: Tensor  # [expert]


@triton.jit
def _choose(
    scores: tl.tensor, experts: tl.tensor, weights: tl.tensor, EXPERTS: tl.constexpr,
    CHOSEN: tl.constexpr, RENORMALIZE: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    pdl_wait(PDL)
    row, ids = tl.program_id(0), tl.arange(0, BLOCK)
    values = tl.load(scores + row * EXPERTS + ids, ids < EXPERTS, float("-inf"))
    shares = tl.exp(values - tl.max(values))
    values = tl.where(values == values, values, 0.0)  # NaN must still choose distinct experts
    ranks = tl.full((BLOCK,), CHOSEN, tl.int32)
    for rank in range(CHOSEN):
        open_ = (ranks == CHOSEN) & (ids < EXPERTS)
        best = tl.max(tl.where(open_, values, float("-inf")))
        ranks = tl.where(ids == tl.min(tl.where(open_ & (values == best), ids, BLOCK)), rank, ranks)
    taken = ranks < CHOSEN
    total = tl.sum(tl.where(taken, shares, 0.0) if RENORMALIZE else shares)
    tl.store(experts + row * CHOSEN + ranks, ids, taken)
    tl.store(weights + row * CHOSEN + ranks, shares / total, taken)


@triton.jit
def _group(
    header: tl.tensor, experts: tl.tensor, tasks: tl.tensor, counts: tl.tensor,
    CHOSEN: tl.constexpr, ROOM: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    pdl_wait(PDL)
    expert, end = tl.program_id(0), tl.load(header) * CHOSEN  # padding would wake idle experts
    count = 0
    for first in range(0, end, BLOCK):
        task = first + tl.arange(0, BLOCK)
        mine = (tl.load(experts + task, task < end, -1) == expert).to(tl.int32)
        tl.store(tasks + expert * ROOM + count + tl.cumsum(mine, 0) - 1, task, mine > 0)
        count += tl.sum(mine)
    tl.store(counts + expert, count)


@triton.jit
def _multiply(
    x: tl.tensor, weights: tl.tensor, out: tl.tensor, tasks: tl.tensor, counts: tl.tensor,
    EXPERTS: tl.constexpr, HEIGHT: tl.constexpr, WIDTH: tl.constexpr, GATED: tl.constexpr,
    TASKS_PER_ROW: tl.constexpr, ROOM: tl.constexpr, BLOCK: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    pdl_wait(PDL)
    tile, ids = tl.program_id(1), tl.arange(0, BLOCK)
    tiles = (tl.load(counts + ids, ids < EXPERTS, 0) + ROWS - 1) // ROWS
    before = tl.cumsum(tiles, 0) <= tile
    expert = tl.sum(before.to(tl.int32))
    if expert < EXPERTS:
        at = (tile - tl.sum(tl.where(before, tiles, 0))) * ROWS + tl.arange(0, ROWS)
        live = at < tl.load(counts + expert)
        task = tl.load(tasks + expert * ROOM + at, live, 0).to(tl.int64)
        x_rows, column_tile = x + task // TASKS_PER_ROW * WIDTH, tl.program_id(0)
        own = weights + expert.to(tl.int64) * HEIGHT * WIDTH
        total = sum_tile(x_rows, live, own, column_tile, HEIGHT, WIDTH, ROWS, COLUMNS, DEPTH)
        out_rows = out + task * (HEIGHT // (1 + GATED))
        store_tile(total, out_rows, live, None, column_tile, HEIGHT, GATED, False, ROWS, COLUMNS)


@triton.jit
def _combine(
    header: tl.tensor, outputs: tl.tensor, weights: tl.tensor, out: tl.tensor,
    CHOSEN: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    pdl_wait(PDL)
    row, at = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = (at < WIDTH) & (row < tl.load(header))
    total = tl.load(out + row * WIDTH + at, inside, 0.0)
    for rank in tl.static_range(CHOSEN):
        task = row * CHOSEN + rank
        values = tl.load(outputs + task * WIDTH + at, inside, 0.0)
        total = tl.fma(values, tl.load(weights + task), total)
    tl.store(out + row * WIDTH + at, total, inside)


def route(device: Device, scores: Tensor, routing: Routing, renormalize: bool, step: Step) -> None:
    (experts, room), chosen = routing.tasks.shape, routing.experts.shape[1]
    chooses = (routing.experts, routing.weights, experts, chosen, renormalize)
    block = triton.next_power_of_2(experts)
    device.launch(_choose, (step.rows,), scores, *chooses, block, num_warps=1)
    groups = (routing.tasks, routing.counts)
    device.launch(_group, (experts,), step.header, routing.experts, *groups, chosen, room, _BLOCK)


def multiply(
    device: Device, x: Tensor, matrix: Matrix, routing: Routing, out: Tensor, step: Step
) -> None:
    """`out` has a row for each task, and so has `x` unless the matrix is gated."""
    (experts, room), chosen = routing.tasks.shape, routing.experts.shape[1]
    (values, gated), tasks = matrix, step.rows * chosen
    awake = min(tasks, experts)
    tile = choose_tile(device, min(step.rows, 2 * tasks // awake), awake * values.shape[1])
    grid = (triton.cdiv(values.shape[1], tile.columns), awake + (tasks - awake) // tile.rows)
    shape = (*values.shape, gated, chosen if gated else 1, room, triton.next_power_of_2(experts))
    groups = (routing.tasks, routing.counts)
    device.launch(_multiply, grid, x, values, out, *groups, *shape, **tile.options())


def combine(device: Device, outputs: Tensor, routing: Routing, out: Tensor, step: Step) -> None:
    width = out.shape[1]
    sums = (outputs, routing.weights, out, routing.experts.shape[1], width, _BLOCK)
    device.launch(_combine, (step.rows, triton.cdiv(width, _BLOCK)), step.header, *sums)
