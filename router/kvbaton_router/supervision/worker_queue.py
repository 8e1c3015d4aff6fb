"""A router's view of one worker's queue, and the wait that a newcomer should expect there."""

from typing import NamedTuple

# A burst, or a queue behind one long prompt, may all start in the next step. So neither a short
# wait nor a few starts say how fast it moves.
_LEAST_STARTS = 8
_MOST_EXTRAPOLATION = 10


class _Entry(NamedTuple):
    queued_at: float
    starts_before: int


class WorkerQueue:
    """The sequences that this router has sent to a worker, and that the worker has not started.

    The estimate goes by how fast the queue has really moved, so it holds whether the worker is
    short of compute, slots or blocks, and whatever other routers send it.
    """

    def __init__(self) -> None:
        self._entries: dict[int, _Entry] = {}  # by epoch, oldest first
        self._starts = 0
        self._last_start_at = 0.0

    def __len__(self) -> int:
        return len(self._entries)

    def add(self, epoch: int, now: float) -> None:
        self._entries[epoch] = _Entry(now, self._starts)

    def discard(self, epoch: int) -> None:
        self._entries.pop(epoch, None)

    def on_start(self, epoch: int, now: float) -> None:
        if self._entries.pop(epoch, None):
            self._starts += 1
            self._last_start_at = now

    def expected_wait_s(self, now: float, num_running: int) -> float:
        head = next(iter(self._entries.values()), None)
        if head is None:
            return 0.0
        standstill_s = now - max(head.queued_at, self._last_start_at)
        starts = self._starts - head.starts_before
        if starts < _LEAST_STARTS:
            return standstill_s
        # Streams that began together end together, so each running one counts as a start to come.
        turns = min(len(self._entries) / max(starts, num_running), _MOST_EXTRAPOLATION)
        return max(standstill_s, turns * (now - head.queued_at))
