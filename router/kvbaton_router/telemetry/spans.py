"""Turns a choice's timeline into the spans that a trace shows."""

from dataclasses import dataclass

from kvbaton.protocol.messages import Hello
from kvbaton_router.supervision.events import Change
from kvbaton_router.telemetry.timeline import Milestone, Timeline


@dataclass
class Span:
    name: str  # queue, prefill, transfer, recompute or decode
    worker: Hello | None
    start: float
    num_tokens_before: int
    end: float = 0.0
    num_tokens: int = 0  # that came during it
    source: Hello | None = None  # of a transfer
    result: Change | None = None  # how a transfer ended, or FAILOVER if the span's worker was lost


def spans_of(timeline: Timeline, end: float) -> list[Span]:
    """Returns the spans by their start. A transfer runs beside the others, which take turns."""
    builder = _SpanBuilder(timeline.request.arrived_at)
    for milestone in timeline.milestones:
        builder.add(milestone)
    builder.finish(end, timeline.num_tokens)
    return [span for span in builder.spans if not _is_empty(span)]


class _SpanBuilder:
    def __init__(self, arrived_at: float) -> None:
        self._current = Span("queue", None, arrived_at, 0)
        self._transfer: Span | None = None
        self.spans = [self._current]

    def add(self, milestone: Milestone) -> None:
        change, worker = milestone.change, milestone.worker
        if change is Change.TRANSFER:
            self._begin_transfer(milestone)
            return
        if change and self._transfer and worker is self._transfer.worker:
            self._end_transfer(milestone.at, change)
        name = _name_after(milestone, self._current.name)
        if name == "queue" and self._current.name == "queue":
            self._current.worker = worker if change is Change.PLACED else None
        elif name:
            self._begin_next(name, milestone)

    def finish(self, at: float, num_tokens: int) -> None:
        self._end_current(at, num_tokens)
        self._end_transfer(at, Change.ABANDONED)

    def _begin_next(self, name: str, milestone: Milestone) -> None:
        num_tokens = milestone.num_tokens_before
        if milestone.change is None:  # a token, which belongs to the span that computed it
            num_tokens += 1
        self._end_current(milestone.at, num_tokens)
        worker: Hello | None = milestone.worker
        if milestone.change is Change.FAILOVER:
            self._current.result = Change.FAILOVER
            worker = None
        self._current = Span(name, worker, milestone.at, num_tokens)
        self.spans.append(self._current)

    def _end_current(self, at: float, num_tokens: int) -> None:
        self._current.end = at
        self._current.num_tokens = num_tokens - self._current.num_tokens_before

    def _begin_transfer(self, milestone: Milestone) -> None:
        self._transfer = Span(
            "transfer",
            milestone.worker,
            milestone.at,
            milestone.num_tokens_before,
            source=self._current.worker,
        )
        self.spans.append(self._transfer)

    def _end_transfer(self, at: float, result: Change) -> None:
        if self._transfer:
            self._transfer.end = at
            self._transfer.result = result
            self._transfer = None


def _name_after(milestone: Milestone, current_name: str) -> str | None:
    """Names the span that a milestone begins, if it begins one."""
    has_output = milestone.num_tokens_before > 0
    match milestone.change:
        case Change.PLACED | Change.FAILOVER:
            return "queue"
        case Change.STARTED:
            return "recompute" if has_output else "prefill"
        case Change.RECOMPUTE:
            return "recompute"
        case Change.HANDOFF | Change.MIGRATION:
            return "decode" if has_output else "prefill"
        case None if current_name != "decode":
            return "decode"
    return None


def _is_empty(span: Span) -> bool:
    if span.name == "decode":  # a prefill worker only waits between its token and the handoff
        return not span.num_tokens and not span.result
    return span.name == "queue" and span.end <= span.start
