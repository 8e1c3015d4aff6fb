"""The clients that stream a background response. They read only what is stored."""

import asyncio
import time
from collections import Counter, defaultdict
from collections.abc import AsyncGenerator, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from kvbaton.protocol.lifecycle import State
from kvbaton_router.api.admission import Admission
from kvbaton_router.api.errors import ApiError, overloaded
from kvbaton_router.api.resuming.events import END_OF_EVENT
from kvbaton_router.api.routes.reply import PING, STREAM_HEADERS
from kvbaton_router.api.stored.endings import error_event, last_event
from kvbaton_router.api.stored.errors import as_api_error, not_found
from kvbaton_router.api.stored.sending import HeldBytes, PacedReply, in_parts
from kvbaton_router.store.errors import StoreError, UnavailableError
from kvbaton_router.store.types import IN_PROGRESS, Tail

if TYPE_CHECKING:
    from kvbaton_router.store.store import Store

_PING_PERIOD_S = 5.0  # a read that hangs may add as much again
_POLL_PERIOD_S = 0.1
_POLLED_AT_ONCE = 100
_MAX_OUTAGE_S = 30.0
# A draining router keeps its followers while another router works on their response.
_MAX_UNOWNED_S = 2.0
_MAX_FOLLOWERS = 4096  # of each tenant
_MAX_READERS = 4  # of each tenant's followers that are behind, so that they cannot crowd the store

_Place = tuple[str, int]  # a response's id, and the number of the first event that is wanted
_Answer = Tail | StoreError | None


@dataclass
class _Follower:
    tenant: str
    response_id: str
    next_event: int
    is_behind: bool = True  # it reads for itself, and not with the next poll
    is_done: bool = False
    read_at: float = field(default_factory=time.monotonic)
    owned_at: float = field(default_factory=time.monotonic)  # when its response last had an owner


class Followers:
    """Polls the store once for all the clients that have caught up. Keep `run` running.

    An error that ends a stream is not stored, and leaves the response itself alone.
    """

    def __init__(self, store: "Store", admission: Admission, held: HeldBytes) -> None:
        self.counts: Counter[str] = Counter()  # by tenant
        self._store = store
        self._admission = admission
        self._held = held
        self._waiters: defaultdict[_Place, list[asyncio.Future[_Answer]]] = defaultdict(list)
        self._turns: defaultdict[str, asyncio.Semaphore] = defaultdict(
            lambda: asyncio.Semaphore(_MAX_READERS)
        )
        self._is_stopping = False

    def check_room(self, tenant: str) -> None:
        if self.counts[tenant] >= _MAX_FOLLOWERS:
            raise overloaded(f"this tenant follows {_MAX_FOLLOWERS} background responses")

    def reply(
        self, tenant: str, response_id: str, first_event: int, headers: Mapping[str, str]
    ) -> PacedReply:
        """The response must be a background one, and the tenant's."""
        follower = _Follower(tenant, response_id, first_event)
        return PacedReply(self._stream(follower), {**STREAM_HEADERS, **headers})

    def stop(self) -> None:
        """Ends every stream with an error that tells its client to resume."""
        self._is_stopping = True

    async def run(self) -> None:
        while True:
            await asyncio.sleep(_POLL_PERIOD_S)
            waiters = self._waiters
            self._waiters = defaultdict(list)
            places = list(waiters)
            starts = range(0, len(places), _POLLED_AT_ONCE)
            await asyncio.gather(
                *(self._poll(places[start : start + _POLLED_AT_ONCE], waiters) for start in starts)
            )

    async def _poll(
        self, places: list[_Place], waiters: Mapping[_Place, list[asyncio.Future[_Answer]]]
    ) -> None:
        answers: list[_Answer] = []
        try:
            answers += await self._store.read_tails(places)
        except StoreError as error:
            answers += [error] * len(places)
        for place, answer in zip(places, answers, strict=True):
            for waiter in waiters[place]:
                if not waiter.done():  # its client has not left
                    waiter.set_result(answer)

    async def _stream(self, follower: _Follower) -> AsyncGenerator[bytes, None]:
        self.counts[follower.tenant] += 1
        sent_at = time.monotonic()
        try:
            while True:
                events = await self._next_events(follower)
                if not events and time.monotonic() - sent_at > _PING_PERIOD_S:
                    events = PING
                with self._held.holding(follower.tenant, events):
                    for part in in_parts(events):
                        yield part
                        sent_at = time.monotonic()
                del events  # which no longer count as held
                if follower.is_done:
                    return
                self._leave_if_stopping(follower.owned_at)
        except ApiError as error:
            yield error_event(error, follower.next_event)
        finally:
            self.counts[follower.tenant] -= 1

    async def _next_events(self, follower: _Follower) -> bytes:
        """Moves the follower past what it returns, which may be nothing. Raises ApiError."""
        try:
            if follower.is_behind:
                async with asyncio.timeout(_PING_PERIOD_S), self._turns[follower.tenant]:
                    return await self._catch_up(follower)
            waiter: asyncio.Future[_Answer] = asyncio.get_running_loop().create_future()
            self._waiters[follower.response_id, follower.next_event].append(waiter)
            answer = await waiter
            if isinstance(answer, StoreError):
                raise answer
            return self._take(follower, answer)
        except TimeoutError:
            failure: StoreError = UnavailableError("the store's database is down or too slow")
        except StoreError as error:
            failure = error
            follower.is_behind = False  # so that it tries again only with the next poll
        if time.monotonic() - follower.read_at > _MAX_OUTAGE_S:
            raise as_api_error(failure)
        return b""

    async def _catch_up(self, follower: _Follower) -> bytes:
        (tail,) = await self._store.read_tails([(follower.response_id, follower.next_event)])
        if tail is None or tail.status == IN_PROGRESS or follower.next_event < tail.num_events:
            return self._take(follower, tail)
        event = b""  # for a client that has asked for what comes after the last
        if follower.next_event == tail.num_events:
            stored = await self._store.get(follower.tenant, follower.response_id)
            if stored is None:
                raise not_found("response", follower.response_id)
            event = last_event(stored, follower.next_event)
            self._held.check_room(follower.tenant, event)
        follower.is_done = True
        return event

    def _take(self, follower: _Follower, tail: Tail | None) -> bytes:
        """Returns the events of `tail` that the follower lacks. Raises ApiError."""
        if tail is None:
            raise not_found("response", follower.response_id)
        events = _last_events(tail.events, tail.end - follower.next_event)
        self._held.check_room(follower.tenant, events)
        has_ended = tail.status != IN_PROGRESS
        follower.next_event = tail.end
        follower.is_behind = has_ended or tail.end < tail.num_events
        follower.read_at = time.monotonic()
        if has_ended or tail.has_owner:
            follower.owned_at = follower.read_at
        return events

    def _leave_if_stopping(self, owned_at: float) -> None:
        is_unowned = time.monotonic() - owned_at > _MAX_UNOWNED_S
        if self._is_stopping or (self._admission.state is State.DRAINING and is_unowned):
            message = "the router stopped; the response goes on, so resume with starting_after"
            raise ApiError(503, message, code="router_stopped")


def _last_events(events: bytes, count: int) -> bytes:
    parts = events.split(END_OF_EVENT)  # the last is empty
    return END_OF_EVENT.join(parts[-count - 1 :])
