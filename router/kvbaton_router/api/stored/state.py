"""All that a router with a store has beyond one without."""

import asyncio

from kvbaton_router.api.stored.background import Background
from kvbaton_router.api.stored.followers import Followers
from kvbaton_router.api.stored.owner import OwnerServices
from kvbaton_router.api.stored.sending import HeldBytes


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
        """Hands the responses over and ends their streams. Keep `run` running while `is_busy`."""
        await self.background.hand_over()
        self.followers.stop()

    async def run(self) -> None:
        try:
            async with asyncio.TaskGroup() as tasks:
                for part in (self.store, self.background, self.followers):
                    tasks.create_task(part.run())
        finally:
            self.store.database.close()
