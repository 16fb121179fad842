"""The SQLite store's reads. `Store` says what each one means."""

import sqlite3
from collections.abc import Sequence
from typing import Any

from flarestep.core.model._status import RunFilter, State, StepWindow
from flarestep.core.model._unread import MAX_UNREAD_EVENTS
from flarestep.core.model.finding._overview import MAX_COUNTED_DUE, CountRow, DueRow, Survey
from flarestep.core.sharing.index import _search, _survey
from flarestep.core.sharing.index._paging import Window, cursor_after
from flarestep.runtime._store import RunRow, StepPage, StepRow
from flarestep.runtime.stores.sql._rows import (
    RESERVED,
    STEP_COLUMNS,
    Transaction,
    buffered_types_of,
    envelope_of,
    find,
    read_names,
    read_step,
    steps_of,
)
from flarestep.runtime.stores.sql.sqlite._migration import AS_IF_MIGRATED
from flarestep.runtime.stores.sql.sqlite._schema import SQLITE_FORMAT

_COLUMNS = (
    "id, workflow, state, created_at, updated_at, due, output, error, hold_names, skipped, labels, cause, troubled_at"
)
_UNREAD = f"flarestep_events INDEXED BY flarestep_events_buffered WHERE data IS NOT NULL AND NOT {RESERVED} AND run ="
_SEQ_IF_UNREAD = f"(SELECT run FROM {_UNREAD} flarestep_runs.seq LIMIT 1)"
_READ = f"SELECT {_COLUMNS}, {_SEQ_IF_UNREAD} FROM flarestep_runs WHERE namespace = ? AND id = ?"
_READ_IF_CURRENT = f"{_READ} AND (SELECT version FROM flarestep_format) = {SQLITE_FORMAT}"
_READ_LISTED = f"SELECT {_COLUMNS.replace('output', 'NULL')} FROM flarestep_runs WHERE seq = ?"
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
    except sqlite3.OperationalError:  # another format may have other columns
        return None
    return _run_row(rows[0][:-1]) if rows and rows[0][-1] is None else None


def read(db: Transaction, run_id: str) -> RunRow | None:
    row = _as_current(db).one(_READ, (db.namespace, run_id))
    if row is None:
        return None
    run = _run_row(row[:-1])
    if row[-1] is None or not run.state.finished:
        return run
    unread = db.all(f"SELECT type, id FROM {_UNREAD} ? ORDER BY type, seq LIMIT {MAX_UNREAD_EVENTS}", row[-1:])
    return run._replace(unread=tuple(unread))


def history(db: Transaction, run_id: str) -> tuple[str, list[StepRow]] | None:
    run = find(db, run_id)
    return None if run is None else (envelope_of(db, run), steps_of(db, run))


def history_page(db: Transaction, run_id: str, window: StepWindow) -> StepPage | None:
    if (run := find(db, run_id)) is None:
        return None
    order, beyond = ("DESC", "<") if window.newest_first else ("ASC", ">")
    steps = f"FROM flarestep_steps WHERE run = ?1 AND coalesce(position {beyond} ?2, 1)"
    rest = (run.seq, window.after)
    positions = db.all(f"SELECT DISTINCT position {steps} ORDER BY 1 {order} LIMIT ?3", (*rest, window.limit + 1))
    end = positions[-1][0] if len(positions) > window.limit else None
    page = f"SELECT {STEP_COLUMNS} {steps} AND coalesce(?3 {beyond} position, 1) ORDER BY position {order}, key {order}"
    rows = [read_step(row) for row in db.all(page, (*rest, end))]
    total = db.value("SELECT count(*) FROM flarestep_steps WHERE run = ?", rest[:1])
    return StepPage(envelope_of(db, run), rows, total, end is not None)


def buffered_types(db: Transaction, run_id: str) -> list[str]:
    run = find(db, run_id)
    return [] if run is None else buffered_types_of(db, run)


def served(db: Transaction, workflows: Sequence[str]) -> list[str]:
    if db.format == 1:  # its workers do not say what they serve
        return list(workflows)
    attended = "SELECT 1 FROM flarestep_workers WHERE namespace = ? AND workflow = ? AND present_until > ? LIMIT 1"
    return [workflow for workflow in workflows if db.one(attended, (db.namespace, workflow, db.now))]


def list_runs(db: Transaction, where: RunFilter, limit: int, window: Window) -> tuple[list[RunRow], str | None]:
    found = _search.find_places(db := _as_current(db), where, limit + 1, window)
    runs = [_run_row(db.one(_READ_LISTED, (seq,))) for _, seq in found[:limit]]
    return runs, cursor_after(*found[limit - 1]) if len(found) > limit else None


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


def _run_row(row: Any) -> RunRow:
    run_id, workflow, state, created_at, updated_at, due, output, error, holds, skipped, labels, cause, since = row
    lists = read_names(holds), tuple(read_names(skipped)), ()
    return RunRow(
        run_id, workflow, State(state), created_at, updated_at, due, output, error, *lists, labels, cause, since
    )
