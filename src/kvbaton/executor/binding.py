"""Turns a model's graph into one rank's operations, by putting a tensor in each symbol's place.

Nothing here knows a family. Of the operations, it knows only that ranks share the embedding and the
experts in ways of their own.
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from kvbaton.executor.adapters import AdapterStore
from kvbaton.executor.sharding import ShardedActivation, Sharder
from kvbaton.executor.weights import WeightLoader
from kvbaton.kernels.ops import CacheOp, Embedding, Matrix, Op, RmsNorm
from kvbaton.kernels.recurrent_ops import RecurrentOp
from kvbaton.models.buffers import assign_buffers
from kvbaton.models.graph import Graph, Parameter, weight_of
from kvbaton.models.symbols import (
    Activation,
    Constant,
    KvCache,
    KvScales,
    RecurrentState,
    Symbol,
    Weight,
)
from kvbaton.state_layout import page_bytes


def bind(
    graph: Graph,
    weights: WeightLoader,
    sharder: Sharder,
    pool: Tensor,
    kv_scales: Mapping[KvScales, Tensor] | None = None,
    adapters: AdapterStore | None = None,
) -> list[Op[Tensor]]:
    """Loads the weights and allocates the activations. The last operation's `out` is the logits.

    An FP8 pool needs `kv_scales`.

    An operation reads whole activations and writes its rank's columns. An all-gather follows it,
    unless another operation writes to the same activation before any reads it.
    """
    buffers = _allocate(graph, sharder)
    loaded = {parameter: _load(parameter, weights) for parameter in graph.parameters}

    def bound(operand: object) -> Any:
        match operand:
            case Activation():
                return buffers[operand].read
            case Matrix() | RmsNorm() | Weight():
                return loaded[operand]
            case Constant():
                return torch.tensor(operand.values, dtype=torch.float32)
            case KvCache():
                return graph.kv_layout.layer_of(pool, operand.layer)
            case KvScales():
                return kv_scales[operand] if kv_scales else None
            case RecurrentState():
                return _as_pages(pool)
        return operand  # a setting

    ops: list[Op[Tensor]] = []
    written_again = _written_again(graph)
    for op in graph.ops:
        if not isinstance(op.out, Activation):
            raise TypeError(f"{type(op).__name__} must write to an activation")
        out = buffers[op.out]
        if isinstance(op, Embedding):
            ops += sharder.embedding(bound(op.table), op.scale, op.out, out)
            continue
        fields = {name: bound(operand) for name, operand in vars(op).items()}
        fields["out"] = out.written
        if adapters and (lora := adapters.lora_of(op)):
            fields["lora"] = lora
        if graph.expert_parallel and "first_expert" in fields:
            fields["first_expert"] = sharder.first_expert
        if isinstance(op, CacheOp) and isinstance(op.kv_cache, KvCache):
            fields["cache_group"] = graph.kv_layout.place_of(op.kv_cache.layer).cache_group
            fields["num_cache_groups"] = graph.kv_layout.num_cache_groups
        if isinstance(op, RecurrentOp) and graph.state_layout:
            fields["state_offset"] = graph.state_layout.offset_of(graph.recurrent_ops.index(op))
            fields["state_stride"] = graph.state_layout.values_per_head
        kind: type[Op[Any]] = type(op)
        ops.append(kind(**fields))
        if op not in written_again:
            ops += out.exchange(ops[-1])
    return ops


def _as_pages(pool: Tensor) -> Tensor:
    """Returns the pool as recurrent layers see it: float32 [block, page]."""
    blocks = pool.view(len(pool), -1).view(torch.uint8)
    return blocks[:, : page_bytes(blocks.shape[1])].view(torch.float32)


def _written_again(graph: Graph) -> set[Op[Symbol]]:
    """Returns the operations whose `out` is written again before it is another's input."""
    found = set()
    unread: dict[Symbol, Op[Symbol]] = {}  # each activation that no one has read, with its writer
    for op in graph.ops:
        for name, operand in vars(op).items():
            if name != "out" and isinstance(operand, Activation):
                unread.pop(operand, None)
        if op.out in unread:
            found.add(unread[op.out])
        unread[op.out] = op
    return found


def _load(parameter: Parameter, weights: WeightLoader) -> Matrix[Tensor] | RmsNorm[Tensor] | Tensor:
    if isinstance(parameter, Matrix):
        return weights.load_matrix(parameter)
    vector = weights.load_vector(weight_of(parameter))
    return RmsNorm(vector, parameter.epsilon) if isinstance(parameter, RmsNorm) else vector


def _allocate(graph: Graph, sharder: Sharder) -> dict[Activation, ShardedActivation]:
    first_users = assign_buffers(graph)
    buffers = {first: sharder.allocate(first) for first in dict.fromkeys(first_users.values())}
    return {activation: buffers[first] for activation, first in first_users.items()}
