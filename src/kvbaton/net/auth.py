"""The cluster token, and bearer tokens."""

import hmac
from collections.abc import Callable, Sequence

from starlette.requests import Request

MAX_TOKENS = 4
# The cluster tokens that are valid now: more than one while an operator rotates them.
Tokens = Callable[[], Sequence[str]]


def bearer_of(request: Request) -> bytes | None:
    scheme, _, given = request.headers.get("authorization", "").partition(" ")
    # Starlette decodes headers as Latin-1, so this gives back the bytes that were sent.
    return given.encode("latin-1").strip() if scheme.lower() == "bearer" else None


def has_bearer(request: Request, secrets: Sequence[str]) -> bool:
    """Whether the request's bearer token is one of `secrets`, compared in constant time."""
    sent = bearer_of(request)
    return sent is not None and any(hmac.compare_digest(sent, each.encode()) for each in secrets)
