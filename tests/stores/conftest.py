from contextlib import closing

import pytest

from tests.stores.support import PostgresBackend, RedisBackend, SQLiteBackend


@pytest.fixture
def backend_of(request, tmp_path_factory):
    def make(kind):
        if kind == "postgres":
            return PostgresBackend(request.getfixturevalue("shared_postgres").url)
        if kind == "redis":
            return RedisBackend(request.getfixturevalue("shared_redis").url)
        return SQLiteBackend(":memory:" if kind == "memory" else tmp_path_factory.mktemp("store") / "runs.db")

    return make


@pytest.fixture(params=["file", "memory", "redis", "postgres"])
def backend(request, backend_of):
    with closing(backend_of(request.param)) as backend:
        yield backend


@pytest.fixture(params=["file", "redis", "postgres"])
def shared(request, backend_of):
    """A backend that several store objects can open."""
    with closing(backend_of(request.param)) as backend:
        yield backend


@pytest.fixture
def store(backend):
    return backend.open()


@pytest.fixture
def clock(backend):
    return backend.clock
