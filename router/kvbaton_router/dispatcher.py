"""Feeds events to the supervisor and carries out its actions. It all runs on the event loop."""

import asyncio
import logging
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from kvbaton.net.link import Link, LinkError
from kvbaton.protocol import messages as m
from kvbaton.protocol.frames import Unreadable
from kvbaton.protocol.record import Record
from kvbaton_router.backlog import Backlog
from kvbaton_router.supervision.clock import FleetClock
from kvbaton_router.supervision.recalls import EarlierOutput, Recall
from kvbaton_router.supervision.state import Sequence
from kvbaton_router.supervision.supervisor import Actions, Supervisor
from kvbaton_router.worker_check import WorkerCheck

log = logging.getLogger(__name__)

_TICK_S = 0.25
_WORKER_SILENCE_S = 4.0  # after which a worker counts as lost
_NOTABLE_SKEW_S = 1.0
_LOG_PERIOD_S = 60.0  # for a fault that keeps coming back


@dataclass
class WorkerConnection:
    link: Link
    host: str
    port: int
    transports: dict[str, str] = field(default_factory=dict)  # by the peer that the worker reads
    flushing: asyncio.Task[None] | None = None  # waits until the link has sent what it holds


class Dispatcher:
    """Connects a Supervisor to the workers' links and to the readers of its sequences.

    Every change to the supervisor goes through it, so that a poll follows each. Make it and call it
    on the event loop, and keep `run` running, or no deadline passes.

    A worker's fault ends only that worker's link, and a sequence's failure is set on the sequence.
    `on_actions` sees the result of every poll, for telemetry. What it raises is only logged.
    """

    def __init__(
        self,
        supervisor: Supervisor,
        worker_check: WorkerCheck,
        clock: FleetClock,
        on_actions: Callable[[Actions], None],
        read_adapter: Callable[[m.FetchAdapter], m.AdapterPiece],
    ) -> None:
        self.supervisor = supervisor
        # By worker id. A worker is here from its Hello on, and in the fleet from its first Status.
        self.connections: dict[str, WorkerConnection] = {}
        self._worker_check = worker_check
        self._clock = clock
        self._on_actions = on_actions
        self._read_adapter = read_adapter
        self._backlog = Backlog(supervisor)
        self._readers: dict[Sequence, asyncio.Event] = {}
        self._recalls: dict[Recall, asyncio.Event] = {}  # each is set when that has been answered
        self._loop = asyncio.get_running_loop()
        self._poll_due = False
        self._logged_at: dict[str, float] = {}  # by topic

    async def run(self) -> None:
        while True:
            self._measure_skew()
            self._backlog.check(self._readers)
            self._poll()
            await asyncio.sleep(_TICK_S)

    # Sequences

    def submit(
        self,
        record: Record,
        siblings: list[Sequence],
        updated: asyncio.Event,
        *,
        deferred: bool = False,
    ) -> Sequence:
        """Starts a sequence, and sets `updated` whenever it has new output or has failed.

        The record belongs to the supervisor from here on. Its age must be its arrival by this
        host's wall clock, and is rewritten in place to be a deadline by the workers' clocks.

        A deferred sequence waits for `start`. Every sequence must be released, finished or not.
        """
        self._clock.correct_age(record)
        seq = self.supervisor.submit(record, siblings)
        if deferred:
            self.supervisor.suspend(seq)
        self._readers[seq] = updated
        self._poll_soon()
        return seq

    def restore(self, seq: Sequence, earlier: EarlierOutput) -> None:
        """Call it right after `submit`, for a choice that an earlier request began."""
        self.supervisor.restore(seq, earlier)

    def start(self, seq: Sequence) -> None:
        """Queues a deferred sequence as if it had arrived only now."""
        self.supervisor.start_deferred(seq, time.time() - self._clock.skew_s)
        self._poll_soon()

    def release(self, seq: Sequence) -> None:
        """Cancels the sequence if it has not ended. A second call does nothing."""
        if self._readers.pop(seq, None):
            self.supervisor.end(seq)
            self._poll_soon()

    def fail_all(self, code: str, message: str) -> None:
        for seq in list(self.supervisor.sequences):
            self.supervisor.fail(seq, code, message)
        self._poll()

    # Resumable streams

    async def recall(self, stream_id: str) -> Recall:
        """Asks the workers for what they have kept of a stream. Call `close_recall` at its end."""
        recall = self.supervisor.recalls.open(stream_id, self._loop.time())
        self._recalls[recall] = asyncio.Event()
        self._poll_soon()
        try:
            await self._recalls[recall].wait()
        except BaseException:
            self.close_recall(recall)
            raise
        finally:
            del self._recalls[recall]
        return recall

    def listen(self, stream_id: str) -> Recall:
        """Like `recall`, for a new stream. It only hears of what other requests bill."""
        return self.supervisor.recalls.listen(stream_id)

    def close_recall(self, recall: Recall) -> None:
        self.supervisor.recalls.close(recall)

    def report_billed(self, billed: m.Billed, sequences: Iterable[Sequence]) -> None:
        self.supervisor.recalls.report_billed(billed, sequences)
        self._poll_soon()

    # Workers

    def num_slots(self) -> int:
        return self.supervisor.fleet.num_slots()

    def drain_worker(self, worker_id: str) -> None:
        self.supervisor.drain(worker_id)
        self._poll_soon()

    async def serve_worker(self, connection: WorkerConnection, hello: m.Hello) -> None:
        """Reads a worker's link until it ends. Raises LinkError if the worker never joined."""
        self._check_worker(hello)
        if hello.id in self.connections:
            raise LinkError(f"{hello.id_and_place} is connected already, at another address")
        self.connections[hello.id] = connection
        frames = connection.link.frames(m.ToRouter, m.Heartbeat, _WORKER_SILENCE_S, tolerant=True)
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
                num_lost = len(worker.assignments)
                log.warning("lost %s with %d sequences: %s", hello.id_and_place, num_lost, error)
            else:
                log.info("%s has stopped%s", hello.id, _at(hello))
        finally:
            self._on_link_end(connection, hello.id)

    def _check_worker(self, hello: m.Hello) -> None:
        if fault := self._worker_check.why_refused(hello, self.supervisor.fleet.workers.values()):
            raise LinkError(fault + _at(hello))

    def _on_link_end(self, connection: WorkerConnection, worker_id: str) -> None:
        del self.connections[worker_id]
        self._clock.forget(worker_id)
        if connection.flushing:
            connection.flushing.cancel()
        if worker_id in self.supervisor.fleet.workers:
            fell_silent = connection.link.fell_silent
            self.supervisor.on_worker_lost(worker_id, self._loop.time(), fell_silent=fell_silent)
            self._poll_soon()

    def _on_message(self, hello: m.Hello, message: m.ToRouter | Unreadable) -> None:
        if isinstance(message, m.Heartbeat):
            self._on_heartbeat(hello, message)
        elif isinstance(message, m.FetchAdapter):
            self.connections[hello.id].link.send([self._read_adapter(message)])
        elif hello.id in self.supervisor.fleet.workers:
            if isinstance(message, Unreadable) and self._may_log("unreadable"):
                sender = hello.id_and_place
                log.warning("a message from %s cannot be read: %r", sender, message.reason)
            self.supervisor.on_message(hello.id, message)
        elif isinstance(message, m.Status):
            self._on_first_status(hello, message)

    def _on_heartbeat(self, hello: m.Hello, heartbeat: m.Heartbeat) -> None:
        self.connections[hello.id].transports = heartbeat.transports
        if heartbeat.clock is not None:
            self._clock.on_heartbeat(hello.id, heartbeat.clock, time.time())
        if heartbeat.stalled_s >= hello.stall_timeout_s:
            raise LinkError(f"a step has made no progress for {hello.stall_timeout_s:g} s")

    def _on_first_status(self, hello: m.Hello, status: m.Status) -> None:
        self._check_worker(hello)  # again, since another may have joined since its Hello
        log.info("%s has joined%s", hello.id, _at(hello))
        if doubt := self._worker_check.doubt_about(hello):
            log.warning("%s%s", doubt, _at(hello))
        self._warn_of_other_fingerprints(hello)
        self.supervisor.on_worker(hello, status)
        self._measure_skew()

    def _warn_of_other_fingerprints(self, hello: m.Hello) -> None:
        peers = self.supervisor.fleet.workers.values()
        one_of_each = {peer.hello.fingerprint: peer.hello for peer in peers}
        for fingerprint, peer in one_of_each.items():
            differences = ", ".join(hello.fingerprint.differences(fingerprint))
            if differences:
                pair = f"{hello.id_and_place} and {peer.id_and_place}"
                log.warning("%s will not be paired: %s", pair, differences)

    def _measure_skew(self) -> None:
        was_notable = abs(self._clock.skew_s) >= _NOTABLE_SKEW_S
        self._clock.update()
        skew_s = self._clock.skew_s
        if abs(skew_s) >= _NOTABLE_SKEW_S and not was_notable and self._may_log("skew"):
            side = "ahead of" if skew_s > 0 else "behind"
            log.warning(
                "this clock is %.0f s %s the workers'; requests are queued by theirs",
                abs(skew_s),
                side,
            )

    def _may_log(self, topic: str) -> bool:
        """Keeps a fault that recurs with every token from flooding the log."""
        now = self._loop.time()
        if topic in self._logged_at and now - self._logged_at[topic] < _LOG_PERIOD_S:
            return False
        self._logged_at[topic] = now
        return True

    # Actions

    def _poll_soon(self) -> None:
        """Polls once for all the events of this turn of the loop."""
        if not self._poll_due:
            self._poll_due = True
            self._loop.call_soon(self._poll)

    def _poll(self) -> None:
        self._poll_due = False
        actions = self.supervisor.poll(self._loop.time())
        for worker_id, messages in actions.messages.items():
            self.connections[worker_id].link.send(messages)
        for worker_id in actions.full_links:
            connection = self.connections[worker_id]
            if connection.flushing is None:
                connection.flushing = asyncio.create_task(self._flush(connection, worker_id))
        for seq in actions.updated:
            if updated := self._readers.get(seq):
                updated.set()
        for recall in actions.answered:
            if answered := self._recalls.get(recall):
                answered.set()
        try:
            self._on_actions(actions)
        except Exception:
            if self._may_log("telemetry"):
                log.exception("telemetry failed; requests are served without it")

    async def _flush(self, connection: WorkerConnection, worker_id: str) -> None:
        await connection.link.drained()
        connection.flushing = None
        self.supervisor.on_flushed(worker_id)
        self._poll()


def _at(hello: m.Hello) -> str:
    """Ends a line of the log about a worker."""
    return f" ({hello.place})" if hello.place else ""
