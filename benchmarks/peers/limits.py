"""The fastest that each workload could run on this machine, by its bandwidth and its arithmetic."""

import time
from collections.abc import Callable
from functools import partial

import torch
from torch.nn.functional import linear

from kvbaton import host
from kvbaton.models.graph import Graph

_SIDE = 2048


def measure_machine() -> tuple[float, float]:
    """Bytes/s in a large tensor's sum, and FLOP/s in a float32 product."""
    torch.set_num_threads(host.cores())
    large, square = torch.ones(1 << 27), torch.ones(_SIDE, _SIDE)
    # The default product is MKL's, which reaches under half of oneDNN's speed on AMD's processors.
    blocked = square.to_mkldnn()
    product_s = min(_best_s(partial(linear, each, each)) for each in (square, blocked))
    return large.nbytes / _best_s(large.sum), 2 * _SIDE**3 / product_s


def limits(graph: Graph, bytes_per_s: float, flops: float) -> dict[str, float]:
    """For 16-bit weights, in each workload's own unit."""
    sizes = graph.architecture
    row = 2 * graph.multiplications_per_token
    logits = 2 * sizes.vocab_size * sizes.hidden_size
    key = 4 * sizes.num_hidden_layers * sizes.num_attention_heads * sizes.head_dim
    batch = flops / (2 * (row + 128 * key) + logits)  # each output token has one of the prompt too
    return {
        "single": bytes_per_s / (row + logits + 2 * 192 * graph.kv_layout.values_per_token),
        "prefill": flops / (row + 512 * key),
        "batch": batch,
        "sampled": batch,
    }


def _best_s(work: Callable[[], object]) -> float:
    times = []
    for _ in range(5):
        started = time.perf_counter()
        work()
        times.append(time.perf_counter() - started)
    return min(times)
