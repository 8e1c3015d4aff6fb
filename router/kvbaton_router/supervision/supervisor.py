"""Sees every sequence through to its end. Tell it what happened, then `poll` it for what to do."""

from dataclasses import dataclass

from kvbaton.protocol import messages as m
from kvbaton.protocol.fetch_messages import FetchToRouter
from kvbaton.protocol.frames import Unreadable, why_unsendable
from kvbaton.protocol.record import Record
from kvbaton.targets import Targets
from kvbaton_router.supervision.accounts import Accounts
from kvbaton_router.supervision.assignments import Assignments
from kvbaton_router.supervision.audits.auditor import Auditor, EndedAudit
from kvbaton_router.supervision.counters import Counters
from kvbaton_router.supervision.deadlines import Deadlines
from kvbaton_router.supervision.events import Event
from kvbaton_router.supervision.fleet import Fleet
from kvbaton_router.supervision.fleet_cache.coordinator import CacheCoordinator
from kvbaton_router.supervision.handoff import HandoffCoordinator
from kvbaton_router.supervision.open_sequences import OpenSequences
from kvbaton_router.supervision.outbox import Outbox
from kvbaton_router.supervision.placement import Placement, Placer
from kvbaton_router.supervision.progress import ProgressTracker
from kvbaton_router.supervision.recalls import EarlierOutput, Recall, Recalls
from kvbaton_router.supervision.send_queue import WINDOW_BYTES, SendQueue
from kvbaton_router.supervision.starter import Starter
from kvbaton_router.supervision.state import Sequence, Worker


@dataclass(frozen=True, slots=True)
class Actions:
    """All that one `Supervisor.poll` asks for."""

    messages: dict[str, list[m.ToWorker]]  # by worker id; one frame each
    full_links: list[str]  # worker ids: call `on_flushed` once these messages have left
    updated: list[Sequence]  # with new output or a failure, so their readers should wake
    events: list[Event]  # for telemetry
    answered: list[Recall]  # whose requests can go on
    audits: list[EndedAudit]  # for telemetry


