"""Gives each entry of the prefix cache to the tiers, soon after it was cached."""

import math
from collections.abc import Iterable

from kvbaton.core.actions import Outbox
from kvbaton.core.blocks import BlockPool
from kvbaton.core.prefix_cache import CacheEntry, PrefixCache
from kvbaton.core.tier_actions import CommitSave, Save, TierEntry
from kvbaton.core.trust import Trust
from kvbaton.protocol.cache_groups import CacheGroups
from kvbaton.protocol.origins import passed_on

_MAX_BYTES = 64 << 20  # of one save, unless its first entry is larger
_MAX_ENTRIES = 1024
# A save has a fixed cost of several blocks' copies, so a busy worker gathers entries for a while.
_GATHER_S = 1.0
_GATHERED_BYTES = 16 << 20
_REFRESH_S = 60.0


class SaveScheduler:
    """Asks the tiers for one save at a time, and holds no reference to its blocks.

    So no sequence ever waits for a tier. An entry that is evicted before its turn is not saved,
    and one that is evicted during its copy is left out at the commit.
    """

    def __init__(
        self,
        pool: BlockPool,
        prefix_cache: PrefixCache,
        trust: Trust,
        outbox: Outbox,
        groups: CacheGroups,
        block_bytes: int,
    ) -> None:
        self._saving: list[CacheEntry] = []
        self._pool = pool
        self._prefix_cache = prefix_cache
        self._trust = trust
        self._outbox = outbox
        self._groups = groups
        self._block_bytes = block_bytes
        self._now = 0.0
        self._last_started_at = -math.inf

    @property
    def is_busy(self) -> bool:
        return bool(self._saving or self._prefix_cache.unsaved)

    def refresh(self, blocks: Iterable[int]) -> None:
        """Saves a hit again now and then, or a tier would drop the prefixes that are most used."""
        cache = self._prefix_cache
        for block in blocks:
            entry = cache.entries.get(block)
            if entry and (entry.saved_at is None or self._now - entry.saved_at >= _REFRESH_S):
                cache.unsaved[entry] = None

    def start_save(self, now: float, *, is_computing: bool) -> None:
        """Call at each poll. `is_computing` says that a step is in flight."""
        self._now = now
        unsaved = self._prefix_cache.unsaved
        if self._saving or not unsaved or (is_computing and self._may_gather_more()):
            return
        self._last_started_at = now
        num_bytes = 0
        for entry in unsaved:
            num_bytes += len(entry.blocks) * self._block_bytes
            if self._saving and (num_bytes > _MAX_BYTES or len(self._saving) >= _MAX_ENTRIES):
                break
            self._saving.append(entry)
        for entry in self._saving:
            del unsaved[entry]
            entry.saved_at = now
        self._outbox.actions.save = Save([self._for_tiers(entry) for entry in self._saving])

    def on_copied(self) -> None:
        cache = self._prefix_cache
        is_valid = [cache.is_unchanged(entry.blocks, entry.serial) for entry in self._saving]
        self._outbox.actions.commit_save = CommitSave(is_valid)

    def on_saved(self) -> None:
        self._saving = []

    def _may_gather_more(self) -> bool:
        # In a pool that is nearly full, entries would be evicted while they are gathered.
        has_room = self._pool.num_available > self._pool.size // 8
        has_few = len(self._prefix_cache.unsaved) * self._block_bytes < _GATHERED_BYTES
        return has_room and has_few and self._now - self._last_started_at < _GATHER_S

    def _for_tiers(self, entry: CacheEntry) -> TierEntry:
        return TierEntry(
            entry.group,
            entry.block_hash,
            entry.blocks,
            is_state=bool(self._groups[entry.group].state_blocks),
            origins=(self._trust.own_origin, *passed_on(entry.origins)),
        )
