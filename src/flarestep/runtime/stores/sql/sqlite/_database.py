"""A store's SQLite file as the application's database too."""

import sqlite3
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace
from typing import Any, TypeVar, cast

from flarestep.core.sharing._cell import Request
from flarestep.runtime._rows import NewRun, Signal, StepRow, Verdict
from flarestep.runtime.stores.sql import _cells as cells
from flarestep.runtime.stores.sql import _leases as worker
from flarestep.runtime.stores.sql import _requests as requests
from flarestep.runtime.stores.sql import _rows as rows
from flarestep.runtime.stores.sql.sqlite._file import NO_AUTOMATIC_CHECKPOINTS
from flarestep.runtime.stores.sql.sqlite._lending import SQLiteLender
from flarestep.runtime.stores.sql.sqlite._lent import LentConnection
from flarestep.runtime.stores.sql.sqlite._schema import check_format, create_tables_if_missing
from flarestep.runtime.transactions._database import Execute, Producer, Terms, Transaction, on_another_database

T = TypeVar("T")


class SQLiteDatabase:
    def __init__(
        self, path: str, namespace: str, clock: Callable[[], int], announce: Callable[[Sequence[str]], None]
    ) -> None:
        self._path, self._namespace, self._clock, self._announce = path, namespace, clock, announce
        self.transact = SQLiteLender(path, self._record).transact

    def _record(self, connection: LentConnection, terms: Terms, step: StepRow) -> Signal:
        return worker.record(self._enter(connection.run), terms.lease, step)

    def _enter(self, execute: Execute) -> rows.Transaction:
        version = check_format(_as_connection(execute), self._path, will_write=True)
        return rows.Transaction(execute, self._namespace, self._clock(), version)

    def join(self, transaction: Transaction) -> Producer:
        if transaction.dialect != "sqlite":
            raise on_another_database("Postgres", self._path)
        return _Joined(lambda apply, *args: transaction.run(lambda execute: self._apply(execute, apply, args)))

    def _apply(self, execute: Execute, apply: Callable[..., T], args: tuple[Any, ...]) -> T:
        check_file(execute, self._path)
        execute(f"PRAGMA {NO_AUTOMATIC_CHECKPOINTS}").fetchall()  # or its commit could set off one that loses writes
        execute("SAVEPOINT flarestep")
        try:
            _take_write_lock(execute)
            result = apply(db := self._enter(execute), *args)
        except BaseException:
            with suppress(Exception):  # some errors roll all back
                execute("ROLLBACK TO flarestep")
                execute("RELEASE flarestep")
            raise
        execute("RELEASE flarestep")
        # Ahead of the commit, of which sqlite3 gives no word. A worker answers with a write, which waits for the lock.
        self._announce(list(db.topics))
        return result


def check_file(execute: Execute, path: str) -> None:
    file = execute("PRAGMA database_list").fetchall()[0][2]
    with suppress(OSError):
        if file and Path(file).samefile(path):
            return
    raise on_another_database(file or "a database in memory", path)


def _take_write_lock(execute: Execute) -> None:
    """With a write, before any read: a transaction that has read gives up at once when it finds the lock taken."""
    try:
        execute("DELETE FROM flarestep_format WHERE 0")
    except Exception as error:  # each library has classes of its own
        if "no such table" not in str(error):
            raise
        execute("CREATE TABLE flarestep_lock (unused)")
        execute("DROP TABLE flarestep_lock")
        create_tables_if_missing(_as_connection(execute))


def _as_connection(execute: Execute) -> sqlite3.Connection:
    """As much of one as the schema's functions need."""
    return cast(sqlite3.Connection, SimpleNamespace(execute=execute))


class _Joined:
    def __init__(self, write: Callable[..., Awaitable[Any]]) -> None:
        self._write = write

    def create(self, runs: Sequence[NewRun]) -> Awaitable[Sequence[bool]]:
        return self._write(requests.create, runs)

    def post_event(self, run_id: str, event_type: str, event_id: str, data: str) -> Awaitable[Verdict]:
        return self._write(requests.post_event, run_id, event_type, event_id, data)

    def send_or_start(self, run: NewRun, event_type: str, event_id: str, data: str) -> Awaitable[bool]:
        return self._write(requests.send_or_start, run, event_type, event_id, data)

    def ask(self, key: str, request: Request[Any]) -> Awaitable[Any]:
        """The store's own connection cannot even read until it has set the file up, for which it needs the lock."""
        return self._write(cells.ask, key, request, None)
