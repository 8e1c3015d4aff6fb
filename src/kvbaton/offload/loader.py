"""Finds prefixes in a rank's tiers, and copies them into its pool."""

import asyncio
import math
import time
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future
from functools import partial
from itertools import islice, takewhile
from typing import NamedTuple

from kvbaton.core.tier_actions import Loaded, TierEntry
from kvbaton.offload.disk_tier import DiskTier, HeadRanges
from kvbaton.offload.entries import Content, Key
from kvbaton.offload.host_tier import HostTier
from kvbaton.offload.stats import Cause
from kvbaton.offload.storage import Storage
from kvbaton.offload.threads import Threads, ends_in_time
from kvbaton.protocol.prefix_query import PrefixQuery, Tier
from kvbaton.protocol.record import BLOCK_TOKENS

PATIENCE_S = 1.0  # how far the disk may fall behind the time that computing would have taken
REST_S = 10.0  # for which loads then skip it
_BATCH_BYTES = 4 << 20
_BATCH_ENTRIES = 64
_BATCHES_AHEAD = 3
_MAX_LOADS = 4  # at once; others wait for their turn
_DISK_THREADS = 4  # for lookups, and as many for reads


class _Batch(NamedTuple):
    entries: list[TierEntry]
    from_host: list[Content | None]  # for each entry
    from_disk: Future[list[Content]] | None  # for the others, up to the first miss


class _Hit(NamedTuple):
    entry: TierEntry
    content: Content
    tier: Tier


class _Lookup:
    """One search of both tiers. It runs on a disk thread, and the event loop watches it."""

    def __init__(self, query: PrefixQuery, host: HostTier, disk: DiskTier | None) -> None:
        self.num_found = 0
        self.is_abandoned = False
        self._query = query
        self._host = host
        self._disk = disk
        self._ranges: HeadRanges = {}

    def run(self) -> int:
        if self._disk:
            self._ranges = self._disk.list_head_ranges()
        return self._query.longest_hit(self._count_entries)

    def _count_entries(self, group: int, start: int, stop: int) -> int:
        is_state = bool(self._query.groups[group].state_blocks)
        for index in range(start, stop):
            if not self._has(Key(group, self._query.hashes[index], is_state)):
                return index - start
            self.num_found += 1
        return stop - start

    def _has(self, key: Key) -> bool:
        if self.is_abandoned:
            return False
        if key in self._host:
            return True
        return self._disk is not None and self._disk.seems_to_have(key, self._ranges)


