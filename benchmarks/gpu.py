"""Steps on a GPU, against the card's measured limits, `--numerics fast` and transformers.

With `--fp8`, FP8 checkpoints are compared with the same model in bfloat16 instead.
"""

import argparse
import dataclasses
import gc
import random
import statistics
import sys
import time
from collections.abc import Callable
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import torch

from benchmarks.quantizers import FP8_LAYOUTS
from benchmarks.random_models import (
    FEW_LAYERS,
    SHAPES,
    checkpoint,
    fp8_checkpoint,
    published_checkpoint,
)
from benchmarks.server import Server
from benchmarks.step_costs import (
    head_flops,
    kv_values_read,
    state_bytes_moved,
    token_flops,
    weight_bytes_read,
)
from kvbaton.checkpoint.files import Checkpoint
from kvbaton.core.plan import Chunk, ChunkState, NewSequence, Plan
from kvbaton.executor.loading import Model, load_model
from kvbaton.models.config import ModelConfig
from kvbaton.models.graph import Graph
from kvbaton.models.memory_plan import MemoryPlan, plan_memory
from kvbaton.models.options import ModelOptions
from kvbaton.protocol.record import BLOCK_TOKENS, Sampling, blocks_for
from kvbaton_cli.tools.bench.load import Load
from kvbaton_cli.tools.bench.workloads import FIXED, batch

_POOL_TOKENS = 80_000
_STEPS = 24
_STRINGS = {"json": {"type": "array", "items": {"type": "string"}, "minItems": 200}}
SERVED = FIXED | {"schema": partial(batch, ignore_eos=False, structured_outputs=_STRINGS)}


class Case(NamedTuple):
    sequences: int
    context: int  # tokens before the step
    tokens: int = 1  # of each sequence in the step
    temperature: float = 0.0
    repetition_penalty: float = 1.0

    def __str__(self) -> str:
        if self.tokens > 1:
            return f"prefill {self.tokens:,}"
        name = f"decode {self.sequences} at {self.context:,}"
        if self.repetition_penalty != 1:
            return f"{name}, penalty"
        return f"{name}, top-p" if self.temperature else name

    def bytes_moved(self, config: ModelConfig, plan: MemoryPlan) -> float:
        kv_values = self.sequences * kv_values_read(config.graph, self.context + self.tokens)
        kv_bytes = kv_values * (1 if plan.kv_dtype == "fp8" else 2)
        state_bytes = self.sequences * state_bytes_moved(config.graph)
        return weight_bytes_read(config, self.sequences * self.tokens) + kv_bytes + state_bytes

    def operations(self, graph: Graph) -> float:
        per_token = token_flops(graph, self.context + self.tokens / 2)
        return self.sequences * (self.tokens * per_token + head_flops(graph))


CASES = [
    Case(1, 128),
    Case(1, 128, temperature=0.8),
    Case(1, 32000),
    Case(16, 1024),
    Case(64, 1024),
    Case(64, 1024, repetition_penalty=1.05),
    Case(256, 256),
    Case(256, 256, temperature=0.8),
    Case(1, 0, 512),
    Case(1, 0, 4096),
]


def _seconds(work: Callable[[], object], repeats: int) -> float:
    torch.cuda.synchronize()
    started = time.perf_counter()
    for _ in range(repeats):
        work()
    torch.cuda.synchronize()
    return (time.perf_counter() - started) / repeats


def limits() -> tuple[float, float]:
    """Bytes/s of a large copy, and operations/s of a large bfloat16 product: the best of each."""
    a, b = torch.randn(2, 1 << 28, device="cuda")
    x, y = torch.randn(2, 8192, 8192, device="cuda", dtype=torch.bfloat16)
    copy_s = min(_seconds(lambda: b.copy_(a), 10) for _ in range(5))
    product_s = min(_seconds(lambda: x @ y.T, 10) for _ in range(5))
    return 2 * a.nbytes / copy_s, 2 * 8192**3 / product_s


