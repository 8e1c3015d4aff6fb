"""Writes a generation to its client, and stops as soon as the client leaves."""

import asyncio
from collections.abc import Callable
from itertools import starmap

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from kvbaton_router.api.errors import ApiError
from kvbaton_router.api.formats.base import Format, encode
from kvbaton_router.api.generation import Generation

_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]
_SEND_TIMEOUT_S = 300


class Reply(Response):
    def __init__(
        self,
        generation: Generation,
        reply_format: Format,
        on_end: Callable[[str], None],
        on_status: Callable[[int], None] = lambda _: None,
    ) -> None:
        """`on_end` is given "ok", "cancelled" or the code of an error."""
        super().__init__()
        self._generation = generation
        self._format = reply_format
        self._on_status = on_status
        self._on_end = on_end
        self._ending = "cancelled"
        self._writes = 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        write = self._stream(send) if self._format.streams else self._whole(scope, receive, send)
        # The body has been read, so all that can still be received is the disconnection.
        writing, leaving = asyncio.ensure_future(write), asyncio.ensure_future(receive())
        try:
            # Even a quiet stream writes pings, so one with no writes has a client that never reads.
            seen = -1
            while not (writing.done() or leaving.done() or self._writes == seen):
                seen = self._writes if self._format.streams else -1
                await asyncio.wait(
                    [writing, leaving], timeout=_SEND_TIMEOUT_S, return_when="FIRST_COMPLETED"
                )
            if writing.done():
                self._ending = "internal" if writing.exception() else self._ending
                writing.result()
        finally:
            writing.cancel()
            leaving.cancel()
            self._generation.close()
            self._on_end(self._ending)

    async def _whole(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            async for new in self._generation.pieces():
                for index, piece in new:
                    self._format.add(index, piece)
            response = Response(encode(self._format.whole()), media_type="application/json")
            self._ending = "ok"
        except ApiError as error:
            response, self._ending = error.response(), error.code or "internal"
        self._on_status(response.status_code)
        await response(scope, receive, send)

    async def _stream(self, send: Send) -> None:
        async def write(body: bytes, *, more: bool = True) -> None:
            await send({"type": "http.response.body", "body": body, "more_body": more})
            self._writes += 1

        self._on_status(200)
        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        try:
            if opening := self._format.opening():
                await write(opening)
            async for new in self._generation.pieces():
                await write(b"".join(starmap(self._format.add, new)) or b": ping\n\n")
            last, self._ending = self._format.closing(), "ok"
        except ApiError as error:
            last, self._ending = self._format.failure(error), error.code or "internal"
        await write(last, more=False)
