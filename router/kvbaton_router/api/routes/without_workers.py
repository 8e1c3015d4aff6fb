"""What the routes have in common that the router answers by itself from a request's body."""

from collections.abc import Callable

import msgspec
from starlette.requests import Request
from starlette.responses import Response

from kvbaton_router.api.auth import require_tenant
from kvbaton_router.api.body.reading import read_body
from kvbaton_router.api.call import Services
from kvbaton_router.api_types.fields import Json
from kvbaton_router.tenants.file import Tenant


async def respond_without_workers(
    request: Request, services: Services, answer: Callable[[bytes, Tenant], Json]
) -> Response:
    """Admits the request, and gives `answer` its body and tenant on any thread. Raises ApiError."""
    tenant = require_tenant(request, services.tenants)

    def encoded_answer(body: bytes) -> bytes:
        return msgspec.json.encode(answer(body, tenant))

    ticket = services.admission.enter_without_workers(tenant)
    try:
        body = await read_body(request, ticket.count_body_bytes)
        reply = await services.bodies.process(request, encoded_answer, body)
        return Response(reply, media_type="application/json")
    finally:
        ticket.leave()
