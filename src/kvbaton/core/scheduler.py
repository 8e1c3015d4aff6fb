"""Decides who holds blocks, and follows each step to its end. Older sequences always come first."""

from bisect import insort
from collections import deque
from typing import Protocol

from kvbaton.core.blocks import BlockPool
from kvbaton.core.budget import Budget
from kvbaton.core.counters import Counters
from kvbaton.core.plan import Chunk, NewSequence, Plan, Sampled
from kvbaton.core.sequence import Sequence
from kvbaton.protocol.prefixes import MARK_BLOCKS
from kvbaton.protocol.record import BLOCK_TOKENS, Age, blocks_for


class Observer(Protocol):
    def admitted(self, seq: Sequence) -> None: ...

    def evicting(self, seq: Sequence) -> None:
        """Called while the sequence still holds its blocks."""

    def retired(self, seq: Sequence) -> None:
        """It is closed, and in no step."""


def _age(seq: Sequence) -> Age:
    return seq.record.age


class Scheduler:
    def __init__(
        self, pool: BlockPool, budget: Budget, counters: Counters, observer: Observer
    ) -> None:
        self.running: list[Sequence] = []  # these lists are oldest first
        self.waiting: list[Sequence] = []
        self.incoming: list[Sequence] = []  # destinations: they wait for room, not for compute
        self.steps: deque[list[tuple[Sequence, Chunk]]] = deque()  # in flight
        self._retiring = 0  # closed sequences whose blocks a step can still write to
        self._releases: list[int] = []
        self._isolating = False  # the latest step is a suspect's, and has nothing else
        self._pool = pool
        self._budget = budget
        self._counters = counters
        self._observer = observer

    def add(self, seq: Sequence) -> None:
        insort(self._queue_of(seq), seq, key=_age)

    def remove(self, seq: Sequence) -> None:
        """The one way out, for a sequence that finished, failed, moved or was cancelled."""
        seq.closed = True
        (self.running if seq.blocks else self._queue_of(seq)).remove(seq)
        if seq.steps_in_flight:
            self._retiring += 1
        else:
            self._release(seq)

    def evict(self, seq: Sequence) -> None:
        """Takes a sequence's KV, and nothing else. It must have no step in flight."""
        self._observer.evicting(seq)
        self.running.remove(seq)
        self._release(seq)
        self.add(seq)

    def resume(self, seq: Sequence, computed: int) -> None:
        """Lets a destination run, from the `computed` positions that it holds."""
        if not seq.blocks:
            self.incoming.remove(seq)
        seq.incoming, seq.may_preempt, seq.expected = False, True, 0
        seq.horizon = seq.record.max_len
        if seq.blocks:
            seq.scheduled = computed
            self._prove(seq, computed)
        else:
            self.add(seq)

    def plan(self) -> Plan | None:
        """Plans the next step, which may queue behind one in flight."""
        if self._isolating and self.steps:
            return None
        runnable = self._find_runnable()
        streams_wait = any(seq.incoming for seq in self.running)
        if any(seq.alone for seq in runnable):
            streams_wait = streams_wait or any(seq.has_output for seq in runnable)
            runnable = self._take_turns(runnable)
        granted = self._budget.share(runnable, streams_wait=streams_wait)
        if not granted and not self._releases:
            return None
        self._isolating = any(seq.alone for seq, _ in granted)
        joins = [self._join(seq) for seq, _ in granted if not seq.joined]
        self.steps.append(granted)
        releases, self._releases = self._releases, []
        return Plan(releases, joins, [chunk for _, chunk in granted])

    def complete(self, results: list[Sampled]) -> list[tuple[Sequence, Sampled]]:
        """Ends the oldest step in flight. Returns the samples of sequences that still want them."""
        by_identity = {(result.id, result.position): result for result in results}
        step = self.steps.popleft()
        self._counters.steps += bool(step)
        delivered = []
        for seq, chunk in step:
            seq.steps_in_flight -= 1
            seq.samples_in_flight -= chunk.samples
            end = chunk.start + chunk.num_known_tokens
            self._count(seq, chunk.start, end)
            if not seq.closed:
                self._prove(seq, end)
                scored = range(chunk.start + 1, chunk.start + 1 + chunk.num_prompt_logprobs)
                delivered += [(seq, by_identity[seq.id, position]) for position in scored]
                if chunk.samples:
                    delivered.append((seq, by_identity[seq.id, end]))
                if chunk.draft_tokens:
                    places = ((seq.id, end + 1 + i) for i in range(len(chunk.draft_tokens)))
                    gained = [by_identity[place] for place in places if place in by_identity]
                    seq.drafter.learn(len(chunk.draft_tokens), len(gained))
                    delivered += [(seq, result) for result in gained]
            elif not seq.steps_in_flight:
                self._retiring -= 1
                self._release(seq)
        return delivered

    def append(self, seq: Sequence, token: int) -> None:
        """Takes in a sample. If a guess was right, the KV of the token before it is there."""
        if (position := len(seq.record.tokens)) > seq.scheduled:
            self._counters.accepted_draft_tokens += 1
            self._count(seq, seq.scheduled, position)
            self._prove(seq, position)
            seq.scheduled = position
        seq.record.tokens.append(token)

    def _find_runnable(self) -> list[Sequence]:
        """Grows and admits sequences, and returns those that may be in the next step.

        A shortage pauses the younger ones, so that the youngest soon has no step in flight.
        """
        starved = next((seq for seq in self.running if not self._grow(seq)), None)
        while head := self._next_in_line():
            # The oldest takes its room. Otherwise two workers could each be full of sequences
            # that wait for room on the other.
            oldest = head.may_preempt and all(_age(head) < _age(seq) for seq in self.running[:1])
            if starved and not oldest:
                break
            if self._admit(head):
                continue
            if not (oldest and self.running):
                break
            if not self._preempt_for(head):
                return []
        return [seq for seq in self.running if not starved or _age(seq) < _age(starved)]

    def _take_turns(self, runnable: list[Sequence]) -> list[Sequence]:
        """A suspect's steps alternate with everyone else's, and overlap with none of them."""
        suspects = [seq for seq in runnable if seq.alone and seq.owed]
        others = [seq for seq in runnable if not seq.alone]
        others_are_due = self._isolating and any(seq.owed for seq in others)
        if others_are_due or not suspects:
            return others
        return [] if self.steps else suspects

    def _grow(self, seq: Sequence) -> bool:
        missing = blocks_for(max(seq.scheduled + seq.owed, seq.expected)) - len(seq.blocks)
        if missing <= 0:
            return True
        while (blocks := self._pool.claim(missing)) is None:
            if not self._preempt_for(seq):
                return False
        seq.blocks += blocks
        return True

    def _preempt_for(self, seq: Sequence) -> bool:
        victim = self.running[-1]
        # Waiting for a victim's steps to end means that no result can outlive its blocks.
        if victim is seq or victim.steps_in_flight or self._retiring:
            return False
        self._counters.preemptions += not victim.incoming
        self.evict(victim)
        return True

    def _next_in_line(self) -> Sequence | None:
        heads = self.incoming[:1]
        first = next(filter(self._may_start, self.waiting), None)
        if first and self._has_compute_for(first):
            heads.append(first)
        return min(heads, key=_age, default=None)

    def _may_start(self, seq: Sequence) -> bool:
        """One suspect runs at a time, and the others in line do not wait behind the rest."""
        if seq.compiling:
            return False
        return not (seq.alone and any(other.alone for other in self.running))

    def _has_compute_for(self, seq: Sequence) -> bool:
        """Admitting a prompt before its turn would only hold blocks and miss cache hits."""
        older = [other for other in self.running if _age(other) < _age(seq)]
        owed = sum(other.owed for other in older if other.owed > 1)
        if owed >= self._budget.policy.max_batch_tokens:
            return False
        hashes = seq.reusable_hashes()
        hits = len(self._pool.match(hashes))
        return hits == len(hashes) or not any(
            other.hashes[hits : hits + 1] == [hashes[hits]]
            and other.computed < (hits + 1) * BLOCK_TOKENS <= other.scheduled + other.owed
            for other in older
        )

    def _admit(self, seq: Sequence) -> bool:
        if len(self.running) >= self._budget.max_running:
            return False
        length = max(len(seq.record.tokens), seq.expected)
        needed = min(blocks_for(length) + 1, blocks_for(seq.record.max_len))
        hits = self._pool.match(seq.reusable_hashes())
        if (blocks := self._pool.claim(needed - len(hits), hits)) is None:
            return False
        self._queue_of(seq).remove(seq)
        insort(self.running, seq, key=_age)
        seq.blocks = blocks
        seq.computed = seq.scheduled = len(hits) * BLOCK_TOKENS
        self._counters.prefix_cache_hit_tokens += seq.computed
        self._observer.admitted(seq)
        return True

    def _queue_of(self, seq: Sequence) -> list[Sequence]:
        return self.incoming if seq.incoming else self.waiting

    def _prove(self, seq: Sequence, computed: int) -> None:
        for index in range(seq.computed // BLOCK_TOKENS, computed // BLOCK_TOKENS):
            marked = (index + 1) % MARK_BLOCKS == 0
            self._pool.publish(seq.blocks[index], seq.block_hashes(index + 1)[index], marked=marked)
        seq.computed = computed

    def _release(self, seq: Sequence) -> None:
        self._pool.release(seq.blocks)
        seq.blocks, seq.computed, seq.scheduled = [], 0, 0
        if seq.joined:
            seq.joined = False
            self._releases.append(seq.id)
        if seq.closed:
            self._observer.retired(seq)

    def _join(self, seq: Sequence) -> NewSequence:
        seq.joined = True
        record = seq.record
        return NewSequence(seq.id, list(record.tokens), record.prompt_len, record.sampling)

    def _count(self, seq: Sequence, start: int, end: int) -> None:
        self._counters.computed_tokens += end - start
        self._counters.recomputed_tokens += max(0, min(end, seq.record.computed_before) - start)
        seq.record.computed_before = max(seq.record.computed_before, end)
