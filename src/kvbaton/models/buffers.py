"""Which of a graph's activations share a buffer, and how many bytes a rank's buffers take."""

import dataclasses
from collections import defaultdict

from kvbaton.kernels.ops import ExpertsOp, Matrix
from kvbaton.kernels.recurrent_ops import LinearAttention
from kvbaton.models.graph import Graph, activations_of
from kvbaton.models.shard import Shard
from kvbaton.models.symbols import Activation, Split

_FLOAT_BYTES = 4
_STATE_HEAD_SPARE = 32  # floats beside the results of each state head's convolution


def assign_buffers(graph: Graph) -> dict[Activation, Activation]:
    """Maps each activation to the first one that has its buffer.

    After an activation's last use, its buffer serves the next one that is just like it. So all
    layers share one set of buffers.
    """
    last_user = {activation: op for op in graph.ops for activation in activations_of(op)}
    buffers: dict[Activation, Activation] = {}
    unused: dict[object, list[Activation]] = defaultdict(list)  # by the activations' fields
    for op in graph.ops:
        activations = dict.fromkeys(activations_of(op))
        for activation in activations:
            if activation not in buffers:
                alike = unused[dataclasses.astuple(activation)]
                buffers[activation] = alike.pop() if alike else activation
        for activation in activations:
            if last_user[activation] is op:
                unused[dataclasses.astuple(activation)].append(buffers[activation])
    return buffers


def is_exchanged(activation: Activation, shard: Shard) -> bool:
    """Whether the ranks exchange it. A rank then has one buffer to write and another to read."""
    is_replicated = all(run.split is Split.NONE for run in activation.columns)
    return shard.ranks > 1 and not activation.stays_on_rank and not is_replicated


def bytes_per_token(graph: Graph, shard: Shard, *, gpu: bool) -> int:
    """Counts one rank's buffers and its kernels' scratch space, but not the logits."""
    total = _scratch_bytes(graph)
    exchanged = [0]
    for activation in set(assign_buffers(graph).values()):
        if activation.logits_only:
            continue
        value_bytes = 2 if gpu and activation.is_operand else _FLOAT_BYTES
        column_bytes = activation.rows_per_token * value_bytes
        parts = [shard.part_of(run, graph.architecture) for run in activation.columns]
        total += sum(map(len, parts)) * column_bytes
        if is_exchanged(activation, shard):
            exchanged.append(activation.width * column_bytes)
    total += sum(exchanged)
    if shard.ranks > 1:
        # The collectives have one pair of buffers, whose largest use may be for the embeddings.
        embeddings = graph.architecture.hidden_size * _FLOAT_BYTES
        total += max(embeddings * shard.ranks, *exchanged) * (shard.ranks + 1) // shard.ranks
    if not gpu:
        total += 2 * sum(exchanged) // shard.ranks  # its share of the memory that ranks share
    return total


def _scratch_bytes(graph: Graph) -> int:
    """Estimates the kernels' copy of the widest operand, with the experts' unsummed results."""
    most = 0
    for op in graph.ops:
        matrix = getattr(op, "weight", None)
        if isinstance(matrix, Matrix) and isinstance(op, ExpertsOp):
            most = max(most, op.top_k * (matrix.num_inputs + matrix.num_outputs))
        elif isinstance(matrix, Matrix):
            most = max(most, matrix.num_experts * matrix.num_inputs)
        elif isinstance(op, LinearAttention):
            per_head = op.head.num_channels + _STATE_HEAD_SPARE
            most = max(most, graph.architecture.num_state_heads * per_head)
    return most * _FLOAT_BYTES * 5 // 4  # a buffer that grows keeps a quarter to spare
