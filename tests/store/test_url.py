from pathlib import Path

import pytest

from kvbaton.errors import SetupError
from kvbaton_cli.commands.flags import RouterFlags
from kvbaton_router.store.url import parse_url

PLAIN = {"user": "me", "password": "secret", "host": "db", "dbname": "app"}


@pytest.mark.parametrize(
    ("text", "changes"),
    [
        ("postgresql://me:secret@db/app", {}),
        ("postgres://me:secret@db/app\n", {}),
        ('\ufeff"postgresql+asyncpg://me:secret@db/app"\r\n', {}),
        ("jdbc:postgresql://db/app?user=me&password=secret&ssl=true", {"sslmode": "require"}),
        (
            "postgres://me:secret@db:6543/app?sslmode=disable",
            {"port": "6543", "sslmode": "disable"},
        ),
        ("postgres://me:secret@db/app?schema=public&pgbouncer=true", {}),
        ("postgres://me:secret@db/app?currentSchema=llm", {"options": "-c search_path=llm"}),
        ("postgres://me:se%2Fcret%40@db/app", {"password": "se/cret@"}),
        ("postgres://me:se/c@r#e:t?+%z@db/app", {"password": "se/c@r#e:t?+%z"}),
        ("postgres://me@azure:secret@db/app", {"user": "me@azure"}),
        ("postgres://me:secret@db/app?application_name=a@b", {"application_name": "a@b"}),
        ("postgres://me:secret@[::1]:5,b/app", {"host": "::1,b", "port": "5,"}),
        ("postgres://me:secret@/app?host=/run/postgresql", {"host": "/run/postgresql"}),
    ],
)
def test_postgres_is_understood_as_people_write_it(text, changes):
    url = parse_url(text)
    assert url.options == PLAIN | changes
    assert url.options["password"] not in f"{url} {url!r} {RouterFlags(store=text)}"


def test_sqlite_paths_are_as_in_sqlalchemy():
    assert parse_url("sqlite:///a b.db").path == Path.cwd() / "a b.db"
    assert parse_url("sqlite:////var/a.db?timeout=3\n").path == Path("/var/a.db")
    assert parse_url("sqlite+aiosqlite:///~/a.db").path == Path.home() / "a.db"


@pytest.mark.parametrize(
    "text",
    [
        "secret",
        "mysql://me:secret@db/app",
        "sqlite://",
        "sqlite:///:memory:",
        "sqlite:////dev/null/a.db",
        "sqlite:////tmp/",
        "sqlite:///~no-such-user/a.db",
        "postgres://me:secret",
        "postgres://me:secret?a=b@db/app",
        "postgres://me:1?secret=b@db/app",
        "postgres://me:secret%00@db/app",
        "postgres://me:secret@db/app\npostgres://db",
    ],
)
def test_a_bad_url_is_refused_without_being_quoted(open_store, text):
    with pytest.raises(SetupError, match="--store") as refusal:
        open_store(text)
    assert "secret" not in str(refusal.value)
