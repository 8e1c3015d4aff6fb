"""Bearer tokens."""

from collections.abc import Sequence

from starlette.requests import Request

from kvbaton.net.auth import has_bearer
from kvbaton_router.api.errors import ApiError


def require_bearer(request: Request, secrets: Sequence[str], name: str) -> None:
    """Raises ApiError unless the request bears one of the secrets, or there are none."""
    if secrets and not has_bearer(request, secrets):
        raise ApiError(401, f"send the {name} as a bearer token", code="invalid_api_key")
