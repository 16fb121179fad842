"""`ctx.transaction` on real stores."""

import asyncio
import base64
import sqlite3
import threading
from contextlib import closing, suppress
from decimal import Decimal

import pytest

from flarestep import (
    AsyncClient,
    Done,
    NonRetryableError,
    NotDone,
    Registry,
    Retry,
    RetryAfter,
    RetryExhaustedError,
    RunFailedError,
    Runtime,
    SendError,
    State,
    StepBlockedError,
    current_step,
    workflow,
)
from flarestep.core.model._envelope import RunAddress
from flarestep.histories._fetching import take_snapshot
from flarestep.histories._verdicts import check
from tests.support import PATIENCE
from tests.transactions.support import AT_ONCE, enter, enter_async, execute, serving, until

BODIES = pytest.mark.parametrize("body", [enter, enter_async])


class NoFunds(NonRetryableError):
    pass


def once(body, **options):
    @workflow("once", step_retry=AT_ONCE)
    async def flow(ctx):
        return await ctx.transaction("enter", body, 5, **options)

    return flow


async def blocked_reason(flow, store):
    with pytest.raises(StepBlockedError) as caught:
        await flow.run(store=store)
    return str(caught.value)


@BODIES
async def test_the_writes_are_made_once_and_a_replay_gets_the_result(db, body):
    @workflow("pay")
    async def pay(ctx):
        first = await ctx.transaction("enter", body, 5)
        await ctx.sleep("rest", "1ms")
        return first + await ctx.transaction("enter", body, 7)

    assert await pay.run(store=db.store) == 12
    assert db.entries() == [5, 7]


async def test_the_result_crosses_by_its_annotation(db):
    def price(connection, cents) -> Decimal:
        return Decimal(enter(connection, cents)) / 100

    @workflow("price")
    async def flow(ctx) -> bool:
        return await ctx.transaction("price", price, 5) == Decimal("0.05")

    assert await flow.run(store=db.store)


@pytest.mark.parametrize("error", [OSError("flaky"), RetryAfter("1ms")])
async def test_an_attempt_that_fails_leaves_nothing(db, error):
    tries = []

    def flaky(connection, cents):
        tries.append(current_step().attempt)
        enter(connection, cents + len(tries))
        if len(tries) < 3:
            raise error

    await once(flaky).run(store=db.store)
    assert db.entries() == [8]
    assert tries == ([1, 1, 1] if isinstance(error, RetryAfter) else [1, 2, 3])


async def test_a_final_error_reaches_the_workflow_and_leaves_nothing(db):
    def overdraw(connection):
        enter(connection, 1)
        raise NoFunds("no funds")

    @workflow("pay")
    async def pay(ctx):
        with suppress(NoFunds):
            await ctx.transaction("overdraw", overdraw)
        await ctx.sleep("rest", "1ms")
        return await ctx.transaction("fee", enter, 2)

    assert await pay.run(store=db.store) == 2
    assert db.entries() == [2]


async def test_a_result_that_cannot_be_stored_is_rolled_back(db):
    def unfit(connection, cents):
        enter(connection, cents)
        return object()

    assert "cannot be stored" in await blocked_reason(once(unfit), db.store)
    assert db.entries() == []


async def test_a_constraint_that_fails_at_the_commit_fails_the_step(db):
    db.sql(
        "DROP TABLE entries",
        "CREATE TABLE entries (cents INTEGER PRIMARY KEY, other INTEGER DEFAULT 0"
        " REFERENCES entries (cents) DEFERRABLE INITIALLY DEFERRED)",
    )
    with pytest.raises(RunFailedError, match=r"(?i)foreign key"):
        await once(lambda db, cents: db.execute(f"INSERT INTO entries (cents) VALUES ({cents})").rowcount).run(
            store=db.store
        )
    assert db.entries() == []


async def test_bodies_that_read_and_then_write_lose_no_update(db):
    def increment(connection) -> None:
        ((cents,),) = connection.execute("SELECT cents FROM entries").fetchall()
        connection.execute(f"UPDATE entries SET cents = {cents + 1}")

    @workflow("count", step_retry=Retry(attempts=1))
    async def flow(ctx):
        await ctx.map("all", lambda ctx, _: ctx.transaction("add", increment), range(30), concurrency=30)

    db.sql("INSERT INTO entries VALUES (0)")
    await flow.run(store=db.store)
    assert db.entries() == [30]


