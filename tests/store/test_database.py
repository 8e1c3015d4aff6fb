"""Migrations, and databases that are newer, damaged, locked, down, frozen or full."""

import asyncio
import os
import random
import socket
import subprocess
import sys
import threading
import time

import pytest
from alembic.autogenerate import compare_metadata
from alembic.runtime.migration import MigrationContext

from kvbaton_router.store import database, migrations
from kvbaton_router.store.database import Lane
from kvbaton_router.store.errors import FullError, TooNewError, UnavailableError
from kvbaton_router.store.tables import metadata
from tests.store.test_store import done, new, run
from tests.support.postgres import Postgres

STARTING_ROUTER = """
import asyncio, sys
import alembic.command
from kvbaton_router.store.settings import StoreSettings
from kvbaton_router.store.store import Store
from kvbaton_router.store.url import parse_url
store = Store(StoreSettings(url=parse_url(sys.argv[1])))
print(flush=True)
input()
asyncio.run(store.get("t", "a"))
"""


@run
async def test_the_migrations_give_the_tables_that_the_code_uses(store, engine, sql):
    await store.ping()
    with engine.connect() as connection:
        options = {"version_table": migrations.VERSION_TABLE}
        context = MigrationContext.configure(connection, opts=options)
        assert compare_metadata(context, metadata) == []
        assert context.get_current_revision() == str(migrations.VERSION)


def test_routers_that_start_at_once_all_succeed(url, sql):
    command = [sys.executable, "-c", STARTING_ROUTER, url]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
    routers = [subprocess.Popen(command, **pipes) for _ in range(3)]
    for router in routers:
        router.stdout.readline()
    for router in routers:
        router.stdin.write(b"\n")
    for router in routers:
        router.communicate()
    assert [router.returncode for router in routers] == [0, 0, 0]
    assert sql("SELECT * FROM kvbaton_format") == [(1,)]


@run
async def test_a_later_format_is_used_only_if_it_allows_that(open_store, url, sql):
    running = open_store(url)
    await running.save(new("a"), done("a"))
    sql("UPDATE kvbaton_alembic_version SET version_num = '99'")
    assert await open_store(url).get("t", "a")
    sql("UPDATE kvbaton_format SET oldest_usable_version = 99")
    await running.database.check()
    for store in (running, open_store(url)):
        with pytest.raises(TooNewError, match="format 99"):
            await store.delete("t", "a")
    assert sql("SELECT count(*) FROM kvbaton_responses") == [(1,)]


@run
async def test_a_damaged_database_gives_only_the_stores_own_errors(open_store, url, sql, tmp_path):
    await open_store(url).ping()
    sql("DELETE FROM kvbaton_format")
    (tmp_path / "other.db").write_text("This is no database. " * 99)
    for each in (url, f"sqlite:///{tmp_path}/other.db"):
        with pytest.raises(UnavailableError):
            await open_store(each).ping()


@run
async def test_a_wrong_password_is_logged_once_and_never_shown(open_store, postgres, caplog):
    store = open_store(postgres.url("postgres").replace("s3cret", "s3cret-wrong"))
    for _ in range(3):
        await store.database.check()
    assert (store.database.is_up, store.database.error_counts["unavailable"]) == (False, 3)
    assert caplog.text.count("password authentication failed") == 1
    assert "s3cret" not in caplog.text


@run
async def test_a_restart_of_postgres_between_two_requests_goes_unnoticed(open_store, postgres):
    store = open_store(postgres.new_database())
    await store.save(new("a"), done("a"))
    postgres.crash()
    postgres.start()
    assert await store.get("t", "a")


@run
async def test_a_connection_that_hangs_for_ever_is_given_up(open_store, postgres, monkeypatch):
    store = open_store(postgres.new_database())
    await store.database.check()
    monkeypatch.setattr(database, "TIMEOUT_S", 0.5)
    postgres.freeze()
    try:
        await store.database.check()
        assert not store.database.is_up
        waits = await asyncio.gather(*(store.ping() for _ in range(50)), return_exceptions=True)
        assert sum("down or too slow" in str(each) for each in waits) == 46  # with no wait
        postgres.thaw(only_new_connections=True)
        monkeypatch.undo()
        await store.database.check()  # it has one thread, which must have become free
        assert store.database.is_up
    finally:
        postgres.thaw()


