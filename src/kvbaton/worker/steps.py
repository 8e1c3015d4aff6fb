"""The step loop: one thread starts plans in order, and another waits for each to end.

So a GPU has its next step queued while it runs this one. Both sleep when there are no plans.
"""

import queue
import threading
import time
from collections.abc import Callable
from typing import Generic, TypeVar

from kvbaton.core.plan import Sampled
from kvbaton.executor.runner import Finish

Work = TypeVar("Work")  # a plan, or on a following rank a batch


class StepLoop(Generic[Work]):
    def __init__(
        self,
        start: Callable[[Work], Finish],
        progress: Callable[[], int],
        on_end: Callable[[list[Sampled], float], None],
        on_crash: Callable[[BaseException], None],
    ) -> None:
        self._start = start
        self._progress = progress
        self._on_end = on_end
        self._on_crash = on_crash
        self._plans: queue.Queue[Work] = queue.Queue()  # the engine submits two at most
        self._started: queue.Queue[tuple[float, Finish]] = queue.Queue()
        self._submitted = self._ended = 0
        self._ended_at = 0.0
        self._seen = (0, 0)
        self._seen_at = time.monotonic()
        for name, action in (("steps", self._start_one), ("results", self._end_one)):
            threading.Thread(target=self._repeat, args=[action], name=name, daemon=True).start()

    def submit(self, plan: Work) -> None:
        if self._submitted == self._ended:
            self._seen_at = time.monotonic()
        self._submitted += 1
        self._plans.put(plan)

    def stalled_s(self) -> float:
        """How long work has waited with no kernel finishing. A long step is not a stall."""
        now, seen = time.monotonic(), (self._ended, self._progress())
        if seen != self._seen or self._submitted == self._ended:
            self._seen, self._seen_at = seen, now
        return now - self._seen_at

    def _start_one(self) -> None:
        plan = self._plans.get()
        self._started.put((time.monotonic(), self._start(plan)))

    def _end_one(self) -> None:
        started_at, finish = self._started.get()
        results, now = finish(), time.monotonic()
        took_s, self._ended_at = now - max(started_at, self._ended_at), now
        self._ended += 1
        self._on_end(results, took_s)

    def _repeat(self, action: Callable[[], None]) -> None:
        try:
            while True:
                action()
        except BaseException as error:
            self._on_crash(error)
