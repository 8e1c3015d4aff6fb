"""Brings a database to this release's format. Each file in `versions/` is one step, for Alembic.

The steps run in one transaction, with the time limit of any other. So none may rewrite a table.
"""

from pathlib import Path

from sqlalchemy import Connection, column, func, inspect, select, table

from kvbaton_router.store.errors import TooNewError
from kvbaton_router.store.tables import store_format

VERSION = 1  # the number of the last file in versions/
VERSION_TABLE = "kvbaton_alembic_version"
_ADVISORY_LOCK = int.from_bytes(b"kvbaton")


def is_current(connection: Connection) -> bool:
    """A later release's database counts as current if it is still usable. Raises TooNewError."""
    if not inspect(connection).has_table(store_format.name):
        return False
    check_format(connection)
    versions = table(VERSION_TABLE, column("version_num"))
    return int(connection.execute(select(versions)).scalar_one()) >= VERSION


def check_format(connection: Connection) -> None:
    needed = connection.execute(select(store_format.c.oldest_usable_version)).scalar_one()
    if needed > VERSION:
        raise TooNewError(
            f"a later release has changed the store to format {needed}, and this one knows only "
            f"format {VERSION}; upgrade the routers, or give them another database"
        )


def migrate(connection: Connection) -> None:
    """Call it in a write transaction. Routers that start together take turns."""
    from alembic import command  # slow to import
    from alembic.config import Config

    if connection.dialect.name == "postgresql":  # in SQLite, writers take turns anyway
        connection.execute(select(func.pg_advisory_xact_lock(_ADVISORY_LOCK)))
    if is_current(connection):
        return
    config = Config(attributes={"connection": connection})
    config.set_main_option("script_location", str(Path(__file__).parent).replace("%", "%%"))
    command.upgrade(config, "head")
