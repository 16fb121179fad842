"""Transactions that steps are lent on Postgres.

The fence, the step's row and COMMIT are one message. So a worker that freezes never holds its run's row, and another
can take the run over. What locks its body holds, the server takes away once it has been silent for a lease.
"""

import asyncio
from collections.abc import Mapping
from functools import partial
from typing import NamedTuple, Protocol

import psycopg
from psycopg.pq import TransactionStatus

from flarestep.core.values._errors import InvalidInputError
from flarestep.runtime._rows import Signal, StepRow
from flarestep.runtime._store import StoreUnavailableError
from flarestep.runtime.stores._loop_slots import LoopSlots
from flarestep.runtime.stores.sql.postgres.link._server import SYNCHRONOUS, Server
from flarestep.runtime.stores.sql.postgres.link._wire import REPLY_SECONDS
from flarestep.runtime.stores.sql.postgres.transactions._lent import CONFLICTS, lend
from flarestep.runtime.stores.sql.postgres.transactions._lines import Line, Lines
from flarestep.runtime.transactions._database import Body, ConflictError, CutOffError, Terms, ended_by_body

_LOST = "flarestep has lost the lease"
FAIL_AS_LOST = f"SELECT current_setting('{_LOST}')"
"""Plain SQL cannot raise an error, but it can ask for a setting that does not exist."""

# A cursor WITH HOLD is read to its end by COMMIT, which therefore fails until the cursor has been closed.
_GUARD = "DECLARE flarestep CURSOR WITH HOLD FOR SELECT current_setting('only flarestep may commit this transaction')"
_READY = (
    "CLOSE flarestep; SET CONSTRAINTS ALL IMMEDIATE; SET LOCAL role TO DEFAULT;"
    f" SELECT set_config('synchronous_commit', {SYNCHRONOUS}, true);"
    # An application's transaction may have the run's row and want one of the body's. It is not to be the victim.
    " SET LOCAL lock_timeout = '250ms'"
)
_LONGEST_MILLIS = 2**31 - 1
_NO_CURSOR, _READ_ONLY, _LOCK_TIMEOUT = "34000", "25006", "55P03"


class Entry(NamedTuple):
    """What writes a step's row."""

    texts: Mapping[str, str]
    """They go ahead as parameters, which a message of several statements cannot have, and become settings."""
    statements: str


class Books(Protocol):
    """Where the step's row goes. Each of its statements ends with a semicolon."""

    def opening(self, terms: Terms) -> str: ...

    def entry(self, terms: Terms, step: StepRow) -> Entry: ...

    async def settle(self, terms: Terms) -> StepRow | None: ...


