"""Errors in Anthropic's format."""

from kvbaton.net.request_id import REQUEST_ID
from kvbaton_router.api.errors import ApiError
from kvbaton_router.api_types.fields import Json

_TYPES = {
    401: "authentication_error",
    404: "not_found_error",
    408: "timeout_error",
    413: "request_too_large",
    429: "rate_limit_error",
    503: "overloaded_error",  # the type that clients retry, even in the middle of a stream
}
# The SDKs' tool runners ask the server to hold the conversation. On this code, they send it all.
_NO_THREADS = "thread_unsupported_request"


def error_body(error: ApiError) -> Json:
    """It is also the data of a stream's error event. `code` is as in the other dialects."""
    fallback = "api_error" if error.status >= 500 else "invalid_request_error"
    message = str(error)
    if error.code == "context_length_exceeded":  # some clients want "prompt is too long" first
        message = message.removeprefix("the ")
    kind = _TYPES.get(error.status, fallback)
    detail: Json = {"type": kind, "message": message, "code": error.code}
    if error.code:  # Anthropic's SDKs look for it here
        detail["details"] = {"error_code": _NO_THREADS if error.param == "thread" else error.code}
    return {"type": "error", "error": detail, "request_id": REQUEST_ID.get()}
