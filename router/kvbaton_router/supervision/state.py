"""What a router knows of its workers and sequences.

Only this package writes any of it, except that a sequence's reader takes from `output` and
`prompt_logprobs`.
"""

from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from msgspec.structs import replace

from kvbaton.protocol.cache_groups import all_are_full, groups_of_sequence, peak_blocks
from kvbaton.protocol.features import Feature
from kvbaton.protocol.fingerprint import Fingerprint
from kvbaton.protocol.lifecycle import Role, State
from kvbaton.protocol.messages import ChunkReport, Hello, Started, Status, Token, with_overflow
from kvbaton.protocol.origins import origin_of
from kvbaton.protocol.record import BLOCK_TOKENS, Flow, Record
from kvbaton.protocol.transitions import transition
from kvbaton_router.supervision.audits.trail import Leg, Trail
from kvbaton_router.supervision.phases import (
    ASSIGNMENT_TRANSITIONS,
    HANDOFF_TRANSITIONS,
    TRANSFER_TRANSITIONS,
    AssignmentPhase,
    HandoffPhase,
    TransferPhase,
)
from kvbaton_router.supervision.prefill_queue import PrefillQueue
from kvbaton_router.supervision.send_queue import SendQueue
from kvbaton_router.supervision.start_queue import StartQueues

_LIGHT_SHARE_OF_QUEUE = 1 / 16  # a flow with less than this in a full queue did not fill it


@dataclass(eq=False, slots=True)
class Worker:
    """A worker as seen over one link. If the link breaks and is made again, so is this object."""

    hello: Hello
    status: Status
    send_queue: SendQueue
    start_queues: StartQueues = field(default_factory=StartQueues)
    assignments: dict[int, "Assignment"] = field(default_factory=dict)  # this router's, by epoch
    prefill_queue: PrefillQueue = field(default_factory=PrefillQueue)  # of those assignments
    chunks_in_flight: list[ChunkReport] = field(default_factory=list)  # as it last reported
    prefix_keys: set[int] = field(default_factory=set)  # of the prefixes in its cache
    has_served: bool = False  # it has sent this router a token
    next_search_at: float = 0.0  # until then, no destination is sought for its sequences
    has_released_peer: bool = False  # a worker with its fingerprint knows no cache groups

    @property
    def ready(self) -> bool:
        return self.status.state is State.READY

    @property
    def origin(self) -> str:
        """Names the KV that it has now, or had a moment ago."""
        return origin_of(self.hello.id, self.status.cache_generation)

    @property
    def is_prefill(self) -> bool:
        """Supervision treats every other worker, mixed ones too, as a decode worker."""
        return self.hello.role is Role.PREFILL

    @property
    def load(self) -> int:
        """Counts its sequences, running and waiting."""
        # The status counts other routers' sequences too, but lags behind this one's.
        return max(len(self.assignments), self.status.running + self.status.waiting)

    @property
    def has_free_slot(self) -> bool:
        return self.load < self.hello.max_running

    @property
    def accepts_more(self) -> bool:
        """Whether it would queue one more sequence, and not refuse it."""
        return self.load < self.hello.max_sequences

    def accepts_more_of(self, flow: Flow) -> bool:
        """A queue that others have filled has some more room for a light flow."""
        limit = self.hello.max_sequences
        if self.accepts_more:
            return True
        if Feature.FLOWS not in self.hello.features or self.load >= with_overflow(limit):
            return False
        return self.start_queues.count(flow) < _LIGHT_SHARE_OF_QUEUE * limit

    def lacks_adapter_of(self, seq: "Sequence") -> bool:
        adapter = seq.record.adapter
        return adapter is not None and adapter.digest not in self.status.adapters

    @property
    def has_prefix_gaps(self) -> bool:
        """Whether a prefix can be a hit there while a shorter one lacks its window or state."""
        return not all_are_full(self.hello.cache_groups)

    @property
    def knows_cache_groups(self) -> bool:
        return Feature.CACHE_GROUPS in self.hello.features

    def frees_blocks_of(self, seq: "Sequence") -> bool:
        """Gives `Run.frees_blocks`: true if that saves blocks, and bars no worker from its KV."""
        groups = self.hello.cache_groups
        if len(groups) > 1 or self.has_released_peer:
            return False
        return not all_are_full(groups_of_sequence(groups, seq.record.max_len, frees_blocks=True))

    def blocks_needed(self, seq: "Sequence", num_tokens: int) -> int:
        """Returns the most blocks that the sequence would hold there, up to that length.

        One that runs elsewhere would come by a handoff, with the windows that it has there.
        """
        source = seq.assignment
        frees_blocks = source.frees_blocks if source else not self.has_released_peer
        groups = groups_of_sequence(
            self.hello.cache_groups, seq.record.max_len, frees_blocks=frees_blocks
        )
        return peak_blocks(groups, num_tokens, looks_ahead=source is None)

    def has_features(self, features: tuple[str, ...]) -> bool:
        return all(feature in self.hello.features for feature in features)

    def can_run(self, record: Record) -> bool:
        """Whether it is ready, and has the context, features and adapter memory for the record."""
        hello = self.hello
        return (
            self.ready
            and record.max_len <= hello.max_len
            and (not record.needs or self.has_features(record.needs))
            and (not record.adapter or record.adapter.num_values <= (hello.adapter_values or 0))
        )

    def fits(self, seq: "Sequence") -> bool:
        """Whether it could run the sequence to its end, however busy it is now."""
        return (
            self.can_run(seq.record)
            and (seq.fingerprint is None or seq.fingerprint == self.hello.fingerprint)
            and self.hello.id not in seq.adapter_failed_on
        )

    def accepts(self, seq: "Sequence") -> bool:
        return (self.accepts_more or self.accepts_more_of(seq.record.flow)) and self.fits(seq)

    def is_full_for(self, seq: "Sequence") -> bool:
        """Whether the sequence would have to wait there for blocks or for a slot."""
        num_free_blocks = self.hello.endpoint.blocks - self.status.kv_blocks_used
        num_needed = self.blocks_needed(seq, len(seq.record.tokens) + BLOCK_TOKENS)
        return num_free_blocks < num_needed or not self.has_free_slot

    def is_starved_for(self, seq: "Sequence") -> bool:
        """Whether it is full while reads hang, so that the blocks it lacks may never come back."""
        return bool(self.status.hung_sources) and self.is_full_for(seq)


