"""Follows what workers say about sequences: their starts, tokens, refusals and failures."""

from kvbaton.protocol import messages as m
from kvbaton_router.supervision.assignments import Assignments
from kvbaton_router.supervision.counters import Counters
from kvbaton_router.supervision.events import Change
from kvbaton_router.supervision.fleet import Fleet
from kvbaton_router.supervision.handoff import HandoffCoordinator
from kvbaton_router.supervision.open_sequences import OpenSequences
from kvbaton_router.supervision.outbox import Outbox
from kvbaton_router.supervision.phases import AssignmentPhase
from kvbaton_router.supervision.state import Assignment, Sequence


class ProgressTracker:
    """Appends a token only if it comes from the sequence's assignment and is at the next position.

    So no token is lost or repeated. Messages about a handoff go on to the HandoffCoordinator.
    """

    def __init__(
        self,
        open_sequences: OpenSequences,
        fleet: Fleet,
        assignments: Assignments,
        handoffs: HandoffCoordinator,
        outbox: Outbox,
        counters: Counters,
    ) -> None:
        self._open = open_sequences
        self._fleet = fleet
        self._assignments = assignments
        self._handoffs = handoffs
        self._outbox = outbox
        self._counters = counters

    def on_message(self, assignment: Assignment, message: m.ToRouter) -> None:
        seq = assignment.sequence
        self._open.due[seq] = None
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
                if not seq.num_generated and not self._fleet.has_worker_for(seq):
                    self._open.fail(seq, "worker_error", message.reason)
            case m.Failed():
                self._open.fail(seq, message.code, message.reason)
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
        assignment.worker.start_queues.on_start(assignment.epoch, seq.record.flow, self._fleet.now)
        self._open.unstarted.pop(seq, None)
        self._outbox.report(Change.STARTED, assignment)
        if cached_tokens > seq.max_cached_tokens:  # a long prefill gets further at each attempt
            seq.max_cached_tokens = cached_tokens
            seq.num_lost_assignments = 0
        if seq.cached_tokens is None:
            seq.cached_tokens = cached_tokens
            if seq is seq.siblings[0]:
                self._counters.cached_prompt_tokens += cached_tokens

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
        self._counters.generated_tokens += 1
        self._open.updated[seq] = None
        if record.finish_reason():
            self._open.end(seq)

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
