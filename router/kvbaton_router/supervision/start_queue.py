"""A router's view of one worker's queue, and the wait that a newcomer should expect there."""

from typing import NamedTuple

# A burst, or a queue behind one long prompt, may all start in the next step. So neither a short
# wait nor a few starts say how fast it moves.
_MIN_STARTS = 8
_MAX_EXTRAPOLATION = 10  # times the wait of the oldest entry


class _Entry(NamedTuple):
    queued_at: float
    num_starts_before: int


class StartQueue:
    """The sequences that this router has sent to a worker, and that the worker has not started.

    The estimate goes by how fast the queue has really moved, so it holds whether the worker is
    short of compute, slots or blocks, and whatever other routers send it.
    """

    def __init__(self) -> None:
        self._entries: dict[int, _Entry] = {}  # by epoch, oldest first
        self._num_starts = 0
        self._last_start_at = 0.0

    def __len__(self) -> int:
        return len(self._entries)

    def add(self, epoch: int, now: float) -> None:
        self._entries[epoch] = _Entry(now, self._num_starts)

    def discard(self, epoch: int) -> None:
        self._entries.pop(epoch, None)

    def on_start(self, epoch: int, now: float) -> None:
        if self._entries.pop(epoch, None):
            self._num_starts += 1
            self._last_start_at = now

    def expected_wait_s(self, now: float, num_running: int) -> float:
        """Extrapolates from how many sequences have started while the oldest entry has waited."""
        head = next(iter(self._entries.values()), None)
        if head is None:
            return 0.0
        standstill_s = now - max(head.queued_at, self._last_start_at)
        num_starts = self._num_starts - head.num_starts_before
        if num_starts < _MIN_STARTS:
            return standstill_s
        # Decodes that began together end together, so each running one counts as a start to come.
        num_rounds = min(len(self._entries) / max(num_starts, num_running), _MAX_EXTRAPOLATION)
        return max(standstill_s, num_rounds * (now - head.queued_at))
