"""Circuit breakers for KV transfers: one for each pair of a source and a destination."""

from dataclasses import dataclass

from kvbaton_router.supervision.counters import Counters
from kvbaton_router.supervision.state import Worker

_FAILURES_TO_OPEN = 3  # in a row; one read that hangs is enough, since it pauses a stream for long
_FIRST_PROBE_PERIOD_S = 2.0
_MAX_PROBE_PERIOD_S = 30.0

_Pair = tuple[str, str]  # the ids of a source and a destination


@dataclass(slots=True)
class _OpenBreaker:
    probe_at: float
    probe_period_s: float = _FIRST_PROBE_PERIOD_S


class Breakers:
    """Knows the pairs of workers between which KV does not arrive.

    While a pair's breaker is open, no stream waits for a read between the two. Now and then one
    sequence probes the pair: its source goes on with it until the destination has read a block.
    One successful read closes the breaker.
    """

    def __init__(self, counters: Counters) -> None:
        self._counters = counters
        self._num_failures: dict[_Pair, int] = {}
        self._open: dict[_Pair, _OpenBreaker] = {}

    @property
    def open_pairs(self) -> list[_Pair]:
        return list(self._open)

    def is_open(self, source: Worker, destination: Worker) -> bool:
        return _pair(source, destination) in self._open

    def allows_probe(self, source: Worker, destination: Worker, now: float) -> bool:
        """A closed breaker allows any transfer, and so a probe too."""
        breaker = self._open.get(_pair(source, destination))
        return breaker is None or now >= breaker.probe_at

    def on_probe(self, source: Worker, destination: Worker, now: float) -> None:
        """Puts off the next probe of a breaker, which must be open."""
        breaker = self._open[_pair(source, destination)]
        breaker.probe_period_s = min(2 * breaker.probe_period_s, _MAX_PROBE_PERIOD_S)
        breaker.probe_at = now + breaker.probe_period_s

    def on_success(self, source: Worker, destination: Worker) -> None:
        self._close(_pair(source, destination))

    def on_failure(self, source: Worker, destination: Worker, now: float) -> None:
        pair = _pair(source, destination)
        self._num_failures[pair] = self._num_failures.get(pair, 0) + 1
        if self._num_failures[pair] >= _FAILURES_TO_OPEN:
            self.trip(source, destination, now)

    def trip(self, source: Worker, destination: Worker, now: float) -> None:
        if not self.is_open(source, destination):
            self._open[_pair(source, destination)] = _OpenBreaker(now + _FIRST_PROBE_PERIOD_S)
            self._counters.transfer_breaker_trips += 1

    def forget(self, worker_id: str) -> None:
        for pair in [*self._num_failures, *self._open]:
            if worker_id in pair:
                self._close(pair)

    def _close(self, pair: _Pair) -> None:
        self._num_failures.pop(pair, None)
        self._open.pop(pair, None)


def _pair(source: Worker, destination: Worker) -> _Pair:
    return source.hello.id, destination.hello.id
