"""One worker's logic. Tell it what happened, then `poll` it for what to do."""

import itertools

from kvbaton.core.actions import Actions, Outbox
from kvbaton.core.adapters import ResidentAdapters
from kvbaton.core.block_table import BlockTable
from kvbaton.core.blocks import BlockPool
from kvbaton.core.budget import Policy, TokenBudget
from kvbaton.core.config import EngineConfig
from kvbaton.core.counters import Counters
from kvbaton.core.destination import Destination
from kvbaton.core.distrust import DistrustedKv
from kvbaton.core.fleet_cache.cache import FleetCache
from kvbaton.core.grammars import Grammars
from kvbaton.core.kept_streams import KeptStreams
from kvbaton.core.overlap import OverlapRule
from kvbaton.core.plan import Sampled
from kvbaton.core.prefix_cache import PrefixCache
from kvbaton.core.quarantine import QuarantineWatchdog
from kvbaton.core.record_check import why_unrunnable
from kvbaton.core.routers import Routers
from kvbaton.core.scheduler import Scheduler
from kvbaton.core.sequence import Sequence, SequencePhase
from kvbaton.core.source import Source
from kvbaton.core.step_time import StepTimeModel
from kvbaton.core.suspect_pause import SuspectPause
from kvbaton.core.tier_actions import Loaded
from kvbaton.core.trust import Trust
from kvbaton.core.usage import UsageMeter
from kvbaton.protocol import messages as m
from kvbaton.protocol.cache_groups import groups_of_sequence
from kvbaton.protocol.fetch_messages import FetchToWorker
from kvbaton.protocol.frames import Unreadable
from kvbaton.protocol.lifecycle import State, Usage
from kvbaton.protocol.origins import passed_on
from kvbaton.protocol.prefix_query import Tier
from kvbaton.protocol.record import BLOCK_TOKENS, Adapter


