"""What an index adds to a table `flarestep_runs`."""

from flarestep.core.model.finding._overview import SLOT_MILLIS

_FINISHED = "('complete', 'failed', 'cancelled')"
_ADD = (
    "INSERT INTO flarestep_endings SELECT {row}.namespace, {row}.workflow, {row}.state, {slot}, {runs}"
    " WHERE {row}.state IN "
    + _FINISHED
    + " ON CONFLICT (namespace, workflow, state, slot) DO UPDATE SET runs = runs + {runs}"
)
_ENDED = _ADD.format(row="NEW", slot=f"NEW.updated_at - NEW.updated_at % {SLOT_MILLIS}", runs=1)
_GONE = _ADD.format(row="OLD", slot=0, runs=-1)

SQLITE_INDEX_TABLES = f"""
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
    slot INTEGER,
    runs INTEGER,
    PRIMARY KEY (namespace, workflow, state, slot)
) WITHOUT ROWID;

-- Whatever ends or reopens a run sets its expiry, and a lease does not, so that a lease costs nothing here.
CREATE TRIGGER flarestep_count_move AFTER UPDATE OF expires_at ON flarestep_runs WHEN NEW.state != OLD.state
    BEGIN {_GONE}; {_ENDED}; END;
CREATE TRIGGER flarestep_count_delete AFTER DELETE ON flarestep_runs BEGIN {_GONE}; END;
"""
