"""Runs an agent's reads on a thread of their own, which sleeps when there are none."""

import queue
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from kvbaton.core.actions import Read
from kvbaton.protocol.messages import Endpoint
from kvbaton.transport.agent import Agent, Outcome

_POLL_MIN_S = 0.0002
_POLL_MAX_S = 0.1
# Routers say when a peer has gone. This covers the peer that goes while no router is connected.
# It is long because NIXL keeps the socket of a living peer that it has dropped.
_IDLE_PEER_S = 86_400.0
_RETRY_MAX_S = 60.0


@dataclass(eq=False)
class _Transfer:
    """A read, with a handle for each rank of the source that has some of this rank's heads."""

    read: Read
    handles: list[int] = field(default_factory=list)  # those still pending
    outcomes: set[Outcome] = field(default_factory=set)


class _Outage(NamedTuple):
    """Reads from a peer cannot start. Each try can leak a socket in UCX, so they thin out."""

    began: float
    tried: float

    @property
    def retry_at(self) -> float:
        return self.tried + min((self.tried - self.began) / 8, _RETRY_MAX_S)


class Reader:
    def __init__(
        self,
        agent: Agent,
        on_end: Callable[[int, bool], object],
        on_crash: Callable[[BaseException], None],
        on_start: Callable[[], None] = lambda: None,
    ) -> None:
        """`on_end(read id, ok)` comes only once a read can write no more, which may be never."""
        self._agent = agent
        self._on_end = on_end
        self._on_crash = on_crash
        self._orders: queue.Queue[Read | str] = queue.Queue()  # bounded by the pool
        self._pending: list[_Transfer] = []
        self._sources: dict[str, Endpoint] = {}  # by peer
        self._forget_at: dict[str, float] = {}  # by peer
        self._outages: dict[str, _Outage] = {}  # by peer
        self._last_start = 0.0
        threading.Thread(target=self._run, args=[on_start], name="reader", daemon=True).start()

    def read(self, read: Read) -> None:
        self._orders.put(read)

    def forget(self, peer: str) -> None:
        """Takes effect once the peer's reads have ended."""
        self._orders.put(peer)

    def _run(self, on_start: Callable[[], None]) -> None:
        try:
            on_start()
            while True:
                self._take_order()
                self._poll()
        except BaseException as error:
            self._on_crash(error)

    def _take_order(self) -> None:
        # Polling slows with a read's age, so one that never ends costs next to nothing.
        pause_s = min(max((time.monotonic() - self._last_start) / 8, _POLL_MIN_S), _POLL_MAX_S)
        try:
            order = self._orders.get(timeout=pause_s if self._pending else _IDLE_PEER_S)
        except queue.Empty:
            return
        now = time.monotonic()
        if isinstance(order, str):
            self._forget_at[order] = 0.0
        elif (outage := self._outages.get(order.source.name)) and now < outage.retry_at:
            self._on_end(order.id, False)
        else:
            self._start(order, now)

    def _start(self, read: Read, now: float) -> None:
        transfer, peer = _Transfer(read), read.source.name
        self._outages = {p: o for p, o in self._outages.items() if now < o.tried + _IDLE_PEER_S}
        outage = self._outages.pop(peer, _Outage(now, now))
        for pool, heads in read.source.holders(self._agent.heads):
            handle = self._agent.start_read(pool, read.remote_blocks, read.local_blocks, heads)
            if handle is None:
                transfer.outcomes.add(Outcome.FAILED)
                self._outages[peer] = _Outage(outage.began, now)
                break
            transfer.handles.append(handle)
        self._last_start = time.monotonic()
        self._forget_at[peer] = self._last_start + _IDLE_PEER_S
        self._sources[peer] = read.source
        self._pending.append(transfer)

    def _poll(self) -> None:
        for transfer in list(self._pending):
            for handle in list(transfer.handles):
                if (outcome := self._agent.poll(handle)) is not Outcome.PENDING:
                    transfer.handles.remove(handle)
                    transfer.outcomes.add(outcome)
            if not transfer.handles:
                self._end(transfer)
        now, in_use = time.monotonic(), {each.read.source.name for each in self._pending}
        for peer in [p for p, due in self._forget_at.items() if due <= now and p not in in_use]:
            del self._forget_at[peer]
            if source := self._sources.pop(peer, None):
                for pool in (source, *source.followers):
                    self._agent.forget(pool.name)

    def _end(self, transfer: _Transfer) -> None:
        self._pending.remove(transfer)
        if not (ok := transfer.outcomes == {Outcome.DONE}):
            self._forget_at[transfer.read.source.name] = 0.0
        if Outcome.UNKNOWN not in transfer.outcomes:
            self._on_end(transfer.read.id, ok)
