"""The fastest that each workload could run on this machine, by its bandwidth and its arithmetic."""

import os
import subprocess
import tempfile
from pathlib import Path

from kvbaton import host
from kvbaton.models.graph import Graph


def measure_machine() -> tuple[float, float]:
    """Returns bytes/s and FLOP/s. torch's own product reaches half of that on some processors."""
    with tempfile.TemporaryDirectory() as folder:
        source, program = Path(__file__).with_suffix(".c"), Path(folder) / "limits"
        compiler = ["cc", "-O2", "-march=native", "-fopenmp", str(source), "-o", str(program)]
        subprocess.run(compiler, check=True)
        environment = os.environ | {"OMP_NUM_THREADS": str(host.cores())}
        bytes_per_s, flops = map(float, subprocess.check_output([program], env=environment).split())
    return bytes_per_s, flops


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
