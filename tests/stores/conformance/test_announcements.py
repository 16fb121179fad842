import asyncio
import itertools
import threading

import pytest

from flarestep.core.model._status import State
from flarestep.runtime._store import EVERYTHING, WORK
from tests.stores.support import (
    LEASE,
    START,
    Ear,
    new,
    note,
    put_in,
    start,
    step,
)


@pytest.mark.parametrize(
    ("act", "topics"),
    [
        (lambda store, lease: store.create([new("new")]), {WORK}),
        (lambda store, lease: store.create([new()]), set()),
        (lambda store, lease: store.advance_cursor("nightly", None, 1, [new("new")]), {WORK}),
        (lambda store, lease: store.lease_due(["orders"], 9, LEASE), set()),
        (lambda store, lease: store.record(lease, step()), set()),
        (lambda store, lease: store.post_event("run", "approval", "1", ""), {"run"}),
        (lambda store, lease: store.post_event("waiting", "approval", "1", ""), {WORK}),
        (lambda store, lease: store.pause("run"), {"run"}),
        (lambda store, lease: store.cancel("run"), {"run"}),
        (lambda store, lease: store.cancel("waiting"), {"waiting"}),
        (lambda store, lease: store.resume("waiting"), {WORK}),
        (lambda store, lease: store.retry("failed", note()), {WORK}),
        (lambda store, lease: store.restart("run", "token", repeat_effects=False), {"run", WORK}),
        (lambda store, lease: store.park(lease, State.WAITING, START + 1, [], []), {WORK}),
        (lambda store, lease: store.park(lease, State.WAITING, None, [], []), set()),
        (lambda store, lease: store.park(lease, State.BLOCKED, None, [], []), {"run"}),
        (lambda store, lease: store.finish(lease, State.COMPLETE, None, None), {"run"}),
    ],
)
async def test_what_each_transition_announces(store, act, topics):
    lease = await start(store)
    for state in (State.WAITING, State.FAILED, State.QUEUED):
        await put_in(store, state, state.value)
    ear = Ear(store)
    await act(store, lease)
    await store.cancel("queued")
    await ear.hears("queued")
    assert ear.topics - {"queued", EVERYTHING} == topics


async def test_a_listener_can_stop(store):
    stopped, listening = Ear(store), Ear(store)
    stopped.stop()
    await store.create([new()])
    assert await listening.hears(WORK)
    assert stopped.topics == set()


async def test_a_listener_that_raises_does_not_disturb_the_call(store):
    await store.create([new("warm")])
    reported = []
    asyncio.get_running_loop().set_exception_handler(lambda _, context: reported.append(context["exception"]))
    store.watch(lambda topics: 1 / 0)
    assert await store.create([new()]) == [True]
    assert isinstance(reported[0], ZeroDivisionError)


async def test_a_listener_is_called_on_its_own_loop(store):
    threads = asyncio.Queue()
    store.watch(lambda topics: WORK in topics and threads.put_nowait(threading.current_thread()))
    await asyncio.to_thread(asyncio.run, put_in(store, State.QUEUED))
    assert await asyncio.wait_for(threads.get(), 10) is threading.current_thread()


async def tuned_in(shared):
    """An ear on a store of its own, which has been heard to work."""
    ear, other = Ear(shared.open()), shared.open()
    async with asyncio.timeout(10):
        for attempt in itertools.count():
            await other.create([new(f"probe-{attempt}")])
            await asyncio.sleep(0.01)
            if WORK in ear.topics:
                return ear


async def test_another_store_object_hears_its_own_namespace(shared):
    ear = await tuned_in(shared)
    await put_in(shared.open(namespace=shared.namespace + "-2"), State.COMPLETE, "foreign")
    await put_in(shared.open(), State.COMPLETE)
    assert await ear.hears("run")
    assert "foreign" not in ear.topics


async def test_another_process_is_heard(shared):
    ear = await tuned_in(shared)
    process = await shared.spawn(["await store.create([NewRun('run', 'orders', '')])", "await store.cancel('run')"])
    await process.communicate()
    assert await ear.hears("run")
