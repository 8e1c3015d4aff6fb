"""The admin port: metrics, the workers and the status page."""

from typing import Any

import msgspec
from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from kvbaton.net.auth import has_bearer
from kvbaton.net.sockets import join_address
from kvbaton.protocol.lifecycle import Report
from kvbaton.replica.metrics import Metrics
from kvbaton.replica.orders import Orders
from kvbaton_router.api import status_page
from kvbaton_router.api.admission import Admission
from kvbaton_router.api.auth import require_bearer
from kvbaton_router.api.errors import HANDLERS, ApiError
from kvbaton_router.dispatcher import Dispatcher
from kvbaton_router.settings import RouterSettings
from kvbaton_router.supervision.state import Worker
from kvbaton_router.telemetry.observer import Observer


class AdminApi:
    """Serves the routes for operators and the controller, on the event loop.

    All need the cluster token, except /metrics and the status page, which asks for it.
    """

    def __init__(
        self,
        dispatcher: Dispatcher,
        admission: Admission,
        settings: RouterSettings,
        orders: Orders,
        metrics: Metrics,
        observer: Observer,
    ) -> None:
        self._dispatcher = dispatcher
        self._supervisor = dispatcher.supervisor
        self._admission = admission
        self._tokens = settings.cluster_tokens
        self._model_name = settings.served_model_name
        self._orders = orders
        self._observer = observer
        routes = [
            Route("/metrics", metrics.respond),
            Route("/admin/workers", self._workers),
            Route("/admin/workers/{id}/drain", self._drain, methods=["POST"]),
            Route("/admin/workers/{id}/disconnect", self._disconnect, methods=["POST"]),
            Route("/admin/status", self._page),
            Route("/admin/activity", self._activity),
            orders.route(self._report),
        ]
        self.app = Starlette(routes=routes, exception_handlers=HANDLERS)

    async def _workers(self, request: Request) -> Response:
        require_bearer(request, self._tokens(), "cluster token")
        workers = self._supervisor.fleet.workers.values()
        return JSONResponse({"workers": [self._describe(worker) for worker in workers]})

    async def _drain(self, request: Request) -> Response:
        worker_id = self._named_worker(request)
        self._dispatcher.drain_worker(worker_id)
        return JSONResponse({"id": worker_id, "state": "draining"})

    async def _disconnect(self, request: Request) -> Response:
        """Breaks a worker's link, as a proxy might. The router dials the worker again."""
        worker_id = self._named_worker(request)
        self._dispatcher.connections[worker_id].link.abort("an operator broke the link")
        return JSONResponse({"id": worker_id, "state": "disconnected"})

    def _named_worker(self, request: Request) -> str:
        """Checks the token, and returns the id in the path if there is such a worker."""
        require_bearer(request, self._tokens(), "cluster token")
        worker_id: str = request.path_params["id"]
        if worker_id not in self._supervisor.fleet.workers:
            raise ApiError(404, f"there is no worker {worker_id[:200]!r}", code="worker_not_found")
        return worker_id

    async def _page(self, request: Request) -> Response:
        return status_page.respond(authorized=has_bearer(request, self._tokens()))

    async def _activity(self, request: Request) -> Response:
        require_bearer(request, self._tokens(), "cluster token")
        supervisor = self._supervisor
        report = {
            "model": self._model_name,
            "state": self._admission.state,
            "targets": self._observer.targets,
            "waiting": len(supervisor.unstarted),
            "running": len(supervisor.sequences) - len(supervisor.unstarted),
            "totals": supervisor.counters,
            "workers": [self._describe(worker) for worker in supervisor.fleet.workers.values()],
            **self._observer.activity.report(),
        }
        return Response(msgspec.json.encode(report), media_type="application/json")

    def _report(self) -> Report:
        return Report([self._admission.state], self._admission.open_requests, self._orders.leaving)

    def _describe(self, worker: Worker) -> dict[str, Any]:
        """Workers report every change at once, so this is only as old as the link's delay."""
        hello, status = worker.hello, worker.status
        connection = self._dispatcher.connections[hello.id]
        open_pairs = self._supervisor.fleet.breakers.open_pairs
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
            "metrics_url": f"http://{join_address(connection.host, hello.admin_port)}/metrics",
            "version": hello.version,
            "fingerprint": hello.fingerprint.short,
            "weights": hello.fingerprint.dtype,
            "kv_dtype": hello.fingerprint.kv_dtype,
            "transports": connection.transports,
            "unreadable_sources": unreadable_sources,
            "max_running": hello.max_running,
            "features": hello.features,
        }
