"""Decides which sequences hold blocks, plans each step, and follows it to its end."""

from collections import deque
from typing import Protocol

from kvbaton.core.adapters import ResidentAdapters
from kvbaton.core.blocks import BlockPool
from kvbaton.core.budget import ScheduledChunks, TokenBudget
from kvbaton.core.counters import Counters
from kvbaton.core.kv_manager import KvCacheManager
from kvbaton.core.plan import Chunk, NewSequence, Plan, Sampled
from kvbaton.core.prefix_cache import PrefixCache
from kvbaton.core.queues import Queues
from kvbaton.core.sequence import Sequence, SequencePhase
from kvbaton.protocol.messages import Resume
from kvbaton.protocol.origins import Origins
from kvbaton.protocol.record import BLOCK_TOKENS, blocks_for


class SchedulerListener(Protocol):
    """Is called in the middle of the scheduler's work, so it must change no sequence's phase."""

    def on_turn(self, seq: Sequence) -> bool:
        """The sequence is about to be admitted. False keeps it waiting at the head of the line.

        To let others pass it instead, set its `awaits_prefix`.
        """

    def on_admitted(self, seq: Sequence) -> None:
        """The sequence has just got a slot and its blocks."""

    def on_evicting(self, seq: Sequence) -> None:
        """The sequence is about to lose its blocks, and still holds them."""

    def on_preempted(self, seq: Sequence) -> None:
        """The running sequence is about to be evicted for another one."""

    def on_closed(self, seq: Sequence) -> None:
        """The sequence has ended, is in no step, and has released its blocks."""


