from contextlib import ExitStack, closing

import pytest

from tests.stores.support import PostgresBackend


@pytest.fixture
def backend_on():
    """Gives a backend on a URL, and closes its stores afterwards."""
    with ExitStack() as stack:
        yield lambda url: stack.enter_context(closing(PostgresBackend(url)))


@pytest.fixture
def backend(backend_on, shared_postgres):
    return backend_on(shared_postgres.url)
