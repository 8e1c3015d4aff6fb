"""How many bytes each tenant has stored, known without reading all of its responses.

A transaction that changes `responses.num_bytes` adds a row with the difference. With one row for
each tenant, all of its writers would wait for each other. Each sweep merges a tenant's rows.
"""

import contextlib
from collections import Counter
from collections.abc import Collection, Iterator, Mapping

from sqlalchemy import Connection, Executable, delete, func, insert, select

from kvbaton_router.store.tables import responses, usage

_MAX_MERGED_AT_ONCE = 50_000


def bytes_by_tenant(connection: Connection) -> Counter[str]:
    query = select(usage.c.tenant, func.sum(usage.c.num_bytes))
    return _totals(connection, query.group_by(usage.c.tenant))


def record(connection: Connection, changes: Mapping[str, int]) -> None:
    rows = [{"tenant": tenant, "num_bytes": change} for tenant, change in changes.items() if change]
    if rows:
        connection.execute(insert(usage), rows)


@contextlib.contextmanager
def recording(connection: Connection, ids: Collection[str]) -> Iterator[None]:
    """Records what the block does to the sizes of these responses. The caller has locked them."""
    sizes = select(responses.c.tenant, responses.c.num_bytes).where(responses.c.id.in_(ids))
    before = _totals(connection, sizes)
    yield
    changes = _totals(connection, sizes)
    changes.subtract(before)
    record(connection, changes)


def merge(connection: Connection) -> None:
    """Several routers can do so at once. The totals stay as they are."""
    with_several = select(usage.c.tenant).group_by(usage.c.tenant).having(func.count() > 1)
    some = select(usage.c.id).where(usage.c.tenant.in_(with_several)).limit(_MAX_MERGED_AT_ONCE)
    taking = delete(usage).where(usage.c.id.in_(some.with_for_update(skip_locked=True)))
    record(connection, _totals(connection, taking.returning(usage.c.tenant, usage.c.num_bytes)))


def _totals(connection: Connection, statement: Executable) -> Counter[str]:
    """The statement gives rows of a tenant and a number of bytes."""
    totals: Counter[str] = Counter()
    for tenant, num_bytes in connection.execute(statement):
        totals[tenant] += int(num_bytes)
    return totals
