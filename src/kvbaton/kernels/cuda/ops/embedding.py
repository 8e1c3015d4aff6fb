"""The embedding lookup."""

import triton
import triton.language as tl
from torch import Tensor

from kvbaton.kernels.cuda.batch import DeviceBatch, resolve_placeholders
from kvbaton.kernels.cuda.device import pdl_wait
from kvbaton.kernels.cuda.lowering import Lowered, Workspace, lower
from kvbaton.kernels.cuda.tiles import row_options
from kvbaton.kernels.cuda.widening import widen_codes
from kvbaton.kernels.formats import INT8_BY_ROW
from kvbaton.kernels.ops import Embedding


@lower.register(Embedding)
def _lower(op: Embedding[Tensor], workspace: Workspace) -> Lowered:
    table = op.table
    if table.format not in (None, INT8_BY_ROW):
        raise ValueError(f"an embedding table cannot have the format {table.format}")
    if packed := workspace.packed(table):
        kernel = _embed_quantized
        operands = {
            "codes": packed.codes,
            "row_scales": packed.row_scales,
            "PACKING": packed.packing,
            "STEPS_BLOCK": triton.next_power_of_2(packed.packing.num_steps),
        }
    else:
        kernel = _embed
        operands = {"table": table.storage, **row_options(table.num_inputs)}

    def launch(batch: DeviceBatch) -> None:
        workspace.device.launch(
            kernel,
            grid=(batch.num_rows,),
            tokens=batch.tokens,
            sampled=workspace.sampled_tokens,
            out=op.out,
            FIRST=op.first_token or 0,
            COUNT=table.num_outputs,
            SCALE=op.scale,
            **operands,
        )

    return Lowered(launch)


@triton.jit
def _embed(
    tokens: tl.tensor, sampled: tl.tensor, table: tl.tensor, out: tl.tensor,
    FIRST: tl.constexpr, COUNT: tl.constexpr, SCALE: tl.constexpr,
    WIDTH: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    pdl_wait(PDL)
    row = tl.program_id(0).to(tl.int64)
    at = tl.arange(0, BLOCK)
    token = resolve_placeholders(tl.load(tokens + row), sampled).to(tl.int64) - FIRST
    values = tl.load(table + token * WIDTH + at, (at < WIDTH) & (token >= 0) & (token < COUNT), 0.0)
    tl.store(out + row * WIDTH + at, values.to(tl.float32) * SCALE, at < WIDTH)


@triton.jit
def _embed_quantized(
    tokens: tl.tensor, sampled: tl.tensor, codes: tl.tensor, row_scales: tl.tensor, out: tl.tensor,
    FIRST: tl.constexpr, COUNT: tl.constexpr, SCALE: tl.constexpr, PACKING: tl.constexpr,
    STEPS_BLOCK: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """The table is packed for a matrix multiplication, since a tied head shares it."""
    pdl_wait(PDL)
    row = tl.program_id(0).to(tl.int64)
    token = resolve_placeholders(tl.load(tokens + row), sampled).to(tl.int64) - FIRST
    in_table = (token >= 0) & (token < COUNT)
    steps = tl.arange(0, STEPS_BLOCK)[:, None]
    step_words: tl.constexpr = PACKING.step_bytes // 4
    words_at = (steps * PACKING.padded_rows + token) * step_words + tl.arange(0, step_words)
    words = tl.load(codes + words_at, (steps < PACKING.num_steps) & in_table, 0)
    values = widen_codes(words, None, None, tl.float16, PACKING).to(tl.float32)
    values *= tl.load(row_scales + token, in_table, 0.0)
    at = steps * PACKING.step + tl.arange(0, PACKING.step)
    tl.store(out + row * PACKING.num_inputs + at, values * SCALE, at < PACKING.num_inputs)
