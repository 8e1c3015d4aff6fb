"""The fastest that each workload could run on this machine, by its bandwidth and its arithmetic."""

import os
import subprocess
import tempfile
from pathlib import Path

from benchmarks.step_costs import (
    head_flops,
    kv_values_read,
    state_bytes_moved,
    token_flops,
    weight_bytes_read,
)
from kvbaton import host
from kvbaton.models.config import ModelConfig


def measure_machine() -> tuple[float, float]:
    """Returns bytes/s and FLOP/s. torch's own product reaches half of that on some processors."""
    with tempfile.TemporaryDirectory() as folder:
        source, program = Path(__file__).with_suffix(".c"), Path(folder) / "limits"
        compiler = ["cc", "-O2", "-march=native", "-fopenmp", str(source), "-o", str(program)]
        subprocess.run(compiler, check=True)
        environment = os.environ | {"OMP_NUM_THREADS": str(host.cores())}
        bytes_per_s, flops = map(float, subprocess.check_output([program], env=environment).split())
    return bytes_per_s, flops


def limits(config: ModelConfig, bytes_per_s: float, flops: float) -> dict[str, float]:
    """For the checkpoint's own format and 16-bit KV, in each workload's own unit."""
    graph = config.graph
    # Each output token of a batch has one of the prompt too.
    batch = flops / (2 * token_flops(graph, 128) + head_flops(graph))
    cache_bytes = 2 * kv_values_read(graph, 192) + state_bytes_moved(graph)
    return {
        "single": bytes_per_s / (weight_bytes_read(config, 1) + cache_bytes),
        "prefill": flops / token_flops(graph, 512),
        "batch": batch,
        "sampled": batch,
    }
