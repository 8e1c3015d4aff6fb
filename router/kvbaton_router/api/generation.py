"""Runs a spec: submits its choices, and turns their tokens into events that any dialect formats."""

import asyncio
import dataclasses
import math
import sys
from collections import deque
from collections.abc import AsyncIterator, Callable, Iterator, Mapping
from itertools import chain, islice, repeat

from kvbaton_router.api.errors import ApiError
from kvbaton_router.api.spec.types import GenerationSpec
from kvbaton_router.dispatcher import Dispatcher
from kvbaton_router.supervision.placement import MOST_OF_SLOTS
from kvbaton_router.supervision.recalls import EarlierOutput
from kvbaton_router.supervision.state import Failure, Sequence
from kvbaton_router.telemetry.timeline import Usage
from kvbaton_router.text.echo import Echo
from kvbaton_router.text.output import Piece, TextOutput
from kvbaton_router.text.tokenizer import Tokenizer

# Well inside the idle timeouts of common proxies.
PING_PERIOD_S = 15
# A slow client's backlog is worked off in parts, so that other streams go on meanwhile.
_TOKENS_AT_ONCE = 256
_SHORT_DIGEST = 12


class _Choice:
    """Reads one sequence as pieces of text: first the echo, if there is one, then the output."""

    def __init__(
        self, seq: Sequence, index: int, spec: GenerationSpec, tokenizer: Tokenizer
    ) -> None:
        prompt = spec.prompt_of(index)
        self.seq = seq
        self.has_begun = False  # its first token has arrived
        self.num_wanted = 0  # of its further pieces
        self._prompt_ids = prompt.token_ids
        self._echo_only = spec.echo_only
        self._echo = prompt.echo  # until all of it has been taken
        self._echo_pieces: Iterator[Piece] | None = None
        layout = spec.layout
        if not spec.sampling.grammar and tokenizer.special_ids.issuperset(prompt.token_ids):
            layout = dataclasses.replace(layout, drops_first_space=True)  # the text begins here
        offset = len(prompt.echo.text) if prompt.echo else 0
        sampling = seq.record.sampling
        self.output = TextOutput(tokenizer, sampling, spec.stop, layout, offset, spec.reply.text)

    def take(self) -> Iterator[Piece]:
        """Goes on from the last piece that the caller took, which may be in mid-echo."""
        if self.seq.output:
            self.has_begun = True
        pieces = self.output.take(self.seq.output)
        # The prompt's logprobs are complete once the first token has arrived.
        if self._echo and self.has_begun:
            return chain(self._take_echo(self._echo), pieces)
        return pieces

    def _take_echo(self, echo: Echo) -> Iterator[Piece]:
        if self._echo_pieces is None:
            self._echo_pieces = echo.pieces(self._prompt_ids, self.seq.prompt_logprobs)
        for piece in self._echo_pieces:
            if self._echo_only and piece.token.position == len(self._prompt_ids) - 1:
                self.output.finished = True
                piece = piece._replace(finish_reason="length")
            yield piece
        self._echo = None
        self.seq.prompt_logprobs.clear()


