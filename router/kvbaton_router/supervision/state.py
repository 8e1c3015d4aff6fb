"""What a router knows of its workers and sequences."""

from collections import deque
from dataclasses import dataclass, field
from enum import StrEnum
from typing import NamedTuple

from kvbaton.counters import counter
from kvbaton.protocol.fingerprint import Fingerprint
from kvbaton.protocol.lifecycle import Role, State
from kvbaton.protocol.messages import Hello, Status, Token
from kvbaton.protocol.record import Record
from kvbaton_router.supervision.send_queue import SendQueue
from kvbaton_router.supervision.worker_queue import WorkerQueue


@dataclass(eq=False, slots=True)
class Worker:
    """One connection to one incarnation."""

    hello: Hello
    status: Status
    send_queue: SendQueue
    start_queue: WorkerQueue = field(default_factory=WorkerQueue)
    computing: list[tuple[int, int, int]] = field(default_factory=list)  # as it last reported
    stays: dict[int, "Stay"] = field(default_factory=dict)  # this router's, by epoch
    queued_tokens: int = 0  # that this router has sent it to compute
    has_served: bool = False  # it has sent this router a token
    next_search_at: float = 0.0  # for a destination for the streams that it keeps
    marks: set[int] = field(default_factory=set)  # of the prefixes in its cache

    @property
    def ready(self) -> bool:
        return self.status.state is State.READY

    @property
    def prefills(self) -> bool:
        return self.hello.role is Role.PREFILL

    @property
    def load(self) -> int:
        # The status counts other routers' sequences too, but lags behind this one's.
        return max(len(self.stays), self.status.running + self.status.waiting)

    @property
    def has_free_slot(self) -> bool:
        return self.load < self.hello.max_running

    @property
    def accepts_more(self) -> bool:
        return self.load < self.hello.max_sequences

    def has(self, features: tuple[str, ...]) -> bool:
        return all(feature in self.hello.features for feature in features)

    def fits(self, seq: "Sequence") -> bool:
        """Whether it could run the sequence to its end, however busy it is now."""
        hello, record = self.hello, seq.record
        return (
            self.ready
            and record.max_len <= hello.max_len
            and (seq.fingerprint is None or seq.fingerprint == hello.fingerprint)
            and (not record.needs or self.has(record.needs))
        )


@dataclass(eq=False, slots=True)
class Stay:
    """One sequence on one worker, under one epoch."""

    epoch: int
    worker: Worker
    sequence: "Sequence"
    started: bool = False  # it holds blocks there
    start_confirmed: bool = False  # by the worker's Started, which a destination does not send
    has_output: bool = False  # the worker has sent a token for it
    alone: bool = False  # it shares no step until its next token
    queued_tokens: int = 0  # until its first token there


@dataclass(slots=True)
class Handoff:
    """A lease on the source's blocks, and how far a destination has got with it."""

    after_prompt: bool  # the source cuts by itself, after one token
    blocks: list[int] = field(default_factory=list)
    tokens: int | None = None  # until the first lease
    cut_ordered: bool = False
    cut: bool = False
    closing: bool = False  # the source is about to answer with Committed or Revoked

    destination: Stay | None = None
    is_probe: bool = False  # the breaker between the two was open when it began
    caught_up: bool = False
    fetched: bool = False
    failed: bool = False


@dataclass(frozen=True, slots=True)
class Failure:
    code: str
    message: str


class Crash(NamedTuple):
    """A worker's death under a sequence, as far as the router could see it."""

    worker_id: str
    at: float
    positions: range  # that were being computed; empty if the sequence was in no step
    isolated: bool  # the step held nothing else


@dataclass(eq=False, slots=True)
class Sequence:
    """One choice of one request."""

    record: Record
    siblings: list["Sequence"] = field(repr=False)  # the choices of its prompt, itself included
    output: deque[Token] = field(default_factory=deque)  # that its reader has yet to take
    scores: list[Token] = field(default_factory=list)  # of the prompt, from its second token
    failure: Failure | None = None
    cached_tokens: int | None = None  # of the prompt, on the worker that first started it

    source: Stay | None = None  # the only stay whose tokens count
    handoff: Handoff | None = None
    fingerprint: Fingerprint | None = None  # pinned by the first token
    orphaned: bool = False  # its worker was lost, and no other has it yet
    lent: bool = False  # a prefill worker decodes it, to spare the decode workers
    hashes: list[bytes] = field(default_factory=list, repr=False)  # of the prompt's first blocks
    rejected_by: set[str] = field(default_factory=set)  # workers that cannot be its destination
    most_cached_tokens: int = 0  # that any worker has started it with
    paused: bool = False  # it is kept off the workers until its reader asks for more

    # Since it last made progress
    crashes: list[Crash] = field(default_factory=list)
    lost_placements: int = 0
    first_lost_at: float = 0.0

    @property
    def num_generated(self) -> int:
        return len(self.record.tokens) - self.record.prompt_len

    @property
    def remaining(self) -> int:
        return self.record.max_len - len(self.record.tokens)


class Change(StrEnum):
    """In where a sequence is. Each names a worker."""

    PLACED = "placed"  # the worker has its record, and will compute it
    STARTED = "started"
    TRANSFER = "transfer"  # the worker is to read its KV
    ABANDONED = "abandoned"  # it will not after all
    HANDOFF = "handoff"
    MIGRATION = "migration"
    RECOMPUTE = "recompute"  # the worker takes over without the KV
    FAILOVER = "failover"  # the worker was lost


class Event(NamedTuple):
    change: Change
    sequence: Sequence
    worker: Hello


@dataclass(slots=True)
class Counters:
    prompt_tokens: int = counter("Prompt tokens of accepted requests.")
    cached_prompt_tokens: int = counter("Those of them that a prefix cache had.")
    generated_tokens: int = counter("Tokens received from workers.")
    handoffs: int = counter("Sequences moved from prefill to decode with their KV.")
    migrations: int = counter("Running sequences moved off a draining worker with their KV.")
    failovers: int = counter("Sequences resumed after a worker was lost.")
    transfer_breaker_trips: int = counter("Times that failing reads stopped a pair's handoffs.")
