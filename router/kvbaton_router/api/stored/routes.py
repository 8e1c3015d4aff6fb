"""The routes under /v1/responses/{id}.

They need no worker, and do not count as open requests: a tenant whose background responses have
reached its limit must still be able to read and to cancel them.
"""

import contextlib
from collections import Counter
from collections.abc import AsyncGenerator, Iterator
from functools import partial
from typing import Any, Literal, TypeVar

from pydantic import BaseModel, Field, ValidationError
from starlette.requests import Request
from starlette.responses import JSONResponse, Response

from kvbaton_router.api.auth import require_tenant
from kvbaton_router.api.body.parsing import describe_invalid
from kvbaton_router.api.call import Services
from kvbaton_router.api.dialects.responses import described
from kvbaton_router.api.dialects.responses.dialect import ResponsesDialect
from kvbaton_router.api.errors import ApiError, bad_request, overloaded
from kvbaton_router.api.routes.openapi import Route
from kvbaton_router.api.stored.endings import body_of
from kvbaton_router.api.stored.errors import is_response_id, not_found, store_errors
from kvbaton_router.api.stored.items import as_array, list_page
from kvbaton_router.api.stored.sending import PART_BYTES, HeldBytes, PacedReply, in_parts
from kvbaton_router.api.stored.state import ResponseState
from kvbaton_router.api.stored.unexpanded import ResponsesRequest

Query = TypeVar("Query", bound=BaseModel)

_MAX_WAITING = 256  # of one tenant's requests, so that they cannot fill the store's queues


class RetrieveQuery(BaseModel):
    stream: bool = False
    starting_after: int = Field(default=-1, ge=-1, lt=2**63)


class ItemsQuery(BaseModel):
    limit: int = Field(default=20, ge=1, le=100)
    order: Literal["asc", "desc"] = "desc"
    after: str | None = None


def _described(summary: str, reply: type[BaseModel], **details: Any) -> Route:
    return Route(summary, reply, error_statuses=(400, 401, 404, 429, 503), **details)


DESCRIBED_ROUTES = {
    ("post", ResponsesDialect.path): Route(
        ResponsesDialect.summary,
        described.Response,
        ResponsesRequest,
        events_summary=ResponsesDialect.events_summary,
    ),
    ("get", "/v1/responses/{response_id}"): _described(
        "Retrieve a stored response",
        described.Response,
        query=RetrieveQuery,
        events_summary="with `stream`, the events of a background response",
    ),
    ("delete", "/v1/responses/{response_id}"): _described(
        "Delete a stored response", described.DeletedResponse
    ),
    ("post", "/v1/responses/{response_id}/cancel"): _described(
        "Cancel a background response", described.Response
    ),
    ("get", "/v1/responses/{response_id}/input_items"): _described(
        "List the input of a stored response", described.InputItems, query=ItemsQuery
    ),
}


class StoredRoutes:
    """Each handler raises ApiError. Another tenant's response is not found, like an unknown one."""

    def __init__(self, services: Services, state: ResponseState | None) -> None:
        """`state` is None if the router has no store."""
        self._services = services
        self._state = state
        self._num_waiting: Counter[str] = Counter()  # by tenant

    async def retrieve(self, request: Request, response_id: str) -> Response:
        with self._entered(request, response_id) as (state, tenant):
            query = _read_query(request, RetrieveQuery)
            stored = await state.store.get(tenant, response_id)
        if stored is None:
            raise not_found("response", response_id)
        if not query.stream:
            return _json(state.held, tenant, body_of(stored))
        if not stored.is_background:
            raise bad_request("stream", "only a background response can be streamed again")
        state.followers.check_room(tenant)
        return state.followers.reply(tenant, response_id, query.starting_after + 1, {})

    async def delete(self, request: Request, response_id: str) -> Response:
        with self._entered(request, response_id) as (state, tenant):
            if not await state.store.delete(tenant, response_id):
                raise not_found("response", response_id)
            await state.background.notice_withdrawal(response_id)
        return JSONResponse({"id": response_id, "object": "response", "deleted": True})

    async def cancel(self, request: Request, response_id: str) -> Response:
        """A response that has ended stays as it is, so a late cancellation is no error."""
        with self._entered(request, response_id) as (state, tenant):
            stored = await state.store.cancel(tenant, response_id)
            if stored is None:
                raise not_found("response", response_id)
            await state.background.notice_withdrawal(response_id)
        if not stored.is_background:
            raise bad_request(None, "only a background response can be cancelled")
        return _json(state.held, tenant, body_of(stored))

    async def input_items(self, request: Request, response_id: str) -> Response:
        with self._entered(request, response_id) as (state, tenant):
            query = _read_query(request, ItemsQuery)
            found = await state.store.conversation(tenant, response_id)
            if found is None:
                raise not_found("response", response_id)
            array = as_array(found.input)
            del found
            is_ascending = query.order == "asc"
            work = partial(
                list_page, after=query.after, limit=query.limit, is_ascending=is_ascending
            )
            state.held.check_room(tenant, array)
            with state.held.holding(tenant, array):
                page = await self._services.bodies.run(work, array)
        return _json(state.held, tenant, page)

    @contextlib.contextmanager
    def _entered(self, request: Request, response_id: str) -> Iterator[tuple[ResponseState, str]]:
        """Yields the state and the tenant's name. It turns StoreError into ApiError."""
        tenant = require_tenant(request, self._services.tenants).name
        if self._state is None:
            message = "this server stores no responses, since it was started without --store"
            raise ApiError(404, message, code="response_not_found")
        if not is_response_id(response_id):
            raise not_found("response", response_id)
        if self._num_waiting[tenant] >= _MAX_WAITING:
            raise overloaded(f"{_MAX_WAITING} requests of this tenant wait for the store")
        self._num_waiting[tenant] += 1
        try:
            with store_errors():
                yield self._state, tenant
        finally:
            self._num_waiting[tenant] -= 1


def _json(held: HeldBytes, tenant: str, body: bytes) -> Response:
    """Raises ApiError if the body is large and there is no room for it."""
    if len(body) <= PART_BYTES:
        return Response(body, media_type="application/json")

    async def parts() -> AsyncGenerator[bytes, None]:
        with held.holding(tenant, body):
            for part in in_parts(body):
                yield part

    held.check_room(tenant, body)
    headers = {"content-type": "application/json", "content-length": str(len(body))}
    return PacedReply(parts(), headers)


def _read_query(request: Request, query_type: type[Query]) -> Query:
    """Parameters that change nothing here, such as `include`, are ignored, as are empty ones."""
    given = {name: value for name, value in request.query_params.items() if value}
    try:
        return query_type.model_validate(given)
    except ValidationError as error:
        raise describe_invalid(error) from None
