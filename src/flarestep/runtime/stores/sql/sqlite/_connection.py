"""One connection to a SQLite file, and the transactions that batches of transitions run in."""

import asyncio
import os
import sqlite3
import threading
import time
from collections.abc import Callable, Sequence
from operator import itemgetter
from typing import Any, TypeAlias

from flarestep.core.values._errors import InvalidInputError
from flarestep.runtime._store import StoreUnavailableError
from flarestep.runtime.stores._batcher import Batcher
from flarestep.runtime.stores._forks import ForkAware, alive
from flarestep.runtime.stores._listeners import Listener, Listeners
from flarestep.runtime.stores.sql._leases import record, record_plainly
from flarestep.runtime.stores.sql._rows import Transaction
from flarestep.runtime.stores.sql.sqlite._doorbell import Doorbell
from flarestep.runtime.stores.sql.sqlite._file import IN_MEMORY, File
from flarestep.runtime.stores.sql.sqlite._queries import read, read_plainly
from flarestep.runtime.stores.sql.sqlite._schema import SQLITE_FORMAT, check_format

_LOCK_PATIENCE_SECONDS = 5.0
# While commits are quicker than this, a thread would cost more than it saves. A slower disk is kept off the loop.
_QUICK_SECONDS = 0.0005
_READS_PER_TURN = 16  # so that a caller who only reads cannot keep the loop to itself
_writes = itemgetter(2)


Transition: TypeAlias = tuple[Callable[..., Any], tuple[Any, ...], bool]
"""A function of a transaction, its other arguments, and whether it may write."""


