"""Blocked runs that workers with other code try again, and who serves a workflow."""

import pytest

from flarestep.core.model._status import State
from flarestep.runtime._rows import Signal
from flarestep.runtime._store import BLOCKED, MAX_BUILDS
from tests.stores.support import LEASE, START, Ear, lease_one, new, note, standing, start, step


async def block(store, lease, build):
    assert await store.park(lease, State.BLOCKED, None, ["answer"], ["hold"], build) is Signal.GO


async def heal(store, build, limit=9, workflows=("orders",)):
    return await store.lease_blocked(workflows, build, limit, LEASE)


async def test_each_build_gets_one_try(store):
    ear, first = Ear(store), await start(store)
    await store.record(first, step())
    await block(store, first, "one")
    assert await ear.hears(BLOCKED)
    assert await heal(store, "one") == await heal(store, "two", workflows=["refunds"]) == []
    (leased,) = await heal(store, "two")
    assert (leased.envelope, leased.steps, leased.recoveries) == (new().envelope, [step()], 0)
    assert leased.lease.epoch > first.epoch
    assert (await standing(store), (await store.read("run")).holds) == ((State.RUNNING, START + LEASE), [])
    assert await heal(store, "three") == []
    await block(store, leased.lease, "two")
    assert await heal(store, "one") == await heal(store, "two") == []
    assert len(await heal(store, "tw")) == 1


async def test_runs_are_found_among_those_that_the_build_has_tried(store):
    for index, build in enumerate("abcabc"):
        await block(store, await start(store, f"{build}{index}", workflow=("orders", "refunds")[index == 5]), build)
    batches = [await heal(store, "b", 3, ["orders", "refunds"]) for _ in range(3)]
    assert [len(batch) for batch in batches] == [3, 1, 0]
    assert sorted(run.lease.id for batch in batches for run in batch) == ["a0", "a3", "c2", "c5"]


@pytest.mark.parametrize("request_name", ["pause", "resume", "cancel"])
async def test_a_run_that_is_no_longer_blocked_is_left_alone(store, request_name):
    await block(store, await start(store), "one")
    await getattr(store, request_name)("run")
    assert await heal(store, "two") == []


async def test_a_resume_keeps_the_builds(store):
    await block(store, await start(store), "one")
    await store.resume("run")
    await block(store, (await lease_one(store)).lease, "two")
    assert await heal(store, "one") == []


@pytest.mark.parametrize("how", [State.WAITING, State.QUEUED, State.BLOCKED, State.FAILED, "restart"])
async def test_a_run_that_has_moved_forgets_its_builds(store, how):
    await block(store, await start(store), "one")
    (leased,) = await heal(store, "two")
    if how is State.FAILED:
        await store.finish(leased.lease, how, None, None)
        await store.retry("run", note())
    elif how == "restart":
        await store.restart("run", "token", repeat_effects=False)
    else:
        await store.park(leased.lease, how, None, [], [])
        assert await heal(store, "three") == []
        await store.resume("run")
    await block(store, (await lease_one(store)).lease, "two")
    assert len(await heal(store, "one")) == 1


async def test_only_the_latest_builds_are_remembered(store):
    await block(store, await start(store), "0")
    for build in map(str, range(1, MAX_BUILDS + 1)):
        await block(store, (await heal(store, build))[0].lease, build)
    assert [len(await heal(store, build)) for build in ("1", "0")] == [0, 1]


async def test_holds_and_builds_are_any_text(store):
    texts = ['line\nbreak "quoted" \\ \0 żółć 💳 ' * 200, "", "=,|"]
    await store.park(await start(store), State.BLOCKED, None, [], texts, texts[0])
    assert (await store.read("run")).holds == texts
    assert [len(await heal(store, build)) for build in texts[:2]] == [0, 1]


async def test_a_workflow_is_served_while_any_of_its_workers_attends(store, clock):
    workflows = ["refunds", "reports", "orders"]
    assert await store.served(workflows) == []
    await store.attend("one", ["orders", "refunds"], 10, 0)
    await store.attend("two", ["orders"], 20, 0)
    clock.now += 9
    assert await store.served(workflows) == ["refunds", "orders"]
    clock.now += 1
    assert await store.served(workflows) == ["orders"]
    await store.attend("three", ["orders"], 5, 0)
    await store.attend("two", ["orders"], 0, 0)
    assert await store.served(workflows) == ["orders"]
    await store.attend("three", ["orders"], 0, 0)
    assert await store.served(workflows) == []
