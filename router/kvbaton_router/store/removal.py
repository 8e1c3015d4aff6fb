"""Transactions that delete responses: on request, when they expire, and to make room.

The items of a response are part of the input of those that continue it. So while there are any,
its row stays with nothing but those items, and cannot be found by its id.
"""

from collections.abc import Collection, Iterable

from sqlalchemy import Connection, Row, delete, func, select, update

from kvbaton_router.store import usage
from kvbaton_router.store.engines import PAGE_BYTES
from kvbaton_router.store.errors import FullError
from kvbaton_router.store.responses import is_visible
from kvbaton_router.store.tables import Now, batches, items, jobs, responses
from kvbaton_router.store.types import IN_PROGRESS

_MAX_AT_ONCE = 200
_MAX_BYTES_AT_ONCE = 32 << 20
# A private store keeps the rest free for indexes, for the unused ends of pages, and to end
# responses when it is full.
_USABLE_SHARE = 0.8
_SHARE_FREED_AT_ONCE = 0.05
_GRACE_S = 2.0  # for the clients of a background response to read its end
_SWEEP_LOCK = int.from_bytes(b"kvbsweep")


def delete_response(connection: Connection, tenant: str, response_id: str) -> bool:
    query = select(responses.c.id).where(is_visible(tenant, response_id))
    ids = connection.scalars(query.with_for_update()).all()
    _remove(connection, ids)
    return bool(ids)


def remove_expired(connection: Connection) -> int:
    """Removes some, and returns how many. It removes none while another router is doing so.

    Two at once would deadlock, when each has locked a response that one of the other's continues.
    """
    if connection.dialect.name == "postgresql":  # in SQLite, writers take turns anyway
        has_turn = connection.scalar(select(func.pg_try_advisory_xact_lock(_SWEEP_LOCK)))
        if not has_turn:
            return 0
    query = select(responses.c.id, responses.c.num_bytes).where(responses.c.expires_at <= Now())
    query = query.order_by(responses.c.expires_at).limit(_MAX_AT_ONCE)
    rows = connection.execute(query.with_for_update(skip_locked=True)).all()
    ids = _first_that_hold(rows, _MAX_BYTES_AT_ONCE)
    _remove(connection, ids)
    return len(ids)


def make_room(connection: Connection, num_bytes: int, capacity_bytes: int, keep_s: float) -> int:
    """Removes the oldest ended responses of the tenant that has the most. Returns how many.

    It is for a private store alone, which is always SQLite. Raises FullError if too few have ended.
    """
    num_evicted = 0
    while (excess := _used_bytes(connection) + num_bytes - _USABLE_SHARE * capacity_bytes) > 0:
        if remove_expired(connection):
            continue
        ids = _oldest_of_largest_tenant(
            connection, excess + _SHARE_FREED_AT_ONCE * capacity_bytes, keep_s
        )
        if not ids:
            raise FullError("background responses have filled the private store; see --store")
        _remove(connection, ids)
        num_evicted += len(ids)
    return num_evicted


def _oldest_of_largest_tenant(connection: Connection, num_bytes: float, keep_s: float) -> list[str]:
    has_just_ended = responses.c.expires_at > Now() + (keep_s - _GRACE_S)
    totals = usage.bytes_by_tenant(connection)
    for tenant, _ in totals.most_common():
        query = select(responses.c.id, responses.c.num_bytes).where(
            responses.c.tenant == tenant,
            responses.c.expires_at > 0,
            responses.c.status != IN_PROGRESS,
            ~(responses.c.is_background & has_just_ended),
        )
        query = query.order_by(responses.c.expires_at).limit(_MAX_AT_ONCE)
        if rows := connection.execute(query).all():
            return _first_that_hold(rows, num_bytes)
    return []


def _used_bytes(connection: Connection) -> int:
    num_pages: int = connection.exec_driver_sql("PRAGMA page_count").scalar_one()
    num_free: int = connection.exec_driver_sql("PRAGMA freelist_count").scalar_one()
    return (num_pages - num_free) * PAGE_BYTES


def _first_that_hold(sizes: Iterable[Row[str, int]], num_bytes: float) -> list[str]:
    ids = []
    for response_id, size in sizes:
        ids.append(response_id)
        num_bytes -= size
        if num_bytes <= 0:
            break
    return ids


def _remove(connection: Connection, ids: Collection[str]) -> None:
    """The caller has locked these rows, so no response can begin to continue one meanwhile."""
    if not ids:
        return
    continuing = select(responses.c.previous_id).where(responses.c.previous_id.in_(ids))
    kept = set(connection.scalars(continuing.distinct()))
    dropped = set(ids) - kept
    previous = select(responses.c.previous_id).where(responses.c.id.in_(dropped))
    # This lock waits for a router that is just deciding to keep one of them.
    lock = select(responses.c.id).where(responses.c.id.in_(previous)).with_for_update()
    previous_ids = connection.scalars(lock).all()

    connection.execute(delete(jobs).where(jobs.c.response_id.in_(ids)))
    connection.execute(delete(batches).where(batches.c.response_id.in_(ids)))
    connection.execute(delete(items).where(items.c.response_id.in_(dropped)))
    only_items = {"expires_at": None, "body": None, "request": None}
    keeping = update(responses).where(responses.c.id.in_(kept))
    with usage.recording(connection, ids):
        connection.execute(delete(responses).where(responses.c.id.in_(dropped)))
        connection.execute(keeping.values(num_bytes=responses.c.item_bytes, **only_items))
    # Those that were kept for the dropped ones expire again, and go unless others need them.
    was_kept = responses.c.id.in_(previous_ids) & responses.c.expires_at.is_(None)
    connection.execute(update(responses).where(was_kept).values(expires_at=0))
