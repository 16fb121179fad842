"""Reaches an application's transaction through its own library: sqlite3, psycopg, asyncpg, SQLAlchemy or Django.

None of them is imported here. One that the application has not imported cannot have made the object.
"""

import asyncio
import re
import sqlite3
import sys
from collections.abc import Awaitable, Callable, Sequence
from concurrent.futures import Future
from contextlib import closing
from functools import partial
from typing import Any, Literal, NamedTuple, TypeVar

from flarestep.client._joining import Tether
from flarestep.core.values._errors import InvalidInputError
from flarestep.runtime.process._threads import Threads
from flarestep.runtime.transactions._database import Execute, Transaction

T = TypeVar("T")

_NUMBERED = re.compile(r"\$(\d+)")
_IDLE = 0  # libpq's status of a connection that is in no transaction


def _is(handle: object, module: str, *classes: str) -> bool:
    found = (getattr(sys.modules.get(module), name, None) for name in classes)
    return isinstance(handle, tuple(filter(None, found)))


async def reach(handle: Any) -> Transaction:
    """Begins a transaction wherever one of the application's own statements would, and refuses where none would."""
    if _is(handle, "psycopg", "AsyncConnection"):
        _check_psycopg(handle)
        return _Awaited(partial(_query_psycopg, handle))
    if _is(handle, "asyncpg", "Connection"):
        if not handle.is_in_transaction():
            raise _in_no_transaction("`async with connection.transaction():`")
        return _Awaited(partial(_query_asyncpg, handle))
    if _is(handle, "sqlalchemy.ext.asyncio", "async_scoped_session"):
        handle = handle()

    async def in_place(work: Callable[[Any], T]) -> T:
        return work(handle)

    is_async = _is(handle, "sqlalchemy.ext.asyncio", "AsyncSession", "AsyncConnection")
    call = handle.call if isinstance(handle, Tether) else handle.run_sync if is_async else in_place
    return _Blocking(await call(_open), call)


class _Opened(NamedTuple):
    dialect: Literal["sqlite", "postgresql"]
    execute: Execute


class _Rows(NamedTuple):
    rows: Sequence[Sequence[Any]]
    rowcount: int

    def fetchall(self) -> Sequence[Sequence[Any]]:
        return self.rows


class _Blocking:
    def __init__(self, opened: _Opened, call: Callable[[Callable[[Any], Any]], Awaitable[Any]]) -> None:
        (self.dialect, self._execute), self._call = opened, call

    async def run(self, work: Callable[[Execute], T]) -> T:
        result: T = await self._call(lambda _: work(self._execute))
        return result


class _Awaited:
    """The work blocks in a thread, and hands each statement to the task that awaits it."""

    dialect: Literal["postgresql"] = "postgresql"

    def __init__(self, query: Callable[[str, Sequence[Any]], Awaitable[_Rows]]) -> None:
        self._query = query

    async def run(self, work: Callable[[Execute], T]) -> T:
        loop, requests = asyncio.get_running_loop(), asyncio.Queue[tuple[str, Sequence[Any], Future[_Rows]] | None]()

        def execute(statement: str, values: Sequence[Any] = ()) -> _Rows:
            loop.call_soon_threadsafe(requests.put_nowait, (statement, values, reply := Future[_Rows]()))
            return reply.result()

        with closing(Threads()) as threads:
            outcome = threads.run(partial(work, execute))
            outcome.add_done_callback(lambda _: requests.put_nowait(None))
            await self._serve(requests, outcome)
            result: T = outcome.result()
            return result

    async def _serve(self, requests: asyncio.Queue[Any], outcome: asyncio.Future[Any]) -> None:
        """A cancellation reaches the work as the error of a statement, so that it can take back what it has begun."""
        cancellation, is_told = None, False
        while True:
            try:
                if (request := await requests.get()) is None:
                    break
                statement, values, reply = request
                try:
                    if cancellation is not None and not is_told:
                        raise cancellation
                    reply.set_result(await self._query(statement, values))
                except (Exception, asyncio.CancelledError) as error:
                    reply.set_exception(error)
                    if isinstance(error, asyncio.CancelledError):
                        cancellation, is_told = error, True
            except asyncio.CancelledError as error:
                cancellation = error
        if cancellation is not None:
            outcome.exception()
            raise cancellation


async def _query_psycopg(connection: Any, statement: str, values: Sequence[Any]) -> _Rows:
    psycopg = sys.modules["psycopg"]
    async with psycopg.AsyncCursor(connection, row_factory=psycopg.rows.tuple_row) as cursor:
        await cursor.execute(*_with_percents(statement, values))
        return _Rows(await cursor.fetchall() if cursor.description else [], cursor.rowcount)


async def _query_asyncpg(connection: Any, statement: str, values: Sequence[Any]) -> _Rows:
    prepared = await connection.prepare(statement, name="")  # unnamed, which a pooler takes too
    rows, count = await prepared.fetch(*values), prepared.get_statusmsg().rpartition(" ")[2]
    return _Rows(rows, int(count) if count.isdigit() else -1)


