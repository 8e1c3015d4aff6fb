"""Serves an ASGI application on an open socket, inside a service's own event loop."""

import asyncio
import contextlib
import functools
import logging
import socket
from collections.abc import AsyncIterator, Iterator
from typing import cast

import uvicorn
from starlette.responses import JSONResponse, Response
from starlette.types import ASGIApp, Receive, Scope, Send

from kvbaton.net.http_connection import Connection, Port
from kvbaton.net.http_limits import ConnectionTable, Limits
from kvbaton.net.request_id import with_request_ids

log = logging.getLogger(__name__)

_DEFAULT_LIMITS = Limits()


class _Server(uvicorn.Server):
    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield  # the service decides when to stop, since it must drain first


@functools.cache
def _process_table() -> ConnectionTable:
    return ConnectionTable.within_file_limit()


@contextlib.asynccontextmanager
async def serving(
    app: ASGIApp,
    listener: socket.socket,
    limits: Limits = _DEFAULT_LIMITS,
    table: ConnectionTable | None = None,
) -> AsyncIterator[None]:
    """Serves `app` on the running event loop until the block ends.

    Open replies then get 5 seconds to finish. By default all ports of a process share one table of
    connections, as they share its limit on files.
    """
    port = Port(limits, _process_table() if table is None else table)
    config = uvicorn.Config(
        _within_max_replies(app, port),
        http=cast(type[asyncio.Protocol], functools.partial(Connection, port)),
        ws="none",
        lifespan="off",
        log_config=None,
        access_log=False,
        server_header=False,
        timeout_keep_alive=0,  # Connection ignores this timer, which could outlive it
        timeout_graceful_shutdown=5,
    )
    server = _Server(config)
    task = asyncio.create_task(server.serve([listener]))
    try:
        yield
    finally:
        server.should_exit = True
        await task


def _within_max_replies(app: ASGIApp, port: Port) -> ASGIApp:
    """Answers 429 while the port is full. It refuses only what can take long, so no probe."""
    message = f"the server is overloaded: it is answering {port.table.max_replies} connections"
    error = {"message": message, "type": "rate_limit_error", "param": None, "code": "overloaded"}
    refusal = JSONResponse({"error": error}, 429, {"Retry-After": "1", "Connection": "close"})

    @with_request_ids
    async def refuse(scope: Scope, receive: Receive, send: Send) -> None:
        fields = {"ending": "overloaded", "outcome": "refused", "status": 429, "reason": message}
        log.info("a request was refused unread: %s", message, extra=fields)
        await refusal(scope, receive, send)

    async def limited(scope: Scope, receive: Receive, send: Send) -> None:
        is_full = len(port.replying) > port.table.max_replies
        respond = refuse if is_full and _can_take_long(scope) else app
        await respond(scope, receive, send)

    return limited


def _can_take_long(scope: Scope) -> bool:
    """A stored response may be large, or be followed until it ends."""
    return scope["method"] == "POST" or "/v1/responses/" in scope["path"]


def probe_response(*, passed: bool, status: str) -> Response:
    return JSONResponse({"status": status}, 200 if passed else 503)
