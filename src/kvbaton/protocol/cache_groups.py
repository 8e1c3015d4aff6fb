"""Cache groups: which blocks a sequence needs, for each kind of layer that its model has.

A block holds 16 tokens' KV for the layers of one group, and all groups draw on one pool. Workers,
routers and the memory plan count blocks with this module alone, so that they agree.
"""

from bisect import bisect_right
from typing import Annotated

from msgspec import Meta, Struct

from kvbaton.protocol.record import BLOCK_TOKENS, Count, blocks_for


class CacheGroup(Struct, frozen=True, omit_defaults=True):
    """Layers that share a block table. It is a *full* group unless it has a window.

    A full group keeps every block, whether that holds keys and values or latents, and leases each
    once it is full. A window group keeps only the blocks that a later token can see. It frees the
    others as it goes, so it leases nothing until a handoff's cut.

    The engine asks only the questions below. Another kind of group has to answer them.
    """

    window: Annotated[int, Meta(ge=1)] | None = None  # the keys that a token sees, with its own
    lookahead: Count = 0  # how many tokens steps may compute before the window has to move on

    @property
    def keeps_all_blocks(self) -> bool:
        return self.window is None

    def first_live_block(self, index: int) -> int:
        """Returns the index of the first block that any token in the block at `index` reads."""
        if self.window is None:
            return 0
        return max(0, index - blocks_for(self.window - 1))

    def num_held_blocks(self, num_blocks: int, *, looks_ahead: bool = True) -> int:
        """Returns how many of that many consecutive blocks a sequence may hold at once."""
        if self.window is None:
            return num_blocks
        num_ahead = blocks_for(self.lookahead) if looks_ahead else 0
        # The window's blocks, the one that is being filled, and at least one more.
        return min(num_blocks, blocks_for(self.window - 1) + 1 + max(1, num_ahead))


CacheGroups = tuple[CacheGroup, ...]  # in the order of `Span.blocks`; full groups come first

FULL = CacheGroup()
ONE_FULL_GROUP: CacheGroups = (FULL,)


def has_windows(groups: CacheGroups) -> bool:
    return not all(group.keeps_all_blocks for group in groups)


def groups_of_sequence(groups: CacheGroups, max_len: int, *, frees_blocks: bool) -> CacheGroups:
    """Returns a model's groups as they apply to one sequence.

    A window that the sequence cannot outgrow counts as a full group. So does a model's only group
    without `frees_blocks`, since a worker of the first release must be given every block.
    """
    if len(groups) == 1 and not frees_blocks:
        return ONE_FULL_GROUP
    return tuple(group if group.window and group.window < max_len else FULL for group in groups)


def peak_blocks(groups: CacheGroups, num_tokens: int, *, looks_ahead: bool = True) -> int:
    """Returns the most blocks that a sequence holds on its way to this many tokens.

    Only a prefill `looks_ahead`.
    """
    num_blocks = blocks_for(num_tokens)
    return sum(group.num_held_blocks(num_blocks, looks_ahead=looks_ahead) for group in groups)


def blocks_to_finish(groups: CacheGroups, max_len: int) -> int:
    """Returns the size of the smallest pool in which any sequence of that length can finish."""
    return peak_blocks(groups_of_sequence(groups, max_len, frees_blocks=False), max_len)


def longest_sequence(groups: CacheGroups, num_blocks: int, context: int) -> int:
    """Returns the most tokens, up to `context`, that a sequence can have in a pool of that size."""
    lengths = range(1, context + 1)
    return bisect_right(lengths, num_blocks, key=lambda length: blocks_to_finish(groups, length))


def num_leased_blocks(groups: CacheGroups, num_tokens: int) -> int:
    """Counts the blocks in all leases of a handoff that is cut after this many tokens."""
    index = num_tokens // BLOCK_TOKENS
    return sum(blocks_for(num_tokens) - group.first_live_block(index) for group in groups)


def with_lookahead(windows: tuple[int | None, ...], max_batch_tokens: int) -> CacheGroups:
    """Makes the groups of a worker whose steps have at most `max_batch_tokens` tokens.

    Two steps can be in flight, so a window looks ahead by two steps' tokens. Several window groups
    share that allowance, down to a window each, or a prefill would use up much of what they save.
    """
    two_steps = 2 * max_batch_tokens
    num_windows = len([window for window in windows if window])
    groups = []
    for window in windows:
        if window is None:
            groups.append(FULL)
        else:
            groups.append(CacheGroup(window, min(two_steps, max(window, two_steps // num_windows))))
    return tuple(groups)