def _open(handle: Any) -> _Opened:
    if isinstance(handle, sqlite3.Connection):
        return _open_sqlite(handle, partial(_execute_sqlite3, handle), "connection.execute('BEGIN IMMEDIATE')")
    if _is(handle, "psycopg", "Connection"):
        _check_psycopg(handle)
        psycopg = sys.modules["psycopg"]
        return _on_postgres(lambda: psycopg.Cursor(handle, row_factory=psycopg.rows.tuple_row))
    if _is(handle, "psycopg2.extensions", "connection"):
        _check_psycopg(handle)
        return _on_postgres(lambda: handle.cursor(cursor_factory=sys.modules["psycopg2.extensions"].cursor))
    if _is(handle, "sqlalchemy.orm", "Session", "scoped_session"):
        return _open_sqlalchemy(handle.connection())
    if _is(handle, "sqlalchemy.engine", "Connection"):
        return _open_sqlalchemy(handle)
    if _is(handle, "django.utils.connection", "ConnectionProxy") and hasattr(handle, "in_atomic_block"):
        return _open_django(handle)
    if _is(handle, "django.db.backends.base.base", "BaseDatabaseWrapper"):
        return _open_django(handle)
    kind = f"{type(handle).__module__.partition('.')[0]}.{type(handle).__name__}".removeprefix("builtins.")
    raise InvalidInputError(
        f"transaction= got a {kind}. Pass a connection of psycopg or sqlite3, a SQLAlchemy session or connection, or "
        "django.db.connection. With AsyncClient, an async one of psycopg, asyncpg or SQLAlchemy will do too."
    )


def _in_no_transaction(how: str) -> InvalidInputError:
    return InvalidInputError(
        "transaction= got a connection that is in no transaction and commits each statement by itself, so a rollback "
        f"could not take this call back. Begin one with {how}, or leave transaction= out."
    )


def _check_psycopg(connection: Any) -> None:
    if connection.autocommit and connection.info.transaction_status == _IDLE:
        raise _in_no_transaction("`with connection.transaction():`")


def _on_postgres(new_cursor: Callable[[], Any]) -> _Opened:
    def execute(statement: str, values: Sequence[Any] = ()) -> _Rows:
        with new_cursor() as cursor:
            cursor.execute(*_with_percents(statement, values))
            return _Rows(cursor.fetchall() if cursor.description else [], cursor.rowcount)

    return _Opened("postgresql", execute)


def _execute_sqlite3(connection: sqlite3.Connection, statement: str, values: Sequence[Any] = ()) -> sqlite3.Cursor:
    cursor = connection.cursor()
    cursor.row_factory = None
    return cursor.execute(statement, values)


def _open_sqlite(driver: Any, execute: Execute, how_to_begin: str) -> _Opened:
    if not driver.in_transaction:
        if driver.isolation_level is None or getattr(driver, "autocommit", None) is True:
            raise _in_no_transaction(how_to_begin)
        execute("BEGIN")  # as sqlite3 would before a write
    return _Opened("sqlite", execute)


def _open_sqlalchemy(connection: Any) -> _Opened:
    dialect, driver = connection.dialect, connection.connection.driver_connection
    how = "an engine whose isolation_level is not AUTOCOMMIT"

    def execute(statement: str, values: Sequence[Any] = ()) -> Any:
        if dialect.paramstyle in ("format", "pyformat"):
            statement, values = _with_percents(statement, values)
        result = connection.exec_driver_sql(statement, tuple(values))
        if dialect.name == "sqlite":
            return result
        count = result.rowcount
        return _Rows(result.fetchall() if result.returns_rows else [], count)

    if not connection.in_transaction():
        connection.begin()  # now, since an event of the application's may be what begins it on the database
    if dialect.name == "sqlite":
        return _open_sqlite(driver, execute, how)
    _check_vendor(dialect.name)
    if connection.connection.dbapi_connection.autocommit:
        raise _in_no_transaction(how)
    return _Opened("postgresql", execute)


def _open_django(connection: Any) -> _Opened:
    how = "`with transaction.atomic():`"
    if connection.get_autocommit():
        raise _in_no_transaction(how)
    connection.validate_no_broken_transaction()
    if connection.vendor != "sqlite":
        _check_vendor(connection.vendor)
        return _on_postgres(connection.cursor)

    def execute(statement: str, values: Sequence[Any] = ()) -> Any:
        with connection.wrap_database_errors:
            return _execute_sqlite3(connection.connection, statement, values)

    return _open_sqlite(connection.connection, execute, how)


def _check_vendor(vendor: str) -> None:
    if vendor != "postgresql":
        raise InvalidInputError(f"The transaction is on {vendor}, where no store can be. Use Postgres or SQLite.")


def _with_percents(statement: str, values: Sequence[Any]) -> tuple[str, list[Any]]:
    """For a driver whose parameters are written `%s`."""
    listed = [values[int(number) - 1] for number in _NUMBERED.findall(statement)]
    return _NUMBERED.sub("%s", statement.replace("%", "%%")), listed
