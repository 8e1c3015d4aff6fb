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
from kvbaton_router.supervision.blame import Blame, Verdict
from kvbaton_router.supervision.counters import Counters
from kvbaton_router.supervision.deadlines import Deadlines
from kvbaton_router.supervision.events import Change, Event
from kvbaton_router.supervision.fleet import Fleet
from kvbaton_router.supervision.fleet_cache.coordinator import CacheCoordinator
from kvbaton_router.supervision.handoff import HandoffCoordinator
from kvbaton_router.supervision.outbox import Outbox
from kvbaton_router.supervision.phases import AssignmentPhase
from kvbaton_router.supervision.placement import Placement, Placer, StartDecision
from kvbaton_router.supervision.recalls import EarlierOutput, Recall, Recalls
from kvbaton_router.supervision.send_queue import WINDOW_BYTES, SendQueue
from kvbaton_router.supervision.state import Assignment, Failure, Sequence, Worker

_RETRY_PERIOD_S = 0.1  # for the sequences that have no worker
_MAX_LOST_ASSIGNMENTS = 8  # with no progress between them, if they also span the worker timeout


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
        # A dict of None is a set that keeps the order of arrival.
        self.sequences: dict[Sequence, None] = {}  # all that have not ended
        self.unstarted: dict[Sequence, None] = {}  # those that no worker has ever given blocks
        self._due: dict[Sequence, None] = {}  # those that the next poll must look at
        self._updated: dict[Sequence, None] = {}
        self._unplaced: dict[Sequence, float] = {}  # with the time from which its deadline runs
        self._retry_at = 0.0
        self._outbox = Outbox(self.fleet)
        self.recalls = Recalls(self.fleet, self._outbox)
        self._assignments = Assignments(self._outbox)
        self.cache = CacheCoordinator(self.fleet, self._outbox, prefix_fetch=prefix_fetch)
        self.auditor = Auditor(self.fleet, self._assignments, self._outbox, audit_rate)
        self._placer = Placer(self.fleet, placement, targets, self.cache.rule)
        self._handoffs = HandoffCoordinator(
            self.fleet, self._placer, self._assignments, self._outbox, self.counters
        )
        self._blame = Blame()
        self._deadlines = Deadlines()
        self._worker_timeout_s = worker_timeout_s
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
        self.accounts.open(seq)
        self.auditor.on_submitted(seq)
        self.sequences[seq] = None
        self.unstarted[seq] = None
        self._due[seq] = None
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
        self._updated[seq] = None
        if record.finish_reason():
            self.end(seq)

    def start_deferred(self, seq: Sequence, arrived_at: float) -> None:
        """Admits a sequence that has been suspended since `submit`, as if it arrived only now."""
        self._set_age(seq, arrived_at)
        self.unsuspend(seq)

    def end(self, seq: Sequence) -> None:
        """Ends a sequence that finished, failed or lost its client. A second call does nothing."""
        last_worker = seq.assignment.worker if seq.assignment else None
        self._take_off_workers(seq)
        if last_worker and seq.num_generated_here:
            self.cache.spare_copies.on_end(seq, last_worker)
        if seq in self.sequences:
            del self.sequences[seq]
            self.auditor.on_ended(seq)
            self.accounts.close(seq, was_started=seq not in self.unstarted)
        self.unstarted.pop(seq, None)
        self._due.pop(seq, None)

    def fail(self, seq: Sequence, code: str, message: str) -> None:
        seq.failure = Failure(code, message)
        self._updated[seq] = None
        self.end(seq)

    def suspend(self, seq: Sequence) -> None:
        """Takes the sequence off its worker. After `unsuspend` it goes on from its record."""
        seq.suspended = True
        self._take_off_workers(seq)

    def unsuspend(self, seq: Sequence) -> None:
        seq.suspended = False
        if seq in self.sequences:
            self._due[seq] = None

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

    def _take_off_workers(self, seq: Sequence) -> None:
        self._handoffs.abandon(seq)
        if seq.assignment:
            self._assignments.cancel(seq.assignment)
            seq.assignment = None
        self._unplaced.pop(seq, None)

    # What happens to links

    def on_worker(self, hello: m.Hello, status: m.Status) -> None:
        """A worker has sent its first status on a new link."""
        worker = Worker(hello, status, SendQueue(self._send_window_bytes))
        self.fleet.add(worker)
        self.cache.spare_copies.on_worker(worker)
        self.auditor.on_worker(worker)
        self._deadlines.on_status(status)
        self._blame.on_worker_back(hello.id, self.sequences)
        self._due |= self.sequences

    def on_worker_lost(self, worker_id: str, now: float, *, fell_silent: bool) -> None:
        """A link has ended. Unless it fell silent, a sequence may have crashed the worker."""
        worker = self.fleet.remove(worker_id)
        self.recalls.on_worker_lost(worker_id)
        self.cache.on_worker_lost(worker)
        self.auditor.runner.on_worker_lost(worker)
        if not fell_silent:
            self._blame.on_link_broken(worker, now)
        for assignment in list(worker.assignments.values()):
            seq = assignment.sequence
            self._due[seq] = None
            if assignment is seq.assignment:
                self._fail_over(seq, assignment, now)
            else:
                self._handoffs.abandon_transfer(seq)
        for other in self.fleet.workers.values():
            self._outbox.send(other, m.Forget(worker_id))

    def on_flushed(self, worker_id: str) -> None:
        """All that was sent on one of `Actions.full_links` has left the router."""
        self._outbox.on_flushed(self.fleet.workers[worker_id])

    def _fail_over(self, seq: Sequence, lost: Assignment, now: float) -> None:
        # A sequence that only waited its turn on a working worker has not been going in circles.
        was_only_queued = lost.worker.has_served and lost.phase is AssignmentPhase.QUEUED
        if not was_only_queued:
            if not seq.num_lost_assignments:
                seq.first_lost_at = now
            seq.num_lost_assignments += 1
        self._assignments.close(lost)
        self._outbox.report(Change.FAILOVER, lost)
        # The choices of a prompt start again on one worker, in case it is the prompt that crashes.
        shares_prompt = len(seq.siblings) > 1 and not seq.num_generated
        if shares_prompt or self._blame.is_suspect(seq):
            self._handoffs.abandon_transfer(seq)
        if self._handoffs.resume_on_destination(seq, Change.RECOMPUTE, commit=False):
            self.counters.failovers += 1
        else:
            seq.awaits_failover = True

    # What workers say

    def on_message(self, worker_id: str, message: m.ToRouter | Unreadable) -> None:
        worker = self.fleet.workers[worker_id]
        if isinstance(message, m.About):
            if assignment := worker.assignments.get(message.epoch):
                self._on_message_about(assignment, message)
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
                self._due[assignment.sequence] = None
        had_room = worker.accepts_more
        self.fleet.set_status(worker, status)
        if worker.accepts_more and not had_room:
            self._retry_at = self.fleet.now  # or other routers' newcomers would take the room

    def _on_message_about(self, assignment: Assignment, message: m.ToRouter) -> None:
        seq = assignment.sequence
        self._due[seq] = None
        if assignment is not seq.assignment:
            self._handoffs.on_destination_message(assignment, message)
            return
        match message:
            case m.Token():
                self._on_token(seq, assignment, message)
            case m.Started():
                assignment.begin_leg(message.origins, message)
                self._on_started(seq, assignment, message.cached_tokens)
            case m.Resumed() if seq.trail:
                seq.trail.legs[-1].origins = frozenset(message.origins)
            case m.Preempted():
                assignment.is_preempted = True
                self._outbox.report(Change.PREEMPTED, assignment)
            case m.Refused():
                self._take_back(seq, assignment)
            case m.Failed(code=m.ADAPTER_NOT_LOADED):
                self._take_back(seq, assignment)
                seq.adapter_failed_on.add(assignment.worker.hello.id)
                # A stream that has begun waits for another worker, as it does after a crash.
                if not seq.num_generated and not self.fleet.has_worker_for(seq):
                    self.fail(seq, "worker_error", message.reason)
            case m.Failed():
                self.fail(seq, message.code, message.reason)
            case _:
                self._handoffs.on_source_message(assignment, message)

    def _take_back(self, seq: Sequence, assignment: Assignment) -> None:
        """The worker no longer has the sequence, which is to be placed again."""
        self._assignments.close(assignment)
        self._handoffs.abandon(seq)
        seq.assignment = None

    def _on_started(self, seq: Sequence, assignment: Assignment, cached_tokens: int) -> None:
        if assignment.phase is AssignmentPhase.QUEUED:  # it comes again after each preemption
            assignment.move_to(AssignmentPhase.RUNNING)
        assignment.has_reported_start = True
        assignment.is_preempted = False
        assignment.worker.start_queues.on_start(assignment.epoch, seq.record.flow, self.fleet.now)
        self.unstarted.pop(seq, None)
        self._outbox.report(Change.STARTED, assignment)
        if cached_tokens > seq.max_cached_tokens:  # a long prefill gets further at each attempt
            seq.max_cached_tokens = cached_tokens
            seq.num_lost_assignments = 0
        if seq.cached_tokens is None:
            seq.cached_tokens = cached_tokens
            if seq is seq.siblings[0]:
                self.counters.cached_prompt_tokens += cached_tokens

    def _on_token(self, seq: Sequence, assignment: Assignment, token: m.Token) -> None:
        record = seq.record
        if record.accept_prompt_logprobs(token.position):
            seq.prompt_logprobs.append(token)
            self._note_progress(seq, assignment)
        if token.position != len(record.tokens):
            return
        if token.prefill_s is not None:
            self._outbox.report(Change.PREFILLED, assignment, token.prefill_s)
        seq.accept_token(token)
        self._note_progress(seq, assignment)
        if not assignment.has_output:
            self._on_first_output(assignment)
        self.counters.generated_tokens += 1
        self._updated[seq] = None
        if record.finish_reason():
            self.end(seq)

    def _on_first_output(self, assignment: Assignment) -> None:
        assignment.sequence.last_worker_id = assignment.worker.hello.id
        assignment.has_output = True
        assignment.isolated = False
        assignment.worker.has_served = True
        self._assignments.set_queued_tokens(assignment, 0)

    def _note_progress(self, seq: Sequence, assignment: Assignment) -> None:
        seq.fingerprint = assignment.worker.hello.fingerprint
        seq.num_lost_assignments = 0
        seq.crashes.clear()

    # What to do

    def poll(self, now: float) -> Actions:
        """Returns what to do. Call it after any event, and now and then so that deadlines pass."""
        self.fleet.now = now
        for seq in self._take_due(now):
            if not (seq.suspended or seq.failure):
                self._advance(seq, now)
        self.cache.offers.advance()
        audits = self.auditor.poll(now)
        messages = self._outbox.take_messages()
        workers = self.fleet.workers
        full_links = [worker_id for worker_id in messages if workers[worker_id].send_queue.is_full]
        updated, self._updated = self._updated, {}
        events = self._outbox.take_events()
        answered = self.recalls.take_answered(now)
        return Actions(messages, full_links, list(updated), events, answered, audits)

    def _take_due(self, now: float) -> dict[Sequence, None]:
        """Sequences that have been waiting for a worker come first, in the order of age."""
        due, self._due = self._due, {}
        if not self._unplaced or now < self._retry_at:
            return due
        self._retry_at = now + _RETRY_PERIOD_S
        oldest_first = sorted(self._unplaced, key=lambda seq: seq.record.age)
        return dict.fromkeys(oldest_first) | due

    def _advance(self, seq: Sequence, now: float) -> None:
        assignment = seq.assignment
        if assignment is None:
            self._place(seq, now)
        elif assignment.phase is AssignmentPhase.RUNNING:
            if not assignment.isolated:
                self._handoffs.advance(seq, assignment)
        elif not assignment.worker.ready:
            self._leave_draining_worker(seq, now)

    def _leave_draining_worker(self, seq: Sequence, now: float) -> None:
        """A sequence that is only queued has no KV to move, so it starts afresh elsewhere."""
        if start := self._placer.choose_start(seq):
            self._take_off_workers(seq)
            self._start(seq, start, now)

    def _place(self, seq: Sequence, now: float) -> None:
        """Finds a worker for a sequence that has none, or lets it wait, or fails it."""
        verdict = self._blame.verdict(seq, now) if seq.crashes else Verdict.CLEAR
        has_room = self.fleet.accepts_more_of(seq.record.flow)
        if verdict is Verdict.GUILTY:
            self._convict(seq)
        elif verdict is Verdict.HOLD:
            self._wait_for_worker(seq, now)
        elif self._is_going_in_circles(seq, now):
            reason = (
                f"{seq.num_lost_assignments} connections to workers broke under this request in "
                f"over {self._worker_timeout_s:g} s, and none gave a token"
            )
            self.fail(seq, "no_worker", reason)
        elif has_room and (start := self._placer.choose_start(seq)):
            self._start(seq, start, now)
        else:
            self._wait_for_worker(seq, now)

    def _is_going_in_circles(self, seq: Sequence, now: float) -> bool:
        if seq.num_lost_assignments < _MAX_LOST_ASSIGNMENTS:
            return False
        return now - seq.first_lost_at >= self._worker_timeout_s

    def _wait_for_worker(self, seq: Sequence, now: float) -> None:
        """A worker that fits and is merely full will have room, so the deadline starts over."""
        if seq not in self._unplaced or self.fleet.has_worker_for(seq):
            self._unplaced[seq] = now
        elif now - self._unplaced[seq] >= self._worker_timeout_s:
            reason = f"no worker could take this request within {self._worker_timeout_s:g} s"
            self.fail(seq, "no_worker", reason)

    def _convict(self, culprit: Sequence) -> None:
        for seq in culprit.siblings:
            if seq in self.sequences:
                self.fail(seq, "worker_crash", "this request crashed a worker that ran it alone")

    def _start(self, seq: Sequence, start: StartDecision, now: float) -> None:
        self._unplaced.pop(seq, None)
        seq.returns_to_worker = False
        if seq.awaits_failover:
            seq.awaits_failover = False
            self.counters.failovers += 1
        assignment = self._assignments.open(start.worker, seq, AssignmentPhase.QUEUED)
        assignment.isolated = self._blame.is_suspect(seq)
        self._assignments.set_queued_tokens(assignment, start.num_uncached_tokens)
        start.worker.start_queues.add(assignment.epoch, seq.record, now)
        seq.assignment = assignment
        seq.decodes_on_prefill = start.decodes_on_prefill
        if start.export:
            self._handoffs.expect_after_prefill(seq)
        self._outbox.report(Change.PLACED, assignment)
        assignment.frees_blocks = start.worker.frees_blocks_of(seq)
        run = m.Run(
            assignment.epoch,
            record=seq.record_for_worker(),
            export=start.export,
            alone=assignment.isolated,
            frees_blocks=assignment.frees_blocks,
            fetches=start.fetches,
        )
        self._outbox.send(start.worker, run)
