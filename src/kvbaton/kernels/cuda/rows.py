"""Kernels that work on one row at a time: embedding, rotations and the norm."""

import triton
import triton.language as tl
from torch import Tensor

from kvbaton.kernels.cuda.device import Device, pdl_wait
from kvbaton.kernels.cuda.step import Step
from kvbaton.kernels.interface import Norm


@triton.jit
def resolve(tokens: tl.tensor, sampled: tl.tensor) -> tl.tensor:
    """`~i` stands for the latest sample i, which the host has not seen yet."""
    return tl.where(tokens < 0, tl.load(sampled + (-1 - tokens), tokens < 0, 0), tokens)


@triton.jit
def _embed(
    tokens: tl.tensor, sampled: tl.tensor, table: tl.tensor, out: tl.tensor,
    FIRST: tl.constexpr, COUNT: tl.constexpr,
    WIDTH: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    pdl_wait(PDL)
    row, at = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    token = resolve(tl.load(tokens + row), sampled).to(tl.int64) - FIRST
    values = tl.load(table + token * WIDTH + at, (at < WIDTH) & (token >= 0) & (token < COUNT), 0.0)
    tl.store(out + row * WIDTH + at, values.to(tl.float32), at < WIDTH)


def embed(
    device: Device, sampled: Tensor, table: Tensor, out: Tensor, first: int, step: Step
) -> None:
    arguments = (step.tokens, sampled, table, out, first, table.shape[1])
    device.launch(_embed, (step.rows,), *arguments, **_row_of(out.shape[1]))


@triton.jit
def _rotary(
    positions: tl.tensor, frequencies: tl.tensor, out: tl.tensor, SCALE: tl.constexpr,
    WIDTH: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    pdl_wait(PDL)
    row, at = tl.program_id(0), tl.arange(0, BLOCK)
    angles = tl.load(positions + row).to(tl.float32) * tl.load(frequencies + at, at < WIDTH, 0.0)
    tl.store(out + 2 * row * WIDTH + at, tl.cos(angles) * SCALE, at < WIDTH)
    tl.store(out + (2 * row + 1) * WIDTH + at, tl.sin(angles) * SCALE, at < WIDTH)


def rotary(device: Device, frequencies: Tensor, out: Tensor, scale: float, step: Step) -> None:
    shape = _row_of(len(frequencies))
    device.launch(_rotary, (step.rows,), step.positions, frequencies, out, scale, **shape)


@triton.jit
def _normalize(
    x: tl.tensor, picks: tl.tensor, weight: tl.tensor, out: tl.tensor, EPSILON: tl.constexpr,
    WIDTH: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    pdl_wait(PDL)
    row, at = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    source = row if picks is None else tl.load(picks + row).to(tl.int64)
    values = tl.load(x + source * WIDTH + at, at < WIDTH, 0.0).to(tl.float32)
    if weight is not None:
        weights = tl.load(weight + at, at < WIDTH, 0.0)
        values = values * tl.rsqrt(tl.sum(values * values) / WIDTH + EPSILON) * weights
    tl.store(out + row * WIDTH + at, values.to(out.dtype.element_ty), at < WIDTH)


def normalize(
    device: Device, x: Tensor, norm: Norm | None, out: Tensor, step: Step, *, picked: bool = False
) -> None:
    """Makes a product's 16-bit operand."""
    weight, epsilon = norm or (None, 0.0)
    picks = step.picks if picked else None
    device.launch(_normalize, (step.rows,), x, picks, weight, out, epsilon, **_row_of(x.shape[1]))


def _row_of(width: int) -> dict[str, int]:
    """By the width alone: the number of warps sets the order of a sum."""
    block = triton.next_power_of_2(width)
    return {"WIDTH": width, "BLOCK": block, "num_warps": min(max(block // 512, 1), 16)}
