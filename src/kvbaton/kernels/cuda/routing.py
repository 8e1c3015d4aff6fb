"""Chooses each row's experts, and lists each expert's tasks.

A task is one row with one of its experts. Its number is `row * top_k + place`, where place 0 is the
row's best expert.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from kvbaton.kernels.cuda.batch import NUM_LIVE_ROWS, DeviceBatch
from kvbaton.kernels.cuda.device import Device, pdl_wait
from kvbaton.kernels.ops import ExpertsGateUp

_BLOCK = 1024
_MIN_TOTAL = tl.constexpr(1e-20)


class Routing(NamedTuple):
    """Scratch buffers that ExpertsGateUp writes, and that the rest of its mixture reads.

    Experts are numbered from the first one that this rank has, so those of other ranks are
    negative or too large. Only this rank's have tasks and counts.
    """

    experts: Tensor  # [row, place]
    weights: Tensor  # [row, place]
    tasks: Tensor  # [expert, at most one for each row]
    counts: Tensor  # [expert]


def route(
    device: Device,
    op: ExpertsGateUp[Tensor],
    correction_bias: Tensor | None,
    routing: Routing,
    batch: DeviceBatch,
) -> None:
    """`correction_bias` is the operation's, on the device."""
    num_experts, max_rows = routing.tasks.shape
    shared = {
        "router_logits": op.router_logits,
        "experts": routing.experts,
        "weights": routing.weights,
        "EXPERTS": num_experts,
        "FIRST_EXPERT": op.first_expert,
        "TOP_K": op.top_k,
        "RENORMALIZE": op.renormalize,
        "SCALING": op.scaling,
        "num_warps": 1,
    }
    if op.sigmoid or correction_bias is not None or op.num_groups > 1:
        device.launch(
            _choose_by_scores,
            grid=(batch.num_rows,),
            correction_bias=correction_bias,
            SIGMOID=op.sigmoid,
            GROUPS=op.num_groups,
            TOP_GROUPS=op.top_groups,
            GROUPS_BLOCK=triton.next_power_of_2(op.num_groups),
            MEMBERS_BLOCK=triton.next_power_of_2(num_experts // op.num_groups),
            **shared,
        )
    else:
        block = triton.next_power_of_2(num_experts)
        device.launch(_choose_by_logits, grid=(batch.num_rows,), BLOCK=block, **shared)
    device.launch(
        _list_tasks,
        grid=(op.weight.num_experts,),
        header=batch.header,
        experts=routing.experts,
        tasks=routing.tasks,
        counts=routing.counts,
        TOP_K=op.top_k,
        MAX_ROWS=max_rows,
        BLOCK=_BLOCK,
    )


@triton.jit
def _choose_by_logits(
    router_logits: tl.tensor, experts: tl.tensor, weights: tl.tensor, EXPERTS: tl.constexpr,
    FIRST_EXPERT: tl.constexpr, TOP_K: tl.constexpr, RENORMALIZE: tl.constexpr,
    SCALING: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """A plain softmax keeps the order of the logits, but may round two of them alike."""
    pdl_wait(PDL)
    row = tl.program_id(0)
    ids = tl.arange(0, BLOCK)
    values = tl.load(router_logits + row * EXPERTS + ids, ids < EXPERTS, float("-inf"))
    shares = tl.exp(values - tl.max(values))
    places = _places_of_best(values, ids, ids < EXPERTS, TOP_K)
    taken = places < TOP_K
    total = tl.sum(tl.where(taken, shares, 0.0) if RENORMALIZE else shares)
    tl.store(experts + row * TOP_K + places, ids - FIRST_EXPERT, taken)
    tl.store(weights + row * TOP_K + places, shares / total * SCALING, taken)


@triton.jit
def _choose_by_scores(
    router_logits: tl.tensor, correction_bias: tl.tensor, experts: tl.tensor, weights: tl.tensor,
    EXPERTS: tl.constexpr, FIRST_EXPERT: tl.constexpr, TOP_K: tl.constexpr,
    RENORMALIZE: tl.constexpr, SCALING: tl.constexpr, SIGMOID: tl.constexpr, GROUPS: tl.constexpr,
    TOP_GROUPS: tl.constexpr, GROUPS_BLOCK: tl.constexpr, MEMBERS_BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:  # fmt: skip
    """Its tensors are [group, member]."""
    pdl_wait(PDL)
    row = tl.program_id(0)
    group = tl.arange(0, GROUPS_BLOCK)[:, None]
    member = tl.arange(0, MEMBERS_BLOCK)[None, :]
    ids = group * (EXPERTS // GROUPS) + member
    exists = (group < GROUPS) & (member < EXPERTS // GROUPS)
    logits = tl.load(router_logits + row * EXPERTS + ids, exists, float("-inf"))
    if SIGMOID:
        scores = 1.0 / (1.0 + tl.exp(-logits))
    else:
        scores = tl.exp(logits - tl.max(logits))
        scores /= tl.sum(scores)

    biased = scores
    if correction_bias is not None:
        biased += tl.load(correction_bias + ids, exists, 0.0)
    if GROUPS > 1:
        group_scores = _sum_of_best_two(tl.where(exists, biased, float("-inf")), member)
        takes_part = _places_of_best(group_scores, group, group < GROUPS, TOP_GROUPS) < TOP_GROUPS
        biased = tl.where(takes_part, biased, float("-inf"))
    places = _places_of_best(biased, ids, exists, TOP_K)

    taken = places < TOP_K
    if RENORMALIZE:
        scores /= tl.sum(tl.where(taken, scores, 0.0)) + _MIN_TOTAL
    tl.store(experts + row * TOP_K + places, ids - FIRST_EXPERT, taken)
    tl.store(weights + row * TOP_K + places, scores * SCALING, taken)


@triton.jit
def _places_of_best(
    values: tl.tensor, ids: tl.tensor, exists: tl.tensor, COUNT: tl.constexpr
) -> tl.tensor:
    """Returns each value's place among the best COUNT, or else COUNT. Ties go to the lower id."""
    values = tl.where(values == values, values, 0.0)  # with NaN, places must still be distinct
    places = tl.full(values.shape, COUNT, tl.int32)
    for place in range(COUNT):
        unchosen = (places == COUNT) & exists
        best = tl.max(tl.where(unchosen, values, float("-inf")))
        winner = tl.min(tl.where(unchosen & (values == best), ids, values.numel))
        places = tl.where(exists & (ids == winner), place, places)
    return places


@triton.jit
def _sum_of_best_two(values: tl.tensor, member: tl.tensor) -> tl.tensor:
    """Returns a column, with a sum for each row."""
    best = tl.max(values, 1, keep_dims=True)
    winner = tl.min(tl.where(values == best, member, values.numel), 1, keep_dims=True)
    return best + tl.max(tl.where(member == winner, float("-inf"), values), 1, keep_dims=True)


@triton.jit
def _list_tasks(
    header: tl.tensor, experts: tl.tensor, tasks: tl.tensor, counts: tl.tensor,
    TOP_K: tl.constexpr, MAX_ROWS: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    pdl_wait(PDL)
    expert = tl.program_id(0)
    end = tl.load(header + NUM_LIVE_ROWS) * TOP_K  # padding would make idle experts work
    count = 0
    for first in range(0, end, BLOCK):
        task = first + tl.arange(0, BLOCK)
        mine = (tl.load(experts + task, task < end, -1) == expert).to(tl.int32)
        tl.store(tasks + expert * MAX_ROWS + count + tl.cumsum(mine, 0) - 1, task, mine > 0)
        count += tl.sum(mine)
    tl.store(counts + expert, count)
