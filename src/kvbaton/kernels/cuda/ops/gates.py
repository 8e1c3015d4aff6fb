"""Sigmoid gates, and their separation from the queries that they were projected with."""

import triton
import triton.language as tl
from torch import Tensor

from kvbaton.kernels.cuda.batch import DeviceBatch
from kvbaton.kernels.cuda.device import pdl_wait
from kvbaton.kernels.cuda.lowering import Lowered, Workspace, lower
from kvbaton.kernels.ops import SigmoidGate, SplitGates

_BLOCK = 1024  # the columns of one program


@lower.register(SplitGates)
def _lower_split_gates(op: SplitGates[Tensor], workspace: Workspace) -> Lowered:
    def launch(batch: DeviceBatch) -> None:
        workspace.device.launch(
            _split_gates,
            grid=(batch.num_rows, triton.cdiv(op.out.shape[1], _BLOCK)),
            x=op.x,
            gates=op.gates,
            out=op.out,
            HEAD_DIM=op.head_dim,
            GATE_WIDTH=op.gates.shape[1],
            WIDTH=op.out.shape[1],
            BLOCK=_BLOCK,
        )

    return Lowered(launch)


@lower.register(SigmoidGate)
def _lower_sigmoid_gate(op: SigmoidGate[Tensor], workspace: Workspace) -> Lowered:
    def launch(batch: DeviceBatch) -> None:
        workspace.device.launch(
            _sigmoid_gate,
            grid=(batch.num_rows, triton.cdiv(op.out.shape[1], _BLOCK)),
            gate=op.gate,
            out=op.out,
            ONE_GATE=op.gate.shape[1] == 1,
            WIDTH=op.out.shape[1],
            BLOCK=_BLOCK,
        )

    return Lowered(launch)


@triton.jit
def _split_gates(
    x: tl.tensor, gates: tl.tensor, out: tl.tensor, HEAD_DIM: tl.constexpr,
    GATE_WIDTH: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    pdl_wait(PDL)
    row = tl.program_id(0).to(tl.int64)
    at = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    gates_before = tl.minimum(at // HEAD_DIM * HEAD_DIM, GATE_WIDTH)
    source = x + row * (WIDTH + GATE_WIDTH) + gates_before + at
    tl.store(out + row * WIDTH + at, tl.load(source, at < WIDTH, 0.0), at < WIDTH)
    is_query = at < GATE_WIDTH
    tl.store(gates + row * GATE_WIDTH + at, tl.load(source + HEAD_DIM, is_query, 0.0), is_query)


@triton.jit
def _sigmoid_gate(
    gate: tl.tensor, out: tl.tensor, ONE_GATE: tl.constexpr, WIDTH: tl.constexpr,
    BLOCK: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    pdl_wait(PDL)
    row = tl.program_id(0).to(tl.int64)
    at = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    own = row * WIDTH + at
    if ONE_GATE:
        gates = tl.load(gate + row + tl.zeros_like(at))
    else:
        gates = tl.load(gate + own, at < WIDTH, 0.0)
    values = tl.load(out + own, at < WIDTH, 0.0).to(tl.float32)
    gated = values / (1.0 + tl.exp(-gates))
    tl.store(out + own, gated.to(out.dtype.element_ty), at < WIDTH)
