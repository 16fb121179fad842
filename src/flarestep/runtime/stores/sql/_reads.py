"""The reads that SQL stores share. `Store` says what each one means."""

from collections.abc import Sequence
from typing import Any

from flarestep.core.model._status import RunFilter, State, StepWindow
from flarestep.core.model._unread import MAX_UNREAD_EVENTS
from flarestep.core.sharing.index._paging import Window, cursor_after
from flarestep.core.sharing.index._search import find_places
from flarestep.runtime._rows import CANCELLING, Outlook, RunRow, StepPage, StepRow
from flarestep.runtime.stores.sql._rows import (
    FINISHED,
    PAUSING,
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

RUN_ROW_COLUMNS = (
    "id, workflow, state, created_at, updated_at, due, output, error, hold_names, skipped, labels, cause, troubled_at"
)
UNREAD = f"flarestep_events WHERE data IS NOT NULL AND NOT {RESERVED} AND run ="
_LISTED_AT_ONCE = 50
_READ_LISTED = (
    f"SELECT seq, {RUN_ROW_COLUMNS.replace('output', 'NULL')} FROM flarestep_runs"
    f" WHERE seq IN ({', '.join('?' * _LISTED_AT_ONCE)})"
)


def run_row(row: Any) -> RunRow:
    run_id, workflow, state, created_at, updated_at, due, output, error, holds, skipped, labels, cause, since = row
    lists = read_names(holds), tuple(read_names(skipped)), ()
    return RunRow(
        run_id, workflow, State(state), created_at, updated_at, due, output, error, *lists, labels, cause, since
    )


def with_unread(db: Transaction, row: Any, unread: str = UNREAD) -> RunRow:
    """`row` ends with the run's sequence number if it has unread events."""
    run = run_row(row[:-1])
    if row[-1] is None or not run.state.finished:
        return run
    events = db.all(f"SELECT type, id FROM {unread} ? ORDER BY type, seq LIMIT {MAX_UNREAD_EVENTS}", row[-1:])
    return run._replace(unread=tuple(events))


def list_runs(db: Transaction, where: RunFilter, limit: int, window: Window) -> tuple[list[RunRow], str | None]:
    found = find_places(db, where, limit + 1, window)
    page, rows = [seq for _, seq in found[:limit]], dict[int, Any]()
    for first in range(0, len(page), _LISTED_AT_ONCE):
        some = (page[first : first + _LISTED_AT_ONCE] + [0] * _LISTED_AT_ONCE)[:_LISTED_AT_ONCE]
        rows |= {row[0]: row[1:] for row in db.all(_READ_LISTED, some)}
    runs = [run_row(rows[seq]) for seq in page]
    return runs, cursor_after(*found[limit - 1]) if len(found) > limit else None


def history(db: Transaction, run_id: str) -> tuple[str, list[StepRow]] | None:
    run = find(db, run_id)
    return None if run is None else (envelope_of(db, run), steps_of(db, run))


def history_page(db: Transaction, run_id: str, window: StepWindow) -> StepPage | None:
    if (run := find(db, run_id)) is None:
        return None
    order, beyond = ("DESC", "<") if window.newest_first else ("ASC", ">")
    steps = f"FROM flarestep_steps WHERE run = ?1 AND coalesce(position {beyond} ?2, true)"
    rest = (run.seq, window.after)
    positions = db.all(f"SELECT DISTINCT position {steps} ORDER BY 1 {order} LIMIT ?3", (*rest, window.limit + 1))
    end = positions[-1][0] if len(positions) > window.limit else None
    page = (
        f"SELECT {STEP_COLUMNS} {steps} AND coalesce(?3 {beyond} position, true) ORDER BY position {order}, key {order}"
    )
    rows = [read_step(row) for row in db.all(page, (*rest, end))]
    total = db.value("SELECT count(*) FROM flarestep_steps WHERE run = ?", rest[:1])
    return StepPage(envelope_of(db, run), rows, total, end is not None)


def outlook(db: Transaction, run_id: str) -> Outlook:
    if (run := find(db, run_id)) is None or run.state in FINISHED:
        return Outlook()
    buffered = "SELECT type, coalesce(id, '') FROM flarestep_events WHERE run = ? AND data IS NOT NULL"
    unread = db.all(f"{buffered} ORDER BY type, seq LIMIT {MAX_UNREAD_EVENTS}", (run.seq,))
    endings = run.ending == CANCELLING, run.ending not in (None, CANCELLING)
    return Outlook(bool(run.flags & PAUSING), *endings, tuple(unread))


def buffered_types(db: Transaction, run_id: str) -> list[str]:
    run = find(db, run_id)
    return [] if run is None else buffered_types_of(db, run)


def served(db: Transaction, workflows: Sequence[str]) -> list[str]:
    if db.format == 1:  # its workers do not say what they serve
        return list(workflows)
    attended = "SELECT 1 FROM flarestep_workers WHERE namespace = ? AND workflow = ? AND present_until > ? LIMIT 1"
    return [workflow for workflow in workflows if db.one(attended, (db.namespace, workflow, db.now))]
