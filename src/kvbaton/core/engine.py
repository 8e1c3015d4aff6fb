"""One worker's logic. Tell it what happened, then `poll` it for what to do."""

import itertools
from dataclasses import dataclass, field

from kvbaton.core.actions import Actions, Compile, Outbox
from kvbaton.core.blocks import BlockPool
from kvbaton.core.budget import Budget, Policy
from kvbaton.core.counters import Counters
from kvbaton.core.destination import Destination
from kvbaton.core.plan import Sampled
from kvbaton.core.routers import Router, Routers
from kvbaton.core.scheduler import Scheduler
from kvbaton.core.sequence import Sequence
from kvbaton.core.source import Source
from kvbaton.core.step_time import Costs, StepTimeModel
from kvbaton.core.usage import UsageMeter
from kvbaton.protocol import messages as m
from kvbaton.protocol.features import FEATURES
from kvbaton.protocol.fingerprint import Fingerprint
from kvbaton.protocol.frames import Unreadable
from kvbaton.protocol.lifecycle import State, Usage
from kvbaton.protocol.record import Record

_MOST_IN_QUARANTINE = 0.75  # of the pool


@dataclass(frozen=True, slots=True)
class EngineConfig:
    fingerprint: Fingerprint
    blocks: int
    block_bytes: int
    max_len: int
    vocab_size: int
    costs: Costs = field(default_factory=Costs)
    overlap: bool = True
    speculative_tokens: int = 0  # tokens to guess in a step, for each sequence
    max_sequences: int = 4096  # running and waiting together
    max_running: int = m.DEFAULT_MAX_RUNNING
    features: tuple[str, ...] = FEATURES
    lease_timeout_s: float = 30.0
    transfer_timeout_s: float = 10.0
    quarantine_timeout_s: float = 30.0


