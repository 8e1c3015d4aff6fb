"""What a model's shape says about the time of a step, before any step has been measured."""

from dataclasses import replace

from kvbaton.core.step_time import Costs
from kvbaton.models.graph import Graph, num_keys_seen


def step_costs(graph: Graph, context: int, weight_bytes: int, *, gpu: bool) -> Costs:
    """Relates the cost of one key, and of a row of logits, to a token's pass through the layers."""
    architecture = graph.architecture
    per_key = 0.0
    for op in graph.cache_ops:
        # Attention matters in long sequences, where a layer with a window sees few of the keys.
        share_seen = num_keys_seen(op, context) / context
        per_key += share_seen * graph.multiplications_per_key(op)
    per_logits_row = architecture.vocab_size * architecture.hidden_size
    per_token = graph.multiplications_per_token
    costs = Costs(per_key / per_token, per_logits_row / per_token)
    if architecture.experts:
        dense_bytes = 2 * (per_token + 2 * per_logits_row)  # with the embeddings and the head
        costs = replace(costs, weights_factor=max(1.0, weight_bytes / dense_bytes))
    if graph.kv_layout.is_latent and not gpu:
        # All heads share each latent, so a CPU's decode is bound by arithmetic, as its prefill is.
        return replace(costs, decode_factor=1.0)
    return costs
