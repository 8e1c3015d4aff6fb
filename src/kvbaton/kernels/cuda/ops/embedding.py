"""The embedding lookup."""

import triton
import triton.language as tl
from torch import Tensor

from kvbaton.kernels.cuda.batch import DeviceBatch, resolve_placeholders
from kvbaton.kernels.cuda.device import pdl_wait
from kvbaton.kernels.cuda.lowering import Lowered, Workspace, lower
from kvbaton.kernels.cuda.tiles import row_options
from kvbaton.kernels.ops import Embedding


@lower.register(Embedding)
def _lower(op: Embedding[Tensor], workspace: Workspace) -> Lowered:
    def launch(batch: DeviceBatch) -> None:
        workspace.device.launch(
            _embed,
            grid=(batch.num_rows,),
            tokens=batch.tokens,
            sampled=workspace.sampled_tokens,
            table=op.table.storage,
            out=op.out,
            FIRST=op.first_token or 0,
            COUNT=op.table.num_outputs,
            **row_options(op.table.num_inputs),
        )

    return Lowered(launch)


@triton.jit
def _embed(
    tokens: tl.tensor, sampled: tl.tensor, table: tl.tensor, out: tl.tensor,
    FIRST: tl.constexpr, COUNT: tl.constexpr,
    WIDTH: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    pdl_wait(PDL)
    row = tl.program_id(0).to(tl.int64)
    at = tl.arange(0, BLOCK)
    token = resolve_placeholders(tl.load(tokens + row), sampled).to(tl.int64) - FIRST
    values = tl.load(table + token * WIDTH + at, (at < WIDTH) & (token >= 0) & (token < COUNT), 0.0)
    tl.store(out + row * WIDTH + at, values.to(tl.float32), at < WIDTH)