class Supervisor:
    """Keeps every sequence on a worker until it finishes, fails or is cancelled.

    The caller reports each event, and then calls `poll`, which returns the messages to send and the
    sequences to read. The Dispatcher does that in a real router, and the simulator does it on
    virtual time. There is no lock: one thread must make every call. In a router that is the event
    loop's. Every `now` is in seconds, on one clock that never goes back.

    The supervisor owns each record from `submit` on. It appends a token only if that comes from the
    sequence's assignment and is at the next position, so no token is lost or repeated. A worker's
    message may be late, repeated or unreadable, and then affects at most the sequence that it
    names. A worker's id must be in the fleet: from `on_worker` until `on_worker_lost`.

    A sequence waits without a limit only behind other work on a worker that fits it. It fails
    after `worker_timeout_s` with no such worker, after as long of being placed and lost again with
    no token, when a worker rejects it, or when Blame finds that it crashes workers. A failure is
    never raised, but set on the sequence.
    """

    def __init__(
        self,
        placement: Placement,
        worker_timeout_s: float,
        targets: Targets,
        send_window_bytes: int = WINDOW_BYTES,
        *,
        prefix_fetch: bool = True,
        audit_rate: float = 0.0,
    ) -> None:
        self.counters = Counters()
        self.fleet = Fleet(self.counters)
        self.accounts = Accounts()
        self._outbox = Outbox(self.fleet)
        self.recalls = Recalls(self.fleet, self._outbox)
        assignments = Assignments(self._outbox)
        self.cache = CacheCoordinator(self.fleet, self._outbox, prefix_fetch=prefix_fetch)
        self.auditor = Auditor(self.fleet, assignments, self._outbox, audit_rate)
        self._placer = Placer(self.fleet, placement, targets, self.cache.rule)
        handoffs = HandoffCoordinator(
            self.fleet, self._placer, assignments, self._outbox, self.counters
        )
        self._open = OpenSequences(
            assignments, handoffs, self.accounts, self.auditor, self.cache.spare_copies
        )
        self.sequences = self._open.sequences  # all that have not ended
        self.unstarted = self._open.unstarted  # those that no worker has ever given blocks
        self._progress = ProgressTracker(
            self._open, self.fleet, assignments, handoffs, self._outbox, self.counters
        )
        self._starter = Starter(
            self._open,
            self.fleet,
            self._placer,
            assignments,
            handoffs,
            self._outbox,
            self.counters,
            worker_timeout_s,
        )
        self._deadlines = Deadlines()
        self._send_window_bytes = send_window_bytes

    def expected_wait_s(self, record: Record, now: float) -> float | None:
        """Estimates a new sequence's wait for its start. None means that no worker accepts it.

        The record must be as for `submit`, and gets the age that it would get there.
        """
        if not (self.unstarted or record.needs) and self.fleet.accepts_more_of(record.flow):
            return 0.0
        newcomer = Sequence(record, [])
        newcomer.siblings.append(newcomer)
        self._set_first_age(newcomer)
        start = self._placer.choose_start(newcomer)
        if start is None:
            return None
        worker = start.worker
        return worker.start_queues.expected_wait_s(record, now, worker.status.running)

    def waiting(self) -> set[Sequence]:
        """Returns those that wait for blocks: at first, or after a preemption or a lost worker."""
        stalled = {seq for seq in self.sequences if not (seq.suspended or seq.has_blocks)}
        return stalled.union(self.unstarted)

    # What clients and operators ask for

    def submit(self, record: Record, siblings: list[Sequence]) -> Sequence:
        """Makes a sequence, and appends it to `siblings`, the choices that share its prompt.

        The record's age must be its arrival, by the workers' clocks. It becomes a virtual deadline.
        """
        seq = Sequence(record, siblings)
        siblings.append(seq)
        self._set_first_age(seq)
        self._open.add(seq)
        if seq is siblings[0]:
            self.counters.prompt_tokens += record.prompt_len
            if fault := why_unsendable(record):
                self.fail(seq, "worker_error", f"this request cannot be sent on: {fault}")
        elif failure := siblings[0].failure:
            self.fail(seq, failure.code, failure.message)
        return seq

    def restore(self, seq: Sequence, earlier: EarlierOutput) -> None:
        """Lets a sequence that has just been submitted go on from where an earlier request left it.

        Its reader gets the earlier tokens first, as if they had been generated at once.
        """
        if seq.failure:
            return
        record = seq.record
        seq.fingerprint = earlier.fingerprint
        seq.cached_tokens = earlier.cached_tokens
        seq.last_worker_id = earlier.worker_id
        self.counters.resumed_sequences += 1
        if seq is seq.siblings[0]:
            self.counters.cached_prompt_tokens += earlier.cached_tokens
        if not earlier.tokens:
            return
        record.tokens += [token.token for token in earlier.tokens]
        record.computed_before = len(record.tokens) - 1
        seq.output += earlier.tokens
        seq.num_restored = len(earlier.tokens)
        seq.returns_to_worker = True
        self.counters.restored_tokens += seq.num_restored
        self._open.updated[seq] = None
        if record.finish_reason():
            self.end(seq)

    def start_deferred(self, seq: Sequence, arrived_at: float) -> None:
        """Admits a sequence that has been suspended since `submit`, as if it arrived only now."""
        self._set_age(seq, arrived_at)
        self.unsuspend(seq)

    def end(self, seq: Sequence) -> None:
        """Ends a sequence that finished, failed or lost its client. A second call does nothing."""
        self._open.end(seq)

    def fail(self, seq: Sequence, code: str, message: str) -> None:
        self._open.fail(seq, code, message)

    def suspend(self, seq: Sequence) -> None:
        """Takes the sequence off its worker. After `unsuspend` it goes on from its record."""
        seq.suspended = True
        self._open.take_off_workers(seq)

    def unsuspend(self, seq: Sequence) -> None:
        seq.suspended = False
        if seq in self.sequences:
            self._open.due[seq] = None

    def drain(self, worker_id: str) -> None:
        """Orders a worker to drain. Its sequences move once its status says that it does."""
        self._outbox.send(self.fleet.workers[worker_id], m.Drain())

    def _set_first_age(self, seq: Sequence) -> None:
        """The choices of a prompt share one deadline, so that nothing comes between them."""
        record = seq.record
        arrived_at, tie_breaker = record.arrival
        first = seq.siblings[0]
        if seq is first:
            self._set_age(seq, arrived_at)
        else:
            deadline, _ = first.record.age
            record.age = (deadline, tie_breaker)
            record.arrived_at = first.record.arrived_at

    def _set_age(self, seq: Sequence, arrived_at: float) -> None:
        num_cached_tokens = self.fleet.prefixes.match(seq).num_cached_tokens
        self._deadlines.set_age(seq.record, arrived_at, num_cached_tokens)

    # What happens to links

    def on_worker(self, hello: m.Hello, status: m.Status) -> None:
        """A worker has sent its first status on a new link."""
        worker = Worker(hello, status, SendQueue(self._send_window_bytes))
        self.fleet.add(worker)
        self.cache.spare_copies.on_worker(worker)
        self.auditor.on_worker(worker)
        self._deadlines.on_status(status)
        self._starter.on_worker(worker)

    def on_worker_lost(self, worker_id: str, now: float, *, fell_silent: bool) -> None:
        """A link has ended. Unless it fell silent, a sequence may have crashed the worker."""
        worker = self.fleet.remove(worker_id)
        self.recalls.on_worker_lost(worker_id)
        self.cache.on_worker_lost(worker)
        self.auditor.runner.on_worker_lost(worker)
        self._starter.on_worker_lost(worker, now, fell_silent=fell_silent)
        for other in self.fleet.workers.values():
            self._outbox.send(other, m.Forget(worker_id))

    def on_flushed(self, worker_id: str) -> None:
        """All that was sent on one of `Actions.full_links` has left the router."""
        self._outbox.on_flushed(self.fleet.workers[worker_id])

    # What workers say

    def on_message(self, worker_id: str, message: m.ToRouter | Unreadable) -> None:
        worker = self.fleet.workers[worker_id]
        if isinstance(message, m.About):
            if assignment := worker.assignments.get(message.epoch):
                self._progress.on_message(assignment, message)
            else:
                self.auditor.runner.on_message(worker, message)
        elif isinstance(message, m.Status):
            self._on_status(worker, message)
        elif isinstance(message, m.Computing):
            worker.chunks_in_flight = message.chunks
        elif isinstance(message, m.Cached):
            self.fleet.prefixes.update(worker, message.added, message.removed)
        elif isinstance(message, FetchToRouter):
            self.cache.on_message(worker, message)
        elif isinstance(message, m.Recalled):
            self.recalls.on_recalled(worker, message)
        elif isinstance(message, m.Billed):
            self.recalls.on_billed(message)
        elif isinstance(message, Unreadable) and message.epoch is not None:
            reason = f"the router cannot read a message about this request: {message.reason}"
            self.on_message(worker_id, m.Failed(message.epoch, reason))

    def _on_status(self, worker: Worker, status: m.Status) -> None:
        for source_id in status.hung_sources:
            if source := self.fleet.workers.get(source_id):
                self.fleet.breakers.trip(source, worker, self.fleet.now)
        self._deadlines.on_status(status)
        before = worker.status
        if status.state is not before.state or status.hung_sources != before.hung_sources:
            for assignment in worker.assignments.values():
                self._open.due[assignment.sequence] = None
        had_room = worker.accepts_more
        self.fleet.set_status(worker, status)
        if worker.accepts_more and not had_room:
            self._starter.on_room()

    # What to do

    def poll(self, now: float) -> Actions:
        """Returns what to do. Call it after any event, and now and then so that deadlines pass."""
        self.fleet.now = now
        self._starter.advance(now)
        self.cache.offers.advance()
        audits = self.auditor.poll(now)
        messages = self._outbox.take_messages()
        workers = self.fleet.workers
        full_links = [worker_id for worker_id in messages if workers[worker_id].send_queue.is_full]
        updated = self._open.take_updated()
        events = self._outbox.take_events()
        answered = self.recalls.take_answered(now)
        return Actions(messages, full_links, updated, events, answered, audits)
