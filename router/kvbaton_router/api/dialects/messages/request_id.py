"""The response header in which Anthropic's clients look for a request's id."""

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from kvbaton.net.request_id import REQUEST_ID

HEADER = "Request-Id"


def with_anthropic_request_id(app: ASGIApp) -> ASGIApp:
    """Repeats X-Request-Id as Request-Id, on the Messages API and to any of Anthropic's clients.

    It must run inside `with_request_ids`.
    """

    async def identified(scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_id(message: Message) -> None:
            if message["type"] == "http.response.start":
                header = (HEADER.lower().encode(), REQUEST_ID.get().encode())
                message["headers"] = [*message.get("headers", ()), header]
            await send(message)

        await app(scope, receive, send_with_id if _speaks_messages(scope) else send)

    return identified


def _speaks_messages(scope: Scope) -> bool:
    if "/v1/messages" in scope.get("path", ""):  # a root path may come before it
        return True
    return any(name == b"anthropic-version" for name, _ in scope.get("headers", ()))
