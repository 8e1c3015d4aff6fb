"""The store's transactions, on SQLite and on PostgreSQL."""

import asyncio
import functools
import random

import pytest
import sqlalchemy

from kvbaton_router.store.errors import OverQuotaError, TooLargeError
from kvbaton_router.store.types import Batch, Item, LeaseEnd, NewResponse, Outcome

TABLES = ("responses", "items", "jobs", "batches")
LAPSE = "UPDATE kvbaton_jobs SET lease_until = lease_until - 5"
FIRST, SECOND = Batch(2, b"ab", b"one"), Batch(3, b"c", b"two")


def run(test):
    @functools.wraps(test)
    def wrapper(**fixtures):
        asyncio.run(test(**fixtures))

    return wrapper


def new(name, previous=None, tenant="t", **fields):
    asked = Item(f"{name}?".encode(), f"in-{name}")
    return NewResponse(id=name, tenant=tenant, input=[asked], previous_id=previous, **fields)


def done(name, body=b"\0\xff"):
    return Outcome(status="completed", body=body, output=[Item(f"{name}!".encode(), f"out-{name}")])


def num_rows(sql):
    return [sql(f"SELECT count(*) FROM kvbaton_{table}")[0][0] for table in TABLES]


@run
async def test_saving_twice_keeps_the_first_and_only_its_tenant_finds_it(store, sql):
    assert await store.save(new("a"), done("a")) is None
    assert await store.save(new("a"), done("a", b"later")) == b"\0\xff"
    assert num_rows(sql) == [1, 2, 0, 0]
    assert await store.get("t", "a") == ("completed", b"\0\xff", False)
    assert await store.find_items("t", ["in-a", "out-a", "\0"]) == {"in-a": b"a?", "out-a": b"a!"}
    for other in ("T", "t ", "' OR ''='"):
        assert await store.get(other, "a") is None
        assert await store.conversation(other, "a") is None
        assert await store.find_items(other, ["out-a"]) == {}
        assert not await store.delete(other, "a")


@run
async def test_an_output_prevails_over_its_copies(store):
    await store.save(new("a"), done("a"))
    await store.save(NewResponse(id="b", tenant="t", input=[Item(b"copy", "out-a")]), done("b"))
    assert await store.find_items("t", ["out-a"]) == {"out-a": b"a!"}
    await store.delete("t", "a")
    many = [str(number) for number in range(16_000)]
    assert await store.find_items("t", ["out-a", *many]) == {"out-a": b"copy"}


@run
async def test_a_conversation_is_stored_once_and_goes_with_its_last_branch(store, sql):
    for name, previous in (("a", None), ("b", "a"), ("c", "b"), ("d", "b")):
        await store.save(new(name, previous, history=[Item(b"unused")]), done(name))
    assert num_rows(sql) == [4, 8, 0, 0]
    for name in "abc":
        assert await store.delete("t", name)
    await store.sweep()
    assert await store.conversation("t", "d") == (
        "completed",
        [b"a?", b"a!", b"b?", b"b!", b"d?"],
        [b"d!"],
    )
    assert await store.conversation("t", "b") is None
    assert await store.find_items("t", ["out-a"]) == {}
    assert sql("SELECT id FROM kvbaton_responses WHERE body IS NOT NULL") == [("d",)]
    await store.delete("t", "d")
    await store.sweep()
    assert num_rows(sql) == [0, 0, 0, 0]


@run
async def test_a_response_whose_previous_one_went_meanwhile_keeps_its_history(store):
    await store.save(new("b", "gone", history=[Item(b"a?"), Item(b"a!")]), done("b"))
    assert (await store.conversation("t", "b")).input == [b"a?", b"a!", b"b?"]


@run
async def test_routers_that_continue_and_delete_at_once_lose_and_leak_nothing(open_store, url, sql):
    stores = [open_store(url) for _ in range(2)]

    async def converse(name):
        chance, history, previous = random.Random(name), [], None
        for turn in range(8):
            current = f"{name}-{turn}"
            saving = chance.choice(stores).save(
                new(current, previous, history=history), done(current)
            )
            deleting = chance.choice(stores).delete("t", previous or "none")
            await asyncio.gather(
                *chance.sample([saving, deleting, chance.choice(stores).sweep()], 3)
            )
            history = [*history, *new(current).input, *done(current).output]
            found = await stores[0].conversation("t", current)
            assert found.input + found.output == [item.body for item in history]
            previous = current
        await stores[1].delete("t", previous)

    await asyncio.gather(*map(converse, "abcd"))
    await stores[0].sweep()
    assert num_rows(sql) == [0, 0, 0, 0]