class PostgresLender:
    def __init__(self, server: Server, books: Books) -> None:
        self._server, self._books = server, books
        self._lines, self._slots = Lines(server), LoopSlots(server.address.max_connections)
        self.close = self._lines.close

    async def transact(self, terms: Terms, body: Body) -> Signal:
        async with self._slots.here():
            try:
                line = await self._lines.take()
            except psycopg.Error as error:
                raise self._outage(error) from None
            try:
                signal = await self._transact_on(line, terms, body)
            except Exception as error:
                await self._put_away(line, is_in_use=isinstance(error, TimeoutError))
                raise
            except BaseException:
                line.abandon()
                raise
            await self._put_away(line, is_in_use=False)
            return signal

    async def _transact_on(self, line: Line, terms: Terms, body: Body) -> Signal:
        try:
            connection = await lend(line.pgconn, is_async=terms.is_async)
            async with asyncio.timeout(REPLY_SECONDS):
                await line.execute(f"{_beginning(terms)}; {self._books.opening(terms)} {_GUARD}")
        except (psycopg.Error, TimeoutError) as error:
            line.close()
            self._lines.close_idle()  # they lead to the same server
            raise self._outage(error) from None
        try:
            step = await body(connection)
        except TimeoutError:
            raise
        except Exception as error:
            if (cause := self._cause(line, terms, connection.conflict, error)) is None:
                raise
            raise cause from connection.conflict or error
        finally:
            connection.is_taken_back = True
        if line.status is not TransactionStatus.INTRANS:
            raise self._cause(line, terms, connection.conflict, None) or _unfinished(line) from connection.conflict
        return await self._commit(line, terms, self._books.entry(terms, step))

    def _cause(self, line: Line, terms: Terms, conflict: object, error: Exception | None) -> Exception | None:
        """What lies behind the body's failure, if that is not its own."""
        if line.is_broken:
            return self._cut_off(terms, error, may_have_committed=False)
        if line.status is TransactionStatus.IDLE or getattr(error, "sqlstate", None) == _READ_ONLY:
            return ended_by_body("executed COMMIT or ROLLBACK")
        return None if conflict is None else ConflictError()

    async def _commit(self, line: Line, terms: Terms, entry: Entry) -> Signal:
        settings = ", ".join(f"length(set_config('{name}', %s, true))" for name in entry.texts)
        try:
            async with asyncio.timeout(terms.timeout_millis / 1000 + REPLY_SECONDS):
                await line.execute(f"SELECT {settings}", list(entry.texts.values()))
                await line.execute(f"{_READY}; {entry.statements} COMMIT")
        except TimeoutError:
            line.close()
            raise self._cut_off(terms, TimeoutError("it gave no answer"), may_have_committed=True) from None
        except psycopg.Error as error:
            if line.is_broken or error.diag.severity_nonlocalized != "ERROR":
                line.close()
                raise self._cut_off(terms, error, may_have_committed=True) from None
            if _LOST in (error.diag.message_primary or ""):
                return Signal.LOST
            if error.sqlstate in (*CONFLICTS, _LOCK_TIMEOUT):
                raise ConflictError from error
            if error.sqlstate == _NO_CURSOR:
                raise ended_by_body("executed ROLLBACK or CLOSE ALL") from None
            raise
        return Signal.GO

    async def _put_away(self, line: Line, *, is_in_use: bool) -> None:
        if is_in_use or line.status is TransactionStatus.ACTIVE:
            return line.abandon()
        try:
            if not line.is_broken and line.status is not TransactionStatus.IDLE:
                async with asyncio.timeout(REPLY_SECONDS):
                    await line.execute("ROLLBACK")
        except (psycopg.Error, TimeoutError):
            pass  # closing it does the same
        finally:
            self._lines.give_back(line) if line.status is TransactionStatus.IDLE else line.close()
        return None

    def _outage(self, error: Exception) -> Exception:
        """Even a refusal of access, since this is no fault of the step's."""
        return StoreUnavailableError(str(self._server.translate(error)))

    def _cut_off(self, terms: Terms, error: Exception | None, *, may_have_committed: bool) -> CutOffError:
        why = self._server.address.mask(" ".join(str(error).split()[:30])) if isinstance(error, psycopg.Error) else ""
        return CutOffError(
            f"Its connection to Postgres at {self._server.address} broke{f' ({why})' if why else ''}. Postgres also "
            f"ends a transaction that sends it nothing for the length of a lease, {terms.lease_millis / 1000:g} s, so "
            "keep slow work out of the body.",
            partial(self._books.settle, terms) if may_have_committed else _not_committed,
        )


async def _not_committed() -> None:
    return None


def _beginning(terms: Terms) -> str:
    limits = {
        "idle_in_transaction_session_timeout": terms.lease_millis,
        "tcp_user_timeout": terms.lease_millis,  # for a worker that falls silent while it is being sent rows
        "statement_timeout": terms.timeout_millis + 1000,  # for one that dies while a statement is at work
    }
    settings = (f"SET LOCAL {name} = {min(millis, _LONGEST_MILLIS):d}" for name, millis in limits.items())
    return "; ".join([f"BEGIN ISOLATION LEVEL {terms.isolation.upper()} READ WRITE", *settings])


def _unfinished(line: Line) -> InvalidInputError:
    if line.status is TransactionStatus.ACTIVE:
        return InvalidInputError("The body of a transaction returned while a statement was at work. Wait for it.")
    return InvalidInputError(
        "The body of a transaction caught an error of the database's and went on, but after one Postgres takes no more "
        "statements. Put what may fail in `with connection.transaction():`, which is a savepoint."
    )
