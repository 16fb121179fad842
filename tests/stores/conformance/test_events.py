import asyncio

import pytest

from flarestep.core.model._status import State
from flarestep.runtime._rows import Outlook, Progress, Signal, Verdict
from tests.stores.support import (
    FINISHED,
    START,
    lease_one,
    put_in,
    standing,
    start,
    state_of,
    steps_of,
    wait,
)


async def take(store, lease, key="wait:approval", event_type="approval"):
    signal, row = await store.take_event(lease, wait(key), event_type)
    assert signal is Signal.GO
    assert row in await steps_of(store)
    return row.progress, row.data


async def test_events_are_taken_oldest_first_and_once(store):
    lease = await start(store)
    for event_id, data in [("z", "1"), ("a", "2"), ("z", "duplicate")]:
        assert await store.post_event("run", "approval", event_id, data) is Verdict.OK
    assert await take(store, lease, "wait:1") == await take(store, lease, "wait:1") == (Progress.DONE, "1")
    assert await store.buffered_types("run") == ["approval"]
    assert await take(store, lease, "wait:2") == (Progress.DONE, "2")
    assert await store.post_event("run", "approval", "z", "after it was consumed") is Verdict.OK
    assert await take(store, lease, "wait:3") == (Progress.WAITING, None)
    assert await store.buffered_types("run") == []


async def test_a_wait_times_out_at_its_deadline_for_good(store, clock):
    lease = await start(store)
    clock.now += 999
    assert await store.take_event(lease, wait(), "approval") == (Signal.GO, wait())
    clock.now += 1
    timed_out = wait()._replace(progress=Progress.DONE, ended_at=clock.now)
    assert await store.take_event(lease, wait(), "approval") == (Signal.GO, timed_out)
    await store.post_event("run", "approval", "1", "yes")
    clock.now += 1
    assert await store.take_event(lease, wait(), "approval") == (Signal.GO, timed_out)
    assert await store.buffered_types("run") == ["approval"]


@pytest.mark.parametrize(("arrival", "data", "left"), [(1000, "yes", []), (1001, None, ["approval"])])
async def test_an_event_counts_by_when_it_arrived(store, clock, arrival, data, left):
    lease = await start(store)
    clock.now += arrival
    await store.post_event("run", "approval", "1", "yes")
    clock.now += 5000
    assert await take(store, lease) == (Progress.DONE, data)
    assert await store.buffered_types("run") == left


async def test_types_and_ids_cannot_run_together(store):
    lease = await start(store)
    pairs = [("a", "b:c"), ("a:b", "c"), ("a", "bc"), ("ab", "c"), ("1:a", "c"), ("data:1:a", ""), ("a\nb", "c")]
    for index, pair in enumerate(pairs):
        await store.post_event("run", *pair, str(index))
    assert await store.buffered_types("run") == sorted({event_type for event_type, _ in pairs})
    for index, (event_type, _) in enumerate(pairs):
        assert await take(store, lease, f"wait:{index}", event_type) == (Progress.DONE, str(index))


@pytest.mark.parametrize("state", [State.WAITING, State.BLOCKED, State.QUEUED])
async def test_only_an_awaited_type_wakes_a_run(store, state):
    await store.park(await start(store), state, START + 99, ["a\nb", "approval"], ["hold"])
    await store.post_event("run", "a", "1", "")
    assert await standing(store) == (state, START + 99)
    await store.post_event("run", "approval", "1", "")
    assert await standing(store) == (State.QUEUED, START)
    assert (await store.read("run")).holds == []


async def test_an_earlier_park_is_forgotten(store):
    await store.park(await start(store), State.WAITING, START, ["approval"], [])
    await store.park((await lease_one(store)).lease, State.WAITING, None, ["other"], [])
    await store.post_event("run", "approval", "1", "")
    assert await standing(store) == (State.WAITING, None)


@pytest.mark.parametrize("state", [State.SCHEDULED, State.RUNNING, State.PAUSED])
async def test_other_runs_buffer_an_event_and_stay(store, state):
    await put_in(store, state)
    before = await store.read("run")
    assert await store.post_event("run", "approval", "1", "") is Verdict.OK
    assert (await store.read("run"), await store.buffered_types("run")) == (before, ["approval"])


@pytest.mark.parametrize("state", FINISHED)
async def test_a_finished_run_refuses_only_new_events(store, state):
    lease = await start(store)
    await store.post_event("run", "approval", "1", "")
    await store.finish(lease, state, None, None)
    assert await store.post_event("run", "approval", "1", "") is Verdict.OK
    assert await store.post_event("run", "other", "1", "") is Verdict.ENDED
    assert await store.buffered_types("run") == ["approval"]


async def test_10000_awaited_types(store):
    types = [f"type-{index:05}" for index in range(10_000)]
    await store.park(await start(store), State.WAITING, None, types, types)
    assert (await store.read("run")).holds == types
    await store.post_event("run", types[-1], "1", "")
    assert await state_of(store) is State.QUEUED
    await asyncio.gather(*[store.post_event("run", event_type, "1", "") for event_type in types])
    assert await store.buffered_types("run") == types


async def test_a_skipped_event_is_listed_and_its_id_can_be_posted_again(store):
    lease = await start(store)
    await store.post_event("run", "approval", "1", "bad")
    await take(store, lease, "wait:1")
    for line in [*range(22), 5, 5]:
        assert await store.skip_event(lease, "approval", "1", f'"é {line}"') is Signal.GO
    await store.post_event("run", "approval", "1", "good")
    assert await take(store, lease, "wait:2") == (Progress.DONE, "good")
    await store.finish(lease, State.COMPLETE, "null", None)
    assert await store.skip_event(lease, "approval", "1", '"late"') is Signal.LOST
    assert (await store.read("run")).skipped == tuple(f'"é {line}"' for line in [2, 3, 4, *range(6, 22), 5])


@pytest.mark.parametrize("has_event", [True, False])
async def test_a_wait_keeps_its_own_data_only_while_it_is_open(store, clock, has_event):
    lease, described = await start(store), wait()._replace(data="approval\n{a, b}")
    assert await store.take_event(lease, described, "approval") == (Signal.GO, described)
    assert (await store.history("run"))[1] == [described]
    if has_event:
        await store.post_event("run", "approval", "1", "yes")
    clock.now = described.wake_at
    assert (await store.take_event(lease, described, "approval"))[1].data == ("yes" if has_event else None)


async def test_the_outlook_has_the_requests_and_the_events_that_a_run_has_yet_to_meet(store):
    lease = await start(store)
    await store.post_event("run", "approval", "1", "yes")
    await store.post_event("run", "@answer", "2", "no")
    unread = (("@answer", "2"), ("approval", "1"))
    await store.pause("run")
    assert await store.outlook("run") == Outlook(pausing=True, unread=unread)
    await store.cancel("run")
    assert await store.outlook("run") == Outlook(is_cancelling=True, unread=unread)
    await store.finish(lease, State.CANCELLED, None, None)
    assert await store.outlook("run") == await store.outlook("missing") == Outlook()
