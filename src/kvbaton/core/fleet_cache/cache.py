"""The one object through which an engine takes part in the fleet's cache."""

from kvbaton.core.actions import Outbox
from kvbaton.core.blocks import BlockPool
from kvbaton.core.config import EngineConfig
from kvbaton.core.counters import Counters
from kvbaton.core.fleet_cache.donor import Donor
from kvbaton.core.fleet_cache.holder import Holder
from kvbaton.core.fleet_cache.prefetcher import Prefetcher
from kvbaton.core.fleet_cache.save_scheduler import SaveScheduler
from kvbaton.core.prefix_cache import PrefixCache
from kvbaton.core.routers import Routers
from kvbaton.core.sequence import Sequence
from kvbaton.core.step_time import StepTimeModel
from kvbaton.core.tier_actions import Loaded
from kvbaton.core.trust import Trust
from kvbaton.protocol import fetch_messages as f


class FleetCache:
    """Passes an engine's events to the parts that fetch, lend, save and give away prefixes.

    It changes the prefix cache, and takes available blocks from the pool. Of a sequence it changes
    only whether that waits for a fetch, so a failure here costs at most a recompute.
    """

    def __init__(
        self,
        config: EngineConfig,
        pool: BlockPool,
        prefix_cache: PrefixCache,
        step_time: StepTimeModel,
        trust: Trust,
        routers: Routers,
        outbox: Outbox,
        counters: Counters,
    ) -> None:
        groups = config.cache_groups
        self.prefetcher = Prefetcher(config, pool, prefix_cache, step_time, trust, outbox, counters)
        self.peers = self.prefetcher.peers
        self._holder = Holder(pool, prefix_cache, trust, outbox, groups)
        self._donor = Donor(config.worker_id, prefix_cache, routers, outbox, groups)
        self._saves: SaveScheduler | None = None  # a worker without tiers has none
        if config.has_tiers:
            block_bytes = config.block_bytes
            self._saves = SaveScheduler(pool, prefix_cache, trust, outbox, groups, block_bytes)
        self._pool = pool
        self._outbox = outbox

    # Sequences

    def on_waiting(self, seq: Sequence, *, from_peers: bool) -> None:
        """The sequence has no blocks. Its prefix may be fetched before its turn comes."""
        self.prefetcher.add(seq, from_peers=from_peers)

    def on_preempted(self, seq: Sequence) -> None:
        """The pool is short of blocks, so the tiers are asked only at the sequence's turn."""
        self.prefetcher.add(seq, from_peers=False, may_start_early=False)

    def on_turn(self, seq: Sequence) -> bool:
        """Begins a fetch that is still due. False means that the sequence must wait for room."""
        return self.prefetcher.on_turn(seq)

    def on_started(self, seq: Sequence) -> tuple[tuple[str, int], ...]:
        """The sequence has got its blocks. Returns the tokens that each tier gave it."""
        if self._saves:
            self._saves.refresh(seq.block_table)
        return self.prefetcher.remove(seq)

    def forget(self, seq: Sequence) -> None:
        self.prefetcher.remove(seq)

    # Routers

    def on_message(self, router_id: int, message: f.FetchToWorker) -> None:
        match message:
            case f.LeasePrefix() | f.CheckLease() | f.MarkCopy():
                self._holder.on_message(router_id, message)
            case f.ReadPrefix() | f.FetchEnded():
                self.peers.on_message(router_id, message)
            case f.PrefixOffer():
                self.prefetcher.on_offer(router_id, message)
            case f.OfferPassedOn():
                self._donor.on_offer_passed_on()
            case f.OfferEnded():
                self._donor.on_offer_ended()

    def on_router_lost(self, router_id: int) -> None:
        """Its sequences must have been forgotten."""
        self.prefetcher.on_router_lost(router_id)

    # Tiers

    def on_loaded(self, load_id: int, loaded: Loaded) -> None:
        self.prefetcher.on_loaded(load_id, loaded)

    def on_copied(self) -> None:
        assert self._saves
        self._saves.on_copied()

    def on_saved(self) -> None:
        assert self._saves
        self._saves.on_saved()

    def drop_from_tiers(self, origins: list[str]) -> None:
        if self._saves:
            self._outbox.actions.distrusted += origins

    # Polls

    def advance(self, now: float) -> None:
        """Call at the start of each poll, so that deadlines pass."""
        self.prefetcher.advance(now)

    def start_copies(self, now: float, *, is_computing: bool) -> None:
        """Call once steps are planned, since those have the first claim on blocks."""
        self.prefetcher.start_early()
        if self._saves:
            self._saves.start_save(now, is_computing=is_computing)

    def may_exit(self, now: float) -> bool:
        """Call at each poll of a draining worker with no sequences."""
        is_saving = self._saves is not None and self._saves.is_busy
        return self._donor.may_exit(now, self._pool.size, is_saving=is_saving)
