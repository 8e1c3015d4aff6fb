"""Replies that are sent in parts, as fast as their clients read, and the memory that they hold."""

import asyncio
import contextlib
from collections import Counter
from collections.abc import AsyncGenerator, Iterator, Mapping

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from kvbaton_router.api.errors import overloaded
from kvbaton_router.api.routes.reply import SEND_TIMEOUT_S, encode_headers

PART_BYTES = 256 << 10
_MAX_HELD_BYTES = 512 << 20  # one tenant may hold half


class HeldBytes:
    """Counts what has been read from the store for clients that have yet to take it.

    Data that fits in one part always has room, so that large replies cannot shut the others out.
    """

    def __init__(self) -> None:
        self._by_tenant: Counter[str] = Counter()

    def check_room(self, tenant: str, data: bytes) -> None:
        """Raises ApiError."""
        if len(data) <= PART_BYTES:
            return
        tenants_room = _MAX_HELD_BYTES // 2 - self._by_tenant[tenant]
        routers_room = _MAX_HELD_BYTES - self._by_tenant.total()
        if len(data) > min(tenants_room, routers_room):
            raise overloaded("too many large stored responses are being sent")

    @contextlib.contextmanager
    def holding(self, tenant: str, data: bytes) -> Iterator[None]:
        self._by_tenant[tenant] += len(data)
        try:
            yield
        finally:
            self._by_tenant[tenant] -= len(data)


def in_parts(data: bytes) -> Iterator[bytes]:
    """The server buffers all that it is given at once, however slow its client is."""
    for start in range(0, len(data), PART_BYTES):
        yield data[start : start + PART_BYTES]


class PacedReply(Response):
    """It closes `parts` once the client has left, or has read nothing for minutes."""

    def __init__(self, parts: AsyncGenerator[bytes, None], headers: Mapping[str, str]) -> None:
        super().__init__()
        self._parts = parts
        self.raw_headers = encode_headers(headers)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        writing = asyncio.ensure_future(self._write(send))
        leaving = asyncio.ensure_future(_disconnection(receive))
        try:
            await asyncio.wait([writing, leaving], return_when="FIRST_COMPLETED")
            if writing.done():
                writing.result()
        finally:
            writing.cancel()
            leaving.cancel()

    async def _write(self, send: Send) -> None:
        await send({"type": "http.response.start", "status": 200, "headers": self.raw_headers})
        with contextlib.suppress(TimeoutError):
            async with contextlib.aclosing(self._parts) as parts:
                async for part in parts:
                    async with asyncio.timeout(SEND_TIMEOUT_S):
                        await send({"type": "http.response.body", "body": part, "more_body": True})
            await send({"type": "http.response.body", "body": b""})


async def _disconnection(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
