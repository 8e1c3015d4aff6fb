"""How attention joins the softmaxes of its segments of keys, within a program or between several.

A partial softmax is a best score, a total weight and a weighted sum of values, for each row of a
tile. Scores are in base 2. Every kind of attention starts from `start_softmax`, and joins its
segments in order. So one program and many give the same bits.
"""

import math
from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from kvbaton.kernels.cuda.attention_work import MIN_PIECES, SEGMENT_KEYS, Merge
from kvbaton.kernels.cuda.batch import MERGES_AT, NUM_MERGES, DeviceBatch
from kvbaton.kernels.cuda.device import Device, pdl_wait
from kvbaton.kernels.cuda.tiles import padded_for_dot

LOG2_E = tl.constexpr(math.log2(math.e))
SEGMENT = tl.constexpr(SEGMENT_KEYS)
_MERGE = tl.constexpr(len(Merge._fields))
_NO_SCORE = tl.constexpr(-1e30)  # finite, so that two of them differ by 0 and not by NaN


class Parts(NamedTuple):
    """The results of segments that wait for their merge."""

    sums: Tensor  # [part, head, size]
    scales: Tensor  # [part, head, 2]: the best score and the total weight


@triton.jit
def start_softmax(
    sinks: tl.tensor, head: tl.tensor, ROWS: tl.constexpr, PADDED_DIM: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Returns the softmax over no keys. With `sinks`, it has the sink of each row's `head`."""
    if sinks is None:
        best = tl.full((ROWS,), _NO_SCORE, tl.float32)
        total = tl.zeros((ROWS,), tl.float32)
    else:
        best = tl.maximum(tl.load(sinks + head) * LOG2_E, _NO_SCORE, tl.PropagateNan.ALL)
        total = tl.full((ROWS,), 1.0, tl.float32)
    return best, total, tl.zeros((ROWS, PADDED_DIM), tl.float32)


@triton.jit
def add_keys(
    best: tl.tensor, total: tl.tensor, scores: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """One step of the online softmax.

    It returns the new best score and total, the keys' weights, and the factor for the sum so far.
    """
    new_best = tl.maximum(best, tl.max(scores, 1))
    weights = tl.exp2(scores - new_best[:, None])
    old = tl.exp2(best - new_best)
    return new_best, tl.fma(total, old, tl.sum(weights, 1)), weights, old


@triton.jit
def join(
    best: tl.tensor, total: tl.tensor, sums: tl.tensor,
    new_best: tl.tensor, new_total: tl.tensor, new_sums: tl.tensor,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:  # fmt: skip
    joint = tl.maximum(best, new_best)
    old = tl.exp2(best - joint)
    new = tl.exp2(new_best - joint)
    sums = tl.fma(sums, old[:, None], new_sums * new[:, None])
    return joint, tl.fma(total, old, new_total * new), sums


def merge_parts(
    device: Device,
    parts: Parts,
    out: Tensor,
    batch: DeviceBatch,
    *,
    window: int | None = None,
    sinks: Tensor | None = None,
) -> None:
    """Writes the results of the decodes that were cut into pieces."""
    _, num_heads, head_dim = parts.sums.shape
    device.launch(
        _merge,
        grid=(num_heads, min(batch.num_rows, MIN_PIECES)),
        header=batch.header,
        work=batch.work,
        part_sums=parts.sums,
        part_scales=parts.scales,
        out=out,
        sinks=sinks,
        HEADS=num_heads,
        HEAD_DIM=head_dim,
        PADDED_DIM=padded_for_dot(head_dim),
        WINDOW=window or 0,
        num_warps=1,
    )


@triton.jit
def _merge(
    header: tl.tensor, work: tl.tensor, part_sums: tl.tensor, part_scales: tl.tensor,
    out: tl.tensor, sinks: tl.tensor, HEADS: tl.constexpr, HEAD_DIM: tl.constexpr,
    PADDED_DIM: tl.constexpr, WINDOW: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """One warp to a head: the joins are a chain, which a barrier in each would lengthen."""
    pdl_wait(PDL)
    head = tl.program_id(0) + tl.arange(0, 1)
    at = tl.arange(0, PADDED_DIM)[None, :]
    for index in range(tl.program_id(1), tl.load(header + NUM_MERGES), tl.num_programs(1)):
        merge = work + tl.load(header + MERGES_AT) + index * _MERGE
        row = tl.load(merge)
        last_key = tl.load(merge + 1)
        part = tl.load(merge + 2)
        first = tl.maximum(last_key - WINDOW + 1, 0) // SEGMENT if WINDOW else 0
        best, total, sums = start_softmax(sinks, head, 1, PADDED_DIM)
        for segment in tl.range(first, last_key // SEGMENT + 1, loop_unroll_factor=8):
            slot = (part + segment) * HEADS + head
            best, total, sums = join(
                best, total, sums, tl.load(part_scales + 2 * slot),
                tl.load(part_scales + 2 * slot + 1),
                tl.load(part_sums + slot[:, None] * HEAD_DIM + at, at < HEAD_DIM, 0.0),
            )  # fmt: skip
        own = ((row.to(tl.int64) * HEADS + head) * HEAD_DIM)[:, None] + at
        tl.store(out + own, (sums / total[:, None]).to(out.dtype.element_ty), at < HEAD_DIM)
