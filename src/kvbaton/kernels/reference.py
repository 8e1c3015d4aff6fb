"""The kernel interface in plain torch: what the tests compare the fast kernels with.

It computes in float32, torch's fastest type on most processors. Its results vary in their last
bits with the batch and the chunking.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from kvbaton.kernels.interface import Batch, Norm, Sample, SampleParams
from kvbaton.protocol.record import BLOCK_TOKENS, blocks_for


class Weights(NamedTuple):
    rows: Tensor
    gated: bool
    quantized: bool


class Step:
    """A batch's indices as tensors."""

    def __init__(self, batch: Batch) -> None:
        self.rows = len(batch.tokens)
        self.tokens = torch.tensor(batch.tokens)
        self.picks = torch.tensor(batch.picks, dtype=torch.long)
        self.spans = [
            (start, length, torch.tensor(blocks[: blocks_for(start + length)]))
            for start, length, blocks in batch.spans
        ]
        positions = [torch.arange(start, start + length) for start, length, _ in self.spans]
        self.positions = torch.cat(positions)
        self.slots = self.positions % BLOCK_TOKENS
        self.blocks = torch.cat(
            [span[2][p // BLOCK_TOKENS] for span, p in zip(self.spans, positions, strict=True)]
        )


Op = Callable[[Step], None]


class ReferenceBackend:
    name = "reference"
    description = "plain torch"

    def __init__(self) -> None:
        self._progress = 0

    def progress(self) -> int:
        return self._progress

    def zeros(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        return torch.zeros(*shape, dtype=dtype)

    def operand_dtype(self, weights: torch.dtype) -> torch.dtype:
        return torch.float32

    def matrix(
        self,
        outputs: int,
        inputs: int,
        dtype: torch.dtype,
        *,
        gated: bool = False,
        experts: int = 1,
    ) -> Weights:
        return Weights(
            torch.zeros(experts * outputs * (2 if gated else 1), inputs), gated, dtype is torch.int8
        )

    def fill(self, matrix: Weights, first_row: int, rows: Tensor) -> None:
        if matrix.quantized:
            scale = (rows.abs().amax(1, keepdim=True) / 127).clamp(min=1e-30)
            rows = (rows / scale).round() * scale
        matrix.rows[first_row : first_row + len(rows)] = rows

    def call(self, action: Callable[[int], None], out: Tensor, *, picked: bool = False) -> Op:
        def op(step: Step) -> None:
            if rows := len(step.picks) if picked else step.rows:
                action(rows)

        return op

    def embed(self, table: Weights, out: Tensor, *, first: int | None = None) -> Op:
        def op(step: Step) -> None:
            rows = step.tokens - (first or 0)
            inside = rows if first is None else rows.clamp(0, len(table.rows) - 1)
            out[: step.rows] = torch.where((rows == inside)[:, None], table.rows[inside], 0.0)

        return op

    def rotary(self, frequencies: Tensor, out: Tensor, scale: float = 1.0) -> Op:
        def op(step: Step) -> None:
            angles = step.positions[:, None] * frequencies
            out[: step.rows] = torch.cat([angles.cos(), angles.sin()], dim=1) * scale

        return op

    def linear(
        self,
        x: Tensor,
        matrix: Weights,
        out: Tensor,
        *,
        norm: Norm | None = None,
        bias: Tensor | None = None,
        add: bool = False,
        picked: bool = False,
    ) -> Op:
        def op(step: Step) -> None:
            rows = x[step.picks] if picked else x[: step.rows]
            rows = functional.linear(_normalize(rows, norm) if norm else rows, matrix.rows, bias)
            if matrix.gated:
                rows = _gate(rows)
            out[: len(rows)] = out[: len(rows)] + rows if add else rows

        return op

    def experts(
        self,
        x: Tensor,
        scores: Tensor,
        gate_up: Weights,
        down: Weights,
        out: Tensor,
        *,
        inner: tuple[Tensor, Tensor],
        norm: Norm,
        chosen: int,
        renormalize: bool,
    ) -> tuple[Op, Op]:
        gate_ups, downs = (matrix.rows.chunk(scores.shape[1]) for matrix in (gate_up, down))

        def choices(step: Step) -> Iterator[tuple[int, Tensor, Tensor, Tensor]]:
            """Each expert with its rows of `x`, its rows of `inner`, and their weights."""
            ranked, order = scores[: step.rows].sort(dim=1, descending=True, stable=True)
            weights = (ranked[:, :chosen] if renormalize else ranked).softmax(1)
            for expert in order[:, :chosen].unique().tolist():
                users, ranks = torch.where(order[:, :chosen] == expert)
                yield expert, users, users * chosen + ranks, weights[users, ranks, None]

        def first(step: Step) -> None:
            rows = _normalize(x[: step.rows], norm)
            for expert, users, slots, _ in choices(step):
                inner[0][slots] = _gate(functional.linear(rows[users], gate_ups[expert]))

        def second(step: Step) -> None:
            for expert, users, slots, weights in choices(step):
                out[users] += weights * functional.linear(inner[1][slots], downs[expert])

        return first, second

    def attention(
        self,
        qkv: Tensor,
        rotary: Tensor,
        cache: Tensor,
        layer: int,
        out: Tensor,
        *,
        head_norms: tuple[Norm, Norm] | None = None,
        window: int | None = None,
    ) -> Op:
        kv_heads, size = cache.shape[1], rotary.shape[1]
        # Both as [KV head, block, token, head size].
        keys = cache[:, :, layer, 0].unflatten(2, (size, BLOCK_TOKENS)).permute(1, 0, 3, 2)
        values = cache[:, :, layer, 1].unflatten(2, (BLOCK_TOKENS, size)).transpose(0, 1)
        largest = torch.finfo(cache.dtype).max

        def op(step: Step) -> None:
            heads = qkv[: step.rows].view(step.rows, -1, size).transpose(0, 1)
            cos, sin = rotary[: step.rows].chunk(2, dim=1)
            if head_norms:
                queries_and_keys = heads[:-kv_heads].tensor_split([-kv_heads])
                for part, norm in zip(queries_and_keys, head_norms, strict=True):
                    part.copy_(_normalize(part, norm))
            a, b = heads[:-kv_heads].chunk(2, dim=2)
            rotated = torch.cat([a * cos - b * sin, b * cos + a * sin], dim=2)
            for stored, new in ((keys, rotated[-kv_heads:]), (values, heads[-kv_heads:])):
                stored[:, step.blocks, step.slots] = new.clamp(-largest, largest).to(cache.dtype)
            row = 0
            for start, length, blocks in step.spans:
                first = max(0, start + 1 - window) if window else 0
                k, v = (
                    stored[:, blocks].flatten(1, 2)[None, :, first : start + length].float()
                    for stored in (keys, values)
                )
                seen = torch.ones(length, k.shape[2], dtype=torch.bool).tril(start - first)
                if window:
                    seen = seen.triu(start - first + 1 - window)
                attended = functional.scaled_dot_product_attention(
                    rotated[None, :-kv_heads, row : row + length], k, v, seen, enable_gqa=True
                )
                out[row : row + length] = attended[0].transpose(0, 1).flatten(1)
                row += length

        return op

    def run(self, ops: Sequence[Op], batch: Batch) -> None:
        step = Step(batch)
        for op in ops:
            op(step)
            self._progress += 1

    def sample(self, logits: Tensor, draws: Sequence[SampleParams]) -> list[Sample]:
        return [_sample(logits[row], draw) for row, draw in enumerate(draws)]


def _normalize(x: Tensor, norm: Norm) -> Tensor:
    return functional.rms_norm(x, [x.shape[-1]], norm.weight, norm.epsilon)


def _gate(rows: Tensor) -> Tensor:
    gate, up = rows.chunk(2, dim=1)
    return functional.silu(gate) * up


def _sample(logits: Tensor, draw: SampleParams) -> Sample:
    if not logits.isfinite().all():
        return Sample(-1, 0.0, [])
    adjusted = _adjust(logits, draw)
    greedy = draw.temperature == 0 or adjusted.max() == -math.inf
    token = int(adjusted.argmax()) if greedy else _draw(adjusted, draw)
    if draw.logprobs < 0:
        return Sample(token, 0.0, [])
    logprobs = logits.log_softmax(0)
    best = logits.argsort(descending=True, stable=True)[: draw.logprobs].tolist()
    return Sample(token, float(logprobs[token]), [(i, float(logprobs[i])) for i in best])


def _adjust(logits: Tensor, draw: SampleParams) -> Tensor:
    logits = logits.clone()
    if draw.allowed:
        bits = torch.tensor(list(draw.allowed))[:, None] >> torch.arange(8) & 1
        logits[bits.flatten()[: len(logits)] == 0] = -math.inf
    for token, bias in draw.bias:
        logits[token] += bias
    if draw.prompt or draw.output:
        seen = torch.tensor([*draw.prompt, *draw.output]).unique()
        x = logits[seen]
        logits[seen] = torch.where(x > 0, x / draw.repetition_penalty, x * draw.repetition_penalty)
        counts = torch.tensor(draw.output, dtype=torch.long).bincount(minlength=len(logits))
        logits = logits - draw.frequency_penalty * counts - draw.presence_penalty * (counts > 0)
    return logits


def _draw(logits: Tensor, draw: SampleParams) -> int:
    ranked, tokens = logits.double().sort(descending=True, stable=True)
    weights = ((ranked - ranked[0]) / draw.temperature).exp()
    mass = weights[weights >= draw.min_p][: draw.top_k or None].cumsum(0)
    mass = mass[: int((mass <= draw.top_p * mass[-1]).sum()) + 1]
    return int(tokens[int((mass <= draw.uniform * mass[-1]).sum())])
