"""Finds workers by name, and keeps a control stream open to each."""

import asyncio
import logging
import socket
from collections.abc import Sequence

from kvbaton.net.auth import Tokens
from kvbaton.net.link import HANDSHAKE_TIMEOUT_S, Link, LinkClosed, LinkError
from kvbaton.net.sockets import join_address
from kvbaton.protocol.features import FEATURES
from kvbaton.protocol.messages import Hello
from kvbaton_router.dispatcher import Dispatcher, WorkerLink
from kvbaton_router.settings import Address, WorkerSource

log = logging.getLogger(__name__)

_RESOLVE_S = 1.0
_REDIAL_S = 0.25
_REDIAL_REJECTED_S = 2.0


async def _resolve(name: Address) -> set[Address]:
    try:
        found = await asyncio.get_running_loop().getaddrinfo(*name, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError):  # a Service without pods has no record
        found = []
    return {(str(entry[4][0]), name[1]) for entry in found}


class Discovery:
    def __init__(
        self, names: Sequence[WorkerSource], tokens: Tokens, dispatcher: Dispatcher
    ) -> None:
        self._resolved: dict[WorkerSource, set[Address]] = {name: set() for name in names}
        self._dialling: set[Address] = set()
        self._tokens = tokens
        self._dispatcher = dispatcher

    async def run(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            for name in self._resolved:
                tasks.create_task(self._follow(name, tasks))

    async def _follow(self, name: WorkerSource, tasks: asyncio.TaskGroup) -> None:
        while True:
            self._resolved[name] = await (name() if callable(name) else _resolve(name))
            for address in self._resolved[name] - self._dialling:
                self._dialling.add(address)
                tasks.create_task(self._keep_connected(address))
            if self._resolved[name] == {name}:  # an IP address
                return
            await asyncio.sleep(_RESOLVE_S)

    async def _keep_connected(self, address: Address) -> None:
        """Leaving DNS ends the redialling, never a connection: a draining pod leaves it first."""
        complaint = None
        while any(address in addresses for addresses in self._resolved.values()):
            pause_s = _REDIAL_S
            try:
                await self._connect(address)
                complaint = None
            except (OSError, TimeoutError, LinkError) as error:
                # A worker that is down, or still loading, is no cause for alarm.
                rejected = isinstance(error, LinkError) and not isinstance(error, LinkClosed)
                pause_s = _REDIAL_REJECTED_S if rejected else _REDIAL_S
                if complaint != (complaint := str(error) or "no answer yet"):
                    if rejected:
                        log.warning("not using %s: %s", join_address(*address), complaint)
                    else:
                        log.info("waiting for the worker %s: %s", join_address(*address), complaint)
            await asyncio.sleep(pause_s)
        self._dialling.remove(address)

    async def _connect(self, address: Address) -> None:
        async with asyncio.timeout(HANDSHAKE_TIMEOUT_S):
            stream = Link(*await asyncio.open_connection(*address))
        try:
            async with asyncio.timeout(HANDSHAKE_TIMEOUT_S):
                await stream.authenticate(self._tokens(), dialled=True, features=FEATURES)
                hello: Hello = await stream.read(Hello)
            await self._dispatcher.serve_worker(WorkerLink(stream, *address), hello)
        finally:
            stream.abort("the router closed it")
