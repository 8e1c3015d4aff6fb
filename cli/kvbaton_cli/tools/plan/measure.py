"""Measures one worker's steps: it sends requests, and reads the worker's own counters.

The counters hold only the time in steps, so a slow client or router does not lengthen a result.
"""

import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from statistics import fmean
from typing import Any, NamedTuple

from kvbaton.errors import SetupError
from kvbaton.protocol.record import BLOCK_TOKENS
from kvbaton_cli.completions import Completion, CompletionsClient
from kvbaton_cli.tools.admin_client import scrape
from kvbaton_cli.tools.bench.load import request
from kvbaton_cli.tools.plan.profile import VERSION, DecodeStep, PrefillStep, Profile

_PROMPT_TOKENS = (64, 256, 1024, 4096, 16384)
_BATCHES = (1, 4, 16, 64, 256, 1024)
_LONG_BATCHES = (8, 32)  # in a smaller one, reading the weights would hide reading the KV
_MIN_BATCHES = 3  # that are measured, however slow the worker is
_SHORT_CONTEXT = 32
_MAX_OUTPUT_TOKENS = 4096
_MIN_ROOM_TOKENS = 1024
_MIN_STEPS = 8
_PREFILL_PATIENCE = 3  # times `seconds`, for the prompts of one long batch
_POLL_S = 0.05
_IDLE_TIMEOUT_S = 60


class _Counts(NamedTuple):
    steps: float
    tokens: float
    seconds: float

    def since(self, earlier: "_Counts") -> "_Counts":
        return _Counts(*(now - then for now, then in zip(self, earlier, strict=True)))


