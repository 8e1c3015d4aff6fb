"""Drops the KV that an audit has put in doubt."""

from kvbaton.core.blocks import BlockPool
from kvbaton.core.fleet_cache.prefetcher import Prefetcher
from kvbaton.core.prefix_cache import Origins, PrefixCache
from kvbaton.core.scheduler import Scheduler
from kvbaton.protocol.messages import Distrust

_FAULTS_TO_LEAVE = 2


class DistrustedKv:
    """Carries out Distrust. The worker at fault loses all KV, and any other what came from it.

    That includes the KV of running sequences, which are computed again. So it waits until no step
    is in flight, and the engine must plan none while `is_waiting`.
    """

    def __init__(
        self,
        own_id: str,
        scheduler: Scheduler,
        pool: BlockPool,
        prefix_cache: PrefixCache,
        prefetcher: Prefetcher,
    ) -> None:
        self.num_own_faults = 0
        self._worker_ids: set[str] = set()
        self._own_id = own_id
        self._scheduler = scheduler
        self._pool = pool
        self._prefix_cache = prefix_cache
        self._prefetcher = prefetcher

    @property
    def is_waiting(self) -> bool:
        return bool(self._worker_ids)

    @property
    def must_leave(self) -> bool:
        """Whether this worker has erred again, after it had lost its cache."""
        return self.num_own_faults >= _FAULTS_TO_LEAVE

    def add(self, distrust: Distrust) -> None:
        self._worker_ids.add(distrust.worker_id)
        if distrust.worker_id == self._own_id:
            # Several audits, and several routers, may find the same fault.
            self.num_own_faults = max(self.num_own_faults, distrust.num_faults)

    def drop(self) -> list[str]:
        """Does so if it can yet, and returns the ids of the workers whose KV has gone."""
        if not self._worker_ids or self._scheduler.steps_in_flight:
            return []
        self._prefetcher.discard_fetches()
        for seq in list(self._scheduler.queues.running):
            if self._is_in_doubt(seq.origins):
                self._scheduler.evict(seq)
        for block, entry in list(self._prefix_cache.entries.items()):
            if self._is_in_doubt(entry.origins):
                self._pool.uncache(block)
        worker_ids, self._worker_ids = self._worker_ids, set()
        return sorted(worker_ids)

    def _is_in_doubt(self, origins: Origins) -> bool:
        return self._own_id in self._worker_ids or not self._worker_ids.isdisjoint(origins)
