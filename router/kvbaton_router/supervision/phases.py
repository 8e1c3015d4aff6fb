"""The phases of an assignment and of a handoff, and the transitions that are allowed between them.

A handoff has two phases at once, since its two ends go on independently: HandoffPhase follows the
source, and TransferPhase follows the destination, which can be replaced along the way.
"""

from enum import Enum, auto


class AssignmentPhase(Enum):
    """An assignment begins as QUEUED, or on a handoff's destination as RECEIVING."""

    QUEUED = auto()  # the worker has the record, and no KV that could be moved
    RECEIVING = auto()  # the worker reads the KV, and computes nothing yet
    RUNNING = auto()  # the worker has KV for it, as far as the router has heard
    CLOSED = auto()


ASSIGNMENT_TRANSITIONS: dict[AssignmentPhase, set[AssignmentPhase]] = {
    AssignmentPhase.QUEUED: {
        AssignmentPhase.RUNNING,  # Started comes
        AssignmentPhase.CLOSED,
    },
    AssignmentPhase.RECEIVING: {
        AssignmentPhase.RUNNING,  # Resume is sent
        AssignmentPhase.CLOSED,
    },
    AssignmentPhase.RUNNING: {
        AssignmentPhase.QUEUED,  # Revoked says that the KV is gone
        AssignmentPhase.CLOSED,
    },
    AssignmentPhase.CLOSED: set(),
}


class HandoffPhase(Enum):
    """A handoff begins as LEASING, or as AWAITING_CUT if the source is to cut after the prefill.

    It can end in any phase: with Committed or Revoked, when the source is lost, or when the
    sequence ends. It also ends in CUT if the transfer fails, and the destination then recomputes.
    """

    LEASING = auto()  # the source goes on with the sequence, and leases blocks as they fill
    AWAITING_CUT = auto()  # the same, but it will stop: after Cut, or after its prefill
    CUT = auto()  # the source has stopped, and has sent its final lease
    COMMITTING = auto()  # Commit has been sent, and Committed or Revoked will answer
    KEEPING = auto()  # Keep has been sent, and Revoked will answer


HANDOFF_TRANSITIONS: dict[HandoffPhase, set[HandoffPhase]] = {
    HandoffPhase.LEASING: {
        HandoffPhase.AWAITING_CUT,  # the transfer has caught up or failed, so Cut is sent
        HandoffPhase.CUT,  # the final Lease comes unasked, which no worker of ours does
        HandoffPhase.KEEPING,  # no worker can be the destination
    },
    HandoffPhase.AWAITING_CUT: {
        HandoffPhase.CUT,  # the final Lease comes
        HandoffPhase.KEEPING,
    },
    HandoffPhase.CUT: {
        HandoffPhase.COMMITTING,  # the transfer is FETCHED
        HandoffPhase.KEEPING,
    },
    HandoffPhase.COMMITTING: set(),
    HandoffPhase.KEEPING: set(),
}


class TransferPhase(Enum):
    """A transfer begins as READING. It ends with its handoff, or when it is abandoned."""

    READING = auto()  # Receive has been sent
    CAUGHT_UP = auto()  # the destination has once had all that was leased, so little is left
    FETCHED = auto()  # it has all of the final lease, and reads no more
    FAILED = auto()  # it cannot get the KV, and reads no more


TRANSFER_TRANSITIONS: dict[TransferPhase, set[TransferPhase]] = {
    TransferPhase.READING: {
        TransferPhase.CAUGHT_UP,  # Fetched comes
        TransferPhase.FETCHED,  # the final Fetched comes
        TransferPhase.FAILED,  # FetchFailed comes, or the destination cannot take such KV
    },
    TransferPhase.CAUGHT_UP: {
        TransferPhase.FETCHED,
        TransferPhase.FAILED,
    },
    TransferPhase.FETCHED: set(),
    TransferPhase.FAILED: set(),
}
