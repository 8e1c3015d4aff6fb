"""Measurements that are compared take turns, so that a slow spell of the host hits them all."""

import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import TypeVar

from benchmarks.server import Server
from kvbaton_cli.tools.bench.load import Body, Load
from kvbaton_cli.tools.bench.workloads import require_success

_AT_A_TIME = 16

Key = TypeVar("Key")
Figure = TypeVar("Figure")


def rotated(items: Sequence[Key], round_number: int) -> list[Key]:
    """Returns the order of one round. A different item goes first in each."""
    first = round_number % len(items)
    return [*items[first:], *items[:first]]


def take_turns(
    measures: Mapping[Key, Callable[[], Figure]], rounds: int
) -> dict[Key, list[Figure]]:
    """Calls each measure once in each round, and returns its figures."""
    figures: dict[Key, list[Figure]] = {key: [] for key in measures}
    for number in range(rounds):
        for key in rotated(list(measures), number):
            figures[key].append(measures[key]())
    return figures


def ratios(numerators: Sequence[float], denominators: Sequence[float]) -> list[float]:
    """Returns the ratio within each round."""
    return [above / below for above, below in zip(numerators, denominators, strict=True)]


def throughput_ratios(
    servers: Mapping[Key, Server],
    make_bodies: Callable[[], Sequence[Body]],
    rounds: int,
    settle: Callable[[Server], object],
) -> dict[Key, list[float]]:
    """Returns each further server's throughput over the first's, in each round.

    A turn lasts until `settle` returns, so that work which outlasts the replies counts too.
    """

    def turn_s(server: Server) -> float:
        bodies = make_bodies()
        started_at = time.monotonic()
        require_success(Load(server.client).closed(bodies, _AT_A_TIME))
        settle(server)
        return time.monotonic() - started_at

    turns = {key: partial(turn_s, server) for key, server in servers.items()}
    take_turns(turns, 1)  # to warm up
    times_s = take_turns(turns, rounds)
    first, *others = servers
    return {key: ratios(times_s[first], times_s[key]) for key in others}


def mean_and_error(figures: Sequence[float]) -> str:
    """Formats the mean with its standard error, which needs at least two figures."""
    error = statistics.stdev(figures) / len(figures) ** 0.5
    return f"{statistics.mean(figures):.2f} ± {error:.2f}"
