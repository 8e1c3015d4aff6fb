"""Runs kvbaton and its peers in alternation, and measures the machine's limits between rounds."""

import argparse
import contextlib
import statistics
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from pathlib import Path

from benchmarks.peers.limits import limits, measure_machine
from benchmarks.peers.systems import System
from benchmarks.server import DEFAULT_MODEL
from kvbaton.checkpoint.files import Checkpoint
from kvbaton.errors import SetupError
from kvbaton.models.config import ModelConfig
from kvbaton.targets import Targets
from kvbaton_cli.tools.bench.load import Load, request
from kvbaton_cli.tools.bench.traces import Entry, read_trace
from kvbaton_cli.tools.bench.workloads import FIXED, Result, goodput, require_success

_SYSTEMS = [
    "kvbaton",
    "kvbaton --mixed=1",
    "llama.cpp F16",
    "llama.cpp BF16",
    "vllm bfloat16",
    "vllm float32",
]
_REQUESTS = 300
_LIMIT = "the machine's limit"


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peers", type=Path, required=True, help="the folder of install.sh")
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--peer-model", help="the 16-bit original, if peers cannot run --model")
    parser.add_argument("--systems", nargs="+", default=_SYSTEMS, help="each with its flags")
    parser.add_argument("--workloads", nargs="+", choices=[*FIXED, "goodput"], default=list(FIXED))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument(
        "--short", action="store_true", help="for slow peers: 16 requests in batch, less warm-up"
    )
    parser.add_argument("--trace", type=Path, help="for goodput; its lengths are divided by 4")
    parser.add_argument("--lengths", type=int, nargs=2, default=[128, 128], help="without a trace")
    parser.add_argument("--seconds", type=float, default=60, help="that goodput tries each rate")
    parser.add_argument("--precision", type=float, default=0.05)
    return parser.parse_args()


def main() -> None:
    given = _arguments()
    entries = [Entry(*given.lengths)] * _REQUESTS
    entries = read_trace(given.trace, _REQUESTS, 4, 4096) if given.trace else entries
    search = partial(
        goodput,
        entries=entries,
        targets=Targets(),
        seconds=given.seconds,
        precision=given.precision,
    )
    workloads: dict[str, Callable[[Load], Result]] = FIXED | {"goodput": search}
    if given.short:
        workloads["batch"] = _short_batch
    config = ModelConfig.read(Checkpoint.find(given.model))
    figures: dict[tuple[str, str], list[float]] = defaultdict(list)
    with contextlib.ExitStack() as stack:
        systems = [
            stack.enter_context(contextlib.closing(_start(name, given))) for name in given.systems
        ]
        for _ in range(given.rounds):
            bytes_per_s, flops = measure_machine()
            print(f"{bytes_per_s / 1e9:.1f} GB/s, {flops / 1e9:.0f} GFLOP/s", flush=True)
            for name, limit in limits(config, bytes_per_s, flops).items():
                figures[_LIMIT, name].append(limit)
            for name, system in ((name, each) for name in given.workloads for each in systems):
                try:
                    with system.running() as load:
                        figures[system.name, name].append(figure := workloads[name](load).figure)
                    print(f"  {name}, {system.name}: {figure:.2f}", flush=True)
                except SetupError as error:
                    print(f"  {name}, {system.name}: {error}", flush=True)
    _report(figures, [*given.systems, _LIMIT], given.workloads)


def _short_batch(load: Load) -> Result:
    run = require_success(load.closed([request(128, 128) for _ in range(16)], 16))
    return Result(run.total("output_tokens") / run.took_s, "output tokens/s", run)


def _start(name: str, given: argparse.Namespace) -> System:
    is_peer = not name.startswith("kvbaton")
    model = given.peer_model if is_peer and given.peer_model else given.model
    return System(name, model, given.peers, warm_up_tokens=16 if given.short else 128)


def _report(
    figures: dict[tuple[str, str], list[float]], rows: list[str], columns: list[str]
) -> None:
    print(f"\nMedians, and the ratio of `{rows[0]}` to each")
    width = max(map(len, rows))
    print(" " * width + "".join(f"{name:>18}" for name in columns))
    for row in rows:
        cells = []
        for name in columns:
            ours, theirs = (statistics.median(figures[r, name] or [0]) for r in (rows[0], row))
            cells.append(f"{theirs:11.2f} {ours / theirs:5.2f}x" if theirs else f"{'none':>18}")
        print(row.ljust(width) + "".join(cells))


if __name__ == "__main__":
    main()
