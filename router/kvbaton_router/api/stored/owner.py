"""One background response, for as long as this router owns it."""

import asyncio
import contextlib
import dataclasses
import logging
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeVar

from kvbaton.net.request_id import REQUEST_ID
from kvbaton.protocol.lifecycle import State
from kvbaton_router.api.call import Call, Services
from kvbaton_router.api.dialects.interface import Dialect, Formatter
from kvbaton_router.api.errors import ApiError
from kvbaton_router.api.generation import Generation
from kvbaton_router.api.resuming.cursor import Cursor, Position
from kvbaton_router.api.resuming.events import TrackedEvents
from kvbaton_router.api.spec.enforcement import with_checked_grammar
from kvbaton_router.api.stored.endings import error_event, failure_of, outcome_of
from kvbaton_router.api.stored.errors import as_api_error, store_errors
from kvbaton_router.api.stored.journal import EarlierWork, Journal
from kvbaton_router.store.errors import FullError, StoreError
from kvbaton_router.store.types import Job, Lease, LeaseEnd, Outcome

if TYPE_CHECKING:
    from kvbaton_router.store.store import Store

log = logging.getLogger(__name__)

Result = TypeVar("Result")

# A response that loses this many owners in a row, with no new token, may be what kills them.
MAX_TAKEOVERS = 4
_RETRY_S = 0.5  # after the store has failed
_BUSY_RETRY_S = 2.0  # after this router has had no room for the response
_MAX_PAUSE_S = 16.0
_BUSY = (429, 503)
# Its workers, its adapter or its tenant may only have yet to reach a router that has just started.
_MISSING = (404, 410)


@dataclass(frozen=True, kw_only=True)
class OwnerServices:
    """What all owners in one router share."""

    services: Services
    dialect: Dialect[Any]
    store: "Store"
    worker_timeout_s: float


@dataclass(frozen=True)
class Running:
    """A call that has been admitted."""

    call: Call
    generation: Generation
    formatter: Formatter
    start: Position  # of the events that are stored


