"""Writes a generation to its client, and stops as soon as the client leaves."""

import asyncio
from collections.abc import Awaitable, Callable, Mapping
from itertools import starmap

import msgspec
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from kvbaton_router.api.dialects.interface import Formatter
from kvbaton_router.api.errors import ApiError, ErrorBody, error_response
from kvbaton_router.api.generation import Generation
from kvbaton_router.api.resuming.events import TrackedEvents

STREAM_HEADERS = {
    "content-type": "text/event-stream; charset=utf-8",
    "cache-control": "no-cache",
    "x-accel-buffering": "no",
}
PING = b": ping\n\n"
# Once the openai SDK has seen an id, it takes a blank line for an event, and fails to parse that.
_PING_AMONG_IDS = b": ping\n"
SEND_TIMEOUT_S = 300

BeforeEnd = Callable[[Formatter], Awaitable[None]]


class Reply(Response):
    """The HTTP response to a request that was admitted. It owns the generation, and closes it.

    `on_status` is given the HTTP status when that is sent. `on_end` is called exactly once, with
    "ok", "cancelled" or the code of an error.

    A resumable stream is read through `events`. `before_end` runs when all choices have finished,
    and before the client hears of that. If it raises ApiError, the client gets the error instead.
    """

    def __init__(
        self,
        generation: Generation,
        formatter: Formatter,
        *,
        stream: bool,
        error_body: ErrorBody,
        on_status: Callable[[int], None],
        on_end: Callable[[str], None],
        headers: Mapping[str, str] | None = None,
        events: TrackedEvents | None = None,
        before_end: BeforeEnd | None = None,
    ) -> None:
        super().__init__()
        self._generation = generation
        self._formatter = formatter
        self._stream = stream
        self._error_body = error_body
        self._on_status = on_status
        self._on_end = on_end
        self._events = events
        self._before_end = before_end
        self._own_headers = headers or {}
        self._ending = "cancelled"
        self._has_ended = False
        self._num_writes = 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        writing = asyncio.ensure_future(self._send(scope, receive, send))
        # The body has been read, so all that can still be received is the disconnection.
        leaving = asyncio.ensure_future(receive())
        try:
            while not (writing.done() or leaving.done()):
                writes_before = self._num_writes
                await asyncio.wait(
                    [writing, leaving], timeout=SEND_TIMEOUT_S, return_when="FIRST_COMPLETED"
                )
                if self._stream and self._num_writes == writes_before:
                    break  # even a quiet stream writes pings, so this client has stopped reading
            if writing.done() and (error := writing.exception()):
                self._ending = "internal"
                raise error
        finally:
            writing.cancel()
            leaving.cancel()
            self._end()

    async def _send(self, scope: Scope, receive: Receive, send: Send) -> None:
        if self._stream:
            await self._send_stream(send)
        else:
            await self._send_whole(scope, receive, send)
        # The event loop's next turn may bring this client's next request, which needs the room.
        self._end()

    def _end(self) -> None:
        if not self._has_ended:
            self._has_ended = True
            self._generation.close()
            self._on_end(self._ending)

    async def _send_whole(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            async for new in self._generation.pieces():
                for index, piece in new:
                    self._formatter.add(index, piece)
            if self._before_end:
                await self._before_end(self._formatter)
            body = msgspec.json.encode(self._formatter.whole())
            response = Response(body, media_type="application/json")
            self._ending = "ok"
        except ApiError as error:
            response = error_response(error, self._error_body)
            self._ending = error.code or "internal"
        response.raw_headers += encode_headers(self._own_headers)
        self._on_status(response.status_code)
        await response(scope, receive, send)

    async def _send_stream(self, send: Send) -> None:
        async def write(body: bytes, *, more: bool = True) -> None:
            await send({"type": "http.response.body", "body": body, "more_body": more})
            self._num_writes += 1

        self._on_status(200)
        headers = encode_headers({**STREAM_HEADERS, **self._own_headers})
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        try:
            if self._events:
                async for batch in self._events.batches():
                    await write(b"".join(batch.events) or _PING_AMONG_IDS)
            else:
                if opening := self._formatter.opening():
                    await write(opening)
                async for new in self._generation.pieces():
                    await write(b"".join(starmap(self._formatter.add, new)) or PING)
            if self._before_end:
                await self._before_end(self._formatter)
            last = b"".join(self._events.closing()) if self._events else self._formatter.closing()
            self._ending = "ok"
        except ApiError as error:
            last = self._formatter.failure(error)
            self._ending = error.code or "internal"
        await write(last, more=False)


def encode_headers(headers: Mapping[str, str]) -> list[tuple[bytes, bytes]]:
    return [(name.encode(), value.encode()) for name, value in headers.items()]
