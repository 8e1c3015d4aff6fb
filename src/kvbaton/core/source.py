"""The source's half of a handoff: lease finished blocks, cut, then commit or revoke."""

from dataclasses import dataclass
from enum import Enum, auto

from kvbaton.core.actions import Outbox
from kvbaton.core.counters import Counters
from kvbaton.core.scheduler import Scheduler
from kvbaton.core.sequence import Sequence
from kvbaton.core.trust import Trust
from kvbaton.protocol.messages import Committed, Lease, Revoked
from kvbaton.protocol.origins import stated_by
from kvbaton.protocol.record import BLOCK_TOKENS, blocks_for
from kvbaton.protocol.transitions import transition


class ExportPhase(Enum):
    REQUESTED = auto()  # the router has asked for a lease, and none has been sent
    LEASING = auto()  # the sequence goes on, and each block is leased once it is full
    CUT = auto()  # the sequence has stopped, and the final lease has been sent
    COMMITTED = auto()  # the sequence belongs to the destination
    REVOKED = auto()  # the sequence stays here


EXPORT_TRANSITIONS: dict[ExportPhase, set[ExportPhase]] = {
    ExportPhase.REQUESTED: {
        ExportPhase.LEASING,  # the sequence has blocks
        ExportPhase.CUT,  # it has also stopped, so the first lease is the final one
        ExportPhase.REVOKED,  # Keep comes, or the sequence has no blocks
    },
    ExportPhase.LEASING: {
        ExportPhase.CUT,  # the sequence is paused, and its last step has ended
        ExportPhase.REVOKED,  # Keep comes, or the sequence is preempted
    },
    ExportPhase.CUT: {
        ExportPhase.COMMITTED,  # Commit comes
        ExportPhase.REVOKED,  # Keep comes, the sequence is preempted, or the deadline passes
    },
    ExportPhase.COMMITTED: set(),
    ExportPhase.REVOKED: set(),
}


@dataclass(slots=True)
class Export:
    """The lease on one sequence's blocks."""

    phase: ExportPhase = ExportPhase.REQUESTED
    num_leased_blocks: int = 0  # of each full group
    deadline: float = 0.0  # set at the cut, when the sequence begins to wait for others

    def move_to(self, phase: ExportPhase) -> None:
        self.phase = transition(EXPORT_TRANSITIONS, self.phase, phase)


class Source:
    """Lets other workers read the KV of this worker's sequences.

    A lease tells a destination which blocks hold finished KV. It takes no reference to them: the
    sequence keeps its blocks as any other does, and if it loses them, the lease is revoked. That is
    always safe, since a destination uses nothing that it has read until the source commits.
    While the sequence runs, a window frees blocks and steps overwrite a recurrent state, so those
    are leased only at the cut.

    Each export ends in at most one Committed or Revoked. An order that does not fit its phase has
    crossed a Revoked on the link, and is ignored.
    """

    def __init__(
        self,
        scheduler: Scheduler,
        outbox: Outbox,
        counters: Counters,
        trust: Trust,
        timeout_s: float,
    ) -> None:
        self.exports: dict[Sequence, Export] = {}
        self._scheduler = scheduler
        self._outbox = outbox
        self._counters = counters
        self._trust = trust
        self._timeout_s = timeout_s

    def begin(self, seq: Sequence) -> None:
        """Leases the sequence's blocks from the next poll on, while it keeps running."""
        self.exports.setdefault(seq, Export())

    def cut(self, seq: Sequence) -> None:
        """Pauses the sequence. The final lease follows when its steps in flight have ended."""
        if seq in self.exports:
            self._scheduler.pause(seq)

    def commit(self, seq: Sequence) -> bool:
        """Returns whether the lease has held. If so, the caller must remove the sequence."""
        export = self.exports.get(seq)
        if export is None or export.phase is not ExportPhase.CUT:
            return False
        export.move_to(ExportPhase.COMMITTED)
        del self.exports[seq]
        origins = stated_by(self._trust.own_origin, seq.origins)
        self._outbox.reply(seq, Committed(seq.epoch, origins))
        return True

    def revoke(self, seq: Sequence, *, kv_kept: bool) -> None:
        """Ends the sequence's lease, if it has one, and lets the sequence go on here."""
        export = self.exports.pop(seq, None)
        if export is None:
            return
        export.move_to(ExportPhase.REVOKED)
        self._scheduler.unpause(seq)
        self._counters.lease_revocations += 1
        self._outbox.reply(seq, Revoked(seq.epoch, kv_kept))

    def forget(self, seq: Sequence) -> None:
        """Call when a sequence ends. Its router needs no message about the lease."""
        self.exports.pop(seq, None)

    def revoke_overdue(self, now: float) -> None:
        for seq, export in list(self.exports.items()):
            if export.phase is ExportPhase.CUT and now >= export.deadline:
                self.revoke(seq, kv_kept=True)

    def send_leases(self, now: float) -> None:
        """Leases the blocks that steps have finished since the last call."""
        if not self.exports:
            return
        for seq in self._scheduler.queues.running:
            export = self.exports.get(seq)
            if export and export.phase is not ExportPhase.CUT:
                self._extend_lease(seq, export, now)

    def _extend_lease(self, seq: Sequence, export: Export, now: float) -> None:
        is_paused = len(seq.record.tokens) >= seq.pause_at_len
        num_full_blocks = seq.num_computed_tokens // BLOCK_TOKENS
        if is_paused and not seq.num_steps_in_flight:
            export.move_to(ExportPhase.CUT)
            export.deadline = now + self._timeout_s
            self._send_lease(seq, export, seq.num_computed_tokens)
        elif export.phase is ExportPhase.REQUESTED:
            # The first lease goes out even if it is empty: it says how far there is to read.
            export.move_to(ExportPhase.LEASING)
            self._send_lease(seq, export, num_full_blocks * BLOCK_TOKENS)
        elif num_full_blocks > export.num_leased_blocks:
            self._send_lease(seq, export, num_full_blocks * BLOCK_TOKENS)

    def _send_lease(self, seq: Sequence, export: Export, num_tokens: int) -> None:
        is_final = export.phase is ExportPhase.CUT
        new_blocks = seq.block_table.lease(export.num_leased_blocks, num_tokens, is_final=is_final)
        state = seq.block_table.state
        if state and is_final:
            new_blocks += state.current
        export.num_leased_blocks = blocks_for(num_tokens)
        self._outbox.reply(seq, Lease(seq.epoch, new_blocks, num_tokens, is_final))
