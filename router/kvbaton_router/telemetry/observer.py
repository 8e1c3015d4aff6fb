"""Stamps the supervisor's events with the time, and passes them to metrics, log and traces."""

import logging
import time
from collections.abc import Callable, Iterable

from prometheus_client import CollectorRegistry

from kvbaton.targets import Targets
from kvbaton_router.supervision.events import Change, Event
from kvbaton_router.supervision.state import Sequence
from kvbaton_router.supervision.supervisor import Actions
from kvbaton_router.telemetry.activity import Activity, Move
from kvbaton_router.telemetry.metrics import RequestMetrics
from kvbaton_router.telemetry.timeline import ENDINGS, MOVES, ObservedRequest, Timeline

log = logging.getLogger(__name__)

_LOG_LEVELS = {
    Change.HANDOFF: logging.DEBUG,
    Change.MIGRATION: logging.INFO,
    Change.RECOMPUTE: logging.WARNING,
    Change.FAILOVER: logging.WARNING,
}


class Observer:
    """Keeps a timeline for each open sequence. It changes no sequence, and runs on the event loop.

    Call `end` exactly once for each request. If the request got as far as having sequences, call
    `follow` before the supervisor's next poll.
    """

    def __init__(
        self,
        registry: CollectorRegistry,
        targets: Targets,
        export_trace: Callable[[ObservedRequest], None] | None = None,
        activity: Activity | None = None,
    ) -> None:
        """The observers of a router's several models share one `activity`."""
        self.activity = activity or Activity()
        self.targets = targets
        self._export_trace = export_trace
        self._metrics = RequestMetrics(registry)
        self._timelines: dict[Sequence, Timeline] = {}

    def add_tenants(self, names: Iterable[str]) -> None:
        self._metrics.add_tenants(names)

    def follow(self, request: ObservedRequest, sequences: Iterable[Sequence]) -> None:
        request.timelines = [Timeline(request, seq) for seq in sequences]
        self._timelines |= {timeline.sequence: timeline for timeline in request.timelines}

    def on_actions(self, actions: Actions) -> None:
        now = time.monotonic()
        for event in actions.events:
            if timeline := self._timelines.get(event.sequence):
                self._on_event(timeline, event, now)
        for seq in actions.updated:
            timeline = self._timelines.get(seq)
            if timeline and timeline.num_tokens < seq.num_generated:
                self._on_tokens(timeline, seq.num_generated - timeline.num_tokens, now)

    def end(self, request: ObservedRequest, ending: str) -> None:
        # A worker of a later release may fail a request with a code that is not known here.
        request.ending = ending if ending in ENDINGS else "worker_error"
        request.ended_at = time.monotonic()
        for timeline in request.timelines:
            del self._timelines[timeline.sequence]
        verdict = request.verdict(self.targets)
        self._metrics.count(request, verdict)
        self.activity.second(request.ended_at).add_verdict(verdict)
        _log_end(request)
        if self._export_trace:
            self._export_trace(request)
        request.timelines = []  # a cycle, which would keep the records until a full collection

    def _on_event(self, timeline: Timeline, event: Event, now: float) -> None:
        if event.change is Change.STARTED and not timeline.has_started:
            timeline.has_started = True
            self._metrics.queue.observe(now - timeline.request.arrived_at)
        if event.change in MOVES:
            timeline.move_since_token = timeline.move_since_token or event.change
            move = _describe_move(timeline, event)
            self.activity.add(move)
            _log_move(move, timeline.num_tokens)
        timeline.add_milestone(now, event.change, event.worker)

    def _on_tokens(self, timeline: Timeline, count: int, now: float) -> None:
        second = self.activity.second(now)
        if timeline.first_token_at is None:
            timeline.first_token_at = now
            ttft_s = now - timeline.request.arrived_at
            self._metrics.first_token.observe(ttft_s)
            second.add_first_token(ttft_s)
        else:
            gap_s = now - timeline.last_token_at
            timeline.longest_gap_s = max(timeline.longest_gap_s, gap_s)
            self._metrics.gap.observe(gap_s)
            second.add_gap(gap_s)
            if timeline.move_since_token:
                self._metrics.move_pause.labels(timeline.move_since_token).observe(gap_s)
        for _ in range(count - 1):  # the others came together with that one
            self._metrics.gap.observe(0)
        if timeline.changed_since_token and timeline.worker:
            timeline.add_milestone(now, None, timeline.worker)
        second.tokens += count
        timeline.num_tokens += count
        timeline.last_token_at = now
        timeline.move_since_token = None


def _describe_move(timeline: Timeline, event: Event) -> Move:
    return Move(
        time=time.time(),
        kind=event.change,
        request=timeline.request.id,
        source=timeline.worker.id if timeline.worker else None,
        destination=None if event.change is Change.FAILOVER else event.worker.id,
        tokens=len(timeline.sequence.record.tokens),
    )


def _log_move(move: Move, num_output_tokens: int) -> None:
    places = {"from": move.source, "to": move.destination}
    where = " ".join(f"{word} {place}" for word, place in places.items() if place)
    level = _LOG_LEVELS[move.kind]
    fields = {"request_id": move.request}
    log.log(level, "%s %s at token %d", move.kind, where, num_output_tokens, extra=fields)


def _log_end(request: ObservedRequest) -> None:
    took_s = request.ended_at - request.arrived_at
    usage = request.usage
    fields: dict[str, object] = {
        "request_id": request.id,
        "route": request.route,
        "ending": request.ending,
        "seconds": round(took_s, 4),
        "tenant": request.tenant,
        "model": request.model,
        "priority": request.priority,
        "prompt_tokens": usage.prompt_tokens,
        "cached_tokens": usage.cached_tokens,
        "output_tokens": usage.output_tokens,
    }
    if request.num_output_tokens():
        fields["first_token_seconds"] = round(request.first_token_s(), 4)
        fields["longest_gap_seconds"] = round(request.longest_gap_s(), 4)
    level = logging.WARNING if ENDINGS[request.ending] == "error" else logging.INFO
    message = f"{request.route}: {request.ending}, {usage.output_tokens} tokens in {took_s:.2f} s"
    if request.model:
        message += (
            f", for {request.tenant!r} from {request.model!r}, after a prompt of "
            f"{usage.prompt_tokens} with {usage.cached_tokens} cached"
        )
    log.log(level, "%s", message, extra=fields)
