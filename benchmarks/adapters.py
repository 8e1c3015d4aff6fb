"""Throughput with eight LoRA adapters of rank 16 in each batch, against the base model's.

Other flags go to `serve`.
"""

import itertools
import json
import re
import statistics
import sys
import tempfile
from functools import partial
from pathlib import Path

import torch
from safetensors.torch import save_file

from benchmarks.in_turns import ratios, take_turns
from benchmarks.server import Server
from benchmarks.table import Table, new_parser, report
from kvbaton.checkpoint.files import ADAPTER_CONFIG, Checkpoint
from kvbaton.models.adapters.targets import Targets
from kvbaton.models.config import ModelConfig
from kvbaton_cli.tools.bench.load import Load, request
from kvbaton_cli.tools.bench.workloads import require_success

_NUM_ADAPTERS, _RANK = 8, 16
_TARGET = 0.85
_PATTERN_TITLES = {"": "All", "[qv]_proj": "`q_proj` and `v_proj`, as peft does by default"}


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
    bodies = [request(128, 128, model=name) for name in names]
    run = require_success(Load(server.client).closed(bodies, concurrency))
    return run.total("output_tokens") / run.took_s


def _share_of_base(
    server: Server, base: str, adapters: list[str], concurrency: int, rounds: int
) -> float:
    turns = {
        "base": partial(_throughput, server, [base], concurrency),
        "adapters": partial(_throughput, server, adapters, concurrency),
    }
    rates = take_turns(turns, rounds)
    return statistics.median(ratios(rates["adapters"], rates["base"]))


def main() -> int:
    parser = new_parser(__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--concurrency", type=int, nargs="+", default=[16])
    parser.add_argument(
        "--modules", nargs="+", default=list(_PATTERN_TITLES), help="regexes; '' is all projections"
    )
    given, flags = parser.parse_known_args()
    config = ModelConfig.read(Checkpoint.find(given.model))
    names = [f"adapter-{number}" for number in range(_NUM_ADAPTERS)]
    columns = ["Streams", "Throughput, divided by the base model's", "Target"]
    table = Table(["Projections that the adapters update", *columns])
    for pattern in given.modules:
        title = _PATTERN_TITLES.get(pattern, f"`{pattern}`")
        with tempfile.TemporaryDirectory() as folder:
            for seed, name in enumerate(names):
                save_random_adapter(Path(folder, name), config, seed, pattern)
            modules = [f"--lora-modules={name}={folder}/{name}" for name in names]
            with Server(given.model, "--placement=adaptive", *modules, *flags) as server:
                _throughput(server, names, _NUM_ADAPTERS)  # so that the workers load them
                for streams in given.concurrency:
                    share = _share_of_base(server, given.model, names, streams, given.rounds)
                    cells = (title, streams, f"{share:.2f}", f"At least {_TARGET}")
                    table.add(*cells, met=share >= _TARGET)
    return report(table, given)


if __name__ == "__main__":
    sys.exit(main())
