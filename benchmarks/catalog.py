"""The CPU benchmarks, one for each table of docs/performance.md, in that page's order."""

import shlex
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

# What a benchmark may need, by the name of the flag that gives it. Its module has the same flag.
NEEDS = {
    "peers": "the folder in which benchmarks/peers/install.sh has put llama.cpp and vLLM",
    "layers": "a folder for random layers of large models; missing ones are written there",
    "azure-trace": "Azure's conversation trace, a CSV",
    "mooncake-trace": "Mooncake's conversation trace, as JSON lines",
    "schemas": "a folder of JSON schemas, such as JSONSchemaBench's data",
}
_TINY = "--model={tiny}"  # the folder of a tiny random model takes the place of the braces


@dataclass(frozen=True)
class Benchmark:
    """How to run one module so that it gives one table.

    The module's own defaults are the sizes of a real run. The flags here are split as by a shell.
    """

    name: str  # also that of its table's markers
    module: str
    minutes: float  # roughly, on two idle cores with AVX-512
    quick: str  # flags for the smallest sizes
    flags: str = ""
    needs: tuple[str, ...] = ()
    stand_in: str | None = None  # flags with which a quick run does without its needs

    @property
    def time_limit_s(self) -> float:
        """Leaves room for a processor that is a few times slower."""
        return 60 * (3 * self.minutes + 5)

    def lacks(self, paths: Mapping[str, Path], *, quick: bool) -> list[str]:
        """Returns the needs for whose lack it cannot run."""
        if quick and self.stand_in is not None:
            return []
        return [need for need in self.needs if need not in paths]

    def arguments(self, paths: Mapping[str, Path], tiny_model: Path | None) -> list[str]:
        """Returns the module's arguments: for a quick run if there is a tiny model."""
        flags = shlex.split(self.flags)
        if tiny_model:
            flags += shlex.split(self.quick)
            if self.lacks(paths, quick=False):
                flags += shlex.split(self.stand_in or "")
        given = [f"--{need}={paths[need]}" for need in self.needs if need in paths]
        return [flag.format(tiny=tiny_model) for flag in flags] + given


BENCHMARKS = [
    Benchmark(
        "peers",
        "benchmarks.peers",
        minutes=11,
        needs=("peers",),
        quick="--rounds=1",
        stand_in=f"{_TINY} --workloads single prefill --systems kvbaton 'transformers float32'",
    ),
    Benchmark(
        "goodput",
        "benchmarks.peers",
        minutes=22,
        flags="--workloads=goodput --rounds=2",
        needs=("peers", "azure-trace"),
        quick="--rounds=1 --first-token-target=0.5 --seconds=5 --precision=0.5",
        stand_in=f"{_TINY} --systems kvbaton",
    ),
    Benchmark(
        "layers",
        "benchmarks.peers.layers",
        minutes=10,
        needs=("peers", "layers"),
        quick="--shrink --models=gpt-oss-20b-4-layers --rounds=1 --workloads=single",
        stand_in="--peer='transformers bfloat16'",
    ),
    Benchmark(
        "long-context",
        "benchmarks.long_context",
        minutes=1.5,
        needs=("layers",),
        quick="--shrink --contexts 1024 2560 --rounds=1",
        stand_in="",
    ),
    Benchmark("faults", "benchmarks.recovery", minutes=1.5, quick="--rounds=1 --contexts=16"),
    Benchmark(
        "resuming",
        "benchmarks.resuming",
        minutes=2,
        quick=f"{_TINY} --rounds=1 --kill-at=100 --tokens-left=4000",
    ),
    Benchmark(
        "overload",
        "benchmarks.overload",
        minutes=4,
        quick=f"{_TINY} --seconds=0.5 --peak-seconds=2",
    ),
    Benchmark(
        "short-chats", "benchmarks.fairness", minutes=1, quick="--long-tokens=300 --period=0.5"
    ),
    Benchmark(
        "tenants",
        "benchmarks.tenants",
        minutes=6,
        quick=f"{_TINY} --seconds=4 --settle-scale=0.01 --capacity=3"
        " --parts tenant priority two-routers",
    ),
    Benchmark("neighbours", "benchmarks.neighbours", minutes=0.5, quick=_TINY),
    Benchmark(
        "prefix-hits",
        "benchmarks.prefixes",
        minutes=3.5,
        needs=("mooncake-trace",),
        quick="--requests=16",
    ),
    Benchmark(
        "fleet-cache",
        "benchmarks.fleet_cache",
        minutes=3.5,
        quick="--context=272 --rounds=1 --throughput-rounds=2 --requests=1",
    ),
    Benchmark("perplexity", "benchmarks.perplexity", minutes=3, quick="--texts=1 --layouts=awq"),
    Benchmark(
        "quantized-speed",
        "benchmarks.peers.quantized",
        minutes=3,
        needs=("peers",),
        quick="--rounds=1 --workloads=single --layouts=fp8-block",
        stand_in="--llama-types",
    ),
    Benchmark("speculation", "benchmarks.speculation", minutes=0.5, quick="--rounds=1 --tokens=16"),
    Benchmark(
        "adapters", "benchmarks.adapters", minutes=2, quick=f"{_TINY} --rounds=1 --concurrency=4"
    ),
    Benchmark("ranks", "benchmarks.ranks", minutes=1, quick="--rounds=1"),
    Benchmark(
        "audits",
        "benchmarks.audits",
        minutes=2.5,
        quick=f"{_TINY} --rounds=2 --requests=4 --faults=1 --audits=1",
    ),
    Benchmark("telemetry", "benchmarks.telemetry", minutes=1.5, quick=f"{_TINY} --rounds=2"),
    Benchmark("handoff", "benchmarks.handoff", minutes=0.5, quick=f"{_TINY} --rounds=1"),
    Benchmark("schemas", "benchmarks.schemas", minutes=3, needs=("schemas",), quick="--count=3"),
    Benchmark(
        "footprint", "benchmarks.footprint", minutes=1, quick=f"{_TINY} --idle-seconds=1 --rounds=1"
    ),
    Benchmark(
        "overheads", "benchmarks.overheads", minutes=1, quick=f"{_TINY} --tokens=16 --streams=20"
    ),
    Benchmark(
        "planner",
        "benchmarks.planning",
        minutes=11,
        # The plan is for a load that lasts, and a short trial ends before its queue has grown.
        flags="--parts memory goodput --seconds=60",
        quick=f"{_TINY} --flag-sets=1 --layouts=split --step-seconds=0.1"
        " --first-token-target=0.3 --seconds=3 --precision=0.5",
    ),
]