@dataclass(eq=False, slots=True)
class Assignment:
    """One sequence on one worker, under one epoch."""

    epoch: int
    worker: Worker
    sequence: "Sequence"
    phase: AssignmentPhase
    queued_tokens: int = 0  # that the worker must compute for its first token; 0 after that
    frees_blocks: bool = False  # as in its Run or Receive
    is_preempted: bool = False  # it waits for blocks again, if its worker says such things

    # The Supervisor writes these, and Blame weighs them if the worker dies.
    isolated: bool = False  # it shares no step until its next token
    has_reported_start: bool = False  # the worker has sent Started, which a destination does not
    has_output: bool = False  # the worker has sent a token for it

    def can_hand_kv_to(self, worker: Worker) -> bool:
        """A worker of the first release needs every block, even those that no token reads."""
        return worker.knows_cache_groups or not self.frees_blocks

    def begin_leg(self, origins: Iterable[str], started: Started | None = None) -> None:
        """Notes for an audit that the sequence has got blocks here, by a start or a handoff."""
        if trail := self.sequence.trail:
            leg = Leg(
                self.worker.hello,
                own_origin=self.worker.origin,
                first_position=len(self.sequence.record.tokens),
                origins=frozenset(origins),
                started=started,
            )
            trail.legs.append(leg)

    def move_to(self, phase: AssignmentPhase) -> None:
        self.phase = transition(ASSIGNMENT_TRANSITIONS, self.phase, phase)


@dataclass(slots=True)
class Transfer:
    """One destination's attempt to read a handoff's KV."""

    destination: Assignment
    # It began although the breaker between the two workers was open, to see if reads work again.
    probes_breaker: bool
    phase: TransferPhase = TransferPhase.READING

    @property
    def is_reading(self) -> bool:
        return self.phase in (TransferPhase.READING, TransferPhase.CAUGHT_UP)

    def move_to(self, phase: TransferPhase) -> None:
        self.phase = transition(TRANSFER_TRANSITIONS, self.phase, phase)


