"""What makes a prefix a cache hit, wherever it is kept: in a pool, on a peer or in a tier."""

from collections.abc import Callable
from enum import StrEnum
from typing import NamedTuple

from msgspec import Struct

from kvbaton.protocol.cache_groups import CacheGroups
from kvbaton.protocol.record import BLOCK_TOKENS, Count

# Given a group's number and a range of block indices, counts the entries before the first gap.
CountEntries = Callable[[int, int, int], int]


class Tier(StrEnum):
    """Where a worker can get a prefix from. The values are labels of a metric."""

    PEER = "peer"
    HOST = "host"
    DISK = "disk"


class EntryPlace(NamedTuple):
    """Names one *entry* of a prefix: a group's block of KV, or a checkpoint at that block's end."""

    group: int
    block_index: int


class PrefixQuery(Struct, frozen=True):
    """Asks a peer or a tier for more of a prefix than the asking worker has."""

    hashes: list[bytes]  # of the blocks that it could use, from the first on
    groups: CacheGroups  # as they apply to its sequence
    start: Count = 0  # it has this many blocks in every full group
    num_hits: Count = 0  # the length of its own hit, which is less if it lacks a window or a state

    def longest_hit(self, count_entries: CountEntries) -> int:
        """Returns the length in blocks of the hit that a cache could give it, or 0 for no gain."""
        end = longest_hit(self.groups, len(self.hashes), count_entries, self.start)
        return end if end > self.num_hits else 0

    def places(self, end: int) -> list[EntryPlace]:
        """Lists the entries that it needs for a hit of that length, in the order of a fetch.

        The full groups come first, interleaved, so that a fetch which ends early is still of use.
        """
        numbered = list(enumerate(self.groups))
        full_groups = [number for number, group in numbered if group.keeps_all_blocks]
        places = [
            EntryPlace(number, index) for index in range(self.start, end) for number in full_groups
        ]
        for number, group in numbered:
            if group.window:
                live = range(group.first_live_block(end), end)
                places += [EntryPlace(number, index) for index in live]
            elif group.state_blocks:
                places.append(EntryPlace(number, end - 1))
        return places


def longest_hit(
    groups: CacheGroups, num_blocks: int, count_entries: CountEntries, start: int = 0
) -> int:
    """Returns the most blocks, up to `num_blocks`, after which a sequence could go on.

    That takes all blocks from `start` on in each full group, the last window's blocks in a window
    group, and a checkpoint at that very position in a state group.
    """
    for number, group in enumerate(groups):
        if group.keeps_all_blocks and num_blocks > start:
            num_blocks = start + count_entries(number, start, num_blocks)
    windows = [(number, group) for number, group in enumerate(groups) if group.window]
    while True:
        if groups[-1].state_blocks:
            num_blocks = _last_checkpoint(groups, num_blocks, count_entries)
        # No hit can end between a block that a window lacks and the present end.
        first_gap = num_blocks
        for number, group in windows:
            first = group.first_live_block(num_blocks)
            first_gap = min(first_gap, first + count_entries(number, first, num_blocks))
        if first_gap == num_blocks:
            return num_blocks
        num_blocks = first_gap


def _last_checkpoint(groups: CacheGroups, num_blocks: int, count_entries: CountEntries) -> int:
    step = groups[-1].checkpoint_interval // BLOCK_TOKENS
    ends = range(num_blocks - num_blocks % step, 0, -step)
    return next((end for end in ends if count_entries(len(groups) - 1, end - 1, end)), 0)
