import contextlib

import pytest
import sqlalchemy

from kvbaton_router.store.settings import StoreSettings
from kvbaton_router.store.store import Store
from kvbaton_router.store.url import parse_url
from tests.support.postgres import Postgres


@pytest.fixture(scope="session")
def postgres():
    with Postgres() as server:
        yield server


@pytest.fixture(params=["sqlite", "postgresql"])
def url(request, tmp_path):
    """Of an empty database."""
    if request.param == "sqlite":
        return f"sqlite:///{tmp_path}/store.db"
    return request.getfixturevalue("postgres").new_database()


@pytest.fixture
def open_store():
    with contextlib.ExitStack() as stack:

        def open_one(url, **settings):
            store = Store(StoreSettings(url=parse_url(url), **settings))
            stack.callback(store.database.close)
            return store

        yield open_one


@pytest.fixture
def store(open_store, url):
    return open_store(url)


@pytest.fixture
def engine(url):
    """The same database, behind the store's back."""
    engine = sqlalchemy.create_engine(url.replace("postgresql:", "postgresql+psycopg:"))
    yield engine
    engine.dispose()


@pytest.fixture
def sql(engine):
    def run(statement):
        with engine.begin() as connection:
            result = connection.exec_driver_sql(statement)
            return [tuple(row) for row in result] if result.returns_rows else None

    return run
