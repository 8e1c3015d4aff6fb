"""Finds who sent a request, by its API key or the cluster token."""

from collections.abc import Sequence

from starlette.requests import Request

from kvbaton.net.auth import bearer_of, has_bearer
from kvbaton_router.api.errors import ApiError
from kvbaton_router.tenants.directory import Tenants
from kvbaton_router.tenants.file import Tenant


def require_tenant(request: Request, tenants: Tenants) -> Tenant:
    """Raises ApiError unless the request bears a valid API key, or none is needed.

    The key is a bearer token or, as Anthropic's clients send it, in X-Api-Key. Some clients fill
    the header that they do not use with a placeholder, so one valid key is enough. If both are
    valid, the bearer token counts.
    """
    tenant = tenants.find(bearer_of(request)) or tenants.find(_api_key_of(request))
    if tenant is None:
        raise _unauthorized("send the API key as a bearer token or in X-Api-Key")
    return tenant


def require_cluster_token(request: Request, tokens: Sequence[str]) -> None:
    if not has_bearer(request, tokens):
        raise _unauthorized("send the cluster token as a bearer token")


def _api_key_of(request: Request) -> bytes | None:
    # Starlette decodes headers as Latin-1, so this gives back the bytes that were sent.
    return request.headers.get("x-api-key", "").encode("latin-1").strip() or None


def _unauthorized(message: str) -> ApiError:
    return ApiError(401, message, code="invalid_api_key")
