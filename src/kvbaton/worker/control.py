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

_MAX_HANDSHAKES = 128  # at once
_LINGER_S = 10.0  # for routers to read the last messages
_LINGER_CHECK_PERIOD_S = 0.01


@contextlib.asynccontextmanager
async def accepting_routers(
    listener: socket.socket,
    tokens: Tokens,
    hello: Hello,
    serve: Callable[[Link], Awaitable[None]],
) -> AsyncIterator[None]:
    """While the block runs, sends `hello` to each router that dials, and runs `serve` on its link.

    Everything runs on the event loop, with one task for each link. `serve` gets only a link whose
    router has shown that it knows a cluster token. The link is closed when `serve` returns or
    raises, and a LinkError ends nothing but that link.

    If the block ends normally, routers get some time to read what was sent before their links are
    closed. If it raises, the links are closed at once.
    """
    links: set[Link] = set()
    in_handshake: dict[Link, None] = {}  # oldest first

    async def accept(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        link = Link(reader, writer)
        peer = writer.get_extra_info("peername")
        links.add(link)
        if len(in_handshake) >= _MAX_HANDSHAKES:  # idle strangers must not lock routers out
            oldest = next(iter(in_handshake))
            del in_handshake[oldest]
            oldest.abort("too many handshakes at once")
        in_handshake[link] = None
        try:
            async with asyncio.timeout(HANDSHAKE_TIMEOUT_S):
                await link.authenticate(tokens(), dialled=False)
            in_handshake.pop(link, None)
            link.write(hello)
            await serve(link)
        except (LinkError, TimeoutError) as error:
            reason = str(error) or "no handshake"
            # While the model loads, routers dial, give up and dial again.
            gave_up = link in in_handshake and isinstance(error, LinkClosed)
            level = logging.DEBUG if gave_up else logging.INFO
            log.log(level, "the control link from %s ended: %s", peer, reason)
        finally:
            in_handshake.pop(link, None)
            links.discard(link)
            link.close()

    server = await asyncio.start_server(accept, sock=listener)
    try:
        yield
        server.close()
        for link in links:
            if link in in_handshake:
                link.close()
            else:
                link.finish()
        # A router closes its end once it has read everything, the last tokens included.
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_LINGER_S):
                while links:
                    await asyncio.sleep(_LINGER_CHECK_PERIOD_S)
    finally:
        server.close()
        for link in links:
            link.close()
