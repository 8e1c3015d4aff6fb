"""The router and the workers as Ray Serve's replicas.

Serve takes the place of a kubelet, and uses the same probes and orders: its health check asks
/health, and its shutdown orders a drain.
"""

import asyncio
import contextlib
import dataclasses
import logging
import os
import secrets
from collections.abc import Coroutine
from typing import Any

import ray
from ray.experimental import internal_kv
from ray.serve.exceptions import RayServeException
from ray.serve.handle import DeploymentHandle
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send

from kvbaton.errors import SetupError, WorkerError
from kvbaton.net.sockets import join_address, listen
from kvbaton.protocol.lifecycle import PATH, State
from kvbaton_cli.commands.flags import CommonFlags, RouterFlags, WorkerFlags
from kvbaton_cli.commands.settings import router_settings, worker_settings
from kvbaton_cli.ray.ranks import Actors
from kvbaton_cli.runtime import cluster_token, logs
from kvbaton_cli.runtime.ports import Sockets
from kvbaton_cli.tools.admin_client import fetch
from kvbaton_router.settings import Address

log = logging.getLogger(__name__)

_DISCOVERY_TIMEOUT_S = 5
_TOKEN_KEY = "kvbaton/cluster-token"


@dataclasses.dataclass(frozen=True)
class Launch:
    """The application's arguments, which every replica gets."""

    model: str
    router: RouterFlags
    worker: WorkerFlags
    common: CommonFlags


def shared_token() -> str:
    """The cluster token for nodes that were given none.

    Ray's key-value store keeps it, so that it outlasts an update, when old and new replicas meet.
    """
    internal_kv._internal_kv_put(_TOKEN_KEY, secrets.token_urlsafe(32), overwrite=False)
    return str(internal_kv._internal_kv_get(_TOKEN_KEY), "ascii")


class _Replica:
    """Runs a router or a worker as a task on the event loop of a Serve replica.

    A subclass's `__init__` calls `_open` and then `_start`. Serve calls `check_health`, and awaits
    `__del__` to shut the replica down.
    """

    _service: "asyncio.Task[None] | None" = None
    _end_is_expected = True  # while it starts, and once Serve shuts it down
    _main: Address
    _admin: Address

    def _open(self, name: str, launch: Launch, port: int, admin_port: int) -> Sockets:
        """Sets up the log and the cluster token, and listens on this node's address."""
        logs.configure(launch.common.log_settings, name)
        if not os.environ.keys() & {cluster_token.FILE_VARIABLE, cluster_token.VARIABLE}:
            os.environ[cluster_token.VARIABLE] = shared_token()
        host = ray.util.get_node_ip_address()
        self._sockets = Sockets(listen(host, port, "port"), listen(host, admin_port, "admin_port"))
        self._main = self._sockets.main.getsockname()[:2]
        self._admin = self._sockets.admin.getsockname()[:2]
        return self._sockets

    async def _start(self, service: Coroutine[Any, Any, None], probes: Address) -> None:
        """Starts the service, and returns once it is ready. If it fails first, that is raised."""
        self._probes = join_address(*probes)
        self._service = asyncio.create_task(service)
        self._service.add_done_callback(self._on_end)
        while not self._service.done():
            with contextlib.suppress(SetupError):
                status, _ = await asyncio.to_thread(fetch, self._probes, "GET", "/ready")
                if status == 200:
                    self._end_is_expected = False
                    return
            await asyncio.wait([self._service], timeout=0.25)
        self._service.result()

    def _on_end(self, service: "asyncio.Task[None]") -> None:
        for listener in self._sockets:
            listener.close()
        if not self._end_is_expected:  # Serve starts another replica
            log.warning("this replica ends: %s", service.exception() or "it was drained")
            logs.exit_now(1)

    async def check_health(self) -> None:
        status, body = await asyncio.to_thread(fetch, self._probes, "GET", "/health")
        if status != 200:
            raise WorkerError(body)

    async def __del__(self) -> None:
        if self._service is None or self._service.done():
            return
        self._end_is_expected = True
        current_tokens = cluster_token.required()
        path = f"{PATH}?wanted={State.DRAINING}"
        admin = join_address(*self._admin)
        await asyncio.to_thread(fetch, admin, "POST", path, bearer=current_tokens()[0])
        await self._service


class WorkerReplica(_Replica):
    async def __init__(self, role: str, launch: Launch) -> None:  # type: ignore[misc]
        from kvbaton_decode.service import run_decode
        from kvbaton_prefill.service import run_prefill

        sockets = self._open(role, launch, port=0, admin_port=0)
        group = ray.util.get_current_placement_group()
        assert group
        launcher = Actors(group, launch.common.log_settings)
        settings = worker_settings(
            role, launch.model, launch.worker, launch.common, sockets, launcher
        )
        service = run_prefill(settings) if role == "prefill" else run_decode(settings)
        await self._start(service, self._admin)

    async def address(self) -> Address:
        return self._main


class RouterReplica(_Replica):
    async def __init__(  # type: ignore[misc]
        self, launch: Launch, port: int, admin_port: int, workers: list[DeploymentHandle[Any]]
    ) -> None:
        from kvbaton_router.service import run_router

        sockets = self._open("router", launch, port, admin_port)
        finders = [_WorkerFinder(handle) for handle in workers]
        settings = router_settings(launch.model, launch.router, launch.common, sockets, finders)
        settings = dataclasses.replace(settings, on_app=self._set_app)
        await self._start(run_router(settings), self._main)

    def _set_app(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, request: Request) -> Response:
        return _Forward(self._app)


class _Forward(Response):
    """Lets the router's own application answer a request that came through Serve's proxy."""

    def __init__(self, app: ASGIApp) -> None:
        super().__init__()
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self._app(scope, receive, send)


class _WorkerFinder:
    """Asks a deployment's replicas for their control ports. Nothing else uses Serve's handles."""

    def __init__(self, handle: DeploymentHandle[Any]) -> None:
        self._handle = handle
        self._found: set[Address] = set()

    async def __call__(self) -> set[Address]:
        # It fails while there is no replica, or while one hangs, which Serve soon removes.
        with contextlib.suppress(TimeoutError, ray.exceptions.RayError, RayServeException):
            asked = self._handle.broadcast("address")
            answers = await asked.results_async(
                timeout_s=_DISCOVERY_TIMEOUT_S, return_exceptions=True
            )
            self._found = {each for each in answers if isinstance(each, tuple)}
        return self._found
