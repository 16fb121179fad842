"""Takes a file from format 1 to format 2, and shuts out the processes that still have it open in format 1."""

from flarestep.core.model.finding._causes import UNKNOWN_CAUSE
from flarestep.core.model.finding._overview import SLOT_MILLIS

_IS_TROUBLED = "state IN ('failed', 'blocked')"
_ENDINGS = (
    f"SELECT namespace, workflow, state, CASE state WHEN 'failed' THEN '{UNKNOWN_CAUSE}' ELSE '' END AS cause,"
    f" updated_at - updated_at % {SLOT_MILLIS} AS slot, count(*) AS runs"
    " FROM main.flarestep_runs WHERE state IN ('complete', 'failed', 'cancelled') GROUP BY 1, 2, 3, 5"
)

# Only failed and blocked runs are rewritten. The indexes that format 2 adds each read the runs once.
ALTER_FORMAT_1 = f"""
ALTER TABLE flarestep_runs RENAME COLUMN holds TO hold_names;
ALTER TABLE flarestep_runs ADD COLUMN expires_at INTEGER;
ALTER TABLE flarestep_runs ADD COLUMN builds TEXT;
ALTER TABLE flarestep_runs ADD COLUMN starter_id TEXT;
ALTER TABLE flarestep_runs ADD COLUMN began_at INTEGER;
ALTER TABLE flarestep_runs ADD COLUMN skipped TEXT;
ALTER TABLE flarestep_runs ADD COLUMN lane TEXT NOT NULL DEFAULT '';
ALTER TABLE flarestep_runs ADD COLUMN labels TEXT;
ALTER TABLE flarestep_runs ADD COLUMN cause TEXT;
ALTER TABLE flarestep_runs ADD COLUMN troubled_at INTEGER;
UPDATE flarestep_runs SET cause = '{UNKNOWN_CAUSE}', troubled_at = updated_at WHERE {_IS_TROUBLED};
DROP INDEX flarestep_runs_by_due;
ALTER TABLE flarestep_epochs RENAME COLUMN retired_epoch TO highest;
UPDATE flarestep_format SET version = 2;
"""
COUNT_FORMAT_1 = f"INSERT INTO flarestep_endings {_ENDINGS};\n"

# A file is not migrated just to be read. Put before a query, these show it as it would be after the migration.
AS_IF_MIGRATED = f"""
flarestep_runs AS (
    SELECT *, '' AS lane, holds AS hold_names, NULL AS skipped, NULL AS labels,
        CASE WHEN {_IS_TROUBLED} THEN '{UNKNOWN_CAUSE}' END AS cause,
        CASE WHEN {_IS_TROUBLED} THEN updated_at END AS troubled_at
    FROM main.flarestep_runs
),
flarestep_endings AS ({_ENDINGS}),
flarestep_tags (namespace, tag, created_at, run) AS (SELECT '', '', 0, 0 WHERE 0),
flarestep_lanes (namespace, workflow, lane, due) AS (SELECT '', '', '', 0 WHERE 0)
"""

# A process of format 1 reads the version only when it opens the file, and takes every error of SQLite's for an outage,
# except one that a trigger raises. So triggers refuse its writes, which they know by columns that only it still sets.
# It may go on recording the steps of runs that it has leased, so that no side effect is left in doubt.
_REFUSAL = "This store has been migrated to format 2 by a newer flarestep. Upgrade flarestep."
_REFUSE = f"BEGIN SELECT RAISE(ABORT, '{_REFUSAL}'); END"
SHUT_OUT_FORMAT_1 = f"""
-- Its workers write only when a run is due, so each workflow gets a row that is due for them and hidden from us.
INSERT INTO flarestep_runs (namespace, id, workflow, state, created_at, updated_at, due)
    SELECT DISTINCT namespace, '@format-2:' || workflow, workflow, 'fence', 0, 0, -1 FROM flarestep_runs;
ALTER TABLE flarestep_runs ADD COLUMN holds TEXT;
ALTER TABLE flarestep_epochs ADD COLUMN retired_epoch INTEGER NOT NULL DEFAULT 0;
CREATE TRIGGER flarestep_refuse_1_create BEFORE INSERT ON flarestep_runs WHEN NEW.starter_id IS NULL {_REFUSE};
CREATE TRIGGER flarestep_refuse_1_move BEFORE UPDATE OF holds ON flarestep_runs {_REFUSE};
CREATE TRIGGER flarestep_refuse_1_prune BEFORE UPDATE OF retired_epoch ON flarestep_epochs {_REFUSE};
"""
