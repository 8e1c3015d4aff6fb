"""Feeds events to the engine and carries out its actions. It all runs on the event loop."""

import asyncio
import functools
import itertools
import logging
import time
from collections.abc import Callable, Mapping
from typing import Any

from kvbaton.core.engine import Engine
from kvbaton.net.link import Link
from kvbaton.protocol.frames import Unreadable
from kvbaton.protocol.lifecycle import State
from kvbaton.protocol.messages import Drain, Heartbeat, ToWorker
from kvbaton.transport.routes import Route
from kvbaton.worker.ranks.group import Group
from kvbaton.worker.steps import StepLoop

log = logging.getLogger(__name__)

_TICK_S = 0.25
# Longer than a router waits for a worker: dropping a router's requests cannot be undone here.
_ROUTER_SILENCE_S = 10.0
_CONGESTED_BYTES = 16 << 20  # unsent to one router; its sequences pause until there are fewer


class Driver:
    def __init__(self, engine: Engine, group: Group, *, require_rdma: bool) -> None:
        self.engine = engine
        self.group = group
        self.model = model = group.model
        self._require_rdma = require_rdma
        self._reported: Mapping[str, Route] = {}
        self._loop = asyncio.get_running_loop()
        self._stopped: asyncio.Future[None] = self._loop.create_future()
        self._routers: dict[int, Link] = {}
        self._router_ids = itertools.count()
        self._poll_due = False
        crash: Callable[..., Any] = functools.partial(self._loop.call_soon_threadsafe, self._stop)
        self.steps = StepLoop(
            model.runner.start, model.backend.progress, self._from_thread(engine.on_step), crash
        )
        self._told_followers = False
        group.start(functools.partial(self._apply, engine.on_read), crash)

    async def run(self) -> None:
        """Returns when the engine has drained. Raises what a step or the engine raised."""
        while not self._stopped.done():
            self._poll()
            await asyncio.wait([self._stopped], timeout=_TICK_S)
        self._stopped.result()

    def drain(self) -> None:
        self._apply(self.engine.drain)

    def set_leaving(self, leaving: bool) -> None:
        self._apply(self.engine.set_leaving, leaving)

    async def serve_router(self, stream: Link) -> None:
        router = next(self._router_ids)
        self._routers[router] = stream
        stream.send([self._heartbeat()])  # before any status, or a stalled worker would get work
        self._apply(self.engine.on_router, router, stream.peer_features)
        frames = stream.frames(ToWorker, self._heartbeat, _ROUTER_SILENCE_S, tolerant=True)
        try:
            async for frame in frames:
                for message in frame:
                    if isinstance(message, Unreadable):
                        log.warning("a router's message cannot be read: %r", message.reason)
                    self._apply(self.engine.on_message, router, message)
        finally:
            del self._routers[router]
            self._apply(self.engine.on_router_lost, router)

    def _heartbeat(self) -> Heartbeat:
        transports = {peer: str(route.transport) for peer, route in self._reported.items()}
        return Heartbeat(self.steps.stalled_s(), transports, time.time())

    def _report_routes(self) -> None:
        before, self._reported = self._reported, self.group.peers()
        if before == self._reported:
            return
        for peer, route in self._reported.items():
            if before.get(peer) == route:
                continue
            if self._require_rdma and not route.transport.as_good_as_rdma:
                # This worker passed its trial. Going unready would let one bad peer stop them all.
                log.error("KV from %s comes by %s, despite --require-rdma", peer, route)
            else:
                log.info("KV from %s comes by %s", peer, route)
        for stream in self._routers.values():
            stream.send([self._heartbeat()])

    def _from_thread(self, event: Callable[..., None]) -> Callable[..., Any]:
        return functools.partial(self._loop.call_soon_threadsafe, self._apply, event)

    def _apply(self, event: Callable[..., None], *arguments: Any) -> None:
        self._guard(event, *arguments)
        if not self._poll_due:
            self._poll_due = True
            self._loop.call_soon(self._poll)

    def _poll(self) -> None:
        self._poll_due = False
        self._guard(self._act)

    def _act(self) -> None:
        self._report_routes()
        for router, link in self._routers.items():
            self.engine.on_congestion(router, link.unsent_bytes > _CONGESTED_BYTES)
        actions = self.engine.poll(self._loop.time())
        # Messages first: should a step crash the process, the router knows what was in it.
        for router, messages in actions.messages.items():
            if stream := self._routers.get(router):
                stream.send(messages)
        for each in actions.grammars_to_compile:
            on_ready = functools.partial(self._from_thread(self.engine.on_compiled), each.seq_id)
            self.model.guides.open(each.seq_id, each.sampling, each.output, on_ready)
        for discarded in actions.grammars_to_discard:
            self.model.guides.close(discarded)
        for plan in actions.plans:
            self.steps.submit(plan)
        for read in actions.reads:
            self.group.read(read)
        for peer in actions.peers_to_forget:
            self.group.forget(peer)
        if self.engine.state is not State.READY and not self._told_followers:
            self._told_followers = True
            self.group.followers.send(Drain())
        if self.engine.state is State.STOPPED:
            self._stop()

    def _guard(self, action: Callable[..., None], *arguments: Any) -> None:
        """An engine that raised cannot be trusted. Once it ends, routers resume its work."""
        if not self._stopped.done():
            try:
                action(*arguments)
            except Exception as error:
                self._stop(error)

    def _stop(self, error: BaseException | None = None) -> None:
        if not self._stopped.done():
            self._stopped.set_exception(error) if error else self._stopped.set_result(None)
