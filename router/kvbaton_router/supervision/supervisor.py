"""Sees every sequence through to its end. Tell it what happened, then `poll` it for what to do."""

from dataclasses import dataclass

from kvbaton.protocol import messages as m
from kvbaton.protocol.frames import Unreadable, why_unsendable
from kvbaton.protocol.record import Record
from kvbaton.targets import Targets
from kvbaton_router.supervision.blame import Blame, Verdict
from kvbaton_router.supervision.fleet import Fleet, snapshot
from kvbaton_router.supervision.handoff import Coordinator
from kvbaton_router.supervision.placement import Placement, Placer, Start
from kvbaton_router.supervision.send_queue import WINDOW_BYTES, SendQueue
from kvbaton_router.supervision.state import (
    Change,
    Counters,
    Event,
    Failure,
    Handoff,
    Sequence,
    Stay,
    Worker,
)

_RETRY_S = 0.1
_MOST_LOST_PLACEMENTS = 8  # with no token between them, if they also span the worker timeout


@dataclass(frozen=True, slots=True)
class Actions:
    messages: dict[str, list[m.ToWorker]]  # by worker id; one frame each
    full_links: list[str]  # worker ids: call `on_drained` once these messages have left
    updated: list[Sequence]  # with new output, or a failure
    events: list[Event]  # only for those who watch


