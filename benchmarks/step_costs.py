"""The bytes that a step must read and the arithmetic that it must do, whatever the kernels are."""

from kvbaton.kernels.ops import ExpertsOp, Matrix
from kvbaton.models.config import ModelConfig
from kvbaton.models.graph import Graph, num_keys_seen
from kvbaton.models.weight_bytes import WeightBytes


def weight_bytes_read(config: ModelConfig, num_tokens: int) -> float:
    """Counts the matrices of the layers and the head, as if tokens chose their experts evenly."""
    weights = WeightBytes(config, "bfloat16", is_packed=True, to_int8=False)
    total = 0.0
    for op in config.graph.ops:
        matrix = getattr(op, "weight", None)
        if not isinstance(matrix, Matrix):
            continue
        num_read = float(matrix.num_experts)
        if isinstance(op, ExpertsOp):
            num_read *= 1 - (1 - op.top_k / matrix.num_experts) ** num_tokens
        total += num_read * matrix.rows_per_expert * weights.row_bytes(matrix)
    return total


def kv_values_read(graph: Graph, length: int) -> float:
    """Counts those of one sequence."""
    return sum(
        graph.kv_layout.values_per_key(layer) * num_keys_seen(op, length)
        for layer, op in enumerate(graph.cache_ops)
    )


def state_bytes_moved(graph: Graph) -> int:
    """A step reads each sequence's recurrent state, and writes it."""
    return 2 * graph.state_layout.num_bytes if graph.state_layout else 0


def token_flops(graph: Graph, position: float) -> float:
    """Counts a token's pass through the layers, without the head."""
    total = float(graph.multiplications_per_token)
    for op in graph.cache_ops:
        total += graph.multiplications_per_key(op) * num_keys_seen(op, position)
    return 2 * total


def head_flops(graph: Graph) -> float:
    return 2 * graph.architecture.vocab_size * graph.architecture.hidden_size
