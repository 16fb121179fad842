"""The tables of a SQLite store, and how a file in an older format gets them."""

import sqlite3

from flarestep.core.sharing._tables import SQLITE_CELL_TABLES
from flarestep.core.sharing.index._schema import index_tables
from flarestep.core.values._errors import InvalidInputError
from flarestep.runtime.stores.sql.sqlite._migration import ALTER_FORMAT_1, COUNT_FORMAT_1, SHUT_OUT_FORMAT_1

SQLITE_FORMAT = 2

# Tables are prefixed, and the version has a table of its own, so that the file can be an application's as well.
_TABLES = f"""
CREATE TABLE flarestep_format (version INTEGER NOT NULL);
INSERT INTO flarestep_format VALUES ({SQLITE_FORMAT});

-- The highest epoch of any pruned run. New runs start above it, so a reused id cannot revive an old lease.
CREATE TABLE flarestep_epochs (highest INTEGER NOT NULL);
INSERT INTO flarestep_epochs VALUES (0);

CREATE TABLE flarestep_runs (
    seq INTEGER PRIMARY KEY,
    namespace TEXT NOT NULL,
    id TEXT NOT NULL,
    workflow TEXT NOT NULL,
    state TEXT NOT NULL,
    created_at INTEGER NOT NULL,
    updated_at INTEGER NOT NULL,
    start_at INTEGER,
    due INTEGER,
    kept_from INTEGER,  -- when a run ended, if that was under format 1
    epoch INTEGER NOT NULL DEFAULT 0,
    recoveries INTEGER NOT NULL DEFAULT 0,
    flags INTEGER NOT NULL DEFAULT 0,
    parent_id TEXT,
    restart_token TEXT,
    awaited TEXT,  -- event types, as JSON
    hold_names TEXT,  -- as JSON
    ending TEXT,
    error TEXT,
    output TEXT,
    expires_at INTEGER,  -- when a finished run may be pruned
    builds TEXT,  -- those that have failed to move a blocked run
    starter_id TEXT,  -- empty if no run started this one, and null if format 1 did not say
    began_at INTEGER,  -- when its generation did, unless that is the first
    lane TEXT NOT NULL DEFAULT '',
    skipped TEXT,  -- the latest events that did not fit, as JSON
    labels TEXT,
    cause TEXT,
    troubled_at INTEGER
);
CREATE UNIQUE INDEX flarestep_runs_by_id ON flarestep_runs (namespace, id);
CREATE INDEX flarestep_runs_by_state ON flarestep_runs (namespace, workflow, state, created_at);
CREATE INDEX flarestep_runs_by_age ON flarestep_runs (namespace, state, kept_from) WHERE kept_from IS NOT NULL;

-- Apart from the run, whose row is rewritten at every transition.
CREATE TABLE flarestep_envelopes (run INTEGER PRIMARY KEY, envelope TEXT NOT NULL);

CREATE TABLE flarestep_steps (
    run INTEGER NOT NULL,
    key TEXT NOT NULL,
    position INTEGER NOT NULL,
    progress INTEGER NOT NULL,
    attempts INTEGER NOT NULL,
    started_at INTEGER NOT NULL,
    ended_at INTEGER,
    wake_at INTEGER,
    claimed INTEGER NOT NULL,
    undoable INTEGER NOT NULL,
    data TEXT,
    UNIQUE (run, key)
);

-- A consumed event keeps its row, without data, so that its id is still known.
CREATE TABLE flarestep_events (
    seq INTEGER PRIMARY KEY,
    run INTEGER NOT NULL,
    type TEXT NOT NULL,
    id TEXT,  -- none on the word that a child has ended, which is never a duplicate, nor on a skipped event
    arrived_at INTEGER NOT NULL,  -- or, without data, when it was consumed
    data TEXT,
    UNIQUE (run, type, id)
);
CREATE INDEX flarestep_events_buffered ON flarestep_events (run, type) WHERE data IS NOT NULL;

CREATE TABLE flarestep_cursors (
    namespace TEXT NOT NULL,
    key TEXT NOT NULL,
    position INTEGER NOT NULL,
    PRIMARY KEY (namespace, key)
) WITHOUT ROWID;
"""


