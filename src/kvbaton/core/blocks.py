"""The allocator of KV blocks."""

from collections import OrderedDict
from collections.abc import Sequence

from kvbaton.core.prefix_cache import PrefixCache


class BlockPool:
    """Hands out the ids of a fixed number of KV blocks, and counts the references to each.

    A block with references is in a sequence's block table. One with none is in one of three states:

    - free: it holds nothing of use.
    - evictable: the prefix cache can still find it. It is used again only when no block is free.
    - quarantined: an abandoned read may still write to it, so it cannot be used until that ends.

    The pool never touches the KV itself. Whoever releases a block must know that no step in flight
    reads or writes it.
    """

    def __init__(self, size: int, prefix_cache: PrefixCache) -> None:
        self.size = size
        self.ref_counts: dict[int, int] = {}  # only of the blocks that have references
        self.free = list(reversed(range(size)))
        self.evictable: OrderedDict[int, None] = OrderedDict()  # least recently used first
        self.quarantined: set[int] = set()
        self._prefix_cache = prefix_cache

    @property
    def num_available(self) -> int:
        return len(self.free) + len(self.evictable)

    @property
    def num_used(self) -> int:
        """Counts the blocks that have references or are in quarantine."""
        return self.size - self.num_available

    def allocate(self, num_new: int, cached: Sequence[int] = ()) -> list[int] | None:
        """Takes a reference to each `cached` block and to `num_new` others, and returns them all.

        `cached` must come straight from the prefix cache's `find`. If too few blocks are
        available, nothing changes and the result is None.
        """
        num_revived = len([block for block in cached if block in self.evictable])
        if num_new + num_revived > self.num_available:
            return None
        for block in cached:
            self.evictable.pop(block, None)
            self.ref_counts[block] = self.ref_counts.get(block, 0) + 1
        new = [self._allocate_one() for _ in range(num_new)]
        return [*cached, *new]

    def release(self, blocks: Sequence[int], *, evict_first: bool = False) -> None:
        """Drops one reference to each block. `evict_first` says that a hit on them is unlikely."""
        # The last block is to be evicted first, since a prefix is useless without its start.
        for block in reversed(blocks):
            self.ref_counts[block] -= 1
            if self.ref_counts[block]:
                continue
            del self.ref_counts[block]
            if entry := self._prefix_cache.entries.get(block):
                self.evictable[block] = None
                self.evictable.move_to_end(block, last=not (evict_first or entry.is_spare))
            elif block not in self.quarantined:
                self.free.append(block)

    def discard(self, block: int) -> None:
        """Takes a block out of the prefix cache, unless it has references."""
        if block in self.evictable:
            self._evict(block)

    def uncache(self, block: int) -> None:
        """Takes a block out of the prefix cache, if it is there. Whoever holds it keeps it."""
        if block in self.evictable:
            self._evict(block)
        elif block in self._prefix_cache.entries:
            self._prefix_cache.evict(block)

    def requeue(self, blocks: Sequence[int], *, evict_first: bool = False) -> None:
        """Treats those of the blocks that are evictable as if they had just been released."""
        for block in blocks:
            if block in self.evictable:
                self.evictable.move_to_end(block, last=not evict_first)

    def quarantine(self, blocks: Sequence[int]) -> None:
        """Keeps blocks from being used again until `end_quarantine`. Call it before `release`."""
        self.quarantined.update(blocks)

    def end_quarantine(self, blocks: Sequence[int]) -> None:
        self.quarantined.difference_update(blocks)
        self.free.extend(block for block in blocks if block not in self.ref_counts)

    def _allocate_one(self) -> int:
        if not self.free:
            self._evict(next(iter(self.evictable)))
        block = self.free.pop()
        self.ref_counts[block] = 1
        return block

    def _evict(self, block: int) -> None:
        """The blocks of a checkpoint are always held together, and they go together."""
        for evicted in self._prefix_cache.evict(block):
            del self.evictable[evicted]
            self.free.append(evicted)
