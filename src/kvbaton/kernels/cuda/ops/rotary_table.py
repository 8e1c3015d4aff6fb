"""The cosines and sines of each row's position, which every layer's attention then reads."""

import triton
import triton.language as tl
from torch import Tensor

from kvbaton.kernels.cuda.batch import DeviceBatch
from kvbaton.kernels.cuda.device import pdl_wait
from kvbaton.kernels.cuda.lowering import Lowered, Workspace, lower
from kvbaton.kernels.cuda.tiles import row_options
from kvbaton.kernels.ops import RotaryTable


@lower.register(RotaryTable)
def _lower(op: RotaryTable[Tensor], workspace: Workspace) -> Lowered:
    frequencies = op.frequencies.to(workspace.device.place)

    def launch(batch: DeviceBatch) -> None:
        workspace.device.launch(
            _rotary,
            grid=(batch.num_rows,),
            positions=batch.positions,
            frequencies=frequencies,
            out=op.out,
            SCALE=op.scale,
            **row_options(len(frequencies)),
        )

    return Lowered(launch)


@triton.jit
def _rotary(
    positions: tl.tensor, frequencies: tl.tensor, out: tl.tensor, SCALE: tl.constexpr,
    WIDTH: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    pdl_wait(PDL)
    row = tl.program_id(0)
    at = tl.arange(0, BLOCK)
    angles = tl.load(positions + row).to(tl.float32) * tl.load(frequencies + at, at < WIDTH, 0.0)
    tl.store(out + 2 * row * WIDTH + at, tl.cos(angles) * SCALE, at < WIDTH)
    tl.store(out + (2 * row + 1) * WIDTH + at, tl.sin(angles) * SCALE, at < WIDTH)
