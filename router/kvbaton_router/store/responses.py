"""Transactions on responses and their items.

A response holds only its own items, and names the one that it continues. So a conversation takes
room in proportion to its length. To a tenant, another's responses do not exist.
"""

import hashlib
from collections.abc import Collection, Sequence
from typing import Any

from sqlalchemy import ColumnElement, Connection, and_, func, insert, literal, select
from sqlalchemy.dialects import postgresql, sqlite

from kvbaton_router.store import usage
from kvbaton_router.store.errors import TooLargeError
from kvbaton_router.store.tables import Now, items, responses
from kvbaton_router.store.types import (
    Conversation,
    Item,
    NewResponse,
    Outcome,
    StoredResponse,
    size_of,
)

# Of a conversation. They are well over what a request's body may hold, so that one that was
# accepted can always be listed.
MAX_CONVERSATION_BYTES = 32 << 20
MAX_CONVERSATION_ITEMS = 50_000

_KEY_BYTES = 16


def is_visible(tenant: str, response_id: str) -> ColumnElement[bool]:
    return and_(
        responses.c.id == response_id, responses.c.tenant == tenant, responses.c.expires_at > Now()
    )


def add(
    connection: Connection, new: NewResponse, outcome: Outcome, keep_s: float, **columns: Any
) -> bool:
    """Returns False, and changes nothing, if there is a response with that id."""
    previous_id, inputs = new.previous_id, list(new.input)
    if previous_id:
        previous = select(responses.c.id).where(responses.c.id == previous_id)
        if connection.scalar(previous.with_for_update(read=True)) is None:
            previous_id, inputs = None, [*new.history, *new.input]
    num_bytes = size_of(inputs) + outcome.num_bytes
    row = {
        "id": new.id,
        "tenant": new.tenant,
        "previous_id": previous_id,
        "status": outcome.status,
        "is_background": False,
        "num_bytes": num_bytes,
        "item_bytes": size_of(inputs) + size_of(outcome.output),
        "num_items": len(inputs) + len(outcome.output),
        "num_events": 0,
        "body": outcome.body,
    }
    dialect = postgresql if connection.dialect.name == "postgresql" else sqlite
    statement = dialect.insert(responses).values(expires_at=Now() + keep_s)
    statement = statement.on_conflict_do_nothing().returning(responses.c.id)
    if connection.scalar(statement, row | columns) is None:
        return False
    add_items(connection, new.tenant, new.id, inputs, first_position=0, is_output=False)
    add_items(connection, new.tenant, new.id, outcome.output, len(inputs), is_output=True)
    usage.record(connection, {new.tenant: num_bytes})
    return True


def add_items(
    connection: Connection,
    tenant: str,
    response_id: str,
    added: Sequence[Item],
    first_position: int,
    *,
    is_output: bool,
) -> None:
    rows = [
        {
            "response_id": response_id,
            "position": position,
            "is_output": is_output,
            "key": _key(tenant, item.id) if item.id else None,
            "body": item.body,
        }
        for position, item in enumerate(added, first_position)
    ]
    if rows:
        connection.execute(insert(items), rows)


def get(connection: Connection, tenant: str, response_id: str) -> StoredResponse | None:
    query = select(responses.c.status, responses.c.body, responses.c.is_background)
    row = connection.execute(query.where(is_visible(tenant, response_id))).first()
    return StoredResponse(*row) if row else None


def conversation(connection: Connection, tenant: str, response_id: str) -> Conversation | None:
    """Raises TooLargeError if the conversation is longer than any request could use."""
    link = [responses.c.id, responses.c.previous_id, responses.c.item_bytes, responses.c.num_items]
    last = select(*link, responses.c.status, literal(0).label("depth"))
    chain = last.where(is_visible(tenant, response_id)).cte("chain", recursive=True)
    earlier = select(*link, responses.c.status, chain.c.depth + 1)
    chain = chain.union_all(earlier.where(responses.c.id == chain.c.previous_id))

    totals = select(func.sum(chain.c.item_bytes), func.sum(chain.c.num_items))
    num_bytes, num_items = connection.execute(totals).one()
    if (num_bytes or 0) > MAX_CONVERSATION_BYTES or (num_items or 0) > MAX_CONVERSATION_ITEMS:
        raise TooLargeError("the conversation is too long to be read")

    # One statement sees one moment, so a deletion meanwhile cannot leave out a part.
    query = select(chain.c.depth, chain.c.status, items.c.is_output, items.c.body)
    query = query.outerjoin_from(chain, items, items.c.response_id == chain.c.id)
    rows = connection.execute(query.order_by(chain.c.depth.desc(), items.c.position)).all()
    if not rows:
        return None
    found = Conversation(rows[-1].status, [], [])
    for row in rows:
        if row.body is not None:
            is_own_output = row.depth == 0 and row.is_output
            part = found.output if is_own_output else found.input
            part.append(row.body)
    return found


def find_items(connection: Connection, tenant: str, ids: Collection[str]) -> dict[str, bytes]:
    """Returns those that exist, by their id. Raises TooLargeError.

    Clients send items again, perhaps changed. The original output counts if it is still there, and
    otherwise the latest copy.
    """
    ids_by_key = {_key(tenant, item_id): item_id for item_id in ids}
    rank = func.row_number().over(
        partition_by=items.c.key, order_by=[items.c.is_output.desc(), responses.c.expires_at.desc()]
    )
    copies = (
        select(items.c.response_id, items.c.position, rank.label("rank"))
        .join_from(items, responses, responses.c.id == items.c.response_id)
        .where(items.c.key.in_(ids_by_key), responses.c.expires_at > Now())
        .subquery()
    )
    is_best = and_(
        copies.c.rank == 1,
        copies.c.response_id == items.c.response_id,
        copies.c.position == items.c.position,
    )
    total = connection.scalar(select(func.sum(func.length(items.c.body))).where(is_best))
    if (total or 0) > MAX_CONVERSATION_BYTES:
        raise TooLargeError("the items that the input refers to are too large to be read")
    rows = connection.execute(select(items.c.key, items.c.body).where(is_best))
    return {ids_by_key[key]: body for key, body in rows}


def _key(tenant: str, item_id: str) -> bytes:
    """A client may choose an id of any length and characters. No tenant's name has a NUL."""
    return hashlib.sha256(f"{tenant}\0{item_id}".encode()).digest()[:_KEY_BYTES]
