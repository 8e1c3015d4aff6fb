"""The handler of every route that generates, whatever its dialect."""

import dataclasses
from dataclasses import dataclass
from typing import Any

from starlette.requests import Request
from starlette.responses import Response

from kvbaton.net.request_id import REQUEST_ID
from kvbaton_router.api.auth import require_tenant
from kvbaton_router.api.body.parsing import decode
from kvbaton_router.api.body.reading import read_body, while_connected
from kvbaton_router.api.call import Call, Services
from kvbaton_router.api.dialects.interface import Dialect
from kvbaton_router.api.errors import bad_request
from kvbaton_router.api.resuming.cursor import digest_of_body
from kvbaton_router.api.resuming.event_ids import (
    CURSOR_HEADER,
    MAX_CHOICES,
    RESUMABLE_HEADER,
    EventIds,
    read_cursor,
    wants_event_ids,
)
from kvbaton_router.api.resuming.events import TrackedEvents
from kvbaton_router.api.routes.reply import BeforeEnd, Reply
from kvbaton_router.api.spec.enforcement import with_checked_grammar
from kvbaton_router.api.spec.types import GenerationSpec


@dataclass(frozen=True, kw_only=True)
class GenerateRoute:
    """Takes the requests of one dialect from their first byte to the start of their reply.

    From then on, ending the call is the `Reply`'s duty.
    """

    dialect: Dialect[Any]
    services: Services

    async def handle(self, request: Request) -> Response:
        services = self.services
        with Call(services, self.dialect, REQUEST_ID.get(), request.headers) as call:
            tenant = require_tenant(request, services.tenants)
            call.enter(tenant)
            body = await read_body(request, call.ticket.count_body_bytes)
            if CURSOR_HEADER in request.headers:
                call.cursor = read_cursor(request.headers, tenant.name, services.cluster_tokens())
            if call.cursor or wants_event_ids(request.headers):
                call.body_digest = await services.bodies.process(request, self._digest, body)
            return await self.respond(request, call, body)

    def _digest(self, body: bytes) -> bytes:
        return digest_of_body(self.dialect.path, decode(body))

    async def respond(self, request: Request, call: Call, body: bytes) -> Response:
        spec = await self.services.bodies.process(request, call.body_to_spec, body)
        return await self.reply(request, call, spec)

    async def reply(
        self,
        request: Request,
        call: Call,
        spec: GenerationSpec,
        before_end: BeforeEnd | None = None,
    ) -> Reply:
        """Starts the generation of a spec from `call.to_spec`. Raises ApiError if it is refused."""
        spec = await self.checked(request, call, spec)
        events = None
        if call.cursor or (wants_event_ids(request.headers) and spec.reply.stream):
            ids = self._event_ids(call, spec)
            spec = dataclasses.replace(spec, is_resumable=True)
            earlier = await call.recall(spec) if call.cursor else {}
            generation, formatter = call.start(spec, earlier)
            start = call.cursor.position if call.cursor else None
            events = TrackedEvents(generation, formatter, start, ids.label)
        else:
            generation, formatter = call.start(spec)
        return Reply(
            generation,
            formatter,
            stream=spec.reply.stream,
            error_body=self.dialect.error_body,
            on_status=call.observed.set_status,
            on_end=call.end,
            headers=call.ticket.headers() | ({RESUMABLE_HEADER.lower(): "true"} if events else {}),
            events=events,
            before_end=before_end,
        )

    async def checked(self, request: Request, call: Call, spec: GenerationSpec) -> GenerationSpec:
        """Returns the final spec. Raises ApiError if its grammar is refused, or the client left."""
        if not call.needs_grammar_check(spec):
            return spec
        return await while_connected(request, with_checked_grammar(spec, call.target.pool.checker))

    def _event_ids(self, call: Call, spec: GenerationSpec) -> EventIds:
        resolved = call.resolved(spec)
        if spec.num_choices > MAX_CHOICES:
            message = f"a resumable stream has at most {MAX_CHOICES} choices, over all its prompts"
            raise bad_request(spec.names.num_choices, message)
        return EventIds(resolved, call.ticket.tenant.name, self.services.cluster_tokens()[0])
