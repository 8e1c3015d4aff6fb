"""A mixture of experts: choose, group the rows by expert, multiply, and sum from the best down.

ExpertsDown is the kernels of ExpertsResults and ExpertsSum in a row, so it has the same bits.
"""

from collections.abc import Callable

import torch
import triton
import triton.language as tl
from torch import Tensor

from kvbaton.kernels.cuda.batch import NUM_LIVE_ROWS, DeviceBatch
from kvbaton.kernels.cuda.device import Device, pdl_wait
from kvbaton.kernels.cuda.grouped_matmul import Experts, multiply_tasks
from kvbaton.kernels.cuda.lora import lower_lora
from kvbaton.kernels.cuda.lowering import Lowered, Workspace, lower
from kvbaton.kernels.cuda.operand import Operand, make_operand
from kvbaton.kernels.cuda.routing import Routing, route
from kvbaton.kernels.ops import (
    ExpertsDown,
    ExpertsGateUp,
    ExpertsOp,
    ExpertsResults,
    ExpertsSum,
    RmsNorm,
)

_BLOCK = 1024


@lower.register(ExpertsGateUp)
def _lower_gate_up(op: ExpertsGateUp[Tensor], workspace: Workspace) -> Lowered:
    routing = _routing_buffers(op, workspace)
    correction_bias = workspace.vector_on_device(op.correction_bias)
    bias = workspace.vector_on_device(op.bias)
    if bias is not None and op.weight.gated:  # gates and ups alternate in storage
        bias = bias.view(op.weight.num_experts, 2, -1).transpose(1, 2).contiguous()
    glu = op.glu if op.weight.gated else None
    experts = Experts(op.weight, workspace.packed(op.weight), bias, glu, op.squared_relu)
    multiply = _lower_multiplication(op, op.norm, experts, routing, op.out, workspace)

    def launch(batch: DeviceBatch) -> None:
        route(workspace.device, op, correction_bias, routing, batch)
        multiply(batch)

    return Lowered(launch)


@lower.register(ExpertsDown)
def _lower_down(op: ExpertsDown[Tensor], workspace: Workspace) -> Lowered:
    routing = _routing_buffers(op, workspace)
    results_shape = [routing.experts.numel(), op.weight.num_outputs]
    results = workspace.scratch("expert results", results_shape, torch.float32)
    experts = _down_projections(op, workspace)
    multiply = _lower_multiplication(op, None, experts, routing, results, workspace)

    def launch(batch: DeviceBatch) -> None:
        multiply(batch)
        _add_weighted(workspace.device, op, results, routing, batch)

    return Lowered(launch)


@lower.register(ExpertsResults)
def _lower_results(op: ExpertsResults[Tensor], workspace: Workspace) -> Lowered:
    routing = _routing_buffers(op, workspace)
    width = op.weight.num_outputs
    experts = _down_projections(op, workspace)
    multiply = _lower_multiplication(op, None, experts, routing, op.out, workspace)

    def launch(batch: DeviceBatch) -> None:
        multiply(batch)
        workspace.device.launch(
            _zero_others,
            grid=(batch.num_rows, triton.cdiv(width, _BLOCK)),
            experts=routing.experts,
            out=op.out,
            EXPERTS=op.weight.num_experts,
            TOP_K=op.top_k,
            WIDTH=width,
            BLOCK=_BLOCK,
        )

    return Lowered(launch)


@lower.register(ExpertsSum)
def _lower_sum(op: ExpertsSum[Tensor], workspace: Workspace) -> Lowered:
    routing = _routing_buffers(op, workspace)

    def launch(batch: DeviceBatch) -> None:
        _add_weighted(workspace.device, op, op.results, routing, batch)

    return Lowered(launch)


def _routing_buffers(op: ExpertsOp[Tensor], workspace: Workspace) -> Routing:
    max_rows, num_experts = op.router_logits.shape
    return Routing(
        experts=workspace.scratch("chosen experts", [max_rows, op.top_k], torch.int32),
        weights=workspace.scratch("expert weights", [max_rows, op.top_k], torch.float32),
        tasks=workspace.scratch("expert tasks", [num_experts, max_rows], torch.int32),
        counts=workspace.scratch("task counts", [num_experts], torch.int32),
    )