@run
async def test_a_response_is_gone_when_it_expires_even_before_a_sweep(open_store, url, sql):
    brief, lasting = open_store(url, retention_s=0.01), open_store(url)
    await brief.save(new("a"), done("a"))
    await lasting.save(new("b"), done("b"))
    lease = await brief.create_job(new("c"), "m", b"", b"")
    await asyncio.sleep(0.03)
    assert await lasting.get("t", "a") is None
    assert await lasting.find_items("t", ["out-a"]) == {}
    await lasting.sweep()
    assert num_rows(sql) == [2, 3, 1, 0]
    await brief.finish(lease, [FIRST], done("c"))
    await asyncio.sleep(0.03)
    await lasting.sweep()
    assert num_rows(sql) == [1, 2, 0, 0]


@run
async def test_routers_that_sweep_at_once_do_not_deadlock(open_store, postgres):
    url = postgres.new_database()
    stores = [open_store(url) for _ in range(3)]
    for store in stores:
        await store.ping()
    with postgres.connect(url) as connection:
        # Each turn of these conversations has expired, in no particular order.
        connection.execute(
            """INSERT INTO kvbaton_responses (id, previous_id, expires_at, tenant, status,
                is_background, num_bytes, item_bytes, num_items, num_events)
            SELECT n, CASE WHEN n % 2 = 1 THEN n - 1 END, random(), 't', '', false, 0, 0, 0, 0
            FROM generate_series(0, 1999) AS n"""
        )
        await asyncio.gather(*(store.sweep() for store in stores))
        await stores[0].sweep()
        assert connection.execute("SELECT count(*) FROM kvbaton_responses").fetchone() == (0,)


@run
async def test_a_quota_follows_every_change_without_reading_all_responses(open_store, url, sql):
    store = open_store(url, max_tenant_bytes=1)
    statements = []

    def on_statement(connection, cursor, statement, *_):
        statements.append(statement)

    async def check():
        sqlalchemy.event.listen(sqlalchemy.Engine, "before_cursor_execute", on_statement)
        try:
            await store.sweep()
        finally:
            sqlalchemy.event.remove(sqlalchemy.Engine, "before_cursor_execute", on_statement)
        assert all("WHERE" in each for each in statements if "kvbaton_responses" in each)
        actual = sql("SELECT tenant, sum(num_bytes) FROM kvbaton_responses GROUP BY 1 ORDER BY 1")
        assert sql("SELECT tenant, num_bytes FROM kvbaton_usage ORDER BY 1") == actual

    for name, previous, tenant in (("a", None, "t"), ("b", "a", "t"), ("c", None, "other")):
        for _ in range(2):
            await store.save(new(name, previous, tenant), done(name))
    finished, cancelled, deleted = [
        await store.create_job(new(name), "m", b"request", b"begun") for name in "def"
    ]
    await store.append({lease: [FIRST] for lease in (finished, cancelled, deleted)})
    await check()
    await store.finish(finished, [SECOND], done("d"))
    await store.cancel("t", "e")
    for name in "af":
        await store.delete("t", name)
    await check()
    with pytest.raises(OverQuotaError):
        store.check_quota("t")
    sql("UPDATE kvbaton_responses SET expires_at = 1 WHERE tenant = 't' AND expires_at > 0")
    await check()
    store.check_quota("t")


@run
async def test_sizes_are_bounded(open_store, url, sql):
    store = open_store(url, max_response_bytes=100)
    with pytest.raises(TooLargeError):
        await store.save(new("a"), done("a", b"x" * 101))
    await store.save(new("a"), done("a"))
    sql("UPDATE kvbaton_responses SET item_bytes = 1000000000")
    with pytest.raises(TooLargeError):
        await store.conversation("t", "a")


@run
async def test_a_private_store_evicts_the_oldest_of_the_largest_tenant(open_store, tmp_path):
    store = open_store(f"sqlite:///{tmp_path}/a.db", private_bytes=1 << 20)
    await store.save(new("modest", tenant="other"), done("modest"))
    lease = await store.create_job(new("running"), "m", b"", b"")
    for number in range(100):
        await store.save(new(str(number)), done(str(number), b"x" * 50_000))
    kept = [number for number in range(100) if await store.get("t", str(number))]
    assert kept == list(range(store.num_evicted, 100))
    assert len(kept) > 10
    assert await store.get("other", "modest")
    assert await store.load(lease)
    assert (tmp_path / "a.db").stat().st_size <= 1 << 20


