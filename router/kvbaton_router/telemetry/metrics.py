"""The router's metrics of latency and of how requests end. Labels have fixed sets of values."""

from prometheus_client import CollectorRegistry, Counter

from kvbaton.replica.metrics import histogram
from kvbaton_router.telemetry.timeline import ENDINGS, MOVES, ObservedRequest, TargetVerdict


class RequestMetrics:
    def __init__(self, registry: CollectorRegistry) -> None:
        def counters(name: str, description: str, label: str, values: set[str]) -> Counter:
            """Makes a counter whose series all exist from the start."""
            counter = Counter(f"kvbaton_{name}", description, [label], registry=registry)
            for value in sorted(values):
                counter.labels(value)
            return counter

        outcomes = set(ENDINGS.values())
        causes = ENDINGS.keys() - {"ok", "cancelled"}
        self._requests = counters("requests", "Requests, by how they ended.", "outcome", outcomes)
        self._errors = counters("request_errors", "Requests that got an error.", "cause", causes)
        self._verdicts = counters(
            "request_targets", "Requests, by the latency targets.", "verdict", set(TargetVerdict)
        )
        self.queue = histogram(registry, "queue_seconds", "From arrival until a worker starts.")
        self.first_token = histogram(registry, "first_token_seconds", "From arrival to a token.")
        self.gap = histogram(registry, "token_gap_seconds", "Between two tokens of a stream.")
        self.move_pause = histogram(
            registry, "move_pause_seconds", "A gap in which the stream moved.", kind=MOVES
        )
        self._duration = histogram(registry, "request_seconds", "Time of successful requests.")

    def count(self, request: ObservedRequest, verdict: TargetVerdict | None) -> None:
        self._requests.labels(ENDINGS[request.ending]).inc()
        if request.ending == "ok":
            self._duration.observe(request.ended_at - request.arrived_at)
        elif request.ending != "cancelled":
            self._errors.labels(request.ending).inc()
        if verdict:
            self._verdicts.labels(verdict).inc()
