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
from kvbaton_router.telemetry.timeline import ENDINGS, MOVES, ObservedRequest, Timeline, Verdict

log = logging.getLogger(__name__)

_LEVELS = {Change.HANDOFF: logging.DEBUG, Change.MIGRATION: logging.INFO}


class Observer:
    def __init__(self, registry: CollectorRegistry, targets: Targets) -> None:
        self.activity = Activity()
        self.targets = targets
        self.on_end: Callable[[ObservedRequest], None] = lambda _: None
        self._metrics = RequestMetrics(registry)
        self._timelines: dict[Sequence, Timeline] = {}

    def follow(self, request: ObservedRequest, sequences: Iterable[Sequence]) -> None:
        request.timelines = [Timeline(request, seq) for seq in sequences]
        self._timelines |= {each.sequence: each for each in request.timelines}

    def on_actions(self, actions: Actions) -> None:
        now = time.monotonic()
        for event in actions.events:
            if timeline := self._timelines.get(event.sequence):
                self._on_event(timeline, event, now)
        for seq in actions.updated:
            if (timeline := self._timelines.get(seq)) and timeline.tokens < seq.num_generated:
                self._on_tokens(timeline, seq.num_generated - timeline.tokens, now)

    def end(self, request: ObservedRequest, ending: str) -> None:
        request.ending = ending if ending in ENDINGS else "worker_error"  # of a later release
        request.ended_at = time.monotonic()
        for timeline in request.timelines:
            del self._timelines[timeline.sequence]
        verdict, second = request.verdict(self.targets), self.activity.second(request.ended_at)
        self._metrics.count(request, verdict)
        second.judged += verdict is not None
        second.met += verdict is Verdict.MET
        _log_end(request)
        self.on_end(request)
        request.timelines = []  # a cycle, which would keep the records until a full collection

    def _on_event(self, timeline: Timeline, event: Event, now: float) -> None:
        change, request = event.change, timeline.request
        if change is Change.STARTED and not timeline.started:
            timeline.started = True
            self._metrics.queue.observe(now - request.arrived_at)
        if change in MOVES:
            timeline.move = timeline.move or change
            move = _describe(timeline, event)
            self.activity.add(move)
            places = {"from": move.source, "to": move.destination}
            where = " ".join(f"{word} {place}" for word, place in places.items() if place)
            level, fields = _LEVELS.get(change, logging.WARNING), {"request_id": request.id}
            log.log(level, "%s %s at token %d", change, where, timeline.tokens, extra=fields)
        timeline.mark(now, change, event.worker)

    def _on_tokens(self, timeline: Timeline, count: int, now: float) -> None:
        second = self.activity.second(now)
        if timeline.first_token_at is None:
            timeline.first_token_at, wait_s = now, now - timeline.request.arrived_at
            self._metrics.first_token.observe(wait_s)
            second.first_tokens += 1
            second.first_token_sum_s += wait_s
            second.first_token_max_s = max(second.first_token_max_s, wait_s)
        else:
            self._metrics.gap.observe(gap_s := now - timeline.last_token_at)
            timeline.longest_gap_s = max(timeline.longest_gap_s, gap_s)
            second.gaps += 1
            second.gap_sum_s += gap_s
            second.gap_max_s = max(second.gap_max_s, gap_s)
            if timeline.move:
                self._metrics.pause.labels(timeline.move).observe(gap_s)
        for _ in range(count - 1):  # they came together
            self._metrics.gap.observe(0)
        if timeline.changed and timeline.worker:
            timeline.mark(now, None, timeline.worker)
        second.tokens += count
        timeline.tokens += count
        timeline.last_token_at, timeline.move = now, None


def _describe(timeline: Timeline, event: Event) -> Move:
    source = timeline.worker.id if timeline.worker else None
    destination = None if event.change is Change.FAILOVER else event.worker.id
    tokens = len(timeline.sequence.record.tokens)
    return Move(time.time(), event.change, timeline.request.id, source, destination, tokens)


def _log_end(request: ObservedRequest) -> None:
    lines, took_s = request.timelines, request.ended_at - request.arrived_at
    fields = {
        "request_id": request.id,
        "route": request.route,
        "ending": request.ending,
        "seconds": round(took_s, 4),
        "output_tokens": (tokens := sum(each.tokens for each in lines)),
    }
    if tokens:
        fields["first_token_seconds"] = round(request.first_token_s(), 4)
        fields["longest_gap_seconds"] = round(request.longest_gap_s(), 4)
    level = logging.WARNING if ENDINGS[request.ending] == "error" else logging.INFO
    summary = (request.route, request.ending, tokens, took_s)
    log.log(level, "%s: %s, %d tokens in %.2f s", *summary, extra=fields)
