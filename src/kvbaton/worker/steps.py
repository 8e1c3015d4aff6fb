"""The step loop: one thread starts steps in order, and another waits for each to end.

A GPU thus has its next step queued while it runs this one. Idle threads sleep.
"""

import queue
import threading
import time
from collections.abc import Callable
from typing import Generic, TypeVar

from kvbaton.core.plan import Sampled
from kvbaton.executor.runner import Finish

Work = TypeVar("Work")  # a plan on the leading rank, and a batch on a follower


class StepLoop(Generic[Work]):
    """Runs the submitted steps in order, on two daemon threads that it starts at once.

    The thread "steps" calls `start(work)`, which computes a step on a CPU or queues it on a GPU.
    The thread "results" calls the function that `start` returned, which waits for the step, and
    then `on_end(results, seconds)`. If any of these raises, its thread calls `on_crash` and ends.

    Only the event loop may call `submit` and `stalled_s`. The latter calls `progress`, which must
    return a number that changes whenever a kernel finishes, even during a step.
    """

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
        self._submitted: queue.Queue[Work] = queue.Queue()  # the engine submits two at most
        self._started: queue.Queue[tuple[float, Finish]] = queue.Queue()
        # Only the event loop writes these.
        self._num_submitted = 0
        self._last_progress = (0, 0)  # how many steps had ended, and what `progress` returned
        self._progressed_at = time.monotonic()
        # Only the thread "results" writes these.
        self._num_ended = 0
        self._last_ended_at = 0.0
        for name, action in (("steps", self._start_next), ("results", self._finish_next)):
            threading.Thread(target=self._repeat, args=[action], name=name, daemon=True).start()

    def submit(self, work: Work) -> None:
        if self._is_idle():  # idle time is no stall
            self._progressed_at = time.monotonic()
        self._num_submitted += 1
        self._submitted.put(work)

    def stalled_s(self) -> float:
        """Returns how long work has waited with no kernel finishing. A long step is no stall."""
        now = time.monotonic()
        progress = (self._num_ended, self._progress())
        if progress != self._last_progress or self._is_idle():
            self._last_progress = progress
            self._progressed_at = now
        return now - self._progressed_at

    def _is_idle(self) -> bool:
        return self._num_submitted == self._num_ended

    def _start_next(self) -> None:
        work = self._submitted.get()
        started_at = time.monotonic()
        finish = self._start(work)
        self._started.put((started_at, finish))

    def _finish_next(self) -> None:
        started_at, finish = self._started.get()
        results = finish()
        now = time.monotonic()
        # A step that was queued behind another began to run only when that one ended.
        took_s = now - max(started_at, self._last_ended_at)
        self._last_ended_at = now
        self._num_ended += 1
        self._on_end(results, took_s)

    def _repeat(self, action: Callable[[], None]) -> None:
        try:
            while True:
                action()
        except BaseException as error:
            self._on_crash(error)
