"""A tenant's limits on open requests and on tokens a minute, as one router enforces them."""

import math
import time
from dataclasses import dataclass

from kvbaton_router.tenants.file import Tenant

_MINUTE_S = 60
_REQUEST_HEADERS = ("x-ratelimit-limit-requests", "x-ratelimit-remaining-requests")
_TOKEN_HEADERS = (
    "x-ratelimit-limit-tokens",
    "x-ratelimit-remaining-tokens",
    "x-ratelimit-reset-tokens",
)
HEADERS = (*_REQUEST_HEADERS, *_TOKEN_HEADERS)


@dataclass(slots=True)
class Allowance:
    """One tenant's use of its limits. Those are the ones that its latest request came with.

    Tokens are a bucket that holds one minute's worth, and refills evenly. A request needs room for
    its prompt. Its output is charged as it comes, and may overdraw the bucket, so no stream is cut
    off: the tenant's next requests are refused until the debt is paid.
    """

    tenant: Tenant
    open_requests: int = 0
    body_bytes: int = 0  # of those requests
    reply_bytes: int = 0
    _used_tokens: float = 0.0
    _updated_at: float = 0.0

    def has_room_for_request(self) -> bool:
        limit = self.tenant.max_open_requests
        return limit is None or self.open_requests < limit

    def wait_for_tokens_s(self, num_tokens: int) -> float:
        """More tokens than the bucket holds need a full bucket."""
        limit = self.tenant.tokens_per_minute
        if limit is None:
            return 0.0
        missing = min(num_tokens, limit) - self._remaining_tokens(limit)
        return max(0.0, missing * _MINUTE_S / limit)

    def charge(self, num_tokens: int) -> None:
        if self.tenant.tokens_per_minute:
            self._refill(self.tenant.tokens_per_minute)
            self._used_tokens += num_tokens

    def headers(self) -> dict[str, str]:
        """Returns OpenAI's headers, for those limits that the tenant has."""
        headers: dict[str, str] = {}
        if limit := self.tenant.max_open_requests:
            remaining = max(0, limit - self.open_requests)
            headers.update(zip(_REQUEST_HEADERS, [str(limit), str(remaining)], strict=True))
        if limit := self.tenant.tokens_per_minute:
            remaining = max(0, int(self._remaining_tokens(limit)))
            reset = f"{math.ceil(self.wait_for_tokens_s(limit))}s"
            headers.update(zip(_TOKEN_HEADERS, [str(limit), str(remaining), reset], strict=True))
        return headers

    def _remaining_tokens(self, limit: int) -> float:
        self._refill(limit)
        return limit - self._used_tokens

    def _refill(self, limit: int) -> None:
        now = time.monotonic()
        refilled = (now - self._updated_at) * limit / _MINUTE_S
        self._used_tokens = max(0.0, self._used_tokens - refilled)
        self._updated_at = now
