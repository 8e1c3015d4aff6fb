"""A name whose addresses change, as a headless Service's do."""

import asyncio
import socket
from types import SimpleNamespace

from kvbaton.net.sockets import listen
from kvbaton.protocol import messages as m
from kvbaton.worker.control import accepting_routers
from kvbaton_router import discovery
from tests.sim.world import World


def test_new_addresses_are_dialled_and_leaving_dns_closes_nothing(monkeypatch):
    monkeypatch.setattr(discovery, "_RESOLVE_PERIOD_S", 0.01)
    hello, records, connected = World().add_worker().hello, [], set()

    def tokens():
        return ["secret"]

    def resolve(name, port, *_, **__):
        if not records:
            raise socket.gaierror
        return [(0, 0, 0, "", (host, port)) for host in records]

    async def serve_worker(connection, _):
        connected.add(connection.host)
        try:
            await connection.link.read(m.Hello)
        finally:
            connected.remove(connection.host)

    async def until(hosts):
        while connected != hosts:
            await asyncio.sleep(0.01)

    async def scenario():
        old = listen("127.0.0.1", 0, "")
        port = old.getsockname()[1]
        new = listen("127.0.0.2", port, "")
        monkeypatch.setattr(socket, "getaddrinfo", resolve)
        dispatcher = SimpleNamespace(serve_worker=serve_worker)
        finder = asyncio.create_task(discovery.Discovery([("w", port)], tokens, dispatcher).run())
        async with accepting_routers(new, tokens, hello, lambda link: link.read(m.Hello)):
            async with accepting_routers(old, tokens, hello, lambda link: link.read(m.Hello)):
                records[:] = ["127.0.0.1"]
                await until({"127.0.0.1"})
                records[:] = ["127.0.0.2"]
                await until({"127.0.0.1", "127.0.0.2"})
                records.clear()
                await asyncio.sleep(0.3)
                assert len(connected) == 2
            await until({"127.0.0.2"})
        finder.cancel()

    asyncio.run(asyncio.wait_for(scenario(), 30))
