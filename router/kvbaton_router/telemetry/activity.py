"""The last minutes, second by second, for the status page. The fields' names are its JSON keys."""

import time
from collections import deque
from typing import Any

from msgspec import Struct

from kvbaton_router.supervision.events import Change
from kvbaton_router.telemetry.timeline import TargetVerdict

_KEPT_SECONDS = 120
_KEPT_MOVES = 50


class Second(Struct):
    at: int  # by the monotonic clock
    tokens: int = 0
    first_tokens: int = 0
    first_token_sum_s: float = 0.0
    first_token_max_s: float = 0.0
    gaps: int = 0
    gap_sum_s: float = 0.0
    gap_max_s: float = 0.0
    judged: int = 0  # requests that ended with a verdict
    met: int = 0  # those of them that met the targets

    def add_first_token(self, ttft_s: float) -> None:
        self.first_tokens += 1
        self.first_token_sum_s += ttft_s
        self.first_token_max_s = max(self.first_token_max_s, ttft_s)

    def add_gap(self, gap_s: float) -> None:
        self.gaps += 1
        self.gap_sum_s += gap_s
        self.gap_max_s = max(self.gap_max_s, gap_s)

    def add_verdict(self, verdict: TargetVerdict | None) -> None:
        if verdict:
            self.judged += 1
        if verdict is TargetVerdict.MET:
            self.met += 1


class Move(Struct):
    time: float  # in seconds since 1970
    kind: Change
    request: str
    source: str | None
    destination: str | None
    tokens: int  # prompt and output, at that time


class Activity:
    def __init__(self) -> None:
        self._seconds: deque[Second] = deque(maxlen=_KEPT_SECONDS)
        # Ordinary handoffs are kept apart, or they would push out what an operator looks for.
        self._handoffs: deque[Move] = deque(maxlen=_KEPT_MOVES)
        self._other_moves: deque[Move] = deque(maxlen=_KEPT_MOVES)

    def second(self, now: float) -> Second:
        """Returns the totals of the current second, for the caller to add to."""
        if not self._seconds or self._seconds[-1].at != int(now):
            self._seconds.append(Second(int(now)))
        return self._seconds[-1]

    def add(self, move: Move) -> None:
        moves = self._handoffs if move.kind is Change.HANDOFF else self._other_moves
        moves.appendleft(move)

    def report(self) -> dict[str, Any]:
        """Lists the seconds that have ended, oldest first, and the moves, newest first."""
        now = int(time.monotonic())
        busy = {second.at: second for second in self._seconds}
        return {
            "seconds": [busy.get(at) or Second(at) for at in range(now - _KEPT_SECONDS, now)],
            "handoffs": list(self._handoffs),
            "other_moves": list(self._other_moves),
        }
