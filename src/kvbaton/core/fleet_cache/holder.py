"""The holder's half of a fetch: it names cached blocks, and later says whether they stayed."""

from functools import partial

from kvbaton.core.actions import Outbox
from kvbaton.core.blocks import BlockPool
from kvbaton.core.prefix_cache import CacheEntry, PrefixCache
from kvbaton.core.trust import Trust
from kvbaton.protocol import fetch_messages as f
from kvbaton.protocol.cache_groups import CacheGroups, all_are_full
from kvbaton.protocol.origins import stated_by

# With this many hits, a prefix is worth its room on every worker that has it.
_POPULAR_HITS = 4


class Holder:
    """Lets peers read the prefix cache. That takes no slot, no block and no step.

    A lease takes no reference and leaves no state here, so a fetcher that dies or hangs costs the
    holder nothing. The cache's serial shows afterwards whether a block was evicted meanwhile.

    Two copies of every prefix would halve the fleet's cache. So one that a peer has too becomes
    *spare*, and is evicted first. That is only done for models whose groups are all full, since
    a copy of any other prefix has just one window or state.
    """

    def __init__(
        self,
        pool: BlockPool,
        prefix_cache: PrefixCache,
        trust: Trust,
        outbox: Outbox,
        groups: CacheGroups,
    ) -> None:
        self._pool = pool
        self._prefix_cache = prefix_cache
        self._trust = trust
        self._outbox = outbox
        self._groups = groups

    def on_message(
        self, router_id: int, message: f.LeasePrefix | f.CheckLease | f.MarkCopy
    ) -> None:
        match message:
            case f.LeasePrefix():
                self._outbox.send(router_id, self._lease(message))
            case f.CheckLease(fetch_id, blocks, serial):
                has_held = self._prefix_cache.is_unchanged(blocks, serial)
                self._outbox.send(router_id, f.LeaseChecked(fetch_id, has_held))
                if has_held:
                    entries = [self._prefix_cache.entries[block] for block in blocks]
                    self._mark(entries, is_spare=True)
            case f.MarkCopy(block_hash, is_spare):
                self._mark(self._entries_up_to(block_hash), is_spare=is_spare)

    def _lease(self, message: f.LeasePrefix) -> f.PrefixLease:
        cache, query = self._prefix_cache, message.query
        if len(query.groups) != len(self._groups):
            return f.PrefixLease(message.fetch_id)
        end = query.longest_hit(partial(cache.count_entries, query.hashes))
        if not end:
            return f.PrefixLease(message.fetch_id)
        blocks = cache.blocks_at(query.hashes, query.places(end))
        self._pool.requeue(blocks[::-1])  # so that they are likely to outlast the read
        origins = stated_by(self._trust.own_origin, cache.origins_of(blocks))
        return f.PrefixLease(message.fetch_id, end, blocks, cache.serial, origins)

    def _entries_up_to(self, block_hash: bytes) -> list[CacheEntry]:
        """Returns a prefix's entries, from its start or its last gap on."""
        entries = []
        while last := self._prefix_cache.find_entry(0, block_hash):
            entries.append(last)
            block_hash = last.parent_hash
        return entries[::-1]

    def _mark(self, entries: list[CacheEntry], *, is_spare: bool) -> None:
        """Either way, the last of them will be evicted before the first."""
        if not all_are_full(self._groups):
            return
        for entry in entries if is_spare else reversed(entries):
            entry.is_spare = is_spare and entry.num_hits < _POPULAR_HITS
            self._pool.requeue(entry.blocks, evict_first=entry.is_spare)
