"""A router's sequences, from their submission to their end."""

from kvbaton_router.supervision.accounts import Accounts
from kvbaton_router.supervision.assignments import Assignments
from kvbaton_router.supervision.audits.auditor import Auditor
from kvbaton_router.supervision.fleet_cache.spare_copies import SpareCopies
from kvbaton_router.supervision.handoff import HandoffCoordinator
from kvbaton_router.supervision.state import Failure, Sequence


class OpenSequences:
    """Lists the sequences by what is to be done for them, and is the only place where one ends.

    After `end`, no worker has the sequence, and it is in no list but perhaps `updated`.
    """

    def __init__(
        self,
        assignments: Assignments,
        handoffs: HandoffCoordinator,
        accounts: Accounts,
        auditor: Auditor,
        spare_copies: SpareCopies,
    ) -> None:
        # A dict of None is a set that keeps the order of arrival.
        self.sequences: dict[Sequence, None] = {}  # all that have not ended
        self.unstarted: dict[Sequence, None] = {}  # those that no worker has ever given blocks
        self.unplaced: dict[Sequence, float] = {}  # with the time from which its deadline runs
        self.due: dict[Sequence, None] = {}  # those that the next poll must look at
        self.updated: dict[Sequence, None] = {}  # those whose readers the next poll must wake
        self._assignments = assignments
        self._handoffs = handoffs
        self._accounts = accounts
        self._auditor = auditor
        self._spare_copies = spare_copies

    def add(self, seq: Sequence) -> None:
        self._accounts.open(seq)
        self._auditor.on_submitted(seq)
        self.sequences[seq] = None
        self.unstarted[seq] = None
        self.due[seq] = None

    def end(self, seq: Sequence) -> None:
        """A second call does nothing."""
        last_worker = seq.assignment.worker if seq.assignment else None
        self.take_off_workers(seq)
        if last_worker and seq.num_generated_here:
            self._spare_copies.on_end(seq, last_worker)
        if seq in self.sequences:
            del self.sequences[seq]
            self._auditor.on_ended(seq)
            self._accounts.close(seq, was_started=seq not in self.unstarted)
        self.unstarted.pop(seq, None)
        self.due.pop(seq, None)

    def fail(self, seq: Sequence, code: str, message: str) -> None:
        seq.failure = Failure(code, message)
        self.updated[seq] = None
        self.end(seq)

    def take_off_workers(self, seq: Sequence) -> None:
        self._handoffs.abandon(seq)
        if seq.assignment:
            self._assignments.cancel(seq.assignment)
            seq.assignment = None
        self.unplaced.pop(seq, None)

    def take_updated(self) -> list[Sequence]:
        updated, self.updated = self.updated, {}
        return list(updated)
