"""A mixture of experts: choose, group the rows by expert, multiply, and sum from the best down.

A task is one row with one of its experts. Its number is `row * top_k + place`, where place 0 is the
row's best expert.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from kvbaton.kernels.cuda.batch import NUM_LIVE_ROWS, DeviceBatch
from kvbaton.kernels.cuda.device import Device, pdl_wait
from kvbaton.kernels.cuda.lowering import Lowered, Workspace, lower
from kvbaton.kernels.cuda.matmul import store_tile, sum_tile
from kvbaton.kernels.cuda.operand import Operand, make_operand
from kvbaton.kernels.cuda.packing import PackedMatrix
from kvbaton.kernels.cuda.quantized_matmul import kernel_arguments, sum_quantized_tile
from kvbaton.kernels.cuda.quantized_tiles import choose_quantized_tile
from kvbaton.kernels.cuda.tiles import choose_tile
from kvbaton.kernels.ops import ExpertsDown, ExpertsGateUp, Matrix, RmsNorm

_BLOCK = 1024


class _Routing(NamedTuple):
    """Scratch buffers that ExpertsGateUp writes, and that the ExpertsDown after it reads."""

    experts: Tensor  # [row, place]
    weights: Tensor  # [row, place]
    tasks: Tensor  # [expert, at most one for each row]
    counts: Tensor  # [expert]


@lower.register(ExpertsGateUp)
def _lower_gate_up(op: ExpertsGateUp[Tensor], workspace: Workspace) -> Lowered:
    device = workspace.device
    routing = _routing_buffers(op.router_logits, op.top_k, workspace)
    multiply = _lower_multiplication(op.x, op.norm, op.weight, routing, op.out, workspace)

    def launch(batch: DeviceBatch) -> None:
        _route(device, op, routing, batch)
        multiply(batch.num_rows)

    return Lowered(launch)


@lower.register(ExpertsDown)
def _lower_down(op: ExpertsDown[Tensor], workspace: Workspace) -> Lowered:
    width = op.weight.num_outputs
    routing = _routing_buffers(op.router_logits, op.top_k, workspace)
    outputs = workspace.scratch("expert outputs", [routing.experts.numel(), width], torch.float32)
    multiply = _lower_multiplication(op.x, None, op.weight, routing, outputs, workspace)

    def launch(batch: DeviceBatch) -> None:
        multiply(batch.num_rows)
        workspace.device.launch(
            _combine,
            grid=(batch.num_rows, triton.cdiv(width, _BLOCK)),
            header=batch.header,
            outputs=outputs,
            weights=routing.weights,
            out=op.out,
            TOP_K=op.top_k,
            WIDTH=width,
            BLOCK=_BLOCK,
        )

    return Lowered(launch)


def _routing_buffers(router_logits: Tensor, top_k: int, workspace: Workspace) -> _Routing:
    max_rows, num_experts = router_logits.shape
    return _Routing(
        experts=workspace.scratch("chosen experts", [max_rows, top_k], torch.int32),
        weights=workspace.scratch("expert weights", [max_rows, top_k], torch.float32),
        tasks=workspace.scratch("expert tasks", [num_experts, max_rows], torch.int32),
        counts=workspace.scratch("task counts", [num_experts], torch.int32),
    )


def _route(
    device: Device, op: ExpertsGateUp[Tensor], routing: _Routing, batch: DeviceBatch
) -> None:
    num_experts, max_rows = routing.tasks.shape
    device.launch(
        _choose,
        grid=(batch.num_rows,),
        router_logits=op.router_logits,
        experts=routing.experts,
        weights=routing.weights,
        EXPERTS=num_experts,
        TOP_K=op.top_k,
        RENORMALIZE=op.renormalize,
        BLOCK=triton.next_power_of_2(num_experts),
        num_warps=1,
    )
    device.launch(
        _group,
        grid=(num_experts,),
        header=batch.header,
        experts=routing.experts,
        tasks=routing.tasks,
        counts=routing.counts,
        TOP_K=op.top_k,
        MAX_ROWS=max_rows,
        BLOCK=_BLOCK,
    )


def _lower_multiplication(
    x: Tensor,
    norm: RmsNorm[Tensor] | None,
    matrix: Matrix[Tensor],
    routing: _Routing,
    out: Tensor,
    workspace: Workspace,
) -> Callable[[int], None]:
    """Returns a function that takes the batch's number of rows, and multiplies every task.

    `out` has a row for each task, and so has `x` unless the matrix is gated.
    """
    device = workspace.device
    max_rows, top_k = routing.experts.shape
    packed = workspace.packed(matrix)
    norm = workspace.norm_on_device(norm)
    input_order = packed.input_order if packed else None
    # Experts that each have their own order of inputs cannot share a row of the operand.
    shares_rows = matrix.gated and input_order is None
    rows_per_token = 1 if shares_rows else top_k
    x_is_operand = norm is None and workspace.is_operand(x, matrix)
    operand = (
        Operand(x) if x_is_operand else workspace.operand_for(matrix, max_rows * rows_per_token)
    )

    def launch(num_rows: int) -> None:
        if not x_is_operand:
            make_operand(
                device,
                x,
                norm,
                operand,
                num_rows * rows_per_token,
                repeats=rows_per_token if matrix.gated else 1,
                input_order=input_order,
                experts=None if input_order is None else routing.experts,
            )
        tasks_per_row = top_k if shares_rows else 1
        _multiply_tasks(device, operand, tasks_per_row, matrix, packed, routing, out, num_rows)

    return launch


def _multiply_tasks(
    device: Device,
    x: Operand,
    tasks_per_row: int,
    matrix: Matrix[Tensor],
    packed: PackedMatrix | None,
    routing: _Routing,
    out: Tensor,
    num_rows: int,
) -> None:
    max_rows, top_k = routing.experts.shape
    height = matrix.rows_per_expert
    num_tasks = num_rows * top_k
    max_busy_experts = min(num_tasks, matrix.num_experts)
    likely_rows = min(num_rows, 2 * num_tasks // max_busy_experts)  # of one expert
    if packed:
        tile = choose_quantized_tile(device, packed.packing, likely_rows, max_busy_experts * height)
        kernel = _multiply_quantized
        operands = kernel_arguments(x, packed, tile)
    else:
        tile = choose_tile(device, likely_rows, max_busy_experts * height)
        kernel = _multiply
        operands = {"x": x.values, "weights": matrix.storage, "WIDTH": matrix.num_inputs}
    max_row_tiles = max_busy_experts + (num_tasks - max_busy_experts) // tile.rows
    device.launch(
        kernel,
        grid=(triton.cdiv(height, tile.columns), max_row_tiles),
        out=out,
        tasks=routing.tasks,
        counts=routing.counts,
        EXPERTS=matrix.num_experts,
        HEIGHT=height,
        GATED=matrix.gated,
        TASKS_PER_ROW=tasks_per_row,
        MAX_ROWS=max_rows,
        BLOCK=triton.next_power_of_2(matrix.num_experts),
        **operands,
        **tile.options(),
    )


@triton.jit
def _choose(
    router_logits: tl.tensor, experts: tl.tensor, weights: tl.tensor, EXPERTS: tl.constexpr,
    TOP_K: tl.constexpr, RENORMALIZE: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    pdl_wait(PDL)
    row = tl.program_id(0)
    ids = tl.arange(0, BLOCK)
    values = tl.load(router_logits + row * EXPERTS + ids, ids < EXPERTS, float("-inf"))
    shares = tl.exp(values - tl.max(values))
    values = tl.where(values == values, values, 0.0)  # NaN must still choose distinct experts
    places = tl.full((BLOCK,), TOP_K, tl.int32)
    for place in range(TOP_K):
        unchosen = (places == TOP_K) & (ids < EXPERTS)
        best = tl.max(tl.where(unchosen, values, float("-inf")))
        winner = tl.min(tl.where(unchosen & (values == best), ids, BLOCK))
        places = tl.where(ids == winner, place, places)
    taken = places < TOP_K
    total = tl.sum(tl.where(taken, shares, 0.0) if RENORMALIZE else shares)
    tl.store(experts + row * TOP_K + places, ids, taken)
    tl.store(weights + row * TOP_K + places, shares / total, taken)


@triton.jit
def _group(
    header: tl.tensor, experts: tl.tensor, tasks: tl.tensor, counts: tl.tensor,
    TOP_K: tl.constexpr, MAX_ROWS: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    pdl_wait(PDL)
    expert = tl.program_id(0)
    end = tl.load(header + NUM_LIVE_ROWS) * TOP_K  # padding would make idle experts work
    count = 0
    for first in range(0, end, BLOCK):
        task = first + tl.arange(0, BLOCK)
        mine = (tl.load(experts + task, task < end, -1) == expert).to(tl.int32)
        tl.store(tasks + expert * MAX_ROWS + count + tl.cumsum(mine, 0) - 1, task, mine > 0)
        count += tl.sum(mine)
    tl.store(counts + expert, count)


@triton.jit
def _locate_tasks(
    counts: tl.tensor, EXPERTS: tl.constexpr, BLOCK: tl.constexpr, ROWS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Returns this program's expert, and where in that expert's list its tasks begin.

    A program that has no tasks gets an expert beyond the last.
    """
    tile = tl.program_id(1)
    ids = tl.arange(0, BLOCK)
    tiles = (tl.load(counts + ids, ids < EXPERTS, 0) + ROWS - 1) // ROWS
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
def _multiply(
    x: tl.tensor, weights: tl.tensor, out: tl.tensor, tasks: tl.tensor, counts: tl.tensor,
    EXPERTS: tl.constexpr, HEIGHT: tl.constexpr, WIDTH: tl.constexpr, GATED: tl.constexpr,
    TASKS_PER_ROW: tl.constexpr, MAX_ROWS: tl.constexpr, BLOCK: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    pdl_wait(PDL)
    expert, first = _locate_tasks(counts, EXPERTS, BLOCK, ROWS)
    if expert < EXPERTS:
        task, live = _load_tasks(tasks, counts, expert, first, MAX_ROWS, ROWS)
        x_rows = x + task // TASKS_PER_ROW * WIDTH
        column_tile = tl.program_id(0)
        own = weights + expert.to(tl.int64) * HEIGHT * WIDTH
        total = sum_tile(x_rows, live, own, column_tile, HEIGHT, WIDTH, ROWS, COLUMNS, DEPTH)
        out_rows = out + task * (HEIGHT // (1 + GATED))
        store_tile(total, out_rows, live, None, column_tile, HEIGHT, GATED, False, ROWS, COLUMNS)


@triton.jit
def _multiply_quantized(
    x: tl.tensor, x_scales: tl.tensor, codes: tl.tensor, groups: tl.tensor, row_scales: tl.tensor,
    out: tl.tensor, tasks: tl.tensor, counts: tl.tensor,
    PACKING: tl.constexpr, EXPERTS: tl.constexpr, HEIGHT: tl.constexpr, GATED: tl.constexpr,
    TASKS_PER_ROW: tl.constexpr, MAX_ROWS: tl.constexpr, BLOCK: tl.constexpr, ROWS: tl.constexpr,
    COLUMNS: tl.constexpr, DEPTH: tl.constexpr, STAGES: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    pdl_wait(PDL)
    expert, first = _locate_tasks(counts, EXPERTS, BLOCK, ROWS)
    if expert < EXPERTS:
        task, live = _load_tasks(tasks, counts, expert, first, MAX_ROWS, ROWS)
        column_tile = tl.program_id(0)
        total = sum_quantized_tile(
            x, x_scales, task // TASKS_PER_ROW, live, None, codes, groups, row_scales,
            expert, column_tile, PACKING, ROWS, COLUMNS, DEPTH, STAGES,
        )  # fmt: skip
        out_rows = out + task * (HEIGHT // (1 + GATED))
        store_tile(total, out_rows, live, None, column_tile, HEIGHT, GATED, False, ROWS, COLUMNS)


@triton.jit
def _combine(
    header: tl.tensor, outputs: tl.tensor, weights: tl.tensor, out: tl.tensor,
    TOP_K: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    pdl_wait(PDL)
    row = tl.program_id(0).to(tl.int64)
    at = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = (at < WIDTH) & (row < tl.load(header + NUM_LIVE_ROWS))
    total = tl.load(out + row * WIDTH + at, inside, 0.0)
    for place in tl.static_range(TOP_K):
        task = row * TOP_K + place
        values = tl.load(outputs + task * WIDTH + at, inside, 0.0)
        total = tl.fma(values, tl.load(weights + task), total)
    tl.store(out + row * WIDTH + at, total, inside)
