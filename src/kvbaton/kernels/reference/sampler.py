"""The sampler in plain torch, one row at a time."""

import math

import torch
from torch import Tensor

from kvbaton.kernels.interface import Sample, SampleParams


def sample_row(logits: Tensor, params: SampleParams) -> Sample:
    if not logits.isfinite().all():
        return Sample(-1, 0.0, [])
    adjusted = _adjust(logits, params)
    is_greedy = params.temperature == 0 or adjusted.max() == -math.inf
    token = int(adjusted.argmax()) if is_greedy else _draw(adjusted, params)
    if params.logprobs < 0:
        return Sample(token, 0.0, [])
    logprobs = logits.log_softmax(0)
    best = logits.argsort(descending=True, stable=True)[: params.logprobs].tolist()
    return Sample(token, float(logprobs[token]), [(i, float(logprobs[i])) for i in best])


def _adjust(logits: Tensor, params: SampleParams) -> Tensor:
    """Applies the mask, the bias and the penalties to a copy."""
    logits = logits.clone()
    if params.allowed:
        mask_bytes = torch.tensor(list(params.allowed))
        bits = (mask_bytes[:, None] >> torch.arange(8)) & 1
        logits[bits.flatten()[: len(logits)] == 0] = -math.inf
    for token, bias in params.bias:
        logits[token] += bias
    if params.prompt or params.output:
        seen = torch.tensor([*params.prompt, *params.output]).unique()
        penalty = params.repetition_penalty
        logits[seen] = torch.where(logits[seen] > 0, logits[seen] / penalty, logits[seen] * penalty)
        output = torch.tensor(list(params.output), dtype=torch.long)
        counts = output.bincount(minlength=len(logits))
        logits -= params.frequency_penalty * counts
        logits[counts > 0] -= params.presence_penalty
    return logits


def _draw(logits: Tensor, params: SampleParams) -> int:
    ranked, tokens = logits.double().sort(descending=True, stable=True)
    weights = ((ranked - ranked[0]) / params.temperature).exp()
    weights = weights[weights >= params.min_p]
    if params.top_k:
        weights = weights[: params.top_k]
    mass = weights.cumsum(0)
    last_kept = _first_beyond(mass, params.top_p)
    return int(tokens[_first_beyond(mass[: last_kept + 1], params.uniform)])


def _first_beyond(mass: Tensor, share: float) -> int:
    """Returns the first place at which a running sum exceeds that share of its total."""
    return int((mass <= share * mass[-1]).sum())
