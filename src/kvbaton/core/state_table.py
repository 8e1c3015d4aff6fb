"""The blocks that hold a sequence's recurrent state, and where that state is worth a checkpoint."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field

from kvbaton.protocol.cache_groups import CacheGroup
from kvbaton.protocol.record import BLOCK_TOKENS

# Chat templates end a prompt with a few tokens, such as <think>, that the next turn leaves out.
_PROMPT_TAIL = 16
_MIN_INTERVALS_APART = 16  # for the checkpoints along a long prompt


@dataclass(slots=True)
class StateTable:
    """One sequence's blocks in the state group. Only the KvCacheManager writes it.

    Steps overwrite the sequence's own state, so that is never shared or cached. The prefix cache
    keeps *checkpoints* instead: copies that a step makes as it passes a position, and that nothing
    writes to again. A position counts the tokens that the state has taken in.
    """

    group: CacheGroup
    blocks: list[int] = field(default_factory=list)  # its own
    # The checkpoint of its cache hit. It is held until the first step, which reads it, has ended.
    initial: list[int] = field(default_factory=list)
    initial_at: int = 0
    saving: dict[int, list[int]] = field(default_factory=dict)  # by steps in flight, by position
    wanted: list[int] = field(default_factory=list)  # positions for checkpoints, in order
    saved: list[int] = field(default_factory=list)  # positions that it has cached, in order

    def __iter__(self) -> Iterator[int]:
        yield from self.blocks
        yield from self.initial
        for checkpoint in self.saving.values():
            yield from checkpoint

    @property
    def current(self) -> list[int]:
        """Are the blocks with the state of all computed tokens, while no step is in flight."""
        return self.initial or self.blocks

    def choose_positions(self, prompt_len: int, num_shared_tokens: int) -> None:
        """Wants a checkpoint wherever a later request is likely to part from this one.

        One state can be as large as the KV of thousands of tokens, so few positions are worth it.
        They are the prompt's end, for a conversation's next turn, and the end of what it shares
        with an earlier request, such as a system prompt. A long prompt also gets some along its
        way, which together take at most half as many blocks as its KV.
        """
        interval = self.group.checkpoint_interval
        num_intervals = math.ceil(2 * self.group.state_blocks * BLOCK_TOKENS / interval)
        stride = interval * max(_MIN_INTERVALS_APART, num_intervals)
        prompt_end = self.group.last_checkpoint(prompt_len - _PROMPT_TAIL)
        positions = {prompt_end, self.group.last_checkpoint(num_shared_tokens)}
        self.wanted = sorted(positions.union(range(stride, prompt_end, stride)))

    def positions_after(self, start: int, prompt_len: int, num_tokens: int) -> list[int]:
        """Returns the wanted positions after `start`, for a sequence that now has that many tokens.

        In its output it wants only the latest.
        """
        positions = [position for position in self.wanted if position > start]
        latest = self.group.last_checkpoint(num_tokens)
        if latest > max(start, prompt_len) and latest not in positions:
            positions.append(latest)
        return positions
