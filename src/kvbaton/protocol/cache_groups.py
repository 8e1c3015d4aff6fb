"""Cache groups: which blocks a sequence needs, for each kind of layer that its model has.

A block holds 16 tokens' KV for the layers of one group, or a page of a recurrent state. All groups
draw on one pool. Workers, routers and the memory plan count blocks with this module alone, so that
they agree.
"""

from bisect import bisect_right
from typing import Annotated

from msgspec import Meta, Struct

from kvbaton.protocol.record import BLOCK_TOKENS, Count, blocks_for

CHECKPOINT_INTERVAL = 256  # in tokens; a multiple of PREFIX_KEY_TOKENS, so that routers hear of it


class CacheGroup(Struct, frozen=True, omit_defaults=True):
    """Layers that share a block table. It is a *full* group unless it has a window or a state.

    A full group keeps every block, whether that holds keys and values or latents, and leases each
    once it is full. A window group keeps only the blocks that a later token can see. It frees the
    others as it goes, so it leases nothing until a handoff's cut.

    A state group has all recurrent layers, and as many blocks at any length. Every step overwrites
    them, so it too leases nothing until the cut.
    """

    window: Annotated[int, Meta(ge=1)] | None = None  # the keys that a token sees, with its own
    lookahead: Count = 0  # how many tokens steps may compute before the window has to move on
    state_blocks: Count = 0  # that one state fills, which depends on the worker's number of ranks
    # A state is cached only after a multiple of this many tokens.
    checkpoint_interval: Annotated[int, Meta(ge=BLOCK_TOKENS)] = CHECKPOINT_INTERVAL

    @property
    def keeps_all_blocks(self) -> bool:
        return self.window is None and not self.state_blocks

    def first_live_block(self, index: int) -> int:
        """Returns the index of the first block that any token in the block at `index` reads."""
        if self.window is None:
            return 0
        return max(0, index - blocks_for(self.window - 1))

    def last_checkpoint(self, position: int) -> int:
        """Returns the last position, up to this one, at which a state can have a checkpoint."""
        return position - position % self.checkpoint_interval

    def num_held_blocks(self, num_blocks: int, *, looks_ahead: bool = True) -> int:
        """Returns how many of that many consecutive blocks a sequence may hold at once."""
        if self.state_blocks:  # a prefill also holds the checkpoint that it starts from
            return 2 * self.state_blocks if looks_ahead else self.state_blocks
        if self.window is None:
            return num_blocks
        num_ahead = blocks_for(self.lookahead) if looks_ahead else 0
        # The window's blocks, the one that is being filled, and at least one more.
        return min(num_blocks, blocks_for(self.window - 1) + 1 + max(1, num_ahead))


# Full groups and then windows, in the order of `Span.blocks`. A state group comes last.
CacheGroups = tuple[CacheGroup, ...]

FULL = CacheGroup()
ONE_FULL_GROUP: CacheGroups = (FULL,)


def all_are_full(groups: CacheGroups) -> bool:
    return all(group.keeps_all_blocks for group in groups)


def kv_groups(groups: CacheGroups) -> CacheGroups:
    """Returns those whose blocks hold tokens: all but the state group."""
    return groups[:-1] if groups[-1].state_blocks else groups


def groups_of_sequence(groups: CacheGroups, max_len: int, *, frees_blocks: bool) -> CacheGroups:
    """Returns a model's groups as they apply to one sequence.

    A window that the sequence cannot outgrow counts as a full group. So does a model's only group
    without `frees_blocks`, since a worker of the first release must be given every block.
    """
    if len(groups) == 1 and not frees_blocks:
        return ONE_FULL_GROUP
    return tuple(FULL if group.window and group.window >= max_len else group for group in groups)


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
    """Counts the blocks of KV in all leases of a handoff that is cut after this many tokens."""
    index, end = num_tokens // BLOCK_TOKENS, blocks_for(num_tokens)
    return sum(end - group.first_live_block(index) for group in kv_groups(groups))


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
