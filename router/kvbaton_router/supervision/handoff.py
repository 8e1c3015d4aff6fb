"""Moves a sequence with its KV: from prefill to decode, or off a draining worker.

The router carries every message between source and destination. So workers need no connections
to each other beyond NIXL's, and a destination's failure leaves the lease intact for the next one.
"""

from kvbaton.protocol import messages as m
from kvbaton.protocol.features import Feature
from kvbaton_router.supervision.fleet import Fleet, snapshot
from kvbaton_router.supervision.placement import Placer
from kvbaton_router.supervision.state import Change, Counters, Handoff, Sequence, Stay, Worker


class Coordinator:
    def __init__(self, fleet: Fleet, placer: Placer, counters: Counters) -> None:
        self._placer = placer
        self._fleet = fleet
        self._counters = counters

    def advance(self, seq: Sequence, source: Stay) -> None:
        """Takes the next step, if one is due. Calling it again is harmless."""
        chosen = None
        if seq.handoff is None:
            if not (chosen := self._placer.destination(seq, source.worker, may_probe=True)):
                return
            seq.handoff = Handoff(after_prompt=False)
            self._fleet.send(source.worker, m.Export(source.epoch))
        handoff = seq.handoff
        if handoff.closing:
            return
        if self._should_drop_destination(source, handoff):
            self.drop_destination(seq)
        if handoff.destination is None:
            self._name_destination(seq, source, handoff, chosen)
        elif handoff.fetched:
            handoff.closing = True
            self._fleet.send(source.worker, m.Commit(source.epoch))
        elif handoff.failed and handoff.cut:
            self._fleet.cancel(source)
            self.resume(seq, Change.RECOMPUTE)
        elif self._should_cut(source, handoff):
            handoff.cut_ordered = True
            self._fleet.send(source.worker, m.Cut(source.epoch))

    def on_source(self, seq: Sequence, source: Stay, message: m.ToRouter) -> None:
        if (handoff := seq.handoff) is None:
            return
        match message:
            case m.Lease(_, blocks, tokens, final):
                handoff.blocks += blocks
                handoff.tokens, handoff.cut = tokens, final
                seq.record.computed_before = max(seq.record.computed_before, tokens)
                if stay := handoff.destination:
                    self._fleet.send(stay.worker, m.Lease(stay.epoch, blocks, tokens, final))
            case m.Committed():
                self._fleet.close(source)
                migrated = not (handoff.after_prompt or source.worker.ready)
                if self.resume(seq, Change.MIGRATION if migrated else Change.HANDOFF):
                    self._counters.migrations += migrated
                    self._counters.handoffs += not migrated
            case m.Revoked(_, kv_kept) if not kv_kept and handoff.cut and handoff.destination:
                self._fleet.cancel(source)
                self.resume(seq, Change.RECOMPUTE)
            case m.Revoked(_, kv_kept):
                self.drop_destination(seq)
                seq.handoff, source.started = None, kv_kept

    def on_destination(self, seq: Sequence, destination: Stay, message: m.ToRouter) -> None:
        assert seq.source
        assert seq.handoff
        handoff, hello = seq.handoff, destination.worker.hello
        pair = (seq.source.worker.hello.id, hello.id)
        match message:
            case m.Fetched(_, final, has_read):
                handoff.caught_up, handoff.fetched = True, final
                if has_read or (final and Feature.READ_REPORTS not in hello.features):
                    self._fleet.breakers.on_success(*pair)
            case m.FetchFailed():
                handoff.failed = True
                self._fleet.breakers.on_failure(*pair, self._fleet.now)
            case m.Refused() | m.Failed():
                if isinstance(message, m.Failed):
                    seq.rejected_by.add(hello.id)
                self.drop_destination(seq)

    def resume(self, seq: Sequence, how: Change) -> bool:
        """The source is gone. Gives the record to the destination, if there is one."""
        stay = seq.handoff.destination if seq.handoff else None
        seq.source, seq.handoff = stay, None
        if stay:
            stay.started = True
            self._fleet.tell(how, stay)
            record, commit = snapshot(seq.record), how is not Change.RECOMPUTE
            progress = (record.tokens, record.computed_before, commit, record.unscored)
            self._fleet.send(stay.worker, m.Resume(stay.epoch, *progress))
        return stay is not None

    def drop_destination(self, seq: Sequence) -> None:
        if (handoff := seq.handoff) and handoff.destination:
            self._fleet.cancel(handoff.destination)
            self._fleet.tell(Change.ABANDONED, handoff.destination)
            handoff.destination = None
            handoff.caught_up = handoff.fetched = handoff.failed = False

    def _name_destination(
        self, seq: Sequence, source: Stay, handoff: Handoff, chosen: Worker | None
    ) -> None:
        worker = chosen or self._placer.destination(seq, source.worker, may_probe=False)
        if worker is None:
            handoff.closing = True
            self._fleet.send(source.worker, m.Keep(source.epoch))
            return
        pair = (source.worker.hello.id, worker.hello.id)
        handoff.is_probe = self._fleet.breakers.is_open(*pair)
        if handoff.is_probe:
            self._fleet.breakers.on_probe(*pair, self._fleet.now)
        handoff.destination = stay = self._fleet.open(worker, seq)
        self._fleet.tell(Change.TRANSFER, stay)
        hello, record = source.worker.hello, snapshot(seq.record)
        needs_slot = source.worker.ready
        receive = m.Receive(stay.epoch, record, hello.endpoint, hello.fingerprint, needs_slot)
        self._fleet.send(worker, receive)
        if handoff.tokens is not None:
            lease = m.Lease(stay.epoch, list(handoff.blocks), handoff.tokens, handoff.cut)
            self._fleet.send(worker, lease)

    def _is_blocked(self, source: Stay, handoff: Handoff) -> bool:
        """Whether a breaker is open between the two, and the source could keep the sequence."""
        if handoff.destination is None or not source.worker.ready:
            return False
        destination = handoff.destination.worker
        return self._fleet.breakers.is_open(source.worker.hello.id, destination.hello.id)

    def _should_drop_destination(self, source: Stay, handoff: Handoff) -> bool:
        if handoff.destination and not handoff.destination.worker.ready:
            return True
        if not self._is_blocked(source, handoff) or handoff.fetched:
            return False
        if handoff.failed:
            return not handoff.cut  # a stream that has paused already is recomputed
        return not handoff.is_probe

    def _should_cut(self, source: Stay, handoff: Handoff) -> bool:
        if handoff.after_prompt or handoff.cut_ordered:
            return False
        if handoff.destination and self._is_blocked(source, handoff):
            # Only a whole handoff can probe a worker that does not say when it has read.
            return Feature.READ_REPORTS not in handoff.destination.worker.hello.features
        # The stream pauses only for the tail. A prompt stays on prefill, unless that is leaving.
        in_prompt = source.queued_tokens and source.worker.ready
        return (handoff.caught_up or handoff.failed) and not in_prompt