class Engine:
    def __init__(self, config: EngineConfig, policy: Policy) -> None:
        self.config = config
        self.state = State.READY
        self.leaving = False
        self.counters = Counters()
        self.pool = BlockPool(config.blocks)
        self._outbox = Outbox()
        self.pace = StepTimeModel(config.costs)
        self._meter = UsageMeter(self.pool, self.pace, self.counters)
        budget = Budget(
            self.pool,
            policy,
            self.pace,
            self.counters,
            config.speculative_tokens,
            config.max_running,
        )
        self.scheduler = Scheduler(self.pool, budget, self.counters, self)
        self.source = Source(self._outbox, self.counters, config.lease_timeout_s)
        self.destination = Destination(
            self.scheduler,
            self.pool,
            self._outbox,
            self.counters,
            config.block_bytes,
            config.transfer_timeout_s,
        )
        self.sequences: dict[tuple[int, int], Sequence] = {}  # by router and epoch
        self._routers = Routers(self.pool, self._outbox)
        self._compiling: dict[int, Sequence] = {}
        self._ids = itertools.count()
        self._unstarved_at = 0.0

    def status(self) -> m.Status:
        running = len(self.scheduler.running)
        return m.Status(
            state=self.state,
            running=running,
            waiting=len(self.sequences) - running,
            kv_blocks_used=self.pool.used,
            leaving=self.leaving,
            # Rounded, or every step would be news.
            prompt_token_s=float(f"{self.pace.work_s:.0e}"),
            decode_step_s=float(f"{self.pace.decode_step_s:.0e}"),
            hung_sources=tuple(sorted(self.destination.hung_sources)),
        )

    def usage(self) -> Usage:
        return self._meter.usage(self.sequences.values())

    # Events

    def on_router(self, router: int, features: frozenset[str]) -> None:
        self._routers.connected[router] = Router(features)

    def on_congestion(self, router: int, congested: bool) -> None:
        """No tokens are computed for a router while it is behind in reading them."""
        if self._routers.connected[router].congested != congested:
            self._routers.connected[router].congested = congested
            for seq in self.sequences.values():
                if seq.router == router:
                    seq.throttled = congested

    def on_router_lost(self, router: int) -> None:
        del self._routers.connected[router]
        for seq in [seq for seq in self.sequences.values() if seq.router == router]:
            self._close(seq)

    def on_message(self, router: int, message: m.ToWorker | Unreadable) -> None:
        match message:
            case m.Run() | m.Receive():
                self._accept(router, message)
            case m.About(epoch) if seq := self.sequences.get((router, epoch)):
                self._on_order(seq, message)
            case m.Forget(peer):
                self._outbox.actions.forget.append(peer)
            case m.Drain():
                self.drain()
            case Unreadable(int(epoch), reason):
                fault = f"the worker cannot read a message about this request: {reason}"
                self._outbox.send(router, m.Failed(epoch, fault))
                if seq := self.sequences.get((router, epoch)):
                    self._close(seq)

    def on_step(self, results: list[Sampled], took_s: float) -> None:
        chunks = [chunk for _, chunk in self.scheduler.steps[0]]
        self._meter.add(chunks, took_s)
        self.pace.learn(chunks, took_s)
        for seq, result in self.scheduler.complete(results):
            if not seq.closed:
                self._on_result(seq, result)

    def on_compiled(self, seq_id: int) -> None:
        if seq := self._compiling.pop(seq_id, None):
            seq.compiling = False

    def on_read(self, read_id: int, ok: bool) -> None:
        self.destination.on_read(read_id, ok)

    def drain(self) -> None:
        self.state = self.state.toward(State.DRAINING)

    def poll(self, now: float) -> Actions:
        """Call after any event, and now and then without one, so that deadlines pass."""
        self.source.expire(now)
        self.destination.expire(now)
        while self._may_plan() and (plan := self.scheduler.plan()):
            self._outbox.actions.plans.append(plan)
        self.source.offer(self.scheduler.running, now)
        self.destination.fetch(self.scheduler.running, now)
        self._escape_quarantine(now)
        if not self.sequences and not self.scheduler.steps:
            self.state = self.state.toward(State.STOPPED)
        self._routers.report_state(self.status())
        self._routers.report_steps(self.scheduler.steps, self._compiling.values())
        return self._outbox.take()

    def _may_plan(self) -> bool:
        steps = self.scheduler.steps
        if len(steps) != 1 or not self.config.overlap or self.config.speculative_tokens:
            return not steps
        # A step queued now would lengthen the pause of a stream that is about to move here.
        # Behind a step with a prompt, which is long, overlap would also gain little.
        if self.destination.imports and any(chunk.length > 1 for _, chunk in steps[0]):
            return False
        return not self.destination.expects_stream()

    def _on_result(self, seq: Sequence, result: Sampled) -> None:
        token = m.Token(seq.epoch, result.position, result.token, result.logprob, result.top)
        if result.token < 0:
            self._outbox.reply(seq, m.Failed(seq.epoch, "the model's logits are not finite"))
            self._close(seq)
        elif result.dead_end:
            reason = "the grammar is too complex, or has reached a dead end"
            self._outbox.reply(seq, m.Failed(seq.epoch, reason, "grammar_failed"))
            self._close(seq)
        elif result.position >= seq.record.prompt_len:
            seq.alone, seq.has_output = False, True
            self.scheduler.append(seq, result.token)
            self._outbox.reply(seq, token)
            if seq.record.finish_reason():
                self._close(seq)
        elif seq.record.take_score(result.position):
            self._outbox.reply(seq, token)

    def _escape_quarantine(self, now: float) -> None:
        """Only a restart frees the blocks of a read that never ends."""
        scheduler = self.scheduler
        starved = (
            self.pool.quarantined
            and not (scheduler.steps or self.destination.reading)
            and (scheduler.waiting or scheduler.incoming or any(s.owed for s in scheduler.running))
        )
        mostly_lost = len(self.pool.quarantined) > _MOST_IN_QUARANTINE * self.pool.size
        if not (starved or mostly_lost):
            self._unstarved_at = now
        elif now - self._unstarved_at >= self.config.quarantine_timeout_s:
            # First drain. If no peer takes the sequences, stop: routers hold their records.
            self._unstarved_at = now
            self.state = self.state.toward(State.STOPPED).toward(State.DRAINING)

    # What the scheduler reports

    def admitted(self, seq: Sequence) -> None:
        if seq.incoming:
            self.destination.admitted(seq)
        else:
            self._compile_grammar(seq)
            self._outbox.reply(seq, m.Started(seq.epoch, seq.computed))

    def evicting(self, seq: Sequence) -> None:
        self.source.revoke(seq, kv_kept=False)
        self.destination.evicting(seq)

    def retired(self, seq: Sequence) -> None:
        if seq.has_grammar:
            self._compiling.pop(seq.id, None)
            self._outbox.actions.discards.append(seq.id)

    # What routers order

    def _accept(self, router: int, message: m.Run | m.Receive) -> None:
        record, epoch = message.record, message.epoch
        if (router, epoch) in self.sequences:
            return
        if fault := self._find_fault(record):
            self._outbox.send(router, m.Failed(epoch, fault))
            return
        if not self._has_room(message):
            self._outbox.send(router, m.Refused(epoch))
            return
        seq = Sequence(next(self._ids), router, epoch, record, horizon=record.max_len)
        seq.throttled = self._routers.connected[router].congested
        if isinstance(message, m.Receive):
            seq.horizon, seq.incoming, seq.may_preempt = 0, True, False
            self.destination.receive(seq, message.source)
            if message.fingerprint != self.config.fingerprint:
                self.destination.fail(seq)
        else:
            seq.alone = message.alone
            if message.export:
                seq.horizon = len(record.tokens) + 1
                self.source.export(seq)
        if not seq.alone:  # a suspect's grammar may be what crashes, so it waits for its turn too
            self._compile_grammar(seq)
        self.sequences[router, epoch] = seq
        self.scheduler.add(seq)

    def _compile_grammar(self, seq: Sequence) -> None:
        record = seq.record
        if record.sampling.grammar and not seq.has_grammar:
            seq.has_grammar = seq.compiling = True
            self._compiling[seq.id] = seq
            output = record.tokens[record.prompt_len :]
            self._outbox.actions.compiles.append(Compile(seq.id, record.sampling, output))

    def _has_room(self, message: m.Run | m.Receive) -> bool:
        limit = self.config.max_sequences
        if isinstance(message, m.Receive) and message.needs_slot:
            limit = min(limit, self.config.max_running)
        return len(self.sequences) < limit

    def _find_fault(self, record: Record) -> str | None:
        """The router has checked all this, but a step must never depend on that."""
        sampling = record.sampling
        if missing := sorted(set(record.needs).difference(self.config.features)):
            return f"the worker lacks the feature {missing[0][:100]!r}"
        if record.max_len > self.config.max_len:
            return f"{record.max_len} tokens exceed the worker's limit of {self.config.max_len}"
        if record.prompt_len > len(record.tokens) or record.finish_reason():
            return "the record has nothing left to generate"
        if record.unscored >= record.prompt_len:
            return "the record wants more logprobs than its prompt has"
        ids = itertools.chain(record.tokens, sampling.stop_token_ids, dict(sampling.logit_bias))
        if max(ids) >= self.config.vocab_size:
            return f"a token id is outside the vocabulary of {self.config.vocab_size}"
        return None

    def _on_order(self, seq: Sequence, message: m.ToWorker) -> None:
        match message:
            case m.Cancel():
                self._close(seq)
            case m.Export():
                self.source.export(seq)
                if not seq.blocks:
                    self.source.revoke(seq, kv_kept=False)
            case m.Cut():
                self.source.cut(seq)
            case m.Keep():
                self.source.revoke(seq, kv_kept=bool(seq.blocks))
            case m.Commit() if self.source.commit(seq):
                self._close(seq)
            case m.Lease():
                self.destination.on_lease(seq, message)
            case m.Resume():
                self.destination.resume(seq, message)

    def _close(self, seq: Sequence) -> None:
        del self.sequences[seq.router, seq.epoch]
        self.source.drop(seq)
        self.destination.drop(seq)
        self.scheduler.remove(seq)
