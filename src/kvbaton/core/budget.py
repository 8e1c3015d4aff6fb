"""The token budget: how many tokens of each running sequence the next step computes."""

import itertools
from dataclasses import dataclass
from typing import Protocol

from kvbaton.core.drafts import MEMORY_BOUND_ROWS
from kvbaton.core.flows import Flows, Standing
from kvbaton.core.plan import Chunk
from kvbaton.core.sequence import Sequence
from kvbaton.core.step_time import MIN_PREFILL_CHUNK, StepTimeModel
from kvbaton.protocol.messages import DEFAULT_MAX_RUNNING
from kvbaton.targets import PREFILL_ONLY_STEP_S, STEP_SHARE_OF_GAP

# The chunks of one step, each with its sequence.
ScheduledChunks = list[tuple[Sequence, Chunk]]

_LONG_STEP_SHARE = 0.8  # of the work that a prefill-only step may have
# Of the inter-token latency target, for all decodes of a step in which some are protected. With as
# much time for prefill, the step still has room to be late.
_PROTECTED_SHARE_OF_GAP = 0.25
# A better standing is protected for this many more plans, since its next request comes unannounced.
_PROTECTED_PLANS = 2000


def max_logits_rows(max_running: int) -> int:
    """Returns how many rows of one step may produce logits.

    Each running sequence may need one. Prompt logprobs and draft tokens use the rest, so a worker
    with few slots keeps the usual number of rows.
    """
    return max(max_running, DEFAULT_MAX_RUNNING)


class Policy(Protocol):
    """Says how large a step may be. This is all that differs between the roles of workers."""

    @property
    def max_batch_tokens(self) -> int:
        """The most tokens that one step computes, like vLLM's `max_num_batched_tokens`."""

    @property
    def token_gap_s(self) -> float:
        """The target for inter-token latency."""

    def step_time_limit_s(self, *, has_decodes: bool, delays_decode: bool) -> float | None:
        """Returns how long a step with a prefill may take for the sake of inter-token latency.

        None means that no decode waits for the step, so that only the limit for prefill-only steps
        applies.

        `has_decodes` says that the step also decodes. `delays_decode` says that a sequence outside
        the step may have to wait for its end to decode: one that a handoff is bringing here, or
        one that takes turns with an isolated sequence. The answer must depend on nothing else.
        """


@dataclass(slots=True)
class _Remaining:
    """What is left of one step's budget."""

    tokens: int
    prefill_tokens: int  # fewer, so that every decode keeps its token
    prefill_work: float  # what there is time for
    is_prefill_only: bool  # no decode waits for the step
    logits_rows: int  # beyond one for each sequence
    min_prefill_chunk: int = MIN_PREFILL_CHUNK  # whatever the time limit, so one prefill advances
    has_first_token: bool = False  # a prefill ends in this step


