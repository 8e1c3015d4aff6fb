"""Moves a sequence with its KV: from prefill to decode, or off a draining worker.

    source                     router                     destination
      <-- Run(export) or Export  |
                                 |  Receive -->
      Lease -->                  |  Lease -->             reads, while the source goes on
                                 |  <-- Fetched
      <-- Cut                    |                        (after a prefill, the source cuts itself)
      Lease(final) -->           |  Lease(final) -->      reads the rest
                                 |  <-- Fetched(final)
      <-- Commit                 |
      Committed -->              |  Resume(commit) -->    decodes

The router carries every message between source and destination. So workers need no connections
to each other beyond NIXL's, and a destination's failure leaves the lease intact for the next one.
`phases.py` has the phases and their transitions.
"""

from kvbaton.protocol import messages as m
from kvbaton.protocol.cache_groups import groups_of_sequence
from kvbaton.protocol.features import Feature
from kvbaton.protocol.origins import with_source
from kvbaton_router.supervision.assignments import Assignments
from kvbaton_router.supervision.counters import Counters
from kvbaton_router.supervision.events import Change
from kvbaton_router.supervision.fleet import Fleet
from kvbaton_router.supervision.outbox import Outbox
from kvbaton_router.supervision.phases import AssignmentPhase, HandoffPhase, TransferPhase
from kvbaton_router.supervision.placement import Placer
from kvbaton_router.supervision.state import Assignment, Handoff, Sequence, Transfer, Worker

_ADAPTER_RETRY_PERIOD_S = 1.0


