"""Bounds the tokens that a router holds for clients that read more slowly than workers compute."""

from collections.abc import Collection

from kvbaton.protocol.record import Sampling
from kvbaton_router.supervision.state import Sequence
from kvbaton_router.supervision.supervisor import Supervisor

MAX_BACKLOG_BYTES = 32 << 20  # over all sequences
_MIN_BYTES_TO_SUSPEND = 16 << 10  # a sequence that holds no more than this is never suspended
# The sizes of these as Python objects.
_TOKEN_BYTES = 160
_TOP_LOGPROB_BYTES = 112


def token_bytes(sampling: Sampling) -> int:
    """Returns the memory that one token takes with its logprobs, until its client has it."""
    return _TOKEN_BYTES + _TOP_LOGPROB_BYTES * (sampling.logprobs or 0)


class Backlog:
    """Suspends the sequences whose readers are behind, but only while the router holds too much.

    A suspended sequence leaves its worker. It goes on from its record, with the same tokens, once
    its reader has caught up.
    """

    def __init__(self, supervisor: Supervisor) -> None:
        self._supervisor = supervisor
        self._suspended: set[Sequence] = set()

    def check(self, sequences: Collection[Sequence]) -> None:
        """Suspends and unsuspends. `sequences` are all that have a reader, finished or not."""
        sizes = {
            seq: len(seq.output) * token_bytes(seq.record.sampling)
            for seq in sequences
            if seq.output
        }
        caught_up = self._suspended - sizes.keys()
        for seq in caught_up:
            self._suspended.remove(seq)
            self._supervisor.unsuspend(seq)
        if sum(sizes.values()) <= MAX_BACKLOG_BYTES:
            return
        for seq, size in sizes.items():
            # A draining worker may be the last that can finish the sequence.
            if size > _MIN_BYTES_TO_SUSPEND and seq.assignment and seq.assignment.worker.ready:
                self._suspended.add(seq)
                self._supervisor.suspend(seq)