class TokenBudget:
    """Divides one step's tokens among sequences, oldest first.

    A decode gets its one token, and any that its recurrent state has to catch up with. A prefill
    gets the longest chunk that fits in the tokens, the time and the rows of logits that are left.
    Every step with a prefill has a time limit: the policy's if a decode waits for the step, and
    otherwise a longer one, for the sake of prompts yet to come.
    """

    def __init__(
        self, policy: Policy, step_time: StepTimeModel, max_running: int, speculative_tokens: int
    ) -> None:
        self.max_batch_tokens = policy.max_batch_tokens
        self.speculative_tokens = speculative_tokens
        self._policy = policy
        self._step_time = step_time
        self._max_logits_rows = max_logits_rows(max_running)
        self._prefill_only_step_s = max(PREFILL_ONLY_STEP_S, STEP_SHARE_OF_GAP * policy.token_gap_s)
        self._protected: Standing = (0, False)
        self._num_protected_plans = 0
        self._turns = itertools.count(1)

    @property
    def expects_handoffs(self) -> bool:
        """Whether a decode may come at any time, so that steps are short even while none runs."""
        return self._policy.step_time_limit_s(has_decodes=False, delays_decode=False) is not None

    def protect_best_standing(self, runnable: list[Sequence], flows: Flows) -> list[Sequence]:
        """Leaves out decodes of a worse standing than the best, if they would make a step too long.

        Those take turns, so each of them advances.
        """
        standings = {share.standing for share in flows.shares.values()}
        if len(standings) > 1:
            self._protected = min(standings)
            self._num_protected_plans = _PROTECTED_PLANS
        if not self._num_protected_plans:
            return runnable
        self._num_protected_plans -= 1
        work_by_decode = {
            seq: self._step_time.chunk_work(seq.num_planned_tokens, 1)
            for seq in runnable
            if seq.is_decoding
        }
        yielding = {seq for seq in work_by_decode if seq.share.standing > self._protected}
        protected_work = sum(work for seq, work in work_by_decode.items() if seq not in yielding)
        limit_s = _PROTECTED_SHARE_OF_GAP * self._policy.token_gap_s
        work_left = self._step_time.yielding_work_budget(limit_s, protected_work)
        for seq in sorted(yielding, key=lambda seq: (seq.last_turn, seq.id)):
            if work_left <= 0:
                break
            work_left -= work_by_decode[seq]
            seq.last_turn = next(self._turns)
            yielding.remove(seq)
        return [seq for seq in runnable if seq not in yielding]

    def divide(self, runnable: list[Sequence], *, delays_decode: bool) -> ScheduledChunks:
        """Each sequence's block table must have been grown for its `num_tokens_to_compute`.

        `Policy.step_time_limit_s` explains `delays_decode`.
        """
        demand: dict[Sequence, int] = {}
        for seq in sorted(runnable, key=lambda seq: seq.place_in_line):
            num_tokens = seq.num_tokens_to_compute
            # Only a window that has to move on first leaves a sequence with no room.
            if num_tokens and (not seq.block_table.window_tables or seq.max_chunk_len):
                demand[seq] = num_tokens
        if not demand:
            return []
        remaining = self._whole_budget(demand, delays_decode)
        scheduled = []
        for seq, num_tokens in demand.items():
            if not remaining.tokens:
                break
            if num_tokens == 1:
                length = 1
            elif seq.is_catching_up:
                length = min(seq.max_chunk_len, remaining.tokens)
            else:
                length = self._take_prefill(seq, num_tokens, remaining)
            if length:
                remaining.tokens -= length
                scheduled.append((seq, _make_chunk(seq, length, samples=length == num_tokens)))
        return scheduled

    def is_long_prefill(self, scheduled: ScheduledChunks) -> bool:
        """Whether a step's prefills take about as long as a prefill-only step may."""
        prefills = (chunk for _, chunk in scheduled if chunk.length > 1)
        work = sum(self._step_time.chunk_work(chunk.start, chunk.length) for chunk in prefills)
        return work >= _LONG_STEP_SHARE * self._prefill_only_work()

    def is_too_long_before_handoff(self, scheduled: ScheduledChunks) -> bool:
        """Whether a step with a prefill exceeds the time limit that applies during a handoff.

        It may have been planned before the handoff began, its shortest chunk may not fit, or its
        decodes may take most of that time.
        """
        limit_s = self._policy.step_time_limit_s(has_decodes=True, delays_decode=True)
        chunks = [chunk for _, chunk in scheduled]
        if limit_s is None or all(chunk.is_decode for chunk in chunks):
            return False
        work = sum(self._step_time.chunk_work(chunk.start, chunk.length) for chunk in chunks)
        return work * self._step_time.work_unit_s > limit_s

    def num_spare_rows(self, scheduled: ScheduledChunks) -> int:
        """Counts the rows that draft tokens may add to a step. It can be negative."""
        num_rows = sum(chunk.length for _, chunk in scheduled)
        return min(MEMORY_BOUND_ROWS, self.max_batch_tokens) - num_rows

    def max_draft_tokens(self, seq: Sequence, chunk: Chunk) -> int:
        if not chunk.samples or seq.record.sampling.is_guided:
            return 0
        # The step samples one token beyond its draft tokens.
        num_before_pause = seq.pause_at_len - len(seq.record.tokens) - 1
        return min(self.speculative_tokens, num_before_pause)

    def _whole_budget(self, demand: dict[Sequence, int], delays_decode: bool) -> _Remaining:
        decodes = [seq for seq, count in demand.items() if count == 1 or seq.is_catching_up]
        num_decode_tokens = sum(demand[seq] for seq in decodes)
        has_prefills = len(decodes) < len(demand)
        limit_s = self._policy.step_time_limit_s(
            has_decodes=bool(decodes), delays_decode=delays_decode
        )
        return _Remaining(
            tokens=self.max_batch_tokens,
            prefill_tokens=max(1, self.max_batch_tokens - num_decode_tokens),
            prefill_work=self._prefill_work(decodes, limit_s) if has_prefills else 0,
            is_prefill_only=limit_s is None,
            logits_rows=self._max_logits_rows - len(demand),
        )

    def _prefill_work(self, decodes: list[Sequence], limit_s: float | None) -> float:
        """Returns the work that a step has time for beside its decodes."""
        if limit_s is None:
            return self._prefill_only_work()
        step_work = self._step_time.work_budget(limit_s, self._policy.token_gap_s)
        decode_work = sum(self._step_time.chunk_work(seq.num_planned_tokens, 1) for seq in decodes)
        return max(0, step_work - decode_work)

    def _prefill_only_work(self) -> float:
        return self._step_time.prefill_only_work_budget(self._prefill_only_step_s)

    def _take_prefill(self, seq: Sequence, num_tokens: int, remaining: _Remaining) -> int:
        """Returns the length of a prefill's chunk, and charges it to the limits on prefill."""
        length = min(seq.max_chunk_len, remaining.tokens, remaining.prefill_tokens)
        if length > 1:
            length = self._take_time(seq.num_planned_tokens, length, remaining)
        if length > 1 and seq.record.unscored:  # every row gives prompt logprobs
            length = min(length, 1 + remaining.logits_rows)
            remaining.logits_rows -= length - 1
        remaining.prefill_tokens -= length
        if length == num_tokens:
            remaining.has_first_token = True
        return length

    def _take_time(self, start: int, length: int, remaining: _Remaining) -> int:
        """Shortens a prefill's chunk to the time that the step has left."""
        affordable = self._step_time.max_chunk_len(start, remaining.prefill_work)
        if affordable < length and remaining.is_prefill_only and remaining.has_first_token:
            # To fill the step would delay that token, and the next step does this work as well.
            remaining.prefill_work = 0
            return 0
        length = min(length, max(remaining.min_prefill_chunk, affordable))
        remaining.prefill_work -= self._step_time.chunk_work(start, length)
        remaining.min_prefill_chunk = 0
        return length


def _make_chunk(seq: Sequence, length: int, *, samples: bool) -> Chunk:
    start = seq.num_planned_tokens
    chunk = Chunk(seq.id, start, length, seq.block_table.interleaved, samples)
    chunk.catches_up = length > 1 and seq.is_catching_up
    if seq.record.unscored:
        num_prompt_tokens_after = seq.record.prompt_len - 1 - start
        chunk.num_prompt_logprobs = max(0, min(length, num_prompt_tokens_after))
    return chunk
