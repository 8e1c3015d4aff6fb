"""The clients that stream a background response. They read only what is stored."""

import asyncio
import time
from collections import Counter
from collections.abc import AsyncGenerator, Mapping
from typing import TYPE_CHECKING, NamedTuple

from kvbaton.protocol.lifecycle import State
from kvbaton_router.api.admission import Admission
from kvbaton_router.api.errors import ApiError, overloaded
from kvbaton_router.api.stored.endings import error_event, last_event
from kvbaton_router.api.stored.errors import as_api_error, not_found
from kvbaton_router.api.stored.sending import PacedReply
from kvbaton_router.store.errors import StoreError
from kvbaton_router.store.types import IN_PROGRESS, Tail

if TYPE_CHECKING:
    from kvbaton_router.store.store import Store

_HEADERS = {
    "content-type": "text/event-stream; charset=utf-8",
    "cache-control": "no-cache",
    "x-accel-buffering": "no",
}
_PING = b": ping\n\n"
_END_OF_EVENT = b"\n\n"
_PING_PERIOD_S = 5.0  # a read that hangs may add as much again
_POLL_PERIOD_S = 0.1
_POLLED_AT_ONCE = 100
_MAX_OUTAGE_S = 30.0
# A draining router keeps its followers while another router works on their response.
_MAX_UNOWNED_S = 2.0
_MAX_FOLLOWERS = 4096  # of each tenant


class _Waiter(NamedTuple):
    response_id: str
    first_event: int
    answer: "asyncio.Future[Tail | StoreError | None]"


class Followers:
    """Polls the store once for all the clients that have caught up. Keep `run` running.

    An error that ends a stream is not stored, and leaves the response itself alone.
    """

    def __init__(self, store: "Store", admission: Admission) -> None:
        self.counts: Counter[str] = Counter()  # by tenant
        self._store = store
        self._admission = admission
        self._waiters: list[_Waiter] = []
        self._is_stopping = False

    def check_room(self, tenant: str) -> None:
        if self.counts[tenant] >= _MAX_FOLLOWERS:
            raise overloaded(f"this tenant follows {_MAX_FOLLOWERS} background responses")

    def reply(
        self, tenant: str, response_id: str, first_event: int, headers: Mapping[str, str]
    ) -> PacedReply:
        """The response must be a background one, and the tenant's."""
        return PacedReply(self._events(tenant, response_id, first_event), {**_HEADERS, **headers})

    def stop(self) -> None:
        """Ends every stream with an error that tells its client to resume."""
        self._is_stopping = True

    async def run(self) -> None:
        while True:
            await asyncio.sleep(_POLL_PERIOD_S)
            waiters = self._waiters
            self._waiters = []
            groups = [
                waiters[i : i + _POLLED_AT_ONCE] for i in range(0, len(waiters), _POLLED_AT_ONCE)
            ]
            await asyncio.gather(*map(self._answer, groups))

    async def _answer(self, waiters: list[_Waiter]) -> None:
        answers: list[Tail | StoreError | None] = []
        try:
            wanted = [(each.response_id, each.first_event) for each in waiters]
            answers += await self._store.read_tails(wanted)
        except StoreError as error:
            answers += [error] * len(waiters)
        for waiter, answer in zip(waiters, answers, strict=True):
            if not waiter.answer.done():  # its client has not left
                waiter.answer.set_result(answer)

    async def _read(self, response_id: str, first_event: int, *, at_once: bool) -> Tail:
        """Raises StoreError, and ApiError if the response is gone."""
        answer: Tail | StoreError | None
        if at_once:
            (answer,) = await self._store.read_tails([(response_id, first_event)])
        else:
            waiter = _Waiter(response_id, first_event, asyncio.get_running_loop().create_future())
            self._waiters.append(waiter)
            answer = await waiter.answer
        if isinstance(answer, StoreError):
            raise answer
        if answer is None:
            raise not_found("response", response_id)
        return answer

    async def _events(
        self, tenant: str, response_id: str, next_event: int
    ) -> AsyncGenerator[bytes, None]:
        self.counts[tenant] += 1
        is_behind = True
        sent_at = read_at = owned_at = time.monotonic()
        try:
            while True:
                try:
                    tail = await self._read(response_id, next_event, at_once=is_behind)
                    if tail.status != IN_PROGRESS and next_event >= tail.num_events:
                        if next_event == tail.num_events:
                            yield await self._last_event(tenant, response_id, next_event)
                        return
                except StoreError as error:
                    if time.monotonic() - read_at > _MAX_OUTAGE_S:
                        raise as_api_error(error) from None
                    is_behind = False
                else:
                    if tail.end > next_event:
                        yield _last_events(tail.events, tail.end - next_event)
                        next_event = tail.end
                        sent_at = time.monotonic()
                    read_at = time.monotonic()
                    has_ended = tail.status != IN_PROGRESS
                    is_behind = has_ended or next_event < tail.num_events
                    if has_ended or tail.has_owner:
                        owned_at = read_at
                self._leave_if_stopping(owned_at)
                if time.monotonic() - sent_at > _PING_PERIOD_S:
                    yield _PING
                    sent_at = time.monotonic()
        except ApiError as error:
            yield error_event(error, next_event)
        finally:
            self.counts[tenant] -= 1

    async def _last_event(self, tenant: str, response_id: str, sequence_number: int) -> bytes:
        stored = await self._store.get(tenant, response_id)
        if stored is None:
            raise not_found("response", response_id)
        return last_event(stored, sequence_number)

    def _leave_if_stopping(self, owned_at: float) -> None:
        is_unowned = time.monotonic() - owned_at > _MAX_UNOWNED_S
        if self._is_stopping or (self._admission.state is State.DRAINING and is_unowned):
            message = "the router stopped; the response goes on, so resume with starting_after"
            raise ApiError(503, message, code="router_stopped")


def _last_events(events: bytes, count: int) -> bytes:
    parts = events.split(_END_OF_EVENT)  # the last is empty
    return _END_OF_EVENT.join(parts[-count - 1 :])
