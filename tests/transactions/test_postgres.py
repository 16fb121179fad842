"""What can befall a transaction on Postgres: conflicts, broken connections, a silent worker, a pooler, a failover."""

import asyncio
import threading
from contextlib import closing, nullcontext, suppress
from urllib.parse import urlsplit

import psycopg
import pytest

from flarestep import (
    AsyncClient,
    Client,
    NonRetryableError,
    Retry,
    RunFailedError,
    Runtime,
    SendError,
    State,
    StepBlockedError,
    workflow,
)
from flarestep.runtime import PostgresStore
from flarestep.runtime._rows import NewRun, Progress, Signal, StepRow
from flarestep.runtime.execution import _transacting
from flarestep.runtime.transactions._database import ConflictError, Terms
from scripts.servers.ports import LOOPBACK
from scripts.servers.postgres import PgBouncer, PostgresServer
from scripts.servers.proxy import Proxy
from tests.support import PATIENCE
from tests.transactions.libraries import sqlalchemy_async_session
from tests.transactions.support import Database, enter, enter_async, serving, until

LEVELS = pytest.mark.parametrize("isolation", ["serializable", "repeatable read", "read committed"])
COMMIT = b"; COMMIT"


def once(body, *args, **options):
    @workflow("once", step_retry=Retry(attempts=1))
    async def flow(ctx):
        return await ctx.transaction("enter", body, *args, **options)

    return flow


@workflow("echo")
async def echo(ctx, name: str) -> str:
    return name


@pytest.fixture
def proxied(postgres):
    port = urlsplit(postgres.url).port
    with Proxy(port) as proxy:
        yield proxy, postgres.store.replace(str(port), str(proxy.port), 1)


@pytest.mark.parametrize(("loss", "tries"), [("request", 2), ("reply", 1)])
@pytest.mark.parametrize("body", [enter, enter_async])
async def test_a_commit_that_is_cut_off_is_made_once(postgres, proxied, body, loss, tries, caplog):
    (proxy, url), flow = proxied, once(body, 5)
    proxy.lose(COMMIT, loss)
    assert await flow.run(store=url) == 5
    assert (proxy.lost, postgres.entries()) == (1, [5])
    assert caplog.text.count("was rolled back") == tries - 1


async def test_a_commit_that_is_still_on_its_way_is_waited_for(postgres, proxied):
    (proxy, url), calls = proxied, []

    def only_once(connection) -> str:
        calls.append(enter(connection, 5))
        if len(calls) > 1:
            raise NonRetryableError("It was called again, and its failure would hide that it had committed.")
        return "the first"

    proxy.lose(COMMIT, "delay")
    result = asyncio.create_task(once(only_once).run(store=url, lease="1m"))
    await until(lambda: postgres.sql("SELECT 1 FROM pg_locks WHERE locktype = 'advisory' AND NOT granted"))
    proxy.release()
    assert (await result, postgres.entries()) == ("the first", [5])


async def test_a_connection_that_breaks_in_the_body_uses_no_attempt(postgres):
    calls = []

    def cut(connection):
        calls.append(enter(connection, 5))
        if len(calls) < 3:
            connection.execute("SELECT pg_terminate_backend(pg_backend_pid())")

    await once(cut).run(store=postgres.store)
    assert (len(calls), postgres.entries()) == (3, [5])


async def test_a_body_that_always_breaks_it_fails_in_the_end(postgres, monkeypatch):
    monkeypatch.setattr(_transacting, "MOST_CUT_OFFS", 2)
    flow = once(lambda connection: connection.execute("SELECT pg_terminate_backend(pg_backend_pid())"))
    with pytest.raises(RunFailedError, match="keep slow work out of the body"):
        await flow.run(store=postgres.store)


