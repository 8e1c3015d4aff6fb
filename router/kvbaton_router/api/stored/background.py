"""The background responses of one router: those that it starts, and those that it takes over."""

import asyncio
import contextlib
import dataclasses
import logging
from collections import deque
from collections.abc import Coroutine, Mapping, Sequence
from typing import Any

import msgspec

from kvbaton.protocol.lifecycle import State
from kvbaton_router.api.call import Call
from kvbaton_router.api.resuming.cursor import Position
from kvbaton_router.api.spec.types import GenerationSpec
from kvbaton_router.api.stored.endings import opening_events
from kvbaton_router.api.stored.errors import as_api_error
from kvbaton_router.api.stored.journal import Journal, StoredRequest
from kvbaton_router.api.stored.owner import Owner, OwnerServices, Running
from kvbaton_router.store.errors import FullError, StoreError, UnavailableError
from kvbaton_router.store.types import Batch, Lease, NewResponse

log = logging.getLogger(__name__)

_WRITE_PERIOD_S = 0.2
_RENEWAL_PERIOD_S = 1.0  # for responses that have nothing to write
_MAX_WRITE_BYTES = 8 << 20  # of the batches in one transaction
_HANDOVER_TIMEOUT_S = 3.0  # by then the leases have nearly lapsed anyway
_CLAIM_PERIOD_S = 0.25
_CLAIMS_AT_ONCE = 32
_MAX_UNACKNOWLEDGED = 1024


