"""Gives each HTTP request an id, for the response's headers and for the log."""

import secrets
from contextvars import ContextVar

from starlette.types import ASGIApp, Message, Receive, Scope, Send

REQUEST_ID: ContextVar[str] = ContextVar("request_id", default="")


def with_request_ids(app: ASGIApp) -> ASGIApp:
    """Sets REQUEST_ID and x-request-id.

    A client's own id is not used, since it could forge lines of the log.
    """

    async def identified(scope: Scope, receive: Receive, send: Send) -> None:
        request_id = f"req_{secrets.token_hex(12)}"
        # It is never reset, so that the server's report of an exception has it too.
        REQUEST_ID.set(request_id)

        async def send_with_id(message: Message) -> None:
            if message["type"] == "http.response.start":
                header = (b"x-request-id", request_id.encode())
                message["headers"] = [*message.get("headers", ()), header]
            await send(message)

        await app(scope, receive, send_with_id)

    return identified
