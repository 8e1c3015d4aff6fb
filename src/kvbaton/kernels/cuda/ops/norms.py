"""The parts of RMS norms that no matrix multiplication or attention takes in."""

import triton
import triton.language as tl
from torch import Tensor

from kvbaton.kernels.cuda.batch import DeviceBatch
from kvbaton.kernels.cuda.device import pdl_wait
from kvbaton.kernels.cuda.lowering import Lowered, Workspace, lower
from kvbaton.kernels.cuda.tiles import row_options
from kvbaton.kernels.ops import AddNorm, HeadSquares


@lower.register(AddNorm)
def _lower_add_norm(op: AddNorm[Tensor], workspace: Workspace) -> Lowered:
    weight = workspace.vector_on_device(op.norm.weight)

    def launch(batch: DeviceBatch) -> None:
        workspace.device.launch(
            _add_norm,
            grid=(batch.num_rows,),
            x=op.x,
            weight=weight,
            out=op.out,
            EPSILON=op.norm.epsilon,
            **row_options(op.x.shape[1]),
        )

    return Lowered(launch)


@lower.register(HeadSquares)
def _lower_head_squares(op: HeadSquares[Tensor], workspace: Workspace) -> Lowered:
    num_heads = op.out.shape[1] // 2
    num_kv_heads = (op.qkv.shape[1] // op.head_dim - num_heads) // 2

    def launch(batch: DeviceBatch) -> None:
        workspace.device.launch(
            _head_squares,
            grid=(batch.num_rows, num_heads),
            qkv=op.qkv,
            out=op.out,
            HEADS=num_heads,
            KV_HEADS=num_kv_heads,
            **row_options(op.head_dim),
        )

    return Lowered(launch)


@triton.jit
def _add_norm(
    x: tl.tensor, weight: tl.tensor, out: tl.tensor, EPSILON: tl.constexpr,
    WIDTH: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    pdl_wait(PDL)
    at = tl.arange(0, BLOCK)
    own = tl.program_id(0).to(tl.int64) * WIDTH + at
    values = tl.load(x + own, at < WIDTH, 0.0).to(tl.float32)
    weights = tl.load(weight + at, at < WIDTH, 0.0)
    before = tl.load(out + own, at < WIDTH, 0.0)
    values *= tl.rsqrt(tl.sum(values * values) / WIDTH + EPSILON)
    tl.store(out + own, tl.fma(values, weights, before), at < WIDTH)


@triton.jit
def _head_squares(
    qkv: tl.tensor, out: tl.tensor, HEADS: tl.constexpr, KV_HEADS: tl.constexpr,
    WIDTH: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """A program has one query head, so the number of heads cannot change the order of a sum."""
    pdl_wait(PDL)
    row = tl.program_id(0).to(tl.int64)
    head = tl.program_id(1)
    at = tl.arange(0, BLOCK)
    first_head = row * (HEADS + 2 * KV_HEADS)
    key_head = HEADS + head // (HEADS // KV_HEADS)
    query = tl.load(qkv + (first_head + head) * WIDTH + at, at < WIDTH, 0.0)
    key = tl.load(qkv + (first_head + key_head) * WIDTH + at, at < WIDTH, 0.0)
    tl.store(out + 2 * (row * HEADS + head), tl.sum(query * query))
    tl.store(out + 2 * (row * HEADS + head) + 1, tl.sum(key * key))
