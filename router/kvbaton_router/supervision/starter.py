"""Gets each sequence onto a worker: at first, and again whenever it has lost one."""

from kvbaton.protocol import messages as m
from kvbaton_router.supervision.assignments import Assignments
from kvbaton_router.supervision.blame import Blame, Verdict
from kvbaton_router.supervision.counters import Counters
from kvbaton_router.supervision.events import Change
from kvbaton_router.supervision.fleet import Fleet
from kvbaton_router.supervision.handoff import HandoffCoordinator
from kvbaton_router.supervision.open_sequences import OpenSequences
from kvbaton_router.supervision.outbox import Outbox
from kvbaton_router.supervision.phases import AssignmentPhase
from kvbaton_router.supervision.placement import Placer, StartDecision
from kvbaton_router.supervision.state import Assignment, Sequence, Worker

_RETRY_PERIOD_S = 0.1  # for the sequences that have no worker
_MAX_LOST_ASSIGNMENTS = 8  # with no progress between them, if they also span the worker timeout


class Starter:
    """Starts a sequence where the Placer says, lets it wait for a worker, or fails it.

    It sends every Run of a sequence, and is the only user of Blame.
    """

    def __init__(
        self,
        open_sequences: OpenSequences,
        fleet: Fleet,
        placer: Placer,
        assignments: Assignments,
        handoffs: HandoffCoordinator,
        outbox: Outbox,
        counters: Counters,
        worker_timeout_s: float,
    ) -> None:
        self._open = open_sequences
        self._fleet = fleet
        self._placer = placer
        self._assignments = assignments
        self._handoffs = handoffs
        self._outbox = outbox
        self._counters = counters
        self._worker_timeout_s = worker_timeout_s
        self._blame = Blame()
        self._retry_at = 0.0

    # Events

    def on_worker(self, worker: Worker) -> None:
        self._blame.on_worker_back(worker.hello.id, self._open.sequences)
        self._open.due |= self._open.sequences

    def on_room(self) -> None:
        """A full worker has room again. Other routers' newcomers would soon take it."""
        self._retry_at = self._fleet.now

    def on_worker_lost(self, worker: Worker, now: float, *, fell_silent: bool) -> None:
        """Closes the worker's assignments. It must have left the fleet."""
        if not fell_silent:
            self._blame.on_link_broken(worker, now)
        for assignment in list(worker.assignments.values()):
            seq = assignment.sequence
            self._open.due[seq] = None
            if assignment is seq.assignment:
                self._fail_over(seq, assignment, now)
            else:
                self._handoffs.abandon_transfer(seq)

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
            self._counters.failovers += 1
        else:
            seq.awaits_failover = True

    # Orders

    def advance(self, now: float) -> None:
        """Gives the next order for each sequence that is due. Call it at each poll."""
        for seq in self._take_due(now):
            if not (seq.suspended or seq.failure):
                self._advance(seq, now)

    def _take_due(self, now: float) -> dict[Sequence, None]:
        """Sequences that have been waiting for a worker come first, in the order of age."""
        due, self._open.due = self._open.due, {}
        if not self._open.unplaced or now < self._retry_at:
            return due
        self._retry_at = now + _RETRY_PERIOD_S
        oldest_first = sorted(self._open.unplaced, key=lambda seq: seq.record.age)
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
            self._open.take_off_workers(seq)
            self._start(seq, start, now)

    def _place(self, seq: Sequence, now: float) -> None:
        """Finds a worker for a sequence that has none, or lets it wait, or fails it."""
        verdict = self._blame.verdict(seq, now) if seq.crashes else Verdict.CLEAR
        has_room = self._fleet.accepts_more_of(seq.record.flow)
        if verdict is Verdict.GUILTY:
            self._convict(seq)
        elif verdict is Verdict.HOLD:
            self._wait_for_worker(seq, now)
        elif self._is_going_in_circles(seq, now):
            reason = (
                f"{seq.num_lost_assignments} connections to workers broke under this request in "
                f"over {self._worker_timeout_s:g} s, and none gave a token"
            )
            self._open.fail(seq, "no_worker", reason)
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
        if seq not in self._open.unplaced or self._fleet.has_worker_for(seq):
            self._open.unplaced[seq] = now
        elif now - self._open.unplaced[seq] >= self._worker_timeout_s:
            reason = f"no worker could take this request within {self._worker_timeout_s:g} s"
            self._open.fail(seq, "no_worker", reason)

    def _convict(self, culprit: Sequence) -> None:
        for seq in culprit.siblings:
            if seq in self._open.sequences:
                self._open.fail(
                    seq, "worker_crash", "this request crashed a worker that ran it alone"
                )

    def _start(self, seq: Sequence, start: StartDecision, now: float) -> None:
        self._open.unplaced.pop(seq, None)
        seq.returns_to_worker = False
        if seq.awaits_failover:
            seq.awaits_failover = False
            self._counters.failovers += 1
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
