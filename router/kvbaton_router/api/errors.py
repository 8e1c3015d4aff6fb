"""The errors that clients see, and their HTTP responses."""

import random
from collections.abc import Callable
from typing import Any

from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import JSONResponse, Response

from kvbaton_router.api_types.fields import Json

_TYPES = {401: "authentication_error", 404: "not_found_error", 429: "rate_limit_error"}
_HEADERS = {
    401: {"WWW-Authenticate": "Bearer"},
    # On a new connection, the retry may reach another router.
    503: {"Connection": "close"},
}


class ApiError(Exception):
    """Why a request was refused or failed, in no dialect's format.

    `param` is the request's field that is at fault, and `code` names the cause for programs.
    """

    def __init__(
        self, status: int, message: str, *, param: str | None = None, code: str | None = None
    ) -> None:
        super().__init__(message)
        self.status = status
        self.param = param
        self.code = code
        self.headers: dict[str, str] = {}  # beyond those that its status implies


ErrorBody = Callable[[ApiError], Json]


def bad_request(param: str | None, message: str, code: str | None = None) -> ApiError:
    return ApiError(400, message, param=param, code=code)


def too_long(param: str, cause: str) -> ApiError:
    # LangChain looks for the first words, and LiteLLM for the code.
    return bad_request(param, f"the prompt is too long: {cause}", "context_length_exceeded")


def overloaded(reason: str) -> ApiError:
    return ApiError(429, f"the server is overloaded: {reason}", code="overloaded")


def unavailable(reason: str) -> ApiError:
    return ApiError(503, reason, code="unavailable")


def client_left() -> ApiError:
    """Nobody reads this reply. The status is the one that nginx logs for it."""
    return ApiError(499, "the client closed the connection")


def openai_error_body(error: ApiError) -> Json:
    """The routes that belong to no dialect use this format too."""
    fallback = "server_error" if error.status >= 500 else "invalid_request_error"
    kind = _TYPES.get(error.status, fallback)
    fields = {"message": str(error), "type": kind, "param": error.param, "code": error.code}
    return {"error": fields}


def error_response(error: Exception, body: ErrorBody = openai_error_body) -> Response:
    """The status and headers are the same in every dialect. An unexpected error gives a 500."""
    if isinstance(error, ApiError):
        return JSONResponse(body(error), error.status, _headers(error))
    if isinstance(error, HTTPException):
        response = error_response(ApiError(error.status_code, error.detail), body)
        response.headers.update(error.headers or {})
        return response
    internal = ApiError(500, "the router failed on this request; its log has the cause")
    return error_response(internal, body)


def _headers(error: ApiError) -> dict[str, str]:
    headers = dict(_HEADERS.get(error.status, {}))
    if error.code == "worker_crash":  # OpenAI's clients retry a 500, and would crash more workers
        headers["X-Should-Retry"] = "false"
    elif error.status in (429, 503):  # they obey this exactly, in place of their own jitter
        headers["Retry-After"] = str(random.randint(1, 4))
    return headers | error.headers


async def _respond_to_error(_: Request, error: Exception) -> Response:
    return error_response(error)


# An application's `exception_handlers`.
HANDLERS: dict[Any, Any] = dict.fromkeys((ApiError, HTTPException, Exception), _respond_to_error)
