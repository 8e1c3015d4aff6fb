"""Drops the KV that an audit has put in doubt."""

from kvbaton.core.blocks import BlockPool
from kvbaton.core.fleet_cache.cache import FleetCache
from kvbaton.core.prefix_cache import PrefixCache
from kvbaton.core.scheduler import Scheduler
from kvbaton.core.trust import Trust
from kvbaton.protocol.origins import Origins


class DistrustedKv:
    """The worker at fault loses all of its KV, and any other worker what came from that one.

    That includes the KV of running sequences, which are computed again. So it waits until no step
    is in flight, and the engine must plan none while `Trust.undropped` has an origin.
    """

    def __init__(
        self,
        trust: Trust,
        scheduler: Scheduler,
        pool: BlockPool,
        prefix_cache: PrefixCache,
        fleet_cache: FleetCache,
    ) -> None:
        self._trust = trust
        self._scheduler = scheduler
        self._pool = pool
        self._prefix_cache = prefix_cache
        self._fleet_cache = fleet_cache

    def drop(self) -> None:
        """Call at each poll. It does nothing unless an origin is undropped and no step runs."""
        if not self._trust.undropped or self._scheduler.steps_in_flight:
            return
        if self._trust.own_origin in self._trust.undropped:
            self._fleet_cache.prefetcher.discard_fetches()
        for seq in list(self._scheduler.queues.running):
            if self._is_in_doubt(seq.origins):
                self._scheduler.evict(seq)
        for block, entry in list(self._prefix_cache.entries.items()):
            if self._is_in_doubt(entry.origins):
                self._pool.uncache(block)
        self._fleet_cache.drop_from_tiers(self._trust.on_dropped())

    def _is_in_doubt(self, origins: Origins) -> bool:
        undropped = self._trust.undropped
        return self._trust.own_origin in undropped or not undropped.isdisjoint(origins)