def load(
    folder: Path, *, exact: bool = True, fp8_activations: bool = False, kv_dtype: str = "auto"
) -> Model:
    from kvbaton.kernels.cuda.backend import CudaBackend
    from kvbaton.kernels.cuda.device import Device

    files = Checkpoint(folder)
    config = ModelConfig.read(files)
    options = ModelOptions(kv_cache_tokens=_POOL_TOKENS, kv_dtype=kv_dtype)
    state_blocks = plan_memory(config, options, 1 << 40, gpu=True).state_blocks
    room_for_states = max(case.sequences for case in CASES) * state_blocks * BLOCK_TOKENS
    options = dataclasses.replace(options, kv_cache_tokens=_POOL_TOKENS + room_for_states)
    plan = plan_memory(config, options, 1 << 40, gpu=True)
    backend = CudaBackend(Device(0), exact=exact, fp8_activations=fp8_activations)
    model = load_model(files, config, plan, backend)
    # Zeros would draw less power, and run faster than real keys. torch cannot draw FP8 numbers.
    for blocks in model.cache.split(256):
        blocks.copy_(torch.randn_like(blocks, dtype=torch.float16))
    return model


def step_s(model: Model, case: Case) -> float:
    """With the host's work and the sampler, each step started before the last has ended."""
    steps = _STEPS if case.tokens == 1 else 4
    length, ids = case.context + case.tokens, range(case.sequences)
    size = blocks_for(length + steps) * model.runner.num_cache_groups
    plan = model.memory_plan
    free_blocks = iter(random.sample(range(plan.blocks), plan.blocks))
    tables = [list(islice(free_blocks, size)) for _ in ids]
    states: list[ChunkState | None] = [None] * case.sequences
    if plan.state_blocks:
        states = [ChunkState(list(islice(free_blocks, plan.state_blocks))) for _ in ids]
    sampling = Sampling(
        steps, temperature=case.temperature, top_p=0.95, repetition_penalty=case.repetition_penalty
    )
    new_sequences = [
        NewSequence(i, random.choices(range(30000), k=length), length, sampling) for i in ids
    ]
    finish, ends = model.runner.start(Plan([], new_sequences, [])), []
    for step in range(steps):
        start = case.context + step if case.tokens == 1 else 0
        chunks = [Chunk(i, start, case.tokens, tables[i], True, state=states[i]) for i in ids]
        finish, earlier = model.runner.start(Plan([], [], chunks)), finish
        earlier()
        ends.append(time.perf_counter())
    finish()
    mean_s = (time.perf_counter() - ends[1]) / (steps - 1)
    model.runner.step(Plan(list(ids), [], []))
    return mean_s


@torch.inference_mode()
def transformers_step_s(model: Any, case: Case) -> float:
    """Its default attention and cache, with no sampler."""
    draw = partial(torch.randint, 30000, device="cuda")
    step = partial(model, draw((case.sequences, case.tokens)), logits_to_keep=1)
    if case.context:
        cache = model(draw((case.sequences, case.context)), logits_to_keep=1).past_key_values
        step = partial(step, past_key_values=cache)
    # cuDNN's attention plans anew for every length, which would be most of the time.
    backends = torch.nn.attention.SDPBackend
    with torch.nn.attention.sdpa_kernel([backends.FLASH_ATTENTION, backends.EFFICIENT_ATTENTION]):
        return min(_seconds(step, 2) for _ in range(4))


def median_step_times(models: list[Model]) -> dict[Case, list[float]]:
    """Returns each model's seconds. The models take turns, so that the card's heat favours none."""
    times = {}
    for case in CASES:
        rounds = [[step_s(model, case) for model in models] for _ in range(3)]
        times[case] = [statistics.median(side) for side in zip(*rounds, strict=True)]
    return times


def compare_steps(folder: Path, bandwidth: float, arithmetic: float) -> None:
    from transformers import AutoModelForCausalLM

    models = [load(folder), load(folder, exact=False)]
    config, plan = models[0].config, models[0].memory_plan
    times = median_step_times(models)
    del models
    _free_memory()
    peer = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16).cuda()
    print(f"{folder.name:28}step ms  tokens/s  bandwidth  arithmetic  of fast  of transformers")
    for case, (exact_s, fast_s) in times.items():
        uses_sampler = case.temperature or case.repetition_penalty != 1
        of_peer = "" if uses_sampler else f"{transformers_step_s(peer, case) / exact_s:.2f}"
        print(
            f"{case!s:28}{1e3 * exact_s:7.2f}{case.sequences * case.tokens / exact_s:10,.0f}"
            f"{case.bytes_moved(config, plan) / exact_s / bandwidth:11.0%}"
            f"{case.operations(config.graph) / exact_s / arithmetic:12.0%}"
            f"{fast_s / exact_s:9.2f}{of_peer:>17}",
            flush=True,
        )


