"""Opens and closes assignments."""

import itertools

from kvbaton.protocol.messages import Cancel
from kvbaton_router.supervision.outbox import Outbox
from kvbaton_router.supervision.phases import AssignmentPhase
from kvbaton_router.supervision.state import Assignment, Sequence, Worker


class Assignments:
    """Gives each assignment an epoch that is never used again, and keeps its worker's totals.

    A worker's message finds its sequence through `Worker.assignments`. Once an assignment is
    closed, whatever still comes about its epoch is therefore dropped.
    """

    def __init__(self, outbox: Outbox) -> None:
        self._outbox = outbox
        self._epochs = itertools.count()

    def new_epoch(self) -> int:
        return next(self._epochs)

    def open(self, worker: Worker, seq: Sequence, phase: AssignmentPhase) -> Assignment:
        """The caller sends the Run or the Receive that makes the epoch known to the worker."""
        assignment = Assignment(self.new_epoch(), worker, seq, phase)
        worker.assignments[assignment.epoch] = assignment
        return assignment

    def close(self, assignment: Assignment) -> None:
        """Closes an assignment that its worker has ended already, or whose worker is lost."""
        assignment.move_to(AssignmentPhase.CLOSED)
        self.set_queued_tokens(assignment, 0)
        assignment.worker.start_queues.discard(assignment.epoch, assignment.sequence.record.flow)
        del assignment.worker.assignments[assignment.epoch]

    def cancel(self, assignment: Assignment) -> None:
        """Closes an assignment, and tells its worker to end it."""
        self.close(assignment)
        self._outbox.send(assignment.worker, Cancel(assignment.epoch))

    def set_queued_tokens(self, assignment: Assignment, num_tokens: int) -> None:
        queue = assignment.worker.prefill_queue
        age = assignment.sequence.record.age
        if assignment.queued_tokens:
            queue.remove(age, assignment.epoch)
        if num_tokens:
            queue.add(age, assignment.epoch, num_tokens)
        assignment.queued_tokens = num_tokens
