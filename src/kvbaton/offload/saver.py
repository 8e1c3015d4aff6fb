"""Copies entries out of a rank's pool, and puts the valid copies into its tiers."""

import time
from collections.abc import Callable, Coroutine
from concurrent.futures import Future
from functools import partial
from typing import Any, NamedTuple, TypeVar

from kvbaton.core.tier_actions import TierEntry
from kvbaton.offload.entries import Content, Key, checksum_of
from kvbaton.offload.stats import Cause
from kvbaton.offload.storage import Storage
from kvbaton.offload.threads import Threads, ends_in_time

Result = TypeVar("Result")

PATIENCE_S = 2.0  # how long each half of a save waits for the disk


class _Copy(NamedTuple):
    key: Key
    content: Content
    for_disk: bool


class Saver:
    """Runs one rank's saves, one at a time: `copy`, and then `commit`. It is for the event loop.

    The thread "tier-save" reads the pool, and "disk-write" touches only the disk. When that one is
    late with a job, the save ends without it, and later saves leave the disk out until it is done.
    So memory holds at most two saves, and a hung disk stops neither the host tier nor a drain.
    """

    def __init__(self, storage: Storage, *, writes_kv: bool) -> None:
        """Without `writes_kv`, another rank writes the same KV heads to the same disk."""
        self._storage = storage
        self._writes_kv = writes_kv
        self._copier = Threads("tier-save", 1)
        self._writer = Threads("disk-write", 1 if storage.disk else 0)
        self._disk_job: Future[Any] | None = None
        self._copies: dict[int, _Copy] = {}  # by index in the save
        # When the engine asked for the save, on the monotonic clock and in Unix time.
        self._began_at = 0.0
        self._written_at = 0.0

    def copy(self, entries: list[TierEntry]) -> Coroutine[Any, Any, None]:
        """The save counts as made at this call, so any later distrust covers it."""
        self._began_at = time.monotonic()
        self._written_at = time.time()
        return self._copy(entries)

    async def commit(self, is_valid: list[bool]) -> None:
        copies = [copy for index, copy in self._copies.items() if is_valid[index]]
        self._copies = {}
        host = self._storage.host
        for key, content, _ in reversed(copies):  # so that a prefix is evicted from its end
            if key not in host and host.put(key, content, self._began_at):
                self._storage.stats.count_saved(len(content.data))
        for_disk = [(copy.key, copy.content) for copy in copies if copy.for_disk]
        if self._storage.disk and for_disk:
            await self._on_disk(partial(self._storage.disk.write, for_disk, self._written_at))

    async def _copy(self, entries: list[TierEntry]) -> None:
        keys = [Key.of(entry) for entry in entries]
        for_disk = await self._find_lacking_on_disk(keys)
        for_host = {key for key in reversed(keys) if self._host_lacks(key)}
        wanted = [index for index, key in enumerate(keys) if key in for_host or key in for_disk]
        if not wanted:
            return
        contents = await self._copier.run(partial(self._read, [entries[i] for i in wanted]))
        for index, content in zip(wanted, contents, strict=True):
            self._copies[index] = _Copy(keys[index], content, keys[index] in for_disk)

    async def _find_lacking_on_disk(self, keys: list[Key]) -> set[Key]:
        disk = self._storage.disk
        own_keys = [key for key in keys if key.is_state or self._writes_kv]
        if not (disk and own_keys):
            return set()
        return await self._on_disk(partial(disk.find_lacking, own_keys)) or set()

    def _host_lacks(self, key: Key) -> bool:
        """Marks an entry that it has as recently used."""
        num_bytes = self._storage.parts.of(is_state=key.is_state).num_bytes
        return self._storage.host.has_room_for(num_bytes) and not self._storage.host.get(key)

    def _read(self, entries: list[TierEntry]) -> list[Content]:
        shared = {each.origins: frozenset(each.origins) for each in entries}
        return [
            Content(data, checksum_of(data), shared[entry.origins])
            for entry, data in zip(entries, self._storage.pool.read(entries), strict=True)
        ]

    async def _on_disk(self, work: Callable[[], Result]) -> Result | None:
        """Returns None if the disk is late, with this job or with an earlier one."""
        stats = self._storage.stats
        if self._disk_job and not self._disk_job.done():
            stats.report(Cause.SLOW, "the disk is still busy, so a save leaves it out")
            return None
        job = self._writer.submit(work)
        self._disk_job = job
        if await ends_in_time(job, partial(self._deadline, time.monotonic())):
            return job.result()
        stats.report(Cause.SLOW, f"the disk has taken over {PATIENCE_S:g} s for a save")
        return None

    def _deadline(self, submitted_at: float) -> float:
        """A long sweep is worth waiting for, unless that would hold up a host tier."""
        assert self._storage.disk
        if self._storage.host.max_bytes:
            return submitted_at + PATIENCE_S
        return max(submitted_at, self._storage.disk.quota.sweep_progressed_at) + PATIENCE_S