def _down_projections(
    op: ExpertsDown[Tensor] | ExpertsResults[Tensor], workspace: Workspace
) -> Experts:
    bias = workspace.vector_on_device(op.bias)
    return Experts(op.weight, workspace.packed(op.weight), bias, glu=None)


def _lower_multiplication(
    op: ExpertsGateUp[Tensor] | ExpertsDown[Tensor] | ExpertsResults[Tensor],
    norm: RmsNorm[Tensor] | None,
    experts: Experts,
    routing: Routing,
    out: Tensor,
    workspace: Workspace,
) -> Callable[[DeviceBatch], None]:
    """Returns a function that multiplies every task of a batch.

    `out` has a row for each task, and so has `op.x` except in ExpertsGateUp.
    """
    device, matrix, x = workspace.device, experts.matrix, op.x
    max_rows, top_k = routing.experts.shape
    norm = workspace.norm_on_device(norm)
    input_order = experts.packed.input_order if experts.packed else None
    x_is_by_token = isinstance(op, ExpertsGateUp)
    # Experts that each have their own order of inputs cannot share a row of the operand.
    shares_rows = x_is_by_token and input_order is None
    rows_per_token = 1 if shares_rows else top_k
    has_all_experts = matrix.num_experts == len(routing.counts)
    depends_on_expert = input_order is not None or not (shares_rows or has_all_experts)
    x_is_operand = norm is None and workspace.is_operand(x, matrix)
    operand = (
        Operand(x) if x_is_operand else workspace.operand_for(matrix, max_rows * rows_per_token)
    )
    compute_deltas = lower_lora(op, x, workspace, norm=norm, experts=routing.experts)

    def launch(batch: DeviceBatch) -> None:
        num_rows = batch.num_rows
        deltas = compute_deltas(batch)
        if not x_is_operand:
            make_operand(
                device,
                x,
                norm,
                operand,
                num_rows * rows_per_token,
                repeats=rows_per_token if x_is_by_token else 1,
                input_order=input_order,
                experts=routing.experts if depends_on_expert else None,
                num_experts=matrix.num_experts,
            )
        tasks_per_row = top_k if shares_rows else 1
        multiply_tasks(device, operand, tasks_per_row, experts, routing, out, num_rows, deltas)

    return launch


def _add_weighted(
    device: Device,
    op: ExpertsDown[Tensor] | ExpertsSum[Tensor],
    results: Tensor,
    routing: Routing,
    batch: DeviceBatch,
) -> None:
    width = op.out.shape[1]
    device.launch(
        _combine,
        grid=(batch.num_rows, triton.cdiv(width, _BLOCK)),
        header=batch.header,
        results=results,
        weights=routing.weights,
        out=op.out,
        ADD=op.accumulate,
        TOP_K=routing.weights.shape[1],
        RESULTS_STRIDE=results.stride(0),  # they may be some columns of a wider buffer
        WIDTH=width,
        BLOCK=_BLOCK,
    )


@triton.jit
def _zero_others(
    experts: tl.tensor, out: tl.tensor, EXPERTS: tl.constexpr, TOP_K: tl.constexpr,
    WIDTH: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """Clears the rows of the tasks that other ranks have."""
    pdl_wait(PDL)
    row = tl.program_id(0).to(tl.int64)
    at = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    for place in tl.static_range(TOP_K):
        task = row * TOP_K + place
        expert = tl.load(experts + task)
        is_elsewhere = (expert < 0) | (expert >= EXPERTS)
        tl.store(out + task * WIDTH + at, 0.0, (at < WIDTH) & is_elsewhere)


@triton.jit
def _combine(
    header: tl.tensor, results: tl.tensor, weights: tl.tensor, out: tl.tensor, ADD: tl.constexpr,
    TOP_K: tl.constexpr, RESULTS_STRIDE: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:  # fmt: skip
    pdl_wait(PDL)
    row = tl.program_id(0).to(tl.int64)
    at = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = (at < WIDTH) & (row < tl.load(header + NUM_LIVE_ROWS))
    total = tl.load(out + row * WIDTH + at, inside, 0.0) if ADD else tl.zeros((BLOCK,), tl.float32)
    for place in tl.static_range(TOP_K):
        task = row * TOP_K + place
        values = tl.load(results + task * RESULTS_STRIDE + at, inside, 0.0)
        total = tl.fma(values, tl.load(weights + task), total)
    tl.store(out + row * WIDTH + at, total.to(out.dtype.element_ty), inside)