def use_with(connection):
    with connection:
        pass


ENDINGS = {
    "commit()": lambda connection: connection.commit(),
    "rollback()": lambda connection: connection.rollback(),
    "close()": lambda connection: connection.close(),
    "with": use_with,
    "COMMIT": lambda connection: connection.execute("COMMIT"),
    "end": lambda connection: connection.cursor().execute(" /* done */ -- at last\n end;"),
    "ROLLBACK": lambda connection: connection.execute("ROLLBACK"),
}


@pytest.mark.parametrize("ending", ENDINGS)
async def test_a_body_that_ends_its_transaction_blocks_the_run_and_writes_nothing(db, ending):
    def meddle(connection, cents):
        enter(connection, cents)
        ENDINGS[ending](connection)
        enter(connection, cents + 1)

    assert "Leave both to flarestep" in await blocked_reason(once(meddle), db.store)
    assert db.entries() == []


@pytest.mark.parametrize("ending", ["commit()", "COMMIT"])
async def test_a_body_that_hides_its_failed_commit_is_still_all_or_nothing(db, ending):
    def meddle(connection, cents):
        enter(connection, cents)
        with suppress(Exception):
            ENDINGS[ending](connection)
        with suppress(Exception):
            enter(connection, cents + 1)

    try:
        await once(meddle).run(store=db.store)
    except (StepBlockedError, RunFailedError):
        assert db.entries() == []
    else:
        assert db.entries() == [5, 6]


async def test_a_savepoint_undoes_a_part(db):
    def partly(connection, cents):
        enter(connection, cents)
        connection.execute("SAVEPOINT part")
        enter(connection, 99)
        connection.execute("ROLLBACK /* only */ TRANSACTION TO part")
        connection.execute("RELEASE part")

    await once(partly).run(store=db.store)
    assert db.entries() == [5]


async def test_sqlite_takes_no_write_once_an_error_has_rolled_all_back(sqlite):
    def go_on(connection, cents):
        enter(connection, cents)
        with suppress(sqlite3.IntegrityError):
            connection.execute(f"INSERT OR ROLLBACK INTO entries VALUES ({cents})")
        enter(connection, cents + 1)

    sqlite.sql("CREATE UNIQUE INDEX one_of_each ON entries (cents)")
    assert "rolled it back" in await blocked_reason(once(go_on), sqlite.store)
    assert sqlite.entries() == []


async def test_settings_of_one_body_do_not_reach_the_record_or_the_next(sqlite):
    kept = []

    def fussy(connection):
        connection.row_factory, connection.text_factory = (lambda *_: "row"), bytes
        kept.append(connection.execute("INSERT INTO entries VALUES (1), (2) RETURNING cents"))

    @workflow("fussy")
    async def flow(ctx):
        await ctx.transaction("fussy", fussy)
        return await ctx.transaction("plain", lambda connection: connection.execute("SELECT 'a'").fetchone()[0])

    assert await flow.run(store=sqlite.store) == "a"
    assert sqlite.entries() == [1, 2]


async def test_a_thread_that_overruns_loses_its_connection_and_its_locks(db):
    go_on, outcomes = threading.Event(), []

    def slow_at_first(connection, cents):
        connection.execute(f"UPDATE entries SET cents = cents + {cents}")
        if current_step().attempt == 1:
            go_on.wait(PATIENCE)
            try:
                outcomes.append(enter(connection, 99))
            except Exception as error:
                outcomes.append(error)

    db.sql("INSERT INTO entries VALUES (0)")
    await once(slow_at_first, timeout="300ms", retry=Retry(50, "1ms", 1)).run(store=db.store)
    go_on.set()
    await until(lambda: outcomes)
    assert isinstance(outcomes[0], Exception)
    assert db.entries() == [5]


async def test_a_statement_that_overruns_is_interrupted(db):
    def endless(connection, cents):
        enter(connection, cents)
        half_read = connection.execute("SELECT 1 UNION ALL SELECT 2")
        half_read.fetchone()
        forever = "WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i FROM n) SELECT count(*) FROM n"
        connection.execute("SELECT pg_sleep(1000)" if db.is_postgres else forever).fetchall()

    with pytest.raises(RunFailedError, match=r"(?i)timeout"):
        await once(endless, timeout="100ms", retry=Retry(attempts=1)).run(store=db.store)
    db.sql("DROP TABLE entries")  # which waits for every lock


