"""Which experts a token chooses, and their weights, in plain torch."""

import torch
from torch import Tensor

from kvbaton.kernels.ops import ExpertsOp


def route(op: ExpertsOp[Tensor], num_rows: int) -> tuple[Tensor, Tensor]:
    """Returns the experts and their weights. Each is [row, choice]."""
    logits = op.router_logits[:num_rows]
    scores = logits.sigmoid() if op.sigmoid else logits.softmax(1)
    if op.sigmoid or op.correction_bias is not None or op.num_groups > 1:
        chosen = _best(_preferences(op, scores), op.top_k)
    else:
        chosen = _best(logits, op.top_k)  # a softmax keeps their order, but may round two alike
    weights = scores.gather(1, chosen)
    if op.renormalize:
        weights = weights / (weights.sum(1, keepdim=True) + 1e-20)
    return chosen, weights * op.scaling


def _preferences(op: ExpertsOp[Tensor], scores: Tensor) -> Tensor:
    biased = scores if op.correction_bias is None else scores + op.correction_bias
    if op.num_groups == 1:
        return biased
    groups = biased.unflatten(1, (op.num_groups, -1))
    group_scores = groups.topk(2, dim=2).values.sum(2)
    takes_part = torch.zeros_like(group_scores, dtype=torch.bool)
    takes_part.scatter_(1, _best(group_scores, op.top_groups), True)
    return torch.where(takes_part[:, :, None], groups, -torch.inf).flatten(1)


def _best(values: Tensor, count: int) -> Tensor:
    return values.sort(dim=1, descending=True, stable=True).indices[:, :count]