async def test_a_deadlock_is_retried_even_if_the_body_calls_it_something_else(postgres):
    both_hold_one, calls = asyncio.Barrier(2), []

    async def cross(connection, first):
        calls.append(first)
        await connection.execute("SET LOCAL deadlock_timeout = '20ms'")
        try:
            await connection.execute("UPDATE entries SET cents = cents + 10 WHERE cents %% 10 = %s", [first])
            if len(calls) <= 2:
                await both_hold_one.wait()
            await connection.execute("UPDATE entries SET cents = cents + 10 WHERE cents %% 10 = %s", [1 - first])
        except psycopg.Error:
            raise NonRetryableError("The bank is closed.") from None

    @workflow("crosswise", step_retry=Retry(attempts=1))
    async def flow(ctx):
        await ctx.map("both", lambda ctx, n: ctx.transaction("cross", cross, n, isolation="read committed"), [0, 1])

    postgres.sql("INSERT INTO entries VALUES (0), (1)")
    await flow.run(store=postgres.store)
    assert len(calls) > 2
    assert postgres.entries() == [20, 21]


async def test_a_body_that_always_conflicts_fails_with_the_databases_error(postgres, monkeypatch):
    monkeypatch.setattr(_transacting, "MOST_CONFLICTS", 3)
    flow = once(lambda connection: connection.execute("DO $$ BEGIN RAISE serialization_failure; END $$"))
    with pytest.raises(RunFailedError, match="SerializationFailure"):
        await flow.run(store=postgres.store)


async def test_an_error_that_the_body_hides_blocks_the_run_unless_it_is_in_a_savepoint(postgres):
    def hide(connection, is_in_savepoint):
        enter(connection, 5)
        with suppress(psycopg.Error), connection.transaction() if is_in_savepoint else nullcontext():
            connection.execute("SELECT 1 / 0")

    with pytest.raises(StepBlockedError, match="which is a savepoint"):
        await once(hide, False).run(store=postgres.store)
    await once(hide, True).run(store=postgres.store)
    assert postgres.entries() == [5]


async def test_what_a_body_sets_does_not_keep_its_record_from_being_stored(postgres):
    awkward = "100% o'k \\ $1 %s ? {} flarestep_runs é"

    def as_a_tenant(connection) -> str:
        enter(connection, 5)
        connection.row_factory = psycopg.rows.dict_row
        connection.execute("SET LOCAL ROLE pg_monitor; SET LOCAL search_path = ''; SET LOCAL synchronous_commit = off")
        return awkward * 20_000

    @workflow("tenant")
    async def flow(ctx) -> bool:
        await ctx.transaction(awkward, as_a_tenant)
        await ctx.sleep("rest", "1ms")
        return await ctx.transaction(awkward, as_a_tenant) == awkward * 20_000

    assert await flow.run(store=postgres.store)
    assert postgres.entries() == [5, 5]


async def test_a_connection_that_is_kept_is_of_no_use(postgres):
    kept = []
    await once(lambda connection: kept.append(connection.cursor())).run(store=postgres.store)
    with pytest.raises(psycopg.Error):
        kept[0].execute("INSERT INTO entries VALUES (1)")
    assert postgres.entries() == []


async def test_a_worker_that_falls_silent_loses_its_locks_and_cannot_commit(postgres):
    has_locked, thaw, calls = threading.Event(), threading.Event(), []

    async def freeze(connection):
        await connection.execute("UPDATE entries SET cents = cents + 5")
        calls.append(threading.current_thread())
        if len(calls) == 1:
            has_locked.set()
            thaw.wait(PATIENCE)  # which stops its worker's event loop

    async def frozen_worker():
        async with Runtime([flow], postgres.store, lease="300ms") as runtime:
            runtime.store.renew = lambda *_: 1 / 0  # a frozen process sends no heartbeat either
            await runtime.process_ready()

    flow = once(freeze)
    postgres.sql("INSERT INTO entries VALUES (0)")
    async with AsyncClient(postgres.store) as client:
        run = await client.dispatch(flow)
        frozen = asyncio.create_task(asyncio.to_thread(asyncio.run, frozen_worker()))
        await until(has_locked.is_set)
        async with serving([flow], postgres.store):
            await run.result()
        thaw.set()
        await frozen
    assert postgres.entries() == [5]


