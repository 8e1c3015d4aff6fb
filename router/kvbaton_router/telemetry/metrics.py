"""The router's metrics of latency and of how requests end. No client chooses a label's value."""

from collections.abc import Iterable

from prometheus_client import CollectorRegistry, Counter

from kvbaton.replica.metrics import BUCKETS_S, histogram
from kvbaton_router.telemetry.buckets import Buckets, BucketsCollector
from kvbaton_router.telemetry.timeline import ENDINGS, MOVES, ObservedRequest, TargetVerdict, Usage


class RequestMetrics:
    def __init__(self, registry: CollectorRegistry) -> None:
        def counters(name: str, description: str, label: str, values: set[str]) -> Counter:
            """Makes a counter whose series all exist from the start."""
            counter = Counter(f"kvbaton_{name}", description, [label], registry=registry)
            for value in sorted(values):
                counter.labels(value)
            return counter

        outcomes = set(ENDINGS.values())
        causes = {name for name, outcome in ENDINGS.items() if outcome not in ("ok", "cancelled")}
        self._requests = counters("requests", "Requests, by how they ended.", "outcome", outcomes)
        self._errors = counters("request_errors", "Requests that got an error.", "cause", causes)
        self._verdicts = counters(
            "request_targets", "Requests, by the latency targets.", "verdict", set(TargetVerdict)
        )
        self.queue = histogram(registry, "queue_seconds", "From arrival until a worker starts.")
        self.first_token = histogram(registry, "first_token_seconds", "From arrival to a token.")
        self.gap = Buckets(BUCKETS_S)
        description = "Between two tokens of a stream."
        registry.register(BucketsCollector("kvbaton_token_gap_seconds", description, self.gap))
        self.move_pause = histogram(
            registry, "move_pause_seconds", "A gap in which the stream moved.", kind=MOVES
        )
        self._duration = histogram(registry, "request_seconds", "Time of successful requests.")
        self._tenant_tokens = Counter(
            "kvbaton_tenant_tokens",
            "Tokens, as replies report them.",
            ["tenant", "kind"],
            registry=registry,
        )
        self._tenant_requests = Counter(
            "kvbaton_tenant_requests",
            "Requests, by how they ended.",
            ["tenant", "outcome"],
            registry=registry,
        )

    def add_tenants(self, names: Iterable[str]) -> None:
        """A series must exist before its first count, or Prometheus misses that increase."""
        for name in names:
            self._count_usage(name, Usage())
            for outcome in sorted(set(ENDINGS.values())):
                self._tenant_requests.labels(name, outcome)

    def _count_usage(self, tenant: str, usage: Usage) -> None:
        self._tenant_tokens.labels(tenant, "prompt").inc(usage.prompt_tokens)
        self._tenant_tokens.labels(tenant, "cached").inc(usage.cached_tokens)
        self._tenant_tokens.labels(tenant, "output").inc(usage.output_tokens)

    def count(self, request: ObservedRequest, verdict: TargetVerdict | None) -> None:
        self._requests.labels(ENDINGS[request.ending]).inc()
        if request.ending == "ok":
            self._duration.observe(request.ended_at - request.arrived_at)
        elif ENDINGS[request.ending] != "cancelled":
            self._errors.labels(request.ending).inc()
        if request.tenant:
            self._tenant_requests.labels(request.tenant, ENDINGS[request.ending]).inc()
            self._count_usage(request.tenant, request.usage)
        if verdict:
            self._verdicts.labels(verdict).inc()
