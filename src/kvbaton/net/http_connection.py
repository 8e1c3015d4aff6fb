"""One HTTP/1.1 connection: uvicorn's httptools protocol, with what it lacks.

That protocol has no deadline but keep-alive, which any byte cancels, and no bound on headers or on
pipelined requests. It also drops the body of a request that offers an upgrade to HTTP/2.

The other servers keep that body, but each streamed token would pay for it. Measured with 200-byte
chunks on two shared cores, a chunk costs 7 microseconds here, 13 to 22 with uvicorn's h11 protocol,
17 with Granian, and 23 to 36 with Hypercorn. They also take 8 to 20 times as long to read a body in
small chunks. uvicorn's zttp protocol has no more deadlines than this one, and aiohttp does not
serve ASGI, which Ray Serve needs. So this class adds the rest, and nothing to the path of a write.

uvicorn does not document the attributes that are used here, so its version has an upper bound.
"""

import asyncio
import socket
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, cast

import httptools
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol, RequestResponseCycle

from kvbaton.net.http_limits import ConnectionTable, Limits


@dataclass(frozen=True)
class Port:
    """What the connections to one listening socket share."""

    limits: Limits
    table: ConnectionTable
    replying: set["Connection"] = field(default_factory=set)


class _BadRequest(Exception):
    """Stops the parser. Its text is for the client."""


class Connection(HttpToolsProtocol):
    """Whenever the application holds no request of this connection, one deadline is running.

    Only a new request or the end of a reply can put that deadline off; stray bytes cannot. While
    the application holds a request, the deadlines are its own. An offered upgrade is declined, and
    the request is served as if it had made none.
    """

    def __init__(self, port: Port, **uvicorn_arguments: Any) -> None:
        super().__init__(**uvicorn_arguments)
        self._port = port
        self._limits = port.limits
        self._timer: asyncio.TimerHandle | None = None
        self._deadline = 0.0
        self._unanswered: deque[RequestResponseCycle] = deque()
        self._in_request = False  # some of a request has arrived, but not all
        self._keeps_alive = False  # what the latest request asked for
        self._lingering = False  # see `_linger`
        self._bytes_without_progress = 0  # since the last end of headers, or part of a body

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        # The kernel ends a connection whose client takes no more data, or has vanished, even if
        # the application has finished with it.
        unread_ms = int(self._limits.unread_s * 1000)
        tcp_socket = transport.get_extra_info("socket")
        tcp_socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, unread_ms)
        self._close_in(self._limits.request_s)
        self._port.table.add(transport)

    def connection_lost(self, exc: Exception | None) -> None:
        self._cancel_deadline()
        self._port.table.remove(self.transport)
        self._port.replying.discard(self)
        for cycle in self._unanswered:  # uvicorn tells only the last of pipelined requests
            cycle.disconnected = True
            cycle.message_event.set()
        self._unanswered.clear()
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        if self._lingering:
            return
        self._bytes_without_progress += len(data)
        try:
            self._parse(data)
            self._check_header_size(self._bytes_without_progress)
        except _BadRequest as error:
            self.send_400_response(str(error))
            return
        is_stray = not (self._in_request or self._unanswered)
        if is_stray and self._deadline > self.loop.time() + self._limits.request_s:
            self._close_in(self._limits.request_s)

    def _parse(self, data: bytes) -> None:
        while data:
            try:
                self.parser.feed_data(data)
                return
            except httptools.HttpParserUpgrade as upgrade:
                # The parser has stopped before the body, and only a new one will read that.
                body_start = upgrade.args[0]
                data = self._head_without_upgrade() + data[body_start:]
                self.parser = httptools.HttpRequestParser(self)
                self.parser.set_dangerous_leniencies(lenient_data_after_close=True)  # as uvicorn
            except httptools.HttpParserError as error:
                if isinstance(error.__context__, _BadRequest):
                    raise error.__context__ from None
                raise _BadRequest("Invalid HTTP request received.") from None

    def _head_without_upgrade(self) -> bytes:
        method, version = self.parser.get_method(), self.parser.get_http_version().encode()
        lines = [b"%b %b HTTP/%b" % (method, self.url, version)]
        lines += [b"%b: %b" % (name, value) for name, value in self.headers if name != b"upgrade"]
        return b"\r\n".join(lines) + b"\r\n\r\n"

    def _check_header_size(self, size: int) -> None:
        if size > self._limits.header_bytes:
            raise _BadRequest(f"The headers are larger than {self._limits.header_bytes >> 10} KiB.")

    def on_message_begin(self) -> None:
        super().on_message_begin()
        self._in_request = True
        if not self._unanswered:
            self._close_in(self._limits.request_s)
            self._port.table.mark_waiting(self.transport)

    def on_headers_complete(self) -> None:
        self._bytes_without_progress = 0
        self._check_header_size(len(self.url) + sum(len(k) + len(v) for k, v in self.headers))
        if self.parser.get_method() == b"CONNECT":  # the parser takes it for an upgrade too
            raise _BadRequest("This server is not a proxy.")
        if self.parser.should_upgrade():
            return
        if len(self._unanswered) >= self._limits.pipelined_requests:
            raise _BadRequest(f"More than {len(self._unanswered)} requests are pipelined.")
        super().on_headers_complete()
        self._unanswered.append(self.cycle)
        self._cancel_deadline()
        # A reply that starts before the body has arrived is the connection's last.
        self._keeps_alive = self.cycle.keep_alive
        self.cycle.keep_alive = False
        self.cycle.transport = cast(asyncio.Transport, _EarlyReply(self.transport, self._linger))

    def on_body(self, body: bytes) -> None:
        self._bytes_without_progress = 0
        super().on_body(body)
        if self not in self._port.replying:
            self._port.table.mark_waiting(self.transport)

    def on_message_complete(self) -> None:
        if self.parser.should_upgrade():
            return
        super().on_message_complete()
        self._in_request = False
        self._bytes_without_progress = 0
        self.cycle.transport = self.transport
        if not self.cycle.response_started:
            self.cycle.keep_alive = self._keeps_alive
        self._port.replying.add(self)
        self._port.table.mark_replying(self.transport)

    def on_response_complete(self) -> None:
        super().on_response_complete()
        self._unanswered.popleft()
        if not self._unanswered:
            self._close_in(
                self._limits.request_s if self._in_request else self._limits.keep_alive_s
            )
            self._port.replying.discard(self)
            self._port.table.mark_waiting(self.transport)

    def shutdown(self) -> None:
        self._keeps_alive = False
        super().shutdown()

    def timeout_keep_alive_handler(self) -> None:
        """The one deadline covers keep-alive too."""

    def _linger(self) -> None:
        """Ends our side after an early reply, and discards the rest of the request's body.

        A close would reset the connection, and a client that is still sending would lose the reply.
        """
        if not self.transport.is_closing():
            self._lingering = True
            self.transport.write_eof()
            self._close_in(self._limits.request_s)

    def _close_in(self, seconds: float) -> None:
        self._cancel_deadline()
        self._deadline = self.loop.time() + seconds
        self._timer = self.loop.call_later(seconds, self.transport.close)

    def _cancel_deadline(self) -> None:
        if self._timer:
            self._timer.cancel()


class _EarlyReply:
    """The transport as a reply sees it while the request's body is still arriving."""

    def __init__(self, transport: asyncio.Transport, close: Callable[[], None]) -> None:
        self.write = transport.write
        self.is_closing = transport.is_closing
        self.close = close
