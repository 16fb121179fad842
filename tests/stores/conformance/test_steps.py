import asyncio

import pytest

from flarestep.core.model._status import RunFilter, State
from flarestep.runtime._rows import LONG_HISTORY_ROWS, LongHistory, NewRun, Progress, Signal, Verdict
from tests.stores.support import (
    LEASE,
    START,
    lease_one,
    new,
    note,
    prune,
    start,
    step,
    steps_of,
    wait,
)

AWKWARD = [None, "", "=", "a,b,,=", "null", "line\r\nbreak\0nul", "żółć 🧾", "9007199254740993", "%d %s \\"]


async def test_a_step_is_replaced_by_its_key_and_listed_by_position(store):
    lease = await start(store)
    done = step("step:a", 10, attempts=3, ended_at=START + 1, wake_at=0, claimed=True, undoable=True, data="1")
    for row in (step("step:a", 10, Progress.RUNNING, data="old"), step("step:c", 9), step("step:b", 9), done):
        assert await store.record(lease, row) is Signal.GO
    assert await steps_of(store) == [step("step:b", 9), step("step:c", 9), done]


async def test_a_step_is_recorded_although_the_run_is_to_pause_or_end(store):
    lease = await start(store)
    await store.pause("run")
    await store.record(lease, step("step:a"))
    await store.cancel("run")
    await store.record(lease, step("step:b"))
    assert await steps_of(store) == [step("step:a"), step("step:b")]


@pytest.mark.parametrize("text", [*AWKWARD, "é" * 2**19], ids=lambda text: ascii(text)[:20])
async def test_text_comes_back_as_it_went(store, text):
    await store.create([NewRun("run", "orders", text or "")])
    leased = await lease_one(store)
    await store.record(leased.lease, step(f"step:{text!s:.200}", data=text))
    await store.post_event("run", "approval", "1", text or "")
    _, taken = await store.take_event(leased.lease, wait(), "approval")
    assert leased.envelope == taken.data == await store.begin_ending(leased.lease, text or "") == (text or "")
    await store.finish(leased.lease, State.FAILED, text, text)
    row = await store.read("run")
    assert (row.output, row.error) == (text, text)
    assert await steps_of(store) == [step(f"step:{text!s:.200}", data=text), taken]


async def test_text_that_cannot_be_stored_fails_its_own_call_alone(store):
    lease = await start(store)

    async def record(key, data):
        return await store.record(lease, step(key, data=data))

    results = await asyncio.gather(
        record("step:a", "1"), record("step:b", "\ud800"), record("step:c", "3"), return_exceptions=True
    )
    assert [type(result) for result in results] == [Signal, UnicodeEncodeError, Signal]
    assert [row.key for row in await steps_of(store)] == ["step:a", "step:c"]


async def test_a_lease_leaves_out_a_long_history_and_names_the_lease_before(store):
    lease = await start(store)
    rows = [step(f"step:{index}", index) for index in range(LONG_HISTORY_ROWS)]
    await asyncio.gather(*[store.record(lease, row) for row in rows[:-1]])

    async def lease_again():
        nonlocal lease
        await store.park(lease, State.QUEUED, START, [], [])
        (leased,), _ = await store.lease_due(["orders"], 1, 1000)
        last, lease = lease, leased.lease
        return last.epoch, leased.steps

    assert (await lease_again())[1] == rows[:-1]
    await store.record(lease, rows[-1])
    for _ in range(2):
        last_epoch, steps = await lease_again()
        assert steps == LongHistory(last_epoch)
    await store.restart("run", "token", repeat_effects=False)
    assert (await lease_again())[1] == []


async def test_a_run_of_25000_steps(store):
    lease = await start(store)
    rows = [step(f"step:{index}", index, data=str(index)) for index in range(25_000)]
    assert set(await asyncio.gather(*[store.record(lease, row) for row in rows])) == {Signal.GO}
    await store.park(lease, State.QUEUED, START, [], [])
    leased = await lease_one(store)
    assert (leased.steps, await steps_of(store)) == (LongHistory(lease.epoch), rows)
    await store.finish(leased.lease, State.FAILED, None, "1")
    assert await store.retry("run", note()) is Verdict.OK
    assert await steps_of(store) == [*rows, note(position=25_000)]


async def test_batches_of_thousands(store):
    ids = [f"run-{index}" for index in range(8200)]  # Lua unpacks 8,000 values at most
    assert await store.create([new(run_id) for run_id in ids]) == [True] * len(ids)
    leases = [leased.lease for leased in (await store.lease_due([], len(ids), LEASE, only=ids)).runs]
    assert [lease.id for lease in leases] == ids
    assert store.renew(leases, LEASE) == [Signal.GO] * len(ids)
    await asyncio.gather(*[store.finish(lease, State.COMPLETE, "1", None, -1) for lease in leases])
    assert [row.id for row in (await store.list_runs(RunFilter(), len(ids), None))[0]] == ids[::-1]
    assert await prune(store, len(ids)) == (ids, False)
