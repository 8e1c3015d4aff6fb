"""A worker's HTTP port: probes, metrics and orders."""

from itertools import starmap

from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from kvbaton.core.counters import Counters
from kvbaton.net.http import probe_response
from kvbaton.protocol.lifecycle import Report, State
from kvbaton.replica.metrics import Gauge, Labelled, Metrics, histogram
from kvbaton.replica.orders import Orders
from kvbaton.transport.devices import rdma_ports
from kvbaton.transport.routes import Transport
from kvbaton.worker.driver import Driver
from kvbaton.worker.settings import WorkerSettings


class Admin:
    """It answers while the model loads, when there is no driver yet."""

    def __init__(self, orders: Orders, settings: WorkerSettings) -> None:
        self.driver: Driver | None = None
        self.why_unready: str | None = None  # what holds up the start
        self._stall_timeout_s = settings.stall_timeout_s
        self._ranks = settings.ranks
        self._orders = orders
        self._expects_rdma = settings.require_rdma or bool(rdma_ports())
        metrics = Metrics(self._counters, self._gauges, self._labelled)
        self._read_times = histogram(
            metrics.registry, "kv_read_seconds", "Of reads that ended well.", transport=Transport
        )
        routes = {"/health": self._health, "/ready": self._ready, "/metrics": metrics.respond}
        self.app = Starlette(routes=[*starmap(Route, routes.items()), orders.route(self._report)])

    def attach(self, driver: Driver) -> None:
        self.driver = driver
        driver.group.on_read_time = lambda by, took_s: self._read_times.labels(by).observe(took_s)

    def _report(self) -> Report:
        if self.driver is None:
            return Report([State.STARTING] * self._ranks, 0, leaving=False)
        engine, stalled = self.driver.engine, self._status() == "stalled"
        ranks = [engine.state, *(each.state for each in self.driver.group.followers.all)]
        return Report(ranks, len(engine.sequences), engine.leaving, stalled, engine.usage())

    def _status(self) -> str:
        if self.driver is None:
            return State.STARTING
        stalled = self.driver.steps.stalled_s() >= self._stall_timeout_s
        return "stalled" if stalled else self.driver.engine.state

    async def _health(self, _: Request) -> Response:
        return probe_response(passed=self._status() != "stalled", status=self._status())

    async def _ready(self, _: Request) -> Response:
        if self.driver is None and self.why_unready:
            return JSONResponse({"status": State.STARTING, "reason": self.why_unready}, 503)
        return probe_response(passed=self._status() == State.READY, status=self._status())

    def _counters(self) -> Counters:
        return self.driver.engine.counters if self.driver else Counters()

    def _labelled(self) -> list[Labelled]:
        """Peers have new names at each start, so they would make labels without bound."""
        peers, asked = dict.fromkeys(Transport, 0), dict.fromkeys(Transport, 0)
        if self.driver:
            asked = dict(self.driver.group.bytes_asked())
            for route in self.driver.group.peers().values():
                peers[route.transport] += 1
        states = {each: each == self._status() for each in (*State, "stalled")}
        return [
            Labelled("worker_state", "1 for the state that it is in.", "state", states),
            Labelled("kv_peers", "Workers that NIXL is connected to.", "transport", peers),
            Labelled("kv_read_bytes_total", "KV bytes in reads that began.", "transport", asked),
        ]

    def _gauges(self) -> list[Gauge]:
        if self.driver is None:
            return []
        engine, model = self.driver.engine, self.driver.model
        status, pool = engine.status(), engine.pool
        return [
            ("sequences_running", "Sequences that hold blocks.", status.running),
            ("sequences_waiting", "Sequences that wait for blocks or compute.", status.waiting),
            ("grammars", "Sequences that follow a grammar.", len(model.guides)),
            ("runner_sequences", "Sequences in the step loop.", len(model.runner.sequences)),
            ("kv_blocks", "Blocks in the KV pool.", pool.size),
            ("kv_blocks_used", "Blocks held, leased or quarantined.", pool.num_used),
            ("kv_usage_ratio", "The same, as a share of the pool.", pool.num_used / pool.size),
            ("kv_blocks_quarantined", "Blocks under abandoned reads.", len(pool.quarantined)),
            ("kv_leases", "Sequences whose blocks are leased.", len(engine.source.exports)),
            ("kv_reads", "Reads of other workers' KV in flight.", len(engine.destination.reading)),
            ("kv_pool_bytes", "Size of the KV pool.", pool.size * model.memory_plan.block_bytes),
            ("weight_bytes", "Size of the weights.", model.memory_plan.weight_bytes),
            ("rdma_expected", "1 if RDMA is required, or the host has it.", self._expects_rdma),
            ("stall_seconds", "That a step has made no progress.", self.driver.steps.stalled_s()),
            self._orders.drain_gauge(),
        ]
