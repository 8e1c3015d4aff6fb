"""How a replica learns that it must drain or stop: by a signal, or from the controller."""

import asyncio
import logging
import signal
import threading
import time
from collections.abc import Callable

import msgspec
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from kvbaton.net.auth import Tokens, has_bearer
from kvbaton.protocol.lifecycle import PATH, Order, Report, State
from kvbaton.replica.metrics import Gauge

log = logging.getLogger(__name__)


def on_signals(action: Callable[[], None]) -> None:
    """Has the running event loop call `action` on SIGTERM and SIGINT.

    It does nothing off the main thread, as under Ray, where the signals belong to someone else.
    """
    if threading.current_thread() is threading.main_thread():
        for signum in (signal.SIGTERM, signal.SIGINT):
            asyncio.get_running_loop().add_signal_handler(signum, action)


class Orders:
    """What a router or a worker has been told to do, by a signal or on its admin port.

    It only records the orders, and the service carries them out:

    - The event `drain` means: take no new work, and exit once the open work has ended or moved.
    - The event `stop` means: exit without waiting for that. It is never set without `drain`.
    - `leaving` means that a drain will come soon. Unlike the events, it can be taken back.

    Make it and use it on the event loop. It takes over SIGTERM and SIGINT, which set `drain`.
    """

    def __init__(
        self,
        tokens: Tokens,
        pod_uid: str | None,
        on_leaving: Callable[[bool], None] = lambda _: None,
    ) -> None:
        """`on_leaving` is called for each order that has `leaving`, before that is answered."""
        self.drain = asyncio.Event()
        self.stop = asyncio.Event()
        self.leaving = False
        self._tokens = tokens
        self._pod_uid = pod_uid
        self._on_leaving = on_leaving
        self._draining_since: float | None = None
        on_signals(self.begin_drain)

    def begin_drain(self) -> None:
        """Sets `drain`. Calling it again changes nothing."""
        if self._draining_since is None:
            self._draining_since = time.monotonic()
        self.drain.set()

    def drain_gauge(self) -> Gauge:
        seconds = time.monotonic() - self._draining_since if self._draining_since else 0
        return "drain_seconds", "How long this process has been draining, or 0.", seconds

    def route(self, report: Callable[[], Report]) -> Route:
        """The admin route that takes an order, and answers with what `report` then returns."""

        async def respond(request: Request) -> Response:
            if not has_bearer(request, self._tokens()):
                return _error(401, "send the cluster token as a bearer token")
            try:
                order = msgspec.convert(dict(request.query_params), Order, strict=False)
            except msgspec.ValidationError as error:
                return _error(400, str(error))
            if order.pod_uid not in (None, self._pod_uid):
                return _error(409, "the order is for a pod that had this address before")
            self._obey(order)
            return Response(msgspec.json.encode(report()), media_type="application/json")

        return Route(PATH, respond, methods=["POST"])

    def _obey(self, order: Order) -> None:
        if order.leaving is not None:
            self.leaving = order.leaving
            self._on_leaving(order.leaving)
        if order.wanted in (State.DRAINING, State.STOPPED) and not self.drain.is_set():
            log.info("ordered to drain")
            self.begin_drain()
        if order.wanted is State.STOPPED:
            self.stop.set()


def _error(status: int, message: str) -> Response:
    return JSONResponse({"error": {"message": message}}, status)
