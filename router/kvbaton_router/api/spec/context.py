"""All that a spec depends on besides its request: the model, the fleet, the clock and chance."""

import secrets
import time
from dataclasses import dataclass

from kvbaton_router.served import ServedModel


@dataclass(frozen=True, kw_only=True)
class RequestContext:
    """The same request in the same context gives the same spec.

    The one exception is a chat template that writes today's date into the prompt.
    """

    model: ServedModel
    worker_max_lens: tuple[int, ...]  # the lengths up to which ready workers take sequences
    request_id: str
    spec_id: str
    now: float
    random_seed: int  # for a request that gives no seed

    @classmethod
    def new(
        cls, model: ServedModel, worker_max_lens: tuple[int, ...], request_id: str
    ) -> "RequestContext":
        return cls(
            model=model,
            worker_max_lens=worker_max_lens,
            request_id=request_id,
            spec_id=secrets.token_hex(16),
            now=time.time(),
            random_seed=secrets.randbits(64),
        )
