import asyncio
import itertools
import threading
from contextlib import closing

import pytest

from flarestep.core.model._status import RunFilter, State
from flarestep.core.values._durations import wall_clock
from flarestep.core.values._errors import InvalidInputError
from flarestep.runtime._rows import LeasedRuns, Signal
from tests.stores.support import (
    LEASE,
    Ear,
    new,
    prune,
    put_in,
    snapshot,
    start,
    state_of,
    step,
)


async def test_what_was_acknowledged_is_there_after_closing(shared):
    first = shared.open()
    await put_in(first, State.WAITING, steps=[step(data="1")])
    await first.post_event("run", "other", "1", "")
    before = await snapshot(first)
    first.close()
    assert await snapshot(shared.open()) == before


async def test_namespaces_share_nothing(shared):
    ours, theirs = shared.open(), shared.open(namespace=shared.namespace + ".2")
    lease = await start(ours)
    await put_in(ours, State.COMPLETE, "finished")
    await ours.advance_cursor("nightly", None, 5, [])
    shared.clock.now += LEASE
    assert await snapshot(theirs) == (None, None, [])
    assert await theirs.record(lease, step()) is Signal.LOST
    assert (
        await theirs.lease_due(["orders"], 9, LEASE)
        == await theirs.lease_due([], 9, LEASE, ["run"])
        == LeasedRuns([], None)
    )
    assert await theirs.list_runs(RunFilter(), 9, None) == ([], None)
    assert await prune(theirs) == ([], False)
    assert await theirs.advance_cursor("nightly", None, 1, [new()]) == 1
    assert (await state_of(ours), await state_of(theirs)) == (State.RUNNING, State.QUEUED)


@pytest.mark.parametrize("namespace", ["", "a}b", "a:b", "x" * 65, "a\n", None])
def test_an_illegal_namespace_is_refused(backend, namespace):
    with pytest.raises(InvalidInputError, match="namespace"):
        backend.open(namespace=namespace)


async def test_a_newer_format_is_refused_and_untouched(shared):
    await (running := shared.open()).create([new()])
    shared.set_format(shared.format + 1)
    for store in (running, shared.open()):
        with pytest.raises(InvalidInputError, match=f"in format {shared.format + 1}.*Upgrade flarestep"):
            await store.cancel("run")
    shared.set_format(shared.format)
    assert await state_of(shared.open()) is State.QUEUED


async def test_a_closed_store_refuses_and_leaves_no_thread(backend):
    threads = set(threading.enumerate())
    store = backend.open()
    Ear(store)
    lease = await start(store)
    store.close()
    store.close()
    with pytest.raises(InvalidInputError, match="has been closed"):
        await store.record(lease, step())
    with pytest.raises(InvalidInputError, match="has been closed"):
        store.renew([lease], LEASE)
    assert set(threading.enumerate()) <= threads


async def test_a_cancelled_call_does_not_disturb_its_batch(store):
    abandoned, kept = asyncio.ensure_future(store.create([new("a")])), store.create([new("b")])
    abandoned.cancel()
    assert await kept == [True]


async def test_several_event_loops_create_each_run_once(store):
    async def create_all():
        return [index for index in range(100) if await store.create([new(str(index))]) == [True]]

    created = await asyncio.gather(*[asyncio.to_thread(asyncio.run, create_all()) for _ in range(4)])
    assert sorted(itertools.chain(*created)) == list(range(100))


async def test_processes_that_start_together_create_and_lease_each_run_once(shared):
    body = [
        "print(flush=True), input()",
        "for index in range(100):",
        "    if await store.create([NewRun(str(index), 'orders', '')]) == [True]: print(f'created-{index}')",
        "    for run in (await store.lease_due(['orders'], 2, 600_000)).runs: print(f'leased-{run.lease.id}')",
    ]
    processes = [await shared.spawn(body) for _ in range(4)]
    for process in processes:
        await process.stdout.readline()
    outputs = await asyncio.gather(*[process.communicate(b"\n") for process in processes])
    assert [process.returncode for process in processes] == [0] * 4
    words = sorted(word for output, _ in outputs for word in output.decode().split())
    assert words == sorted(f"{verb}-{index}" for verb in ("created", "leased") for index in range(100))


async def test_the_default_clock_is_the_real_one(shared):
    with closing(shared.store_class(shared.place, namespace=shared.namespace)) as store:
        before = wall_clock()
        await store.create([new()])
        assert before <= (await store.read("run")).created_at <= store.now() <= wall_clock()
