"""Gated delta nets and Mamba-2: a causal convolution, a scan over the tokens, and a gated norm."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from kvbaton.kernels.cuda.batch import NUM_LIVE_ROWS, DeviceBatch
from kvbaton.kernels.cuda.convolution import Convolution, silu
from kvbaton.kernels.cuda.device import pdl_wait
from kvbaton.kernels.cuda.lowering import Lowered, Workspace, lower
from kvbaton.kernels.cuda.scan import scan
from kvbaton.kernels.cuda.state_pool import StatePool
from kvbaton.kernels.recurrent_ops import GatedDeltaNet, Mamba2

_NORM_TILE_VALUES = 1024


@lower.register(GatedDeltaNet)
@lower.register(Mamba2)
def _lower(op: GatedDeltaNet[Tensor] | Mamba2[Tensor], workspace: Workspace) -> Lowered:
    device, head = workspace.device, op.head
    pool = StatePool(op)
    convolution = Convolution(op, pool, workspace)
    scanned = workspace.scratch("scan results", op.out.shape, torch.float32)
    skip = workspace.vector_on_device(op.skip) if isinstance(op, Mamba2) else None
    norm_weight = workspace.vector_on_device(op.norm.weight)
    norm_width = head.num_values if isinstance(op, Mamba2) else head.value_dim
    norm_block = triton.next_power_of_2(norm_width)
    norm_rows = max(1, _NORM_TILE_VALUES // norm_block)
    gate_columns = op.input_columns(pool.num_heads).gate

    def launch(batch: DeviceBatch) -> None:
        convolution.launch(batch)
        scan(device, head, convolution.out, skip, pool, scanned, batch)
        device.launch(
            _gated_norm,
            grid=(triton.cdiv(batch.num_rows, norm_rows), op.out.shape[1] // norm_width),
            header=batch.header,
            scanned=scanned,
            x=op.x,
            x_width=op.x.stride(0),
            gate_start=gate_columns.start,
            gate_stride=gate_columns.stride,
            weight=norm_weight,
            out=op.out,
            IS_MAMBA=isinstance(op, Mamba2),
            EPSILON=op.norm.epsilon,
            GROUPS_PER_HEAD=head.num_values // norm_width,
            WIDTH=norm_width,
            ROWS=norm_rows,
            BLOCK=norm_block,
        )

    return Lowered(launch, num_state_blocks=pool.num_blocks)


@triton.jit(do_not_specialize=["x_width", "gate_start", "gate_stride"])
def _gated_norm(
    header: tl.tensor, scanned: tl.tensor, x: tl.tensor, x_width: tl.tensor, gate_start: tl.tensor,
    gate_stride: tl.tensor, weight: tl.tensor, out: tl.tensor, IS_MAMBA: tl.constexpr,
    EPSILON: tl.constexpr, GROUPS_PER_HEAD: tl.constexpr, WIDTH: tl.constexpr, ROWS: tl.constexpr,
    BLOCK: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """A program has some rows of one group of columns, over which the norm goes.

    Mamba-2 gates before the norm, and has weights for each group. A gated delta net gates after it.
    Every batch and every number of ranks run the same compiled code, with one order of the sum.
    """
    pdl_wait(PDL)
    num_live_rows = tl.load(header + NUM_LIVE_ROWS)
    if tl.program_id(0) * ROWS >= num_live_rows:
        return
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    group = tl.program_id(1)
    at = tl.arange(0, BLOCK)[None, :]
    inside = (rows < num_live_rows) & (at < WIDTH)
    own = (rows * tl.num_programs(1) + group) * WIDTH + at
    gate_at = gate_start + group // GROUPS_PER_HEAD * gate_stride + group % GROUPS_PER_HEAD * WIDTH
    gate = silu(tl.load(x + rows * x_width + gate_at + at, inside, 0.0))
    values = tl.load(scanned + own, inside, 0.0)
    if IS_MAMBA:
        values *= gate
        weight += group * WIDTH
    values *= tl.rsqrt(tl.sum(values * values, 1, keep_dims=True) / WIDTH + EPSILON)
    values *= tl.load(weight + at, at < WIDTH, 0.0)
    if not IS_MAMBA:
        values *= gate
    tl.store(out + own, values.to(out.dtype.element_ty), inside)
