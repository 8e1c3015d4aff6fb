"""Runs transactions on threads of their own, so that a database can delay only who needs it."""

import asyncio
import contextlib
import logging
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from enum import Enum, auto
from typing import Any, TypeVar
from weakref import WeakSet

from sqlalchemy import Connection, event
from sqlalchemy.exc import DBAPIError

from kvbaton_router.store import migrations
from kvbaton_router.store.engines import TIMEOUT_S, backend_for
from kvbaton_router.store.errors import (
    DATABASE_ERRORS,
    ERROR_KINDS,
    FullError,
    StoreError,
    UnavailableError,
)
from kvbaton_router.store.settings import StoreSettings

log = logging.getLogger(__name__)

Result = TypeVar("Result")

_MAX_PENDING = 1024  # in each lane
_LOG_PERIOD_S = 60.0
_FAILED = "the store's database is unavailable; the router's log has the cause"


class Lane(Enum):
    """Each has its own threads and queue, so that no crowd of clients can make a lease lapse."""

    READ = auto()
    WRITE = auto()
    LEASES = auto()
    UPKEEP = auto()


class _Attempt:
    """Lets the event loop interrupt a transaction, for as long as that has its connection."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.driver_connection: Any = None
        self.is_abandoned = False


class Database:
    """Connects when it is first used, migrates, and connects anew when a connection is lost.

    `run` returns or raises StoreError within TIMEOUT_S, whatever the database does. It may run
    its work twice, and work that timed out may have been committed. So all work is idempotent.

    Only the event loop may use it.
    """

    def __init__(self, settings: StoreSettings) -> None:
        self.is_up = True  # by the latest `check`
        self.error_counts = dict.fromkeys(ERROR_KINDS, 0)
        self._url = settings.url
        self._backend = backend = backend_for(settings)
        self._num_threads = dict.fromkeys(Lane, 1)
        self._num_threads |= {Lane.READ: backend.num_readers, Lane.WRITE: backend.num_writers}
        self._executors = {
            lane: ThreadPoolExecutor(count, f"store-{lane.name.lower()}")
            for lane, count in self._num_threads.items()
        }
        self._num_pending = dict.fromkeys(Lane, 0)
        self._attempts: WeakSet[_Attempt] = WeakSet()  # each stays while a thread works on it
        self._is_migrated = False
        self._migrating = threading.Lock()
        self._of_thread = threading.local()
        self._logged_at: dict[str, float] = {}  # by the kind of error
        logging.getLogger("alembic").setLevel(logging.WARNING)
        logging.getLogger("sqlalchemy").setLevel(logging.CRITICAL)  # `_report` says it once
        event.listen(backend.engine, "connect", self._on_connection, insert=True)
        event.listen(backend.engine, "checkout", self._on_connection)
        event.listen(backend.engine, "checkin", lambda *_: self._on_connection(None))
        event.listen(backend.engine, "close", lambda *_: self._on_connection(None))

    async def run(
        self, lane: Lane, work: Callable[[Connection], Result], *, writes: bool = True
    ) -> Result:
        """While the database is down, no work queues: it fails at once unless a thread is free."""
        attempt = _Attempt()
        self._attempts.add(attempt)
        max_pending = _MAX_PENDING if self.is_up else self._num_threads[lane]
        self._num_pending[lane] += 1
        try:
            if self._num_pending[lane] > max_pending:
                raise UnavailableError("the store's database is down or too slow")
            return await self._run_in_time(lane, attempt, work, writes)
        except DATABASE_ERRORS as error:
            self._report(error)
            raise
        finally:
            self._num_pending[lane] -= 1

    async def check(self) -> None:
        """Sets `is_up`, and notices when a later release has changed the format."""
        try:
            await self.run(Lane.UPKEEP, migrations.check_format, writes=False)
        except StoreError:
            self._is_migrated = False  # it may come back from a backup, or empty
            self.is_up = False
            return
        if not self.is_up:
            log.info("the store, %s, answers again", self._url)
            self._logged_at.clear()
        self.is_up = True

    def close(self) -> None:
        """It interrupts the transactions that still run, since Python waits for threads at exit."""
        for executor in self._executors.values():
            executor.shutdown(wait=False, cancel_futures=True)
        for attempt in self._attempts:
            self._abandon(attempt)
        self._backend.engine.dispose()

    async def _run_in_time(
        self, lane: Lane, attempt: _Attempt, work: Callable[[Connection], Result], writes: bool
    ) -> Result:
        loop = asyncio.get_running_loop()
        running = loop.run_in_executor(self._executors[lane], self._try, attempt, work, writes)
        try:
            async with asyncio.timeout(TIMEOUT_S):
                return await running
        except TimeoutError:
            self._abandon(attempt)
            raise UnavailableError(f"the store did not answer within {TIMEOUT_S} s") from None
        except asyncio.CancelledError:
            loop.call_later(TIMEOUT_S, self._abandon, attempt)  # by then it has usually ended
            raise

    def _abandon(self, attempt: _Attempt) -> None:
        with attempt.lock:
            attempt.is_abandoned = True
            if attempt.driver_connection is not None:
                self._backend.interrupt(attempt.driver_connection)

    def _report(self, error: StoreError) -> None:
        self.error_counts[error.kind] += 1
        now = time.monotonic()
        if now - self._logged_at.get(error.kind, -_LOG_PERIOD_S) >= _LOG_PERIOD_S:
            self._logged_at[error.kind] = now
            # Later lines of a driver's message may quote a row.
            cause = str(error.__cause__ or error).partition("\n")[0]
            log.error("the store, %s, fails: %s", self._url, cause)

    # On the threads

    def _try(self, attempt: _Attempt, work: Callable[[Connection], Result], writes: bool) -> Result:
        self._of_thread.attempt = attempt
        try:
            try:
                return self._migrate_and_transact(work, writes)
            except DBAPIError as error:
                if attempt.is_abandoned or not error.connection_invalidated:
                    raise
                # The connection may only have been too old, as after a restart of the server.
                return self._migrate_and_transact(work, writes)
        except DBAPIError as error:
            if self._backend.is_full(error.orig):
                raise FullError("the store's database is full") from error.orig
            raise UnavailableError(_FAILED) from error.orig
        except StoreError:
            raise
        except Exception as error:  # as for damaged tables, which must not end the router
            raise UnavailableError(_FAILED) from error
        finally:
            self._on_connection(None)

    def _migrate_and_transact(self, work: Callable[[Connection], Result], writes: bool) -> Result:
        if not self._is_migrated:
            with self._migrating:
                if not self._is_migrated:
                    self._migrate()
                    self._is_migrated = True
        return self._transact(work, writes)

    def _migrate(self) -> None:
        """A database that needs no change can be read even while it takes no writes."""
        if not self._transact(migrations.is_current, writes=False):
            self._transact(migrations.migrate, writes=True)

    def _transact(self, work: Callable[[Connection], Result], writes: bool) -> Result:
        self._give_up_if_abandoned()
        turn = self._backend.write_turn if writes else contextlib.nullcontext()
        with turn, self._backend.engine.begin() as connection:
            self._give_up_if_abandoned()
            self._backend.begin(connection, writes=writes)
            result = work(connection)
            self._give_up_if_abandoned()
            return result

    def _give_up_if_abandoned(self) -> None:
        if self._of_thread.attempt.is_abandoned:
            raise UnavailableError("nobody waits for this transaction")

    def _on_connection(self, driver_connection: Any, *_: object) -> None:
        if attempt := getattr(self._of_thread, "attempt", None):
            with attempt.lock:
                attempt.driver_connection = driver_connection
                if attempt.is_abandoned and driver_connection is not None:
                    self._backend.interrupt(driver_connection)
