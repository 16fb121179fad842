import uuid

import pytest

from tests.transactions.support import Database


@pytest.fixture(scope="session")
def postgres_database(shared_postgres):
    return Database(shared_postgres.new_database())


@pytest.fixture
def open_database(request, tmp_path):
    def open_database(kind):
        if kind == "sqlite":
            database = Database(f"sqlite:///{tmp_path}/app.db")
            database.store = database.url
        else:
            database = request.getfixturevalue("postgres_database")
            database.store = f"{database.url}?namespace={uuid.uuid4().hex}"
        database.sql("DROP TABLE IF EXISTS entries", "CREATE TABLE entries (cents INTEGER)")
        return database

    return open_database


@pytest.fixture(params=["sqlite", "postgres"])
def db(request, open_database):
    return open_database(request.param)


@pytest.fixture
def sqlite(open_database):
    return open_database("sqlite")


@pytest.fixture
def postgres(open_database):
    return open_database("postgres")