class Background:
    """Keeps an `Owner` for each lease that this router holds. Keep `run` running.

    One transaction, a few times a second, writes the events of them all and renews their leases.
    Its result is also how a cancellation or a deletion on another router arrives here. Once the
    router drains, every response is handed over to the others at once.
    """

    def __init__(self, shared: OwnerServices) -> None:
        self.owners: dict[Owner, asyncio.Task[None]] = {}
        self.num_takeovers = 0
        self._shared = shared
        self._store = shared.store
        self._admission = shared.services.admission
        self._writing = asyncio.Lock()
        # The tenants and ids of responses that were refused, and that may be stored all the same.
        self._unacknowledged: deque[tuple[str, str]] = deque(maxlen=_MAX_UNACKNOWLEDGED)

    async def start(self, call: Call, spec: GenerationSpec, new: NewResponse, body: bytes) -> bytes:
        """Returns the response as it begins, once it is stored. From then on it owns the call.

        `body` is the expanded request that gave the spec. Raises ApiError.
        """
        request = StoredRequest(body, call.resolved(spec), call.observed.id)
        generation, formatter = call.start(dataclasses.replace(spec, is_resumable=True))
        whole = formatter.whole()
        del whole["usage"], whole["system_fingerprint"]
        first_body = msgspec.json.encode(whole)
        model = call.target.pool.model.name
        encoded = msgspec.msgpack.encode(request)
        journal = Journal(num_bytes=new.num_bytes + len(encoded) + len(first_body))
        # These are stored with it, so that its stream has a beginning however soon it ends.
        opening = opening_events(first_body)
        position = Position.at_start(1)
        position.num_events = len(opening)
        journal.add(opening, [], position)
        first_batches = journal.unwritten()
        try:
            lease = await self._store.create_job(new, model, encoded, first_body, first_batches)
        except StoreError as error:
            if isinstance(error, UnavailableError):
                self._unacknowledged.append((new.tenant, new.id))
            raise as_api_error(error) from None
        journal.mark_written(first_batches)
        call.observed.set_status(200)
        owner = Owner(self._shared, lease, journal)
        running = Running(call, generation, formatter, position)
        self._spawn(owner, owner.generate(running, first_body))
        return first_body

    async def run(self) -> None:
        try:
            async with asyncio.TaskGroup() as tasks:
                tasks.create_task(self._keep_writing())
                tasks.create_task(self._keep_claiming())
        finally:
            for task in self.owners.values():
                task.cancel()

    def _spawn(self, owner: Owner, work: Coroutine[Any, Any, None]) -> None:
        self.owners[owner] = task = asyncio.create_task(work)
        task.add_done_callback(lambda _: self.owners.pop(owner))

    async def _keep_writing(self) -> None:
        loop = asyncio.get_running_loop()
        renewed_at = loop.time()
        while True:
            await asyncio.sleep(_WRITE_PERIOD_S)
            if self._admission.state is State.DRAINING:
                await self.hand_over()
                continue
            renews_all = loop.time() - renewed_at >= _RENEWAL_PERIOD_S
            if renews_all:
                renewed_at = loop.time()
            try:
                async with self._writing:
                    await self._write(list(self.owners), renews_all=renews_all)
            except StoreError as error:
                await self._on_failed_write(error)

    async def _on_failed_write(self, error: StoreError) -> None:
        if self.owners and isinstance(error, FullError) and self._store.settings.is_private:
            # Only responses in progress are left in it, so waiting would free nothing.
            largest = max(self.owners, key=lambda owner: owner.journal.num_bytes)
            largest.journal.refuse_more(error)
        # A database that is too full or too slow for events may still renew leases.
        with contextlib.suppress(StoreError):
            await self._append({owner: [] for owner in self.owners})

    async def _write(self, owners: Sequence[Owner], *, renews_all: bool) -> None:
        """Raises StoreError. An owner that is finishing writes its last batches by itself."""
        chosen: dict[Owner, list[Batch]] = {}
        num_bytes = 0
        for owner in owners:
            is_skipped = owner.is_finishing or num_bytes > _MAX_WRITE_BYTES
            batches = [] if is_skipped else owner.journal.unwritten()
            num_bytes += sum(batch.num_bytes for batch in batches)
            if batches or renews_all:
                chosen[owner] = batches
            if batches:  # it goes last, so that the others have their turn if not all fit
                self.owners[owner] = self.owners.pop(owner)
        if chosen:
            await self._append(chosen)

    async def _append(self, chosen: Mapping[Owner, Sequence[Batch]]) -> None:
        """Renews their leases, and stops those whose lease has ended. Raises StoreError."""
        ended = await self._store.append({owner.lease: each for owner, each in chosen.items()})
        for owner, batches in chosen.items():
            if owner.lease not in ended:
                owner.journal.mark_written(batches)
            elif not owner.is_finishing and owner in self.owners:
                owner.lease_end = ended[owner.lease]
                self.owners[owner].cancel()

    async def notice_withdrawal(self, response_id: str) -> None:
        """Stops a cancelled or deleted response now, if this router owns it.

        Its client's next request then has its room. If the store fails, a later write stops it.
        """
        tasks = {
            owner: task
            for owner, task in self.owners.items()
            if owner.lease.response_id == response_id
        }
        if not tasks:
            return
        with contextlib.suppress(StoreError):
            await self._append({owner: [] for owner in tasks})
        if stopping := [task for task in tasks.values() if task.cancelling()]:
            await asyncio.wait(stopping)

    async def hand_over(self) -> None:
        """If the store fails, the leases lapse instead, and what was not written is made again."""
        async with self._writing:
            await self._hand_over()

    async def _hand_over(self) -> None:
        owners = [owner for owner in self.owners if not owner.is_finishing]
        if not owners:
            return
        log.info("handing over %d background responses", len(owners))
        with contextlib.suppress(StoreError, TimeoutError):
            async with asyncio.timeout(_HANDOVER_TIMEOUT_S):
                await self._write(owners, renews_all=True)
                await self._store.release([owner.lease for owner in owners], 0.0)
        for owner in owners:
            if not owner.is_finishing and owner in self.owners:
                self.owners[owner].cancel()

    async def _keep_claiming(self) -> None:
        while True:
            try:
                await self._delete_unacknowledged()
                leases = await self._claim()
            except StoreError:
                # An outage lets every lease lapse. Their owners get the time to renew them first.
                await self._wait_for_store()
                await asyncio.sleep(self._store.lease_s)
                continue
            for lease in leases:
                owner = Owner(self._shared, lease)
                self._spawn(owner, owner.take_over())
            self.num_takeovers += len(leases)
            await asyncio.sleep(_CLAIM_PERIOD_S)

    async def _wait_for_store(self) -> None:
        while True:
            with contextlib.suppress(StoreError):
                await self._delete_unacknowledged()
                return await self._store.ping()
            await asyncio.sleep(_RENEWAL_PERIOD_S)

    async def _claim(self) -> list[Lease]:
        if self._admission.why_unready():
            return []
        pools = self._shared.services.catalog.pools
        models = [pool.model.name for pool in pools if pool.worker_max_lens()]
        held = {owner.lease.response_id for owner in self.owners}
        return await self._store.claim(models, _CLAIMS_AT_ONCE, held)

    async def _delete_unacknowledged(self) -> None:
        """Their clients have had an error, so no router should run them."""
        while self._unacknowledged:
            first = self._unacknowledged[0]
            await self._store.delete(*first)
            with contextlib.suppress(ValueError):  # newer ones have pushed it out
                self._unacknowledged.remove(first)
