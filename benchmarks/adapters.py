"""Throughput with eight LoRA adapters of rank 16 in each batch, against the base model's."""

import argparse
import itertools
import json
import re
import statistics
import sys
import tempfile
from pathlib import Path

import torch
from safetensors.torch import save_file

from benchmarks.server import DEFAULT_MODEL, Server
from kvbaton.checkpoint.files import ADAPTER_CONFIG, Checkpoint
from kvbaton.models.adapters.targets import Targets
from kvbaton.models.config import ModelConfig
from kvbaton_cli.tools.bench.load import Load, request

_NUM_ADAPTERS, _RANK = 8, 16
_TARGET = 0.85


def save_random_adapter(folder: Path, config: ModelConfig, seed: int, pattern: str = "") -> None:
    """It updates the projections outside routed experts whose names have the pattern."""
    generator = torch.Generator().manual_seed(seed)
    targets = Targets(config.graph)
    tensors = {}
    for module in filter(re.compile(pattern).search, targets.dense_modules()):
        num_outputs, num_inputs = targets.parts_by_module[module][0].module_shape
        for letter, shape in (("A", [_RANK, num_inputs]), ("B", [num_outputs, _RANK])):
            values = 0.01 * torch.randn(shape, generator=generator)
            tensors[f"base_model.model.model.{module}.lora_{letter}.weight"] = values
    folder.mkdir()
    save_file(tensors, folder / "adapter_model.safetensors")
    settings = {"peft_type": "LORA", "r": _RANK, "lora_alpha": _RANK}
    (folder / ADAPTER_CONFIG).write_text(json.dumps(settings))


def _throughput(server: Server, models: list[str], concurrency: int) -> float:
    """`kvbaton bench`'s workload `batch`, with the requests dealt out to those models."""
    names = itertools.islice(itertools.cycle(models), 2 * concurrency)
    run = Load(server.client).closed([request(128, 128, model=each) for each in names], concurrency)
    if errors := [outcome.error for outcome in run.outcomes if outcome.error]:
        raise RuntimeError(errors[0])
    return 128 * len(run.outcomes) / run.took_s


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--concurrency", type=int, nargs="+", default=[16, 32, 64])
    parser.add_argument("--modules", default="", help="a regex; by default every projection")
    arguments, flags = parser.parse_known_args()
    config = ModelConfig.read(Checkpoint.find(arguments.model))
    names = [f"adapter-{number}" for number in range(_NUM_ADAPTERS)]
    missed = False
    with tempfile.TemporaryDirectory() as folder:
        for seed, name in enumerate(names):
            save_random_adapter(Path(folder, name), config, seed, arguments.modules)
        flags += [f"--lora-modules={name}={folder}/{name}" for name in names]
        with Server(arguments.model, "--placement=adaptive", *flags) as server:
            _throughput(server, names, _NUM_ADAPTERS)
            print(f"{'streams':8}{'base':>8}{'adapters':>10}{'ratio':>7}  each round's ratio")
            for concurrency in arguments.concurrency:
                rounds = [
                    [_throughput(server, each, concurrency) for each in ([arguments.model], names)]
                    for _ in range(arguments.rounds)
                ]
                base, adapted = (statistics.median(side) for side in zip(*rounds, strict=True))
                ratios = [theirs / ours for ours, theirs in rounds]
                ratio = statistics.median(ratios)
                each = " ".join(f"{each:.2f}" for each in ratios)
                print(f"{concurrency:<8}{base:8.0f}{adapted:10.0f}{ratio:7.2f}  {each}", flush=True)
                missed = missed or ratio < _TARGET
    return missed


if __name__ == "__main__":
    sys.exit(main())
