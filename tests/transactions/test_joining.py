"""`transaction=` with each library, on real stores."""

import asyncio
import base64
import sqlite3
from contextlib import closing, suppress

import psycopg
import pytest

from flarestep import AsyncClient, Client, InvalidInputError, NotFoundError, Runtime, SendError, State, workflow
from flarestep.runtime.execution import _leases, _pace
from flarestep.testing import RecordingAdapter
from tests.support import PATIENCE
from tests.transactions.libraries import ASYNC, BLOCKING, async_engine_of, django_of, engine_of, plain_sqlite3
from tests.transactions.support import Database, serving, until

AWKWARD = "100% o'k \\ $1 %s ? :name \x00\x01 flarestep_runs é"


class Abort(Exception):
    pass


@workflow("greet")
async def greet(ctx, name: str) -> str:
    return name + await ctx.wait_for_event("word", str, timeout="1h")


@workflow("echo")
async def echo(ctx, name: str) -> str:
    return name


def work(db):
    async def until_idle():
        async with Runtime([greet, echo], db.store) as runtime:
            await runtime.process_ready()

    asyncio.run(until_idle())


@BLOCKING
def test_a_rollback_leaves_nothing_and_a_commit_leaves_all(db, library):
    def produce(transaction, cents):
        run = client.dispatch(greet, AWKWARD, id="g", transaction=transaction.handle)
        again = client.dispatch(greet, "other", id="g", transaction=transaction.handle)
        assert (run.created, again.created) == (True, False)
        run.send_event("word", f" {cents}", id="e", transaction=transaction.handle)
        run.send_event("word", "twice", id="e", transaction=transaction.handle)
        with pytest.raises(NotFoundError):
            client.get(greet, "nobody").send_event("word", "", transaction=transaction.handle)
        transaction.execute(f"INSERT INTO entries VALUES ({cents})")

    with Client(db.store) as client:
        with suppress(Abort), library(db) as transaction:
            produce(transaction, 1)
            raise Abort
        assert (client.page().runs, db.entries()) == ([], [])
        with library(db) as transaction:
            produce(transaction, 2)
        work(db)
        assert (client.get(greet, "g").result(), db.entries()) == (f"{AWKWARD} 2", [2])


@ASYNC
async def test_the_same_with_an_async_library(db, library):
    async def produce(transaction, cents):
        run = await client.dispatch(greet, AWKWARD, id="g", transaction=transaction.handle)
        again = await client.dispatch(greet, "other", id="g", transaction=transaction.handle)
        assert (run.created, again.created) == (True, False)
        await run.send_event("word", f" {cents}", transaction=transaction.handle)
        await transaction.execute(f"INSERT INTO entries VALUES ({cents})")

    async with serving([greet], db.store) as client:
        with suppress(Abort):
            async with library(db) as transaction:
                await produce(transaction, 1)
                raise Abort
        assert ((await client.page()).runs, db.entries()) == ([], [])
        async with library(db) as transaction:
            await produce(transaction, 2)
        assert (await client.get(greet, "g").result(), db.entries()) == (f"{AWKWARD} 2", [2])


def test_batches_options_and_send_or_start_join_it_too(db):
    def produce(connection):
        runs = client.dispatch_many(echo, ["a", "b", "a"], id=str, priority=3, group="g", transaction=connection)
        assert [run.created for run in runs] == [True, True, False]
        client.dispatch(echo, "c", id="c", delay="1h", transaction=connection)
        assert client.send_or_start(greet, "x", "word", "y", id="x", transaction=connection).created

    with Client(db.store) as client, closing(db.connect()) as connection:
        client.page()
        produce(connection)
        connection.rollback()
        assert client.page().runs == []
        produce(connection)
        assert client.page().runs == []
        connection.commit()
        work(db)
        assert [client.get(echo, name).result() for name in "ab"] == ["a", "b"]
        assert client.get(echo, "c").status().state is State.SCHEDULED
        assert client.get(greet, "x").result() == "xy"