def test_closing_ends_the_threads_that_wait_for_a_frozen_database(open_store, postgres):
    store = open_store(postgres.new_database())
    others = set(threading.enumerate())

    async def stop_while_waiting():
        await store.ping()
        postgres.freeze()
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(store.ping(), 0.2)
        store.database.close()

    try:
        asyncio.run(stop_while_waiting())
        for thread in set(threading.enumerate()) - others:
            thread.join(5)
            assert not thread.is_alive()
    finally:
        postgres.thaw()


@run
async def test_of_several_hosts_a_silent_one_is_passed_over(open_store, postgres):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        first_host = f"127.0.0.1:{silent.getsockname()[1]}"
        store = open_store(postgres.new_database().replace("@", f"@{first_host},"))
        for _ in range(3):  # on a busy machine, too little time may be left to migrate
            await store.database.check()
        assert store.database.is_up


@run
async def test_of_several_hosts_a_standby_is_passed_over(open_store, postgres):
    with Postgres() as standby:
        standby.crash()
        (standby.folder / "data/standby.signal").touch()
        standby.start()
        url = postgres.new_database().replace("@", f"@{standby.host}:{standby.port},")
        with standby.connect() as connection:
            assert connection.execute("SELECT pg_is_in_recovery()").fetchone() == (True,)
        store = open_store(url.rpartition("/")[0] + "/postgres")
        assert await store.save(new("a"), done("a")) is None


@run
async def test_a_connection_that_may_only_read_is_replaced(open_store, postgres):
    """After a failover, a name may lead to the old primary for a while."""
    url = postgres.new_database()
    await open_store(url).ping()
    store = open_store(url)
    alter = f"ALTER DATABASE {url.rpartition('/')[2]}"
    with postgres.connect() as connection:
        connection.execute(f"{alter} SET default_transaction_read_only = on")
        assert await store.get("t", "a") is None
        connection.execute(f"{alter} RESET default_transaction_read_only")
    assert await store.save(new("a"), done("a")) is None


@run
async def test_in_sqlite_a_lease_does_not_wait_behind_all_clients(open_store, tmp_path):
    store = open_store(f"sqlite:///{tmp_path}/a.db")
    lease = await store.create_job(new("a"), "m", b"", b"")
    writes = [
        asyncio.create_task(store.database.run(Lane.WRITE, lambda _: time.sleep(0.05)))
        for _ in range(30)
    ]
    await writes[0]
    for _ in range(3):
        await store.append({lease: []})
    assert not writes[-1].done()
    for write in writes:
        write.cancel()


async def fill_and_check(store):
    chance, stored = random.Random(0), {}
    with pytest.raises(FullError):  # noqa: PT012
        for name in map(str, range(200)):
            body = chance.randbytes(100_000)
            await store.save(new(name), done(name, body))
            stored[name] = body
    assert stored
    for name, body in stored.items():
        assert (await store.get("t", name)).body == body
    assert store.database.error_counts["full"] == 1


needs_mounts = pytest.mark.skipif("ISOLATED" not in os.environ, reason="it mounts a small disk")


@pytest.fixture
def small_disk(tmp_path):
    disk = tmp_path / "disk"
    disk.mkdir()
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=2m", "tmpfs", disk], check=True)
    yield disk
    subprocess.run(["umount", "--lazy", disk], check=True)


@needs_mounts
@run
async def test_sqlite_on_a_full_disk_says_so_and_keeps_all(open_store, small_disk):
    store = open_store(f"sqlite:///{small_disk}/a.db")
    await fill_and_check(store)
    subprocess.run(["mount", "-o", "remount,size=9m", small_disk], check=True)
    await store.save(new("later"), done("later"))


@needs_mounts
@run
async def test_postgres_on_a_full_disk_says_so_and_keeps_all(open_store, postgres):
    with postgres.database_on_small_disk(mib=10) as (url, _):
        await fill_and_check(open_store(url))
