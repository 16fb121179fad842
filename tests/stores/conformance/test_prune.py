import pytest

from flarestep.core.model._status import RunFilter, State
from flarestep.core.values._durations import DAY
from flarestep.runtime._rows import DEFAULT_RETENTION, Retention, Verdict
from flarestep.runtime._store import LONGEST_REPRIEVE, SWEEPER_PATIENCE
from tests.stores.support import (
    LEASE,
    START,
    UNFINISHED,
    lease_one,
    new,
    note,
    prune,
    put_in,
    snapshot,
    start,
    step,
    wait,
)


async def pruned_after(store, clock, millis):
    clock.now += millis
    return (await prune(store))[0]


async def test_each_run_goes_by_its_own_retention_whoever_prunes(store, clock):
    for run_id, state, retention in [("a", State.COMPLETE, 30), ("b", State.FAILED, 20), ("c", State.CANCELLED, 10)]:
        await store.finish(await start(store, run_id), state, None, None, retention)
    clock.now += 10
    assert await store.prune(9, Retention(0, 0)) == ([], False)
    clock.now += 20
    assert await prune(store, 1) == (["c"], True)
    assert await prune(store, 1) == (["b"], False)
    assert [row.id for row in (await store.list_runs(RunFilter(), 9, None))[0]] == ["a"]


async def test_a_cancelled_run_gets_the_retention_of_its_workflows_worker(store, clock):
    await store.attend("gone", ["orders"], 1, 90 * DAY)
    await store.attend("another", ["reports"], LEASE, 0)
    clock.now += DAY
    await store.create([new("known"), new("unknown", "refunds")])
    assert [await store.cancel("known"), await store.cancel("unknown")] == [Verdict.OK] * 2
    assert await pruned_after(store, clock, DEFAULT_RETENTION.usual) == []
    assert await pruned_after(store, clock, 1) == ["unknown"]
    assert await pruned_after(store, clock, 83 * DAY) == ["known"]


@pytest.mark.parametrize("state", UNFINISHED)
async def test_a_live_run_is_never_pruned(store, clock, state):
    await put_in(store, state)
    assert await pruned_after(store, clock, START) == []


async def test_a_run_that_was_reopened_is_not_pruned(store, clock):
    await put_in(store, State.FAILED, "retried")
    await put_in(store, State.FAILED, "restarted")
    await store.retry("retried", note())
    await store.restart("restarted", "token", repeat_effects=False)
    assert await pruned_after(store, clock, START) == []


@pytest.mark.parametrize(
    ("state", "key", "is_kept"),
    [
        (State.FAILED, "step:charge", True),
        (State.FAILED, "undo:charge", False),
        (State.COMPLETE, "step:charge", False),
        (State.CANCELLED, "step:charge", False),
    ],
)
async def test_a_child_is_kept_while_its_parent_lives_or_can_be_retried(store, clock, state, key, is_kept):
    parent = await start(store)
    await put_in(store, State.COMPLETE, "child", parent_id="run")
    assert await pruned_after(store, clock, 10 * DAY) == []
    await store.record(parent, step(key))
    await store.finish(parent, state, None, None, 5 * DAY)
    assert await pruned_after(store, clock, LONGEST_REPRIEVE + 1) == ([] if is_kept else ["child"])
    gone = await pruned_after(store, clock, 5 * DAY) + await pruned_after(store, clock, LONGEST_REPRIEVE + 1)
    assert gone == (["run", "child"] if is_kept else ["run"])


@pytest.mark.parametrize("link", ["parent_id", "starter_id"])
async def test_a_restart_is_refused_once_a_run_that_it_started_is_pruned(store, clock, link):
    parent = await start(store)
    await put_in(store, State.COMPLETE, "child", **{link: "run"})
    await store.finish(parent, State.COMPLETE, None, None, DAY)
    assert await pruned_after(store, clock, 1) == ["child"]
    assert await store.restart("run", "1", repeat_effects=False) is Verdict.CHILD_PRUNED
    assert await store.restart("run", "2", repeat_effects=True) is Verdict.OK
    assert await store.restart("run", "3", repeat_effects=False) is Verdict.OK


async def test_a_dispatched_run_is_kept_only_for_a_starter_that_will_dispatch_it_again(store, clock):
    for run_id in ("once", "twice"):
        await start(store, run_id)
        await put_in(store, State.COMPLETE, f"of-{run_id}", starter_id=run_id)
    await store.restart("twice", "token", repeat_effects=False)
    assert await pruned_after(store, clock, 1) == ["of-once"]
    await store.finish((await lease_one(store, "twice")).lease, State.COMPLETE, None, None, DAY)
    assert await pruned_after(store, clock, 2) == ["of-twice"]


@pytest.mark.parametrize("link", ["parent_id", "starter_id"])
async def test_a_run_owes_nothing_to_the_child_of_an_earlier_run_with_its_id(store, clock, link):
    await put_in(store, State.COMPLETE)
    await store.finish(await start(store, "child", **{link: "run"}), State.COMPLETE, None, None, DAY)
    assert await pruned_after(store, clock, 1) == ["run"]
    await start(store)
    assert await pruned_after(store, clock, DAY) == ["child"]
    assert await store.restart("run", "token", repeat_effects=False) is Verdict.OK


async def test_pruned_ids_are_kept_until_swept_but_only_for_a_sweeper(store, clock):
    async def end_and_prune(*run_ids):
        for run_id in run_ids:
            await put_in(store, State.COMPLETE, run_id)
        assert await pruned_after(store, clock, 1) == list(run_ids)

    await end_and_prune("before")
    assert await store.sweep([], 9) == []
    await end_and_prune("a", "b")
    assert len(await store.sweep([], 1)) == 1
    assert sorted(await store.sweep([], 9)) == ["a", "b"]
    assert await store.sweep(["a"], 9) == await store.sweep(["a"], 9) == ["b"]
    clock.now += SWEEPER_PATIENCE
    await end_and_prune("after")
    assert await store.sweep(["b"], 9) == []


async def test_pruning_leaves_nothing_behind(store, backend, clock):
    lease = await start(store)
    await store.record(lease, step(claimed=True))
    await store.post_event("run", "approval", "consumed", "1")
    await store.post_event("run", "unread", "1", "2")
    await store.take_event(lease, wait(), "approval")
    await put_in(store, State.FAILED, "child", parent_id="run", workflow="refunds")
    await put_in(store, State.COMPLETE, "other", starter_id="run")
    await store.park(lease, State.BLOCKED, START + 9, ["never"], ["hold"], "build")
    await store.cancel("run")
    assert backend.leftovers(store)
    await pruned_after(store, clock, DEFAULT_RETENTION.usual + 1)
    assert backend.leftovers(store) == []
    assert await store.create([new()]) == [True]
    assert (await snapshot(store))[1:] == ((new().envelope, []), [])