async def test_a_cancel_rolls_back_a_body_that_is_under_way(db):
    has_written = asyncio.Event()

    async def hang(connection, cents):
        await enter_async(connection, cents)
        has_written.set()
        await asyncio.Event().wait()

    # On SQLite the cancel has to wait for the file's lock, which the timeout frees.
    flow = once(hang, timeout="1h" if db.is_postgres else "200ms", retry=Retry(attempts=2, initial="1h"))
    async with serving([flow], db.store) as client:
        run = await client.dispatch(flow)
        await has_written.wait()
        await run.cancel()
        with pytest.raises(RunFailedError):
            await run.result()
        assert (await run.status()).state is State.CANCELLED
    assert db.entries() == []


async def test_undos_are_transactions_that_run_last_first(db):
    tries = []

    async def take_back(connection, result, cents):
        await execute(connection, f"INSERT INTO entries VALUES ({-result})")
        tries.append(cents)
        if tries.count(cents) == 1:
            raise OSError("flaky")

    @workflow("fails", step_retry=AT_ONCE)
    async def fails(ctx):
        await ctx.transaction("enter", enter, 1, undo=lambda connection, result, cents: enter(connection, -result))
        await ctx.transaction("enter", enter, 2, undo=take_back)
        await ctx.transaction("enter", enter_async, 3, undo=take_back)
        with suppress(RetryExhaustedError):
            await ctx.transaction("enter", lambda connection, cents: connection.execute("bad"), 4, undo=take_back)
        raise NoFunds

    async with serving([fails], db.store) as client:
        run = await client.dispatch(fails)
        with pytest.raises(RunFailedError):
            await run.result()
        with pytest.raises(SendError, match="undone"):
            await run.retry()
    assert tries == [3, 3, 2, 2]
    assert db.entries() == [-3, -2, -1, 1, 2, 3]


async def test_a_restart_is_refused_and_a_retry_repeats_nothing(db):
    is_down = True

    def second(connection):
        if is_down:
            raise NoFunds
        return enter(connection, 2)

    @workflow("two")
    async def two(ctx):
        return await ctx.transaction("first", enter, 1) + await ctx.transaction("second", second)

    async with serving([two], db.store) as client:
        run = await client.dispatch(two)
        with pytest.raises(RunFailedError):
            await run.result()
        with pytest.raises(SendError, match="repeat_effects"):
            await run.restart()
        is_down = False
        await run.retry()
        assert await run.result() == 3
        assert db.entries() == [1, 2]
        await run.restart(repeat_effects=True)
        assert await run.result() == 3
    assert db.entries() == [1, 1, 2, 2]


def paying(name, amounts):
    @workflow("pay")
    async def pay(ctx):
        for cents in amounts:
            await ctx.transaction(name, enter, cents)
        await ctx.wait_for_event("go", timeout="1h")
        await ctx.transaction("last", enter, 9)

    return pay


@pytest.mark.parametrize("changed", [paying("credit", [1, 2]), paying("enter", [3, 1, 2]), paying("enter", [1, 2, 3])])
async def test_a_deploy_that_would_repeat_or_skip_it_blocks_the_run(sqlite, changed):
    await paying("enter", [1, 2]).advance(id="p", store=sqlite.store)
    assert (await changed.advance(id="p", store=sqlite.store)).state is State.BLOCKED
    assert (await paying("enter", [1, 2]).advance(id="p", store=sqlite.store)).state is State.WAITING
    assert sqlite.entries() == [1, 2]


@pytest.mark.parametrize(("name", "outcome"), [("enter", "continues"), ("credit", "blocks")])
async def test_a_check_of_new_code_calls_no_body(sqlite, name, outcome):
    status = await paying("enter", [1, 2]).advance(id="p", store=sqlite.store)
    async with AsyncClient(sqlite.store) as client:
        snapshot = await take_snapshot(client.adapter, RunAddress("pay", status.instance_id), None)
    assert (await check(snapshot, Registry([paying(name, [1, 2])]), None)).outcome == outcome
    assert sqlite.entries() == [1, 2]


