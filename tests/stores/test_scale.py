import asyncio
import itertools
from contextlib import closing

import redis
import redis.asyncio

from flarestep.core.model._envelope import RunAddress
from flarestep.core.model._status import RunFilter, State
from flarestep.core.sharing._permits import Acquire
from scripts.servers.redis import RedisServer
from tests.stores.support import (
    LEASE,
    START,
    RedisBackend,
    SQLiteBackend,
    new,
    prune,
)

CROWD = 100_000
PROBES = {
    "lease_due": lambda store, _: store.lease_due(["orders", "refunds"], 10, LEASE),
    "lease by id": lambda store, _: store.lease_due([], 10, LEASE, ["queued-30", "sleeping-30"]),
    "idle lease with a large limit": lambda store, _: store.lease_due(["sleepers", "unused"], 100_000, LEASE),
    "list": lambda store, _: store.list_runs(RunFilter(), 10, None),
    "list far down": lambda store, cursor: store.list_runs(RunFilter(), 10, cursor),
    "list a rare state": lambda store, _: store.list_runs(RunFilter(state=State.PAUSED), 10, None),
    "list a workflow": lambda store, _: store.list_runs(RunFilter(workflow="sleepers"), 10, None),
    "list before them all": lambda store, _: store.list_runs(RunFilter(created_before=START), 10, None),
    "list after them all": lambda store, _: store.list_runs(RunFilter(created_after=START), 10, None),
    "list by trouble": lambda store, _: store.list_runs(RunFilter(state=State.BLOCKED), 10, None),
    "list a rare cause": lambda store, _: store.list_runs(RunFilter(cause="rare"), 10, None),
    "list a rare tag": lambda store, _: store.list_runs(RunFilter(state=State.QUEUED, tags={"a": "1"}), 10, None),
    "count those that ended": lambda store, _: store.count_runs(RunFilter(state=State.CANCELLED)),
    "prune": lambda store, _: prune(store, 10),
    "heal nothing": lambda store, _: store.lease_blocked(["stuck"], "broken", 10, LEASE),
    "heal": lambda store, _: store.lease_blocked(["stuck"], "mended", 10, LEASE),
    "buffered_types": lambda store, _: store.buffered_types("sleeping-0"),
}


async def fill(store, numbers):
    """Blocked, sleeping, queued and finished runs, all of the same millisecond."""
    await store.create([new(f"blocked-{number}", "stuck") for number in numbers[:20_000]])
    leased = (await store.lease_due(["stuck"], len(numbers), LEASE)).runs
    await asyncio.gather(*[store.park(run.lease, State.BLOCKED, None, [], [], "broken") for run in leased])
    await store.attend("worker", ["orders"], LEASE, -1)  # so that the cancelled runs have expired
    await store.create([new(f"sleeping-{number}", "sleepers", start_at=START * 2) for number in numbers])
    await store.create([new(f"queued-{number}", ("orders", "refunds")[number % 2]) for number in numbers])
    await store.create([new(f"finished-{number}") for number in numbers])
    await asyncio.gather(*[store.cancel(f"finished-{number}") for number in numbers])
    await asyncio.gather(*[store.post_event("sleeping-0", "tick", str(number), "") for number in numbers[:2000]])


async def assert_flat(store, crowd, cost_of, tolerance):
    await fill(store, range(200))
    _, cursor = await store.list_runs(RunFilter(), 50, None)
    few = {name: await cost_of(store, lambda probe=probe: probe(store, cursor)) for name, probe in PROBES.items()}
    await fill(store, range(200, crowd))
    many = {name: await cost_of(store, lambda probe=probe: probe(store, cursor)) for name, probe in PROBES.items()}
    assert {name: (few[name], many[name]) for name in PROBES if many[name] > tolerance(few[name])} == {}


async def assert_flat_in_groups(backend, cost_of, tolerance):
    async def cost(store, groups, start_at):
        await store.create([new(f"a{number}", group=str(number % 10)) for number in range(100)])
        await store.create([new(f"b{number}", group=str(number), start_at=start_at) for number in range(groups)])
        return await cost_of(store, lambda: store.lease_due(["orders"], 10, LEASE))

    for start_at in (None, START * 2):
        few, many = [await cost(backend.open(namespace=f"n{n}-{start_at}"), n, start_at) for n in (10, 10_000)]
        assert many <= tolerance(few)


async def test_sqlite_does_no_more_work_in_a_crowd():
    async def count_instructions(store, call):
        counter = itertools.count()
        store._connection._file.sqlite.set_progress_handler(lambda: next(counter) < 0, 1)
        await call()
        store._connection._file.sqlite.set_progress_handler(None, 1)
        return next(counter)

    with closing(SQLiteBackend(":memory:")) as backend:
        store = backend.open()
        await assert_flat(store, CROWD, count_instructions, lambda few: few * 1.2)
        await assert_flat_in_groups(backend, count_instructions, lambda few: few * 1.2)


async def test_redis_does_no_more_work_in_a_crowd(tmp_path):
    async def server_microseconds(_store, call):
        times = []
        for _ in range(5):
            client.config_resetstat()
            await call()
            times.append(client.info("commandstats")["cmdstat_evalsha"]["usec"])
        return min(times)

    with (
        RedisServer(tmp_path) as server,
        closing(RedisBackend(server.url)) as backend,
        redis.Redis.from_url(server.url) as client,
    ):
        # Reading 10,000 entries of an index takes several milliseconds.
        await assert_flat(backend.open(), CROWD // 10, server_microseconds, lambda few: few * 3 + 500)
        await assert_flat_in_groups(backend, server_microseconds, lambda few: few * 3 + 500)


async def test_a_burst_of_waiters_at_a_limit_shares_its_reads_on_redis(tmp_path):
    def acquire(number):
        return store.ask("limit", Acquire(RunAddress("pay", f"run-{number}"), "charge", "nonce", 0, 0, 4, LEASE))

    with (
        RedisServer(tmp_path) as server,
        closing(RedisBackend(server.url)) as backend,
        redis.Redis.from_url(server.url) as client,
    ):
        store = backend.open()
        for _ in ("their first request", "the next"):
            client.config_resetstat()
            assert (await asyncio.gather(*map(acquire, range(500)))).count(0) == 4
            assert client.info("commandstats")["cmdstat_evalsha"]["calls"] < 60