class Connection(ForkAware):
    def __init__(self, path: str, namespace: str, clock: Callable[[], int]) -> None:
        self._path, self._namespace, self._clock = path, namespace, clock
        self._lock = threading.Lock()
        self._file: File | None = None
        self._opened_in = 0
        self._closed = False
        self._commit_seconds, self._reads = 0.0, 0
        self._listeners = Listeners()
        self._bell = None if path == IN_MEMORY else Doorbell(path, namespace, self._listeners)
        self._batcher = Batcher(self.run, self._try_in_place)
        self.submit = self._batcher.submit
        super().__init__()

    def before_fork(self) -> None:
        # A child would inherit SQLite's record of the locks but not the locks, even for connections that it opens
        # itself. Another process could then delete the log under it. So the file is closed, and each side reopens it.
        self._lock.acquire()
        if self._path != IN_MEMORY and not self._is_inherited():
            self._close_file()

    def after_fork(self, *, in_child: bool) -> None:
        self._lock.release()

    def _close_file(self) -> None:
        file, self._file = self._file, None
        if file is not None:
            file.close()

    def watch(self, listener: Listener) -> Callable[[], None]:
        if self._bell is not None:
            self._bell.listen()
        return self._listeners.add(listener)

    def close(self) -> None:
        if self._is_inherited():  # the connection and the pipe are the parent's
            return
        self._batcher.close()
        if self._bell is not None:
            self._bell.close()
        with self._lock:
            self._closed = True
            self._close_file()

    def read(self, run_id: str) -> asyncio.Future[Any]:
        """Reading a run takes less than a turn of the loop does, so most reads are answered at once."""
        self._reads += 1
        is_free = self._reads % _READS_PER_TURN and self._commit_seconds <= _QUICK_SECONDS and not self._is_inherited()
        if is_free and self._lock.acquire(blocking=False):
            try:
                row = self._file and read_plainly(self._file.sqlite, self._namespace, run_id)
            finally:
                self._lock.release()
            if row is not None:
                (answer := asyncio.get_running_loop().create_future()).set_result(row)
                return answer
        return self.submit((read, (run_id,), False))

    def run(self, batch: Sequence[Transition]) -> Sequence[Any]:
        """Blocks. Gives a result or an error for each transition."""
        try:
            return self._transact_patiently(batch)
        except Exception as error:
            failure = self._translate(error)
        # A value that cannot be bound, or that does not fit on the disk, must not fail the calls that it came with.
        if len(batch) > 1 and not _is_busy(failure.__cause__):
            return [self.run([transition])[0] for transition in batch]
        return [failure] * len(batch)

    def _transact_patiently(self, batch: Sequence[Transition]) -> Sequence[Any]:
        if self._is_inherited():
            raise self._fork_refusal()
        deadline, pause = time.monotonic() + _LOCK_PATIENCE_SECONDS, 0.0001
        while True:
            try:
                with self._lock:
                    return self._transact(self._file or self._open(), batch, None)
            except sqlite3.OperationalError as error:
                if not _is_busy(error) or time.monotonic() > deadline:
                    raise
            # Short pauses: SQLite's own busy handler backs off so far that a busy process starves the others.
            time.sleep(pause)
            pause = min(pause * 1.5, 0.002)

    def _translate(self, error: Exception) -> Exception:
        failure: Exception
        if _code(error) == sqlite3.SQLITE_NOTADB:
            failure = InvalidInputError(f"{self._path} is not a SQLite database. Choose another file.")
        elif _code(error) == sqlite3.SQLITE_CORRUPT:
            failure = StoreUnavailableError(f"SQLite cannot use {self._path}: {error}. Restore it from a backup.")
        elif isinstance(error, sqlite3.OperationalError):
            failure = StoreUnavailableError(
                f"SQLite cannot use {self._path}: {error}. Check its lock, its permissions and the free space."
            )
        else:
            return error
        failure.__cause__ = error
        return failure

    def _is_inherited(self) -> bool:
        return self._file is not None and self._opened_in != os.getpid()

    def _try_in_place(self, batch: Sequence[Transition]) -> Sequence[Any] | None:
        if self._commit_seconds > _QUICK_SECONDS or self._is_inherited() or not self._lock.acquire(blocking=False):
            return None
        try:
            return None if self._file is None else self._transact(self._file, batch, asyncio.get_running_loop())
        except Exception:  # it was rolled back, and the thread will wait for the lock or report the error
            return None
        finally:
            self._lock.release()

    def _open(self) -> File:
        if self._closed:
            raise InvalidInputError(f"The store {self._path} has been closed. Open a new one.")
        # Only a fork that ran none of Python's hooks leaves the file open.
        if self._path != IN_MEMORY and any(map(self._shares_an_inherited_file, alive())):
            raise self._fork_refusal()
        file = File(self._path)
        self._file, self._opened_in = file, os.getpid()
        return file

    def _shares_an_inherited_file(self, other: ForkAware) -> bool:
        return isinstance(other, Connection) and other._path == self._path and other._is_inherited()

    def _fork_refusal(self) -> InvalidInputError:
        if self._path == IN_MEMORY:
            return InvalidInputError("A store in memory cannot be shared with the child of a fork. Use a file.")
        return InvalidInputError(
            f"The store {self._path} was open when this process forked without telling Python, and SQLite's locks do "
            "not survive a fork. Use it only after the fork, as with uWSGI's lazy-apps."
        )

    def _transact(self, file: File, batch: Sequence[Transition], loop: asyncio.AbstractEventLoop | None) -> list[Any]:
        sqlite = file.sqlite
        if len(batch) == 1 and batch[0][0] is record:
            # One statement is a transaction by itself. A lease shows that the file's format has been checked.
            started = time.perf_counter()
            alone = Transaction(sqlite.execute, self._namespace, 0, SQLITE_FORMAT)
            if (signal := record_plainly(alone, *batch[0][1])) is not None:
                self._note_commit(started)
                file.checkpoint_if_due()
                return [signal]
        changes = sqlite.total_changes
        will_write = any(map(_writes, batch))
        sqlite.execute("BEGIN IMMEDIATE" if will_write else "BEGIN")
        try:
            version = check_format(sqlite, self._path, will_write=will_write)
            transaction = Transaction(sqlite.execute, self._namespace, self._clock(), version)
            results = [apply(transaction, *args) for apply, args, _ in batch]
            started = time.perf_counter()
            sqlite.execute("COMMIT")
        except BaseException:
            sqlite.rollback()
            raise
        if has_written := sqlite.total_changes != changes:
            self._note_commit(started)
        if transaction.topics:
            self.announce(list(transaction.topics), loop)
        if has_written:
            file.checkpoint_if_due()
        return results

    def announce(self, topics: Sequence[str], on_loop: asyncio.AbstractEventLoop | None = None) -> None:
        self._listeners.announce(topics, on_loop=on_loop)
        if self._bell is not None:
            self._bell.ring(topics)

    def _note_commit(self, started: float) -> None:
        took = min(time.perf_counter() - started, 4 * _QUICK_SECONDS)  # one slow commit says little about the disk
        self._commit_seconds += (took - self._commit_seconds) / 16


def _code(error: BaseException | None) -> int:
    return getattr(error, "sqlite_errorcode", 0) & 0xFF


def _is_busy(error: BaseException | None) -> bool:
    return _code(error) in (sqlite3.SQLITE_BUSY, sqlite3.SQLITE_LOCKED)
