"""Transactions in the testing kit."""

from contextlib import closing, suppress

import pytest

from flarestep import InvalidInputError, NonRetryableError, NotFoundError, StepBlockedError, workflow
from flarestep.runtime.stores.sql.sqlite import _lending
from flarestep.testing import AsyncSandbox, Sandbox, SandboxError
from tests.transactions.libraries import django_atomic, sqlalchemy_async_session
from tests.transactions.support import enter, enter_async


def take_back(connection, result, cents):
    enter(connection, -result)


@workflow("pay")
async def pay(ctx, cents: int) -> int:
    first, second = await ctx.parallel(
        "both",
        lambda ctx: ctx.transaction("first", enter, cents, undo=take_back),
        lambda ctx: ctx.transaction("second", enter_async, cents + 1, undo=take_back),
    )
    await ctx.sleep("rest", "1 day")
    if cents < 0:
        raise NonRetryableError("negative")
    return first + second


@workflow("greet")
async def greet(ctx) -> str:
    return await ctx.wait_for_event("word", str, timeout="1h")


def test_bodies_run_on_the_tests_database(db):
    with Sandbox(database=db.url, always_replay=True) as sandbox:
        assert sandbox.run(pay, 1) == 3
    assert db.entries() == [1, 2]


def test_a_mock_needs_no_database_and_gets_no_connection(sandbox):
    first = sandbox.mock("first", lambda cents: cents * 10)
    sandbox.mock("second", 5)
    assert sandbox.run(pay, 1) == 15
    assert first.calls == [(1,)]


def test_a_body_that_needs_one_says_so(sandbox, sqlite):
    with pytest.raises(StepBlockedError, match="Pass it database="):
        sandbox.run(pay, 1)
    with closing(sqlite.connect()) as connection, pytest.raises(InvalidInputError, match="Pass it database="):
        sandbox.dispatch(greet, transaction=connection)


def test_a_transaction_that_the_test_has_left_open_does_not_hang_it(sqlite, monkeypatch):
    monkeypatch.setattr(_lending, "LOCK_PATIENCE_SECONDS", 0)
    with Sandbox(database=sqlite.path) as sandbox, closing(sqlite.connect()) as connection:
        enter(connection, 1)
        with pytest.raises(StepBlockedError, match="End its transaction"):
            sandbox.run(pay, 1)


@pytest.mark.parametrize("database", [":memory:", "redis://127.0.0.1:9", 5])
def test_what_is_no_database_is_refused(database):
    with pytest.raises(InvalidInputError, match="database="):
        Sandbox(database=database)


@pytest.mark.parametrize(("cents", "entries"), [(1, [1, 2]), (-3, [-3, -2, 2, 3])])
def test_no_crash_repeats_or_loses_a_transaction_or_its_undo(db, cents, entries):
    def check():
        assert db.entries() == entries

    options = {"reset": lambda: db.sql("DELETE FROM entries")} if db.is_postgres else {}
    options |= {"fails_with": NonRetryableError} if cents < 0 else {}
    with Sandbox(database=db.url) as sandbox:
        report = sandbox.crash_everywhere(pay, cents, check=check, **options)
    assert sorted(report.effects) == ["both/0/first", "both/1/second"]
    assert not report.blocked
    assert {f'{moment} step "both/0/first" of "pay"' for moment in ("before", "inside", "after")} < set(report.crashes)
    assert ('inside the undo of step "both/0/first" of "pay"' in report.crashes) == (cents < 0)
    check()


def test_a_crash_shows_up_what_a_body_does_beside_its_transaction(sqlite):
    sent = []

    def enter_and_mail(connection) -> None:
        sent.append(enter(connection, 1))

    @workflow("mails")
    async def mails(ctx):
        await ctx.transaction("enter", enter_and_mail)

    with Sandbox(database=sqlite.path) as sandbox, pytest.raises(SandboxError, match="move the rest to a step"):
        sandbox.crash_everywhere(mails)


def version(name):
    @workflow("pay")
    async def pay(ctx):
        await ctx.transaction(name, enter, 1)
        await ctx.sleep("rest", "1h")

    return pay


def test_a_deploy_that_renames_it_is_seen_to_block(sqlite):
    with Sandbox(database=sqlite.path) as sandbox, pytest.raises(SandboxError, match='side effect "credit"'):
        sandbox.deploy_everywhere(version("enter"), version("credit"))


def test_a_dispatch_and_an_event_wait_for_the_commit(db):
    def produce(transaction, word):
        run = sandbox.dispatch(greet, id="g", transaction=transaction.handle)
        assert run.created and not sandbox.dispatch(greet, id="g", transaction=transaction.handle).created
        run.send_event("word", word, transaction=transaction.handle)
        with pytest.raises(NotFoundError):
            run.status()
        return run

    with Sandbox(database=db.url) as sandbox:
        with suppress(KeyError), django_atomic(db) as transaction:
            produce(transaction, "lost")
            raise KeyError
        assert sandbox.page().runs == []
        with django_atomic(db) as transaction:
            run = produce(transaction, "kept")
        assert run.result() == "kept"


async def test_the_async_sandbox_joins_an_async_session(db):
    async with AsyncSandbox(database=db.url) as sandbox:
        async with sqlalchemy_async_session(db) as transaction:
            run = await sandbox.dispatch(pay, 1, transaction=transaction.handle)
        assert await run.result() == 3
