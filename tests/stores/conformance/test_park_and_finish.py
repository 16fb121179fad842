import pytest

from flarestep.core.model._status import State
from flarestep.core.values._names import child_event_type
from flarestep.runtime._rows import CANCELLING, Progress, RunRow, Signal, Verdict
from tests.stores.support import FINISHED, START, lease_one, new, put_in, snapshot, standing, start, wait


@pytest.mark.parametrize("state", [State.WAITING, State.BLOCKED, State.QUEUED])
async def test_a_parked_run_wakes_at_its_time(store, clock, state):
    lease = await start(store)
    clock.now += 1
    assert await store.park(lease, state, START + 9, [], ["a\nb", "c"]) is Signal.GO
    trouble = {"cause": "unknown", "troubled_at": START + 1} if state is State.BLOCKED else {}
    assert await store.read("run") == RunRow(
        "run", "orders", state, START, START + 1, START + 9, None, None, ["a\nb", "c"], **trouble
    )
    clock.now += 8
    assert (await lease_one(store)).recoveries == 0
    assert (await store.read("run")).holds == []


async def test_a_run_queued_with_no_time_is_due_now(store):
    await store.park(await start(store), State.QUEUED, None, [], [])
    assert await standing(store) == (State.QUEUED, START)


@pytest.mark.parametrize(
    ("posted", "expected"), [("approval", (State.QUEUED, START)), ("other", (State.WAITING, None))]
)
async def test_an_event_just_before_the_park_is_not_slept_through(store, posted, expected):
    lease = await start(store)
    await store.post_event("run", posted, "1", "")
    assert await store.park(lease, State.WAITING, None, ["first", "approval"], []) is Signal.GO
    assert await standing(store) == expected


async def test_a_pause_wins_over_a_timer_and_an_event(store):
    lease = await start(store)
    await store.post_event("run", "approval", "1", "")
    await store.pause("run")
    assert await store.park(lease, State.WAITING, START + 1, ["approval"], []) is Signal.GO
    assert await standing(store) == (State.PAUSED, None)


async def test_a_cancel_just_before_the_park_is_not_slept_through(store):
    lease = await start(store)
    await store.cancel("run")
    assert await store.park(lease, State.WAITING, START + 99, [], []) is Signal.GO
    assert await standing(store) == (State.QUEUED, START)
    await store.park((await lease_one(store)).lease, State.WAITING, START + 99, [], [])
    assert await standing(store) == (State.WAITING, START + 99)


async def test_an_ending_that_was_seen_lets_the_run_park(store):
    lease = await start(store)
    await store.cancel("run")
    assert await store.begin_ending(lease, '"failure"') == CANCELLING
    await store.park(lease, State.WAITING, START + 99, [], [])
    assert await standing(store) == (State.WAITING, START + 99)


async def test_the_first_ending_stays_and_lifts_a_pause(store):
    lease = await start(store)
    await store.pause("run")
    assert await store.begin_ending(lease, '"first"') == await store.begin_ending(lease, '"second"') == '"first"'
    assert await store.cancel("run") is Verdict.OK
    await store.park(lease, State.WAITING, START, [], [])
    leased = await lease_one(store)
    assert (leased.ending, leased.pausing) == ('"first"', False)
    assert await store.finish(leased.lease, State.FAILED, None, '"first"') is Signal.GO


@pytest.mark.parametrize("state", FINISHED)
async def test_finish_stores_the_outcome_despite_a_pause(store, clock, state):
    lease = await start(store)
    await store.pause("run")
    clock.now += 1
    assert await store.finish(lease, state, "1", "2") is Signal.GO
    trouble = {"cause": "unknown", "troubled_at": START + 1} if state is State.FAILED else {}
    assert await store.read("run") == RunRow("run", "orders", state, START, START + 1, None, "1", "2", [], **trouble)


@pytest.mark.parametrize("state", [State.COMPLETE, State.FAILED])
async def test_a_run_that_is_to_be_cancelled_ends_no_other_way(store, state):
    lease = await start(store)
    await store.cancel("run")
    before = await snapshot(store)
    assert await store.finish(lease, state, "1", None) is Signal.END
    assert await snapshot(store) == before
    assert await store.finish(lease, State.CANCELLED, None, None) is Signal.GO


@pytest.mark.parametrize("state", FINISHED)
async def test_the_end_of_a_child_wakes_its_parent(store, state):
    await store.park(await start(store), State.WAITING, None, [child_event_type("child")], [])
    await put_in(store, state, "child", parent_id="run")
    _, row = await store.take_event((await lease_one(store)).lease, wait(), child_event_type("child"))
    assert (row.progress, row.data) == (Progress.DONE, "")


async def test_a_parent_hears_each_time_that_its_child_ends(store):
    lease = await start(store)
    await store.create([new("child", parent_id="run")])
    for turn in "12":
        await store.cancel("child")
        assert (await store.take_event(lease, wait(f"wait:{turn}"), child_event_type("child")))[1].data == ""
        await store.restart("child", turn, repeat_effects=False)


async def test_a_child_ends_without_a_live_parent(store):
    await put_in(store, State.COMPLETE, "finished")
    for parent in ("finished", "missing"):
        await put_in(store, State.COMPLETE, f"child-of-{parent}", parent_id=parent)
        assert await store.buffered_types(parent) == []


async def test_runs_are_created_with_an_end_and_not_without_one(store):
    lease = await start(store)
    await store.cancel("run")
    assert await store.finish(lease, State.FAILED, None, "1", runs=[new("overtaken")]) is Signal.END
    assert await store.finish(lease, State.CANCELLED, None, "1", runs=[new("alert")]) is Signal.GO
    assert await store.finish(lease, State.CANCELLED, None, "1", runs=[new("repeated")]) is Signal.LOST
    assert [await store.read(name) for name in ("overtaken", "repeated")] == [None, None]
    assert (await store.read("alert")).state is State.QUEUED
