"""What happened to a request and when, by the monotonic clock."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import StrEnum
from typing import NamedTuple

from kvbaton.protocol.messages import Hello
from kvbaton.targets import Targets
from kvbaton_router.supervision.events import Change
from kvbaton_router.supervision.state import Sequence

MOVES = (Change.HANDOFF, Change.MIGRATION, Change.RECOMPUTE, Change.FAILOVER)
# How a request can end, and the outcome that each way counts as.
ENDINGS = {
    "ok": "ok",
    "cancelled": "cancelled",
    **dict.fromkeys(("invalid", "unauthorized", "reply_too_large"), "invalid"),
    **dict.fromkeys(("overloaded", "unavailable"), "refused"),
    **dict.fromkeys(("no_worker", "worker_crash", "worker_error"), "error"),
    **dict.fromkeys(("grammar_failed", "router_stopped", "internal"), "error"),
}
_MOST_MARKS = 256


class Verdict(StrEnum):
    MET = "met"
    LATE = "first_token_late"
    PAUSED = "gap_too_long"
    FAILED = "failed"


class Mark(NamedTuple):
    at: float
    tokens: int  # that the sequence had before
    change: Change | None  # None for the first token after a change
    worker: Hello


@dataclass(eq=False, slots=True)
class Timeline:
    """Of one choice."""

    request: "ObservedRequest"
    sequence: Sequence
    marks: list[Mark] = field(default_factory=list)
    worker: Hello | None = None  # whose tokens count
    started: bool = False
    changed: bool = False  # since its last token
    move: Change | None = None  # the first since its last token
    tokens: int = 0
    first_token_at: float | None = None
    last_token_at: float = 0.0
    longest_gap_s: float = 0.0

    def mark(self, at: float, change: Change | None, worker: Hello) -> None:
        self.changed = change is not None
        if change not in (Change.TRANSFER, Change.ABANDONED):
            self.worker = None if change is Change.FAILOVER else worker
        if len(self.marks) < _MOST_MARKS:
            self.marks.append(Mark(at, self.tokens, change, worker))


@dataclass(eq=False, slots=True)
class ObservedRequest:
    """One request for a generation."""

    id: str
    route: str
    headers: Mapping[str, str]
    arrived_at: float
    timelines: list[Timeline] = field(default_factory=list)
    ending: str = ""  # a key of ENDINGS
    ended_at: float = 0.0
    status: int | None = None  # of the response; None if the client left before one began

    def set_status(self, status: int) -> None:
        self.status = status

    def first_token_s(self) -> float:
        """Of its slowest choice. One that has had no token has waited until the end."""
        times = [each.first_token_at or self.ended_at for each in self.timelines]
        return max(times, default=self.ended_at) - self.arrived_at

    def longest_gap_s(self) -> float:
        """A client that leaves in a pause has had that pause too."""
        left = [each for each in self.timelines if self.ending == "cancelled" and each.tokens]
        last = [self.ended_at - e.last_token_at for e in left if not _has_ended(e.sequence)]
        return max([0.0, *last, *(each.longest_gap_s for each in self.timelines)])

    def verdict(self, targets: Targets) -> Verdict | None:
        """None if the server had no fair chance to meet them."""
        if ENDINGS[self.ending] == "invalid" or self.ending == "grammar_failed":
            return None
        if ENDINGS[self.ending] in ("refused", "error"):
            return Verdict.FAILED
        if self.first_token_s() > targets.first_token_s:
            return Verdict.LATE
        if self.longest_gap_s() > targets.token_gap_s:
            return Verdict.PAUSED
        return Verdict.MET if any(each.tokens for each in self.timelines) else None


def _has_ended(seq: Sequence) -> bool:
    return seq.record.finish_reason() is not None
