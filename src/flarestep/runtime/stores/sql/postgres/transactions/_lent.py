"""The connection that the body of a transaction gets: psycopg's own, made anew over an open one of libpq's.

So nothing that a body sets on it reaches the next. It cannot end the transaction, and is of no use after it.
"""

from typing import Any

import psycopg

from flarestep.runtime.transactions._database import CannotEnd

CONFLICTS = ("40001", "40P01")  # a serialization failure, a deadlock


class _Lent(CannotEnd):
    is_taken_back = False
    conflict: psycopg.Error | None = None
    """Kept here, since the body may catch it and raise another error."""

    def _admit(self) -> None:
        if self.is_taken_back:
            raise psycopg.ProgrammingError("The step's transaction is over, and its connection cannot be used now.")

    def _note(self, error: psycopg.Error) -> None:
        if error.sqlstate in CONFLICTS:
            self.conflict = error

    def __del__(self, *_: Any) -> None:
        """It does not own the connection, and so has no reason to warn that it is open."""


class LentConnection(_Lent, psycopg.Connection[Any]):
    def wait(self, *args: Any, **options: Any) -> Any:
        self._admit()
        try:
            return super().wait(*args, **options)
        except psycopg.Error as error:
            self._note(error)
            raise


class LentAsyncConnection(_Lent, psycopg.AsyncConnection[Any]):
    async def wait(self, *args: Any, **options: Any) -> Any:
        self._admit()
        try:
            return await super().wait(*args, **options)
        except psycopg.Error as error:
            self._note(error)
            raise


async def lend(pgconn: Any, *, is_async: bool) -> LentConnection | LentAsyncConnection:
    """Call it before the transaction begins. Should the body roll that back, psycopg begins one that cannot write."""
    lent: LentConnection | LentAsyncConnection
    if is_async:
        await (lent := LentAsyncConnection(pgconn)).set_read_only(True)
    else:
        (lent := LentConnection(pgconn)).read_only = True
    lent.prepare_threshold = None  # the names would clash with an earlier body's, and a pooler loses them
    return lent