async def test_a_transaction_left_open_on_some_runs_stops_no_other_run(postgres):
    held, release = [], asyncio.Event()

    async def hold() -> None:
        held.append(1)
        await release.wait()

    @workflow("held")
    async def held_flow(ctx):
        await ctx.step("hold", hold)

    @workflow("long")
    async def long_flow(ctx, steps: int):
        for _ in range(steps):
            await ctx.step("pause", asyncio.sleep, 0.1)
        return "done"

    async with serving([held_flow, long_flow], postgres.store, lease="2s") as client:
        runs = [await client.dispatch(held_flow) for _ in range(12)]
        await until(lambda: len(held) == len(runs))
        async with await psycopg.AsyncConnection.connect(postgres.url) as connection:
            for run in runs:
                await run.send_event("note", transaction=connection)
            for steps in (25, 1):  # one outlasts a lease, and one starts after the held runs' leases have run out
                assert await (await client.dispatch(long_flow, steps)).result(PATIENCE) == "done"
        release.set()
        await asyncio.gather(*[run.result(PATIENCE) for run in runs])


async def lease_one(store):
    await store.create([NewRun("r", "w", "envelope")])
    return (await store.lease_due(["w"], 1, 60_000)).runs[0].lease


def terms_of(lease, isolation):
    return Terms(lease, "step:s", isolation, True, 60_000, 60_000)


DONE = StepRow("step:s", 1, Progress.DONE, 1, 0, 0, claimed=True, data="record")
LOSSES = {
    "takeover": lambda store, lease: store.lease_due(["w"], 1, 60_000),
    "restart": lambda store, lease: store.restart("r", "token", repeat_effects=False),
    "park": lambda store, lease: store.park(lease, State.WAITING, None, (), ()),
    "finish": lambda store, lease: store.finish(lease, State.COMPLETE, "null", None),
    "continue": lambda store, lease: store.continue_run(lease, "envelope", ()),
}


@LEVELS
@pytest.mark.parametrize("loss", LOSSES)
async def test_the_fence_sees_a_lease_end_after_its_snapshot(postgres, isolation, loss):
    async def body(connection):
        await enter_async(connection, 5)
        store.renew([lease], -1000)
        await LOSSES[loss](store, lease)
        return DONE

    with closing(PostgresStore(postgres.store)) as store:
        lease = await lease_one(store)
        with suppress(ConflictError):
            assert await store.database.transact(terms_of(lease, isolation), body) is Signal.LOST
        assert (postgres.entries(), list((await store.history("r"))[1])) == ([], [])


@LEVELS
@pytest.mark.parametrize("is_cancelled", [False, True])
async def test_a_renewal_of_the_lease_is_no_conflict(postgres, isolation, is_cancelled):
    async def body(connection):
        await enter_async(connection, 5)
        assert store.renew([lease], 90_000) == [Signal.END if is_cancelled else Signal.GO]
        return DONE

    with closing(PostgresStore(postgres.store)) as store:
        lease = await lease_one(store)
        if is_cancelled:  # as it is while its undos run
            await store.cancel("r")
        assert await store.database.transact(terms_of(lease, isolation), body) is Signal.GO
        assert (postgres.entries(), list((await store.history("r"))[1])) == ([5], [DONE])


async def test_connections_are_bounded(postgres):
    processes = set()

    async def note(connection):
        processes.add((await (await connection.execute("SELECT pg_backend_pid(), pg_sleep(0.01)")).fetchone())[0])

    @workflow("wide")
    async def wide(ctx):
        await ctx.map("all", lambda ctx, _: ctx.transaction("note", note), range(20), concurrency=20)

    await wide.run(store=f"{postgres.store}&max_connections=3")
    assert 1 < len(processes) <= 3


@pytest.mark.parametrize("level", [psycopg.IsolationLevel.REPEATABLE_READ, psycopg.IsolationLevel.SERIALIZABLE])
def test_a_duplicate_that_is_newer_than_the_snapshot_is_no_error(postgres, level):
    with Client(postgres.store) as client, closing(postgres.connect()) as connection:
        old = client.dispatch(echo, "", id="old")
        connection.isolation_level = level
        enter(connection, 1)
        client.dispatch(echo, "first", id="b")
        old.send_event("word", id="e")
        runs = client.dispatch_many(echo, ["a", "b", "c"], id=str, transaction=connection)
        old.send_event("word", id="e", transaction=connection)
        connection.commit()
        assert [run.created for run in runs] == [True, False, True]
        assert (len(client.page().runs), postgres.entries()) == (4, [1])


