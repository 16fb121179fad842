"""The connection that the body of a transaction gets. It works only inside that transaction, and cannot end it."""

import re
import sqlite3
import threading
import weakref
from collections.abc import Callable, Iterable
from typing import Any, NoReturn, Self, TypeVar

from flarestep.runtime.transactions._database import CannotEnd, ended_by_body

T = TypeVar("T")

# sqlite3 executes one statement at a time, so its first words tell. SQLite's authorizer would too, but it calls back
# into Python while it holds a lock, which can deadlock with a thread that has overrun.
_GAP = r"(?:[\s;\ufeff]|--[^\n]*|/\*.*?\*/)*+"
_ENDS_TRANSACTION = re.compile(
    rf"{_GAP}(BEGIN|COMMIT|END|ROLLBACK(?!{_GAP}(?:TRANSACTION\b{_GAP})?TO\b))\b", re.IGNORECASE | re.DOTALL
)
_INTERRUPT_SECONDS = 0.01


def _checked(sql: str) -> str:
    if isinstance(sql, str) and (ending := _ENDS_TRANSACTION.match(sql)):
        raise ended_by_body(f"executed {ending[1].upper()}")
    return sql


class _Cursor(sqlite3.Cursor):
    connection: "LentConnection"

    def execute(self, sql: str, parameters: Any = (), /) -> Self:
        return self.connection.admit(super().execute, _checked(sql), parameters)

    def executemany(self, sql: str, parameters: Iterable[Any], /) -> Self:
        return self.connection.admit(super().executemany, _checked(sql), list(parameters))  # a generator could hang

    def executescript(self, script: str, /) -> NoReturn:
        self.connection.executescript(script)

    def fetchone(self) -> Any:
        return self.connection.admit(super().fetchone)

    def fetchmany(self, size: int | None = None) -> list[Any]:
        return self.connection.admit(super().fetchmany, self.arraysize if size is None else size)

    def fetchall(self) -> list[Any]:
        return self.connection.admit(super().fetchall)

    def __next__(self) -> Any:
        return self.connection.admit(super().__next__)


class LentConnection(CannotEnd, sqlite3.Connection):
    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__(*args, **options)
        self._in_use = threading.RLock()
        self._cursors: weakref.WeakSet[sqlite3.Cursor] = weakref.WeakSet()
        self._is_taken_back = False

    def admit(self, use: Callable[..., T], *args: Any, **options: Any) -> T:
        """Outside the transaction, a write would commit by itself."""
        with self._in_use:
            if self._is_taken_back:
                raise sqlite3.ProgrammingError("The step's transaction is over, and its connection cannot be used now.")
            if not self.in_transaction:
                raise ended_by_body("went on after an error that had rolled it back, as ON CONFLICT ROLLBACK does")
            return use(*args, **options)

    def cursor(self, factory: Any = None) -> Any:
        return self.admit(self._track, _Cursor if factory is None else type(factory.__name__, (_Cursor, factory), {}))

    def _track(self, factory: Any) -> Any:
        self._cursors.add(cursor := super().cursor(factory))
        return cursor

    def execute(self, sql: str, parameters: Any = (), /) -> Any:
        return self.cursor().execute(sql, parameters)

    def executemany(self, sql: str, parameters: Iterable[Any], /) -> Any:
        return self.cursor().executemany(sql, parameters)

    def blobopen(self, *args: Any, **options: Any) -> Any:
        return self.admit(super().blobopen, *args, **options)

    def executescript(self, script: str, /) -> NoReturn:
        raise ended_by_body("called executescript(), which commits")

    def __setattr__(self, name: str, value: Any) -> None:
        if name in ("isolation_level", "autocommit"):
            raise ended_by_body(f"set {name}, which can commit")
        super().__setattr__(name, value)

    # What follows is for its owner.

    def run(self, sql: str, values: Any = ()) -> sqlite3.Cursor:
        return sqlite3.Cursor(self).execute(sql, values)

    def conclude(self, work: Callable[[], T]) -> T:
        """Do the last work of the transaction, which no statement of the body's can come between or after."""
        with self._in_use:
            self.admit(self._shut_out)
            self.text_factory = str
            return work()

    def _shut_out(self) -> None:
        self._is_taken_back = True
        for cursor in list(self._cursors):  # one that is half read would keep the transaction from ending
            cursor.close()
        self._cursors.clear()

    def take_back(self) -> None:
        """Roll back what has not been committed, and close. A thread that is using it is interrupted."""
        self._is_taken_back = True
        if self._in_use.acquire(blocking=False):
            self._close_and_release()
        else:
            threading.Thread(target=self._wrest, name="flarestep-rollback", daemon=True).start()

    def _wrest(self) -> None:
        while not self._in_use.acquire(timeout=_INTERRUPT_SECONDS):
            self.interrupt()
        self._close_and_release()

    def _close_and_release(self) -> None:
        try:
            self._shut_out()
            sqlite3.Connection.rollback(self)
        finally:
            sqlite3.Connection.close(self)
            self._in_use.release()