class Scheduler:
    """Continuous batching with chunked prefill, a prefix cache and preemption by recompute.

    It owns each sequence from `add` to `remove`: its phase, its block table, its token counts and
    its record. Other parts of the engine change those only through the methods here. It has no
    lock, so only the engine's thread may call it. The thread that runs a step sees only its Plan.

    Four rules always hold.

    - Work goes by age, which is a virtual deadline: older sequences are admitted and computed
      first. A short prompt is thus often older than a long one that arrived before it.
    - Blocks are kept by arrival: a sequence is preempted only for one that arrived before it. So
      passing a prompt never costs it its KV, and the first arrival can always get its blocks. A
      low priority or a heavy flow counts as a later age and a later arrival.
    - A sequence keeps the blocks that a step in flight reads or writes, even if it has ended.
    - Steps end in the order of their plans: each plan from `schedule` needs one `complete_step`.

    A call that does not fit a sequence's phase is a programming error, and raises.
    """

    def __init__(
        self,
        pool: BlockPool,
        prefix_cache: PrefixCache,
        adapters: ResidentAdapters,
        budget: TokenBudget,
        max_running: int,
        counters: Counters,
        listener: SchedulerListener,
    ) -> None:
        self.queues = Queues(prefix_cache, budget.max_batch_tokens)
        self.steps_in_flight: deque[ScheduledChunks] = deque()
        self.adapters_are_full = False  # at the last plan, a sequence waited for an adapter's room
        self._num_closing = 0
        self._released_ids: list[int] = []  # that the next plan must tell the runner to forget
        self._isolated_step_in_flight = False  # no step may be planned behind it
        self._isolated_had_last_turn = False  # so the next step belongs to the other sequences
        self._last_step_was_too_long = False  # the last one planned, by the limit for a handoff
        self._kv = KvCacheManager(pool, prefix_cache)
        self._adapters = adapters
        self._budget = budget
        self._max_running = max_running
        self._counters = counters
        self._listener = listener

    # Sequences

    def add(self, seq: Sequence) -> None:
        """Queues a sequence that is WAITING or WAITING_TO_RECEIVE."""
        self.queues.join(seq)

    def remove(self, seq: Sequence) -> None:
        """Ends a sequence, whether it finished, failed, moved away or was cancelled."""
        self.queues.leave(seq)
        if seq.num_steps_in_flight:
            seq.move_to(SequencePhase.CLOSING)
            self._num_closing += 1
        else:
            self._close(seq)

    def evict(self, seq: Sequence) -> None:
        """Takes a sequence's slot and blocks, and queues it again. It must be in no step."""
        self._listener.on_evicting(seq)
        self.queues.remove(seq)
        self._release_blocks(seq)
        seq.move_to(SequencePhase.WAITING_TO_RECEIVE if seq.is_incoming else SequencePhase.WAITING)
        self.queues.add(seq)

    # Handoffs

    def pause(self, seq: Sequence) -> None:
        """Plans no more steps for the sequence. It keeps its slot and its blocks."""
        seq.pause_at_len = 0

    def pause_after_next_token(self, seq: Sequence) -> None:
        seq.pause_at_len = len(seq.record.tokens) + 1

    def unpause(self, seq: Sequence) -> None:
        seq.pause_at_len = seq.record.max_len

    def reserve(self, seq: Sequence, num_tokens: int, *, is_cut: bool) -> None:
        """Asks that an incoming sequence get blocks for the KV of this many tokens.

        `is_cut` says that no more will come, and may be true in only one call.
        """
        seq.num_leased_tokens = min(num_tokens, seq.record.max_len)
        seq.awaits_cut = not is_cut
        self._place_at_cut(seq)

    def add_origins(self, seq: Sequence, origins: Origins) -> None:
        """Call before `resume`, so that the blocks which were read are cached with them."""
        seq.origins |= origins

    def resume(self, seq: Sequence, progress: Resume, num_computed_tokens: int) -> None:
        """Brings an incoming sequence's record up to date, and lets steps compute it.

        Its blocks must hold valid KV for the first `num_computed_tokens` tokens.
        """
        seq.record.tokens = progress.tokens
        seq.record.computed_before = progress.computed_before
        seq.record.unscored = progress.unscored
        seq.num_leased_tokens = 0
        seq.awaits_cut = False
        self.unpause(seq)
        if seq.phase is SequencePhase.RECEIVING:
            seq.move_to(SequencePhase.RUNNING)
            seq.num_planned_tokens = num_computed_tokens
            if seq.block_table.window_tables:  # they may begin before the full groups' hits end
                seq.num_computed_tokens = 0
            self._mark_computed(seq, num_computed_tokens)
        else:
            self.queues.remove(seq)
            seq.move_to(SequencePhase.WAITING)
            self.queues.add(seq)

    def _place_at_cut(self, seq: Sequence) -> None:
        """An incoming sequence with windows or a state can go on only from its cut."""
        is_due = seq.phase is SequencePhase.RECEIVING and not seq.awaits_cut
        if is_due and not seq.block_table.all_are_full:
            self._kv.place_at_cut(seq, seq.num_leased_tokens)
            num_full_blocks = seq.num_leased_tokens // BLOCK_TOKENS
            seq.num_computed_tokens = min(seq.num_computed_tokens, num_full_blocks * BLOCK_TOKENS)
            seq.num_planned_tokens = seq.num_computed_tokens

    # Planning a step

    def schedule(self) -> Plan | None:
        """Plans the next step, which may queue behind one in flight. None means nothing to do."""
        if self._isolated_step_in_flight:
            return None
        scheduled = self._choose_chunks(self._find_runnable())
        if not scheduled and not self._released_ids:
            return None
        if self._budget.speculative_tokens:
            self._add_draft_tokens(scheduled)
        return self._begin_step(scheduled)

    def admit_incoming(self) -> None:
        """Gives free blocks to incoming sequences whose turn it is, while no step may be planned.

        Their KV can then be read during the step in flight, and not only after it.
        """
        if self._isolated_step_in_flight or not self.queues.waiting_to_receive:
            return
        starved = self._grow_running()
        if starved:
            return
        while seq := self.queues.next_in_line():
            if not seq.is_incoming or not self._admit(seq):
                return

    def _find_runnable(self) -> list[Sequence]:
        """Gives out blocks, and returns the sequences that may be in the next step.

        A sequence cannot be preempted while it is in a step. So when one lacks blocks, those that
        arrived after it are left out, until the last of them is in no step and can be preempted.
        """
        starved = self._grow_running()
        victims = set(self._admit_waiting(only_preempting=starved is not None))
        runnable = self.queues.running_that_precede(starved) if starved else self.queues.running
        return [seq for seq in runnable if seq not in victims]

    def _choose_chunks(self, runnable: list[Sequence]) -> ScheduledChunks:
        receiving = SequencePhase.RECEIVING
        delays_decode = any(seq.phase is receiving for seq in self.queues.running)
        if any(seq.isolated for seq in runnable):
            delays_decode = delays_decode or any(seq.has_output for seq in runnable)
            runnable = self._take_turns(runnable)
        if self._last_step_was_too_long and any(seq.is_first_decode_here for seq in runnable):
            # With a prefill in this step too, its stream would miss the inter-token latency target.
            runnable = [seq for seq in runnable if seq.is_decoding]
        runnable = self._budget.protect_best_standing(runnable, self.queues.flows)
        return self._budget.divide(runnable, delays_decode=delays_decode)

    def _take_turns(self, runnable: list[Sequence]) -> list[Sequence]:
        """An isolated sequence's steps alternate with the others', and overlap with none."""
        isolated = [seq for seq in runnable if seq.isolated and seq.num_tokens_to_compute]
        others = [seq for seq in runnable if not seq.isolated]
        others_have_work = any(seq.num_tokens_to_compute for seq in others)
        if not isolated or (self._isolated_had_last_turn and others_have_work):
            return others
        return [] if self.steps_in_flight else isolated

    def _add_draft_tokens(self, scheduled: ScheduledChunks) -> None:
        """Fills a small step's spare rows. Steps do not overlap under speculative decoding."""
        num_spare_rows = self._budget.num_spare_rows(scheduled)
        for seq, chunk in scheduled:
            if num_spare_rows <= 0:
                break
            max_drafts = min(num_spare_rows, self._budget.max_draft_tokens(seq, chunk))
            if max_drafts > 0:
                self._extend_chunk(seq, chunk, seq.drafter.propose(seq.record.tokens, max_drafts))
                num_spare_rows -= len(chunk.draft_tokens)

    def _extend_chunk(self, seq: Sequence, chunk: Chunk, draft_tokens: list[int]) -> None:
        """Adds the draft tokens for which there are blocks. They never preempt a sequence."""
        end = chunk.start + chunk.length
        self._kv.grow(seq, end + len(draft_tokens))
        chunk.draft_tokens = draft_tokens[: seq.block_table.capacity - end]
        chunk.length += len(chunk.draft_tokens)
        self._counters.drafted_tokens += len(chunk.draft_tokens)

    def _begin_step(self, scheduled: ScheduledChunks) -> Plan:
        new_sequences = []
        for seq, chunk in scheduled:
            self._kv.begin_chunk(seq, chunk)
            seq.num_planned_tokens += chunk.num_known_tokens
            seq.num_steps_in_flight += 1
            if chunk.samples:
                seq.num_samples_in_flight += 1
            if not seq.known_to_runner:
                new_sequences.append(self._introduce_to_runner(seq))
        self.steps_in_flight.append(scheduled)
        is_isolated = any(seq.isolated for seq, _ in scheduled)
        self._isolated_step_in_flight = is_isolated
        self._isolated_had_last_turn = is_isolated
        self._last_step_was_too_long = self._budget.is_too_long_before_handoff(scheduled)
        released_ids, self._released_ids = self._released_ids, []
        return Plan(released_ids, new_sequences, [chunk for _, chunk in scheduled])

    def _introduce_to_runner(self, seq: Sequence) -> NewSequence:
        seq.known_to_runner = True
        record = seq.record
        return NewSequence(
            seq.id, list(record.tokens), record.prompt_len, record.sampling, seq.adapter_slot
        )

    # Blocks for running sequences

    def _grow_running(self) -> Sequence | None:
        """Gives running sequences the blocks that they need. Returns the first that got none."""
        for seq in self.queues.running:
            num_tokens = seq.num_planned_tokens + seq.num_tokens_to_compute
            while not self._kv.grow(seq, max(num_tokens, seq.num_leased_tokens)):
                if not self._preempt_for(seq):
                    return seq
        return None

    def _preempt_for(self, seq: Sequence) -> bool:
        """Evicts the running sequence that arrived last, for `seq`, if that can be done yet."""
        # A closing sequence is about to free blocks.
        if not self.queues.running or self._num_closing:
            return False
        if any(other.steps_hold_checkpoints for other in self.queues.running):
            return False
        victim = self.queues.running[-1]
        # Waiting for a victim's steps to end means that no result can outlive its blocks.
        if victim is seq or victim.num_steps_in_flight:
            return False
        self._preempt(victim)
        return True

    def _preempt(self, victim: Sequence) -> None:
        if not victim.is_incoming:
            self._counters.preemptions += 1
            self._listener.on_preempted(victim)
        self.evict(victim)

    # Admission

    def _admit_waiting(self, *, only_preempting: bool) -> list[Sequence]:
        """Admits sequences in their turn. Returns the running ones that must make way for one.

        One that waits for an adapter's room holds up only the others that need an adapter.
        """
        victims: list[Sequence] = []
        self.adapters_are_full = False
        while seq := self.queues.next_in_line(only_base_model=self.adapters_are_full):
            if only_preempting and not self.queues.preemptible_for(seq):
                break
            if not self._adapters.has_room_for(seq.record.adapter):
                victims += self._preempt_for_adapter(seq)
            if not self._adapters.has_room_for(seq.record.adapter):
                self.adapters_are_full = True
            elif not self._admit_by_preempting(seq):
                return victims + self.queues.preemptible_for(seq)
        return victims

    def _preempt_for_adapter(self, seq: Sequence) -> list[Sequence]:
        """Evicts the users of adapters that must go. While any is in a step, it returns them."""
        victims = self._adapters.users_in_the_way(seq, self.queues.preemptible_for(seq))
        if any(victim.num_steps_in_flight for victim in victims):
            return victims
        for victim in victims:
            self._preempt(victim)
        return []

    def _admit_by_preempting(self, seq: Sequence) -> bool:
        while not self._admit(seq):
            if not (self.queues.preemptible_for(seq) and self._preempt_for(seq)):
                return False
        return True

    def _admit(self, seq: Sequence) -> bool:
        """Gives a sequence a slot, its adapter, and blocks for its tokens and one more, or none.

        It is also true if the sequence has begun to fetch its prefix instead, and left the line.
        """
        has_slot = len(self.queues.running) < self._max_running
        if not has_slot or not self._adapters.has_room_for(seq.record.adapter):
            return False
        if not self._listener.on_turn(seq):
            return False
        if seq.awaits_prefix:
            return True
        num_tokens = max(len(seq.record.tokens), seq.num_leased_tokens)
        num_blocks = min(blocks_for(num_tokens) + 1, blocks_for(seq.record.max_len))
        num_cached_tokens = self._kv.allocate(seq, num_blocks)
        if num_cached_tokens is None:
            return False
        self._adapters.acquire(seq)
        record = seq.record
        if not (seq.is_incoming or record.computed_before):  # a sequence is charged once
            num_uncached_tokens = record.prompt_len - num_cached_tokens
            self.queues.flows.charge(seq.share, num_uncached_tokens + record.output_charge)
        self.queues.remove(seq)
        seq.move_to(SequencePhase.RECEIVING if seq.is_incoming else SequencePhase.RUNNING)
        self.queues.add(seq)
        seq.num_computed_tokens = seq.num_planned_tokens = num_cached_tokens
        self._place_at_cut(seq)
        self._counters.prefix_cache_hit_tokens += seq.num_computed_tokens
        self._listener.on_admitted(seq)
        return True

    # The end of a step

    def complete_step(self, results: list[Sampled]) -> list[tuple[Sequence, Sampled]]:
        """Ends the oldest step in flight, and returns the results of sequences that are running.

        The results may come in any order. Those returned are in order of position for each
        sequence, and the caller passes each to `append_token` or `accept_prompt_logprobs`.
        """
        by_position = {(result.id, result.position): result for result in results}
        step = self.steps_in_flight.popleft()
        self._isolated_step_in_flight = False
        if step:
            self._counters.steps += 1
        delivered: list[tuple[Sequence, Sampled]] = []
        for seq, chunk in step:
            seq.num_steps_in_flight -= 1
            if chunk.samples:
                seq.num_samples_in_flight -= 1
            end = chunk.start + chunk.num_known_tokens
            self._count_computed(seq, chunk.start, end)
            if seq.phase is SequencePhase.RUNNING:
                self._kv.end_chunk(seq, end)
                self._mark_computed(seq, end)
                for position in range(chunk.start + 1, chunk.start + 1 + chunk.num_prompt_logprobs):
                    delivered.append((seq, by_position[seq.id, position]))
                if chunk.samples:
                    delivered.append((seq, by_position[seq.id, end]))
                if chunk.draft_tokens:
                    delivered += self._results_of_drafts(seq, chunk, by_position)
            elif not seq.num_steps_in_flight:
                self._num_closing -= 1
                self._close(seq)
        return delivered

    def append_token(self, seq: Sequence, token: int) -> None:
        """Adds a sampled token to the record."""
        position = len(seq.record.tokens)
        if position > seq.num_planned_tokens:
            # The token before this one was an accepted draft token, so the step has written its KV.
            self._counters.accepted_draft_tokens += 1
            # No draft token enters a recurrent state, so there the next step computes it again.
            if seq.block_table.state is None:
                self._count_computed(seq, seq.num_planned_tokens, position)
                self._mark_computed(seq, position)
                seq.num_planned_tokens = position
        seq.record.tokens.append(token)
        seq.has_output = True
        seq.isolated = False

    def accept_prompt_logprobs(self, seq: Sequence, position: int) -> bool:
        """Whether they were still wanted. A recompute gives those of some positions again."""
        return seq.record.accept_prompt_logprobs(position)

    def _results_of_drafts(
        self, seq: Sequence, chunk: Chunk, by_position: dict[tuple[int, int], Sampled]
    ) -> list[tuple[Sequence, Sampled]]:
        """The runner gives one more result for each draft token that it accepted."""
        first = chunk.start + chunk.num_known_tokens + 1
        keys = [(seq.id, first + offset) for offset in range(len(chunk.draft_tokens))]
        results = [(seq, by_position[key]) for key in keys if key in by_position]
        seq.drafter.observe(num_drafted=len(keys), num_accepted=len(results))
        return results

    def _mark_computed(self, seq: Sequence, num_tokens: int) -> None:
        """Notes that this many tokens have valid KV, caches their blocks and moves the windows."""
        if num_tokens // BLOCK_TOKENS > seq.num_computed_tokens // BLOCK_TOKENS:
            self._kv.cache_blocks(seq, seq.num_computed_tokens, num_tokens)
            self._kv.slide_windows(seq, num_tokens)
        seq.num_computed_tokens = num_tokens

    def _count_computed(self, seq: Sequence, start: int, end: int) -> None:
        self._counters.computed_tokens += end - start
        self._counters.recomputed_tokens += max(0, min(end, seq.record.computed_before) - start)
        seq.record.computed_before = max(seq.record.computed_before, end)

    # The end of a sequence

    def _close(self, seq: Sequence) -> None:
        seq.move_to(SequencePhase.CLOSED)
        self._release_blocks(seq)
        self._listener.on_closed(seq)

    def _release_blocks(self, seq: Sequence) -> None:
        self._kv.free(seq)
        self._adapters.release(seq)
        seq.num_computed_tokens = seq.num_planned_tokens = 0
        if seq.known_to_runner:
            seq.known_to_runner = False
            self._released_ids.append(seq.id)
