"""A sequence as one worker sees it, and the phases that it goes through there."""

from dataclasses import dataclass, field
from enum import Enum, auto

from kvbaton.core.block_table import BlockTable
from kvbaton.core.drafts import MEMORY_BOUND_ROWS, Drafter
from kvbaton.core.flows import HEAVY_DELAY_S, FlowShare
from kvbaton.protocol.origins import NO_ORIGINS, Origins
from kvbaton.protocol.prefixes import extend_hashes
from kvbaton.protocol.record import BLOCK_TOKENS, Age, Record
from kvbaton.protocol.transitions import transition


class SequencePhase(Enum):
    """A sequence begins as WAITING, or on a handoff's destination as WAITING_TO_RECEIVE."""

    WAITING = auto()  # it has no blocks
    RUNNING = auto()  # it has a slot and blocks, and steps may compute it
    WAITING_TO_RECEIVE = auto()  # a handoff is to bring its KV, and it has no blocks for that
    RECEIVING = auto()  # it has a slot and blocks, which reads fill. No step computes it
    CLOSING = auto()  # it has ended, but a step in flight still writes to its blocks
    CLOSED = auto()


SEQUENCE_TRANSITIONS: dict[SequencePhase, set[SequencePhase]] = {
    SequencePhase.WAITING: {
        SequencePhase.RUNNING,  # it is admitted
        SequencePhase.CLOSED,
    },
    SequencePhase.RUNNING: {
        SequencePhase.WAITING,  # it is preempted
        SequencePhase.CLOSING,
        SequencePhase.CLOSED,
    },
    SequencePhase.WAITING_TO_RECEIVE: {
        SequencePhase.RECEIVING,  # it is admitted
        SequencePhase.WAITING,  # Resume comes while it has no blocks, so it will be recomputed
        SequencePhase.CLOSED,
    },
    SequencePhase.RECEIVING: {
        SequencePhase.RUNNING,  # Resume comes
        SequencePhase.WAITING_TO_RECEIVE,  # it is preempted, or a read is abandoned
        SequencePhase.CLOSED,
    },
    SequencePhase.CLOSING: {
        SequencePhase.CLOSED,  # its last step ends
    },
    SequencePhase.CLOSED: set(),
}


