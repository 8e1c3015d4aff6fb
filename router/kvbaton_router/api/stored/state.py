"""All that a router with a store has beyond one without."""

import asyncio
import contextlib

from kvbaton_router.api.stored.background import Background
from kvbaton_router.api.stored.followers import Followers
from kvbaton_router.api.stored.owner import OwnerServices
from kvbaton_router.api.stored.sending import HeldBytes

_STOP_TIMEOUT_S = 1.0
_CHECK_PERIOD_S = 0.02


class ResponseState:
    """The store, the background responses that this router owns, and its followers."""

    def __init__(self, shared: OwnerServices) -> None:
        self.store = shared.store
        self.background = Background(shared)
        self.held = HeldBytes()
        self.followers = Followers(shared.store, shared.services.admission, self.held)

    @property
    def is_busy(self) -> bool:
        """A drain waits for this to be false."""
        return bool(self.background.owners) or self.followers.counts.total() > 0

    async def stop(self) -> None:
        """Ends a drain. The store must still be running."""
        await self.background.hand_over()
        self.followers.stop()
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_STOP_TIMEOUT_S):
                while self.is_busy:
                    await asyncio.sleep(_CHECK_PERIOD_S)

    async def run(self) -> None:
        try:
            async with asyncio.TaskGroup() as tasks:
                for part in (self.store, self.background, self.followers):
                    tasks.create_task(part.run())
        finally:
            self.store.database.close()
