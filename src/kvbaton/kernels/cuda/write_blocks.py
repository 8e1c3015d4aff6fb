"""The kernel that opens every forward pass: it adds the batch's new blocks to the block tables."""

import triton
import triton.language as tl

from kvbaton.kernels.cuda.batch import NEW_BLOCKS_AT, NUM_NEW_BLOCKS, DeviceBatch
from kvbaton.kernels.cuda.device import Device, pdl_wait


def write_new_blocks(device: Device, batch: DeviceBatch) -> None:
    device.launch(
        _write_blocks,
        grid=(1,),
        header=batch.header,
        work=batch.work,
        block_tables=batch.block_tables,
        BLOCK=1024,
    )


@triton.jit
def _write_blocks(
    header: tl.tensor, work: tl.tensor, block_tables: tl.tensor, BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:  # fmt: skip
    pdl_wait(PDL)
    count = tl.load(header + NUM_NEW_BLOCKS)
    offsets = work + tl.load(header + NEW_BLOCKS_AT)
    blocks = offsets + count
    for first in range(0, count, BLOCK):
        at = first + tl.arange(0, BLOCK)
        offset = tl.load(offsets + at, at < count, 0)
        tl.store(block_tables + offset, tl.load(blocks + at, at < count, 0), at < count)
