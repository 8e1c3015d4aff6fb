"""The control port: accepts routers, and hands over those that prove the cluster token."""

import asyncio
import contextlib
import logging
import socket
from collections.abc import AsyncIterator, Awaitable, Callable

from kvbaton.net.auth import Tokens
from kvbaton.net.link import HANDSHAKE_TIMEOUT_S, Link, LinkClosed, LinkError
from kvbaton.protocol.messages import Hello

log = logging.getLogger(__name__)

_MAX_HANDSHAKES = 128
_LINGER_S = 10.0


@contextlib.asynccontextmanager
async def accepting_routers(
    listener: socket.socket,
    tokens: Tokens,
    hello: Hello,
    serve: Callable[[Link], Awaitable[None]],
) -> AsyncIterator[None]:
    greeting: dict[Link, None] = {}  # oldest first
    streams: set[Link] = set()

    async def accept(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        stream, peer = Link(reader, writer), writer.get_extra_info("peername")
        streams.add(stream)
        if len(greeting) >= _MAX_HANDSHAKES:  # idle strangers must not lock routers out
            oldest = next(iter(greeting))
            del greeting[oldest]
            oldest.abort("too many handshakes at once")
        greeting[stream] = None
        try:
            async with asyncio.timeout(HANDSHAKE_TIMEOUT_S):
                await stream.authenticate(tokens(), dialled=False)
            greeting.pop(stream, None)
            stream.write(hello)
            await serve(stream)
        except (LinkError, TimeoutError) as error:
            reason = str(error) or "no handshake"
            # While the model loads, routers dial, give up and dial again.
            gave_up = stream in greeting and isinstance(error, LinkClosed)
            level = logging.DEBUG if gave_up else logging.INFO
            log.log(level, "the control stream from %s ended: %s", peer, reason)
        finally:
            greeting.pop(stream, None)
            streams.discard(stream)
            stream.close()

    server = await asyncio.start_server(accept, sock=listener)
    try:
        yield
        server.close()
        # A router closes its end once it has read everything, the last tokens included.
        for stream in streams:
            stream.close() if stream in greeting else stream.finish()
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_LINGER_S):
                while streams:
                    await asyncio.sleep(0.01)
    finally:
        server.close()
        for stream in streams:
            stream.close()
