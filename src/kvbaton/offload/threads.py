"""Threads for jobs that may never end, as on a disk that hangs."""

import asyncio
import contextlib
import math
import threading
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

Result = TypeVar("Result")


class Threads:
    """Runs jobs in order, on a fixed number of daemon threads.

    Unlike a ThreadPoolExecutor, it never holds up the exit of the process. A job that is cancelled
    leaves the queue at once, so the queue holds only jobs that somebody still waits for.
    """

    def __init__(self, name: str, count: int) -> None:
        self._queue: deque[tuple[Future[Any], Callable[[], Any]]] = deque()
        self._changed = threading.Condition()
        self._busy_since = [math.inf] * count
        for index in range(count):
            threading.Thread(target=self._work, args=[index], name=name, daemon=True).start()

    def submit(self, job: Callable[[], Result]) -> Future[Result]:
        future: Future[Result] = Future()
        with self._changed:
            self._queue.append((future, job))
            self._changed.notify()
        return future

    async def run(self, job: Callable[[], Result]) -> Result:
        return await asyncio.wrap_future(self.submit(job))

    def cancel(self, future: Future[Any]) -> None:
        """Drops a job that has not begun. One that has begun runs on."""
        if future.cancel():
            with self._changed:
                self._queue = deque(item for item in self._queue if item[0] is not future)

    def are_stuck(self, for_s: float) -> bool:
        """Whether every thread has been at its present job for that long."""
        return time.monotonic() - max(self._busy_since) > for_s

    def _work(self, index: int) -> None:
        while True:
            self._run_next(index)

    def _run_next(self, index: int) -> None:
        with self._changed:
            self._changed.wait_for(lambda: self._queue)
            future, job = self._queue.popleft()
        if not future.set_running_or_notify_cancel():
            return
        self._busy_since[index] = time.monotonic()
        try:
            future.set_result(job())
        except Exception as error:
            future.set_exception(error)
        self._busy_since[index] = math.inf


async def ends_in_time(job: Future[Any], deadline: Callable[[], float]) -> bool:
    """Waits for a job until a time on the monotonic clock, which may move on meanwhile."""
    loop = asyncio.get_running_loop()
    ended = asyncio.Event()

    def on_end(_: object) -> None:
        with contextlib.suppress(RuntimeError):  # the loop has closed
            loop.call_soon_threadsafe(ended.set)

    job.add_done_callback(on_end)
    while not job.done() and (left_s := deadline() - time.monotonic()) > 0:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(left_s):
                await ended.wait()
    return job.done()
