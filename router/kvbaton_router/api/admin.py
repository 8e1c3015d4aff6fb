"""The admin port: metrics, the workers and the status page."""

import secrets
import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

import msgspec
from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from kvbaton import __version__
from kvbaton.net.auth import has_bearer
from kvbaton.net.sockets import join_address
from kvbaton.protocol.cache_groups import kv_groups
from kvbaton.protocol.lifecycle import Report
from kvbaton.replica.metrics import Metrics, scrape_response
from kvbaton.replica.orders import Orders
from kvbaton.replica.place import node_of
from kvbaton_router.api.admission import Admission
from kvbaton_router.api.auth import require_cluster_token
from kvbaton_router.api.errors import HANDLERS, ApiError
from kvbaton_router.api.status.page import page_response
from kvbaton_router.api.status.peers import Peers, distinct
from kvbaton_router.api.status.report import RouterIdentity, RouterReport, overview_of
from kvbaton_router.api.vllm_metrics import VllmMetrics
from kvbaton_router.pool import ModelPool
from kvbaton_router.settings import RouterSettings
from kvbaton_router.supervision.state import Worker
from kvbaton_router.telemetry.observer import Observer


class AdminApi:
    """Serves the routes for operators and the controller, on the event loop.

    All need the cluster token, except /metrics and the status page, which asks for it.
    """

    def __init__(
        self,
        pools: Sequence[ModelPool],
        admission: Admission,
        settings: RouterSettings,
        orders: Orders,
        metrics: Metrics,
        observer: Observer,
    ) -> None:
        self._pools = pools
        self._admission = admission
        self._tokens = settings.cluster_tokens
        self._orders = orders
        self._observer = observer
        self._own_metrics = metrics
        self._vllm_metrics = VllmMetrics(pools, names_adapters=True)
        self._peers = Peers(settings.routers, settings.cluster_tokens, settings.admin.family)
        self._id = secrets.token_hex(8)
        self._pod = settings.pod_name
        self._node = node_of(settings.pod_name, settings.node_name)
        self._started_at = time.monotonic()
        routes = [
            Route("/metrics", self._metrics),
            Route("/admin/workers", self._workers),
            Route("/admin/workers/{id}/drain", self._drain, methods=["POST"]),
            Route("/admin/workers/{id}/disconnect", self._disconnect, methods=["POST"]),
            Route("/admin/status", self._page),
            Route("/admin/activity", self._activity),
            Route("/admin/overview", self._overview),
            orders.route(self._report),
        ]
        self.app = Starlette(routes=routes, exception_handlers=HANDLERS)

    async def _metrics(self, _: Request) -> Response:
        return scrape_response(self._own_metrics.render() + self._vllm_metrics.render())

    async def _workers(self, request: Request) -> Response:
        require_cluster_token(request, self._tokens())
        return JSONResponse({"workers": self._describe_workers()})

    async def _drain(self, request: Request) -> Response:
        pool, worker_id = self._named_worker(request)
        pool.dispatcher.drain_worker(worker_id)
        return JSONResponse({"id": worker_id, "state": "draining"})

    async def _disconnect(self, request: Request) -> Response:
        """Breaks a worker's link, as a proxy might. The router dials the worker again."""
        pool, worker_id = self._named_worker(request)
        pool.dispatcher.connections[worker_id].link.abort("an operator broke the link")
        return JSONResponse({"id": worker_id, "state": "disconnected"})

    def _named_worker(self, request: Request) -> tuple[ModelPool, str]:
        """Checks the token, and returns the id in the path if some pool has such a worker."""
        require_cluster_token(request, self._tokens())
        worker_id: str = request.path_params["id"]
        for pool in self._pools:
            if worker_id in pool.supervisor.fleet.workers:
                return pool, worker_id
        raise ApiError(404, f"there is no worker {worker_id[:200]!r}", code="worker_not_found")

    async def _page(self, request: Request) -> Response:
        return page_response(authorized=has_bearer(request, self._tokens()))

    async def _activity(self, request: Request) -> Response:
        require_cluster_token(request, self._tokens())
        return _json(self._own_activity())

    async def _overview(self, request: Request) -> Response:
        """Gives the activity of all routers together."""
        require_cluster_token(request, self._tokens())
        own = msgspec.json.decode(msgspec.json.encode(self._own_activity()), type=RouterReport)
        return _json(overview_of(distinct(own, await self._peers.ask())))

    def _own_activity(self) -> dict[str, Any]:
        """Gives a RouterReport, whose workers have all the fields of /admin/workers."""
        now = time.monotonic()
        activity = self._observer.activity
        supervisors = [pool.supervisor for pool in self._pools]
        totals: Counter[str] = Counter()
        for supervisor in supervisors:
            totals.update(asdict(supervisor.counters))
        num_waiting = sum(len(supervisor.waiting()) for supervisor in supervisors)
        uptime_s = now - self._started_at
        return {
            "router": RouterIdentity(self._id, self._pod, self._node, __version__, uptime_s),
            "model": ", ".join(pool.model.name for pool in self._pools),
            "state": self._admission.state,
            "targets": self._observer.targets,
            "waiting": num_waiting,
            "running": sum(len(supervisor.sequences) for supervisor in supervisors) - num_waiting,
            "totals": dict(totals),
            "workers": self._describe_workers(),
            "seconds": activity.seconds(now),
            "handoffs": list(activity.handoffs),
            "other_moves": list(activity.other_moves),
            "errors": activity.errors(now),
            "slowest": activity.slowest(now),
        }

    def _report(self) -> Report:
        return Report([self._admission.state], self._admission.open_requests, self._orders.leaving)

    def _describe_workers(self) -> list[dict[str, Any]]:
        return [
            self._describe(pool, worker)
            for pool in self._pools
            for worker in pool.supervisor.fleet.workers.values()
        ]

    def _describe(self, pool: ModelPool, worker: Worker) -> dict[str, Any]:
        """Workers report every change at once, so this is only as old as the link's delay."""
        hello, status = worker.hello, worker.status
        connection = pool.dispatcher.connections[hello.id]
        open_pairs = pool.supervisor.fleet.breakers.open_pairs
        unreadable_sources = [source for source, reader in open_pairs if reader == hello.id]
        return {
            "id": hello.id,
            "role": hello.role,
            "state": status.state,
            "leaving": status.leaving,
            "address": join_address(connection.host, connection.port),
            "pid": hello.rank_pids[0],
            "rank_pids": hello.rank_pids,
            "running": status.running,
            "waiting": status.waiting,
            "kv_blocks_used": status.kv_blocks_used,
            "kv_blocks_total": hello.endpoint.blocks,
            "cache_groups": len(kv_groups(hello.cache_groups)),
            "state_blocks": hello.cache_groups[-1].state_blocks,
            "metrics_url": f"http://{join_address(connection.host, hello.admin_port)}/metrics",
            "version": hello.version,
            "fingerprint": hello.fingerprint.short,
            "weights": hello.fingerprint.dtype,
            "kv_dtype": hello.fingerprint.kv_dtype,
            "transports": connection.transports,
            "unreadable_sources": unreadable_sources,
            "max_running": hello.max_running,
            "features": hello.features,
            "model": pool.model.name,
            "adapters": status.adapters,
            "pod": hello.pod,
            "node": hello.node,
        }


def _json(value: object) -> Response:
    return Response(msgspec.json.encode(value), media_type="application/json")
