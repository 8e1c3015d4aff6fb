"""Transactions on background responses.

One router at a time owns each, under a lease that it renews. Whoever claims a lapsed lease raises
the epoch, and every write names its epoch. So an owner that was only slow can change nothing.
"""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from sqlalchemy import (
    Connection,
    Integer,
    Row,
    and_,
    bindparam,
    case,
    cast,
    delete,
    func,
    insert,
    or_,
    select,
    update,
)

from kvbaton_router.store import usage
from kvbaton_router.store.responses import add, add_items, is_visible
from kvbaton_router.store.tables import Now, batches, jobs, responses
from kvbaton_router.store.types import (
    CANCELLED,
    IN_PROGRESS,
    Batch,
    Job,
    Lease,
    LeaseEnd,
    NewResponse,
    Outcome,
    Tail,
    size_of,
)

LEASE_S = 4.0
FIRST_EPOCH = 1
# After this long, a router that lacks the model claims the response too, and so ends it.
_ORPHANED_AFTER_S = 600.0
_EVENTS_AT_ONCE = 256

_Row = Row[*tuple[Any, ...]]


def create(
    connection: Connection, new: NewResponse, model: str, request: bytes, body: bytes, keep_s: float
) -> None:
    """The caller owns it, with FIRST_EPOCH."""
    begun = Outcome(status=IN_PROGRESS, body=body)
    if add(connection, new, begun, keep_s, is_background=True, request=request):
        job = insert(jobs).values(response_id=new.id, model=model, epoch=FIRST_EPOCH, is_owned=True)
        counts = {"num_takeovers": 0, "num_events": 0, "num_bytes": 0}
        connection.execute(job.values(lease_until=Now() + LEASE_S, **counts))


def append(
    connection: Connection, pending: Mapping[Lease, Sequence[Batch]]
) -> dict[Lease, LeaseEnd]:
    """Renews the leases and adds their batches, in a fixed number of statements.

    Returns the leases that have ended. A batch that is there already is left out.
    """
    query = select(jobs.c.response_id, jobs.c.epoch, jobs.c.num_events)
    query = query.where(jobs.c.response_id.in_([lease.response_id for lease in pending]))
    rows = connection.execute(query.order_by(jobs.c.response_id).with_for_update())
    stored = {(row.response_id, row.epoch): row.num_events for row in rows}
    lost, new_rows, renewals = [], [], []
    for lease, given in pending.items():
        num_events = stored.get((lease.response_id, lease.epoch))
        if num_events is None:
            lost.append(lease)
            continue
        num_bytes = 0
        for batch in given:
            if batch.end > num_events:
                place = {"first_event": num_events, "end_event": batch.end}
                content = {"events": batch.events, "progress": batch.progress}
                new_rows.append({"response_id": lease.response_id} | place | content)
                num_events = batch.end
                num_bytes += batch.num_bytes
        renewals.append({"id": lease.response_id, "end": num_events, "added": num_bytes})
    if new_rows:
        connection.execute(insert(batches), new_rows)
    if renewals:
        connection.execute(_RENEW, renewals)
    if not lost:
        return {}
    # This owner is alive, so the response is not killing routers. The database may be slow.
    is_lost = jobs.c.response_id.in_([lease.response_id for lease in lost])
    connection.execute(update(jobs).where(is_lost).values(num_takeovers=0))
    return _how_ended(connection, lost)


def _how_ended(connection: Connection, leases: Collection[Lease]) -> dict[Lease, LeaseEnd]:
    query = select(responses.c.id, responses.c.status, responses.c.final_epoch)
    ids = [lease.response_id for lease in leases]
    rows = connection.execute(query.where(responses.c.id.in_(ids)))
    found = {row.id: row for row in rows}
    ends = {}
    for lease in leases:
        row = found.get(lease.response_id)
        if row and row.final_epoch != lease.epoch:
            ends[lease] = LeaseEnd.PASSED_ON
        elif row and row.status != CANCELLED:
            ends[lease] = LeaseEnd.FINISHED
        else:
            ends[lease] = LeaseEnd.WITHDRAWN
    return ends


