"""Measures how long this worker takes to read a prefix from a peer."""

import statistics
from collections import deque
from typing import NamedTuple

from kvbaton.core.actions import Read

# A read takes no compute from other requests, so a wait this short costs nothing worth counting.
_FREE_S = 0.025
_NUM_SAMPLES = 9
_MIN_SAMPLES = 3
_FORGET_S = 60.0  # routers avoid slow fetches, so only forgetting gets the speed measured again
_MAX_SOURCES = 4096


class _TimedRead(NamedTuple):
    source_id: str
    num_tokens: int
    started_at: float


class ReadTime:
    """Keeps the median of the latest reads, so that a few late ones stop no fetches.

    It takes the time from `advance`.
    """

    def __init__(self) -> None:
        self._in_flight: dict[int, _TimedRead] = {}  # by id
        self._starting: dict[int, tuple[str, int]] = {}  # since the last poll
        self._ended: list[_TimedRead] = []  # likewise
        self._connected: set[str] = set()  # a peer's first read is not timed, since it connects
        self._samples: deque[float] = deque(maxlen=_NUM_SAMPLES)  # seconds for a token
        self._measured_at = 0.0

    @property
    def token_s(self) -> float:
        if len(self._samples) < _MIN_SAMPLES:
            return 0.0
        return statistics.median_low(self._samples)

    def on_start(self, read: Read, num_tokens: int) -> None:
        self._starting[read.id] = (read.source.name, num_tokens)

    def on_end(self, read_id: int, *, ok: bool) -> None:
        timed = self._in_flight.pop(read_id)
        if not ok:
            return
        if timed.source_id in self._connected:
            self._ended.append(timed)
        elif len(self._connected) < _MAX_SOURCES:
            self._connected.add(timed.source_id)
        else:
            self._connected = {timed.source_id}

    def advance(self, now: float) -> None:
        while self._starting:
            read_id, (source_id, num_tokens) = self._starting.popitem()
            self._in_flight[read_id] = _TimedRead(source_id, num_tokens, now)
        while self._ended:
            timed = self._ended.pop()
            took_s = max(0.0, now - timed.started_at - _FREE_S)
            self._samples.append(took_s / timed.num_tokens)
            self._measured_at = now
        if now - self._measured_at > _FORGET_S:
            self._samples.clear()