class Supervisor:
    """Keeps every sequence on a worker until it finishes, fails or is cancelled.

    A sequence waits without a limit only behind other work on a worker that fits it. It fails
    after `worker_timeout_s` with no such worker, after as long of being placed and lost again with
    no token, when a worker rejects it, or when Blame finds that it crashes workers.
    """

    def __init__(
        self,
        placement: Placement,
        worker_timeout_s: float,
        targets: Targets,
        send_window_bytes: int = WINDOW_BYTES,
    ) -> None:
        self.counters = Counters()
        self.fleet = Fleet(self.counters)
        # Dicts serve as sets that keep their order, which is the order of arrival.
        self.sequences: dict[Sequence, None] = {}
        self.unstarted: dict[Sequence, None] = {}
        self._unplaced: dict[Sequence, float] = {}  # each with the time that it last had hope
        self._due: dict[Sequence, None] = {}
        self._updated: dict[Sequence, None] = {}
        self._retry_at = 0.0
        self._placer = Placer(self.fleet, placement, targets)
        self._coordinator = Coordinator(self.fleet, self._placer, self.counters)
        self._blame = Blame()
        self._worker_timeout_s = worker_timeout_s
        self._send_window_bytes = send_window_bytes

    def expected_wait_s(self, record: Record, now: float) -> float | None:
        """How long a new sequence would wait for its start. None if no worker would take it."""
        if not (self.unstarted or record.needs) and self.fleet.accepts_more():
            return 0.0
        newcomer = Sequence(record, [])
        newcomer.siblings.append(newcomer)
        if (start := self._placer.start(newcomer)) is None:
            return None
        return start.worker.start_queue.expected_wait_s(now, start.worker.status.running)

    # Events

    def submit(self, record: Record, siblings: list[Sequence]) -> Sequence:
        """The sequence joins `siblings`, the choices that share its prompt."""
        siblings.append(seq := Sequence(record, siblings))
        self.sequences[seq] = self.unstarted[seq] = self._due[seq] = None
        if seq is siblings[0]:
            self.counters.prompt_tokens += record.prompt_len
            if fault := why_unsendable(record):
                seq.failure = Failure("worker_error", f"this request cannot be sent on: {fault}")
        if failure := siblings[0].failure:
            self.fail(seq, failure.code, failure.message)
        return seq

    def cancel(self, seq: Sequence) -> None:
        """The one way out, for a sequence that finished, failed or lost its client."""
        self._take_off_workers(seq)
        for members in (self.sequences, self.unstarted, self._due):
            members.pop(seq, None)

    def fail(self, seq: Sequence, code: str, message: str) -> None:
        seq.failure = Failure(code, message)
        self._updated[seq] = None
        self.cancel(seq)

    def pause(self, seq: Sequence) -> None:
        """Nothing is computed for the sequence until `unpause`. It then goes on from its record."""
        seq.paused = True
        self._take_off_workers(seq)

    def unpause(self, seq: Sequence) -> None:
        seq.paused = False
        if seq in self.sequences:
            self._due[seq] = None

    def drain(self, worker_id: str) -> None:
        self.fleet.send(self.fleet.workers[worker_id], m.Drain())

    def on_worker(self, hello: m.Hello, status: m.Status) -> None:
        self.fleet.add(Worker(hello, status, SendQueue(self._send_window_bytes)))
        self._blame.on_worker_back(hello.id, self.sequences)
        self._due |= self.sequences

    def on_worker_lost(self, worker_id: str, now: float, *, fell_silent: bool) -> None:
        """Silence is nobody's fault. A link that ends otherwise may have ended in a crash."""
        worker = self.fleet.remove(worker_id)
        if not fell_silent:
            self._blame.on_link_broken(worker, now)
        for stay in list(worker.stays.values()):
            seq = stay.sequence
            self._due[seq] = None
            if stay is seq.source:
                self._fail_over(seq, stay, now)
            else:
                self._coordinator.drop_destination(seq)
        for other in self.fleet.workers.values():
            self.fleet.send(other, m.Forget(worker_id))

    def on_drained(self, worker_id: str) -> None:
        self.fleet.on_drained(self.fleet.workers[worker_id])

    def on_message(self, worker_id: str, message: m.ToRouter | Unreadable) -> None:
        worker = self.fleet.workers[worker_id]
        if isinstance(message, m.About):
            if stay := worker.stays.get(message.epoch):
                self._on_stay(stay, message)
        elif isinstance(message, m.Status):
            self._on_status(worker, message)
        elif isinstance(message, m.Computing):
            worker.computing = message.chunks
        elif isinstance(message, m.Cached):
            self.fleet.prefixes.update(worker, message.added, message.removed)
        elif isinstance(message, Unreadable) and message.epoch is not None:
            reason = f"the router cannot read a message about this request: {message.reason}"
            self.on_message(worker_id, m.Failed(message.epoch, reason))

    def poll(self, now: float) -> Actions:
        """Call after any event, and now and then without one, so that deadlines pass."""
        self.fleet.now = now
        due, self._due = self._due, {}
        if self._unplaced and now >= self._retry_at:
            self._retry_at = now + _RETRY_S
            due = dict.fromkeys(sorted(self._unplaced, key=lambda seq: seq.record.age)) | due
        for seq in due:
            if not (seq.paused or seq.failure):
                self._advance(seq, now)
        messages, workers = self.fleet.take_messages(), self.fleet.workers
        full_links = [each for each in messages if workers[each].send_queue.is_full]
        updated, self._updated = self._updated, {}
        return Actions(messages, full_links, list(updated), self.fleet.take_events())

    def _on_status(self, worker: Worker, status: m.Status) -> None:
        for source in status.hung_sources:
            if source in self.fleet.workers:
                self.fleet.breakers.trip(source, worker.hello.id, self.fleet.now)
        before = worker.status
        if status.state is not before.state or status.hung_sources != before.hung_sources:
            self._due |= dict.fromkeys(stay.sequence for stay in worker.stays.values())
        had_room = worker.accepts_more
        self.fleet.set_status(worker, status)
        if worker.accepts_more and not had_room:
            self._retry_at = self.fleet.now  # or other routers' newcomers would take the room

    def _on_stay(self, stay: Stay, message: m.ToRouter) -> None:
        seq = stay.sequence
        self._due[seq] = None
        if stay is seq.source:
            self._on_source(seq, stay, message)
        else:
            self._coordinator.on_destination(seq, stay, message)

    # A sequence's source

    def _on_source(self, seq: Sequence, source: Stay, message: m.ToRouter) -> None:
        match message:
            case m.Token():
                self._on_token(seq, source, message)
            case m.Started(_, cached_tokens):
                source.started = source.start_confirmed = True
                source.worker.start_queue.on_start(source.epoch, self.fleet.now)
                self.unstarted.pop(seq, None)
                self.fleet.tell(Change.STARTED, source)
                if cached_tokens > seq.most_cached_tokens:  # a long prompt is getting on
                    seq.most_cached_tokens, seq.lost_placements = cached_tokens, 0
                if seq.cached_tokens is None:
                    seq.cached_tokens = cached_tokens
                    self.counters.cached_prompt_tokens += cached_tokens * (seq is seq.siblings[0])
            case m.Refused():
                self.fleet.close(source)
                self._coordinator.drop_destination(seq)
                seq.source = seq.handoff = None
            case m.Failed(_, reason, code):
                self.fail(seq, code, reason)
            case _:
                self._coordinator.on_source(seq, source, message)

    def _on_token(self, seq: Sequence, source: Stay, token: m.Token) -> None:
        record = seq.record
        if record.accept_prompt_logprobs(token.position):
            seq.scores.append(token)
            self._note_progress(seq, source)
        if token.position != len(record.tokens):
            return
        record.tokens.append(token.token)
        record.computed_before = max(record.computed_before, token.position)
        seq.output.append(token)
        self._note_progress(seq, source)
        source.alone = False
        source.has_output = source.worker.has_served = True
        self.fleet.queue_tokens(source, 0)
        self.counters.generated_tokens += 1
        self._updated[seq] = None
        if record.finish_reason():
            self.cancel(seq)

    def _note_progress(self, seq: Sequence, source: Stay) -> None:
        seq.fingerprint = source.worker.hello.fingerprint
        seq.lost_placements = 0
        if seq.crashes:
            seq.crashes = []

    def _fail_over(self, seq: Sequence, lost: Stay, now: float) -> None:
        self.fleet.close(lost)
        self.fleet.tell(Change.FAILOVER, lost)
        was_only_queued = lost.worker.has_served and not lost.started
        if not was_only_queued:
            if not seq.lost_placements:
                seq.first_lost_at = now
            seq.lost_placements += 1
        # The choices of a prompt start again on one worker, in case it is the prompt that crashes.
        shares_prompt = len(seq.siblings) > 1 and not seq.num_generated
        if shares_prompt or self._blame.is_suspect(seq):
            self._coordinator.drop_destination(seq)
        seq.orphaned = not self._coordinator.resume(seq, Change.RECOMPUTE)
        self.counters.failovers += not seq.orphaned

    def _take_off_workers(self, seq: Sequence) -> None:
        self._coordinator.drop_destination(seq)
        if seq.source:
            self.fleet.cancel(seq.source)
        seq.source = seq.handoff = None
        self._unplaced.pop(seq, None)

    # Finding a worker

    def _advance(self, seq: Sequence, now: float) -> None:
        source = seq.source
        if source is None:
            self._place(seq, now)
        elif source.started:
            if not source.alone:
                self._coordinator.advance(seq, source)
        elif not source.worker.ready and (start := self._placer.start(seq)):
            self.fleet.cancel(source)  # it is only queued there, so there is no KV to move
            self._start(seq, start, now)

    def _place(self, seq: Sequence, now: float) -> None:
        verdict = self._blame.verdict(seq, now) if seq.crashes else Verdict.CLEAR
        if verdict is Verdict.GUILTY:
            self._convict(seq)
        elif verdict is Verdict.HOLD:
            self._wait_for_worker(seq, now)
        elif self._is_going_in_circles(seq, now):
            tries, waited = seq.lost_placements, f"{self._worker_timeout_s:g} s"
            cause = f"{tries} connections to workers broke under this request in over {waited}"
            self.fail(seq, "no_worker", f"{cause}, and none gave a token")
        elif self.fleet.accepts_more() and (start := self._placer.start(seq)):
            self._start(seq, start, now)
        else:
            self._wait_for_worker(seq, now)

    def _is_going_in_circles(self, seq: Sequence, now: float) -> bool:
        if seq.lost_placements < _MOST_LOST_PLACEMENTS:
            return False
        return now - seq.first_lost_at >= self._worker_timeout_s

    def _wait_for_worker(self, seq: Sequence, now: float) -> None:
        """A worker that fits and is merely full will have room, so the deadline starts over."""
        if seq not in self._unplaced or self.fleet.has_worker_for(seq):
            self._unplaced[seq] = now
        elif now - self._unplaced[seq] >= self._worker_timeout_s:
            waited = f"{self._worker_timeout_s:g} s"
            self.fail(seq, "no_worker", f"no worker could take this request within {waited}")

    def _convict(self, culprit: Sequence) -> None:
        for seq in culprit.siblings:
            if seq in self.sequences:
                self.fail(seq, "worker_crash", "this request crashed a worker that ran it alone")

    def _start(self, seq: Sequence, start: Start, now: float) -> None:
        worker, tokens, export, seq.lent = start
        self._unplaced.pop(seq, None)
        self.counters.failovers += seq.orphaned
        seq.orphaned = False
        seq.source = stay = self.fleet.open(worker, seq)
        worker.start_queue.add(stay.epoch, now)
        self.fleet.tell(Change.PLACED, stay)
        seq.handoff = Handoff(after_prompt=True) if export else None
        stay.alone = self._blame.is_suspect(seq)
        self.fleet.queue_tokens(stay, tokens)
        self.fleet.send(worker, m.Run(stay.epoch, snapshot(seq.record), export, stay.alone))
