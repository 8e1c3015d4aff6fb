"""The model runner: it turns the scheduler's plan into a forward pass and samples."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

from kvbaton.core.plan import Chunk, Plan, Sampled
from kvbaton.executor.batch_deltas import DeltaEncoder
from kvbaton.executor.decoder import Decoder
from kvbaton.executor.sample_params import next_token_params, prompt_logprob_params
from kvbaton.executor.token_view import TokenView
from kvbaton.kernels.interface import (
    NO_ADAPTER,
    Backend,
    Batch,
    Sample,
    SampleParams,
    Span,
    SpanState,
)
from kvbaton.protocol.record import Sampling, blocks_for

# Waits until a step's KV is written, and returns what it sampled.
Finish = Callable[[], list[Sampled]]
# Sends a batch from a DeltaEncoder to the following ranks. It is called on the step thread.
Broadcast = Callable[[Batch], object]

_sequence_keys = itertools.count()


class Masks(Protocol):
    """Where the runner gets the masks of sequences that have a grammar or a token filter."""

    def follow(self, seq: int, output: Sequence[int]) -> None:
        """Starts to compute the mask that comes after `output`."""

    def mask(self, seq: int, length: int) -> bytes | None:
        """Waits for the mask after that many output tokens. None if the grammar cannot go on."""


@dataclass(slots=True)
class _SequenceState:
    """A sequence from the plan that brings it to the plan that releases it."""

    id: int
    tokens: list[int]
    prompt_len: int
    sampling: Sampling
    adapter_slot: int
    # A preempted sequence returns with the same id and other blocks, so the id cannot be its key.
    key: int = field(default_factory=lambda: next(_sequence_keys))
    # As much of its block table as steps have reached. Only the step thread touches this copy.
    blocks: list[int] = field(default_factory=list)


class _LogitsRow(NamedTuple):
    """What one row of a step's logits is for."""

    seq: _SequenceState
    position: int  # of the token that it gives
    params: SampleParams
    dead_end: bool = False  # the grammar allows no token here
    # The row counts only if the token before `position` turns out to be this draft token.
    after_draft: int | None = None


