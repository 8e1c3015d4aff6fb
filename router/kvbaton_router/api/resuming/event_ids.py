"""A cursor as the `id:` of an event: its two parts in base64, and a signature of them."""

import base64
import hashlib
import hmac
from collections.abc import Mapping, Sequence

import msgspec

from kvbaton_router.api.errors import bad_request
from kvbaton_router.api.resuming.cursor import Cursor, Position, Resolved

RESUMABLE_HEADER = "Kvbaton-Resumable"
CURSOR_HEADER = "Last-Event-ID"
MAX_CHOICES = 256  # an id then stays under 3 KB, which proxies accept as a header

_SIGNATURE_BYTES = 15
_encode = msgspec.msgpack.Encoder().encode


def wants_event_ids(headers: Mapping[str, str]) -> bool:
    """Raises ApiError for a value that is neither true nor false."""
    value = headers.get(RESUMABLE_HEADER, "").strip().lower()
    if value not in ("", "true", "1", "false", "0"):
        raise bad_request(None, f"the header {RESUMABLE_HEADER} must be true or false")
    return value in ("true", "1")


class EventIds:
    """Writes the ids of one stream. Any router with the cluster token can check them."""

    def __init__(self, resolved: Resolved, tenant: str, cluster_token: str) -> None:
        self._head = _to_base64(_encode(resolved)) + b"."
        self._signed_head = _signer(tenant, cluster_token)
        self._signed_head.update(self._head)

    def label(self, event: bytes, position: Position) -> bytes:
        """Returns the event with its id. It runs for every token."""
        tail = _to_base64(_encode(position))
        signer = self._signed_head.copy()
        signer.update(tail)
        return b"id: %b%b.%b\n%b" % (self._head, tail, _to_base64(signer.digest()), event)


def read_cursor(
    headers: Mapping[str, str], tenant: str, cluster_tokens: Sequence[str]
) -> Cursor | None:
    """Returns None if the request resumes nothing. Raises ApiError if its id is not genuine."""
    event_id = headers.get(CURSOR_HEADER, "").strip().encode("latin-1")
    if not event_id:
        return None
    signed, _, signature = event_id.rpartition(b".")
    for token in cluster_tokens:
        signer = _signer(tenant, token)
        signer.update(signed)
        if hmac.compare_digest(signature, _to_base64(signer.digest())):
            return _decode(signed)
    message = f"{CURSOR_HEADER} is not the id of an event that this server sent to this tenant"
    raise bad_request(None, message, "invalid_cursor")


def _decode(signed: bytes) -> Cursor:
    try:
        head, tail = signed.split(b".")
        return Cursor(
            msgspec.msgpack.decode(_from_base64(head), type=Resolved),
            msgspec.msgpack.decode(_from_base64(tail), type=Position),
        )
    except ValueError:
        message = f"{CURSOR_HEADER} is from another release, and this router cannot read it"
        raise bad_request(None, message, "invalid_cursor") from None


def _signer(tenant: str, cluster_token: str) -> hashlib.blake2b:
    """Each tenant has a key of its own. A new format of ids needs a new number here."""
    key = hmac.digest(cluster_token.encode(), f"event ids 1 of {tenant}".encode(), "sha256")
    return hashlib.blake2b(key=key, digest_size=_SIGNATURE_BYTES)


def _to_base64(data: bytes) -> bytes:
    return base64.urlsafe_b64encode(data).rstrip(b"=")


def _from_base64(text: bytes) -> bytes:
    return base64.urlsafe_b64decode(text + b"=" * (-len(text) % 4))
