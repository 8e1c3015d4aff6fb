"""The blocks that one sequence holds, in each cache group."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import chain, zip_longest

from kvbaton.core.state_table import StateTable
from kvbaton.protocol.cache_groups import (
    ONE_FULL_GROUP,
    CacheGroup,
    CacheGroups,
    all_are_full,
    kv_groups,
)
from kvbaton.protocol.record import BLOCK_TOKENS, blocks_for

_UNREAD_BLOCK = 0  # fills a step's table before a window, where any valid block will do


@dataclass(slots=True)
class GroupTable:
    """One group's blocks for consecutive tokens. A block's *index* is its position over 16."""

    number: int  # of the group
    group: CacheGroup
    first: int = 0  # the index of `blocks[0]`
    blocks: list[int] = field(default_factory=list)

    @property
    def end(self) -> int:
        return self.first + len(self.blocks)

    def between(self, start: int, end: int) -> list[int]:
        """Returns those of the blocks at these indices that it holds."""
        return self.blocks[max(0, start - self.first) : max(0, end - self.first)]


class BlockTable:
    """A table for each cache group. It is empty until the KvCacheManager, its one writer, fills it.

    A sequence gets a new one whenever it loses its blocks.
    """

    def __init__(self, groups: CacheGroups = ONE_FULL_GROUP) -> None:
        self.groups = groups
        self.tables = [GroupTable(number, group) for number, group in enumerate(kv_groups(groups))]
        self.full_tables = [table for table in self.tables if table.group.keeps_all_blocks]
        self.window_tables = [table for table in self.tables if not table.group.keeps_all_blocks]
        self.state = StateTable(groups[-1]) if groups[-1].state_blocks else None
        self.all_are_full = all_are_full(groups)  # so it can go on from the end of any full block
        self.capacity = 0  # every group has blocks up to this many tokens
        # What steps are given, as in `Span.blocks`. It only grows, so it also has freed blocks.
        self.interleaved: list[int] = []
        self._num_interleaved_tokens = 0  # that it has blocks for

    def __bool__(self) -> bool:
        return self.capacity > 0

    def __iter__(self) -> Iterator[int]:
        """Yields the blocks that it holds: the full groups' by index, and then the others'."""
        for tables in (self.full_tables, self.window_tables):
            for row in zip_longest(*(table.blocks for table in tables)):
                yield from (block for block in row if block is not None)
        yield from self.state or ()

    def update_capacity(self) -> None:
        self.capacity = BLOCK_TOKENS * min(table.end for table in self.tables)

    def interleave_up_to(self, num_tokens: int) -> None:
        """Extends `interleaved` for a step that computes up to that many tokens."""
        if num_tokens <= self._num_interleaved_tokens:
            return
        start, end = self._num_interleaved_tokens // BLOCK_TOKENS, blocks_for(num_tokens)
        self._num_interleaved_tokens = end * BLOCK_TOKENS
        columns = [
            [_UNREAD_BLOCK] * (table.first - start) + table.between(start, end)
            for table in self.tables
        ]
        self.interleaved += list(chain.from_iterable(zip(*columns, strict=True)))

    def lease(self, start: int, num_tokens: int, *, is_final: bool) -> list[int]:
        """Lists KV blocks in the order of a handoff's leases, from index `start` to `num_tokens`.

        The full groups' blocks are interleaved. After a final lease's come the live blocks of each
        window in turn. If the table is too short, the list ends before the first that it lacks.
        """
        end = blocks_for(num_tokens)
        columns = [table.between(start, end) for table in self.full_tables]
        blocks = list(chain.from_iterable(zip(*columns, strict=True)))
        if is_final and num_tokens <= self.capacity:
            for table in self.window_tables:
                first_live = table.group.first_live_block(num_tokens // BLOCK_TOKENS)
                blocks += table.between(first_live, end)
        return blocks
