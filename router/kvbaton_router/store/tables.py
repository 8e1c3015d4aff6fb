"""The tables as the latest migration leaves them, and the database's clock.

There are no foreign keys, whose hidden locks would break the order that every transaction keeps:
first rows of `responses`, and then rows of `jobs`. Whatever users wrote is stored as bytes.
"""

from typing import Any

from sqlalchemy import (
    BigInteger,
    Boolean,
    Column,
    Double,
    Index,
    Integer,
    LargeBinary,
    MetaData,
    Table,
    Text,
)
from sqlalchemy.ext.compiler import compiles
from sqlalchemy.sql.functions import FunctionElement

metadata = MetaData()

# It has one row. A migration that older releases cannot live with raises the number.
store_format = Table(
    "kvbaton_format", metadata, Column("oldest_usable_version", Integer, nullable=False)
)

responses = Table(
    "kvbaton_responses",
    metadata,
    Column("id", Text, primary_key=True),
    Column("tenant", Text, nullable=False),
    Column("previous_id", Text),
    Column("status", Text, nullable=False),
    Column("is_background", Boolean, nullable=False),
    # It is null once the response is gone, but later ones still need its items.
    Column("expires_at", Double),
    Column("num_bytes", BigInteger, nullable=False),
    Column("item_bytes", BigInteger, nullable=False),
    Column("num_items", Integer, nullable=False),
    Column("num_events", Integer, nullable=False),  # once it has ended
    Column("final_epoch", Integer),  # of the lease under which it ended
    Column("body", LargeBinary),
    Column("request", LargeBinary),  # while it runs in the background
    Index("kvbaton_responses_by_expiry", "expires_at"),
    Index("kvbaton_responses_by_previous", "previous_id"),
)

items = Table(
    "kvbaton_items",
    metadata,
    Column("response_id", Text, primary_key=True),
    Column("position", Integer, primary_key=True, autoincrement=False),
    Column("is_output", Boolean, nullable=False),
    Column("key", LargeBinary),  # a hash of its tenant and its id
    Column("body", LargeBinary, nullable=False),
    Index("kvbaton_items_by_key", "key"),
)

# The background responses that have not ended. These rows change often, and so are small.
jobs = Table(
    "kvbaton_jobs",
    metadata,
    Column("response_id", Text, primary_key=True),
    Column("model", Text, nullable=False),
    Column("epoch", Integer, nullable=False),
    Column("lease_until", Double, nullable=False),
    Column("is_owned", Boolean, nullable=False),  # false after a handover
    Column("num_takeovers", Integer, nullable=False),
    Column("num_events", Integer, nullable=False),
    Column("num_bytes", BigInteger, nullable=False),  # of its batches
)

batches = Table(
    "kvbaton_batches",
    metadata,
    Column("response_id", Text, primary_key=True),
    Column("end_event", Integer, primary_key=True, autoincrement=False),
    Column("first_event", Integer, nullable=False),
    Column("events", LargeBinary, nullable=False),
    Column("progress", LargeBinary, nullable=False),
)

# A tenant's rows add up to the `num_bytes` of its responses.
usage = Table(
    "kvbaton_usage",
    metadata,
    Column("id", BigInteger().with_variant(Integer, "sqlite"), primary_key=True),
    Column("tenant", Text, nullable=False),
    Column("num_bytes", BigInteger, nullable=False),
)


class Now(FunctionElement[float]):
    """Seconds since 1970. All routers go by this one clock, so their own may differ."""

    type = Double()
    inherit_cache = True


@compiles(Now, "postgresql")
def _now_in_postgres(*_: Any, **__: Any) -> str:
    return "date_part('epoch', statement_timestamp())"


@compiles(Now, "sqlite")
def _now_in_sqlite(*_: Any, **__: Any) -> str:
    return "((julianday('now') - 2440587.5) * 86400.0)"
