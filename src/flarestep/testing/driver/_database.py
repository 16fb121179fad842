"""The test's own database, beside the sandbox's store.

The two cannot commit together, and need not: the sandbox's only crashes are those that it makes itself.
"""

from __future__ import annotations

import os
import sqlite3
import uuid
import weakref
from collections.abc import Awaitable, Callable, Sequence
from contextlib import AsyncExitStack, closing
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, NoReturn, Protocol

from flarestep.core.model._status import State
from flarestep.core.values._errors import InvalidInputError
from flarestep.runtime._open import sqlite_path
from flarestep.runtime._rows import NewRun, Signal, StepRow, Verdict
from flarestep.runtime._store import LeaseLostError, StoreUnavailableError
from flarestep.runtime.stores.sql.sqlite._database import check_file
from flarestep.runtime.stores.sql.sqlite._lending import SQLiteLender
from flarestep.runtime.stores.sql.sqlite._store import SQLiteStore
from flarestep.runtime.transactions._database import Body, Execute, Producer, Terms, Transaction, on_another_database
from flarestep.testing._errors import SandboxError
from flarestep.testing.driver._store import SandboxStore

_NO_DATABASE = "the sandbox has none. Pass it database=, with the path of a SQLite file or a postgresql:// URL"
# A call leaves a receipt in the caller's transaction, and takes effect once another connection can see that.
_RECEIPTS = "flarestep_sandbox_receipts"
_READ_RECEIPTS = f"SELECT receipt FROM {_RECEIPTS}"


class _Place(Protocol):
    async def transact(self, terms: Terms, body: Body) -> Signal:
        """Commits the body's writes alone."""

    async def check(self, transaction: Transaction) -> object: ...

    def read(self, query: str) -> Sequence[Sequence[Any]]:
        """What has been committed. A table that is not there has no rows."""

    def close(self) -> None: ...


class _Nowhere:
    """Enough for steps that are mocked."""

    async def transact(self, terms: Terms, body: Body) -> Signal:
        await body(_NoConnection())
        return Signal.GO

    async def check(self, transaction: Transaction) -> None:
        raise InvalidInputError(f"transaction= needs a database, and {_NO_DATABASE}.")

    def read(self, query: str) -> Sequence[Sequence[Any]]:
        return []

    def close(self) -> None:
        pass


class _NoConnection:
    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_"):
            raise AttributeError(name)
        raise InvalidInputError(f"The step uses its connection to a database, and {_NO_DATABASE}, or mock the step.")


class _File:
    def __init__(self, path: Path) -> None:
        self.path = str(path.expanduser().resolve())
        self._lender = SQLiteLender(self.path, lambda *_: Signal.GO)

    async def transact(self, terms: Terms, body: Body) -> Signal:
        self._connect().close()  # which makes the file if it is missing
        return await self._lender.transact(terms, body)

    def _connect(self) -> sqlite3.Connection:
        try:
            return sqlite3.connect(self.path)
        except sqlite3.OperationalError as error:
            raise InvalidInputError(f"The sandbox cannot open its database {self.path}: {error}.") from None

    async def check(self, transaction: Transaction) -> None:
        if transaction.dialect != "sqlite":
            raise on_another_database("Postgres", self.path)
        await transaction.run(partial(check_file, path=self.path))

    def read(self, query: str) -> Sequence[Sequence[Any]]:
        with closing(self._connect()) as connection:
            has_table = connection.execute("SELECT 1 FROM sqlite_master WHERE name = ?", (_RECEIPTS,)).fetchall()
            return connection.execute(query).fetchall() if has_table else []

    def bookmark(self) -> Callable[[], None]:
        copy = sqlite3.connect(":memory:", check_same_thread=False)
        with closing(self._connect()) as connection:
            connection.backup(copy)

        def restore() -> None:
            with closing(self._connect()) as connection:
                copy.backup(connection, progress=self._refuse_to_wait)

        weakref.finalize(restore, copy.close)
        return restore

    def _refuse_to_wait(self, status: int, *_: int) -> None:
        if status in (sqlite3.SQLITE_BUSY, sqlite3.SQLITE_LOCKED):
            raise SandboxError(f"The test has a transaction open on {self.path}, which each rerun resets. Commit it.")

    def close(self) -> None:
        pass