class Engine:
    """Makes all of a worker's decisions, and carries out none of them.

    The caller reports each event through an `on_` method, and then calls `poll`, which returns the
    messages to send, the steps to run, the KV to read, and the grammars and adapters to prepare.
    The Driver does that in a real worker, and the simulator does it on virtual time.

    The engine owns the worker's sequences and the bookkeeping of its KV pool. It has no lock: one
    thread must make every call to it and to its parts. In a worker that is the event loop's.

    A router's message may be late, repeated or unreadable, and then affects at most the sequence
    that it names. So an exception means a bug. The engine must not be used after one: the worker
    exits, and routers resume its sequences elsewhere.
    """

    def __init__(self, config: EngineConfig, policy: Policy) -> None:
        self.config = config
        self.state = State.READY
        self.leaving = False  # the controller will drain this worker soon
        self.counters = Counters()
        self.sequences: dict[tuple[int, int], Sequence] = {}  # by router id and epoch
        self._seq_ids = itertools.count()
        self._outbox = Outbox()
        self._trust = Trust(config.worker_id)
        self._known_answer = 0

        self.prefix_cache = PrefixCache(config.cache_groups)
        self.pool = BlockPool(config.blocks, self.prefix_cache)
        self._step_time = StepTimeModel(config.costs)
        budget = TokenBudget(policy, self._step_time, config.max_running, config.speculative_tokens)
        self.adapters = ResidentAdapters(
            config.max_adapters, config.adapter_values, self._outbox, self.counters
        )
        self.scheduler = Scheduler(
            self.pool,
            self.prefix_cache,
            self.adapters,
            budget,
            config.max_running,
            self.counters,
            listener=self,
        )
        self.source = Source(
            self.scheduler, self._outbox, self.counters, self._trust, config.lease_timeout_s
        )
        self.destination = Destination(
            self.scheduler,
            self.pool,
            self.prefix_cache,
            self._outbox,
            self.counters,
            self._trust,
            config.block_bytes,
            config.state_bytes,
            config.transfer_timeout_s,
        )
        self._overlap = OverlapRule(config, self.scheduler, budget, self.destination)
        self._routers = Routers(self.prefix_cache, self._outbox)
        self.kept_streams = KeptStreams(self._outbox, self._routers)
        self.fleet_cache = FleetCache(
            config,
            self.pool,
            self.prefix_cache,
            self._step_time,
            self._trust,
            self._routers,
            self._outbox,
            self.counters,
        )
        self._distrusted = DistrustedKv(
            self._trust, self.scheduler, self.pool, self.prefix_cache, self.fleet_cache
        )
        self._grammars = Grammars(self._outbox)
        self._suspect_pause = SuspectPause(self.scheduler.queues)
        self._usage_meter = UsageMeter(self.pool, self.prefix_cache, self._step_time, self.counters)
        state_blocks = config.cache_groups[-1].state_blocks
        self._quarantine_watchdog = QuarantineWatchdog(
            self.pool, self.scheduler, self.destination, state_blocks, config.quarantine_timeout_s
        )

    def status(self) -> m.Status:
        num_running = len(self.scheduler.queues.running)
        return m.Status(
            state=self.state,
            running=num_running,
            waiting=len(self.sequences) - num_running,
            kv_blocks_used=self.pool.num_used,
            leaving=self.leaving,
            # These are rounded, or every step would change the status and send it to every router.
            prompt_token_s=_one_significant_digit(self._step_time.work_unit_s),
            decode_step_s=_one_significant_digit(self._step_time.decode_step_s),
            hung_sources=tuple(sorted(self.destination.hung_sources)),
            key_cost=self.config.costs.key,
            adapters=tuple(sorted(self.adapters.residents)),
            fetch_token_s=_one_significant_digit(self.fleet_cache.peers.read_time.token_s),
            cache_generation=self._trust.generation,
            known_answer=self._known_answer,
        )

    @property
    def fetched_tokens(self) -> dict[Tier, int]:
        return self.fleet_cache.prefetcher.fetched_tokens

    @property
    def num_audit_faults(self) -> int:
        return self._trust.num_own_faults

    def usage(self) -> Usage:
        return self._usage_meter.usage(self.sequences.values())

    # Events

    def on_router(self, router_id: int, features: frozenset[str]) -> None:
        """A router has connected. Each link needs an id of its own, even to the same router."""
        self._routers.add(router_id, features)

    def on_congestion(self, router_id: int, congested: bool) -> None:
        """No tokens are computed for a router while it is behind in reading them."""
        self._routers.set_congested(router_id, congested, self.sequences.values())

    def on_router_lost(self, router_id: int) -> None:
        """Ends the sequences of a link that has ended."""
        self._routers.remove(router_id)
        self._suspect_pause.on_router_lost(router_id)
        for seq in list(self.sequences.values()):
            if seq.router_id == router_id:
                self._remove(seq)
        self.fleet_cache.on_router_lost(router_id)

    def on_message(self, router_id: int, message: m.ToWorker | Unreadable) -> None:
        if isinstance(message, FetchToWorker):
            self.fleet_cache.on_message(router_id, message)
            return
        match message:
            case m.Run() | m.Receive():
                self._on_new_sequence(router_id, message)
            case m.About(epoch):
                if seq := self.sequences.get((router_id, epoch)):
                    self._on_order(seq, message)
            case m.Distrust():
                self._trust.add(message)
            case m.KnownAnswer(digest):
                self._known_answer = self._known_answer or digest
            case m.Recall(stream_id):
                self.kept_streams.on_recall(router_id, stream_id)
            case m.Billed():
                self.kept_streams.on_billed(message)
            case m.Forget(peer):
                self._outbox.actions.peers_to_forget.append(peer)
            case m.Drain():
                self.drain()
            case Unreadable(int(epoch), reason):
                fault = f"the worker cannot read a message about this request: {reason}"
                self._outbox.send(router_id, m.Failed(epoch, fault))
                if seq := self.sequences.get((router_id, epoch)):
                    self._remove(seq)

    def on_step(self, results: list[Sampled], took_s: float) -> None:
        """The oldest step in flight has ended. Call it once for each plan, even an empty one."""
        chunks = [chunk for _, chunk in self.scheduler.steps_in_flight[0]]
        self._usage_meter.observe_step(chunks, took_s)
        self._step_time.observe_step(chunks, took_s)
        for seq, result in self.scheduler.complete_step(results):
            if seq.phase is SequencePhase.RUNNING:  # an earlier result may have ended it
                self._on_result(seq, result)

    def on_compiled(self, seq_id: int) -> None:
        self._grammars.on_compiled(seq_id)

    def on_adapter_loaded(self, fault: str | None) -> None:
        """The load in flight has ended, and writes no more. `fault` is None if it succeeded."""
        for seq in self.adapters.on_load_end(ok=fault is None):
            reason = f"its adapter cannot be loaded: {fault}"
            self._outbox.reply(seq, m.Failed(seq.epoch, reason, m.ADAPTER_NOT_LOADED))
            self._remove(seq)

    def on_read(self, read_id: int, ok: bool) -> None:
        """A read has ended, and will write no more. Until then its blocks are not used again."""
        if read_id in self.fleet_cache.peers.reads:
            self.fleet_cache.peers.on_read(read_id, ok)
        else:
            self.destination.on_read(read_id, ok)

    def on_loaded(self, load_id: int, loaded: Loaded) -> None:
        """A Load has ended on every rank, and will write no more."""
        self.fleet_cache.on_loaded(load_id, loaded)

    def on_copied(self) -> None:
        """Every rank has copied the entries of the last Save out of its pool."""
        self.fleet_cache.on_copied()

    def on_saved(self) -> None:
        """Every rank has carried out the last CommitSave, or has given it up."""
        self.fleet_cache.on_saved()

    def drain(self) -> None:
        """Asks the routers to move the sequences away. The state is STOPPED once none is left."""
        self.state = self.state.toward(State.DRAINING)

    def set_leaving(self, leaving: bool) -> None:
        self.leaving = leaving

    # Actions

    def poll(self, now: float) -> Actions:
        """Returns what to do. Call it after any event, and now and then so that deadlines pass.

        `now` is in seconds, on any clock that never goes back.
        """
        self.source.revoke_overdue(now)
        self.destination.abandon_overdue(now)
        self.kept_streams.expire(now)
        self._suspect_pause.advance(now)
        self.fleet_cache.advance(now)
        self._drop_distrusted_kv()
        if not self._trust.undropped:
            self._plan_steps()
        self.fleet_cache.start_copies(now, is_computing=bool(self.scheduler.steps_in_flight))
        self.adapters.start_load()
        self.source.send_leases(now)
        self.destination.start_reads(now, self.fleet_cache.peers.num_blocks)
        self._update_state(now)
        self._routers.report_state(self.status())
        self._routers.report_steps(
            self.scheduler.steps_in_flight, self._grammars.compiling.values()
        )
        return self._outbox.take()

    def _drop_distrusted_kv(self) -> None:
        if self._trust.must_leave:  # no further token or KV of this worker is worth having
            self.drain()
            for seq in list(self.sequences.values()):
                self._outbox.reply(seq, m.Refused(seq.epoch))
                self._remove(seq)
        self._distrusted.drop()

    def _plan_steps(self) -> None:
        while self._overlap.allows_another_step():
            plan = self.scheduler.schedule()
            if plan is None:
                return
            self._outbox.actions.plans.append(plan)
        self.scheduler.admit_incoming()

    def _update_state(self, now: float) -> None:
        if self._quarantine_watchdog.has_timed_out(now):
            if self.state is State.READY:
                self.drain()
            else:  # no peer took the sequences, but routers have their records
                self.state = self.state.toward(State.STOPPED)
        is_idle = not self.sequences and not self.scheduler.steps_in_flight
        if is_idle and self.state is State.DRAINING and self.fleet_cache.may_exit(now):
            self.state = self.state.toward(State.STOPPED)

    # The SchedulerListener

    def on_turn(self, seq: Sequence) -> bool:
        return self.fleet_cache.on_turn(seq)

    def on_admitted(self, seq: Sequence) -> None:
        if seq.is_incoming:
            self.destination.on_admitted(seq)
        else:
            self._grammars.compile(seq)  # an isolated sequence's has waited until here
            fetched = self.fleet_cache.on_started(seq)
            started = m.Started(seq.epoch, seq.num_computed_tokens, fetched, passed_on(seq.origins))
            self._outbox.reply(seq, started)

    def on_evicting(self, seq: Sequence) -> None:
        self.source.revoke(seq, kv_kept=False)
        self.destination.on_evicting(seq)

    def on_preempted(self, seq: Sequence) -> None:
        self._routers.report_preemption(seq)
        self.fleet_cache.on_preempted(seq)

    def on_closed(self, seq: Sequence) -> None:
        self._grammars.discard(seq)

    # A sequence's life

    def _on_new_sequence(self, router_id: int, message: m.Run | m.Receive) -> None:
        if (router_id, message.epoch) in self.sequences:
            return
        config = self.config
        fault = why_unrunnable(
            message.record,
            max_len=config.max_len,
            vocab_size=config.vocab_size,
            features=config.features,
            adapter_values=config.adapter_values,
        )
        if fault:
            self._outbox.send(router_id, m.Failed(message.epoch, fault))
        elif not self._has_room_for(message):
            self._outbox.send(router_id, m.Refused(message.epoch))
        elif isinstance(message, m.Run):
            seq = self._add(router_id, message, SequencePhase.WAITING, isolated=message.alone)
            self.fleet_cache.on_waiting(seq, from_peers=message.fetches)
            if message.export:
                self.scheduler.pause_after_next_token(seq)
                self.source.begin(seq)
        else:
            seq = self._add(router_id, message, SequencePhase.WAITING_TO_RECEIVE, isolated=False)
            same_fingerprint = message.fingerprint == config.fingerprint
            self.destination.begin(seq, message.source, same_fingerprint=same_fingerprint)

    def _has_room_for(self, message: m.Run | m.Receive) -> bool:
        limit = m.with_overflow(self.config.max_sequences)
        if isinstance(message, m.Receive) and message.needs_slot:
            limit = min(limit, self.config.max_running)
            if message.record.adapter and not self._takes_at_once(message.record.adapter):
                return False
        return len(self.sequences) < limit

    def _takes_at_once(self, adapter: Adapter) -> bool:
        return self.adapters.has_room_for(adapter) and not self.scheduler.adapters_are_full

    def _add(
        self, router_id: int, message: m.Run | m.Receive, phase: SequencePhase, *, isolated: bool
    ) -> Sequence:
        groups = groups_of_sequence(
            self.config.cache_groups, message.record.max_len, frees_blocks=message.frees_blocks
        )
        seq = Sequence(
            id=next(self._seq_ids),
            router_id=router_id,
            epoch=message.epoch,
            record=message.record,
            phase=phase,
            pause_at_len=message.record.max_len,
            isolated=isolated,
            block_table=BlockTable(groups),
        )
        self.sequences[router_id, seq.epoch] = seq
        self.kept_streams.on_added(seq)
        self._routers.apply_congestion(seq)
        if not isolated:  # the grammar may be what crashes workers, so it waits for its turn too
            self._grammars.compile(seq)
        self.scheduler.add(seq)
        return seq

    def _on_order(self, seq: Sequence, message: m.ToWorker) -> None:
        match message:
            case m.Cancel():
                self._remove(seq)
            case m.Export() if not seq.is_incoming:
                self.source.begin(seq)
                if not seq.block_table:
                    self.source.revoke(seq, kv_kept=False)
            case m.Cut():
                self.source.cut(seq)
            case m.Keep():
                self.source.revoke(seq, kv_kept=bool(seq.block_table))
            case m.Commit():
                if self.source.commit(seq):
                    self._remove(seq)
            case m.Lease():
                self.destination.on_lease(seq, message)
            case m.Resume():
                self._on_resume(seq, message)

    def _on_resume(self, seq: Sequence, resume: m.Resume) -> None:
        if not seq.is_incoming:
            return
        self.destination.on_resume(seq, resume)
        lacks_kv = len(seq.record.tokens) - seq.num_computed_tokens > BLOCK_TOKENS
        if lacks_kv and self.config.has_tiers:  # the source may have saved what it could not give
            if seq.phase is SequencePhase.RUNNING:
                self.scheduler.evict(seq)
            self.fleet_cache.on_waiting(seq, from_peers=False)
        if resume.reports_origins and seq.phase is SequencePhase.RUNNING:
            self._outbox.reply(seq, m.Resumed(seq.epoch, passed_on(seq.origins)))

    def _on_result(self, seq: Sequence, result: Sampled) -> None:
        token = m.Token(seq.epoch, result.position, result.token, result.logprob, result.top)
        if result.token < 0:
            self._outbox.reply(seq, m.Failed(seq.epoch, "the model's logits are not finite"))
            self._remove(seq)
        elif result.dead_end:
            reason = "the grammar is too complex, or has reached a dead end"
            if not seq.record.sampling.grammar:
                reason = "allowed_token_ids and bad_words leave no token to go on with"
            self._outbox.reply(seq, m.Failed(seq.epoch, reason, "grammar_failed"))
            self._remove(seq)
        elif result.position >= seq.record.prompt_len:
            self.scheduler.append_token(seq, result.token)
            self._outbox.reply(seq, token)
            if seq.record.finish_reason():
                self._remove(seq)
        elif self.scheduler.accept_prompt_logprobs(seq, result.position):
            self._outbox.reply(seq, token)

    def _remove(self, seq: Sequence) -> None:
        del self.sequences[seq.router_id, seq.epoch]
        self.kept_streams.on_removed(seq)
        self.source.forget(seq)
        self.destination.forget(seq)
        self.fleet_cache.forget(seq)
        self.scheduler.remove(seq)


def _one_significant_digit(value: float) -> float:
    return float(f"{value:.0e}")
