"""`continue_run` and `send_or_start`, in the cases that the model's short sequences do not reach."""

import asyncio

import pytest

from flarestep.core.model._status import State
from flarestep.runtime._rows import DEFAULT_RETENTION, EventRow, Signal
from tests.stores.support import lease_one, new, start, step, wait


async def take(store, lease, number):
    return (await store.take_event(lease, wait(f"wait:{number}"), "message"))[1].data


async def test_continuing_keeps_the_events_in_order_with_the_held_ones_first(store):
    lease = await start(store)
    for name in "abcd":
        await store.post_event("run", "message", name, name)
    assert [await take(store, lease, number) for number in range(3)] == ["a", "b", "c"]
    await store.record(lease, step(claimed=True))
    held = [EventRow("message", name, name) for name in "bc"]
    assert await store.continue_run(lease, "second", held) is Signal.GO
    assert await store.continue_run(lease, "third", held) is Signal.LOST
    assert await store.record(lease, step()) is Signal.LOST
    await store.post_event("run", "message", "a", "again")
    leased = await lease_one(store)
    assert (leased.envelope, leased.steps) == ("second", [])
    assert [await take(store, leased.lease, number) for number in range(4)] == ["b", "c", "d", None]


async def test_a_generation_remembers_the_last_thousand_ids(store):
    lease = await start(store)
    await asyncio.gather(*(store.post_event("run", "message", str(number), "first") for number in range(1002)))
    await asyncio.gather(*(take(store, lease, number) for number in range(1002)))
    await store.continue_run(lease, "second", [])
    for number in (0, 1, 2, 1001):
        await store.post_event("run", "message", str(number), f"{number} again")
    lease = (await lease_one(store)).lease
    assert [await take(store, lease, number) for number in range(3)] == ["0 again", "1 again", None]


@pytest.mark.parametrize(("state", "unread"), [(State.COMPLETE, "ab"), (State.CANCELLED, "ab"), (State.FAILED, "b")])
async def test_a_held_event_is_unread_unless_a_retry_will_find_it(store, state, unread):
    lease = await start(store)
    for name in "ab":
        await store.post_event("run", "message", name, name)
    await take(store, lease, 1)
    await store.finish(lease, state, None, None, 1000, [EventRow("message", "a", "a")])
    assert (await store.read("run")).unread == tuple(("message", name) for name in unread)


async def test_each_unread_event_starts_one_generation_at_most(backend, store, clock):
    started = [await store.send_or_start(new()._replace(envelope=name), "message", name, name) for name in "abc"]
    assert started == [True, False, False]
    for envelope in "abc":
        leased = await lease_one(store)
        assert leased.envelope == envelope
        await store.finish(leased.lease, State.COMPLETE, "1", None, 0)
    assert (await store.read("run")).state is State.COMPLETE
    clock.now += 1
    assert await store.prune(9, DEFAULT_RETENTION) == (["run"], False)
    assert backend.leftovers(store) == []


async def test_the_children_of_an_earlier_generation_are_pruned(store, clock):
    lease = await start(store)
    await store.finish(await start(store, "child", parent_id="run"), State.COMPLETE, "1", None, 0)
    clock.now += 1
    await store.continue_run(lease, "second", [])
    assert await store.prune(9, DEFAULT_RETENTION) == (["child"], False)
