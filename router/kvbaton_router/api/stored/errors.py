"""The errors of stateful Responses, as clients see them."""

import contextlib
import re
from collections.abc import Iterator

from kvbaton_router.api.errors import ApiError, bad_request
from kvbaton_router.store.errors import OverQuotaError, StoreError, TooLargeError

_RESPONSE_ID = re.compile(r"resp_[0-9a-f]{32}")
_MAX_QUOTED = 100


def as_api_error(error: StoreError) -> ApiError:
    if isinstance(error, TooLargeError):
        return bad_request(None, str(error), "response_too_large")
    if isinstance(error, OverQuotaError):
        refusal = ApiError(429, str(error), code="store_quota_exceeded")
        refusal.headers["X-Should-Retry"] = "false"
        return refusal
    return ApiError(503, str(error), code=f"store_{error.kind}")


@contextlib.contextmanager
def store_errors() -> Iterator[None]:
    """Turns StoreError into ApiError."""
    try:
        yield
    except StoreError as error:
        raise as_api_error(error) from None


def needs_store(param: str | None, what: str) -> ApiError:
    message = f"{what} is not supported by this server, which was started without --store"
    return bad_request(param, message, "unsupported_parameter")


def is_response_id(text: str) -> bool:
    """Any other text is never sent to the database."""
    return bool(_RESPONSE_ID.fullmatch(text))


def not_found(kind: str, given_id: str, param: str | None = None) -> ApiError:
    """`kind` is "response", "previous response" or "item". Another tenant's gets this too."""
    message = (
        f"the {kind} {given_id[:_MAX_QUOTED]!r} is not found; it may have expired or been deleted, "
        "or was never stored"
    )
    return ApiError(404, message, param=param, code=f"{kind.replace(' ', '_')}_not_found")
