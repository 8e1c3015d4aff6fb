"""The last minutes, second by second, for the status page."""

import time
from collections import deque
from typing import Any

from msgspec import Struct

from kvbaton_router.supervision.events import Change

_SECONDS = 120
_MOVES = 50


class Second(Struct):
    at: int
    tokens: int = 0
    first_tokens: int = 0
    first_token_sum_s: float = 0.0
    first_token_max_s: float = 0.0
    gaps: int = 0
    gap_sum_s: float = 0.0
    gap_max_s: float = 0.0
    judged: int = 0  # requests that ended with a verdict
    met: int = 0


class Move(Struct):
    time: float  # since the epoch
    kind: Change
    request: str
    source: str | None
    destination: str | None
    tokens: int  # prompt and output, at that time


class Activity:
    def __init__(self) -> None:
        self._seconds: deque[Second] = deque(maxlen=_SECONDS)
        # Apart, or the stream of handoffs would push out what an operator looks for.
        self._handoffs: deque[Move] = deque(maxlen=_MOVES)
        self._other_moves: deque[Move] = deque(maxlen=_MOVES)

    def second(self, now: float) -> Second:
        if not self._seconds or self._seconds[-1].at != int(now):
            self._seconds.append(Second(int(now)))
        return self._seconds[-1]

    def add(self, move: Move) -> None:
        (self._handoffs if move.kind is Change.HANDOFF else self._other_moves).appendleft(move)

    def report(self) -> dict[str, Any]:
        """Only whole seconds, oldest first; moves come newest first."""
        now, busy = int(time.monotonic()), {each.at: each for each in self._seconds}
        return {
            "seconds": [busy.get(at) or Second(at) for at in range(now - _SECONDS, now)],
            "handoffs": list(self._handoffs),
            "other_moves": list(self._other_moves),
        }
