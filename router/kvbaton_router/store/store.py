"""The store, as the rest of the router uses it."""

import asyncio
import contextlib
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import TypeVar

from sqlalchemy import Connection

from kvbaton_router.store import jobs, removal, responses, usage
from kvbaton_router.store.database import Database, Lane
from kvbaton_router.store.errors import OverQuotaError, StoreError, TooLargeError
from kvbaton_router.store.settings import DAY_S, StoreSettings
from kvbaton_router.store.types import (
    Batch,
    Conversation,
    Job,
    Lease,
    LeaseEnd,
    NewResponse,
    Outcome,
    StoredResponse,
    Tail,
)

Result = TypeVar("Result")

_CHECK_PERIOD_S = 1.0
_SWEEP_PERIOD_S = 5.0


class Store:
    """Responses by their tenant and id. Keep `run` running, and use it only on the event loop.

    Each method is one transaction, returns once that is durable, and may raise StoreError. It waits
    a few seconds at most. After an error it is safe to call it again with the same arguments.
    `responses.py`, `jobs.py` and `removal.py` say what each does.
    """

    lease_s = jobs.LEASE_S

    def __init__(self, settings: StoreSettings) -> None:
        """It does not connect, so a router can start while its database is down."""
        self.settings = settings
        self.database = Database(settings)
        self.num_evicted = 0
        self._bytes_by_tenant: dict[str, int] = {}  # at the latest sweep

    async def run(self) -> None:
        """Watches the database, and removes what has expired."""
        loop = asyncio.get_running_loop()
        sweep_at = loop.time()
        while True:
            await self.database.check()
            if self.database.is_up and loop.time() >= sweep_at:
                with contextlib.suppress(StoreError):
                    await self.sweep()
                sweep_at = loop.time() + _SWEEP_PERIOD_S
            await asyncio.sleep(_CHECK_PERIOD_S)

    async def sweep(self) -> None:
        """It stops after a while, so that the quotas are up to date even behind a large backlog."""
        loop = asyncio.get_running_loop()
        deadline = loop.time() + _SWEEP_PERIOD_S
        while await self.database.run(Lane.UPKEEP, removal.remove_expired):
            if loop.time() > deadline:
                break
        if self.settings.max_tenant_bytes:
            measure = usage.bytes_by_tenant
            self._bytes_by_tenant = await self.database.run(Lane.UPKEEP, measure, writes=False)
        await self.database.run(Lane.UPKEEP, usage.merge)

    def check_quota(self, tenant: str) -> None:
        limit = self.settings.max_tenant_bytes
        if limit and self._bytes_by_tenant.get(tenant, 0) >= limit:
            raise OverQuotaError(
                f"the tenant {tenant!r} has stored its limit of {limit >> 20} MiB; delete some "
                "responses, or send store: false"
            )

    def check_size(self, num_bytes: int) -> None:
        limit = self.settings.response_limit_bytes
        if num_bytes > limit:
            raise TooLargeError(
                f"the response is too large to be stored: the limit is {limit / 2**20:.3g} MiB; "
                "ask for fewer tokens or logprobs, or send store: false"
            )

    async def ping(self) -> None:
        await self._read(lambda _: None)

    async def save(self, new: NewResponse, outcome: Outcome) -> bytes | None:
        """If the response was stored before, that version stays, and this returns its body."""
        num_bytes = new.num_bytes + outcome.num_bytes
        self.check_size(num_bytes)

        def work(db: Connection) -> bytes | None:
            if responses.add(db, new, outcome, self.settings.retention_s):
                return None
            earlier = responses.get(db, new.tenant, new.id)
            return earlier.body if earlier else None

        return await self._add(Lane.WRITE, num_bytes, work)

    async def get(self, tenant: str, response_id: str) -> StoredResponse | None:
        return await self._read(lambda db: responses.get(db, tenant, response_id))

    async def conversation(self, tenant: str, response_id: str) -> Conversation | None:
        return await self._read(lambda db: responses.conversation(db, tenant, response_id))

    async def find_items(self, tenant: str, ids: Collection[str]) -> dict[str, bytes]:
        return await self._read(lambda db: responses.find_items(db, tenant, ids))

    async def delete(self, tenant: str, response_id: str) -> bool:
        return await self._write(lambda db: removal.delete_response(db, tenant, response_id))

    # Background responses

    async def create_job(
        self, new: NewResponse, model: str, request: bytes, body: bytes, first: Sequence[Batch] = ()
    ) -> Lease:
        """The batches in `first` are stored with it, so that it never lacks its first events."""
        num_bytes = new.num_bytes + len(request) + len(body)
        num_bytes += sum(batch.num_bytes for batch in first)
        self.check_size(num_bytes)
        keep_s = max(self.settings.retention_s, DAY_S)  # it must not expire while it runs
        lease = Lease(new.id, jobs.FIRST_EPOCH)

        def work(db: Connection) -> None:
            jobs.create(db, new, model, request, body, keep_s)
            jobs.append(db, {lease: first})

        await self._add(Lane.WRITE, num_bytes, work)
        return lease

    async def append(self, pending: Mapping[Lease, Sequence[Batch]]) -> dict[Lease, LeaseEnd]:
        num_bytes = sum(batch.num_bytes for batches in pending.values() for batch in batches)
        return await self._add(Lane.LEASES, num_bytes, lambda db: jobs.append(db, pending))

    async def finish(self, lease: Lease, last: Sequence[Batch], outcome: Outcome) -> LeaseEnd:
        num_bytes = outcome.num_bytes + sum(batch.num_bytes for batch in last)
        keep_s = self.settings.retention_s
        return await self._add(
            Lane.WRITE, num_bytes, lambda db: jobs.finish(db, lease, last, outcome, keep_s)
        )

    async def abort(self, lease: Lease, outcome: Outcome) -> LeaseEnd:
        """Like `finish`, with nothing added. It works in a private store that is full."""
        keep_s = self.settings.retention_s
        return await self._write(lambda db: jobs.finish(db, lease, [], outcome, keep_s))

    async def cancel(self, tenant: str, response_id: str) -> StoredResponse | None:
        def work(db: Connection) -> StoredResponse | None:
            jobs.cancel(db, tenant, response_id, self.settings.retention_s)
            return responses.get(db, tenant, response_id)

        return await self._write(work)

    async def release(self, leases: Collection[Lease], delay_s: float = 0.0) -> None:
        await self.database.run(Lane.LEASES, lambda db: jobs.release(db, leases, delay_s))

    async def claim(
        self, models: Collection[str], limit: int, held: Collection[str] = ()
    ) -> list[Lease]:
        """It leaves alone the responses with the ids in `held`, whose leases the caller renews."""
        lapsed = await self._read(lambda db: jobs.lapsed(db, models, limit))
        ids = [response_id for response_id in lapsed if response_id not in held]
        return await self.database.run(Lane.LEASES, lambda db: jobs.claim(db, ids)) if ids else []

    async def load(self, lease: Lease) -> Job | None:
        return await self._read(lambda db: jobs.load(db, lease))

    async def read_tails(self, wanted: Sequence[tuple[str, int]]) -> list[Tail | None]:
        return await self._read(lambda db: jobs.read_tails(db, wanted))

    async def _read(self, work: Callable[[Connection], Result]) -> Result:
        return await self.database.run(Lane.READ, work, writes=False)

    async def _write(self, work: Callable[[Connection], Result]) -> Result:
        return await self.database.run(Lane.WRITE, work)

    async def _add(
        self, lane: Lane, num_bytes: int, work: Callable[[Connection], Result]
    ) -> Result:
        """Runs a write that takes about that much room."""
        capacity_bytes = self.settings.private_bytes if num_bytes else None

        def with_room(db: Connection) -> tuple[int, Result]:
            if capacity_bytes is None:
                return 0, work(db)
            num_evicted = removal.make_room(
                db, num_bytes, capacity_bytes, self.settings.retention_s
            )
            return num_evicted, work(db)

        num_evicted, result = await self.database.run(lane, with_room)
        self.num_evicted += num_evicted
        return result
