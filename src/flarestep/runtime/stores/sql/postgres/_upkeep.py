"""What Postgres adds to the transitions that run on a timer. `Store` says what each one means."""

from flarestep.core.sharing.index._tables import first_slot
from flarestep.runtime.stores.sql._cells import ring_one
from flarestep.runtime.stores.sql._rows import Transaction
from flarestep.runtime.stores.sql.postgres._lanes import LANES, SETTLE
from flarestep.runtime.stores.sql.postgres._transaction import HOLD
from flarestep.runtime.stores.sql.postgres.link._dialect import json_rows

_DUE_ALARM = "FROM flarestep_alarms WHERE namespace = ? AND due <= ?"
# Into the rows of process 0, which nothing else writes. Only one prune runs at a time.
_GATHER_ENDINGS = """
WITH taken AS (
    DELETE FROM flarestep_endings WHERE ctid = ANY (ARRAY(
        SELECT ctid FROM flarestep_endings WHERE namespace = ?1 AND (process != 0 OR (slot > 0 AND slot < ?2))
        FOR UPDATE SKIP LOCKED
    )) RETURNING workflow, state, cause, CASE WHEN slot < ?2 THEN 0 ELSE slot END AS slot, runs
)
INSERT INTO flarestep_endings AS gathered
SELECT ?1, workflow, state, cause, slot, 0, sum(runs) FROM taken GROUP BY 2, 3, 4, 5
ON CONFLICT ON CONSTRAINT endings_pkey DO UPDATE SET runs = gathered.runs + excluded.runs
"""


def ring_earliest(db: Transaction) -> bool:
    """False if no alarm is due. One to a transaction, so that it holds one cell at a time."""
    if (key := db.value(f"SELECT key {_DUE_ALARM} ORDER BY due LIMIT 1", (db.namespace, db.now))) is None:
        return False
    db.hold_cell(key)
    still_due = f"SELECT key, name, request {_DUE_ALARM} AND key = ? ORDER BY due LIMIT 1"
    if (alarm := db.one(still_due, (db.namespace, db.now, key))) is not None:
        ring_one(db, *alarm)
    return True


def gather_endings(db: Transaction) -> None:
    db.execute(_GATHER_ENDINGS, (db.namespace, first_slot(db.now)))
    db.execute("DELETE FROM flarestep_endings WHERE namespace = ? AND process = 0 AND runs = 0", (db.namespace,))


def settle_lanes(db: Transaction) -> None:
    """For the workflows whose leases nobody asks for, as when all their workers are full."""
    if names := db.all("SELECT DISTINCT workflow FROM flarestep_stirs WHERE namespace = ?", (db.namespace,)):
        db.execute(HOLD, (db.namespace, LANES))
        db.execute(SETTLE, (db.namespace, db.now, json_rows(names)))
