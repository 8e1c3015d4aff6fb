"""Errors in OpenAI's shape."""

import random
from typing import Any

from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import JSONResponse, Response

_TYPES = {401: "authentication_error", 404: "not_found_error", 429: "rate_limit_error"}
_HEADERS = {
    401: {"WWW-Authenticate": "Bearer"},
    # On a new connection, the retry may reach another router.
    503: {"Connection": "close"},
}


class ApiError(Exception):
    def __init__(
        self, status: int, message: str, *, param: str | None = None, code: str | None = None
    ) -> None:
        super().__init__(message)
        self.status = status
        self.param = param
        self.code = code

    def body(self) -> dict[str, Any]:
        fallback = "server_error" if self.status >= 500 else "invalid_request_error"
        kind = _TYPES.get(self.status, fallback)
        fields = {"message": str(self), "type": kind, "param": self.param, "code": self.code}
        return {"error": fields}

    def response(self) -> Response:
        headers = dict(_HEADERS.get(self.status, {}))
        if self.code == "worker_crash":  # OpenAI's clients retry a 500, and would crash more
            headers["X-Should-Retry"] = "false"
        elif self.status in (429, 503):  # they obey this exactly, in place of their own jitter
            headers["Retry-After"] = str(random.randint(1, 4))
        return JSONResponse(self.body(), self.status, headers)


def bad_request(param: str | None, message: str, code: str | None = None) -> ApiError:
    return ApiError(400, message, param=param, code=code)


def too_long(param: str, cause: str) -> ApiError:
    # LangChain looks for the first words, and LiteLLM for the code.
    return bad_request(param, f"the prompt is too long: {cause}", "context_length_exceeded")


def overloaded(reason: str) -> ApiError:
    return ApiError(429, f"the server is overloaded: {reason}", code="overloaded")


def client_left() -> ApiError:
    """Nobody reads this reply. The status is the one that nginx logs for it."""
    return ApiError(499, "the client closed the connection")


async def respond_to_error(_: Request, error: Exception) -> Response:
    if isinstance(error, ApiError):
        return error.response()
    if isinstance(error, HTTPException):
        response = ApiError(error.status_code, error.detail).response()
        response.headers.update(error.headers or {})
        return response
    return ApiError(500, "the router failed on this request; its log has the cause").response()


HANDLERS: dict[Any, Any] = dict.fromkeys((ApiError, HTTPException, Exception), respond_to_error)
