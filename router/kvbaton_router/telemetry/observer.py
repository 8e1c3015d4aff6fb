"""Stamps the supervisor's events with the time, and passes them to metrics, log and traces."""

import time
from collections.abc import Callable, Iterable

from prometheus_client import CollectorRegistry

from kvbaton.targets import Targets
from kvbaton_router.supervision.events import Change, Event
from kvbaton_router.supervision.state import Sequence
from kvbaton_router.supervision.supervisor import Actions
from kvbaton_router.telemetry.activity import Activity, Move
from kvbaton_router.telemetry.audit_log import AuditLog
from kvbaton_router.telemetry.metrics import RequestMetrics
from kvbaton_router.telemetry.request_log import log_end, log_move
from kvbaton_router.telemetry.summary import name_of, summarize
from kvbaton_router.telemetry.timeline import ENDINGS, MOVES, ObservedRequest, Timeline
from kvbaton_router.telemetry.vllm_stats import VllmStats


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
        self.vllm_stats = VllmStats()
        self._export_trace = export_trace
        self._metrics = RequestMetrics(registry)
        self._audit_log = AuditLog(registry)
        self._timelines: dict[Sequence, Timeline] = {}

    def add_tenants(self, names: Iterable[str]) -> None:
        self._metrics.add_tenants(names)

    def follow(self, request: ObservedRequest, sequences: Iterable[Sequence]) -> None:
        request.admitted_at = time.monotonic()
        request.timelines = [Timeline(request, seq, index) for index, seq in enumerate(sequences)]
        self._timelines |= {timeline.sequence: timeline for timeline in request.timelines}
        for timeline in request.timelines:
            self._audit_log.follow(timeline.sequence, request.id)

    def adapters_of(self, sequences: Iterable[Sequence]) -> set[str]:
        """Returns the names by which those sequences' requests asked for an adapter."""
        timelines = (self._timelines.get(seq) for seq in sequences if seq.record.adapter)
        return {each.request.model for each in timelines if each and each.request.model}

    def on_actions(self, actions: Actions) -> None:
        now = time.monotonic()
        for event in actions.events:
            if timeline := self._timelines.get(event.sequence):
                if timeline.num_tokens < event.num_generated:
                    self._on_tokens(timeline, event.num_generated - timeline.num_tokens, now)
                self._on_event(timeline, event, now)
        for seq in actions.updated:
            timeline = self._timelines.get(seq)
            if timeline and timeline.num_tokens < seq.num_generated_here:
                self._on_tokens(timeline, seq.num_generated_here - timeline.num_tokens, now)
        for audit in actions.audits:
            self._audit_log.on_ended(audit)

    def end(self, request: ObservedRequest, ending: str) -> None:
        # A worker of a later release may fail a request with a code that is not known here.
        request.ending = ending if ending in ENDINGS else "worker_error"
        request.ended_at = time.monotonic()
        for timeline in request.timelines:
            del self._timelines[timeline.sequence]
            if timeline.first_token_at is None:
                self._count_queue_time(timeline)
        verdict = request.verdict(self.targets)
        summary = summarize(request)
        self._metrics.count(request, verdict)
        self.vllm_stats.on_end(request)
        self.activity.add_request(summary, verdict, request.ended_at)
        log_end(summary)
        if self._export_trace:
            self._export_trace(request)
        request.timelines = []  # a cycle, which would keep the records until a full collection

    def _on_event(self, timeline: Timeline, event: Event, now: float) -> None:
        if event.change is Change.STARTED:
            self._on_started(timeline, event, now)
        elif event.change is Change.PREEMPTED:
            self._on_preempted(timeline, event, now)
        elif event.change is Change.PREFILLED:
            timeline.backdate_start(now - event.took_s)
        else:
            if event.change in MOVES:
                self._on_move(timeline, event)
            timeline.add_milestone(now, event.change, event.worker)

    def _on_started(self, timeline: Timeline, event: Event, now: float) -> None:
        if timeline.started_at is None:
            timeline.started_at = now
        if timeline.has_blocks:  # a worker of the first release reports no preemption
            self._on_preempted(timeline, event, timeline.last_token_at)
        if timeline.is_prefilling:
            timeline.has_blocks = True
        else:
            timeline.add_milestone(now, Change.STARTED, event.worker)

    def _on_preempted(self, timeline: Timeline, event: Event, at: float) -> None:
        timeline.num_preemptions += 1
        self.vllm_stats.preemptions += 1
        timeline.has_blocks = False
        if not timeline.is_prefilling:  # as in vLLM, a wait in mid-prefill is part of the prefill
            timeline.add_milestone(at, Change.PLACED, event.worker)

    def _on_move(self, timeline: Timeline, event: Event) -> None:
        source = timeline.worker
        destination = None if event.change is Change.FAILOVER else event.worker
        timeline.move_since_token = timeline.move_since_token or event.change
        move = Move(
            time=time.time(),
            kind=event.change,
            request=timeline.request.id,
            source=source.id if source else None,
            destination=destination.id if destination else None,
            tokens=len(timeline.sequence.record.tokens),
            workers=[name_of(worker) for worker in (source, destination) if worker],
        )
        self.activity.add_move(move)
        log_move(timeline, event.change, source, destination)

    def _on_tokens(self, timeline: Timeline, count: int, now: float) -> None:
        second = self.activity.second(now)
        if timeline.first_token_at is None:
            timeline.first_token_at = now
            ttft_s = now - timeline.request.arrived_at
            self._count_queue_time(timeline)
            self._metrics.first_token.observe(ttft_s)
            self.vllm_stats.on_first_token(timeline, ttft_s)
            second.add_first_token(ttft_s)
        else:
            gap_s = now - timeline.last_token_at
            timeline.longest_gap_s = max(timeline.longest_gap_s, gap_s)
            self._metrics.gap.observe(gap_s)
            self.vllm_stats.gap_s.observe(gap_s)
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

    def _count_queue_time(self, timeline: Timeline) -> None:
        """Call it once the start is final, which the first token may move back."""
        if timeline.started_at is not None:
            self._metrics.queue.observe(timeline.started_at - timeline.request.arrived_at)
