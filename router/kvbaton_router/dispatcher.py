"""Feeds events to the supervisor and carries out its actions. It all runs on the event loop."""

import asyncio
import logging
import time
from collections.abc import Callable
from dataclasses import dataclass, field

from kvbaton.net.link import Link, LinkError
from kvbaton.protocol import messages as m
from kvbaton.protocol.frames import Unreadable
from kvbaton.protocol.record import Record
from kvbaton_router.backlog import Backlog
from kvbaton_router.supervision.clock import FleetClock
from kvbaton_router.supervision.state import Sequence
from kvbaton_router.supervision.supervisor import Actions, Supervisor
from kvbaton_router.worker_check import WorkerCheck

log = logging.getLogger(__name__)

_TICK_S = 0.25
_WORKER_SILENCE_S = 4.0
_NOTABLE_SKEW_S = 1.0
_COMPLAINT_PERIOD_S = 60.0


@dataclass
class WorkerLink:
    stream: Link
    host: str
    port: int
    transports: dict[str, str] = field(default_factory=dict)  # by the peer that the worker reads
    draining: asyncio.Task[None] | None = None  # waits until the stream has sent what it holds


class Dispatcher:
    """Connects a Supervisor to the workers' control streams and to the readers of its sequences."""

    def __init__(self, supervisor: Supervisor, worker_check: WorkerCheck) -> None:
        self.supervisor = supervisor
        self.on_actions: Callable[[Actions], None] = lambda _: None
        self.links: dict[str, WorkerLink] = {}  # by worker id
        self.clock_skew_s = 0.0  # how far this host's clock is ahead of the workers'
        self._worker_check = worker_check
        self._clock = FleetClock()
        self._backlog = Backlog(supervisor)
        self._readers: dict[Sequence, asyncio.Event] = {}
        self._loop = asyncio.get_running_loop()
        self._poll_due = False
        self._complained_at: dict[str, float] = {}  # by topic

    async def run(self) -> None:
        while True:
            self._measure_skew()
            self._backlog.check(self._readers)
            self._poll()
            await asyncio.sleep(_TICK_S)

    def submit(
        self,
        record: Record,
        siblings: list[Sequence],
        updated: asyncio.Event,
        *,
        deferred: bool = False,
    ) -> Sequence:
        """Every sequence must be released, finished or not. A deferred one waits for `start`."""
        record.age = (record.age[0] - self.clock_skew_s, record.age[1])
        seq = self.supervisor.submit(record, siblings)
        if deferred:
            self.supervisor.pause(seq)
        self._readers[seq] = updated
        self._poll_soon()
        return seq

    def start(self, seq: Sequence) -> None:
        """Puts a deferred sequence in line, behind all that have arrived until now."""
        seq.record.age = (time.time() - self.clock_skew_s, seq.record.age[1])
        self.supervisor.unpause(seq)
        self._poll_soon()

    def num_slots(self) -> int:
        return self.supervisor.fleet.num_slots()

    def release(self, seq: Sequence) -> None:
        if self._readers.pop(seq, None):
            self.supervisor.cancel(seq)
            self._poll_soon()

    def fail_all(self, code: str, message: str) -> None:
        for seq in list(self.supervisor.sequences):
            self.supervisor.fail(seq, code, message)
        self._poll()

    def drain_worker(self, worker_id: str) -> None:
        self.supervisor.drain(worker_id)
        self._poll_soon()

    async def serve_worker(self, link: WorkerLink, hello: m.Hello) -> None:
        """Raises LinkError if the worker is unusable. Returns once it has gone."""
        if fault := self._worker_check.fault_in(hello, self.supervisor.fleet.workers.values()):
            raise LinkError(fault)
        if hello.id in self.links:
            raise LinkError(f"{hello.id} is connected already, at another address")
        self.links[hello.id] = link
        frames = link.stream.frames(m.ToRouter, m.Heartbeat, _WORKER_SILENCE_S, tolerant=True)
        try:
            async for frame in frames:
                for message in frame:
                    self._on_message(hello, message)
                self._poll()
        except LinkError as error:
            worker = self.supervisor.fleet.workers.get(hello.id)
            if worker is None:
                raise
            if worker.ready or worker.assignments:
                log.warning(
                    "lost %s with %d sequences: %s", hello.id, len(worker.assignments), error
                )
            else:
                log.info("%s has stopped", hello.id)
        finally:
            self._on_link_end(link, hello.id)

    def _on_link_end(self, link: WorkerLink, worker_id: str) -> None:
        del self.links[worker_id]
        self._clock.forget(worker_id)
        if link.draining:
            link.draining.cancel()
        if worker_id in self.supervisor.fleet.workers:
            fell_silent = link.stream.fell_silent
            self.supervisor.on_worker_lost(worker_id, self._loop.time(), fell_silent=fell_silent)
            self._poll_soon()

    def _on_message(self, hello: m.Hello, message: m.ToRouter | Unreadable) -> None:
        if isinstance(message, m.Heartbeat):
            self._on_heartbeat(hello, message)
        elif hello.id in self.supervisor.fleet.workers:
            if isinstance(message, Unreadable) and self._may_complain("unreadable"):
                log.warning("a message from %s cannot be read: %r", hello.id, message.reason)
            self.supervisor.on_message(hello.id, message)
        elif isinstance(message, m.Status):
            self._on_first_status(hello, message)

    def _on_heartbeat(self, hello: m.Hello, heartbeat: m.Heartbeat) -> None:
        self.links[hello.id].transports = heartbeat.transports
        if heartbeat.clock is not None:
            self._clock.on_heartbeat(hello.id, heartbeat.clock, time.time())
        if heartbeat.stalled_s >= hello.stall_timeout_s:
            raise LinkError(f"a step has made no progress for {hello.stall_timeout_s:g} s")

    def _on_first_status(self, hello: m.Hello, status: m.Status) -> None:
        peers = self.supervisor.fleet.workers.values()
        if fault := self._worker_check.fault_in(hello, peers):  # another may have joined meanwhile
            raise LinkError(fault)
        log.info("%s has joined", hello.id)
        if doubt := self._worker_check.doubt_about(hello):
            log.warning("%s", doubt)
        for fingerprint, peer in {w.hello.fingerprint: w.hello.id for w in peers}.items():
            if differences := ", ".join(hello.fingerprint.differences(fingerprint)):
                log.warning("%s and %s will not be paired: %s", hello.id, peer, differences)
        self.supervisor.on_worker(hello, status)
        self._measure_skew()

    def _measure_skew(self) -> None:
        if (skew_s := self._clock.skew_s()) is None:
            return
        was_notable = abs(self.clock_skew_s) >= _NOTABLE_SKEW_S
        self.clock_skew_s = skew_s
        if abs(skew_s) >= _NOTABLE_SKEW_S and not was_notable and self._may_complain("skew"):
            side = "ahead of" if skew_s > 0 else "behind"
            log.warning(
                "this clock is %.0f s %s the workers'; requests are queued by theirs",
                abs(skew_s),
                side,
            )

    def _may_complain(self, topic: str) -> bool:
        """Keeps a fault that recurs with every token from flooding the log."""
        now = self._loop.time()
        if topic in self._complained_at and now - self._complained_at[topic] < _COMPLAINT_PERIOD_S:
            return False
        self._complained_at[topic] = now
        return True

    def _poll_soon(self) -> None:
        if not self._poll_due:
            self._poll_due = True
            self._loop.call_soon(self._poll)

    def _poll(self) -> None:
        self._poll_due = False
        actions = self.supervisor.poll(self._loop.time())
        for worker_id, messages in actions.messages.items():
            self.links[worker_id].stream.send(messages)
        for worker_id in actions.full_links:
            link = self.links[worker_id]
            link.draining = link.draining or asyncio.create_task(self._drain(link, worker_id))
        for seq in actions.updated:
            if updated := self._readers.get(seq):
                updated.set()
        try:
            self.on_actions(actions)
        except Exception:
            if self._may_complain("telemetry"):
                log.exception("telemetry failed; requests are served without it")

    async def _drain(self, link: WorkerLink, worker_id: str) -> None:
        await link.stream.drained()
        link.draining = None
        self.supervisor.on_flushed(worker_id)
        self._poll()