def test_a_run_that_exists_or_has_ended_does_not_harm_the_transaction(db):
    with Client(db.store) as client, closing(db.connect()) as connection:
        client.dispatch(echo, "first", id="e")
        work(db)
        connection.execute("INSERT INTO entries VALUES (1)")
        run = client.dispatch(echo, "second", id="e", transaction=connection)
        with pytest.raises(SendError, match="ended"):
            run.send_event("word", transaction=connection)
        connection.commit()
        assert (run.created, run.result(), db.entries()) == (False, "first", [1])


async def test_a_commit_wakes_a_worker_that_does_not_poll(db, monkeypatch):
    monkeypatch.setattr(_pace, "IDLE_POLL_SECONDS", 10 * PATIENCE)
    monkeypatch.setattr(_leases, "_LONGEST_BEAT_SECONDS", 10 * PATIENCE)

    @workflow("busy")
    async def busy(ctx) -> str:
        """It stays in its worker while it waits."""
        waiting = asyncio.create_task(ctx.wait_for_event("word", str, timeout="1h"))
        waiting.add_done_callback(lambda _: has_heard.set())
        await ctx.step("hold", has_heard.wait)
        return await waiting

    async def commit_slowly(call):
        with closing(db.connect()) as connection:
            result = await call(connection)
            await asyncio.sleep(0.1)
            connection.commit()
        return result

    async def is_waiting(run):
        return any(step.kind == "wait" for step in (await run.history()).steps)

    has_heard = asyncio.Event()
    async with serving([greet, echo, busy], db.store, lease="1h"), AsyncClient(db.store) as client:
        await (await client.dispatch(echo, "warm")).result()
        for flow, payload in [(greet, ("",)), (busy, ())]:
            run = await commit_slowly(lambda each: client.dispatch(flow, *payload, transaction=each))  # noqa: B023
            await until(lambda: is_waiting(run))  # noqa: B023
            await commit_slowly(lambda each: run.send_event("word", "hello", transaction=each))  # noqa: B023
            assert await run.result(PATIENCE) == "hello"


def test_a_connection_that_commits_by_itself_is_refused(db):
    def refuses(handle):
        with pytest.raises(InvalidInputError, match="in no transaction"):
            client.dispatch(echo, "", transaction=handle)

    plain = (
        psycopg.connect(db.url, autocommit=True) if db.is_postgres else sqlite3.connect(db.path, isolation_level=None)
    )
    with Client(db.store) as client, closing(plain), django_of(db) as django:
        refuses(plain)
        refuses(django)
        with engine_of(db, isolation_level="AUTOCOMMIT") as engine, engine.begin() as connection:
            refuses(connection)
        assert client.page().runs == []


async def test_so_is_an_async_one(db):
    async with (
        AsyncClient(db.store) as client,
        async_engine_of(db, "asyncpg", isolation_level="AUTOCOMMIT") as engine,
        engine.connect() as connection,
    ):
        with pytest.raises(InvalidInputError, match="in no transaction"):
            await client.dispatch(echo, "", transaction=connection)
        with Client(db.store) as blocking, pytest.raises(InvalidInputError, match="With AsyncClient"):
            blocking.dispatch(echo, "", transaction=connection)


@pytest.mark.parametrize("kind", ["sqlite", "postgres"])
def test_a_transaction_on_another_database_is_refused_and_goes_on(db, kind, tmp_path, request):
    is_postgres = kind == "postgres"
    url = request.getfixturevalue("shared_postgres").new_database() if is_postgres else f"sqlite:///{tmp_path}/other.db"
    other = Database(url)
    with Client(db.store) as client, Client(url) as its_own, closing(other.connect()) as connection:
        for _ in ("without flarestep's tables", "with them"):
            with pytest.raises(InvalidInputError, match="cannot commit together"):
                client.dispatch(echo, "", transaction=connection)
            connection.execute("CREATE TABLE IF NOT EXISTS goes_on (x INTEGER)")
            connection.commit()
            assert client.page().runs == its_own.page().runs == []


