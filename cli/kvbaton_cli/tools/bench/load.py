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
    return {
        "prompt": random.choices(TOKEN_IDS, k=prompt_tokens),
        "max_tokens": output_tokens,
        "ignore_eos": True,
        "temperature": 0,
        **sampling,
    }


@dataclass(frozen=True)
class Outcome:
    error: str | None = None
    first_token_s: float = 0.0
    gaps_s: Sequence[float] = ()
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
        cached = (result.usage.get("prompt_tokens_details") or {}).get("cached_tokens") or 0
        first_s = choice.times[0] - result.sent_at
        return cls(None, first_s, choice.gaps_s(), len(body["prompt"]), cached, tokens)

    def meets(self, targets: Targets) -> bool:
        on_time = self.first_token_s <= targets.first_token_s
        return not self.error and on_time and max(self.gaps_s, default=0) <= targets.token_gap_s


@dataclass
class Run:
    outcomes: list[Outcome] = field(default_factory=list)
    took_s: float = 0.0

    def share_within(self, targets: Targets) -> float:
        return sum(each.meets(targets) for each in self.outcomes) / len(self.outcomes)

    def total(self, count: str) -> int:
        return sum(getattr(each, count) for each in self.outcomes)


@dataclass(frozen=True)
class Load:
    client: CompletionsClient
    on_progress: Callable[[int, int], None] = lambda done, total: None

    def closed(self, bodies: Sequence[Body], at_a_time: int) -> Run:
        return self._send([(0.0, body) for body in bodies], at_a_time, lambda _: False)

    def open(
        self,
        timed: Sequence[tuple[float, Body]],
        give_up: Callable[[Outcome], bool] = lambda _: False,
    ) -> Run:
        """Each request goes at its time in seconds, whether or not earlier ones have ended."""
        return self._send(timed, _MAX_OPEN, give_up)

    def _send(
        self,
        timed: Sequence[tuple[float, Body]],
        at_a_time: int,
        give_up: Callable[[Outcome], bool],
    ) -> Run:
        run, over, started = Run(), threading.Event(), time.monotonic()

        def leave_if_over(_: Completion) -> None:
            if over.is_set():
                raise ConnectionAbortedError

        def send(body: Body) -> None:
            result = None if over.is_set() else self.client.complete(body, leave_if_over)
            if result and not over.is_set():
                run.outcomes.append(outcome := Outcome.of(body, result))
                self.on_progress(len(run.outcomes), len(timed))
                if give_up(outcome):
                    over.set()

        self.on_progress(0, len(timed))
        with ThreadPoolExecutor(at_a_time) as threads:
            try:
                due = (
                    body for at_s, body in timed if not over.wait(started + at_s - time.monotonic())
                )
                for sending in [threads.submit(send, body) for body in due]:
                    sending.result()
            finally:
                over.set()  # also on Ctrl-C
        run.took_s = time.monotonic() - started
        return run
