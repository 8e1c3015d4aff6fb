"""Shares out one step's tokens among the sequences that hold blocks, oldest first."""

from collections.abc import Iterator
from typing import Protocol

from kvbaton.core.blocks import BlockPool
from kvbaton.core.counters import Counters
from kvbaton.core.plan import Chunk
from kvbaton.core.sequence import Sequence
from kvbaton.core.step_time import MIN_CHUNK, StepTimeModel
from kvbaton.protocol.messages import DEFAULT_MAX_RUNNING
from kvbaton.protocol.record import BLOCK_TOKENS, blocks_for

_CHEAP_ROWS = 16  # a step with no more rows waits for its weights, so guesses cost it little


def max_logits_rows(max_running: int) -> int:
    """Prompt logprobs and guesses use the rows that sequences leave, so few slots keep them all."""
    return max(max_running, DEFAULT_MAX_RUNNING)


class Policy(Protocol):
    """What makes a role."""

    @property
    def max_batch_tokens(self) -> int: ...

    @property
    def token_gap_s(self) -> float: ...

    def step_s(self, *, decoding: bool, incoming: bool) -> float | None:
        """How long a step with a prompt may take, by the streams that are here or on their way."""


class Budget:
    def __init__(
        self,
        pool: BlockPool,
        policy: Policy,
        pace: StepTimeModel,
        counters: Counters,
        speculative_tokens: int,
        max_running: int,
    ) -> None:
        self.policy = policy
        self.max_running = max_running
        self._pool = pool
        self._pace = pace
        self._counters = counters
        self._speculative_tokens = speculative_tokens

    def share(
        self, runnable: list[Sequence], *, streams_wait: bool
    ) -> list[tuple[Sequence, Chunk]]:
        """`streams_wait`: a stream that is not in this step waits for it to end."""
        granted = list(self._grant(runnable, streams_wait))
        if self._speculative_tokens:
            self._add_drafts(granted)
        return granted

    def _grant(
        self, runnable: list[Sequence], streams_wait: bool
    ) -> Iterator[tuple[Sequence, Chunk]]:
        owing = [(seq, owed) for seq in runnable if (owed := seq.owed)]
        decoding = sum(owed == 1 for _, owed in owing)
        budget = self.policy.max_batch_tokens
        prompt_budget, work = (
            max(1, budget - decoding),
            self._prompt_work(owing, decoding, streams_wait),
        )
        spare_logits, least = max_logits_rows(self.max_running) - len(owing), MIN_CHUNK
        for seq, owed in owing:
            length, scores = min(owed, budget, prompt_budget if owed > 1 else 1), 0
            if length > 1 and work is not None:
                length = min(length, max(least, self._pace.length_for(seq.scheduled, work)))
                work -= self._pace.work(seq.scheduled, length)
                least = 0  # one prompt always advances
            if not length:
                continue
            if seq.record.unscored:
                length = min(length, 1 + spare_logits)
                spare_logits -= length - 1
                scores = max(0, min(length, seq.record.prompt_len - 1 - seq.scheduled))
            budget -= length
            prompt_budget -= length if owed > 1 else 0
            chunk = Chunk(seq.id, seq.scheduled, length, list(seq.blocks), samples=length == owed)
            chunk.num_prompt_logprobs = scores
            seq.scheduled += length
            seq.steps_in_flight += 1
            seq.samples_in_flight += chunk.samples
            yield seq, chunk

    def _prompt_work(
        self, owing: list[tuple[Sequence, int]], decoding: int, streams_wait: bool
    ) -> float | None:
        """How much a step may take on beside its streams. None for no limit."""
        if decoding == len(owing):
            return None
        if (step_s := self.policy.step_s(decoding=decoding > 0, incoming=streams_wait)) is None:
            return None
        streams = sum(self._pace.work(seq.scheduled, 1) for seq, owed in owing if owed == 1)
        return max(0, self._pace.work_within(step_s, self.policy.token_gap_s) - streams)

    def _add_drafts(self, granted: list[tuple[Sequence, Chunk]]) -> None:
        """It takes no room from others. With guesses on, steps do not overlap."""
        spare = min(_CHEAP_ROWS, self.policy.max_batch_tokens) - sum(c.length for _, c in granted)
        for seq, chunk in granted:
            record = seq.record
            most = min(spare, self._speculative_tokens, seq.horizon - len(record.tokens) - 1)
            if most <= 0 or not chunk.samples or record.sampling.grammar:
                continue
            drafts = seq.drafter.guess(record.tokens, most)
            missing = blocks_for(seq.scheduled + len(drafts)) - len(seq.blocks)
            if missing > 0:
                seq.blocks += self._pool.claim(missing) or []
                chunk.blocks = list(seq.blocks)
            chunk.draft_tokens = drafts[: len(seq.blocks) * BLOCK_TOKENS - seq.scheduled]
            chunk.length += len(chunk.draft_tokens)
            spare -= len(chunk.draft_tokens)
            self._counters.drafted_tokens += len(chunk.draft_tokens)