async def test_two_transactions_that_dispatch_one_id_make_one_run(postgres):
    async with AsyncClient(postgres.store) as client, sqlalchemy_async_session(postgres) as second:
        async with sqlalchemy_async_session(postgres) as first:
            assert (await client.dispatch(echo, "", id="e", transaction=first.handle)).created
            waiting = asyncio.create_task(client.dispatch(echo, "", id="e", transaction=second.handle))
            await until(lambda: postgres.sql("SELECT 1 FROM pg_locks WHERE NOT granted"))
            # Meanwhile other dispatches go on.
            assert (await client.dispatch(echo, "", id="other")).created
        assert not (await waiting).created
        await second.execute("INSERT INTO entries VALUES (1)")
    assert postgres.entries() == [1]


async def test_a_call_that_is_cancelled_leaves_the_transaction_usable(postgres):
    async with AsyncClient(postgres.store) as client, await psycopg.AsyncConnection.connect(postgres.url) as connection:
        run = await client.dispatch(echo, "", id="e")
        with closing(postgres.connect()) as other:
            await run.send_event("word", transaction=other)
            sending = asyncio.create_task(run.send_event("word", transaction=connection))
            await until(lambda: postgres.sql("SELECT 1 FROM pg_locks WHERE NOT granted"))
            sending.cancel()
            with pytest.raises(asyncio.CancelledError):
                await sending
        await enter_async(connection, 1)
    assert postgres.entries() == [1]


@LEVELS
def test_the_first_use_of_a_database_can_be_in_a_transaction(shared_postgres, isolation):
    fresh = Database(shared_postgres.new_database())
    with Client(fresh.url) as client, closing(fresh.connect()) as connection:
        connection.isolation_level = psycopg.IsolationLevel[isolation.upper().replace(" ", "_")]
        connection.execute("SELECT 1")
        if isolation != "read committed":
            with pytest.raises(SendError, match="newer than the transaction") as caught:
                client.dispatch(echo, "", transaction=connection)
            assert caught.value.retryable
            connection.commit()
        client.dispatch(echo, "", transaction=connection)
        connection.commit()
        assert len(client.page().runs) == 1


async def test_both_work_behind_a_pooler(postgres, shared_postgres):
    with PgBouncer(shared_postgres) as pooler:
        url = postgres.store.replace(str(shared_postgres.port), str(pooler.port), 1)

        @workflow("many")
        async def many(ctx):
            await ctx.map("all", lambda ctx, n: ctx.transaction("enter", [enter, enter_async][n % 2], n), range(20))

        async with serving([many], url) as client:
            with closing(postgres.connect()) as direct:  # another address, and the same database
                run = await client.dispatch(many, transaction=direct)
                direct.commit()
            await run.result()
    assert postgres.entries() == list(range(20))


async def test_a_commit_that_only_the_primary_had_is_made_again_after_a_failover():
    """It can be read there, but acting on it would lose it."""
    calls = []

    def stop_the_standby_at_first(connection):
        calls.append(enter(connection, 5))
        if len(calls) == 1:
            standby.kill()

    def waiting_for_the_standby():
        return primary.sql("SELECT query FROM pg_stat_activity WHERE wait_event = 'SyncRep'")

    with PostgresServer() as primary, PostgresServer(standby_of=primary) as standby:
        primary.sql("CREATE TABLE entries (cents INTEGER)")
        url = primary.url.replace(f":{primary.port}", f":{primary.port},{LOOPBACK}:{standby.port}")
        result = asyncio.create_task(once(stop_the_standby_at_first).run(store=url, lease="1m"))
        await until(lambda: "CLOSE" in waiting_for_the_standby())
        primary.sql("SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE query LIKE 'CLOSE%'")
        await until(lambda: waiting_for_the_standby() and primary.sql("SELECT cents FROM entries"))
        primary.kill()
        standby.start()
        standby.promote()
        await result
        assert (len(calls), standby.sql("SELECT cents FROM entries")) == (2, "5")
