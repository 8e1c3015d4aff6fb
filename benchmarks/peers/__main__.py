"""Runs kvbaton and its peers in alternation, and measures the machine's limits between rounds."""

import argparse
import contextlib
import statistics
import sys
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from benchmarks.peers.limits import limits, measure_machine
from benchmarks.peers.rounds import Rounds, Workload, figure_cell, ratio_cell
from benchmarks.peers.systems import System
from benchmarks.provenance import vector_extensions
from benchmarks.table import Table, digits, new_parser, report
from kvbaton.checkpoint.files import Checkpoint
from kvbaton.models.config import ModelConfig
from kvbaton.targets import Targets
from kvbaton_cli.tools.bench.traces import Entry, read_trace
from kvbaton_cli.tools.bench.workloads import FIXED, goodput

_TRACE_REQUESTS = 300
_TITLES = {
    "single": "One stream (`single`)",
    "prefill": "A prompt (`prefill`)",
    "batch": "16 streams (`batch`)",
    "sampled": "With sampling (`sampled`)",
    "goodput": "Goodput, in requests/s",
}


def _usual_systems(*, for_goodput: bool) -> list[str]:
    """Returns kvbaton with no flags, and each peer in its faster type on this processor."""
    has_bfloat16 = not {"AVX512-BF16", "BF16"}.isdisjoint(vector_extensions())
    llama = "llama.cpp BF16" if has_bfloat16 else "llama.cpp F16"
    vllm = "vllm bfloat16" if has_bfloat16 else "vllm float32"
    if for_goodput:
        # A step must fit into the target between tokens. The smaller sizes did best with AVX2.
        llama_chunk, vllm_chunk = (48, 144) if has_bfloat16 else (24, 72)
        llama += f" -b {llama_chunk} -ub {llama_chunk}"
        vllm += f" --max-num-batched-tokens={vllm_chunk} --max-num-seqs=32"
    return ["kvbaton", llama, vllm]


def _goodput_search(given: argparse.Namespace) -> Workload:
    if given.azure_trace:
        entries = read_trace(given.azure_trace, _TRACE_REQUESTS, divisor=4, max_tokens=4096)
    else:
        entries = [Entry(*given.lengths)]
    targets = Targets(first_token_s=given.first_token_target)
    return partial(
        goodput, entries=entries, targets=targets, seconds=given.seconds, precision=given.precision
    )


def _speed_cell(rounds: Rounds, system: System, workload: str) -> str:
    """Goodput varies most, so its cell also has each search's figure."""
    cell = figure_cell(rounds.median(system, workload))
    figures = rounds.figures(system, workload)
    if workload == "goodput" and len(figures) > 1:
        cell += f" (searches: {', '.join(map(digits, figures))})"
    return cell


def _comparison(rounds: Rounds, systems: Sequence[System], workloads: Sequence[str]) -> Table:
    table = Table(["System", *(_TITLES[name] for name in workloads)], note=rounds.describe())
    for system in systems:
        label = "**kvbaton with no flags**" if system.name == "kvbaton" else f"`{system.name}`"
        table.add(label, *(_speed_cell(rounds, system, name) for name in workloads))
    first, *others = systems
    if peers := [system for system in others if system.is_peer]:
        cells = []
        for name in workloads:
            fastest = max(rounds.median(peer, name) or 0 for peer in peers)
            cells.append(ratio_cell(rounds.median(first, name), fastest))
        table.add(f"**{first.name} divided by the faster peer**", *cells)
    return table


def measure(given: argparse.Namespace) -> Table:
    known = FIXED | {"goodput": _goodput_search(given)}
    workloads = {name: known[name] for name in given.workloads}
    names = given.systems or _usual_systems(for_goodput=given.workloads == ["goodput"])
    config = ModelConfig.read(Checkpoint.find(given.model))
    machines = []
    with contextlib.ExitStack() as stack:
        systems = [stack.enter_context(System(name, given.model, given.peers)) for name in names]
        rounds = Rounds(systems, workloads)
        for _ in range(given.rounds):
            machines.append(measure_machine())
            rounds.run_one()

    table = _comparison(rounds, systems, list(workloads))
    if "goodput" not in workloads:
        bytes_per_s, flops = map(statistics.median, zip(*machines, strict=True))
        limit = limits(config, bytes_per_s, flops)
        shares = [(rounds.median(systems[0], name) or 0) / limit[name] for name in workloads]
        table.add(f"{names[0]}'s share of the machine's limit", *(f"{each:.0%}" for each in shares))
        table.note += f" The machine's limits: {bytes_per_s / 1e9:.0f} GB/s"
        table.note += f" and {flops / 1e9:.0f} GFLOP/s."
    return table


def main() -> int:
    parser = new_parser(__doc__)
    parser.add_argument("--peers", type=Path, help="the folder of install.sh")
    parser.add_argument("--systems", nargs="+", help="each with its flags, as in 'llama.cpp F16'")
    parser.add_argument("--workloads", nargs="+", choices=_TITLES, default=list(FIXED))
    parser.add_argument("--rounds", type=int, default=4)
    search = parser.add_argument_group("goodput")
    search.add_argument("--azure-trace", type=Path, help="its lengths are divided by 4")
    search.add_argument("--lengths", type=int, nargs=2, default=[128, 128], help="without a trace")
    search.add_argument("--first-token-target", type=float, default=Targets.first_token_s)
    search.add_argument("--seconds", type=float, default=50, help="for each rate")
    search.add_argument("--precision", type=float, default=0.1)
    given = parser.parse_args()
    return report(measure(given), given)


if __name__ == "__main__":
    sys.exit(main())