_RENEW = (
    update(jobs)
    .where(jobs.c.response_id == bindparam("id"))
    .values(
        lease_until=Now() + LEASE_S,
        num_takeovers=case((jobs.c.num_events < bindparam("end"), 0), else_=jobs.c.num_takeovers),
        num_events=bindparam("end"),
        num_bytes=jobs.c.num_bytes + bindparam("added"),
    )
)


def finish(
    connection: Connection, lease: Lease, last: Sequence[Batch], outcome: Outcome, keep_s: float
) -> LeaseEnd:
    """It changes nothing if the lease has ended, perhaps by an earlier attempt at this."""
    is_this = responses.c.id == lease.response_id
    query = select(responses.c.tenant, responses.c.num_items)
    row = connection.execute(query.where(is_this).with_for_update()).first()
    if ended := append(connection, {lease: last}):
        return ended[lease]
    assert row is not None  # a job has its response
    add_items(
        connection, row.tenant, lease.response_id, outcome.output, row.num_items, is_output=True
    )
    with_output = {
        "body": outcome.body,
        "num_items": responses.c.num_items + len(outcome.output),
        "item_bytes": responses.c.item_bytes + size_of(outcome.output),
        "num_bytes": responses.c.item_bytes + outcome.num_bytes,
    }
    with usage.recording(connection, [lease.response_id]):
        connection.execute(update(responses).where(is_this).values(with_output))
        _end(connection, lease.response_id, outcome.status, keep_s)
    return LeaseEnd.FINISHED


def cancel(connection: Connection, tenant: str, response_id: str, keep_s: float) -> None:
    """It does nothing unless the response is in progress."""
    query = select(responses.c.status).where(is_visible(tenant, response_id))
    if connection.scalar(query.with_for_update()) == IN_PROGRESS:
        with usage.recording(connection, [response_id]):
            _end(connection, response_id, CANCELLED, keep_s)


def _end(connection: Connection, response_id: str, status: str, keep_s: float) -> None:
    removal = delete(jobs).where(jobs.c.response_id == response_id)
    job = connection.execute(removal.returning(jobs)).one()
    ending = update(responses).where(responses.c.id == response_id)
    connection.execute(
        ending.values(
            status=status,
            final_epoch=job.epoch,
            request=None,
            expires_at=Now() + keep_s,
            num_events=job.num_events,
            num_bytes=responses.c.num_bytes + job.num_bytes,
        )
    )


def release(connection: Connection, leases: Collection[Lease], delay_s: float) -> None:
    """Lets any router claim these after the delay. That does not count as a takeover."""
    is_held = and_(jobs.c.response_id == bindparam("id"), jobs.c.epoch == bindparam("held"))
    values = {"is_owned": False, "epoch": jobs.c.epoch + 1, "lease_until": Now() + delay_s}
    held = [{"id": lease.response_id, "held": lease.epoch} for lease in sorted(leases)]
    connection.execute(update(jobs).where(is_held).values(values), held)


def lapsed(connection: Connection, models: Collection[str], limit: int) -> Sequence[str]:
    """Finds what `claim` could take, without the cost of a write."""
    is_wanted = jobs.c.model.in_(models) | (jobs.c.lease_until < Now() - _ORPHANED_AFTER_S)
    query = select(jobs.c.response_id).where(jobs.c.lease_until <= Now(), is_wanted)
    return connection.scalars(query.order_by(jobs.c.lease_until).limit(limit)).all()


