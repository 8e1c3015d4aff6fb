"""A sequence as one worker sees it."""

from dataclasses import dataclass, field

from kvbaton.core.drafts import Drafter
from kvbaton.protocol.prefixes import extend_hashes
from kvbaton.protocol.record import BLOCK_TOKENS, Record


@dataclass(eq=False, slots=True)
class Sequence:
    id: int  # unique on this worker
    router: int
    epoch: int
    record: Record
    horizon: int  # no step is planned once the sequence has, or is about to have, this many tokens
    alone: bool = False  # it may crash the worker, so it shares no step until its next token
    throttled: bool = False  # its router has fallen behind in reading
    has_output: bool = False  # this worker has sampled a token for it
    has_grammar: bool = False  # the worker has begun to compile one for it
    compiling: bool = False  # its grammar is not ready

    # A destination only holds room, for `expected` tokens, until the router sends the record.
    incoming: bool = False
    expected: int = 0
    may_preempt: bool = True  # false while another worker is still making progress on it

    blocks: list[int] = field(default_factory=list)  # empty while it waits
    hashes: list[bytes] = field(default_factory=list)
    drafter: Drafter = field(default_factory=Drafter)
    computed: int = 0  # positions whose KV is written and proven
    scheduled: int = 0  # the same, once the steps in flight have ended
    steps_in_flight: int = 0
    samples_in_flight: int = 0
    joined: bool = False  # the runner has its tokens
    closed: bool = False

    @property
    def owed(self) -> int:
        """Positions to compute before the next token can be sampled."""
        length = len(self.record.tokens) + self.samples_in_flight
        if length >= self.horizon or self.compiling or self.throttled:
            return 0
        return length - self.scheduled

    def block_hashes(self, blocks: int) -> list[bytes]:
        """At least that many."""
        extend_hashes(self.hashes, self.record.tokens, self.record.cache_salt, blocks)
        return self.hashes

    def reusable_hashes(self) -> list[bytes]:
        """Of the blocks that a cache may supply. A position whose logits are wanted is computed."""
        blocks = (len(self.record.tokens) - self.record.unscored - 1) // BLOCK_TOKENS
        return self.block_hashes(blocks)[:blocks]
