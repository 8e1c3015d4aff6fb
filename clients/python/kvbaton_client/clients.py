"""The two HTTP clients. They do the I/O that a Resumption asks for."""

import contextlib
import functools
import ssl
import threading
import time
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterator
from datetime import timedelta
from typing import Any

import anyio
import httpx2

from kvbaton_client.positions import start_of
from kvbaton_client.resumption import Limits, Resumption, needs_resumption

_MAX_ATTEMPTS = 24  # their pauses add up to about two minutes
_MAX_SILENCE_S = 45.0  # a router pings every 15 s
# httpx2 lets the last two through when a TLS connection breaks.
_BREAKS = (httpx2.RequestError, ssl.SSLError, anyio.EndOfStream)
# What the SDKs give their own clients. httpx2's defaults would end a stream that is quiet for 5 s.
_SDK_DEFAULTS: dict[str, Any] = {
    "timeout": httpx2.Timeout(600, connect=5),
    "limits": httpx2.Limits(max_connections=1000, max_keepalive_connections=100),
    "follow_redirects": True,
}


class ResumingClient(httpx2.Client):
    """An `http_client` for `OpenAI` or `Anthropic` that resumes broken streams unseen.

    The caller gets every event of a stream exactly once, or else an error. The client gives up
    after `max_attempts` attempts in a row that bring no new event. A connection that is silent for
    `max_silence_s` counts as broken. Other requests, and the streams of servers that cannot resume
    them, are left alone. All other arguments are those of `httpx2.Client`.
    """

    def __init__(
        self,
        *,
        max_attempts: int = _MAX_ATTEMPTS,
        max_silence_s: float = _MAX_SILENCE_S,
        **options: Any,
    ) -> None:
        self._resume_limits = Limits(max_attempts, max_silence_s)
        super().__init__(**_SDK_DEFAULTS | options)

    def send(
        self, request: httpx2.Request, *, stream: bool = False, **options: Any
    ) -> httpx2.Response:
        position = start_of(request) if stream else None
        response = super().send(request, stream=stream, **options)
        if position is None or not needs_resumption(response, position):
            return response
        send = functools.partial(super().send, stream=True, **options)
        resumption = Resumption(request, position, self._resume_limits)
        return _with_body(response, _Body(response, resumption, send))


class AsyncResumingClient(httpx2.AsyncClient):
    """The same as ResumingClient, for `AsyncOpenAI` or `AsyncAnthropic`."""

    def __init__(
        self,
        *,
        max_attempts: int = _MAX_ATTEMPTS,
        max_silence_s: float = _MAX_SILENCE_S,
        **options: Any,
    ) -> None:
        self._resume_limits = Limits(max_attempts, max_silence_s)
        super().__init__(**_SDK_DEFAULTS | options)

    async def send(
        self, request: httpx2.Request, *, stream: bool = False, **options: Any
    ) -> httpx2.Response:
        position = start_of(request) if stream else None
        response = await super().send(request, stream=stream, **options)
        if position is None or not needs_resumption(response, position):
            return response
        send = functools.partial(super().send, stream=True, **options)
        resumption = Resumption(request, position, self._resume_limits)
        return _with_body(response, _AsyncBody(response, resumption, send))


class _Body(httpx2.SyncByteStream):
    """The events of one connection after another. Once it is closed, it sends nothing more."""

    def __init__(
        self,
        first: httpx2.Response,
        resumption: Resumption,
        send: Callable[[httpx2.Request], httpx2.Response],
    ) -> None:
        self._response = first
        self._resumption = resumption
        self._send = send
        self._closed = threading.Event()
        self._opened_at = time.monotonic()

    def __iter__(self) -> Iterator[bytes]:
        yield from self._read(None)
        while attempt := self._resumption.next_attempt():
            if self._closed.wait(attempt.pause_s):
                return
            yield from self._read(attempt.request)
        yield self._resumption.last_words()

    def _read(self, request: httpx2.Request | None) -> Iterator[bytes]:
        """Reads the response to the request, or without one the first response."""
        try:
            if request is not None:
                self._response = self._send(request)
            with contextlib.closing(self._response):
                self._resumption.begin(self._response)
                for chunk in self._response.iter_bytes():
                    if self._closed.is_set():
                        return
                    yield self._resumption.feed(chunk)
                    if not self._resumption.wants_more:
                        return
        except _BREAKS as error:
            self._resumption.broke(error)

    def close(self) -> None:
        self._closed.set()
        self.elapsed = timedelta(seconds=time.monotonic() - self._opened_at)  # httpx2 reads this
        self._response.close()


class _AsyncBody(httpx2.AsyncByteStream):
    """The same as _Body."""

    def __init__(
        self,
        first: httpx2.Response,
        resumption: Resumption,
        send: Callable[[httpx2.Request], Awaitable[httpx2.Response]],
    ) -> None:
        self._response = first
        self._resumption = resumption
        self._send = send
        self._closed = anyio.Event()
        self._opened_at = time.monotonic()

    async def __aiter__(self) -> AsyncGenerator[bytes]:
        request = None
        while True:
            async with contextlib.aclosing(self._read(request)) as events:
                async for each in events:
                    yield each
            attempt = self._resumption.next_attempt()
            if attempt is None:
                break
            with anyio.move_on_after(attempt.pause_s):
                await self._closed.wait()
            if self._closed.is_set():
                return
            request = attempt.request
        yield self._resumption.last_words()

    async def _read(self, request: httpx2.Request | None) -> AsyncGenerator[bytes]:
        try:
            if request is not None:
                self._response = await self._send(request)
            chunks = self._response.aiter_bytes()
            async with contextlib.aclosing(self._response), contextlib.aclosing(chunks):
                self._resumption.begin(self._response)
                async for chunk in chunks:
                    if self._closed.is_set():
                        return
                    yield self._resumption.feed(chunk)
                    if not self._resumption.wants_more:
                        return
        except _BREAKS as error:
            self._resumption.broke(error)

    async def aclose(self) -> None:
        self._closed.set()
        self.elapsed = timedelta(seconds=time.monotonic() - self._opened_at)  # httpx2 reads this
        await self._response.aclose()


def _with_body(first: httpx2.Response, body: _Body | _AsyncBody) -> httpx2.Response:
    """The response that the caller sees: the first one's head, and a body that is decompressed."""
    headers = first.headers.copy()
    for name in ("Content-Encoding", "Content-Length"):
        headers.pop(name, None)
    return httpx2.Response(
        first.status_code,
        headers=headers,
        stream=body,
        request=first.request,
        extensions=first.extensions,
        history=first.history,
    )
