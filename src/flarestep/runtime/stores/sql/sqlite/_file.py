"""The handles on a SQLite file: opening it, moving its log into it, and closing it."""

import os
import sqlite3
import threading
from contextlib import suppress
from pathlib import Path

from flarestep.core.values._errors import InvalidInputError
from flarestep.runtime.stores.sql.sqlite._schema import prepare

IN_MEMORY = ":memory:"
OWNER_ONLY = 0o600
# Syncing a log that is being reused is quicker than syncing one that grows, so start reusing it soon.
_LOG_BYTES = 800 * 1024
# Closing any descriptor of a file drops all the process's locks on it, so nothing may open it while it is being made.
_creating = threading.Lock()
NO_AUTOMATIC_CHECKPOINTS = "wal_autocheckpoint = 0"
DURABLE_SETTINGS = (
    "synchronous = FULL",
    "fullfsync = ON",  # without it, macOS does not flush the drive
    NO_AUTOMATIC_CHECKPOINTS,
    # The log is cut to this size when it starts over, so its size on disk says when it is full again.
    f"journal_size_limit = {_LOG_BYTES}",
)


class File:
    def __init__(self, path: str) -> None:
        self._path = path
        self._log: int | None = None  # kept open, since asking its size by name costs a commit ten times as much
        self._checkpointer: sqlite3.Connection | None = None
        if path != IN_MEMORY:
            _create(path)
        self.sqlite = self._connect()
        try:
            prepare(self.sqlite, path)
        except BaseException:
            self.sqlite.close()
            raise

    def _connect(self) -> sqlite3.Connection:
        # SQLite's own :memory: keeps every page in the cache, which a commit may walk, so it slows as it fills. A
        # nameless database keeps a small cache, and spills the rest to a file that is already unlinked.
        name = "" if self._path == IN_MEMORY else self._path
        connection = sqlite3.connect(name, timeout=0, isolation_level=None, check_same_thread=False)
        try:
            for setting in DURABLE_SETTINGS:
                connection.execute(f"PRAGMA {setting}")
        except BaseException:
            connection.close()
            raise
        return connection

    def checkpoint_if_due(self) -> None:
        """Move a full log into the file, with writers kept out. If that cannot be done now, a later commit tries again.

        Before SQLite 3.51.3, a checkpoint that starts just as a writer resets the log marks frames as copied that were
        not, and loses them. Automatic checkpoints run without the write lock, and so do the stricter modes when they
        find it taken. So one connection holds the lock while another does the work.
        """
        if self._path == IN_MEMORY:
            return
        try:
            if self._log is None:
                self._log = os.open(f"{self._path}-wal", os.O_RDONLY)  # SQLite has no lock on this file
            if os.lseek(self._log, 0, os.SEEK_END) <= _LOG_BYTES:
                return
            self._checkpointer = self._checkpointer or self._connect()
            self.sqlite.execute("BEGIN IMMEDIATE")
            try:
                self._checkpointer.execute("PRAGMA wal_checkpoint(PASSIVE)").fetchall()
            finally:
                self.sqlite.rollback()
        except (OSError, sqlite3.Error):
            return

    def close(self) -> None:
        if self._log is not None:
            os.close(self._log)
        if self._checkpointer is not None:
            self._checkpointer.close()
        self.sqlite.close()


def _create(path: str) -> None:
    """A new file is private, since it will hold payloads. SQLite gives the log the same mode."""
    if not Path(path).parent.is_dir():
        raise InvalidInputError(f"The folder of the store {path} does not exist. Create it.")
    with _creating, suppress(OSError):  # it exists, or SQLite is about to say what is wrong
        os.close(os.open(path, os.O_CREAT | os.O_EXCL | os.O_WRONLY, OWNER_ONLY))
