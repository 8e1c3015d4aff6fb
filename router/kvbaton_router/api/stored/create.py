"""POST /v1/responses."""

import contextlib
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

import msgspec
from starlette.requests import Request
from starlette.responses import Response

from kvbaton_router.api.body.parsing import decode, validate
from kvbaton_router.api.call import Call
from kvbaton_router.api.dialects.interface import Formatter
from kvbaton_router.api.dialects.responses.formatter import ResponsesFormatter, response_id_of
from kvbaton_router.api.errors import ApiError, bad_request
from kvbaton_router.api.routes.generate import GenerateRoute
from kvbaton_router.api.spec.types import GenerationSpec
from kvbaton_router.api.stored.endings import outcome_of
from kvbaton_router.api.stored.errors import store_errors
from kvbaton_router.api.stored.state import ResponseState
from kvbaton_router.api.stored.turn import Turn, without_state
from kvbaton_router.api_types.fields import Json
from kvbaton_router.store.errors import OverQuotaError
from kvbaton_router.store.types import NewResponse

if TYPE_CHECKING:
    from kvbaton_router.store.store import Store


class _Prepared(NamedTuple):
    spec: GenerationSpec
    new: NewResponse | None  # if it is to be stored


class _Output(msgspec.Struct):
    output: msgspec.Raw


@dataclass(frozen=True, kw_only=True)
class CreateRoute(GenerateRoute):
    """Expands a request's references, and stores its response before the client hears of its end.

    A request with `store: false` and no reference never touches the database.
    """

    state: ResponseState | None  # None if the router has no store

    async def respond(self, request: Request, call: Call, body: bytes) -> Response:
        bodies = self.services.bodies
        if self.state is None:
            spec = await bodies.process(request, partial(self._to_stateless_spec, call), body)
            return await self.reply(request, call, spec)

        store = self.state.store
        turn, prepared = await bodies.process(request, partial(self._read, call), body)
        if prepared is None:
            with store_errors():
                await turn.look_up(store, call.ticket)
            body = turn.expanded()
            prepared = await bodies.process(request, partial(self._read_expanded, call, turn), body)
        spec, new = prepared
        if new is None:
            return await self.reply(request, call, spec)

        if store.settings.is_private and turn.is_stored_by_default and not turn.is_background:
            return await self.reply(request, call, spec, partial(_save_if_possible, store, new))
        with store_errors():
            store.check_size(new.num_bytes)
            if not call.cursor:
                store.check_quota(new.tenant)
            if not turn.is_background:
                await store.ping()  # so that nothing is generated in vain
                return await self.reply(request, call, spec, partial(_save, store, new))
        return await self._start_in_background(request, call, spec, new, body, turn.wants_stream)

    def _to_stateless_spec(self, call: Call, body: bytes) -> GenerationSpec:
        return call.to_spec(validate(without_state(decode(body)), self.dialect.request_type))

    def _read(self, call: Call, body: bytes) -> tuple[Turn, _Prepared | None]:
        turn = Turn(decode(body))
        return turn, None if turn.needs_expanding else self._prepare(call, turn, turn.fields)

    def _read_expanded(self, call: Call, turn: Turn, body: bytes) -> _Prepared:
        try:
            return self._prepare(call, turn, decode(body))
        except ApiError as error:
            raise turn.as_sent(error) from None

    def _prepare(self, call: Call, turn: Turn, fields: Json) -> _Prepared:
        spec = call.to_spec(validate(fields, self.dialect.request_type))
        if not turn.is_stored:
            return _Prepared(spec, None)
        return _Prepared(spec, turn.to_store(call.ticket.tenant.name, response_id_of(spec)))

    async def _start_in_background(
        self,
        request: Request,
        call: Call,
        spec: GenerationSpec,
        new: NewResponse,
        body: bytes,
        wants_stream: bool,
    ) -> Response:
        assert self.state is not None
        if call.cursor:
            message = "a background response is resumed by GET, with stream and starting_after"
            raise bad_request(None, message, "cursor_mismatch")
        spec = await self.checked(request, call, spec)
        first_body = await self.state.background.start(call, spec, new, body)
        # The call now belongs to the background, so nothing below may raise.
        headers = call.ticket.headers()
        if wants_stream:
            return self.state.followers.reply(new.tenant, new.id, 0, headers)
        return Response(first_body, media_type="application/json", headers=headers)


async def _save(store: "Store", new: NewResponse, formatter: Formatter) -> None:
    """A resumed stream has its first request's id, and may find that one's response stored."""
    outcome = outcome_of(formatter.whole())
    with store_errors():
        earlier_body = await store.save(new, outcome)
    if earlier_body and _output_of(earlier_body) != _output_of(outcome.body):
        message = "this response is stored already, with other tokens; retrieve it by its id"
        raise ApiError(500, message, code="stream_changed")


async def _save_if_possible(store: "Store", new: NewResponse, formatter: Formatter) -> None:
    """Nobody has asked for this store, so it must not fail a request. The reply tells the truth."""
    with contextlib.suppress(ApiError, OverQuotaError):
        store.check_quota(new.tenant)
        await _save(store, new, formatter)
        return
    assert isinstance(formatter, ResponsesFormatter)
    formatter.amend({"store": False})


def _output_of(body: bytes) -> bytes:
    return bytes(msgspec.json.decode(body, type=_Output).output)
