"""Runs workloads on several systems in alternating rounds."""

import statistics
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence

from benchmarks.in_turns import rotated
from benchmarks.peers.systems import System
from benchmarks.table import digits, progress
from kvbaton.errors import SetupError
from kvbaton_cli.tools.bench.load import Load, request
from kvbaton_cli.tools.bench.workloads import Result, prefill, require_success, single

Workload = Callable[[Load], Result]


def _short_batch(load: Load) -> Result:
    run = require_success(load.closed([request(128, 128) for _ in range(16)], 16))
    return Result(run.total("output_tokens") / run.took_s, "output tokens/s", run)


# For slow models: `batch` has 16 requests in place of 32.
SHORT: dict[str, Workload] = {"single": single, "prefill": prefill, "batch": _short_batch}


class Rounds:
    """The figures of each system on each workload.

    A failed request of kvbaton's ends the benchmark. A peer's loses only that turn, which
    `describe` then reports. A peer that has lost all its turns has the median None.
    """

    def __init__(self, systems: Sequence[System], workloads: Mapping[str, Workload]) -> None:
        self._systems = systems
        self._workloads = workloads
        self._num_rounds = 0
        self._num_failed_turns = 0
        self._figures: dict[tuple[System, str], list[float]] = defaultdict(list)

    def run_one(self) -> None:
        for name in self._workloads:
            for system in rotated(self._systems, self._num_rounds):
                self._take_turn(system, name)
        self._num_rounds += 1

    def _take_turn(self, system: System, workload: str) -> None:
        try:
            with system.running() as load:
                figure = self._workloads[workload](load).figure
        except SetupError as error:
            if not system.is_peer:
                raise
            self._num_failed_turns += 1
            progress(f"{workload}, {system.name}: {error}")
        else:
            self._figures[system, workload].append(figure)
            progress(f"{workload}, {system.name}: {digits(figure)}")

    def figures(self, system: System, workload: str) -> list[float]:
        return self._figures[system, workload]

    def median(self, system: System, workload: str) -> float | None:
        figures = self.figures(system, workload)
        return statistics.median(figures) if figures else None

    def describe(self) -> str:
        sentences = [f"Rounds: {self._num_rounds}."]
        if versions := sorted({each.version for each in self._systems if each.version}):
            sentences.append(f"Peers: {', '.join(versions)}.")
        if self._num_failed_turns:
            sentences.append(
                f"Peers' turns that failed and are left out: {self._num_failed_turns}."
            )
        return " ".join(sentences)


def figure_cell(figure: float | None) -> str:
    return "failed" if figure is None else digits(figure)


def ratio_cell(figure: float | None, divisor: float | None) -> str:
    return f"{figure / divisor:.2f}" if figure is not None and divisor else "no ratio"
