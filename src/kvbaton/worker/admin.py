"""A worker's HTTP port: probes, metrics and orders."""

from dataclasses import dataclass

from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from kvbaton.core.counters import Counters
from kvbaton.counters import counter
from kvbaton.net.http import probe_response
from kvbaton.offload.stats import Cause, Counts
from kvbaton.protocol.lifecycle import Report, State
from kvbaton.protocol.prefix_query import Tier
from kvbaton.replica.metrics import Gauge, Labelled, Metrics, StateMetrics, histogram
from kvbaton.replica.orders import Orders
from kvbaton.transport.devices import rdma_ports
from kvbaton.transport.routes import Transport
from kvbaton.worker.driver import Driver
from kvbaton.worker.settings import WorkerSettings

_STALLED = "stalled"  # reported in place of the state while a step makes no progress


@dataclass
class _TierCounters:
    kv_offload_saved_bytes: int = counter("KV bytes put into host memory, plus those put on disk.")


class Admin:
    """Reads the worker's state at each request, on the event loop, and changes none of it.

    It already answers while the model loads, so it gets its driver later, by `attach`.
    """

    def __init__(self, orders: Orders, settings: WorkerSettings) -> None:
        self.driver: Driver | None = None
        self.why_unready: str | None = None  # what holds up the start
        self._stall_timeout_s = settings.stall_timeout_s
        self._num_ranks = settings.ranks
        self._orders = orders
        self._expects_rdma = settings.require_rdma or bool(rdma_ports())
        metrics = Metrics(self._counters, self._gauges, self._labelled)
        metrics.registry.register(StateMetrics(self._tier_counters, lambda: [], self._by_tier))
        self._read_times = histogram(
            metrics.registry, "kv_read_seconds", "Time of successful reads.", transport=Transport
        )
        routes = [
            Route("/health", self._health),
            Route("/ready", self._ready),
            Route("/metrics", metrics.respond),
            orders.route(self._report),
        ]
        self.app = Starlette(routes=routes)

    def attach(self, driver: Driver) -> None:
        self.driver = driver

    def on_read_time(self, transport: Transport, took_s: float) -> None:
        self._read_times.labels(transport).observe(took_s)

    def _report(self) -> Report:
        if self.driver is None:
            return Report([State.STARTING] * self._num_ranks, load=0, leaving=False)
        engine = self.driver.engine
        follower_states = [follower.state for follower in self.driver.group.followers.all]
        return Report(
            ranks=[engine.state, *follower_states],
            load=len(engine.sequences),
            leaving=engine.leaving,
            stalled=self._status() == _STALLED,
            usage=engine.usage(),
        )

    def _status(self) -> str:
        if self.driver is None:
            return State.STARTING
        stalled = self.driver.steps.stalled_s() >= self._stall_timeout_s
        return _STALLED if stalled else self.driver.engine.state

    async def _health(self, _: Request) -> Response:
        return probe_response(passed=self._status() != _STALLED, status=self._status())

    async def _ready(self, _: Request) -> Response:
        if self.driver is None and self.why_unready:
            return JSONResponse({"status": State.STARTING, "reason": self.why_unready}, 503)
        return probe_response(passed=self._status() == State.READY, status=self._status())

    def _counters(self) -> Counters:
        return self.driver.engine.counters if self.driver else Counters()

    def _labelled(self) -> list[Labelled]:
        """Counts peers by transport: their names are new at each start, so cannot be labels."""
        peers = dict.fromkeys(Transport, 0)
        asked = dict.fromkeys(Transport, 0)
        if self.driver:
            asked = dict(self.driver.group.bytes_asked())
            for route in self.driver.group.peers().values():
                peers[route.transport] += 1
        states = {state: state == self._status() for state in (*State, _STALLED)}
        return [
            Labelled("worker_state", "1 for the state that it is in.", "state", states),
            Labelled("kv_peers", "Workers that NIXL is connected to.", "transport", peers),
            Labelled("kv_read_bytes_total", "KV bytes in reads that began.", "transport", asked),
        ]

    def _tier_counts(self) -> Counts:
        return self.driver.tiers.counts() if self.driver and self.driver.tiers else Counts()

    def _tier_counters(self) -> _TierCounters:
        return _TierCounters(self._tier_counts().saved_bytes)

    def _by_tier(self) -> list[Labelled]:
        fetched = dict.fromkeys(Tier, 0)
        if self.driver:
            fetched.update(self.driver.engine.fetched_tokens)
        errors = dict.fromkeys(Cause, 0) | self._tier_counts().errors
        return [
            Labelled(
                "prefix_fetched_tokens_total", "Tokens fetched and not computed.", "tier", fetched
            ),
            Labelled("kv_offload_errors_total", "Failures of a tier.", "cause", errors),
        ]

    def _gauges(self) -> list[Gauge]:
        if self.driver is None:
            return []
        engine = self.driver.engine
        model = self.driver.model
        status = engine.status()
        pool = engine.pool
        return [
            ("sequences_running", "Sequences that hold blocks.", status.running),
            ("sequences_waiting", "Sequences that wait for blocks or compute.", status.waiting),
            ("grammars", "Sequences that follow a grammar.", len(model.guides)),
            ("runner_sequences", "Sequences in the step loop.", len(model.runner.sequences)),
            ("kv_blocks", "Blocks in the KV pool.", pool.size),
            ("kv_blocks_used", "Blocks held, leased or quarantined.", pool.num_used),
            ("kv_usage_ratio", "Share of the KV blocks in use.", pool.num_used / pool.size),
            ("kv_blocks_quarantined", "Blocks under abandoned reads.", len(pool.quarantined)),
            ("kv_leases", "Sequences whose blocks are leased.", len(engine.source.exports)),
            ("kv_reads", "Reads of other workers' KV in flight.", len(engine.destination.reading)),
            ("kv_pool_bytes", "Size of the KV pool.", pool.size * model.memory_plan.block_bytes),
            ("weight_bytes", "Size of the weights.", model.memory_plan.weight_bytes),
            ("rdma_expected", "1 if RDMA is required, or the host has it.", self._expects_rdma),
            ("stall_seconds", "Time since a step made progress.", self.driver.steps.stalled_s()),
            ("audit_faults", "Audits that found this worker at fault.", engine.num_audit_faults),
            self._orders.drain_gauge(),
        ]