class Loader:
    """Runs one rank's lookups and loads. Only the event loop may call it.

    The threads "disk-lookup" and "disk-read" touch only the disk and buffers of their own, so they
    can be abandoned. The thread "tier-load" copies those buffers into the pool, and never touches
    the disk. So every call ends even if the disk hangs, and writes nothing afterwards.
    """

    def __init__(self, storage: Storage) -> None:
        self._storage = storage
        num_disk_threads = _DISK_THREADS if storage.disk else 0
        self._lookups = Threads("disk-lookup", num_disk_threads)
        self._readers = Threads("disk-read", num_disk_threads)
        self._copier = Threads("tier-load", 1)
        self._turns = asyncio.Semaphore(_MAX_LOADS)
        self._rest_until = -math.inf

    async def find(self, query: PrefixQuery, token_s: float) -> int:
        """Returns the length in blocks of the longest hit that this rank seems to have, or 0."""
        end_in_host = _Lookup(query, self._storage.host, None).run()
        disk = self._usable_disk()
        if not disk or end_in_host == len(query.hashes):
            return end_in_host
        lookup = _Lookup(query, self._storage.host, disk)
        job = self._lookups.submit(lookup.run)
        due_at = time.monotonic() + PATIENCE_S
        entry_s = token_s * BLOCK_TOKENS / len(query.groups)
        if await ends_in_time(job, lambda: due_at + lookup.num_found * entry_s):
            return job.result()
        lookup.is_abandoned = True
        self._lookups.cancel(job)
        self._rest()
        return end_in_host

    async def load(self, entries: list[TierEntry], compute_s: float) -> Loaded:
        """Loads entries until the first miss. `compute_s` is the time that all of them would save.

        The result's `end` is not set.
        """
        async with self._turns:
            ahead: deque[_Batch] = deque()
            try:
                return await self._load(entries, compute_s, ahead)
            finally:
                for batch in ahead:
                    if batch.from_disk:
                        self._readers.cancel(batch.from_disk)

    async def _load(
        self, entries: list[TierEntry], compute_s: float, ahead: deque[_Batch]
    ) -> Loaded:
        started_at = time.monotonic()
        due_at = started_at + PATIENCE_S
        total_bytes = sum(map(self._size, entries))
        tiers: list[Tier] = []
        origins: set[str] = set()
        batches = map(self._start_batch, self._split(entries))
        while True:
            ahead.extend(islice(batches, _BATCHES_AHEAD - len(ahead)))
            if not ahead:
                break
            hits = await self._wait_for(ahead[0], due_at)
            copy_began_at = time.monotonic()
            num_intact = await self._copier.run(partial(self._copy_to_pool, hits))
            due_at += time.monotonic() - copy_began_at  # that was not the disk's time
            for hit in hits[:num_intact]:
                tiers.append(hit.tier)
                origins |= hit.content.origins
                due_at += compute_s * len(hit.content.data) / total_bytes
                if hit.tier is Tier.DISK:
                    self._storage.host.put(Key.of(hit.entry), hit.content, started_at)
            if num_intact < len(hits):
                self._drop_from_host(entries[len(tiers) :])
            if num_intact < len(ahead.popleft().entries):
                break
        for entry in reversed(entries[: len(tiers)]):  # so that a prefix is evicted from its end
            self._storage.host.get(Key.of(entry))
        return Loaded(tiers=tuple(tiers), origins=frozenset(origins))

    def _split(self, entries: list[TierEntry]) -> Iterator[list[TierEntry]]:
        batch: list[TierEntry] = []
        num_bytes = 0
        for entry in entries:
            batch.append(entry)
            num_bytes += self._size(entry)
            if num_bytes >= _BATCH_BYTES or len(batch) == _BATCH_ENTRIES:
                yield batch
                batch, num_bytes = [], 0
        if batch:
            yield batch

    def _start_batch(self, entries: list[TierEntry]) -> _Batch:
        keys = [Key.of(entry) for entry in entries]
        from_host = [self._storage.host.get(key) for key in keys]
        lacking = [key for key in keys if key not in self._storage.host]
        disk = self._usable_disk()
        from_disk = self._readers.submit(partial(disk.read, lacking)) if disk and lacking else None
        return _Batch(entries, from_host, from_disk)

    async def _wait_for(self, batch: _Batch, due_at: float) -> list[_Hit]:
        """Returns the batch's entries before the first miss."""
        from_disk: deque[Content] = deque()
        if batch.from_disk:
            if await ends_in_time(batch.from_disk, lambda: due_at):
                from_disk.extend(batch.from_disk.result())
            else:
                self._readers.cancel(batch.from_disk)
                self._rest()
        hits = []
        for entry, content in zip(batch.entries, batch.from_host, strict=True):
            if content:
                hits.append(_Hit(entry, content, Tier.HOST))
            elif from_disk:
                hits.append(_Hit(entry, from_disk.popleft(), Tier.DISK))
            else:
                break
        return hits

    def _copy_to_pool(self, hits: list[_Hit]) -> int:
        """Returns how many were intact. The disk's threads have verified what they read."""
        intact = list(takewhile(lambda hit: hit.tier is Tier.DISK or hit.content.is_intact(), hits))
        entries = [hit.entry for hit in intact]
        self._storage.pool.write(entries, [hit.content.data for hit in intact])
        return len(intact)

    def _drop_from_host(self, entries: list[TierEntry]) -> None:
        """The first is damaged and the others may be, so the recompute is to replace them all."""
        self._storage.stats.report(Cause.CORRUPT, "an entry in host memory has been altered")
        for entry in entries:
            self._storage.host.discard(Key.of(entry))

    def _usable_disk(self) -> DiskTier | None:
        if not self._storage.disk or time.monotonic() < self._rest_until:
            return None
        if self._lookups.are_stuck(PATIENCE_S) or self._readers.are_stuck(PATIENCE_S):
            return None
        return self._storage.disk

    def _rest(self) -> None:
        self._rest_until = time.monotonic() + REST_S
        what = f"the disk is slower than computing, so loads skip it for {REST_S:g} s"
        self._storage.stats.report(Cause.SLOW, what)

    def _size(self, entry: TierEntry) -> int:
        return self._storage.parts.of(is_state=entry.is_state).num_bytes
