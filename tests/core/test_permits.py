"""What a limit tells its waiters, decided on a cell in memory."""

import sqlite3

import pytest

from flarestep.core.model._envelope import RunAddress
from flarestep.core.sharing._cell import decide
from flarestep.core.sharing._draft import Fate
from flarestep.core.sharing._permits import Acquire
from flarestep.core.sharing._tables import SQLITE_CELL_TABLES, CellRows


@pytest.fixture
def ask():
    database = sqlite3.connect(":memory:")
    database.executescript(SQLITE_CELL_TABLES)
    rows = CellRows(lambda *query: database.execute(*query).fetchall(), "", "limit", lambda _: Fate.LIVE)

    def ask(number, now):
        request = Acquire(RunAddress("pay", f"run-{number}"), "charge", f"nonce-{number}", 20, 1000, 0, 60_000)
        pause, draft = decide("limit", request, now, rows)
        rows.write_contents(draft)
        return pause

    yield ask
    database.close()


def test_a_waiter_far_back_is_not_called_early_because_one_at_the_front_is_late(ask):
    pauses = [ask(number, 0) for number in range(400)]
    assert (pauses[:20], pauses[-1] // 1000) == ([0] * 20, 19)
    # By now the first forty waiters are over two seconds late, and an overloaded worker needs no more requests.
    assert ask(399, 4500) // 1000 >= 15
