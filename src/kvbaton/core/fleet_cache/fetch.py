"""One attempt to get more of a prefix, and the blocks that are set aside for it."""

from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass

from msgspec.structs import replace

from kvbaton.core.blocks import BlockPool
from kvbaton.core.prefix_cache import PrefixCache
from kvbaton.core.tier_actions import Load, TierEntry
from kvbaton.protocol.cache_groups import CacheGroups
from kvbaton.protocol.origins import Origins
from kvbaton.protocol.prefix_query import PrefixQuery


def query_for(
    prefix_cache: PrefixCache, hashes: list[bytes], groups: CacheGroups, max_blocks: int
) -> PrefixQuery | None:
    """Asks for as much as fits in `max_blocks`. None means that nothing could lengthen the hit."""
    has_full_group = groups[0].keeps_all_blocks
    start = prefix_cache.match_full_groups(hashes, groups) if has_full_group else 0
    query = PrefixQuery(hashes, groups, start, prefix_cache.match(hashes, groups))
    end = len(hashes)
    if blocks_for_hit(query, end) > max_blocks:
        ends = range(1, end)
        end = bisect_right(ends, max_blocks, key=lambda each: blocks_for_hit(query, each))
    end = replace(query, hashes=hashes[:end]).longest_hit(_has_all)
    return replace(query, hashes=hashes[:end], start=min(start, end)) if end else None


def blocks_for_hit(query: PrefixQuery, end: int) -> int:
    """Counts the most blocks that a hit of up to that length needs, beyond the asker's."""
    num_blocks = 0
    for group in query.groups:
        if group.keeps_all_blocks:
            num_blocks += max(0, end - query.start)
        else:
            num_blocks += group.state_blocks or end - group.first_live_block(end)
    return num_blocks


def _has_all(group_number: int, start: int, end: int) -> int:
    return end - start


@dataclass(eq=False, slots=True)
class Fetch:
    """Holds references to new blocks, and to the cached ones that those would add to.

    Its `load` says which entry goes into which block, whether a tier or a peer fills them.
    """

    load: Load
    cached_blocks: list[int]
    is_discarded: bool = False  # whatever it brings may be in doubt

    @classmethod
    def allocate(
        cls,
        pool: BlockPool,
        prefix_cache: PrefixCache,
        query: PrefixQuery,
        *,
        fetch_id: int,
        token_s: float,
    ) -> "Fetch | None":
        """Returns None if too few blocks are available. It preempts nothing."""
        own = PrefixQuery(query.hashes, query.groups)
        places = [each for each in own.places(query.start) if _is_full(query, each.group)]
        if query.num_hits:
            places += [
                each for each in own.places(query.num_hits) if not _is_full(query, each.group)
            ]
        cached = prefix_cache.blocks_at(query.hashes, places)
        blocks = pool.allocate(blocks_for_hit(query, len(query.hashes)), cached)
        if blocks is None:
            return None
        for block in cached:
            prefix_cache.entries[block].is_spare = False
        return cls(Load(fetch_id, query, blocks[len(cached) :], token_s), cached)

    def cache(
        self,
        prefix_cache: PrefixCache,
        end: int,
        entries: Sequence[TierEntry],
        origins: Origins,
        *,
        is_saved: bool,
    ) -> None:
        """Caches these first entries of a hit of `end` blocks, which must hold valid KV."""
        query = self.load.query
        for (group, index), entry in zip(query.places(end), entries, strict=False):
            prefix_cache.add(
                group, entry.blocks, query.hashes, index, origins, is_worth_saving=not is_saved
            )
        for num_blocks in range(query.num_hits + 1, end + 1):
            prefix_cache.announce(query.hashes, num_blocks)

    def release(self, pool: BlockPool) -> None:
        pool.release(self.cached_blocks + self.load.blocks)


def _is_full(query: PrefixQuery, group_number: int) -> bool:
    return query.groups[group_number].keeps_all_blocks