# A lease sets neither of these two columns, and so runs no trigger.
_ADDED_IN_2 = f"""{SQLITE_CELL_TABLES}{index_tables(ends="expires_at", reopens="kept_from")}
CREATE INDEX flarestep_runs_by_due ON flarestep_runs (namespace, workflow, lane, due) WHERE due IS NOT NULL;
CREATE INDEX flarestep_runs_by_expiry ON flarestep_runs (namespace, expires_at) WHERE expires_at IS NOT NULL;
CREATE INDEX flarestep_runs_by_builds ON flarestep_runs (namespace, workflow, builds)
    WHERE builds IS NOT NULL AND state = 'blocked';

-- `due` and `seq` are those of the lane's earliest run. A dormant lane has no turn.
CREATE TABLE flarestep_lanes (
    namespace TEXT NOT NULL,
    workflow TEXT NOT NULL,
    lane TEXT NOT NULL,
    rank TEXT NOT NULL,
    due INTEGER NOT NULL,
    seq INTEGER NOT NULL,
    turn INTEGER,
    PRIMARY KEY (namespace, workflow, lane)
) WITHOUT ROWID;
CREATE INDEX flarestep_lanes_by_due ON flarestep_lanes (namespace, workflow, due);
CREATE INDEX flarestep_lanes_dormant ON flarestep_lanes (namespace, workflow, due) WHERE turn IS NULL;
CREATE INDEX flarestep_lanes_ready ON flarestep_lanes (namespace, workflow, rank, turn, due, seq)
    WHERE turn IS NOT NULL;

-- The turn of a workflow at a priority, and that of its plain lane.
CREATE TABLE flarestep_turns (
    namespace TEXT NOT NULL,
    workflow TEXT NOT NULL,
    rank TEXT NOT NULL,
    turn INTEGER NOT NULL,
    plain_turn INTEGER NOT NULL,
    PRIMARY KEY (namespace, workflow, rank)
) WITHOUT ROWID;

CREATE TABLE flarestep_workers (
    namespace TEXT NOT NULL,
    workflow TEXT NOT NULL,
    worker TEXT NOT NULL,
    present_until INTEGER NOT NULL,
    PRIMARY KEY (namespace, workflow, worker)
) WITHOUT ROWID;

-- What the latest worker of each workflow said, for the runs that are cancelled with no worker's help.
CREATE TABLE flarestep_retentions (
    namespace TEXT NOT NULL,
    workflow TEXT NOT NULL,
    retention INTEGER NOT NULL,
    PRIMARY KEY (namespace, workflow)
) WITHOUT ROWID;

-- The envelope of the generation that an event begins if it is left unread.
CREATE TABLE flarestep_starts (
    run INTEGER NOT NULL,
    type TEXT NOT NULL,
    id TEXT NOT NULL,
    envelope TEXT NOT NULL,
    lane TEXT NOT NULL,
    UNIQUE (run, type, id)
);

-- The runs whose blobs are still to be deleted, and when a worker last asked for them.
CREATE TABLE flarestep_pruned (namespace TEXT NOT NULL, id TEXT NOT NULL, PRIMARY KEY (namespace, id)) WITHOUT ROWID;
CREATE TABLE flarestep_sweeps (namespace TEXT NOT NULL PRIMARY KEY, swept_at INTEGER NOT NULL) WITHOUT ROWID;
"""


def prepare(connection: sqlite3.Connection, path: str) -> None:
    """Create the tables if the file has none, and refuse a file that a newer release wrote."""
    if not _has_tables(connection):
        # A commit writes whole pages, and most rows are small. Very large values pay a little for it.
        connection.execute("PRAGMA page_size = 2048")
        connection.execute("PRAGMA journal_mode = WAL")
        connection.execute("BEGIN IMMEDIATE")
        create_tables_if_missing(connection)
        connection.execute("COMMIT")
    check_format(connection, path, will_write=False)
    connection.execute("PRAGMA journal_mode = WAL")  # a copy made by a backup tool may have lost it


def create_tables_if_missing(connection: sqlite3.Connection) -> None:
    """Within a transaction that has the write lock."""
    if not _has_tables(connection):
        _execute_all(connection, _TABLES + _ADDED_IN_2)


def check_format(connection: sqlite3.Connection, path: str, *, will_write: bool) -> int:
    """The file's format. An older one is read as it is, and migrated within the first transaction that writes.

    Every transaction asks, so that this release stops as soon as a later one has migrated the file.
    """
    version: int = connection.execute("SELECT version FROM flarestep_format").fetchall()[0][0]
    if version == 1 and will_write:
        _execute_all(connection, ALTER_FORMAT_1 + _ADDED_IN_2 + COUNT_FORMAT_1 + SHUT_OUT_FORMAT_1)
        return SQLITE_FORMAT
    if version not in (1, SQLITE_FORMAT):
        raise InvalidInputError(
            f"The store {path} is in format {version}, and this flarestep reads format {SQLITE_FORMAT}. "
            "Upgrade flarestep."
        )
    return version


def _has_tables(connection: sqlite3.Connection) -> bool:
    return bool(connection.execute("SELECT 1 FROM sqlite_master WHERE name = 'flarestep_format'").fetchall())


def _execute_all(connection: sqlite3.Connection, script: str) -> None:
    for statement in script.split(";\n"):  # `executescript` would commit first
        connection.execute(statement)
