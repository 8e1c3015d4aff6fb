"""A matrix multiplication for each head, all in one launch."""

import triton
import triton.language as tl
from torch import Tensor

from kvbaton.kernels.cuda.batch import DeviceBatch
from kvbaton.kernels.cuda.device import pdl_wait
from kvbaton.kernels.cuda.lora import lower_lora
from kvbaton.kernels.cuda.lowering import Lowered, Workspace, lower
from kvbaton.kernels.cuda.matmul import add_deltas, store_tile, sum_tile
from kvbaton.kernels.cuda.tiles import Tile, largest_busy_tile
from kvbaton.kernels.ops import HeadLinear

# The sums are short, so a tile needs few stages. All are tall enough for the same instruction.
TILES = [Tile(128, 128, 32, 8, 4), Tile(64, 64, 64, 4, 4), Tile(64, 32, 64, 4, 4)]


@lower.register(HeadLinear)
def _lower(op: HeadLinear[Tensor], workspace: Workspace) -> Lowered:
    matrix = op.weight
    if matrix.format or matrix.gated:
        raise ValueError("the matrices of heads cannot be quantised or gated")
    num_heads, height = matrix.num_experts, matrix.num_outputs
    compute_deltas = lower_lora(op, op.x, workspace)

    def launch(batch: DeviceBatch) -> None:
        deltas = compute_deltas(batch)
        tile = largest_busy_tile(TILES, workspace.device, batch.num_rows, num_heads * height)
        num_row_tiles = triton.cdiv(batch.num_rows, tile.rows)
        workspace.device.launch(
            _multiply,
            grid=(triton.cdiv(height, tile.columns), num_row_tiles, num_heads),
            x=op.x,
            weights=matrix.storage,
            deltas=deltas,
            out=op.out,
            count=batch.num_rows,
            HEADS=num_heads,
            HEAD_DIM=op.x.shape[1] // num_heads,
            HEIGHT=height,
            WIDTH=matrix.num_inputs,
            **tile.options(),
        )

    return Lowered(launch)


@triton.jit(do_not_specialize=["count"])
def _multiply(
    x: tl.tensor, weights: tl.tensor, deltas: tl.tensor, out: tl.tensor, count: tl.tensor,
    HEADS: tl.constexpr, HEAD_DIM: tl.constexpr, HEIGHT: tl.constexpr, WIDTH: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    pdl_wait(PDL)
    column_tile = tl.program_id(0)
    rows = (tl.program_id(1) * ROWS + tl.arange(0, ROWS)).to(tl.int64)
    head = tl.program_id(2).to(tl.int64)
    live = rows < count
    x_rows = x + (rows * HEADS + head) * HEAD_DIM
    own = weights + head * HEIGHT * WIDTH
    total = sum_tile(x_rows, live, own, column_tile, HEIGHT, WIDTH, ROWS, COLUMNS, DEPTH)
    total = add_deltas(total, deltas, rows * HEADS + head, live, column_tile, HEIGHT, COLUMNS)
    out_rows = out + (rows * HEADS + head) * HEIGHT
    store_tile(total, out_rows, live, None, column_tile, HEIGHT, None, False, ROWS, COLUMNS)
