"""The SQLite store's reads. `Store` says what each one means."""

import sqlite3
from collections.abc import Sequence
from typing import Any

from flarestep.core.model._status import RunFilter
from flarestep.core.model.finding._overview import MAX_COUNTED_DUE, CountRow, DueRow, Survey
from flarestep.core.sharing.index import _search, _survey
from flarestep.core.sharing.index._paging import Window
from flarestep.runtime._rows import RunRow
from flarestep.runtime.stores.sql import _reads as reads
from flarestep.runtime.stores.sql._rows import (
    Transaction,
)
from flarestep.runtime.stores.sql.sqlite._migration import AS_IF_MIGRATED
from flarestep.runtime.stores.sql.sqlite._schema import SQLITE_FORMAT

_UNREAD = reads.UNREAD.replace("WHERE", "INDEXED BY flarestep_events_buffered WHERE")
_SEQ_IF_UNREAD = f"(SELECT run FROM {_UNREAD} flarestep_runs.seq LIMIT 1)"
_READ = f"SELECT {reads.RUN_ROW_COLUMNS}, {_SEQ_IF_UNREAD} FROM flarestep_runs WHERE namespace = ? AND id = ?"
_READ_IF_CURRENT = f"{_READ} AND (SELECT version FROM flarestep_format) = {SQLITE_FORMAT}"
_OF_WORKFLOW = "namespace = ?1 AND workflow = ?2 AND due BETWEEN 0 AND ?3"
_PLAIN_DUE = f"SELECT due FROM flarestep_runs WHERE {_OF_WORKFLOW} AND lane = ''"
_LISTED_DUE = (
    f"SELECT run.due FROM (SELECT lane FROM flarestep_lanes WHERE {_OF_WORKFLOW} ORDER BY due LIMIT {MAX_COUNTED_DUE})"
    f" CROSS JOIN flarestep_runs AS run USING (lane) WHERE {_OF_WORKFLOW}"
)
_DUE = f"SELECT count(*), min(due) FROM ({{}} LIMIT {MAX_COUNTED_DUE})"


def _as_current(db: Transaction) -> Transaction:
    if db.format == SQLITE_FORMAT:
        return db

    def execute(query: str, values: Sequence[Any]) -> Any:
        head, recursive, rest = query.partition("WITH RECURSIVE")
        return db.execute(f"WITH RECURSIVE {AS_IF_MIGRATED} {f', {rest}' if recursive else head}", values)

    return Transaction(execute, db.namespace, db.now, db.format)


def read_plainly(sqlite: sqlite3.Connection, namespace: str, run_id: str) -> RunRow | None:
    """The commonest case of `read`, in one statement that checks the format too. None if this is another case."""
    try:
        rows = sqlite.execute(_READ_IF_CURRENT, (namespace, run_id)).fetchall()
    except (sqlite3.Error, ValueError):  # another format may have other columns, and `read` reports the rest
        return None
    return reads.run_row(rows[0][:-1]) if rows and rows[0][-1] is None else None


def read(db: Transaction, run_id: str) -> RunRow | None:
    row = _as_current(db).one(_READ, (db.namespace, run_id))
    return None if row is None else reads.with_unread(db, row, _UNREAD)


def list_runs(db: Transaction, where: RunFilter, limit: int, window: Window) -> tuple[list[RunRow], str | None]:
    return reads.list_runs(_as_current(db), where, limit, window)


def count_runs(db: Transaction, where: RunFilter) -> list[CountRow]:
    return _search.count_runs(_as_current(db), where)


def workflows(db: Transaction) -> list[str]:
    return _search.workflows(db)


def survey(db: Transaction, workflow: str | None) -> Survey:
    found = _survey.survey(db := _as_current(db), workflow)
    due = []
    for name in dict.fromkeys(row.workflow for row in found.states):
        lanes = [
            db.one(_DUE.format(runs), (db.namespace, name, db.now))
            for runs in (f"{_PLAIN_DUE} ORDER BY due", _LISTED_DUE)
        ]
        if count := sum(runs for runs, _ in lanes):
            due.append(DueRow(name, min(count, MAX_COUNTED_DUE), min(since for runs, since in lanes if runs)))
    return found._replace(due=due)