def test_the_same_file_by_another_name_is_the_same_database(sqlite, tmp_path):
    (link := tmp_path / "link.db").symlink_to(sqlite.path)
    with Client(sqlite.store) as client, plain_sqlite3(Database(f"sqlite:///{link}")) as transaction:
        assert client.dispatch(echo, "", transaction=transaction.handle).created


def test_a_transaction_that_has_written_can_be_the_first_use_of_a_store(tmp_path):
    url = f"sqlite:///{tmp_path}/new.db"
    with closing(sqlite3.connect(tmp_path / "new.db")) as connection:
        connection.execute("CREATE TABLE orders (id)")
        for run_id in ("a", "b"):  # The second finds flarestep's tables, in a file that is not yet in WAL mode.
            with Client(url) as client, connection:
                connection.execute("INSERT INTO orders VALUES (?)", (run_id,))
                client.dispatch(echo, "", id=run_id, transaction=connection)
    with Client(url) as client:
        assert {status.id for status in client.runs()} == {"a", "b"}


def test_a_connection_that_has_been_joined_leaves_checkpoints_to_flarestep(sqlite):
    with Client(sqlite.store) as client, closing(sqlite3.connect(sqlite.path)) as connection, connection:
        client.dispatch(echo, "", transaction=connection)
        assert connection.execute("PRAGMA wal_autocheckpoint").fetchall() == [(0,)]


def test_a_client_with_no_key_is_kept_out_of_an_encrypted_store_in_a_transaction_too(sqlite):
    with Client(sqlite.store, encryption_keys=base64.b64encode(bytes(range(32))).decode()) as client:
        client.dispatch(echo, "")
    with Client(sqlite.store) as client, closing(sqlite.connect()) as connection:
        connection.execute("BEGIN IMMEDIATE")
        with pytest.raises(SendError, match="The store is encrypted"):
            client.dispatch(echo, "", transaction=connection)


def test_a_dispatch_that_fails_halfway_leaves_no_part_of_itself(sqlite):
    with Client(sqlite.store) as client, closing(sqlite.connect()) as connection:
        client.page()
        refusal = "SELECT RAISE(FAIL, 'no room')"
        connection.execute(f"CREATE TEMP TRIGGER fail BEFORE INSERT ON flarestep_envelopes BEGIN {refusal}; END")
        connection.execute("INSERT INTO entries VALUES (1)")
        with pytest.raises(sqlite3.IntegrityError, match="no room"):
            client.dispatch(echo, "", transaction=connection)
        connection.commit()
        assert (client.page().runs, sqlite.entries()) == ([], [1])


@pytest.mark.parametrize("handle", ["sqlite:///app.db", True, False, object()])
def test_what_is_no_transaction_is_refused(sqlite, handle):
    with Client(sqlite.store) as client, pytest.raises(InvalidInputError, match="Pass a connection of psycopg"):
        client.dispatch(echo, "", transaction=handle)


def test_none_is_no_transaction(sqlite):
    with Client(sqlite.store) as client:
        client.dispatch(greet, "", transaction=None).send_event("word", transaction=None)
        assert len(client.page().runs) == 1


@pytest.mark.parametrize("target", ["memory://", "redis", "http://127.0.0.1:9", "cloudflare://account/flows", "kit"])
def test_other_backends_refuse_it_before_they_send_anything(sqlite, store_url, target):
    options = {"token": "t", "base_url": "http://127.0.0.1:9"} if target.startswith("cloudflare") else {}
    target = store_url(target) if target == "redis" else RecordingAdapter() if target == "kit" else target
    with Client(target, **options) as client, plain_sqlite3(sqlite) as (connection, _):
        with pytest.raises(SendError, match="needs a store in the application's own database") as caught:
            client.dispatch(echo, "", transaction=connection)
        assert not caught.value.retryable
        with pytest.raises(SendError, match="needs a store in the application's own database"):
            client.get(echo, "e").send_event("word", transaction=connection)