class HandoffCoordinator:
    """Owns every Handoff and Transfer, and makes a destination the sequence's assignment.

    The `on_` methods note what a worker has said, and `advance` gives the orders that follow from
    that. A message that does not fit the phase never raises. Committed and Revoked end a handoff in
    any phase, since the source has by then ended its lease.
    """

    def __init__(
        self,
        fleet: Fleet,
        placer: Placer,
        assignments: Assignments,
        outbox: Outbox,
        counters: Counters,
    ) -> None:
        self._fleet = fleet
        self._breakers = fleet.breakers
        self._placer = placer
        self._assignments = assignments
        self._outbox = outbox
        self._counters = counters

    def expect_after_prefill(self, seq: Sequence) -> None:
        """Call when the sequence is sent in a Run with `export`."""
        seq.handoff = Handoff(HandoffPhase.AWAITING_CUT, follows_prefill=True)

    # Orders

    def advance(self, seq: Sequence, source: Assignment) -> None:
        """Gives the next order, if one is due. `source` is the sequence's RUNNING assignment.

        It begins a handoff if the sequence should move. Calling it again is harmless.
        """
        handoff = seq.handoff
        if handoff is None:
            self._begin_if_wanted(seq, source)
        elif handoff.phase in (HandoffPhase.COMMITTING, HandoffPhase.KEEPING):
            pass  # the source's answer will end it
        elif handoff.transfer is None:
            self._find_new_destination(source, handoff)
        else:
            self._follow_transfer(source, handoff, handoff.transfer)

    def _begin_if_wanted(self, seq: Sequence, source: Assignment) -> None:
        if worker := self._placer.choose_destination(seq, source.worker, may_probe=True):
            seq.handoff = Handoff(HandoffPhase.LEASING, follows_prefill=False)
            self._outbox.send(source.worker, m.Export(source.epoch))
            self._begin_transfer(source, seq.handoff, worker)

    def _follow_transfer(self, source: Assignment, handoff: Handoff, transfer: Transfer) -> None:
        destination = transfer.destination.worker
        if not destination.ready:
            self._find_new_destination(source, handoff)
        elif transfer.phase is TransferPhase.FETCHED:
            handoff.move_to(HandoffPhase.COMMITTING)
            self._outbox.send(source.worker, m.Commit(source.epoch))
        elif transfer.phase is TransferPhase.FAILED and handoff.phase is HandoffPhase.CUT:
            # The source still has the KV, but it is draining or is meant for prompts. So this one
            # sequence pays with a recompute, and the breaker spares the later ones.
            self._recompute_on_destination(source)
        elif source.worker.ready and self._breakers.is_open(source.worker, destination):
            # A draining source cannot keep the sequence, so it pays no heed to a breaker.
            self._follow_transfer_past_breaker(source, handoff, transfer)
        elif handoff.phase is HandoffPhase.LEASING and transfer.phase is not TransferPhase.READING:
            # Little is left to read, so the pause is short. After a failure, waiting gains nothing.
            finishes_prefill_first = source.queued_tokens > 0 and source.worker.ready
            if not finishes_prefill_first:
                self._cut(source, handoff)

    def _follow_transfer_past_breaker(
        self, source: Assignment, handoff: Handoff, transfer: Transfer
    ) -> None:
        """Only a probe goes on. Its source is not cut until a read has closed the breaker."""
        if not transfer.probes_breaker or transfer.phase is TransferPhase.FAILED:
            self._find_new_destination(source, handoff)
        elif handoff.phase is HandoffPhase.LEASING and not _reports_early_reads(source, transfer):
            self._cut(source, handoff)  # only a whole handoff can then show that reads work

    def _cut(self, source: Assignment, handoff: Handoff) -> None:
        handoff.move_to(HandoffPhase.AWAITING_CUT)
        self._outbox.send(source.worker, m.Cut(source.epoch))

    def _find_new_destination(self, source: Assignment, handoff: Handoff) -> None:
        """Abandons any transfer. With no worker for a new one, the source keeps the sequence."""
        seq = source.sequence
        self.abandon_transfer(seq)
        if worker := self._placer.choose_destination(seq, source.worker, may_probe=False):
            self._begin_transfer(source, handoff, worker)
        else:
            handoff.move_to(HandoffPhase.KEEPING)
            self._outbox.send(source.worker, m.Keep(source.epoch))

    def _begin_transfer(self, source: Assignment, handoff: Handoff, worker: Worker) -> None:
        probes_breaker = self._breakers.is_open(source.worker, worker)
        if probes_breaker:
            self._breakers.on_probe(source.worker, worker, self._fleet.now)
        destination = self._assignments.open(worker, source.sequence, AssignmentPhase.RECEIVING)
        handoff.transfer = Transfer(destination, probes_breaker)
        if source.can_hand_kv_to(worker):
            destination.frees_blocks = source.frees_blocks
        else:  # it is given no lease, and will recompute
            handoff.transfer.move_to(TransferPhase.FAILED)
        self._outbox.report(Change.TRANSFER, destination)
        receive = m.Receive(
            destination.epoch,
            record=source.sequence.record_for_worker(),
            source=source.worker.hello.endpoint,
            fingerprint=source.worker.hello.fingerprint,
            needs_slot=source.worker.ready,
            frees_blocks=destination.frees_blocks,
        )
        self._outbox.send(worker, receive)
        if handoff.num_leased_tokens is not None and source.can_hand_kv_to(worker):
            lease_so_far = m.Lease(
                destination.epoch,
                blocks=list(handoff.leased_blocks),
                tokens=handoff.num_leased_tokens,
                final=handoff.phase is HandoffPhase.CUT,
            )
            self._outbox.send(worker, lease_so_far)

    # What the source says

    def on_source_message(self, source: Assignment, message: m.ToRouter) -> None:
        handoff = source.sequence.handoff
        if handoff is None:
            return
        match message:
            case m.Lease():
                self._on_lease(source, handoff, message)
            case m.Committed():
                self._on_committed(source, handoff, message.origins)
            case m.Revoked():
                self._on_revoked(source, handoff, kv_kept=message.kv_kept)

    def _on_lease(self, source: Assignment, handoff: Handoff, lease: m.Lease) -> None:
        handoff.leased_blocks += lease.blocks
        handoff.num_leased_tokens = lease.tokens
        if lease.final and handoff.phase in (HandoffPhase.LEASING, HandoffPhase.AWAITING_CUT):
            handoff.move_to(HandoffPhase.CUT)
        record = source.sequence.record
        record.computed_before = max(record.computed_before, lease.tokens)
        destination = handoff.destination
        if destination and source.can_hand_kv_to(destination.worker):
            passed_on = m.Lease(destination.epoch, lease.blocks, lease.tokens, lease.final)
            self._outbox.send(destination.worker, passed_on)

    def _on_committed(self, source: Assignment, handoff: Handoff, origins: tuple[str, ...]) -> None:
        self._assignments.close(source)
        is_migration = not handoff.follows_prefill and not source.worker.ready
        change = Change.MIGRATION if is_migration else Change.HANDOFF
        if not self.resume_on_destination(source.sequence, change, commit=True, origins=origins):
            return
        source.sequence.handoff_source = source.worker
        if is_migration:
            self._counters.migrations += 1
        else:
            self._counters.handoffs += 1

    def _on_revoked(self, source: Assignment, handoff: Handoff, *, kv_kept: bool) -> None:
        was_cut = handoff.phase in (HandoffPhase.CUT, HandoffPhase.COMMITTING)
        if was_cut and handoff.transfer and not kv_kept:
            # It must be recomputed somewhere, and the source has just been short of blocks.
            self._recompute_on_destination(source)
            return
        self.abandon(source.sequence)
        if not kv_kept and source.phase is AssignmentPhase.RUNNING:
            source.move_to(AssignmentPhase.QUEUED)

    # What the destination says

    def on_destination_message(self, destination: Assignment, message: m.ToRouter) -> None:
        seq = destination.sequence
        assert seq.assignment
        assert seq.handoff
        assert seq.handoff.transfer
        source, transfer = seq.assignment, seq.handoff.transfer
        match message:
            case m.Fetched():
                self._on_fetched(source, seq.handoff, transfer, message)
            case m.FetchFailed():
                if transfer.is_reading:
                    transfer.move_to(TransferPhase.FAILED)
                self._breakers.on_failure(source.worker, destination.worker, self._fleet.now)
            case m.Refused():
                if seq.record.adapter:  # no status says when there is room for it
                    seq.stays_until = self._fleet.now + _ADAPTER_RETRY_PERIOD_S
                self.abandon_transfer(seq)
            case m.Failed():
                seq.rejected_by.add(destination.worker.hello.id)
                self.abandon_transfer(seq)

    def _on_fetched(
        self, source: Assignment, handoff: Handoff, transfer: Transfer, fetched: m.Fetched
    ) -> None:
        if fetched.final and handoff.phase is HandoffPhase.CUT and transfer.is_reading:
            transfer.move_to(TransferPhase.FETCHED)
        elif transfer.phase is TransferPhase.READING:
            transfer.move_to(TransferPhase.CAUGHT_UP)
        if fetched.has_read or (fetched.final and not _reports_reads(transfer)):
            self._breakers.on_success(source.worker, transfer.destination.worker)

    # Endings

    def resume_on_destination(
        self, seq: Sequence, change: Change, *, commit: bool, origins: tuple[str, ...] = ()
    ) -> bool:
        """Ends the handoff of a sequence whose assignment has just been closed.

        `commit` says that the source has sent Committed, so that the KV which was read is valid.
        Returns whether there was a destination to take over. If not, the sequence has no worker.
        """
        destination = seq.handoff.destination if seq.handoff else None
        source, seq.assignment = seq.assignment, destination
        seq.handoff = None
        if destination is None:
            return False
        destination.move_to(AssignmentPhase.RUNNING)
        self._outbox.report(change, destination)
        if commit and source:
            destination.begin_leg(with_source(origins, source.worker.hello.id))
        else:  # it may go on from its own cache without a Started
            destination.begin_leg((), m.Started(destination.epoch, 0))
        resume = m.Resume(
            destination.epoch,
            tokens=list(seq.record.tokens),
            computed_before=seq.record.computed_before,
            commit=commit,
            unscored=seq.record.unscored,
            origins=origins,
            reports_origins=seq.trail is not None,
        )
        self._outbox.send(destination.worker, resume)
        return True

    def abandon(self, seq: Sequence) -> None:
        """Ends the handoff, if there is one. The source's lease must have ended, or be about to."""
        self.abandon_transfer(seq)
        seq.handoff = None

    def abandon_transfer(self, seq: Sequence) -> None:
        """Cancels the destination, if there is one. The lease stays for the next."""
        handoff = seq.handoff
        if handoff and handoff.transfer:
            self._assignments.cancel(handoff.transfer.destination)
            self._outbox.report(Change.ABANDONED, handoff.transfer.destination)
            handoff.transfer = None

    def _recompute_on_destination(self, source: Assignment) -> None:
        self._assignments.cancel(source)
        self.resume_on_destination(source.sequence, Change.RECOMPUTE, commit=False)


def _reports_early_reads(source: Assignment, transfer: Transfer) -> bool:
    """A sequence that has only windows has nothing to be read before its cut."""
    groups = groups_of_sequence(
        source.worker.hello.cache_groups,
        source.sequence.record.max_len,
        frees_blocks=source.frees_blocks,
    )
    return _reports_reads(transfer) and any(group.keeps_all_blocks for group in groups)


def _reports_reads(transfer: Transfer) -> bool:
    """A destination of the first release does not say whether it has read anything."""
    return Feature.READ_REPORTS in transfer.destination.worker.hello.features