class Runner:
    """Carries out plans, in the order in which they were made.

    It keeps each sequence's tokens and appends what it samples, so the next step can start before
    the scheduler has seen this step's results. One thread calls `start`. Another may call the
    functions that it returns, in the same order, and at most one earlier step may be unfinished.

    Only a sequence's first step does work that grows with its context. After that, the back end is
    given views of the tokens and the block table, and a key under which it can keep its own state.
    """

    def __init__(
        self,
        decoder: Decoder,
        backend: Backend,
        masks: Masks,
        broadcast: Broadcast = lambda _: None,
        num_cache_groups: int = 1,
    ) -> None:
        self.num_cache_groups = num_cache_groups
        self.sequences: dict[int, _SequenceState] = {}
        self._decoder = decoder
        self._backend = backend
        self._masks = masks
        self._broadcast = broadcast
        self._delta_encoder = DeltaEncoder()

    def step(self, plan: Plan) -> list[Sampled]:
        """Starts a step and waits for it."""
        finish = self.start(plan)
        return finish()

    def start(self, plan: Plan) -> Finish:
        """On a CPU this computes the whole step. On a GPU it only queues it."""
        for seq_id in plan.released_ids:
            del self.sequences[seq_id]
        for new in plan.new_sequences:
            slot = NO_ADAPTER if new.adapter_slot is None else new.adapter_slot
            seq = _SequenceState(new.id, new.tokens, new.prompt_len, new.sampling, slot)
            self.sequences[seq.id] = seq
            self._advance_grammar(seq, len(seq.tokens))
        if not plan.chunks:
            return lambda: []

        # Kernels read an adapter's weights once for all neighbouring rows that have it.
        chunks = sorted(plan.chunks, key=lambda chunk: self.sequences[chunk.id].adapter_slot)
        batch = self._batch(chunks)
        self._broadcast(self._delta_encoder.encode(batch))
        logits = self._decoder.forward(batch)

        rows: list[_LogitsRow] = []
        for chunk in chunks:
            rows += self._prompt_logprob_rows(chunk)
            if chunk.samples:
                rows += self._next_token_rows(chunk, first_row=len(rows))
        params = [row.params for row in rows]
        if self._backend.is_async:
            wait_for_samples = self._backend.queue_sample(logits, params)
            return lambda: self._accept_all(rows, wait_for_samples())
        # This back end cannot read a placeholder, so the tokens must be there for the next step.
        samples = self._backend.sample(logits, params) if params else []
        results = self._accept_all(rows, samples)
        return lambda: results

    def _batch(self, chunks: list[Chunk]) -> Batch:
        tokens: list[int] = []
        spans: list[Span] = []
        logits_indices: list[int] = []
        keys: list[int] = []
        adapter_slots: list[int] = []
        for chunk in chunks:
            seq = self.sequences[chunk.id]
            num_blocks = blocks_for(chunk.start + chunk.length) * self.num_cache_groups
            seq.blocks += chunk.blocks[len(seq.blocks) : num_blocks]
            spans.append(Span(chunk.start, chunk.length, seq.blocks))
            keys.append(seq.key)
            adapter_slots.append(seq.adapter_slot)

            logits_indices += range(len(tokens), len(tokens) + chunk.num_prompt_logprobs)
            end = chunk.start + chunk.num_known_tokens
            tokens += seq.tokens[chunk.start : end]
            if chunk.samples:  # from the last known token, and from each draft token
                logits_indices += range(len(tokens) - 1, len(tokens) + len(chunk.draft_tokens))
            tokens += chunk.draft_tokens
        has_adapters = max(adapter_slots) != NO_ADAPTER
        slots = adapter_slots if has_adapters else []
        return Batch(tokens, spans, logits_indices, keys, slots, self._span_states(chunks))

    def _span_states(self, chunks: list[Chunk]) -> list[SpanState]:
        return [
            SpanState(
                blocks=chunk.state.blocks,
                initial=chunk.state.initial,
                num_draft_tokens=len(chunk.draft_tokens),
                checkpoint=chunk.state.checkpoint,
                checkpoint_at=chunk.state.checkpoint_at,
            )
            for chunk in chunks
            if chunk.state
        ]

    def _prompt_logprob_rows(self, chunk: Chunk) -> list[_LogitsRow]:
        seq = self.sequences[chunk.id]
        positions = range(chunk.start + 1, chunk.start + 1 + chunk.num_prompt_logprobs)
        return [
            _LogitsRow(seq, position, prompt_logprob_params(seq.tokens[position], seq.sampling))
            for position in positions
        ]

    def _next_token_rows(self, chunk: Chunk, first_row: int) -> list[_LogitsRow]:
        """Also appends a placeholder for the next token to the sequence."""
        seq = self.sequences[chunk.id]
        position = len(seq.tokens)
        allowed: bytes | None = b""
        if seq.sampling.is_guided:
            allowed = self._masks.mask(seq.id, position - seq.prompt_len)
        params = next_token_params(
            seq.tokens, seq.prompt_len, seq.sampling, allowed or b"", sequence_key=seq.key
        )
        rows = [_LogitsRow(seq, position, params, dead_end=allowed is None)]
        for num_drafts, draft_token in enumerate(chunk.draft_tokens, 1):
            params = next_token_params(
                seq.tokens,
                seq.prompt_len,
                seq.sampling,
                draft_tokens=chunk.draft_tokens[:num_drafts],
                sequence_key=seq.key,
            )
            rows.append(_LogitsRow(seq, position + num_drafts, params, after_draft=draft_token))
        # This negative number stands for "the token sampled from that row" until `_accept` replaces
        # it. A GPU can thus start the next step before the host has seen the token.
        seq.tokens.append(~first_row)
        return rows

    def _accept_all(self, rows: list[_LogitsRow], samples: list[Sample]) -> list[Sampled]:
        results = []
        for row, sample in zip(rows, samples, strict=True):
            if row.after_draft is not None:
                # After a rejected draft token the sequence is too short, and this slice is empty.
                draft_was_sampled = row.seq.tokens[row.position - 1 :] == [row.after_draft]
                if not draft_was_sampled:
                    continue
                row.seq.tokens.append(0)  # room for the token
            results.append(self._accept(row, sample))
        return results

    def _accept(self, row: _LogitsRow, sample: Sample) -> Sampled:
        seq = row.seq
        result = Sampled(seq.id, row.position, sample.token, dead_end=row.dead_end)
        if seq.sampling.logprobs is not None:
            result.logprob = sample.logprob
            result.top = sample.top
        if row.position >= seq.prompt_len:
            # A failed sample is negative, but a step that is already planned needs a token.
            seq.tokens[row.position] = max(sample.token, 0)
            self._advance_grammar(seq, row.position + 1)
        return result

    def _advance_grammar(self, seq: _SequenceState, length: int) -> None:
        if seq.sampling.is_guided:
            self._masks.follow(seq.id, TokenView(seq.tokens, seq.prompt_len, length))