class Generation:
    """The choices of one spec, from their submission to their release.

    It submits them when it is made, and its owner must close it, however it ends. Streamed and
    whole replies both read `pieces`. Only the event loop may use it.

    `count_tokens` is told how many more tokens have been generated, and may raise ApiError.
    `earlier` has the choices that an earlier request began, by their index.
    """

    def __init__(
        self,
        spec: GenerationSpec,
        tokenizer: Tokenizer,
        dispatcher: Dispatcher,
        count_tokens: Callable[[int], None],
        earlier: Mapping[int, EarlierOutput] | None = None,
    ) -> None:
        self.sequences: list[Sequence] = []  # by the index of the choice
        # The finish reason and the number of tokens of each choice that has ended, by its index.
        self.finished: dict[int, tuple[str, int]] = {}
        self._spec = spec
        self._dispatcher = dispatcher
        self._count_tokens = count_tokens
        self._deferred: deque[Sequence] = deque()
        self._max_at_once = 1
        self._updated = asyncio.Event()
        self._ping_timer: asyncio.TimerHandle | None = None
        self._usage: Usage | None = None  # remembered until more tokens are taken
        try:
            self._submit(earlier or {})
            self._choices = [
                _Choice(seq, index, spec, tokenizer) for index, seq in enumerate(self.sequences)
            ]
        except BaseException:
            self.close()
            raise

    def _submit(self, earlier: Mapping[int, EarlierOutput]) -> None:
        """Choices beyond a share of the fleet's slots are deferred, and start as the others end.

        Each then queues as a request that arrives at that time would.
        """
        spec = self._spec
        if spec.num_choices > 1:
            self._max_at_once = max(1, int(MOST_OF_SLOTS * self._dispatcher.num_slots()))
        siblings: list[Sequence] = []
        for index in range(spec.num_choices):
            if index % spec.choices_per_prompt == 0:
                siblings = []
            deferred = index >= self._max_at_once and index not in earlier
            record = spec.record(index)
            seq = self._dispatcher.submit(record, siblings, self._updated, deferred=deferred)
            self.sequences.append(seq)
            if index in earlier:
                self._dispatcher.restore(seq, earlier[index])
            if deferred:
                self._deferred.append(seq)

    async def pieces(
        self, up_to: list[int] | None = None
    ) -> AsyncIterator[list[tuple[int, Piece]]]:
        """Yields the new pieces, each with the index of its choice, until all choices have ended.

        With `up_to`, it yields only that many pieces of each choice, and a second call the rest.

        A quiet generation yields an empty list now and then, so that its stream can send a ping.
        If a choice fails, this raises ApiError once the pieces before the failure are out.
        """
        if self._ping_timer is None:
            self._schedule_ping()
        wanted = {}
        for index, choice in enumerate(self._choices):
            choice.num_wanted = sys.maxsize if up_to is None else up_to[index]
            if choice.num_wanted and not choice.output.finished:
                wanted[index] = choice
                if choice.seq.output or choice.seq.failure:
                    self._updated.set()
        while wanted:
            await self._updated.wait()
            self._updated.clear()
            new, failure = self._take_pieces(wanted)
            has_more = self._updated.is_set()
            yield new
            if has_more:
                await asyncio.sleep(0)
            elif failure:
                raise self._as_api_error(failure)

    def _take_pieces(
        self, wanted: dict[int, _Choice]
    ) -> tuple[list[tuple[int, Piece]], Failure | None]:
        """Removes the choices that are done from `wanted`. Sets `_updated` if tokens are left."""
        new: list[tuple[int, Piece]] = []
        failure = None
        num_generated = 0
        share = math.ceil(_TOKENS_AT_ONCE / len(wanted))
        for index, choice in list(wanted.items()):
            is_first_of_prompt = index % self._spec.choices_per_prompt == 0
            if not (is_first_of_prompt or self._choices[index - 1].has_begun):
                continue  # the openai client's stream helper needs choices to appear in order
            seq = choice.seq
            output = choice.output
            num_tokens_before = output.num_tokens
            num_pieces_before = len(new)
            new += zip(repeat(index), islice(choice.take(), min(share, choice.num_wanted)))
            choice.num_wanted -= len(new) - num_pieces_before
            num_generated += output.num_tokens - num_tokens_before
            if output.finished:
                _, last_piece = new[-1]
                self.finished[index] = (last_piece.finish_reason or "stop", output.num_tokens)
                self._finish(seq)
                del wanted[index]
            elif not choice.num_wanted:
                del wanted[index]
            elif seq.output:
                self._updated.set()
            elif failure is None:
                failure = seq.failure
        self._usage = None
        self._count_tokens(num_generated)
        return new, failure

    def _finish(self, seq: Sequence) -> None:
        self._dispatcher.release(seq)  # after a stop string it would run on
        seq.output.clear()
        num_started = len(self.sequences) - len(self._deferred) - len(self.finished)
        if self._deferred and num_started < self._max_at_once:
            self._dispatcher.start(self._deferred.popleft())

    def _as_api_error(self, failure: Failure) -> ApiError:
        if failure.code == "grammar_failed":
            param = self._spec.grammar_origin.param or self._spec.names.bad_words
            return ApiError(400, failure.message, param=param, code=failure.code)
        status = 503 if failure.code == "no_worker" else 500
        return ApiError(status, failure.message, code=failure.code)

    def _schedule_ping(self) -> None:
        """The period is fixed, since a timer for each token would cost more than the token."""
        self._ping_timer = asyncio.get_running_loop().call_later(PING_PERIOD_S, self._ping)

    def _ping(self) -> None:
        self._updated.set()
        self._schedule_ping()

    def system_fingerprint(self) -> str:
        """Names the workers' fingerprint and any adapter. A rollout can mix fingerprints."""
        fingerprints = {seq.fingerprint for seq in self.sequences if seq.fingerprint}
        adapter = self._spec.adapter
        ending = f"-{adapter.digest[:_SHORT_DIGEST]}" if adapter else ""
        return "+".join(sorted(fingerprint.short + ending for fingerprint in fingerprints))

    def usage(self) -> Usage:
        """Counts the tokens of the pieces that have been yielded so far."""
        if self._usage is None:
            first_choices = self.sequences[:: self._spec.choices_per_prompt]
            # The one token that a worker generates after a mere echo is not part of the reply.
            outputs = [] if self._spec.echo_only else [choice.output for choice in self._choices]
            self._usage = Usage(
                prompt_tokens=sum(seq.record.prompt_len for seq in first_choices),
                cached_tokens=sum(seq.cached_tokens or 0 for seq in first_choices),
                output_tokens=sum(output.num_tokens for output in outputs),
                reasoning_tokens=sum(output.sections.num_reasoning_pieces for output in outputs),
            )
        return self._usage

    def close(self) -> None:
        if self._ping_timer:
            self._ping_timer.cancel()
        for seq in self.sequences:
            self._dispatcher.release(seq)
