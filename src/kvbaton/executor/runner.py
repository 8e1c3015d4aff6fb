"""Carries out plans. It keeps each sequence's tokens, so a step never waits for the scheduler."""

from collections.abc import Callable
from typing import NamedTuple, Protocol

from kvbaton.core.plan import Chunk, NewSequence, Plan, Sampled
from kvbaton.executor.decoder import Decoder
from kvbaton.executor.sampler import next_draw, scoring_draw
from kvbaton.kernels.interface import Backend, Batch, Sample, SampleParams, Span

# Waits until a step's KV is written, and returns what it sampled.
Finish = Callable[[], list[Sampled]]
# Sends a batch to the following ranks. It is called on the step thread.
Broadcast = Callable[[Batch], object]


class Masks(Protocol):
    def follow(self, seq: int, output: list[int]) -> None:
        """Starts on the mask that comes after `output`."""

    def mask(self, seq: int, length: int) -> bytes | None:
        """Waits for the mask after that many output tokens. None if the grammar cannot go on."""


class _Pick(NamedTuple):
    seq: NewSequence
    position: int
    draw: SampleParams
    dead_end: bool = False
    guess: int | None = None  # it counts only if the token before it turned out to be this


class Runner:
    def __init__(
        self,
        decoder: Decoder,
        backend: Backend,
        masks: Masks,
        broadcast: Broadcast = lambda _: None,
    ) -> None:
        self.sequences: dict[int, NewSequence] = {}
        self._decoder = decoder
        self._backend = backend
        self._masks = masks
        self._broadcast = broadcast

    def step(self, plan: Plan) -> list[Sampled]:
        return self.start(plan)()

    def start(self, plan: Plan) -> Finish:
        """One earlier step may still be unfinished. Finish steps in order, on another thread."""
        for released in plan.released_ids:
            del self.sequences[released]
        for join in plan.new_sequences:
            self.sequences[join.id] = join
            self._guide(join, len(join.tokens))
        if not plan.chunks:
            return list

        batch = self._batch(plan)
        self._broadcast(batch)
        logits = self._decoder.forward(batch)
        picks: list[_Pick] = []
        for chunk in plan.chunks:
            self._pick(chunk, picks)
        draws = [pick.draw for pick in picks]
        if self._backend.is_async:
            wait = self._backend.queue_sample(logits, draws)
            return lambda: self._deliver_all(picks, wait())
        samples = self._backend.sample(logits, draws) if draws else []
        results = self._deliver_all(picks, samples)
        return lambda: results

    def _batch(self, plan: Plan) -> Batch:
        tokens: list[int] = []
        rows: list[int] = []
        for chunk in plan.chunks:
            rows += range(len(tokens), len(tokens) + chunk.num_prompt_logprobs)
            tokens += self.sequences[chunk.id].tokens[chunk.start : chunk.start + chunk.length]
            if chunk.samples:
                rows += range(len(tokens) - 1, len(tokens) + len(chunk.draft_tokens))
            tokens += chunk.draft_tokens
        return Batch(tokens, [Span(c.start, c.length, c.blocks) for c in plan.chunks], rows)

    def _pick(self, chunk: Chunk, picks: list[_Pick]) -> None:
        seq = self.sequences[chunk.id]
        for position in range(chunk.start + 1, chunk.start + 1 + chunk.num_prompt_logprobs):
            picks.append(_Pick(seq, position, scoring_draw(seq.tokens[position], seq.sampling)))
        if not chunk.samples:
            return
        position = len(seq.tokens)
        allowed: bytes | None = b""
        if seq.sampling.grammar:
            allowed = self._masks.mask(seq.id, position - seq.prompt_len)
        draw = next_draw(seq.tokens, seq.prompt_len, seq.sampling, allowed or b"")
        seq.tokens.append(~len(picks))  # the device knows this token before the host does
        picks.append(_Pick(seq, position, draw, dead_end=allowed is None))
        for count, guess in enumerate(chunk.draft_tokens, 1):
            supposed = seq.tokens[:position] + chunk.draft_tokens[:count]
            draw = next_draw(supposed, seq.prompt_len, seq.sampling)
            picks.append(_Pick(seq, position + count, draw, guess=guess))

    def _deliver_all(self, picks: list[_Pick], samples: list[Sample]) -> list[Sampled]:
        results = []
        for pick, sample in zip(picks, samples, strict=True):
            if pick.guess is not None:
                if pick.seq.tokens[pick.position - 1 :] != [pick.guess]:
                    continue
                pick.seq.tokens.append(0)
            results.append(self._deliver(pick, sample))
        return results

    def _deliver(self, pick: _Pick, sample: Sample) -> Sampled:
        seq, position = pick.seq, pick.position
        result = Sampled(seq.id, position, sample.token, dead_end=pick.dead_end)
        if seq.sampling.logprobs is not None:
            result.logprob, result.top = sample.logprob, sample.top
        if position >= seq.prompt_len:
            seq.tokens[position] = max(sample.token, 0)  # the next step may already be planned
            self._guide(seq, position + 1)
        return result

    def _guide(self, seq: NewSequence, end: int) -> None:
        if seq.sampling.grammar:
            self._masks.follow(seq.id, seq.tokens[seq.prompt_len : end])