class Owner:
    """Generates a response into its `journal`, and writes its end. Others write the journal.

    Run `generate` or `take_over` as a task. Whoever learns that the lease has ended sets
    `lease_end` and cancels that task, unless it `is_finishing` and so will find out by itself.

    Usage is counted by the owner under whose lease the response ends, for all of its tokens.
    """

    def __init__(self, shared: OwnerServices, lease: Lease, journal: Journal | None = None) -> None:
        self.lease = lease
        self.journal = journal or Journal()
        self.lease_end = LeaseEnd.PASSED_ON  # unless something else is known by the end
        self.is_finishing = False
        self._ending = "ok"
        self._shared = shared
        self._store = shared.store

    async def generate(self, running: Running, first_body: bytes) -> None:
        """It ends the call, whatever happens."""
        try:
            try:
                outcome = await self._read_all(running)
            except Exception as cause:
                error = _as_failure(cause)
                self._ending = error.code or "internal"
                outcome = self._failure(first_body, error)
            running.generation.close()
            # Its client may read the end, and send another request, before `_finish` returns.
            running.call.ticket.close_for_tenant()
            await self._finish(outcome, first_body)
        finally:
            if self.lease_end is LeaseEnd.PASSED_ON:
                running.call.end("handed_over", is_billed=False)
            elif self.lease_end is LeaseEnd.WITHDRAWN:
                running.call.end("cancelled")
            else:
                running.call.end(self._ending)

    async def take_over(self) -> None:
        job = await self._until_stored(lambda: self._store.load(self.lease))
        if job is None:
            return
        self.journal = Journal(job.num_events, job.num_bytes)
        try:
            running = await self._resume_patiently(job)
        except Exception as cause:
            error = _as_failure(cause)
            if error.status in _BUSY:
                await self._until_stored(lambda: self._store.release([self.lease], _BUSY_RETRY_S))
            else:
                log.warning("%s cannot be continued: %s", self.lease.response_id, error.code)
                await self._finish(self._failure(job.body, error), job.body)
            return
        log.info("took over %s at event %d", self.lease.response_id, job.num_events)
        await self.generate(running, job.body)

    async def _read_all(self, running: Running) -> Outcome:
        events = TrackedEvents(running.generation, running.formatter, running.start)
        with store_errors():
            async for batch in events.batches():
                self.journal.add(batch.events, batch.pieces, events.position)
                self._store.check_size(self.journal.num_bytes)
                await self.journal.wait_for_room()
            outcome = outcome_of(running.formatter.whole())
            self._store.check_size(self.journal.num_bytes + outcome.num_bytes)
        return outcome

    def _failure(self, first_body: bytes, error: ApiError) -> Outcome:
        self.journal.add_events([error_event(error, self.journal.num_events)])
        return failure_of(first_body, error)

    async def _finish(self, outcome: Outcome, first_body: bytes) -> None:
        self.is_finishing = True
        last = self.journal.unwritten()

        async def attempt() -> LeaseEnd:
            try:
                return await self._store.finish(self.lease, last, outcome)
            except FullError as error:
                if not self._store.settings.is_private:
                    raise  # the operator can make room
                self._ending = "store_full"
                failure = failure_of(first_body, as_api_error(error))
                return await self._store.abort(self.lease, failure)

        self.lease_end = await self._until_stored(attempt) or LeaseEnd.PASSED_ON

    async def _until_stored(self, attempt: Callable[[], Awaitable[Result]]) -> Result | None:
        """Waits out an outage. A draining router does not: it gives None, and the lease lapses."""
        while True:
            try:
                return await attempt()
            except StoreError:
                if self._shared.services.admission.state is State.DRAINING:
                    return None
            await asyncio.sleep(_RETRY_S)

    async def _resume_patiently(self, job: Job) -> Running:
        """Raises ApiError."""
        if self.lease.num_takeovers > MAX_TAKEOVERS:
            message = (
                f"{self.lease.num_takeovers} routers in a row ended while they had this response"
            )
            raise ApiError(500, message, code="router_crash")
        earlier = await asyncio.to_thread(EarlierWork.of, job)
        REQUEST_ID.set(earlier.request.request_id)
        waited_s = 0.0
        while True:
            try:
                return await self._resume(job.tenant, earlier)
            except ApiError as error:
                if error.status not in _MISSING or waited_s >= self._shared.worker_timeout_s:
                    raise
            pause_s = min(max(waited_s, _RETRY_S), _MAX_PAUSE_S)
            await asyncio.sleep(pause_s)
            waited_s += pause_s

    async def _resume(self, tenant_name: str, earlier: EarlierWork) -> Running:
        services = self._shared.services
        tenant = services.tenants.named(tenant_name)
        if tenant is None:
            raise ApiError(404, "the response's tenant no longer exists", code="tenant_not_found")
        call = Call(services, self._shared.dialect, earlier.request.request_id, {})
        with contextlib.ExitStack() as ends_on_error:
            ends_on_error.enter_context(call)
            call.enter(tenant, is_takeover=True)
            try:
                return await self._start(call, earlier)
            except asyncio.CancelledError:  # which is no failure
                ends_on_error.pop_all()
                call.end("handed_over", is_billed=False)
                raise

    async def _start(self, call: Call, earlier: EarlierWork) -> Running:
        request = earlier.request
        call.ticket.count_body_bytes(len(request.body))
        call.body_digest = request.resolved.body_digest
        call.cursor = Cursor(request.resolved, earlier.position)
        spec = await self._shared.services.bodies.run(call.body_to_spec, request.body)
        if call.needs_grammar_check(spec):
            spec = await with_checked_grammar(spec, call.target.pool.checker)
        call.resolved(spec)
        spec = dataclasses.replace(spec, is_resumable=True)
        # The workers say which of them has the KV. The store has the tokens with their logprobs.
        outputs = {
            index: dataclasses.replace(recalled, tokens=earlier.tokens)
            for index, recalled in (await call.recall(spec)).items()
        }
        generation, formatter = call.start(spec, outputs)
        return Running(call, generation, formatter, earlier.position)


def _as_failure(error: Exception) -> ApiError:
    if isinstance(error, ApiError):
        return error
    log.error("a background response has failed", exc_info=error)
    return ApiError(500, "the router failed on this response; its log has the cause")
