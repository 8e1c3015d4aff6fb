"""Corrects a router's wall clock by those of its workers."""

from collections import deque
from statistics import median_low

from kvbaton.protocol.record import Record

_SAMPLES_PER_WORKER = 8  # four seconds of heartbeats


class FleetClock:
    """Measures how far this router's clock is ahead of the median worker's.

    Workers serve the oldest sequence first, by a deadline that its router wrote. Routers that share
    workers take the same median, so their corrected times can be compared.
    """

    def __init__(self) -> None:
        self.skew_s = 0.0  # as of the latest `update`
        self._samples: dict[str, deque[float]] = {}  # of the skew, by worker id

    def on_heartbeat(self, worker_id: str, worker_clock: float, own_clock: float) -> None:
        samples = self._samples.setdefault(worker_id, deque(maxlen=_SAMPLES_PER_WORKER))
        samples.append(own_clock - worker_clock)

    def forget(self, worker_id: str) -> None:
        self._samples.pop(worker_id, None)

    def correct_age(self, record: Record) -> None:
        """Converts a new record's age, which is its arrival, from this router's clock."""
        arrived_at, tie_breaker = record.age
        record.age = (arrived_at - self.skew_s, tie_breaker)

    def update(self) -> None:
        """Computes `skew_s` again. It keeps its value while no worker tells its time."""
        if self._samples:
            # A heartbeat's delay only ever adds to a sample.
            self.skew_s = median_low(min(samples) for samples in self._samples.values())
