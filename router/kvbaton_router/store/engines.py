"""All that differs between SQLite and PostgreSQL in connecting, waiting and failing."""

import contextlib
import os
import socket
import sqlite3
import threading
from abc import ABC, abstractmethod
from contextlib import AbstractContextManager
from typing import Any

from sqlalchemy import URL, Connection, Engine, create_engine, event, text
from sqlalchemy.engine import ExceptionContext

from kvbaton.errors import SetupError
from kvbaton_router.store.settings import StoreSettings
from kvbaton_router.store.url import PostgresUrl, SqliteUrl

TIMEOUT_S = 5  # for one transaction, with the wait for its turn
MAX_CONNECTIONS = 10
PAGE_BYTES = 4096  # SQLite's

_POOL: dict[str, Any] = {"pool_size": MAX_CONNECTIONS, "max_overflow": 0, "hide_parameters": True}
_POSTGRES_DEFAULTS = {
    "application_name": "kvbaton",
    "connect_timeout": "3",  # for each address; it must leave time for the next within TIMEOUT_S
    "keepalives_idle": "30",
}
# These last for one transaction, which suits PgBouncer too. The second frees the locks of a router
# that froze or lost its network, in time for another to take over its responses.
_POSTGRES_TIMEOUTS = text(
    f"SELECT set_config('statement_timeout', '{TIMEOUT_S}s', true), "
    f"set_config('idle_in_transaction_session_timeout', '{TIMEOUT_S}s', true)"
)
_POSTGRES_DISK_FULL = "53100"
_POSTGRES_READ_ONLY = "25006"


class Backend(ABC):
    """Making one opens no connection."""

    engine: Engine
    num_readers: int  # threads
    num_writers: int
    write_turn: AbstractContextManager[Any]  # is held for each transaction that writes

    @abstractmethod
    def begin(self, connection: Connection, *, writes: bool) -> None:
        """Runs as the first statement of each transaction."""

    @abstractmethod
    def interrupt(self, driver_connection: Any) -> None:
        """Makes the thread that waits for this connection give up. It returns at once."""

    @abstractmethod
    def is_full(self, driver_error: BaseException | None) -> bool: ...


class Sqlite(Backend):
    num_readers = 2
    num_writers = 1

    def __init__(self, url: SqliteUrl, max_bytes: int | None) -> None:
        try:
            url.path.parent.mkdir(parents=True, exist_ok=True)
            if url.path.is_dir():
                raise SetupError(f"--store needs a file, and {url.path} is a folder")
            # Opening a database that exists, and closing it, would drop this process's locks on it.
            with contextlib.suppress(FileExistsError):
                url.path.touch(mode=0o600, exist_ok=False)
        except OSError as error:
            raise SetupError(f"--store cannot make {url.path}: {error.strerror}") from None
        self._max_bytes = max_bytes
        # SQLite's own lock has no queue: who waits for it polls, and loses to a busy thread.
        self.write_turn = threading.Lock()
        self.engine = create_engine(
            URL.create("sqlite", database=str(url.path)),
            connect_args={"timeout": TIMEOUT_S, "isolation_level": None},
            **_POOL,
        )
        event.listen(self.engine, "connect", self._configure)

    def _configure(self, connection: sqlite3.Connection, _: object) -> None:
        connection.execute(f"PRAGMA page_size = {PAGE_BYTES}")
        connection.execute("PRAGMA journal_mode = WAL")
        connection.execute("PRAGMA journal_size_limit = 4194304")
        connection.execute("PRAGMA synchronous = FULL")
        connection.execute("PRAGMA secure_delete = ON")
        if self._max_bytes:
            connection.execute(f"PRAGMA max_page_count = {self._max_bytes // PAGE_BYTES}")

    def begin(self, connection: Connection, *, writes: bool) -> None:
        connection.exec_driver_sql("BEGIN IMMEDIATE" if writes else "BEGIN")

    def interrupt(self, driver_connection: Any) -> None:
        with contextlib.suppress(sqlite3.Error):
            driver_connection.interrupt()

    def is_full(self, driver_error: BaseException | None) -> bool:
        return getattr(driver_error, "sqlite_errorcode", None) == sqlite3.SQLITE_FULL


class Postgres(Backend):
    num_readers = 4
    num_writers = 4
    write_turn = contextlib.nullcontext()

    def __init__(self, url: PostgresUrl) -> None:
        from psycopg.pq import Conninfo

        known = {option.keyword.decode() for option in Conninfo.get_defaults()}
        if not known.issuperset(url.options):  # the name is not shown: it may be part of a password
            raise SetupError(
                "--store has a parameter that PostgreSQL's client library does not know; in a "
                "password, write ? as %3F"
            )
        options = _POSTGRES_DEFAULTS | url.options
        if "," in options.get("host", ""):
            options.setdefault("target_session_attrs", "read-write")  # and not the first that is up
        self.engine = create_engine(
            "postgresql+psycopg://",
            connect_args=options | {"prepare_threshold": None},
            isolation_level="READ COMMITTED",
            use_native_hstore=False,
            **_POOL,
        )
        event.listen(self.engine, "handle_error", self._reconnect_if_read_only)

    def _reconnect_if_read_only(self, context: ExceptionContext) -> None:
        """After a failover, the connections may lead to what is now a standby, and stay open."""
        if getattr(context.original_exception, "sqlstate", None) == _POSTGRES_READ_ONLY:
            context.is_disconnect = True

    def begin(self, connection: Connection, *, writes: bool) -> None:
        connection.execute(_POSTGRES_TIMEOUTS)

    def interrupt(self, driver_connection: Any) -> None:
        """A frozen server would not answer a request to cancel, so this ends the connection."""
        from psycopg import Error

        with (
            contextlib.suppress(OSError, Error),
            socket.socket(fileno=os.dup(driver_connection.fileno())) as duplicate,
        ):
            duplicate.shutdown(socket.SHUT_RDWR)

    def is_full(self, driver_error: BaseException | None) -> bool:
        return getattr(driver_error, "sqlstate", None) == _POSTGRES_DISK_FULL


def backend_for(settings: StoreSettings) -> Backend:
    """Raises SetupError for a fault in the settings that no waiting would mend."""
    if isinstance(settings.url, SqliteUrl):
        return Sqlite(settings.url, settings.private_bytes)
    return Postgres(settings.url)