def claim(connection: Connection, ids: Collection[str]) -> list[Lease]:
    """Takes those of these leases that are still lapsed."""
    free = select(jobs.c.response_id)
    free = free.where(jobs.c.response_id.in_(ids), jobs.c.lease_until <= Now())
    locked = connection.scalars(free.with_for_update(skip_locked=True)).all()
    taking = update(jobs).where(jobs.c.response_id.in_(locked))
    taking = taking.values(
        epoch=jobs.c.epoch + 1,
        lease_until=Now() + LEASE_S,
        is_owned=True,
        num_takeovers=jobs.c.num_takeovers + cast(jobs.c.is_owned, Integer),
    )
    rows = connection.execute(
        taking.returning(jobs.c.response_id, jobs.c.epoch, jobs.c.num_takeovers)
    )
    return [Lease(*row) for row in rows]


def load(connection: Connection, lease: Lease) -> Job | None:
    """Returns None if the lease has ended."""
    query = select(responses.c.tenant, responses.c.request, responses.c.body, jobs.c.num_events)
    query = query.add_columns((responses.c.num_bytes + jobs.c.num_bytes).label("num_bytes"))
    query = query.join_from(jobs, responses, responses.c.id == jobs.c.response_id)
    is_held = and_(jobs.c.response_id == lease.response_id, jobs.c.epoch == lease.epoch)
    row = connection.execute(query.where(is_held)).first()
    if row is None:
        return None
    so_far = select(batches.c.progress).where(
        batches.c.response_id == lease.response_id, batches.c.end_event <= row.num_events
    )
    progress = list(connection.scalars(so_far.order_by(batches.c.end_event)))
    return Job(row.tenant, row.request, row.body, progress, row.num_events, row.num_bytes)


def read_tails(connection: Connection, wanted: Sequence[tuple[str, int]]) -> list[Tail | None]:
    """For each response's id and number of an event, returns some events from that one on.

    The caller has checked whose these responses are. One that is gone gives None.
    """
    heads = _read_heads(connection, [response_id for response_id, _ in wanted])
    behind = {
        (response_id, first)
        for response_id, first in wanted
        if response_id in heads and first < heads[response_id].num_events
    }
    found = _read_batches(connection, behind)
    return [
        _tail_of(heads[response_id], found[response_id], first) if response_id in heads else None
        for response_id, first in wanted
    ]


def _read_heads(connection: Connection, ids: Collection[str]) -> dict[str, _Row]:
    """Returns how each response stands, by its id."""
    num_events = func.coalesce(jobs.c.num_events, responses.c.num_events).label("num_events")
    has_owner = and_(jobs.c.is_owned, jobs.c.lease_until > Now()).label("has_owner")
    query = select(responses.c.id, num_events, responses.c.status, has_owner)
    query = query.outerjoin_from(responses, jobs, responses.c.id == jobs.c.response_id)
    query = query.where(responses.c.id.in_(ids), responses.c.expires_at > Now())
    return {row.id: row for row in connection.execute(query)}


def _read_batches(
    connection: Connection, places: Collection[tuple[str, int]]
) -> defaultdict[str, list[_Row]]:
    """Returns the batches with the next events from each place, in order, by their response."""
    found: defaultdict[str, list[_Row]] = defaultdict(list)
    if not places:
        return found
    windows = [
        and_(
            batches.c.response_id == response_id,
            batches.c.end_event > first,
            batches.c.first_event < first + _EVENTS_AT_ONCE,
        )
        for response_id, first in places
    ]
    query = select(batches.c.response_id, batches.c.first_event, batches.c.end_event)
    query = query.add_columns(batches.c.events).where(or_(*windows))
    for row in connection.execute(query.order_by(batches.c.end_event)):
        found[row.response_id].append(row)
    return found


def _tail_of(head: _Row, found: Sequence[_Row], first: int) -> Tail:
    """Joins the batches that follow the event `first` with no gap. Other readers' may be there."""
    parts = []
    end = first
    for batch in found:
        if batch.first_event <= end < batch.end_event:
            parts.append(batch.events)
            end = batch.end_event
    return Tail(b"".join(parts), end, head.num_events, head.status, bool(head.has_owner))
