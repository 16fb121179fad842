"""A short version of `python -m scripts.races`, proof that it can fail, and transitions that meet a held lock."""

import asyncio

import psycopg
import pytest
from cases.cells import Do

from flarestep.core.model._status import State
from flarestep.runtime._rows import Signal, Verdict
from flarestep.runtime._store import StoreUnavailableError
from flarestep.runtime.stores.sql import _requests as requests
from flarestep.runtime.stores.sql.postgres import _batches as batches
from flarestep.runtime.stores.sql.postgres import _client, _transaction
from flarestep.runtime.stores.sql.postgres._transaction import PostgresTransaction
from flarestep.runtime.stores.sql.postgres.link._dialect import Dialect, Result
from scripts import races
from tests.conformance.test_cells import call
from tests.stores.support import LEASE, new, put_in, standing, start, state_of, step


async def test_no_race_loses_a_wake_up_a_cancel_a_watch_or_a_claim(store_url):
    with races.track_on(store_url("postgres"), seed=7) as track:
        assert [fault for race in races.RACES for fault in await races.run_race(track, race, 25)] == []


async def test_the_race_is_lost_without_row_locks(store_url, monkeypatch):
    adapt = _transaction._adapt
    monkeypatch.setattr(_transaction, "_adapt", lambda sql, lock: adapt(sql, ""))
    monkeypatch.setattr(PostgresTransaction, "lock_run", lambda *_: None)
    with races.track_on(store_url("postgres"), seed=7) as track:
        for number in range(2000):
            if await races.parking_against_an_event(track, f"run-{number}"):
                return
    pytest.fail("no wake-up was lost, so the race shows nothing")


@pytest.fixture
def theirs(backend, store):
    """An application's connection, in a transaction."""
    store.migrate()
    with psycopg.connect(backend.place) as connection:
        yield connection


def within(connection, backend, apply, *args):
    def execute(query):
        cursor = psycopg.RawCursor(connection).execute(*Dialect("flarestep").bind(*query))
        return Result(cursor.fetchall() if cursor.description else [], cursor.rowcount)

    db = PostgresTransaction(lambda queries: list(map(execute, queries)), backend.namespace, backend.clock.now)
    result = apply(db, *args)
    db.flush()
    return result


async def until_blocked(backend, count=1):
    while backend.sql("SELECT count(*) FROM pg_locks WHERE NOT granted")[0][0] < count:
        await asyncio.sleep(0.01)


async def test_a_run_that_is_locked_holds_up_no_other(backend, store, theirs):
    locked, free = await start(store, "locked"), await start(store, "free")
    await store.create([new("locked-and-due"), new("due")])
    for run_id in ("locked", "locked-and-due"):
        within(theirs, backend, requests.post_event, run_id, "approval", "1", "")
    waiting, beside = store.record(locked, step()), store.record(free, step())
    assert await beside is Signal.GO
    assert [run.lease.id for run in (await store.lease_due(["orders"], 9, LEASE)).runs] == ["due"]
    assert (await store.lease_due(["orders"], 9, LEASE)).next_due > backend.clock.now  # or a worker would spin
    assert store.renew([locked, free], 2 * LEASE) == [None, Signal.GO]
    assert await standing(store, "free") == (State.RUNNING, backend.clock.now + 2 * LEASE)
    assert not waiting.done()
    theirs.commit()
    assert await waiting is Signal.GO


async def test_a_lock_that_is_kept_is_an_outage(backend, store, theirs, monkeypatch):
    monkeypatch.setattr(_client, "PATIENCE_SECONDS", 0)
    await put_in(store, State.WAITING)
    within(theirs, backend, requests.pause, "run")
    with pytest.raises(StoreUnavailableError, match="pg_stat_activity"):
        await store.cancel("run")
    theirs.rollback()
    assert await store.cancel("run") is Verdict.OK


async def test_an_open_dispatch_holds_up_neither_its_group_nor_its_workflow(backend, store, theirs):
    assert within(theirs, backend, batches.create, [new("theirs", group="acme")]) == [True]
    await store.create([new("ours", group="acme")])
    (leased,) = (await store.lease_due(["orders"], 9, LEASE)).runs
    assert await store.finish(leased.lease, State.COMPLETE, "1", None) is Signal.GO
    same = store.create([new("theirs"), new("fresh", "mail")])
    await until_blocked(backend)
    theirs.commit()
    assert await same == [False, True]
    assert [run.lease.id for run in (await store.lease_due(["orders"], 9, LEASE)).runs] == ["theirs"]


async def test_a_run_that_commits_long_after_it_fell_due_is_found_however_busy_the_worker(backend, theirs):
    store = backend.open(clock=None)
    backend.clock.now = store.now() - 60_000
    await store.create([new("later", start_at=store.now() + 600_000)])
    within(theirs, backend, batches.create, [new("late")])
    await store.lease_due(["orders"], 9, LEASE)
    theirs.commit()
    while not (due := await store.lease_due(["orders"], 9, LEASE)).runs:
        assert due.next_due <= store.now() + 1000  # so a worker asks again
        await asyncio.sleep(0.01)
    assert ([run.lease.id for run in due.runs], due.next_due) == (["late"], (await store.read("late")).due)


async def test_in_a_deadlock_the_store_gives_way(backend, store, theirs):
    await put_in(store, State.WAITING, "parent")
    child = await start(store, "child", parent_id="parent")
    within(theirs, backend, requests.post_event, "parent", "other", "1", "")
    ending = store.finish(child, State.COMPLETE, "1", None)
    await until_blocked(backend)
    await asyncio.to_thread(within, theirs, backend, requests.post_event, "child", "other", "1", "")
    theirs.commit()
    assert await ending is Signal.GO
    assert await store.buffered_types("parent") == ["@child-child", "other"]


async def test_cells_that_write_to_each_others_runs_both_get_through(backend):
    stores = [backend.open(), backend.open()]
    leases = [await start(stores[0], name) for name in "ab"]
    for number in range(5):
        letters = [Do([call("send", ["orders", other.id], "1", str(number))]) for other in reversed(leases)]
        await asyncio.gather(*[s.ask(o.id, letter, o) for s, o, letter in zip(stores, leases, letters, strict=True)])
    assert [await stores[0].buffered_types(name) for name in "ab"] == [["letter"]] * 2
    assert await state_of(stores[0], "a") is State.RUNNING
