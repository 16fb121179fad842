"""Finds the runs to lease. `Store` says what each transition means."""

from collections.abc import Sequence
from typing import Any

from flarestep.core.values._json import dumps
from flarestep.runtime._rows import LeasedRun, LeasedRuns
from flarestep.runtime.stores._builds import name_of_build
from flarestep.runtime.stores.sql._leases import lease_all
from flarestep.runtime.stores.sql._rows import RUN_COLUMNS, Transaction
from flarestep.runtime.stores.sql.sqlite._turns import lease_in_turns

# A negative `due` marks a row that a migration leaves for the workers of the old format.
_NAMED = (
    "flarestep_runs INDEXED BY flarestep_runs_by_id"
    " WHERE namespace = ? AND id IN (SELECT value FROM json_each(?)) AND due >= 0"
)
_LONGEST_DUE = (
    f"SELECT {RUN_COLUMNS} FROM {_NAMED} AND due <= ? AND (due <= ? OR state != 'running') ORDER BY due, seq LIMIT ?"
)
_BLOCKED = (
    "flarestep_runs INDEXED BY flarestep_runs_by_builds WHERE namespace = ? AND workflow = ? AND state = 'blocked'"
)
_NEXT_BUILDS = f"SELECT builds FROM {_BLOCKED} AND builds > ? ORDER BY builds LIMIT 1"
_BLOCKED_BY = f"SELECT {RUN_COLUMNS} FROM {_BLOCKED} AND builds = ? LIMIT ?"


def lease_due(
    db: Transaction,
    workflows: Sequence[str],
    limit: int,
    lease_millis: int,
    only: Sequence[str] | None,
    asked_at: int | None,
) -> LeasedRuns:
    asked_at = db.now if asked_at is None else asked_at
    if only is None:
        return lease_in_turns(db, workflows, limit, lease_millis, asked_at)
    among = (db.namespace, dumps(only))
    due = db.all(_LONGEST_DUE, (*among, db.now, asked_at, max(limit, 0)))
    return LeasedRuns(lease_all(db, due, lease_millis), db.value(f"SELECT min(due) FROM {_NAMED}", among))


def lease_blocked(
    db: Transaction, workflows: Sequence[str], build: str, limit: int, lease_millis: int
) -> list[LeasedRun]:
    name = name_of_build(build)
    found: list[Any] = []
    for workflow in set(workflows):
        # Runs that the same builds have tried lie together in the index, and are passed over in one step.
        builds = ""
        while len(found) < limit and (builds := db.value(_NEXT_BUILDS, (db.namespace, workflow, builds))):
            if name not in builds:
                found += db.execute(_BLOCKED_BY, (db.namespace, workflow, builds, limit - len(found))).fetchall()
    return lease_all(db, found, lease_millis)