class Profiler:
    """Measures the only worker behind a router, which must get no other requests meanwhile.

    `worker` is as /admin/workers describes it. Each kind of step is measured for about `seconds`.
    Steps grow until they are as long as any under `token_gap_s`. The methods raise SetupError.
    """

    def __init__(
        self,
        client: CompletionsClient,
        worker: dict[str, Any],
        max_len: int,
        seconds: float,
        token_gap_s: float,
    ) -> None:
        self._client = client
        self._worker = worker
        self._seconds = seconds
        self._token_gap_s = token_gap_s
        self._max_len = min(max_len, self._pool_tokens(batch=1))
        if self._max_len < _MIN_ROOM_TOKENS:
            raise SetupError(
                f"a profile needs a context and a KV pool of {_MIN_ROOM_TOKENS:,} tokens or more"
            )

    def measure(self, on_step: Callable[[DecodeStep | PrefillStep], None]) -> Profile:
        self._prefill(_PROMPT_TOKENS[0])  # to warm up
        prefill_steps: list[PrefillStep] = []
        for num_tokens in (each for each in _PROMPT_TOKENS if each < self._max_len):
            step = self._prefill(num_tokens)
            prefill_steps.append(step)
            on_step(step)
            tokens_per_s = 1000 * step.tokens / step.ms
            if len(prefill_steps) > 1 and num_tokens / tokens_per_s > self._seconds / 2:
                break

        decode_steps: list[DecodeStep] = []
        for batch in self._batches(_BATCHES):
            decode_steps.append(self._decode(batch, _SHORT_CONTEXT))
            on_step(decode_steps[-1])
            is_long = decode_steps[-1].ms / 1000 > self._token_gap_s / 4
            if is_long and len(decode_steps) >= _MIN_BATCHES:
                break
        affordable_tokens = int(_PREFILL_PATIENCE * self._seconds * tokens_per_s)
        for batch in self._batches(_LONG_BATCHES):
            context = max(_SHORT_CONTEXT, min(affordable_tokens // batch, self._room(batch) // 2))
            decode_steps.append(self._decode(batch, context))
            on_step(decode_steps[-1])

        metrics = self._metrics()
        return Profile(
            version=VERSION,
            model=self._client.model or "",
            ranks=len(self._worker["rank_pids"]),
            weight_bytes=int(metrics["weight_bytes"]),
            block_bytes=int(metrics["kv_pool_bytes"] / metrics["kv_blocks"]),
            decode_steps=decode_steps,
            prefill_steps=prefill_steps,
        )

    def _pool_tokens(self, batch: int) -> int:
        """The tokens that the pool has room for, beside that many sequences' recurrent states."""
        # An older router states neither of these.
        num_groups = self._worker.get("cache_groups", 1)
        state_blocks = self._worker.get("state_blocks", 0)
        kv_blocks = self._worker["kv_blocks_total"] - batch * state_blocks
        return int(kv_blocks // num_groups * BLOCK_TOKENS)

    def _room(self, batch: int) -> int:
        """The tokens that each of that many sequences can have."""
        return min(self._max_len, self._pool_tokens(batch) // batch - BLOCK_TOKENS)

    def _batches(self, wanted: tuple[int, ...]) -> list[int]:
        """Those that the worker's slots and pool have room for, and then the largest that fits."""
        sizes = range(1, self._worker["max_running"] + 1)
        most = max(size for size in sizes if self._pool_tokens(size) >= size * 8 * _SHORT_CONTEXT)
        return sorted({min(batch, most) for batch in wanted})

    def _prefill(self, num_tokens: int) -> PrefillStep:
        """A long prompt takes several steps, and the result is their mean."""
        self._wait_until_idle()
        before, ends_at = self._counts(), time.monotonic() + self._seconds
        num_sent = 0
        while not num_sent or time.monotonic() < ends_at:
            _require_success(self._client.complete(request(num_tokens, 1)))
            num_sent += num_tokens
        counts = self._counts().since(before)
        if counts.tokens != num_sent:
            raise SetupError(
                f"the worker computed {counts.tokens:,.0f} tokens for {num_sent:,} that were sent; "
                "a profile needs a worker that gets no other requests"
            )
        tokens = counts.tokens / counts.steps
        return PrefillStep(round(tokens, 1), round((num_tokens - tokens) / 2), _step_ms(counts))

    def _decode(self, batch: int, context: int) -> DecodeStep:
        """Measures from when all of the streams decode, and then drops them."""
        self._wait_until_idle()
        max_tokens = min(_MAX_OUTPUT_TOKENS, self._room(batch) - context)
        num_received = [0] * batch
        is_over = threading.Event()

        def stream(index: int) -> Completion:
            def on_chunk(result: Completion) -> None:
                num_received[index] = len(result.choices[0].tokens)
                if is_over.is_set():
                    raise ConnectionAbortedError

            return self._client.complete(request(context, max_tokens), on_chunk)

        with ThreadPoolExecutor(batch) as threads:
            try:
                streams = [threads.submit(stream, index) for index in range(batch)]
                _wait_while_open(streams, lambda: all(num_received))
                before, mean_before = self._counts(), fmean(num_received)
                least, ends_at = min(num_received) + _MIN_STEPS, time.monotonic() + self._seconds
                _wait_while_open(
                    streams, lambda: time.monotonic() > ends_at and min(num_received) >= least
                )
                counts = self._counts().since(before)
                mean_context = context + (mean_before + fmean(num_received)) / 2
            finally:
                is_over.set()
        if not counts.steps:
            raise SetupError(
                f"a batch of {batch} ended before it could be measured; give the worker a larger "
                "--max-model-len or --kv-cache-tokens"
            )
        sequences = round(counts.tokens / counts.steps, 1)
        return DecodeStep(sequences, round(mean_context), _step_ms(counts))

    def _wait_until_idle(self) -> None:
        gives_up_at = time.monotonic() + _IDLE_TIMEOUT_S
        while self._metrics()["runner_sequences"]:
            if time.monotonic() > gives_up_at:
                raise SetupError(
                    "the worker stays busy; a profile needs one with no other requests"
                )
            time.sleep(_POLL_S)

    def _counts(self) -> _Counts:
        metrics = self._metrics()
        if metrics["drafted_tokens_total"]:
            raise SetupError("a profile needs a worker without --speculative-tokens")
        seconds = metrics["prompt_seconds_total"] + metrics["stream_seconds_total"]
        return _Counts(metrics["steps_total"], metrics["computed_tokens_total"], seconds)

    def _metrics(self) -> dict[str, float]:
        metrics = scrape(self._worker["metrics_url"])
        if "kv_blocks" not in metrics:
            raise SetupError(f"{self._worker['metrics_url']} is not a ready worker's metrics")
        return metrics


def _wait_while_open(streams: list[Future[Completion]], is_done: Callable[[], bool]) -> None:
    """Also returns once a stream has ended, which the client's timeout bounds."""
    while not is_done():
        if ended := [each for each in streams if each.done()]:
            _require_success(ended[0].result())
            return
        time.sleep(_POLL_S)


def _require_success(result: Completion) -> None:
    if result.error:
        raise SetupError(f"a request failed: {result.error}")


def _step_ms(counts: _Counts) -> float:
    return round(1000 * counts.seconds / counts.steps, 3)
