"""Format 1. A migration that has been released never changes."""

from alembic import op
from sqlalchemy import BigInteger, Boolean, Column, Double, Integer, LargeBinary, Text

revision = "1"
down_revision = None


def upgrade() -> None:
    store_format = op.create_table(
        "kvbaton_format", Column("oldest_usable_version", Integer, nullable=False)
    )
    op.bulk_insert(store_format, [{"oldest_usable_version": 1}])
    op.create_table(
        "kvbaton_responses",
        Column("id", Text, primary_key=True),
        Column("tenant", Text, nullable=False),
        Column("previous_id", Text),
        Column("status", Text, nullable=False),
        Column("is_background", Boolean, nullable=False),
        Column("expires_at", Double),
        Column("num_bytes", BigInteger, nullable=False),
        Column("item_bytes", BigInteger, nullable=False),
        Column("num_items", Integer, nullable=False),
        Column("num_events", Integer, nullable=False),
        Column("final_epoch", Integer),
        Column("body", LargeBinary),
        Column("request", LargeBinary),
    )
    op.create_index("kvbaton_responses_by_expiry", "kvbaton_responses", ["expires_at"])
    op.create_index("kvbaton_responses_by_previous", "kvbaton_responses", ["previous_id"])
    op.create_table(
        "kvbaton_items",
        Column("response_id", Text, primary_key=True),
        Column("position", Integer, primary_key=True, autoincrement=False),
        Column("is_output", Boolean, nullable=False),
        Column("key", LargeBinary),
        Column("body", LargeBinary, nullable=False),
    )
    op.create_index("kvbaton_items_by_key", "kvbaton_items", ["key"])
    op.create_table(
        "kvbaton_jobs",
        Column("response_id", Text, primary_key=True),
        Column("model", Text, nullable=False),
        Column("epoch", Integer, nullable=False),
        Column("lease_until", Double, nullable=False),
        Column("is_owned", Boolean, nullable=False),
        Column("num_takeovers", Integer, nullable=False),
        Column("num_events", Integer, nullable=False),
        Column("num_bytes", BigInteger, nullable=False),
    )
    op.create_table(
        "kvbaton_batches",
        Column("response_id", Text, primary_key=True),
        Column("end_event", Integer, primary_key=True, autoincrement=False),
        Column("first_event", Integer, nullable=False),
        Column("events", LargeBinary, nullable=False),
        Column("progress", LargeBinary, nullable=False),
    )
    op.create_table(
        "kvbaton_usage",
        Column("id", BigInteger().with_variant(Integer, "sqlite"), primary_key=True),
        Column("tenant", Text, nullable=False),
        Column("num_bytes", BigInteger, nullable=False),
    )