@run
async def test_a_takeover_fences_the_owner_off_and_repeated_writes_do_no_harm(store, sql):
    old = await store.create_job(new("a"), "m", b"request", b"begun")
    assert await store.create_job(new("a"), "m", b"request", b"begun") == old
    for batches in ([FIRST], [FIRST], [FIRST, SECOND]):
        assert await store.append({old: batches}) == {}
    assert await store.claim(["m"], 9) == []
    sql(LAPSE)
    assert await store.claim(["another model"], 9) == []
    assert await store.claim(["m"], 9, held={"a"}) == []
    (lease,) = await store.claim(["m"], 9)
    assert (await store.load(lease))[:5] == ("t", b"request", b"begun", [b"one", b"two"], 3)

    late = Batch(4, b"late", b"")
    assert await store.load(old) is None
    assert await store.append({old: [late]}) == {old: LeaseEnd.PASSED_ON}
    assert await store.finish(old, [late], done("a")) is LeaseEnd.PASSED_ON
    await store.release([old])
    for _ in range(2):
        assert (
            await store.finish(lease, [SECOND, Batch(4, b"d", b"")], done("a")) is LeaseEnd.FINISHED
        )
    assert await store.append({old: []}) == {old: LeaseEnd.PASSED_ON}
    assert await store.conversation("t", "a") == ("completed", [b"a?"], [b"a!"])
    tails = await store.read_tails([("a", 0), ("a", 1), ("a", 2), ("a", 2**62), ("b", 0)])
    assert [tail and tail.events for tail in tails] == [b"abcd", b"abcd", b"cd", b"", None]
    assert sql("SELECT request FROM kvbaton_responses") == [(None,)]


@run
async def test_a_job_has_its_first_events_from_the_start(store):
    for _ in range(2):
        await store.create_job(new("a"), "m", b"", b"", [FIRST])
    await store.cancel("t", "a")
    assert await store.read_tails([("a", 0)]) == [(b"ab", 2, 2, "cancelled", False)]


@run
async def test_only_owners_that_vanish_without_progress_count_as_takeovers(store, sql):
    async def claim():
        (lease,) = await store.claim(["m"], 9)
        return lease

    async def crash():
        sql(LAPSE)
        return await claim()

    await store.create_job(new("a"), "m", b"", b"")
    await crash()
    lease = await crash()
    await store.append({lease: []})
    await store.release([lease])
    lease = await claim()
    assert lease.num_takeovers == 2
    await store.append({lease: [FIRST]})
    slow = await crash()
    assert slow.num_takeovers == 1
    await crash()
    await store.append({slow: []})
    assert (await crash()).num_takeovers == 1


@run
async def test_each_lapsed_lease_goes_to_one_router(open_store, url, sql):
    stores = [open_store(url) for _ in range(3)]
    for number in range(20):
        await stores[0].create_job(new(str(number)), "m", b"", b"")
    sql(LAPSE)
    claims = await asyncio.gather(*(store.claim(["m"], 20) for store in stores))
    assert sorted(int(lease.response_id) for each in claims for lease in each) == list(range(20))


@run
async def test_cancelling_and_deleting_withdraw_the_lease(store, sql):
    cancelled, deleted = [await store.create_job(new(name), "m", b"", b"begun") for name in "ab"]
    await store.append({cancelled: [FIRST], deleted: [FIRST]})
    assert await store.cancel("other", "a") is None
    for _ in range(2):
        assert await store.cancel("t", "a") == ("cancelled", b"begun", True)
    await store.delete("t", "b")
    ended = await store.append({cancelled: [SECOND], deleted: [SECOND]})
    assert ended == dict.fromkeys([cancelled, deleted], LeaseEnd.WITHDRAWN)
    for lease in (cancelled, deleted):
        assert await store.finish(lease, [], done("a")) is LeaseEnd.WITHDRAWN
    assert await store.read_tails([("a", 0)]) == [(b"ab", 2, 2, "cancelled", False)]
    assert num_rows(sql) == [1, 1, 0, 1]
