import asyncio

import pytest

from flarestep.core.model._status import State
from flarestep.runtime._rows import CANCELLING, Progress, RunRow, Signal, Verdict
from tests.stores.support import (
    FINISHED,
    LEASE,
    START,
    UNFINISHED,
    lease_one,
    new,
    note,
    put_in,
    snapshot,
    standing,
    start,
    state_of,
    step,
    steps_of,
)


async def test_a_missing_run_is_refused(store):
    verdicts = await asyncio.gather(
        store.cancel("run"),
        store.pause("run"),
        store.resume("run"),
        store.retry("run", note()),
        store.restart("run", "token", repeat_effects=True),
        store.post_event("run", "approval", "1", ""),
    )
    assert verdicts == [Verdict.MISSING] * 6
    assert await snapshot(store) == (None, None, [])


@pytest.mark.parametrize("state", FINISHED)
async def test_a_finished_run_is_refused(store, state):
    await put_in(store, state)
    before = await snapshot(store)
    assert await store.cancel("run") is (Verdict.OK if state is State.CANCELLED else Verdict.ENDED)
    assert [await store.pause("run"), await store.resume("run")] == [Verdict.ENDED] * 2
    assert await snapshot(store) == before


@pytest.mark.parametrize("state", [state for state in UNFINISHED if state is not State.RUNNING])
async def test_cancel_ends_an_idle_run_at_once(store, state):
    await put_in(store, state)
    assert await store.cancel("run") is Verdict.OK
    assert await standing(store) == (State.CANCELLED, None)


@pytest.mark.parametrize("state", [State.QUEUED, State.WAITING, State.BLOCKED, State.PAUSED])
async def test_cancel_leaves_undoing_to_a_worker(store, state):
    await put_in(store, state, steps=[step(undoable=True)])
    assert await store.cancel("run") is Verdict.OK
    assert await store.pause("run") is Verdict.ENDED
    leased = await lease_one(store)
    assert (leased.ending, leased.pausing) == (CANCELLING, False)


async def test_cancel_lifts_a_pause_that_was_asked(store):
    lease = await start(store)
    await store.pause("run")
    await store.cancel("run")
    await store.park(lease, State.WAITING, None, [], [])
    assert await standing(store) == (State.QUEUED, START)


@pytest.mark.parametrize("state", [State.QUEUED, State.WAITING, State.BLOCKED, State.PAUSED])
async def test_pause_and_resume_an_idle_run(store, clock, state):
    await put_in(store, state)
    assert await store.pause("run") is Verdict.OK
    assert await standing(store) == (State.PAUSED, None)
    clock.now += 1
    assert await store.resume("run") is Verdict.OK
    assert await standing(store) == (State.QUEUED, START + 1)


@pytest.mark.parametrize("state", [State.WAITING, State.BLOCKED])
async def test_resume_makes_a_parked_run_due(store, state):
    await put_in(store, state)
    await store.resume("run")
    assert await standing(store) == (State.QUEUED, START)


async def test_resume_does_not_start_a_run_early(store):
    await store.create([new(start_at=START + 9)])
    await store.pause("run")
    await store.resume("run")
    assert await standing(store) == (State.SCHEDULED, START + 9)


async def test_resume_withdraws_a_pause_and_keeps_the_lease(store):
    lease = await start(store)
    await store.pause("run")
    assert await store.resume("run") is Verdict.OK
    assert await standing(store) == (State.RUNNING, START + LEASE)
    assert await store.record(lease, step()) is Signal.GO


@pytest.mark.parametrize("state", [State.RUNNING, State.WAITING, State.PAUSED, *FINISHED])
async def test_restart_begins_afresh(store, state):
    await put_in(store, state, steps=[step(undoable=True)])
    await store.post_event("run", "other", "1", "")
    assert await store.restart("run", "token", repeat_effects=False) is Verdict.OK
    row = RunRow("run", "orders", State.QUEUED, START, START, START, None, None, [])
    assert await snapshot(store) == (row, (new().envelope, []), [])
    await store.post_event("run", "other", "1", "")
    assert await store.buffered_types("run") == ["other"]
    await store.cancel("run")
    assert await state_of(store) is State.CANCELLED


async def test_a_resent_restart_does_not_drop_new_work(store):
    await start(store)
    await store.restart("run", "token", repeat_effects=True)
    await store.record((await lease_one(store)).lease, step(claimed=True))
    before = await snapshot(store)
    assert await store.restart("run", "token", repeat_effects=True) is Verdict.OK
    assert await snapshot(store) == before


async def test_restart_refuses_an_effect_even_when_its_row_was_replaced(store):
    await put_in(store, State.FAILED, steps=[step(progress=Progress.RUNNING, claimed=True), step()])
    await store.retry("run", note())
    assert await store.restart("run", "token", repeat_effects=False) is Verdict.HAS_EFFECTS
    assert await store.restart("run", "token", repeat_effects=True) is Verdict.OK
    assert await store.restart("run", "another", repeat_effects=False) is Verdict.OK


async def test_retry_adds_its_note_last_and_forgets_nothing(store):
    lease = await start(store)
    await store.record(lease, step("step:kept", 10))
    await store.record(lease, step("step:failed", 9))
    await store.post_event("run", "approval", "1", "")
    await store.begin_ending(lease, '"error"')
    await store.finish(lease, State.FAILED, None, '"error"')
    assert await store.retry("run", note()) is Verdict.OK
    leased = await lease_one(store)
    assert (leased.steps, leased.ending) == ([step("step:failed", 9), step("step:kept", 10), note(position=11)], None)
    assert ((await store.read("run")).error, await store.buffered_types("run")) == (None, ["approval"])


@pytest.mark.parametrize("state", [State.RUNNING, State.WAITING, State.COMPLETE, State.CANCELLED])
async def test_retry_refuses_a_run_that_has_not_failed(store, state):
    await put_in(store, state, steps=[step()])
    assert await store.retry("run", note()) is Verdict.NOT_FAILED
    assert (await state_of(store), await steps_of(store)) == (state, [step()])


async def test_retry_refuses_a_run_whose_undo_began(store):
    await put_in(store, State.FAILED, steps=[step("undo:charge", progress=Progress.RUNNING)])
    before = await snapshot(store)
    assert await store.retry("run", note()) is Verdict.UNDONE
    assert await snapshot(store) == before


async def test_a_repeated_retry_does_nothing_even_after_another_failure(store):
    await put_in(store, State.FAILED)
    assert [await store.retry("run", note()), await store.retry("run", note())] == [Verdict.OK] * 2
    await store.finish((await lease_one(store)).lease, State.FAILED, None, None)
    assert (await store.retry("run", note()), await state_of(store)) == (Verdict.OK, State.FAILED)
    assert (await store.retry("run", note(2)), await state_of(store)) == (Verdict.OK, State.QUEUED)
    assert await steps_of(store) == [note(1, 1), note(2, 2)]
