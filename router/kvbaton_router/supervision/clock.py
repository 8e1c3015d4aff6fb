"""Corrects a router's wall clock by those of its workers."""

from collections import deque
from statistics import median_low

_SAMPLES = 8  # of each worker: four seconds of heartbeats


class FleetClock:
    """Measures how far this router's clock is ahead of the median worker's.

    Workers serve the oldest sequence first, by a time that its router wrote. Routers that share
    workers take the same median, so their corrected times can be compared.
    """

    def __init__(self) -> None:
        self._leads: dict[str, deque[float]] = {}  # by worker id

    def on_heartbeat(self, worker_id: str, worker_clock: float, own_clock: float) -> None:
        samples = self._leads.setdefault(worker_id, deque(maxlen=_SAMPLES))
        samples.append(own_clock - worker_clock)

    def forget(self, worker_id: str) -> None:
        self._leads.pop(worker_id, None)

    def skew_s(self) -> float | None:
        """None while no worker has told its time."""
        # A heartbeat's delay only ever adds to a sample.
        leads = [min(samples) for samples in self._leads.values()]
        return median_low(leads) if leads else None
