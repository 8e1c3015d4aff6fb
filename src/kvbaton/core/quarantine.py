"""Notices a worker that has lost too many blocks to reads that never end."""

from kvbaton.core.blocks import BlockPool
from kvbaton.core.destination import Destination
from kvbaton.core.scheduler import Scheduler

_MAX_QUARANTINED_SHARE = 0.75  # of the pool, beyond the one recurrent state that any sequence needs


class QuarantineWatchdog:
    """Says when the worker should leave, since only a restart frees the blocks of such reads."""

    def __init__(
        self,
        pool: BlockPool,
        scheduler: Scheduler,
        destination: Destination,
        state_blocks: int,
        timeout_s: float,
    ) -> None:
        self._pool = pool
        self._scheduler = scheduler
        self._destination = destination
        self._state_blocks = state_blocks
        self._timeout_s = timeout_s
        self._timer_started_at = 0.0

    def has_timed_out(self, now: float) -> bool:
        """Call at every poll. It is true once for each `timeout_s` of unbroken starvation."""
        if not self._is_starved():
            self._timer_started_at = now
            return False
        if now - self._timer_started_at < self._timeout_s:
            return False
        self._timer_started_at = now
        return True

    def _is_starved(self) -> bool:
        """Whether most of the pool is in quarantine, or some is and sequences wait in vain."""
        num_quarantined = len(self._pool.quarantined)
        if not num_quarantined:
            return False
        if num_quarantined > _MAX_QUARANTINED_SHARE * (self._pool.size - self._state_blocks):
            return True
        scheduler = self._scheduler
        if scheduler.steps_in_flight or self._destination.reading:
            return False
        if scheduler.queues.waiting or scheduler.queues.waiting_to_receive:
            return True
        return any(seq.num_tokens_to_compute for seq in scheduler.queues.running)
