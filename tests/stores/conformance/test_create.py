import pytest

from flarestep.core.model._status import State
from flarestep.runtime._rows import LeasedRuns, NewRun, RunRow
from flarestep.runtime._store import Store
from tests.stores.support import FINISHED, LEASE, START, UNFINISHED, new, put_in, snapshot, standing, state_of


async def test_a_new_run_is_queued_and_due(store):
    assert isinstance(store, Store)
    assert await store.create([new()]) == [True]
    assert await store.read("run") == RunRow("run", "orders", State.QUEUED, START, START, START, None, None, [])
    assert await store.history("run") == (new().envelope, [])


@pytest.mark.parametrize(
    ("start_at", "expected"),
    [
        (START + 1, (State.SCHEDULED, START + 1)),
        (START, (State.QUEUED, START)),
        (START - 1, (State.QUEUED, START)),
        (253_402_300_799_999, (State.SCHEDULED, 253_402_300_799_999)),
    ],
)
async def test_only_a_future_start_schedules(store, start_at, expected):
    await store.create([new(start_at=start_at)])
    assert await standing(store) == expected


@pytest.mark.parametrize("state", UNFINISHED + FINISHED)
async def test_an_id_that_exists_is_left_as_it_is(store, clock, state):
    await put_in(store, state)
    before = await snapshot(store)
    clock.now += 1
    assert await store.create([NewRun("run", "refunds", "other"), new("fresh")]) == [False, True]
    assert await snapshot(store) == before


async def test_the_first_of_a_batch_wins(store):
    assert await store.create([new(), NewRun("run", "orders", "other")]) == [True, False]
    assert await store.history("run") == (new().envelope, [])


async def test_empty_batches(store):
    assert await store.create([]) == []
    assert store.renew([], LEASE) == []
    assert await store.lease_due([], 10, LEASE) == LeasedRuns([], None)


async def test_a_missing_run_reads_as_nothing(store):
    assert await snapshot(store) == (None, None, [])


async def test_a_cursor_moves_with_its_runs(store):
    assert await store.advance_cursor("nightly", None, 0, []) == 0
    assert await store.advance_cursor("nightly", 0, START, [new("a"), new("b")]) == START
    assert [await state_of(store, "a"), await state_of(store, "b")] == [State.QUEUED] * 2


@pytest.mark.parametrize("expected", [None, 0, 6])
async def test_a_cursor_that_is_not_as_expected_creates_nothing(store, expected):
    await store.advance_cursor("nightly", None, 5, [])
    assert await store.advance_cursor("nightly", expected, 9, [new()]) == 5
    assert await store.advance_cursor("hourly", 5, 9, [new()]) is None
    assert await store.read("run") is None