@dataclass(slots=True)
class Handoff:
    """A lease on the source's blocks, and the transfer that reads them, if there is one."""

    phase: HandoffPhase
    follows_prefill: bool  # it was asked for in Run, and not in the middle of a sequence
    # All that has been leased so far, for a destination that is named later.
    leased_blocks: list[int] = field(default_factory=list)
    num_leased_tokens: int | None = None  # None until the first lease
    transfer: Transfer | None = None

    @property
    def destination(self) -> Assignment | None:
        return self.transfer.destination if self.transfer else None

    def move_to(self, phase: HandoffPhase) -> None:
        self.phase = transition(HANDOFF_TRANSITIONS, self.phase, phase)


@dataclass(frozen=True, slots=True)
class Failure:
    code: str
    message: str


class Crash(NamedTuple):
    """A worker's death while it had a sequence, as far as the router could see it."""

    worker_id: str
    at: float
    positions: range  # that were being computed; empty if the sequence was in no step
    isolated: bool  # the step held nothing else


@dataclass(eq=False, slots=True)
class Sequence:
    """One choice of one request."""

    record: Record
    siblings: list["Sequence"] = field(repr=False)  # the choices of its prompt, itself included

    # For its reader
    output: deque[Token] = field(default_factory=deque)  # the tokens that it has yet to take
    prompt_logprobs: list[Token] = field(default_factory=list)  # from the prompt's second token
    failure: Failure | None = None
    cached_tokens: int | None = None  # of the prompt, on the worker that first started it
    fingerprint: Fingerprint | None = None  # fixed by the first token

    # Where it is
    assignment: Assignment | None = None  # the only one whose tokens count; a handoff's source
    handoff: Handoff | None = None
    suspended: bool = False  # it is kept off the workers until its reader asks for more
    awaits_failover: bool = False  # its worker was lost, and no other has it yet
    last_worker_id: str | None = None  # of the one that had its latest token
    handoff_source: Worker | None = None  # of its latest handoff, which has its prompt cached too
    trail: Trail | None = None  # if it is to be audited

    # If it continues a resumed stream
    num_restored: int = 0  # the generated tokens that it came with
    returns_to_worker: bool = False  # its first start is to be on its last worker

    # What Accounts found when it came
    expected_output: int = 0
    has_rivals: bool = False  # other flows had sequences open

    # For placement
    decodes_on_prefill: bool = False  # a prefill worker keeps it, to spare the decode workers
    block_hashes: list[bytes] = field(default_factory=list, repr=False)  # of its prompt, so far
    rejected_by: set[str] = field(default_factory=set)  # workers that cannot be its destination
    adapter_failed_on: set[str] = field(default_factory=set)  # workers that could not load it
    stays_until: float = 0.0  # since a destination had no room for its adapter

    # What has gone wrong since it last made progress
    crashes: list[Crash] = field(default_factory=list)
    num_lost_assignments: int = 0
    first_lost_at: float = 0.0
    max_cached_tokens: int = 0  # at any of its starts; a higher count is progress too

    @property
    def hides_logprobs(self) -> bool:
        """Whether only an audit wants its logprobs, and its reader does not."""
        return self.trail is not None and self.record.sampling.logprobs is None

    def record_for_worker(self) -> Record:
        record = self.record.snapshot()
        if self.hides_logprobs:
            record.sampling = replace(record.sampling, logprobs=0)
        return record

    def accept_token(self, token: Token) -> None:
        """The token must be for the next position."""
        self.record.tokens.append(token.token)
        self.record.computed_before = max(self.record.computed_before, token.position)
        if self.trail:
            self.trail.add_token(token)
        self.output.append(replace(token, logprob=None, top=None) if self.hides_logprobs else token)

    @property
    def has_blocks(self) -> bool:
        """Whether a worker has started it, and has not preempted it since."""
        assignment = self.assignment
        if assignment is None or assignment.phase is AssignmentPhase.QUEUED:
            return False
        return not assignment.is_preempted

    @property
    def num_generated(self) -> int:
        return len(self.record.tokens) - self.record.prompt_len

    @property
    def num_generated_here(self) -> int:
        """Leaves out the tokens that were generated for an earlier request."""
        return self.num_generated - self.num_restored

    @property
    def num_tokens_left(self) -> int:
        """Counts the tokens until `max_tokens`. It may stop sooner."""
        return self.record.max_len - len(self.record.tokens)
