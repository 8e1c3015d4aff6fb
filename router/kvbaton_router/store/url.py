"""Reads --store, in the spellings that other tools put into Secrets. No error here quotes it."""

import re
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import unquote

from kvbaton.errors import SetupError

_URL = re.compile(r"(?:jdbc:)?(sqlite3?|postgres|postgresql)(?:\+\w+)?://(.*)", re.IGNORECASE)
_QUERY = re.compile(r"\?(?=\w+=)")
_HOST = re.compile(r"(\[[^\]]+\]|[^:]*)(?::(\d{1,5}))?")
_EXAMPLES = "sqlite:///responses.db or postgresql://USER:PASSWORD@HOST/DATABASE"
# Prisma's settings for its own pool of connections.
_IGNORED_OPTIONS = ("pgbouncer", "connection_limit", "pool_timeout")
# JDBC and asyncpg say `ssl` for libpq's `sslmode`.
_SSL_MODES = {"true": "require", "false": "disable"}


@dataclass(frozen=True)
class SqliteUrl:
    path: Path  # absolute

    def __str__(self) -> str:
        return f"SQLite at {self.path}"


@dataclass(frozen=True)
class PostgresUrl:
    options: dict[str, str] = field(repr=False)  # by libpq's names, with the password

    def __str__(self) -> str:
        return f"PostgreSQL at {self.options.get('host', 'its default address')}"


StoreUrl = SqliteUrl | PostgresUrl


def parse_url(text: str) -> StoreUrl:
    """Raises SetupError."""
    match = _URL.fullmatch(text.strip("\ufeff \t\r\n").strip("\"'"))
    if not match or "\0" in unquote(text):
        raise SetupError(f"--store must be a URL such as {_EXAMPLES}")
    scheme, rest = match.groups()
    if scheme.lower().startswith("sqlite"):
        return _parse_sqlite(rest)
    return _parse_postgres(rest)


def _parse_sqlite(rest: str) -> SqliteUrl:
    """As in SQLAlchemy, three slashes begin a relative path, and four an absolute one."""
    path = _QUERY.split(rest)[0].removeprefix("/")
    if not rest.startswith("/") or path in ("", ":memory:"):
        raise SetupError("--store needs a file, as in sqlite:///relative.db or sqlite:////abs.db")
    try:
        return SqliteUrl(Path(path).expanduser().absolute())
    except RuntimeError:
        raise SetupError("--store begins with a home folder that is not known") from None


def _parse_postgres(rest: str) -> PostgresUrl:
    """A password may hold @, / and # without escapes, as when a template has pasted it in."""
    location, *query = _QUERY.split(rest, maxsplit=1)
    credentials, _, address = location.rpartition("@")
    user, _, password = credentials.partition(":")
    hosts, _, database = address.partition("/")
    matches = [_HOST.fullmatch(each) for each in hosts.split(",")]
    found = [match for match in matches if match]
    if len(found) < len(matches):
        raise SetupError("--store has a port that is no number; in a password, write ? as %3F")
    parts = {
        "user": user,
        "password": password,
        "host": ",".join(match[1].strip("[]") for match in found),
        "port": ",".join(match[2] or "" for match in found),
        "dbname": database,
    }
    options = {name: unquote(value) for name, value in parts.items() if value.strip(",")}
    return PostgresUrl(options | _parse_options("".join(query)))


def _parse_options(query: str) -> dict[str, str]:
    options = {}
    for pair in filter(None, query.split("&")):
        name, _, escaped = pair.partition("=")
        value = unquote(escaped)
        if name == "ssl":
            options["sslmode"] = _SSL_MODES.get(value, value)
        elif name in ("schema", "currentSchema"):
            if value != "public":
                options["options"] = f"-c search_path={value}"
        elif name not in _IGNORED_OPTIONS:
            options[name] = value
    return options
