"""Runs an agent's reads on a thread of their own, which sleeps when there are none."""

import queue
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from kvbaton.core.actions import Read
from kvbaton.protocol.messages import Endpoint
from kvbaton.transport.agent import Agent, Outcome
from kvbaton.transport.state_reads import StateReads

# A wait between two tries is this share of the time that has passed so far, within its bounds.
_BACKOFF_SHARE = 1 / 8
_POLL_MIN_S = 0.0002
_POLL_MAX_S = 0.1
_RETRY_MAX_S = 60.0
# Routers say when a peer has gone. This covers the peer that goes while no router is connected.
# It is long because NIXL keeps the socket of a living peer that it has dropped.
_IDLE_PEER_S = 86_400.0
_AT_ONCE = 0.0  # a time that has always passed


class _ForgetPeer(NamedTuple):
    peer: str


@dataclass(eq=False)
class _StartedRead:
    """A read, with a part for each rank of the source that has some of this rank's heads."""

    read: Read
    pending_handles: list[int] = field(default_factory=list)
    outcomes: set[Outcome] = field(default_factory=set)  # of the parts that have ended


class _Outage(NamedTuple):
    """A time in which no read from a peer can start.

    Each try can leak a socket in UCX, so the tries become rarer as the outage goes on.
    """

    began_at: float
    last_tried_at: float

    @property
    def retry_at(self) -> float:
        length_s = self.last_tried_at - self.began_at
        return self.last_tried_at + min(length_s * _BACKOFF_SHARE, _RETRY_MAX_S)


class Reader:
    """Owns an agent and the daemon thread "reader", so that no call to NIXL blocks the event loop.

    From now on only that thread may call the agent's methods. Any thread may call `read` and
    `forget`, which only queue a request. A peer is another worker, by its endpoint's name.

    A read cannot be cancelled, and has no deadline here. Its local blocks must not be used for
    anything else until `on_end` has come for it.
    """

    def __init__(
        self,
        agent: Agent,
        on_end: Callable[[int, bool], object],
        on_crash: Callable[[BaseException], None],
        on_start: Callable[[], None] = lambda: None,
        rank: int = 0,
        state_reads: StateReads | None = None,
    ) -> None:
        """Starts the thread, on which all three callbacks are called.

        `on_start` comes before any use of the agent. `on_end(read_id, ok)` comes once a read can
        write no more, which may be never. `on_crash` gets an exception that has ended the thread.
        """
        self._agent = agent
        self._rank = rank  # the agent's, within its worker
        self._state_reads = state_reads  # if the model has recurrent layers
        self._on_end = on_end
        self._on_crash = on_crash
        self._requests: queue.Queue[Read | _ForgetPeer] = queue.Queue()  # the KV pool bounds it
        self._started: list[_StartedRead] = []
        self._last_start_at = 0.0
        # By peer
        self._endpoints: dict[str, Endpoint] = {}
        self._forget_at: dict[str, float] = {}
        self._outages: dict[str, _Outage] = {}
        threading.Thread(target=self._run, args=[on_start], name="reader", daemon=True).start()

    def read(self, read: Read) -> None:
        """Queues a read of the source's blocks into the local ones."""
        self._requests.put(read)

    def forget(self, peer: str) -> None:
        """Disconnects from all ranks of a peer, once the reads from it have ended."""
        self._requests.put(_ForgetPeer(peer))

    def _run(self, on_start: Callable[[], None]) -> None:
        try:
            on_start()
            while True:
                self._take_request()
                self._poll_reads()
                self._forget_due_peers()
        except BaseException as error:
            self._on_crash(error)

    def _take_request(self) -> None:
        """Handles one request, if any comes before the next poll is due."""
        try:
            request = self._requests.get(timeout=self._time_to_next_poll_s())
        except queue.Empty:
            return
        if isinstance(request, _ForgetPeer):
            self._forget_at[request.peer] = _AT_ONCE
            return
        now = time.monotonic()
        outage = self._outages.get(request.source.name)
        if outage and now < outage.retry_at:
            self._on_end(request.id, False)
        else:
            self._start_read(request, now)

    def _time_to_next_poll_s(self) -> float:
        """Polling slows as the newest read ages, so one that never ends costs next to nothing."""
        if not self._started:
            return _IDLE_PEER_S
        age_s = time.monotonic() - self._last_start_at
        return min(max(age_s * _BACKOFF_SHARE, _POLL_MIN_S), _POLL_MAX_S)

    def _start_read(self, read: Read, now: float) -> None:
        peer = read.source.name
        self._drop_old_outages(now)
        outage = self._outages.pop(peer, None)
        started = _StartedRead(read)
        for handle in self._start_parts(read):
            if handle is None:  # the parts that did start must still be waited for
                started.outcomes.add(Outcome.FAILED)
                began_at = outage.began_at if outage else now
                self._outages[peer] = _Outage(began_at, last_tried_at=now)
                break
            started.pending_handles.append(handle)
        self._last_start_at = time.monotonic()
        self._forget_at[peer] = self._last_start_at + _IDLE_PEER_S
        self._endpoints[peer] = read.source
        self._started.append(started)

    def _start_parts(self, read: Read) -> Iterator[int | None]:
        """Starts one part at a time, and yields its handle. None is a part that cannot start."""
        if read.local_blocks:
            for pool, heads in read.source.pools_with(self._agent.heads, self._rank):
                yield self._agent.start_read(pool, read.remote_blocks, read.local_blocks, heads)
        if read.state_blocks and self._state_reads:
            if not self._state_reads.is_whole(read):
                yield None
                return
            for pool, copies in self._state_reads.copies(read):
                yield self._agent.start_copies(pool, *zip(*copies, strict=True))

    def _drop_old_outages(self, now: float) -> None:
        self._outages = {
            peer: outage
            for peer, outage in self._outages.items()
            if now < outage.last_tried_at + _IDLE_PEER_S
        }

    def _poll_reads(self) -> None:
        for started in list(self._started):
            for handle in list(started.pending_handles):
                outcome = self._agent.poll(handle)
                if outcome is not Outcome.PENDING:
                    started.pending_handles.remove(handle)
                    started.outcomes.add(outcome)
            if not started.pending_handles:
                self._end_read(started)

    def _end_read(self, started: _StartedRead) -> None:
        self._started.remove(started)
        # Some of a state's blocks may be unused on this rank, but all of KV needs a part.
        has_no_part = not (started.outcomes or started.read.local_blocks)
        ok = has_no_part or started.outcomes == {Outcome.DONE}
        if not ok:  # the next read connects afresh, unless one that hangs holds the connection
            self._forget_at[started.read.source.name] = _AT_ONCE
        # A read that may still write is never reported, which keeps its blocks in quarantine.
        if Outcome.UNKNOWN not in started.outcomes:
            self._on_end(started.read.id, ok)

    def _forget_due_peers(self) -> None:
        now = time.monotonic()
        in_use = {started.read.source.name for started in self._started}
        for peer, forget_at in list(self._forget_at.items()):
            if now < forget_at or peer in in_use:
                continue
            del self._forget_at[peer]
            if endpoint := self._endpoints.pop(peer, None):
                for pool in (endpoint, *endpoint.followers):
                    self._agent.forget(pool.name)
