"""Circuit breakers for KV transfers: one for each pair of a source and a destination."""

from dataclasses import dataclass

from kvbaton_router.supervision.state import Counters

_FAILURES_TO_OPEN = 3  # in a row; one read that hangs is enough, since it pauses a stream for long
_FIRST_PROBE_S = 2.0
_LONGEST_PROBE_S = 30.0


@dataclass(slots=True)
class _Open:
    probe_at: float
    probe_period_s: float = _FIRST_PROBE_S


class Breakers:
    """Knows the pairs of workers between which KV does not arrive.

    While a pair's breaker is open, no stream waits for a read between the two. Now and then one
    sequence probes the pair: its source goes on with it until the destination has read a block.
    One successful read closes the breaker. Workers are named by their ids.
    """

    def __init__(self, counters: Counters) -> None:
        self._counters = counters
        self._failures: dict[tuple[str, str], int] = {}
        self._open: dict[tuple[str, str], _Open] = {}

    @property
    def open_pairs(self) -> list[tuple[str, str]]:
        return list(self._open)

    def is_open(self, source: str, destination: str) -> bool:
        return (source, destination) in self._open

    def allows_probe(self, source: str, destination: str, now: float) -> bool:
        """A closed breaker allows any transfer, and so a probe too."""
        breaker = self._open.get((source, destination))
        return breaker is None or now >= breaker.probe_at

    def on_probe(self, source: str, destination: str, now: float) -> None:
        breaker = self._open[source, destination]
        breaker.probe_period_s = min(2 * breaker.probe_period_s, _LONGEST_PROBE_S)
        breaker.probe_at = now + breaker.probe_period_s

    def on_success(self, source: str, destination: str) -> None:
        self._failures.pop((source, destination), None)
        self._open.pop((source, destination), None)

    def on_failure(self, source: str, destination: str, now: float) -> None:
        pair = (source, destination)
        self._failures[pair] = self._failures.get(pair, 0) + 1
        if self._failures[pair] >= _FAILURES_TO_OPEN:
            self.trip(*pair, now)

    def trip(self, source: str, destination: str, now: float) -> None:
        if not self.is_open(source, destination):
            self._open[source, destination] = _Open(now + _FIRST_PROBE_S)
            self._counters.transfer_breaker_trips += 1

    def forget(self, worker: str) -> None:
        for pair in [pair for pair in (*self._failures, *self._open) if worker in pair]:
            self.on_success(*pair)
