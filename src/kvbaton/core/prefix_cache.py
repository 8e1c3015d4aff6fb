"""Finds full KV blocks again by their tokens, and notes what routers should hear of that."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import partial

from kvbaton.protocol.cache_groups import ONE_FULL_GROUP, CacheGroups
from kvbaton.protocol.origins import NO_ORIGINS, Origins
from kvbaton.protocol.prefix_query import EntryPlace, longest_hit
from kvbaton.protocol.prefixes import PREFIX_KEY_BLOCKS, prefix_key


@dataclass(eq=False, slots=True)
class CacheEntry:
    """One group's block of KV, or a checkpoint of a recurrent state."""

    group: int
    block_hash: bytes
    blocks: list[int]
    parent_hash: bytes  # of the block before it; empty for the first
    origins: Origins  # of the KV that went into it, apart from this worker's own
    serial: int  # higher than that of any entry that was cached before it
    used_serial: int  # the cache's serial at its latest hit
    num_hits: int = 0
    is_spare: bool = False  # another worker keeps it too, so it is the first to be evicted
    saved_at: float | None = None  # when it was last given to the tiers, or taken from them


class PrefixCache:
    """An index from block hashes to the blocks that hold their KV, for each cache group.

    A prefix is a *hit* if a sequence can go on from its end. That takes all of its blocks in each
    full group, but only the last window's blocks in a window group. In a state group it takes a
    checkpoint at that very position, which has the hash of the prefix's last block.

    It holds no reference to a block. The BlockPool decides how long a cached block lives, and calls
    `evict` before it uses one again.
    """

    def __init__(self, groups: CacheGroups = ONE_FULL_GROUP) -> None:
        self.entries: dict[int, CacheEntry] = {}  # by each of their blocks
        self.serial = 0  # rises with each entry and each hit
        self.unsaved: dict[CacheEntry, None] = {}  # those that the tiers should get, in order
        # The keys that routers are told about, each with the blocks whose eviction withdraws it.
        self.prefix_keys: dict[int, list[int]] = {}
        self._groups = groups
        self._by_hash: list[dict[bytes, CacheEntry]] = [{} for _ in groups]  # for each group
        self._keys_by_block: dict[int, set[int]] = {}
        self._cache_events: dict[int, bool] = {}

    def match(self, hashes: Sequence[bytes], groups: CacheGroups) -> int:
        """Returns the length in blocks of the longest hit, for a sequence with these groups."""
        return longest_hit(groups, len(hashes), partial(self.count_entries, hashes))

    def match_full_groups(self, hashes: Sequence[bytes], groups: CacheGroups) -> int:
        """Returns what `match` would if no window or checkpoint were missing."""
        num_blocks = len(hashes)
        for number, group in enumerate(groups):
            if group.keeps_all_blocks:
                num_blocks = len(self.find(number, hashes[:num_blocks]))
        return num_blocks

    def count_entries(
        self, hashes: Sequence[bytes], group_number: int, start: int, end: int
    ) -> int:
        """Counts a group's entries in that range of block indices, up to the first gap."""
        return len(self.find(group_number, hashes[start:end]))

    def find(self, group_number: int, hashes: Sequence[bytes]) -> list[int]:
        """Returns a group's blocks up to the first hash that it lacks. It takes no references."""
        by_hash = self._by_hash[group_number]
        blocks = []
        for block_hash in hashes:
            entry = by_hash.get(block_hash)
            if entry is None:
                break
            blocks.append(entry.blocks[0])
        return blocks

    def find_entry(self, group_number: int, block_hash: bytes) -> CacheEntry | None:
        return self._by_hash[group_number].get(block_hash)

    def blocks_at(self, hashes: Sequence[bytes], places: Iterable[EntryPlace]) -> list[int]:
        """Returns the blocks of those entries of a prefix, all of which must be cached."""
        entries = (self._by_hash[group][hashes[index]] for group, index in places)
        return [block for entry in entries for block in entry.blocks]

    def find_checkpoint(self, block_hash: bytes) -> list[int]:
        """Returns the blocks of the state at the end of that block, if any, with no references."""
        entry = self._by_hash[-1].get(block_hash)
        return entry.blocks if entry else []

    def add(
        self,
        group_number: int,
        blocks: list[int],
        hashes: Sequence[bytes],
        index: int,
        origins: Origins = NO_ORIGINS,
        *,
        is_worth_saving: bool = True,
    ) -> None:
        """Lets `match` and `find` find the entry at that block index of a prefix.

        Its KV must be whole, and computed here, committed by a peer or checked by a tier. Nothing
        may write to it again. If the cache has that entry already, the earlier one stays.
        """
        block_hash = hashes[index]
        if block_hash in self._by_hash[group_number]:
            return
        self.serial += 1
        parent_hash = hashes[index - 1] if index else b""
        entry = CacheEntry(
            group_number, block_hash, blocks, parent_hash, origins, self.serial, self.serial
        )
        self._by_hash[group_number][block_hash] = entry
        for block in blocks:
            self.entries[block] = entry
        if is_worth_saving:
            self.unsaved[entry] = None

    def count_hit(self, blocks: Iterable[int]) -> None:
        """A sequence has begun with these cached blocks."""
        self.serial += 1
        for entry in {self.entries[block] for block in blocks}:
            entry.num_hits += 1
            entry.used_serial = self.serial
            entry.is_spare = False

    def origins_of(self, blocks: Iterable[int]) -> Origins:
        return NO_ORIGINS.union(*{self.entries[block].origins for block in blocks})

    def is_unchanged(self, blocks: Iterable[int], since_serial: int) -> bool:
        """Whether the blocks have been cached, without a break, since the cache had that serial."""
        entries = map(self.entries.get, blocks)
        return all(entry and entry.serial <= since_serial for entry in entries)

    def announce(self, hashes: Sequence[bytes], num_blocks: int) -> None:
        """Tells routers of the prefix with that many blocks, if it has a key and looks like a hit.

        Blocks are evicted in runs, so it watches only each group's last block and a window's first.
        """
        if num_blocks % PREFIX_KEY_BLOCKS:
            return
        last = num_blocks - 1
        key = prefix_key(hashes[last])
        if key in self.prefix_keys:
            return
        watched = []
        for by_hash, group in zip(self._by_hash, self._groups, strict=True):
            first = group.first_live_block(num_blocks) if group.window else last
            for index in sorted({min(first, last), last}):
                if hashes[index] not in by_hash:
                    return
                watched.append(by_hash[hashes[index]].blocks[0])
        self.prefix_keys[key] = watched
        self._cache_events[key] = True
        for block in watched:
            self._keys_by_block.setdefault(block, set()).add(key)

    def evict(self, block: int) -> list[int]:
        """Returns the blocks that are no longer cached: this one, or all of its checkpoint."""
        entry = self.entries[block]
        del self._by_hash[entry.group][entry.block_hash]
        self.unsaved.pop(entry, None)
        for evicted in entry.blocks:
            del self.entries[evicted]
        for key in list(self._keys_by_block.get(entry.blocks[0], ())):
            self._withdraw(key)
        return entry.blocks

    def take_cache_events(self) -> dict[int, bool]:
        """Returns the prefix keys that changed since the last call, and whether each is cached."""
        events, self._cache_events = self._cache_events, {}
        return events

    def _withdraw(self, key: int) -> None:
        self._cache_events[key] = False
        for block in self.prefix_keys.pop(key):
            self._keys_by_block[block].remove(key)
            if not self._keys_by_block[block]:
                del self._keys_by_block[block]
