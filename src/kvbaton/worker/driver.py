"""Feeds events to the engine and carries out its actions. It all runs on the event loop."""

import asyncio
import functools
import itertools
import logging
import time
from collections.abc import Callable, Mapping
from typing import Any

from kvbaton.core.actions import Actions
from kvbaton.core.engine import Engine
from kvbaton.net.link import Link
from kvbaton.protocol.frames import Unreadable
from kvbaton.protocol.lifecycle import State
from kvbaton.protocol.messages import AdapterPiece, Drain, FetchAdapter, Heartbeat, ToWorker
from kvbaton.transport.routes import Route, Transport
from kvbaton.worker.adapter_loader import AdapterLoader
from kvbaton.worker.prefill_timer import PrefillTimer
from kvbaton.worker.ranks.group import Group
from kvbaton.worker.ranks.tiers import GroupTiers, TierEvents
from kvbaton.worker.steps import StepLoop

log = logging.getLogger(__name__)

_TICK_S = 0.25
# Longer than a router waits for a worker: dropping a router's requests cannot be undone here.
_ROUTER_SILENCE_S = 10.0
_CONGESTED_BYTES = 16 << 20  # unsent to one router; its sequences pause until there are fewer


class Driver:
    """Connects an Engine to the routers' links, the step loop, grammars, transport and tiers.

    Every change to the engine goes through it, so that a poll follows each. Make it and call it on
    the event loop. The threads that run steps and compile grammars never touch the engine: their
    results reach it through `call_soon_threadsafe`.

    If the engine or a step raises, the driver passes on no more events, and `run` raises the error.
    """

    def __init__(
        self,
        engine: Engine,
        group: Group,
        on_read_time: Callable[[Transport, float], None],
        *,
        require_rdma: bool,
    ) -> None:
        """Starts the threads that run steps and read KV. `on_read_time` is for the metrics."""
        self.engine = engine
        self.group = group
        self.model = group.model
        self._require_rdma = require_rdma
        self._routes: Mapping[str, Route] = {}  # by peer, as they were last reported
        self._loop = asyncio.get_running_loop()
        self._stopped: asyncio.Future[None] = self._loop.create_future()
        self._links: dict[int, Link] = {}  # by router id
        self._router_ids = itertools.count()
        self._poll_due = False
        self._followers_are_draining = False
        self._prefill_timer = PrefillTimer(engine.sequences)
        on_adapter_loaded = functools.partial(self._apply, engine.on_adapter_loaded)
        self._adapter_loader = AdapterLoader(group, self._send, on_adapter_loaded)
        on_step = self._from_any_thread(engine.on_step)
        self.steps = StepLoop(
            self.model.runner.start, self.model.backend.progress, on_step, self._crash
        )
        group.start(functools.partial(self._apply, engine.on_read), on_read_time, self._crash)
        self.tiers: GroupTiers | None = None
        if group.leader_tiers:
            events = TierEvents(
                on_copied=functools.partial(self._apply, engine.on_copied),
                on_saved=functools.partial(self._apply, engine.on_saved),
                on_loaded=functools.partial(self._apply, engine.on_loaded),
            )
            self.tiers = GroupTiers(group.leader_tiers, group.followers, events, self._stop)

    async def run(self) -> None:
        """Returns when the engine has drained. Raises what a step or the engine raised."""
        while not self._stopped.done():
            self._poll()
            await asyncio.wait([self._stopped], timeout=_TICK_S)
        self._stopped.result()

    # Events

    def drain(self) -> None:
        self._apply(self.engine.drain)

    def set_leaving(self, leaving: bool) -> None:
        self._apply(self.engine.set_leaving, leaving)

    async def serve_router(self, link: Link) -> None:
        """Reads a router's link until it ends, which also ends that router's sequences."""
        router_id = next(self._router_ids)
        self._links[router_id] = link
        link.send([self._heartbeat()])  # before any status, or a stalled worker would get work
        self._apply(self.engine.on_router, router_id, link.peer_features)
        frames = link.frames(ToWorker, self._heartbeat, _ROUTER_SILENCE_S, tolerant=True)
        try:
            async for frame in frames:
                for message in frame:
                    if isinstance(message, Unreadable):
                        log.warning("a router's message cannot be read: %r", message.reason)
                    if isinstance(message, AdapterPiece):
                        self._adapter_loader.on_piece(router_id, message)
                    else:
                        self._apply(self.engine.on_message, router_id, message)
        finally:
            del self._links[router_id]
            self._apply(self.engine.on_router_lost, router_id)
            self._adapter_loader.on_router_lost(router_id)

    def _apply(self, event: Callable[..., None], *arguments: Any) -> None:
        """Calls a method of the engine. One poll follows all the events of a turn of the loop."""
        self._call_unless_stopped(event, *arguments)
        if not self._poll_due:
            self._poll_due = True
            self._loop.call_soon(self._poll)

    def _from_any_thread(self, event: Callable[..., None]) -> Callable[..., Any]:
        """Wraps a method of the engine, so that another thread can call it."""
        return functools.partial(self._loop.call_soon_threadsafe, self._apply, event)

    # Actions

    def _poll(self) -> None:
        self._poll_due = False
        self._call_unless_stopped(self._poll_engine)

    def _poll_engine(self) -> None:
        self._report_routes()
        for router_id, link in self._links.items():
            self.engine.on_congestion(router_id, link.unsent_bytes > _CONGESTED_BYTES)
        self._carry_out(self.engine.poll(self._loop.time()))
        if self.engine.state is not State.READY and not self._followers_are_draining:
            self._followers_are_draining = True
            self.group.followers.send(Drain())
        if self.engine.state is State.STOPPED:
            self._stop()

    def _carry_out(self, actions: Actions) -> None:
        self._prefill_timer.stamp(actions.messages, time.monotonic())
        # Messages go first: should a step crash the process, the router knows what was in it.
        for router_id, messages in actions.messages.items():
            if link := self._links.get(router_id):
                link.send(messages)
        for job in actions.grammars_to_compile:
            on_ready = functools.partial(self._from_any_thread(self.engine.on_compiled), job.seq_id)
            self.model.guides.open(job.seq_id, job.sampling, job.output, on_ready)
        for seq_id in actions.grammars_to_discard:
            self.model.guides.close(seq_id)
        for plan in actions.plans:
            self.steps.submit(plan)
        for read in actions.reads:
            self.group.read(read)
        for peer in actions.peers_to_forget:
            self.group.forget(peer)
        if actions.adapter_to_load:
            self._adapter_loader.start(actions.adapter_to_load)
        if self.tiers:
            self.tiers.carry_out(actions)

    def _send(self, router_id: int, message: FetchAdapter) -> None:
        self._links[router_id].send([message])

    def _heartbeat(self) -> Heartbeat:
        transports = {peer: str(route.transport) for peer, route in self._routes.items()}
        return Heartbeat(self.steps.stalled_s(), transports, time.time())

    def _report_routes(self) -> None:
        """Tells the log and the routers when the way that KV comes from a peer has changed."""
        before = self._routes
        self._routes = self.group.peers()
        if self._routes == before:
            return
        for peer, route in self._routes.items():
            if before.get(peer) == route:
                continue
            if self._require_rdma and not route.transport.as_good_as_rdma:
                # This worker passed its trial. Going unready would let one bad peer stop them all.
                log.error("KV from %s comes by %s, despite --require-rdma", peer, route)
            else:
                log.info("KV from %s comes by %s", peer, route)
        for link in self._links.values():
            link.send([self._heartbeat()])

    # Stopping

    def _call_unless_stopped(self, action: Callable[..., None], *arguments: Any) -> None:
        """An engine that raised cannot be trusted. Once it ends, routers resume its work."""
        if not self._stopped.done():
            try:
                action(*arguments)
            except Exception as error:
                self._stop(error)

    def _crash(self, error: BaseException) -> None:
        """Any thread may call this."""
        self._loop.call_soon_threadsafe(self._stop, error)

    def _stop(self, error: BaseException | None = None) -> None:
        if self._stopped.done():
            return
        if error:
            self._stopped.set_exception(error)
        else:
            self._stopped.set_result(None)
