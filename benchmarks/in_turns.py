"""Compares the throughput of servers that take turns, so that a slow spell of the host hits all."""

import statistics
import time
from collections.abc import Callable, Mapping, Sequence

from benchmarks.server import Server
from kvbaton_cli.tools.bench.load import Body, Load
from kvbaton_cli.tools.bench.workloads import require_success

_AT_A_TIME = 16


def throughput_ratios(
    servers: Mapping[str, Server],
    make_bodies: Callable[[], Sequence[Body]],
    rounds: int,
    settle: Callable[[Server], object] = lambda _: None,
) -> dict[str, list[float]]:
    """Returns each server's throughput over the first's, in each round.

    A turn lasts until `settle` returns, so that work which outlasts the replies counts too.
    """
    names = list(servers)
    ratios: dict[str, list[float]] = {name: [] for name in names[1:]}
    for number in range(rounds + 1):
        bodies, took_s = make_bodies(), {}
        first = number % len(names)
        for name in names[first:] + names[:first]:
            started_at = time.monotonic()
            require_success(Load(servers[name].client).closed(bodies, _AT_A_TIME))
            settle(servers[name])
            took_s[name] = time.monotonic() - started_at
        if number:  # the first round warms up
            for name in ratios:
                ratios[name].append(took_s[names[0]] / took_s[name])
    return ratios


def describe(ratios: list[float]) -> str:
    error = statistics.stdev(ratios) / len(ratios) ** 0.5
    return f"{statistics.mean(ratios):.3f} ± {error:.3f} (mean of {len(ratios)} rounds)"
