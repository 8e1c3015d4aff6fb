"""Sends requests, a number at a time or at set times, and sums up what came back."""

import random
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any

from kvbaton.targets import Targets
from kvbaton_cli.completions import Completion, CompletionsClient

TOKEN_IDS = range(100, 30000)  # ordinary tokens in any vocabulary of that size or more
_MAX_OPEN = 4096

Body = dict[str, Any]


def request(prompt_tokens: int, output_tokens: int, **sampling: object) -> Body:
    """A request with a random prompt, whose reply has exactly `output_tokens`."""
    return {
        "prompt": random.choices(TOKEN_IDS, k=prompt_tokens),
        "max_tokens": output_tokens,
        "ignore_eos": True,
        "temperature": 0,
        **sampling,
    }


@dataclass(frozen=True)
class Outcome:
    """What a client measured of one request. With an error, the measurements are all zero."""

    error: str | None = None
    first_token_s: float = 0.0  # TTFT
    gaps_s: Sequence[float] = ()  # the inter-token latencies
    prompt_tokens: int = 0
    cached_tokens: int = 0
    output_tokens: int = 0
    refused: bool = False  # the error is the server's way of shedding load

    @classmethod
    def of(cls, body: Body, result: Completion) -> "Outcome":
        choice = result.choices[0]
        tokens = result.usage.get("completion_tokens", len(choice.times))
        if result.error or not choice.times or tokens != body["max_tokens"]:
            error = result.error or f"{tokens} tokens came, not {body['max_tokens']}"
            return cls(error, refused=result.status in (429, 503))
        details = result.usage.get("prompt_tokens_details") or {}
        return cls(
            first_token_s=choice.times[0] - result.sent_at,
            gaps_s=choice.gaps_s(),
            prompt_tokens=len(body["prompt"]),
            cached_tokens=details.get("cached_tokens") or 0,
            output_tokens=tokens,
        )

    def meets(self, targets: Targets) -> bool:
        """Whether it succeeded, with its TTFT and its longest gap both within the targets."""
        began_in_time = self.first_token_s <= targets.first_token_s
        never_stalled = max(self.gaps_s, default=0) <= targets.token_gap_s
        return not self.error and began_in_time and never_stalled


@dataclass
class Run:
    """The outcomes of a set of requests, in the order in which they ended."""

    outcomes: list[Outcome] = field(default_factory=list)
    took_s: float = 0.0

    def num_within(self, targets: Targets) -> int:
        return sum(1 for outcome in self.outcomes if outcome.meets(targets))

    def share_within(self, targets: Targets) -> float:
        return self.num_within(targets) / len(self.outcomes)

    def total(self, field_name: str) -> int:
        """The sum of one of Outcome's counts, such as "output_tokens"."""
        return sum(getattr(outcome, field_name) for outcome in self.outcomes)


@dataclass(frozen=True)
class Load:
    """A load generator. Each open request has a thread, which also calls `on_progress`."""

    client: CompletionsClient
    on_progress: Callable[[int, int], None] = lambda done, total: None

    def closed(self, bodies: Sequence[Body], concurrency: int) -> Run:
        """A closed loop: as soon as one request ends, the next is sent."""
        return self._send([(0.0, body) for body in bodies], concurrency, lambda _: False)

    def open(
        self,
        timed: Sequence[tuple[float, Body]],
        give_up: Callable[[Outcome], bool] = lambda _: False,
    ) -> Run:
        """An open loop: each request goes at its time in seconds, however many are still open.

        Once `give_up` returns true for an outcome, open requests are dropped and no more are sent.
        """
        return self._send(timed, _MAX_OPEN, give_up)

    def _send(
        self,
        timed: Sequence[tuple[float, Body]],
        concurrency: int,
        give_up: Callable[[Outcome], bool],
    ) -> Run:
        run = Run()
        over = threading.Event()
        started_at = time.monotonic()

        def leave_if_over(_: Completion) -> None:
            if over.is_set():
                raise ConnectionAbortedError

        def send(body: Body) -> None:
            if over.is_set():
                return
            result = self.client.complete(body, leave_if_over)
            if over.is_set():
                return
            outcome = Outcome.of(body, result)
            run.outcomes.append(outcome)
            self.on_progress(len(run.outcomes), len(timed))
            if give_up(outcome):
                over.set()

        self.on_progress(0, len(timed))
        with ThreadPoolExecutor(concurrency) as threads:
            try:
                futures = []
                for at_s, body in timed:
                    if over.wait(started_at + at_s - time.monotonic()):
                        break
                    futures.append(threads.submit(send, body))
                for future in futures:
                    future.result()
            finally:
                over.set()  # also on Ctrl-C
        run.took_s = time.monotonic() - started_at
        return run
