import asyncio

import pytest

from flarestep.core.model._status import State
from flarestep.runtime._rows import CANCELLING, Lease, LeasedRun, LeasedRuns, Progress, Signal
from tests.stores.support import (
    FINISHED,
    LEASE,
    START,
    lease_one,
    new,
    put_in,
    standing,
    start,
    step,
    wait,
)


def ids(due):
    return [leased.lease.id for leased in due.runs]


async def test_a_due_run_is_leased(store, clock):
    await store.create([new()])
    clock.now += 5
    (leased,), next_due = await store.lease_due(["orders"], 10, LEASE)
    assert leased == LeasedRun(Lease("run", leased.lease.epoch), new().envelope, [], 0, None, False)
    assert await standing(store) == (State.RUNNING, next_due) == (State.RUNNING, clock.now + LEASE)
    assert await store.lease_due(["orders"], 10, LEASE) == LeasedRuns([], next_due)


async def test_longest_due_first_within_a_workflow(store, clock):
    await store.create([new("late", start_at=START + 9), new("z", "refunds", start_at=START + 5)])
    await store.create([new("y", start_at=START + 5), new("first", "refunds"), new("foreign", "mail")])
    clock.now += 10
    due = await store.lease_due(["orders", "refunds", "orders"], 3, LEASE)
    assert (ids(due), due.next_due) == (["first", "y", "z"], START + 9)


async def test_a_run_is_due_at_its_time_and_not_before(store, clock):
    await store.create([new(start_at=START + 10)])
    clock.now += 9
    assert await store.lease_due(["orders"], 1, LEASE) == LeasedRuns([], START + 10)
    clock.now += 1
    assert await store.lease_due(["orders"], 0, LEASE) == LeasedRuns([], START + 10)
    assert ids(await store.lease_due(["orders"], 1, LEASE)) == ["run"]


@pytest.mark.parametrize("state", [State.WAITING, State.BLOCKED, State.PAUSED, *FINISHED])
@pytest.mark.parametrize("only", [None, ["run"]])
async def test_a_run_with_no_due_time_is_never_leased(store, clock, state, only):
    await put_in(store, state)
    clock.now += 10 * LEASE
    assert await store.lease_due(["orders"], 1, LEASE, only) == LeasedRuns([], None)


async def test_only_names_the_candidates(store):
    await store.create([new("other"), new("mine", "refunds"), new("later", start_at=START + 7)])
    assert await store.lease_due(["orders"], 9, LEASE, []) == LeasedRuns([], None)
    due = await store.lease_due(["orders"], 9, LEASE, ["later", "mine", "mine", "missing"])
    assert (ids(due), due.next_due) == (["mine"], START + 7)


async def test_a_lease_that_ran_out_is_recovered_with_its_steps(store, clock):
    lease = await start(store)
    await store.record(lease, step(data="1"))
    for recoveries in (1, 2):
        clock.now += LEASE
        leased = await lease_one(store)
        assert (leased.recoveries, leased.steps) == (recoveries, [step(data="1")])
        assert leased.lease.epoch > lease.epoch
        lease = leased.lease


@pytest.mark.parametrize("only", [None, ["run", "later"]])
async def test_a_lease_that_ran_out_while_the_request_was_on_its_way_is_left(store, clock, only):
    await start(store)
    clock.now += LEASE + 1
    await store.create([new("later")])
    due = await store.lease_due(["orders"], 5, LEASE, only, START + LEASE - 1)
    assert (ids(due), due.next_due) == (["later"], START + LEASE)
    assert ids(await store.lease_due(["orders"], 5, LEASE, only, START + LEASE)) == ["run"]


@pytest.mark.parametrize(
    ("write", "left"),
    [
        (lambda store, lease: store.record(lease, step()), 0),
        (lambda store, lease: store.record(lease, step(progress=Progress.RUNNING)), 1),
        (lambda store, lease: store.take_event(lease, wait(), "approval"), 0),
        (lambda store, lease: store.take_event(lease, wait(wake_at=START * 2), "approval"), 1),
    ],
)
async def test_only_a_done_step_resets_recoveries(store, clock, write, left):
    await start(store)
    clock.now += LEASE
    lease = (await lease_one(store)).lease
    await write(store, lease)
    await store.park(lease, State.QUEUED, clock.now, [], [])
    assert (await lease_one(store)).recoveries == left


async def test_renewal_moves_only_the_leases_that_are_current(store, clock):
    kept, stale = await start(store, "kept"), await start(store, "stale")
    clock.now += LEASE
    leases = [kept, Lease("stale", stale.epoch - 1), Lease("missing", 1)]
    assert await asyncio.to_thread(store.renew, leases, LEASE) == [Signal.GO, Signal.LOST, Signal.LOST]
    assert await standing(store, "kept") == (State.RUNNING, clock.now + LEASE)
    assert ids(await store.lease_due(["orders"], 9, LEASE)) == ["stale"]


async def test_a_recovered_run_carries_its_requests(store, clock):
    await start(store, "paused")
    await start(store, "cancelled")
    await store.pause("paused")
    await store.cancel("cancelled")
    clock.now += LEASE
    due = await store.lease_due(["orders"], 9, LEASE)
    assert [(leased.pausing, leased.ending) for leased in due.runs] == [(True, None), (False, CANCELLING)]
