"""What an index adds to a table `flarestep_runs`."""

from flarestep.core.model._status import State
from flarestep.core.model.finding._overview import SLOT_MILLIS

_CHANGED = "(NEW.state != OLD.state OR NEW.cause IS NOT OLD.cause)"


def _count(row: str, slot: str, runs: int) -> str:
    """The rest of a trigger. With IN or SELECT, SQLite would make a temporary table each time, at thrice the cost."""
    is_finished = " OR ".join(f"{row}.state = '{state}'" for state in State if state.finished)
    return (
        f"({is_finished}) BEGIN"
        f" INSERT INTO flarestep_endings VALUES ({row}.namespace, {row}.workflow, {row}.state,"
        f" coalesce({row}.cause, ''), {slot}, {runs})"
        f" ON CONFLICT (namespace, workflow, state, cause, slot) DO UPDATE SET runs = runs + {runs}; END"
    )


def index_tables(*, ends: str, reopens: str) -> str:
    """Takes the columns that are set by whatever ends a run, and by whatever reopens one before it clears the cause."""
    return f"""
CREATE INDEX flarestep_runs_by_trouble ON flarestep_runs (namespace, workflow, state, troubled_at)
    WHERE cause IS NOT NULL;
CREATE INDEX flarestep_runs_by_cause ON flarestep_runs (namespace, workflow, state, cause, troubled_at)
    WHERE cause IS NOT NULL;

CREATE TABLE flarestep_tags (
    namespace TEXT NOT NULL,
    tag TEXT NOT NULL,  -- name=value
    created_at INTEGER NOT NULL,
    run INTEGER NOT NULL,
    PRIMARY KEY (namespace, tag, created_at, run)
) WITHOUT ROWID;

-- How many runs ended in each slot of time. Slot 0 gathers the old slots, less the runs that have since been reopened
-- or deleted, so the sum over all slots is the number of runs in that state.
CREATE TABLE flarestep_endings (
    namespace TEXT,
    workflow TEXT,
    state TEXT,
    cause TEXT,  -- empty unless they failed
    slot INTEGER,
    runs INTEGER,
    PRIMARY KEY (namespace, workflow, state, cause, slot)
) WITHOUT ROWID;

CREATE TRIGGER flarestep_count_ending AFTER UPDATE OF {ends} ON flarestep_runs
    WHEN {_CHANGED} AND {_count("NEW", f"NEW.updated_at - NEW.updated_at % {SLOT_MILLIS}", 1)};
CREATE TRIGGER flarestep_count_reopening AFTER UPDATE OF {reopens} ON flarestep_runs
    WHEN {_CHANGED} AND {_count("OLD", "0", -1)};
CREATE TRIGGER flarestep_count_deletion AFTER DELETE ON flarestep_runs WHEN {_count("OLD", "0", -1)};
"""
