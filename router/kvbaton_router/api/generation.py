"""One request's choices, from submission to release. Streamed and plain replies both read this."""

import asyncio
import dataclasses
from collections import deque
from collections.abc import AsyncIterator, Callable, Iterator
from itertools import chain, islice, repeat
from typing import Any

from kvbaton_router.api.errors import ApiError
from kvbaton_router.api.prepare import Prepared
from kvbaton_router.dispatcher import Dispatcher
from kvbaton_router.schema.completions import CompletionRequest
from kvbaton_router.supervision.placement import MOST_OF_SLOTS
from kvbaton_router.supervision.state import Sequence
from kvbaton_router.text.echo import Echo
from kvbaton_router.text.output import Piece, TextOutput
from kvbaton_router.text.tokenizer import Tokenizer

# Well inside the idle timeouts of common proxies.
_QUIET_S = 15
# A slow client's backlog is worked off in parts, so that other streams go on meanwhile.
_TOKENS_AT_ONCE = 256


class _Choice:
    def __init__(self, seq: Sequence, index: int, prepared: Prepared, tokenizer: Tokenizer) -> None:
        request, self.seq = prepared.request, seq
        self._echo = prepared.echoes[index // request.n] if prepared.echoes else None
        self._only_echoes = isinstance(request, CompletionRequest) and request.only_echoes
        self.begun = False
        self._echoed: Iterator[Piece] | None = None
        stops = [stop for stop in request.stop if stop and not prepared.constraints.only_calls]
        offset = len(self._echo.text) if self._echo else 0
        layout = prepared.constraints.layout
        prompt = islice(seq.record.tokens, seq.record.prompt_len)
        if not seq.record.sampling.grammar and tokenizer.special_ids.issuperset(prompt):
            layout = dataclasses.replace(layout, drops_first_space=True)  # the text begins here
        self.output = TextOutput(tokenizer, seq.record.sampling, stops, layout, offset)

    def take(self) -> Iterator[Piece]:
        """Goes on from where the last call ended."""
        self.begun = self.begun or bool(self.seq.output)
        pieces = self.output.take(self.seq.output)
        # The prompt's logprobs come before the first token.
        return chain(self._take_echo(self._echo), pieces) if self._echo and self.begun else pieces

    def _take_echo(self, echo: Echo) -> Iterator[Piece]:
        self._echoed = self._echoed or echo.pieces(self.seq.scores)
        for piece in self._echoed:
            if self._only_echoes and piece.token.position == self.seq.record.prompt_len - 1:
                self.output.finished, piece = True, piece._replace(finish_reason="length")
            yield piece
        self._echo = None
        self.seq.scores.clear()


class Generation:
    """Submits a request's choices and reads their tokens. It must be closed, however it ends.

    `count_tokens` is told how many tokens have been generated, and may raise ApiError.
    """

    def __init__(
        self,
        prepared: Prepared,
        tokenizer: Tokenizer,
        dispatcher: Dispatcher,
        count_tokens: Callable[[int], None],
    ) -> None:
        request, records = prepared.request, prepared.records
        self._n = request.n
        self._grammar_param = prepared.constraints.param
        self._usage: dict[str, Any] | None = None
        self._dispatcher = dispatcher
        self._count_tokens = count_tokens
        self._updated = asyncio.Event()
        self._timer: asyncio.TimerHandle | None = None
        by_prompt: list[list[Sequence]] = [[] for _ in records[:: request.n]]
        # The other choices start as the first ones end, behind the requests that came meanwhile.
        at_once = max(1, int(MOST_OF_SLOTS * dispatcher.num_slots())) if len(records) > 1 else 1
        self.sequences = [
            dispatcher.submit(
                record, by_prompt[index // request.n], self._updated, deferred=index >= at_once
            )
            for index, record in enumerate(records)
        ]
        self._deferred = deque(self.sequences[at_once:])
        try:
            self._choices = [
                _Choice(seq, i, prepared, tokenizer) for i, seq in enumerate(self.sequences)
            ]
        except BaseException:
            self.close()
            raise

    def _wake_later(self) -> asyncio.TimerHandle:
        """At a fixed period: a timer for each token would cost more than the token."""

        def wake() -> None:
            self._updated.set()
            self._timer = self._wake_later()

        return asyncio.get_running_loop().call_later(_QUIET_S, wake)

    async def pieces(self) -> AsyncIterator[list[tuple[int, Piece]]]:
        """Yields what is new, by choice; an empty list now and then. Raises ApiError."""
        self._timer = self._wake_later()
        unfinished = dict(enumerate(self._choices))
        while unfinished:
            await self._updated.wait()
            self._updated.clear()
            new: list[tuple[int, Piece]] = []
            generated = 0
            failure, share = None, -(-_TOKENS_AT_ONCE // len(unfinished))
            for index, choice in list(unfinished.items()):
                if index % self._n and not self._choices[index - 1].begun:
                    continue  # the openai client's stream helper needs choices to appear in order
                seq, output = choice.seq, choice.output
                taken_before = output.count
                new += zip(repeat(index), islice(choice.take(), share))
                generated += output.count - taken_before
                if output.finished:
                    self._finish(seq)
                    del unfinished[index]
                elif seq.output:
                    self._updated.set()
                else:
                    failure = failure or seq.failure
            self._count_tokens(generated)
            self._usage = None
            behind = self._updated.is_set()
            yield new
            if behind:
                await asyncio.sleep(0)
            elif failure:
                status = {"grammar_failed": 400, "no_worker": 503}.get(failure.code, 500)
                param = self._grammar_param if status == 400 else None
                raise ApiError(status, failure.message, param=param, code=failure.code)

    def _finish(self, seq: Sequence) -> None:
        self._dispatcher.release(seq)  # after a stop string it would run on
        seq.output.clear()
        if self._deferred:
            self._dispatcher.start(self._deferred.popleft())

    def system_fingerprint(self) -> str:
        """Names the workers' fingerprint. During a rollout, the choices may have several."""
        fingerprints = {seq.fingerprint for seq in self.sequences if seq.fingerprint}
        return "+".join(sorted(fingerprint.short for fingerprint in fingerprints))

    def prompt_ids(self, index: int) -> list[int]:
        record = self.sequences[index].record
        return record.tokens[: record.prompt_len]

    def usage(self) -> dict[str, Any]:
        self._usage = self._usage or self._count()
        return self._usage

    def _count(self) -> dict[str, Any]:
        firsts = self.sequences[:: self._n]  # a prompt counts once, however many choices it has
        prompt = sum(seq.record.prompt_len for seq in firsts)
        completion = sum(choice.output.count for choice in self._choices)
        reasoning = sum(choice.output.sections.reasoning_pieces for choice in self._choices)
        return {
            "prompt_tokens": prompt,
            "completion_tokens": completion,
            "total_tokens": prompt + completion,
            "prompt_tokens_details": {"cached_tokens": sum(s.cached_tokens or 0 for s in firsts)},
            "completion_tokens_details": {"reasoning_tokens": reasoning},
        }

    def close(self) -> None:
        if self._timer:
            self._timer.cancel()
        for seq in self.sequences:
            self._dispatcher.release(seq)
