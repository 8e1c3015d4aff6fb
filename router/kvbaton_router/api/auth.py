"""Bearer tokens."""

from collections.abc import Sequence

from starlette.requests import Request

from kvbaton.net.auth import bearer_of, has_bearer
from kvbaton_router.api.errors import ApiError
from kvbaton_router.tenants.directory import Tenants
from kvbaton_router.tenants.file import Tenant


def require_tenant(request: Request, tenants: Tenants) -> Tenant:
    """Raises ApiError unless the request bears a valid API key, or none is needed."""
    tenant = tenants.find(bearer_of(request))
    if tenant is None:
        raise _unauthorized("API key")
    return tenant


def require_cluster_token(request: Request, tokens: Sequence[str]) -> None:
    if not has_bearer(request, tokens):
        raise _unauthorized("cluster token")


def _unauthorized(what: str) -> ApiError:
    return ApiError(401, f"send the {what} as a bearer token", code="invalid_api_key")
