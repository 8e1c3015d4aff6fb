"""All that a spec depends on besides its request: the model, the fleet, the clock and chance."""

import secrets
import time
from dataclasses import dataclass, field

from kvbaton.protocol.record import Adapter
from kvbaton_router.api.spec.types import Scheduling
from kvbaton_router.served import ServedModel


@dataclass(frozen=True, kw_only=True)
class RequestContext:
    """The same request in the same context gives the same spec."""

    model: ServedModel
    model_name: str  # the one that the reply carries, which may be an adapter's
    adapter: Adapter | None = None
    scheduling: Scheduling = field(default_factory=Scheduling)
    cache_namespace: str | None = None  # the tenant's, if the router has tenants
    worker_max_lens: tuple[int, ...]  # the lengths up to which ready workers take sequences
    request_id: str
    spec_id: str = field(default_factory=lambda: secrets.token_hex(16))
    now: float = field(default_factory=time.time)
    # For a request that gives no seed.
    random_seed: int = field(default_factory=lambda: secrets.randbits(64))

    @property
    def max_len(self) -> int:
        """The longest sequence that the model allows and that some worker can hold."""
        return min(self.model.max_model_len, max(self.worker_max_lens))
