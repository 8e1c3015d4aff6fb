"""What the routes have in common that the router answers by itself from a request's body."""

from collections.abc import Callable

import msgspec
from starlette.requests import Request
from starlette.responses import Response

from kvbaton_router.api.admission import Admission
from kvbaton_router.api.body.queue import BodyQueue
from kvbaton_router.api.body.reading import read_body
from kvbaton_router.api_types.fields import Json
from kvbaton_router.tenants.file import Tenant


async def respond_without_workers(
    request: Request,
    tenant: Tenant,
    admission: Admission,
    bodies: BodyQueue,
    answer: Callable[[bytes], Json],
) -> Response:
    """Admits the request, and gives its body to `answer` on any thread. Raises ApiError."""

    def encoded_answer(body: bytes) -> bytes:
        return msgspec.json.encode(answer(body))

    ticket = admission.enter_without_workers(tenant)
    try:
        body = await read_body(request, ticket.count_body_bytes)
        reply = await bodies.process(request, encoded_answer, body)
        return Response(reply, media_type="application/json")
    finally:
        ticket.leave()
