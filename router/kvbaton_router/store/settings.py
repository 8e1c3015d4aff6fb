"""Where responses are stored, for how long, and how large they may be."""

from dataclasses import dataclass

from kvbaton_router.store.url import StoreUrl

DAY_S = 24 * 3600


@dataclass(frozen=True, kw_only=True)
class StoreSettings:
    url: StoreUrl
    retention_s: float = 30 * DAY_S  # from a response's end
    max_response_bytes: int = 64 << 20  # of its own input, its output and its events
    max_tenant_bytes: int | None = None
    # The size of the private store of `serve`, in which the oldest responses give way to new ones.
    # It is None for a store that the operator has named.
    private_bytes: int | None = None

    @property
    def is_private(self) -> bool:
        return self.private_bytes is not None

    @property
    def response_limit_bytes(self) -> int:
        """One response may not displace all others from a private store."""
        if self.private_bytes is None:
            return self.max_response_bytes
        return min(self.max_response_bytes, self.private_bytes // 4)