def compare_fp8_steps(source: Path, layout: str, bandwidth: float) -> None:
    """The figures are for FP8 weights, activations and KV. Each ratio gives up one more."""
    folder = fp8_checkpoint(source, layout)
    model = load(folder, fp8_activations=True, kv_dtype="fp8")
    others = [load(folder, fp8_activations=True), load(folder), load(source)]
    print(f"{folder.name}, {model.backend.description}")
    print(f"{'':28}step ms  tokens/s  bandwidth  of 16-bit KV  of weight-only  of bfloat16")
    times = median_step_times([model, *others])
    for case, (own_s, wide_kv_s, weight_only_s, bfloat16_s) in times.items():
        num_bytes = case.bytes_moved(model.config, model.memory_plan)
        print(
            f"{case!s:28}{1e3 * own_s:7.2f}{case.sequences * case.tokens / own_s:10,.0f}"
            f"{num_bytes / own_s / bandwidth:11.0%}{wide_kv_s / own_s:14.2f}"
            f"{weight_only_s / own_s:16.2f}{bfloat16_s / own_s:13.2f}",
            flush=True,
        )


def measure_flagship_steps(folder: Path, bandwidth: float, arithmetic: float) -> None:
    """The checkpoint is in its published format. It has FP8 activations if its weights are FP8."""
    model = load(folder, fp8_activations=True)
    print(f"{folder.name}, {model.backend.description}")
    print(f"{'':28}step ms  tokens/s  bandwidth  arithmetic")
    for case, (took_s,) in median_step_times([model]).items():
        print(
            f"{case!s:28}{1e3 * took_s:7.2f}{case.sequences * case.tokens / took_s:10,.0f}"
            f"{case.bytes_moved(model.config, model.memory_plan) / took_s / bandwidth:11.0%}"
            f"{case.operations(model.config.graph) / took_s / arithmetic:12.0%}",
            flush=True,
        )


def measure_served(folder: Path) -> None:
    with Server(folder, "--device=cuda", "--mixed=1") as server:
        load = Load(server.client)
        rates = {name: [run(load).figure for _ in range(3)] for name, run in SERVED.items()}
    each = ", ".join(f"{name} {statistics.median(rate):,.0f}" for name, rate in rates.items())
    print(f"served over HTTP, tokens/s: {each}")
    print(f"ready in {server.ready_s:.0f} s, with the kernels already compiled\n", flush=True)


def _free_memory() -> None:
    gc.collect()
    torch.cuda.empty_cache()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="for the random checkpoints, 29 GB")
    parser.add_argument("--models", nargs="+", choices=SHAPES, default=list(SHAPES))
    parser.add_argument("--fp8", choices=FP8_LAYOUTS, help="the layout; it needs 16 GB more")
    parser.add_argument("--flagships", nargs="+", choices=FEW_LAYERS, help="instead of --models")
    arguments = parser.parse_args()
    torch.set_num_threads(1)  # as in a worker
    bandwidth, arithmetic = limits()
    card = torch.cuda.get_device_name()
    print(f"{card}: {bandwidth / 1e12:.2f} TB/s, {arithmetic / 1e12:.0f} TFLOP/s in bfloat16\n")
    if arguments.flagships:
        for name in arguments.flagships:
            folder = published_checkpoint(name, arguments.folder)
            measure_flagship_steps(folder, bandwidth, arithmetic)
            _free_memory()
        return 0
    for name in arguments.models:
        folder = checkpoint(name, arguments.folder)
        if arguments.fp8:
            compare_fp8_steps(folder, arguments.fp8, bandwidth)
            _free_memory()
        else:
            compare_steps(folder, bandwidth, arithmetic)
            _free_memory()
            measure_served(folder)
    return 0


if __name__ == "__main__":
    sys.exit(main())
