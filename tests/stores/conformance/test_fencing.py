import pytest

from flarestep.core.model._status import State
from flarestep.runtime._rows import Signal
from tests.stores.support import LEASE, START, lease_one, new, note, prune, put_in, snapshot, start, step, wait


async def renew(store, lease):
    return store.renew([lease], 7 * LEASE)[0]


async def take_event(store, lease):
    signal, _ = await store.take_event(lease, wait(), "approval")
    return signal


async def begin_ending(store, lease):
    return Signal.LOST if await store.begin_ending(lease, '"failure"') is None else Signal.GO


WRITES = {
    "renew": renew,
    "record": lambda store, lease: store.record(lease, step(claimed=True)),
    "set_recoveries": lambda store, lease: store.set_recoveries(lease, 5),
    "take_event": take_event,
    "park": lambda store, lease: store.park(lease, State.BLOCKED, None, ["other"], ["hold"]),
    "begin_ending": begin_ending,
    "finish": lambda store, lease: store.finish(lease, State.FAILED, None, '"stale"'),
}


async def taken_over(store, clock, lease):
    clock.now += LEASE
    await lease_one(store)


async def parked(store, clock, lease):
    await store.park(lease, State.WAITING, None, [], [])


async def finished(store, clock, lease):
    await store.finish(lease, State.COMPLETE, "1", None)


async def restarted(store, clock, lease):
    await store.restart("run", "token", repeat_effects=False)


async def leased_again_in_the_same_millisecond(store, clock, lease):
    await restarted(store, clock, lease)
    await lease_one(store)


async def pruned(store, clock, lease):
    await store.finish(lease, State.COMPLETE, None, None, -1)
    assert await prune(store) == (["run"], False)


async def id_used_again(store, clock, lease):
    await pruned(store, clock, lease)
    assert (await start(store)).epoch > lease.epoch


@pytest.mark.parametrize("write", WRITES)
@pytest.mark.parametrize(
    "lose", [taken_over, parked, finished, restarted, leased_again_in_the_same_millisecond, pruned, id_used_again]
)
async def test_a_lost_lease_writes_nothing(store, clock, lose, write):
    lease = await start(store)
    await lose(store, clock, lease)
    await store.post_event("run", "approval", "1", "yes")
    before = await snapshot(store)
    clock.now += 1
    assert await WRITES[write](store, lease) is Signal.LOST
    assert await snapshot(store) == before


@pytest.mark.parametrize("write", WRITES)
async def test_a_lease_past_its_time_holds_until_it_is_taken(store, clock, write):
    lease = await start(store)
    clock.now += 2 * LEASE
    assert await WRITES[write](store, lease) is Signal.GO


@pytest.mark.parametrize("write", ["renew", "record", "take_event"])
async def test_writes_carry_the_highest_signal(store, write):
    lease = await start(store)
    await store.pause("run")
    assert await WRITES[write](store, lease) is Signal.PAUSE
    await store.cancel("run")
    assert await WRITES[write](store, lease) is Signal.END


REQUESTS = {
    "create": lambda store, _: store.create([new()]),
    "post_event": lambda store, _: store.post_event("run", "approval", "1", "yes"),
    "cancel": lambda store, _: store.cancel("run"),
    "pause": lambda store, _: store.pause("run"),
    "resume": lambda store, _: store.resume("run"),
    "restart": lambda store, _: store.restart("run", "token", repeat_effects=True),
    "retry": lambda store, _: store.retry("run", note()),
    "lease_due": lambda store, _: store.lease_due(["orders"], 1, LEASE),
    "advance_cursor": lambda store, _: store.advance_cursor("nightly", None, 1, [new("nightly")]),
    "prune": lambda store, _: prune(store),
    "attend": lambda store, _: store.attend("worker", ["orders"], LEASE, 1),
}


@pytest.mark.parametrize("state", [State.RUNNING, State.QUEUED, State.FAILED])
@pytest.mark.parametrize("name", WRITES | REQUESTS)
async def test_repeating_a_call_changes_nothing_more(store, name, state):
    await put_in(store, State.WAITING, "parent")
    lease = await start(store, parent_id="parent")
    await store.post_event("run", "approval", "first", "1")
    await store.post_event("run", "approval", "second", "2")
    if state is State.QUEUED:
        await store.park(lease, state, START, [], [])
    elif state is State.FAILED:
        await store.finish(lease, state, None, '"error"', -1)
    outcomes = []
    for _ in range(2):
        await (WRITES | REQUESTS)[name](store, lease)
        outcomes.append([await snapshot(store, run_id) for run_id in ("run", "parent", "nightly")])
    assert outcomes[0] == outcomes[1]
