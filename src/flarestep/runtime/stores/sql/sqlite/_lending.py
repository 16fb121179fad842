"""Transactions that steps are lent on a SQLite file. Each has a connection of its own, and the file's write lock."""

import asyncio
import sqlite3
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

from flarestep.runtime._rows import Signal, StepRow
from flarestep.runtime._store import StoreUnavailableError
from flarestep.runtime.process._threads import Threads
from flarestep.runtime.stores._loop_slots import LoopSlots
from flarestep.runtime.stores.sql.sqlite._file import DURABLE_SETTINGS
from flarestep.runtime.stores.sql.sqlite._lent import LentConnection
from flarestep.runtime.transactions._database import Body, Terms

LOCK_PATIENCE_SECONDS = 5.0

_LOOK_SECONDS = 0.002
_READER_PATIENCE_MILLIS = 5000  # only a file without a log makes a commit wait for readers
# SQLite keeps no queue for its lock. So whoever has had it for long stands back until every waiter has looked.
_LONGEST_STREAK_SECONDS, _STAND_BACK_SECONDS = 0.05, 0.005


class SQLiteLender:
    """`record` writes the step's row under its fence. It gets the transaction's connection, in another thread."""

    def __init__(self, path: str, record: Callable[[LentConnection, Terms, StepRow], Signal]) -> None:
        self._path, self._record = path, record
        self._turns = LoopSlots(1)
        self._streak_seconds = 0.0

    async def transact(self, terms: Terms, body: Body) -> Signal:
        async with self._turns.here():
            if self._streak_seconds > _LONGEST_STREAK_SECONDS:
                await asyncio.sleep(_STAND_BACK_SECONDS)
                self._streak_seconds = 0
            deadline = time.monotonic() + LOCK_PATIENCE_SECONDS
            while (connection := self._begin()) is None:
                if time.monotonic() > deadline:
                    raise StoreUnavailableError(f"Another connection keeps {self._path} locked. End its transaction.")
                await asyncio.sleep(_LOOK_SECONDS)
            began_at, threads = time.monotonic(), Threads()
            try:
                commit = partial(self._commit, connection, terms, await body(connection))
                signal: Signal = await threads.run(partial(connection.conclude, commit))
                return signal
            finally:
                connection.take_back()
                threads.close()
                self._streak_seconds += time.monotonic() - began_at

    def _begin(self) -> LentConnection | None:
        """None while another has the lock."""
        connection, address = None, f"{Path(self._path).as_uri()}?mode=rw"
        try:
            connection = LentConnection(address, uri=True, timeout=0, isolation_level=None, check_same_thread=False)
            for setting in (*DURABLE_SETTINGS, "foreign_keys = ON"):
                connection.run(f"PRAGMA {setting}")
            connection.run("BEGIN IMMEDIATE")
            connection.run(f"PRAGMA busy_timeout = {_READER_PATIENCE_MILLIS}")
        except sqlite3.OperationalError as error:
            if connection is not None:
                connection.take_back()
            if error.sqlite_errorcode & 0xFF == sqlite3.SQLITE_BUSY:
                return None
            raise self._outage(error) from error
        return connection

    def _commit(self, connection: LentConnection, terms: Terms, step: StepRow) -> Signal:
        try:
            if (signal := self._record(connection, terms, step)) is not Signal.LOST:
                connection.run("COMMIT")
        except sqlite3.OperationalError as error:
            if error.sqlite_errorcode & 0xFF in (sqlite3.SQLITE_FULL, sqlite3.SQLITE_IOERR):
                raise self._outage(error) from error
            raise
        return signal

    def _outage(self, error: Exception) -> StoreUnavailableError:
        return StoreUnavailableError(f"SQLite cannot use {self._path}: {error}. Check its permissions and free space.")
