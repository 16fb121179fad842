"""What a limit tells its waiters, decided on a cell in memory."""

import sqlite3

import pytest

from flarestep.core.model._envelope import RunAddress
from flarestep.core.sharing._cell import decide
from flarestep.core.sharing._draft import Fate
from flarestep.core.sharing._permits import Acquire, Release
from flarestep.core.sharing._tables import SQLITE_CELL_TABLES, CellRows


@pytest.fixture
def ask():
    database = sqlite3.connect(":memory:")
    database.executescript(SQLITE_CELL_TABLES)
    rows = CellRows(lambda *query: database.execute(*query).fetchall(), "", "limit", lambda _: Fate.LIVE)

    def ask(number, now, budget=(20, 1000, 0), *, releases=False):
        holder = (RunAddress("pay", f"run-{number}"), "charge", f"nonce-{number}")
        request = Release(*holder, budget[1]) if releases else Acquire(*holder, *budget, 60_000)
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


def test_one_slow_call_does_not_send_a_new_queue_away_for_long(ask):
    one_at_a_time = (0, 0, 1)
    assert ask(0, 0, one_at_a_time) == 0
    ask(0, 5000, one_at_a_time, releases=True)
    assert max(ask(number, 5000, one_at_a_time) for number in range(1, 100)) == 1000
    assert ask(99, 15_000, one_at_a_time) == 20_000
