"""Runs the parsing and tokenising of bodies on threads, so that streams go on meanwhile."""

import asyncio
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from starlette.requests import Request

from kvbaton_router.api.body.reading import while_connected
from kvbaton_router.api.errors import overloaded

Result = TypeVar("Result")

_INLINE_BYTES = 1024  # up to here the work costs less than handing it to a thread
_SMALL_BYTES = 32 << 10
_LARGE_BYTES = 512 << 10
_MAX_WAIT_S = 60
# A body queues as if it had come this much later, so smaller ones pass it for a bounded time.
_DELAY_S_PER_BYTE = 20 / (1 << 20)


class BodyQueue:
    """Small, medium and large bodies have threads of their own, and delay only their own kind.

    Work that is cancelled before its turn is never done. A body that gets no turn within a minute
    is refused with 429.
    """

    def __init__(self) -> None:
        self._small = _Lane("small-bodies", threads=1)
        self._medium = _Lane("bodies", threads=2)
        self._large = _Lane("large-bodies", threads=1)

    async def process(
        self, request: Request, work: Callable[[bytes], Result], body: bytes
    ) -> Result:
        """Does the work for a tiny body at once, and queues any other while its client stays."""
        if len(body) <= _INLINE_BYTES:
            return work(body)
        return await while_connected(request, self.run(work, body))

    async def run(self, work: Callable[[bytes], Result], body: bytes) -> Result:
        if len(body) <= _SMALL_BYTES:
            return await self._small.run(work, body)
        if len(body) <= _LARGE_BYTES:
            return await self._medium.run(work, body)
        return await self._large.run(work, body)


class _Lane:
    """A few threads, and the bodies that wait for one of them."""

    def __init__(self, name: str, threads: int) -> None:
        self._executor = ThreadPoolExecutor(threads, name)
        self._free_threads = threads
        # Each waiting body has an event that gives it a thread. The earliest time goes first.
        self._waiting: dict[asyncio.Event, float] = {}

    async def run(self, work: Callable[[bytes], Result], body: bytes) -> Result:
        await self._take_thread(len(body))
        running = asyncio.get_running_loop().run_in_executor(self._executor, work, body)
        running.add_done_callback(self._on_done)
        return await asyncio.shield(running)  # a thread cannot be stopped, so it stays taken

    async def _take_thread(self, size: int) -> None:
        if self._free_threads:
            self._free_threads -= 1
            return
        turn = asyncio.Event()
        self._waiting[turn] = time.monotonic() + size * _DELAY_S_PER_BYTE
        try:
            async with asyncio.timeout(_MAX_WAIT_S):
                await turn.wait()
        except BaseException as error:
            if turn.is_set():  # it was given a thread just as it gave up
                self._pass_thread_on()
            else:
                del self._waiting[turn]
            if isinstance(error, TimeoutError):
                raise overloaded("too many bodies wait to be tokenised") from None
            raise

    def _on_done(self, running: "asyncio.Future[Result]") -> None:
        if not running.cancelled():
            running.exception()  # or asyncio would log the error of a client that has left
        self._pass_thread_on()

    def _pass_thread_on(self) -> None:
        if not self._waiting:
            self._free_threads += 1
            return
        turn = min(self._waiting, key=self._waiting.__getitem__)
        del self._waiting[turn]
        turn.set()
