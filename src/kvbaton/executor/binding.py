"""Turns a model's graph into one rank's operations, by putting a tensor in each symbol's place.

Nothing here knows a family. Of the operations, it knows only that ranks share the embedding in a
way of its own.
"""

import dataclasses
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from kvbaton.executor.sharding import ShardedActivation, Sharder
from kvbaton.executor.weights import WeightLoader
from kvbaton.kernels.ops import Embedding, Matrix, Op, RmsNorm
from kvbaton.models.graph import Graph, Parameter, activations_of, weight_of
from kvbaton.models.symbols import Activation, Constant, KvCache, KvScales, Symbol, Weight


def bind(
    graph: Graph,
    weights: WeightLoader,
    sharder: Sharder,
    pool: Tensor,
    kv_scales: Mapping[KvScales, Tensor] | None = None,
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
                return buffers[operand].whole
            case Matrix() | RmsNorm() | Weight():
                return loaded[operand]
            case Constant():
                return torch.tensor(operand.values, dtype=torch.float32)
            case KvCache():
                return graph.kv_layout.layer_of(pool, operand.layer)
            case KvScales():
                return kv_scales[operand] if kv_scales else None
        return operand  # a setting

    ops: list[Op[Tensor]] = []
    written_again = _written_again(graph)
    for op in graph.ops:
        if not isinstance(op.out, Activation):
            raise TypeError(f"{type(op).__name__} must write to an activation")
        out = buffers[op.out]
        if isinstance(op, Embedding):
            ops += sharder.embedding(bound(op.table), op.out, out)
            continue
        fields = {name: bound(operand) for name, operand in vars(op).items()}
        fields["out"] = out.own
        kind: type[Op[Any]] = type(op)
        ops.append(kind(**fields))
        if op not in written_again:
            ops += out.all_gather
    return ops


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
    """After an activation's last use, its buffers serve the next one that is just like it.

    So all layers share one set of buffers.
    """
    last_user = {activation: op for op in graph.ops for activation in activations_of(op)}
    buffers: dict[Activation, ShardedActivation] = {}
    unused: dict[object, list[ShardedActivation]] = defaultdict(list)  # by the activations' fields
    for op in graph.ops:
        activations = dict.fromkeys(activations_of(op))
        for activation in activations:
            if activation not in buffers:
                alike = unused[dataclasses.astuple(activation)]
                buffers[activation] = alike.pop() if alike else sharder.allocate(activation)
        for activation in activations:
            if last_user[activation] is op:
                unused[dataclasses.astuple(activation)].append(buffers[activation])
    return buffers