def _open_place(target: str | os.PathLike[str] | None) -> _Place:
    if target is None:
        return _Nowhere()
    if not isinstance(target, str | os.PathLike):
        raise InvalidInputError(f"database= is a {type(target).__name__}. Pass a SQLite file's path, or a URL.")
    scheme = target.strip().partition(":")[0].partition("+")[0].lower() if isinstance(target, str) else ""
    if scheme in ("postgres", "postgresql"):
        from flarestep.testing.driver._postgres import Postgres

        return Postgres(str(target))
    path = sqlite_path(str(target).strip()) if scheme == "sqlite" else os.fspath(target)
    if path == ":memory:" or "://" in path:
        raise InvalidInputError("database= takes a SQLite file, such as tmp_path / 'app.db', or a postgresql:// URL.")
    return _File(Path(path))


class _Call(NamedTuple):
    make: Callable[[], Awaitable[object]]
    starts: frozenset[str]


class SandboxDatabase:
    def __init__(self, store: SandboxStore, target: str | os.PathLike[str] | None) -> None:
        self._store, self._place = store, _open_place(target)
        self._uncommitted: dict[str, _Call] = {}
        self.close = self._place.close

    def bookmark(self) -> Callable[[], None]:
        """Returns how to come back to the present contents. Postgres is left to the test."""
        return self._place.bookmark() if isinstance(self._place, _File) else lambda: None

    async def transact(self, terms: Terms, body: Body) -> Signal:
        store, lease, rows = self._store, terms.lease, list[StepRow]()
        async with AsyncExitStack() as spared:

            async def fenced(connection: Any) -> StepRow:
                rows.append(await body(connection))
                await spared.enter_async_context(store.spared_from_crashes)
                if not await store.holds(lease):
                    raise LeaseLostError
                return rows[0]

            try:
                await self._place.transact(terms, fenced)
            except LeaseLostError:
                return Signal.LOST
            except StoreUnavailableError as error:  # a worker would wait, and the test would hang
                raise InvalidInputError(str(error)) from None
            await self.take_in_commits()
            signal = await SQLiteStore.record(store, lease, rows[0])
        return await store.after_record(lease, rows[0], signal)

    async def take_in_commits(self) -> None:
        if self._uncommitted:
            committed = {receipt for (receipt,) in self._place.read(_READ_RECEIPTS)}
            for call in [self._uncommitted.pop(each) for each in list(self._uncommitted) if each in committed]:
                await call.make()

    def join(self, transaction: Transaction) -> Producer:
        return _Joined(self._store, transaction, self._place, self._uncommitted)


class _Joined:
    def __init__(self, store: SandboxStore, transaction: Transaction, place: _Place, calls: dict[str, _Call]) -> None:
        self._store, self._transaction, self._place, self._calls = store, transaction, place, calls

    async def _states(self, run_ids: Sequence[str]) -> dict[str, State]:
        """Of those that exist, as the transaction sees them."""

        def read_receipts(execute: Execute) -> list[str]:
            execute(f"CREATE TABLE IF NOT EXISTS {_RECEIPTS} (receipt TEXT)")
            return [receipt for (receipt,) in execute(_READ_RECEIPTS).fetchall()]

        await self._place.check(self._transaction)
        own = (self._calls[receipt] for receipt in await self._transaction.run(read_receipts) if receipt in self._calls)
        states = {run_id: State.QUEUED for call in own for run_id in call.starts}
        return states | {row.id: row.state for run_id in run_ids if (row := await self._store.read(run_id))}

    async def _defer(self, make: Callable[[], Awaitable[object]], *starts: NewRun) -> None:
        self._calls[receipt := uuid.uuid4().hex] = _Call(make, frozenset(run.id for run in starts))
        await self._transaction.run(lambda execute: execute(f"INSERT INTO {_RECEIPTS} VALUES ('{receipt}')"))

    async def create(self, runs: Sequence[NewRun]) -> Sequence[bool]:
        known, created = set(await self._states([run.id for run in runs])), []
        for run in runs:
            created.append(run.id not in known)
            known.add(run.id)
        await self._defer(partial(self._store.create, runs), *runs)
        return created

    async def post_event(self, run_id: str, event_type: str, event_id: str, data: str) -> Verdict:
        if (state := (await self._states([run_id])).get(run_id)) is None:
            return Verdict.MISSING
        post = partial(self._store.post_event, run_id, event_type, event_id, data)
        if state.finished:  # which changes nothing, and knows whether the run had had the event
            return await post()
        await self._defer(post)
        return Verdict.OK

    async def send_or_start(self, run: NewRun, event_type: str, event_id: str, data: str) -> bool:
        state = (await self._states([run.id])).get(run.id)
        await self._defer(partial(self._store.send_or_start, run, event_type, event_id, data), run)
        return state in (None, State.COMPLETE, State.CANCELLED)
