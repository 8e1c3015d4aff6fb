"""What happened to a request and when, by the monotonic clock."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import StrEnum
from typing import NamedTuple

from kvbaton.protocol.messages import Hello
from kvbaton.targets import Targets
from kvbaton_router.supervision.events import Change
from kvbaton_router.supervision.state import Sequence

# The changes that take a sequence from one worker to another.
MOVES = (Change.HANDOFF, Change.MIGRATION, Change.RECOMPUTE, Change.FAILOVER)
# The changes that name a worker which only reads the KV, and does not have the sequence.
READER_CHANGES = (Change.TRANSFER, Change.ABANDONED)
# How a request can end, and the outcome that each way counts as.
ENDINGS = {
    "ok": "ok",
    "cancelled": "cancelled",
    "handed_over": "cancelled",  # a background response, which another router continues
    "invalid": "invalid",
    "response_too_large": "invalid",
    "unauthorized": "invalid",
    "reply_too_large": "invalid",
    "rate_limited": "refused",
    "overloaded": "refused",
    "unavailable": "refused",
    "no_worker": "error",
    "worker_crash": "error",
    "worker_error": "error",
    "grammar_failed": "error",
    "router_stopped": "error",
    "stream_changed": "error",
    "store_unavailable": "error",
    "store_full": "error",
    "store_too_new": "error",
    "internal": "error",
}
_MAX_MILESTONES = 256


class TargetVerdict(StrEnum):
    """How a request did against the targets for TTFT and inter-token latency."""

    MET = "met"
    FIRST_TOKEN_LATE = "first_token_late"
    GAP_TOO_LONG = "gap_too_long"
    FAILED = "failed"


class Usage(NamedTuple):
    """Token counts over all choices. A prompt counts once, however many choices it has."""

    prompt_tokens: int = 0
    cached_tokens: int = 0  # of the prompt tokens
    output_tokens: int = 0
    reasoning_tokens: int = 0  # of the output tokens


class Milestone(NamedTuple):
    at: float
    num_tokens_before: int
    change: Change | None  # None for the first token after a change
    worker: Hello
    last_token_at: float  # 0 before the first token


@dataclass(eq=False, slots=True)
class Timeline:
    """The history of one choice of a request. Only the Observer writes it."""

    request: "ObservedRequest"
    sequence: Sequence
    index: int  # of the choice
    milestones: list[Milestone] = field(default_factory=list)
    worker: Hello | None = None  # whose tokens count
    started_at: float | None = None  # when a worker first gave it blocks
    has_blocks: bool = False  # on `worker`, so that another start there follows a preemption
    is_prefilling: bool = False  # it has had no token since it started on `worker`
    num_preemptions: int = 0
    changed_since_token: bool = False
    move_since_token: Change | None = None  # the first, which the next gap is put down to
    num_tokens: int = 0
    first_token_at: float | None = None
    last_token_at: float = 0.0
    longest_gap_s: float = 0.0

    def add_milestone(self, at: float, change: Change | None, worker: Hello) -> None:
        self.changed_since_token = change is not None
        if change not in READER_CHANGES:
            self.worker = None if change is Change.FAILOVER else worker
            self.has_blocks = change in (Change.STARTED, None)
            self.is_prefilling = change is Change.STARTED
        if len(self.milestones) < _MAX_MILESTONES:
            milestone = Milestone(at, self.num_tokens, change, worker, self.last_token_at)
            self.milestones.append(milestone)

    def backdate_start(self, at: float) -> None:
        """Moves the start of the prefill that is ending back to when the worker says it was."""
        if not self.is_prefilling or len(self.milestones) >= _MAX_MILESTONES:
            return
        changes = [milestone.change for milestone in self.milestones]
        index = len(changes) - 1 - changes[::-1].index(Change.STARTED)
        start = self.milestones[index]
        at = max(self.request.arrived_at, min(start.at, at))
        self.milestones[index] = start._replace(at=at)
        if self.started_at == start.at:
            self.started_at = at

    def ended_at(self) -> float:
        """A choice that has finished ends with its last token, and any other with its request."""
        has_finished = self.index in self.request.finished or self.sequence.record.finish_reason()
        if has_finished and self.sequence.num_restored and not self.num_tokens:
            return self.request.admitted_at or self.request.ended_at  # it was resumed at its end
        if not (has_finished and self.num_tokens):
            return self.request.ended_at
        return max([self.last_token_at, *(milestone.at for milestone in self.milestones[-1:])])


@dataclass(eq=False, slots=True)
class ObservedRequest:
    """One request for a generation."""

    id: str  # a gateway may have chosen it, so it need not be unique
    route: str
    headers: Mapping[str, str]
    arrived_at: float
    timelines: list[Timeline] = field(default_factory=list)
    ending: str = ""  # a key of ENDINGS
    ended_at: float = 0.0
    status: int | None = None  # of the response; None if the client left before one began
    tenant: str | None = None  # once its key has been accepted
    model: str | None = None  # or the adapter, once that has been found
    priority: int = 0
    usage: Usage = field(default_factory=Usage)  # that it is billed for
    reply_id: str | None = None  # once it is admitted
    admitted_at: float | None = None  # when it had been read, tokenized and checked
    reason: str | None = None  # why it was refused, in words that hold no text of the request
    # The finish reason and the number of tokens of each choice that the client saw end.
    finished: Mapping[int, tuple[str, int]] = field(default_factory=dict)

    def set_status(self, status: int) -> None:
        self.status = status

    def num_output_tokens(self) -> int:
        return sum(timeline.num_tokens for timeline in self.timelines)

    def prompt_length(self) -> int:
        """Counts the tokens of its prompts, even if it is not billed for them."""
        prompts = {timeline.sequence.siblings[0] for timeline in self.timelines}
        return sum(seq.record.prompt_len for seq in prompts)

    def first_token_s(self) -> float:
        """Returns the TTFT of its slowest choice. One with no token has waited until the end."""
        times = [timeline.first_token_at or timeline.ended_at() for timeline in self.timelines]
        return max(times, default=self.ended_at) - self.arrived_at

    def longest_gap_s(self) -> float:
        """Returns the longest inter-token latency, counting the wait of a client that gave up."""
        longest_s = 0.0
        for timeline in self.timelines:
            longest_s = max(longest_s, timeline.longest_gap_s)
            was_under_way = timeline.num_tokens and not timeline.sequence.record.finish_reason()
            if self.ending == "cancelled" and was_under_way:
                longest_s = max(longest_s, self.ended_at - timeline.last_token_at)
        return longest_s

    def verdict(self, targets: Targets) -> TargetVerdict | None:
        """Returns None if the server had no fair chance to meet the targets."""
        if ENDINGS[self.ending] == "invalid" or self.ending in ("grammar_failed", "rate_limited"):
            return None
        if ENDINGS[self.ending] in ("refused", "error"):
            return TargetVerdict.FAILED
        if self.first_token_s() > targets.first_token_s:
            return TargetVerdict.FIRST_TOKEN_LATE
        if self.longest_gap_s() > targets.token_gap_s:
            return TargetVerdict.GAP_TOO_LONG
        return TargetVerdict.MET if self.num_output_tokens() else None