@dataclass(eq=False, slots=True)
class Sequence:
    """One choice of one request, for as long as this worker has it under one epoch.

    Every part of the engine reads it. Only the Scheduler writes it, apart from the fields at the
    end, which name their own writers.
    """

    id: int  # unique on this worker
    router_id: int
    epoch: int
    record: Record
    phase: SequencePhase
    # No step is planned once the sequence has this many tokens, counting those in flight. It is the
    # record's `max_len`, unless a handoff stops the sequence sooner.
    pause_at_len: int
    isolated: bool = False  # it may crash the worker, so it shares no step until its next token
    has_output: bool = False  # this worker has sampled a token for it

    block_table: BlockTable = field(default_factory=BlockTable)  # empty while it waits
    # In blocks: the length of its cache hit, and of what it shares with an earlier sequence.
    reuse_points: tuple[int, ...] = ()
    origins: Origins = NO_ORIGINS  # of the KV in its blocks
    num_computed_tokens: int = 0  # whose KV an ended step wrote, or a handoff committed
    num_planned_tokens: int = 0  # the same, plus those that steps in flight compute
    num_steps_in_flight: int = 0
    num_samples_in_flight: int = 0  # tokens that those steps will add to the record
    known_to_runner: bool = False  # a plan has given the runner its tokens

    # On a handoff's destination, until Resume
    num_leased_tokens: int = 0  # the block table must have room for these
    # The source still computes it, so it loses no time by waiting, and its admission may preempt
    # no other. Once admitted, it grows at the cost of later arrivals, as any other does.
    awaits_cut: bool = False

    block_hashes: list[bytes] = field(default_factory=list)  # as many as were needed so far
    drafter: Drafter = field(default_factory=Drafter)

    share: FlowShare = field(default_factory=FlowShare)  # of its flow; written by Queues
    last_turn: int = 0  # while decodes take turns; written by TokenBudget
    adapter_slot: int | None = None  # while it has blocks; written by ResidentAdapters
    awaits_prefix: bool = False  # it is not admitted during a fetch; written by Prefetcher
    # Each of these keeps the sequence out of steps, whatever its phase.
    awaits_adapter: bool = False  # written by ResidentAdapters
    awaits_grammar: bool = False  # written by Grammars
    router_is_congested: bool = False  # written by Routers

    def move_to(self, phase: SequencePhase) -> None:
        self.phase = transition(SEQUENCE_TRANSITIONS, self.phase, phase)

    @property
    def is_incoming(self) -> bool:
        """Whether this worker is its handoff's destination, and may not compute it yet."""
        return self.phase in (SequencePhase.WAITING_TO_RECEIVE, SequencePhase.RECEIVING)

    @property
    def is_in_mid_stream(self) -> bool:
        return len(self.record.tokens) > self.record.prompt_len

    @property
    def precedence(self) -> Age:
        """Says who keeps blocks: the smaller. It is the arrival, but later in a heavy flow."""
        return self._delayed_if_heavy(self.record.arrival)

    @property
    def place_in_line(self) -> Age:
        """Orders admission and a step's tokens. It goes by the age, until the first token.

        From then on it is the precedence, so that no newcomer lengthens a pause in mid-stream.
        """
        record = self.record
        return self._delayed_if_heavy(record.arrival if self.is_in_mid_stream else record.age)

    def _delayed_if_heavy(self, age: Age) -> Age:
        if not self.share.is_heavy:
            return age
        time, tie_breaker = age
        return time + HEAVY_DELAY_S, tie_breaker

    @property
    def awaits_destination(self) -> bool:
        """Whether a handoff has stopped it here, so that it holds its blocks until it can move."""
        return self.phase is SequencePhase.RUNNING and len(self.record.tokens) >= self.pause_at_len

    @property
    def num_tokens_to_compute(self) -> int:
        """Counts the tokens that new steps must compute before the next one can be sampled.

        That is 1 for a decode, more for a prefill or a recompute, and 0 while no step may have it.
        A decode that `is_catching_up` also has more.
        """
        if self.awaits_grammar or self.awaits_adapter or self.router_is_congested:
            return 0
        num_tokens = len(self.record.tokens) + self.num_samples_in_flight
        if num_tokens >= self.pause_at_len:
            return 0
        return num_tokens - self.num_planned_tokens

    @property
    def is_catching_up(self) -> bool:
        """Whether its recurrent state is a few tokens behind its output.

        That is so after draft tokens were accepted. Its next chunk computes them again, and counts
        as a decode all the same, since a stream waits for it.
        """
        if self.block_table.state is None or self.num_computed_tokens < self.record.prompt_len:
            return False
        return 1 < len(self.record.tokens) - self.num_computed_tokens <= MEMORY_BOUND_ROWS

    @property
    def is_decoding(self) -> bool:
        """Whether the next step may have it, and as a decode."""
        num_tokens = self.num_tokens_to_compute
        return num_tokens == 1 or (num_tokens > 1 and self.is_catching_up)

    @property
    def max_chunk_len(self) -> int:
        """Returns how many of `num_tokens_to_compute` its next chunk may have.

        That is fewer where a window has to move on first. If little room is left, it is 0, so that
        the sequence waits for its step in flight and then gets a chunk of a useful size. A chunk
        also ends short of a second checkpoint, since a step saves one of each recurrent state.
        """
        num_tokens = self.num_tokens_to_compute
        positions = self.checkpoint_positions(after=self.num_planned_tokens)
        if len(positions) > 1:
            num_tokens = min(num_tokens, positions[1] - 1 - self.num_planned_tokens)
        room = self.block_table.capacity - self.num_planned_tokens
        if room >= num_tokens:
            return num_tokens
        num_in_flight = self.num_planned_tokens - self.num_computed_tokens
        return room if 2 * room >= num_in_flight else 0

    @property
    def is_first_decode_here(self) -> bool:
        """Whether it is ready to decode in mid-stream, and has had no step since its admission."""
        return self.is_in_mid_stream and not self.known_to_runner and self.is_decoding

    def checkpoint_positions(self, *, after: int) -> list[int]:
        """Returns the later positions at which steps are to save its recurrent state, in order."""
        if self.block_table.state is None or self.record.is_audit:
            return []
        num_tokens = len(self.record.tokens) + self.num_samples_in_flight
        return self.block_table.state.positions_after(after, self.record.prompt_len, num_tokens)

    @property
    def steps_hold_checkpoints(self) -> bool:
        """Whether the end of its steps in flight will make the blocks of a state available."""
        state = self.block_table.state
        return bool(state and self.num_steps_in_flight and (state.initial or state.saving))

    def block_hash(self, index: int) -> bytes:
        """The block at that index of the block table must be full."""
        self.hash_blocks(index + 1)
        return self.block_hashes[index]

    def reusable_hashes(self) -> list[bytes]:
        """Returns the hashes of the blocks that the prefix cache may supply.

        A position whose logits are wanted must be computed. That is always so of the last one, and
        also of those that still have to give prompt logprobs.
        """
        if self.record.is_audit:
            return []
        num_blocks = (len(self.record.tokens) - self.record.unscored - 1) // BLOCK_TOKENS
        self.hash_blocks(num_blocks)
        return self.block_hashes[:num_blocks]

    def hash_blocks(self, num_blocks: int) -> None:
        """Extends `block_hashes` to that many. The record must have their tokens."""
        extend_hashes(self.block_hashes, self.record, num_blocks)