@pytest.mark.parametrize("answer", [Done(5), NotDone()])
async def test_a_side_effect_in_doubt_that_becomes_a_transaction_is_not_repeated(sqlite, answer):
    def by_hand(cents: int) -> int:
        raise ConnectionError

    by_hand.__qualname__ = "enter"  # the same function, before it was edited

    @workflow("once")
    async def before(ctx):
        return await ctx.step("enter", by_hand, 5, side_effect=True, claim_ttl=0, retry=AT_ONCE)

    await blocked_reason(before, sqlite.store)
    async with serving([once(enter)], sqlite.store) as client:
        run = client.get("once", (await client.page()).runs[0].id)
        await run.resolve("enter", answer)
        await until(lambda: has_ended(run))
        assert await run.result() == 5
    assert sqlite.entries() == ([] if isinstance(answer, Done) else [5])


async def has_ended(run):
    return (await run.status()).state.finished


async def test_a_worker_that_has_lost_its_lease_commits_nothing(db):
    """On SQLite a lease can be lost only before the body begins, since the body holds the file's lock."""
    began, go_on = asyncio.Event(), asyncio.Event()

    async def hold_up(connection, cents):
        await enter_async(connection, cents)
        if not began.is_set():
            began.set()
            if db.is_postgres:
                await go_on.wait()
            else:
                connection.execute("UPDATE flarestep_runs SET epoch = epoch + 1")

    async with Runtime([flow := once(hold_up)], db.store, lease="1s") as runtime:
        run = await runtime.client.dispatch(flow)
        serve = asyncio.create_task(runtime.serve())
        await began.wait()
        if db.is_postgres:
            await run.restart()
            go_on.set()
        assert await run.result() is None
    await serve
    assert db.entries() == [5]


async def test_a_body_can_dispatch_in_its_own_transaction(db):
    @workflow("later")
    async def later(ctx):
        return "done"

    async def start(connection, cents):
        await client.dispatch(later, id=f"try-{current_step().attempt}", transaction=connection)
        if current_step().attempt == 1:
            raise OSError("flaky")

    async with serving([later, flow := once(start)], db.store) as client:
        await (await client.dispatch(flow)).result()
        assert await client.get(later, "try-2").result() == "done"
        assert len((await client.page(workflow=later)).runs) == 1


async def test_sqlite_waits_for_another_writer_without_using_an_attempt(sqlite):
    has_locked = asyncio.Event()

    @workflow("waits")
    async def waits(ctx):
        other.execute("BEGIN IMMEDIATE")
        has_locked.set()
        return await ctx.transaction("enter", enter, 5, retry=Retry(attempts=1))

    with closing(sqlite.connect()) as other:
        result = asyncio.create_task(waits.run(store=sqlite.store))
        await has_locked.wait()
        await asyncio.sleep(0.05)
        other.commit()
        assert await result == 5


@pytest.mark.parametrize("kind", ["memory", "redis"])
async def test_other_stores_refuse_it(kind, store_url):
    with pytest.raises(RunFailedError, match=r'Step "enter" of run .* needs a store in Postgres or in a SQLite file'):
        await once(enter).run(store="memory://" if kind == "memory" else store_url(kind))


@pytest.mark.parametrize("level", ["READ COMMITTED", " repeatable_read "])
async def test_an_isolation_is_read_as_people_write_it(db, level):
    assert await once(enter, isolation=level).run(store=db.store) == 5


async def test_an_unknown_isolation_is_refused(sqlite):
    with pytest.raises(RunFailedError, match="isolation 'snapshot' is unknown"):
        await once(enter, isolation="snapshot").run(store=sqlite.store)


async def test_with_keys_nothing_of_the_runs_is_stored_in_clear(db, monkeypatch):
    @workflow("secret")
    async def secret(ctx, word: str) -> bool:
        said = await ctx.transaction("say", lambda connection: word + "-result")
        await ctx.sleep("rest", "1ms")
        return [said, await ctx.wait_for_event("word", timeout="1h")] == ["swordfish-result", "swordfish-event"]

    monkeypatch.setenv("FLARESTEP_ENCRYPTION_KEYS", base64.b64encode(bytes(range(32))).decode())
    async with serving([secret], db.store.replace("namespace=", "schema=sealed&namespace=")) as client:
        with closing(db.connect()) as connection:
            run = await client.dispatch(secret, "swordfish", transaction=connection)
            await run.send_event("word", "swordfish-event", transaction=connection)
            connection.commit()
        assert await run.result()
    for table in ("envelopes", "steps"):
        stored = db.sql(f"SELECT * FROM {'sealed.' if db.is_postgres else 'flarestep_'}{table}")
        assert stored and "swordfish" not in repr(stored)
