"""The transitions that run on a timer: schedules, presence and retention. `Store` says what each one means."""

from collections.abc import Callable, Sequence

from flarestep.core.model._status import State
from flarestep.core.sharing.index._tables import drop_tags, gather_old_endings
from flarestep.runtime._rows import NewRun, Retention
from flarestep.runtime._store import LONGEST_REPRIEVE, SWEEPER_PATIENCE
from flarestep.runtime.stores.sql._cells import clear_cells_of
from flarestep.runtime.stores.sql._requests import create
from flarestep.runtime.stores.sql._rows import (
    CHILD_PRUNED,
    FINISHED,
    LOCKED,
    RUN_COLUMNS,
    UNDONE,
    Run,
    Transaction,
    delete_history,
    find,
)

_FINISHED_RUNS = (
    f"SELECT {RUN_COLUMNS}, starter_id, updated_at, labels, created_at FROM flarestep_runs WHERE namespace = ?"
)
_EXPIRED = f"{_FINISHED_RUNS} AND expires_at < ? ORDER BY expires_at, seq LIMIT ? {LOCKED}"
_EXPIRED_MIGRATED = f"{_FINISHED_RUNS} AND state = ? AND kept_from < ? ORDER BY kept_from, seq LIMIT ? {LOCKED}"


def cursors(db: Transaction) -> dict[str, int]:
    return dict(
        db.execute("SELECT key, position FROM flarestep_cursors WHERE namespace = ?", (db.namespace,)).fetchall()
    )


def advance_cursor(db: Transaction, key: str, expected: int | None, to: int, runs: Sequence[NewRun]) -> int | None:
    cursor = (db.namespace, key)
    position: int | None = db.value("SELECT position FROM flarestep_cursors WHERE namespace = ? AND key = ?", cursor)
    if position != expected:
        return position
    db.execute(
        "INSERT INTO flarestep_cursors VALUES (?, ?, ?)"
        " ON CONFLICT (namespace, key) DO UPDATE SET position = excluded.position",
        (*cursor, to),
    )
    create(db, runs)
    return to


def attend(db: Transaction, worker: str, workflows: Sequence[str], millis: int, retention: int) -> None:
    for workflow in workflows:
        served = (db.namespace, workflow)
        db.execute(
            "INSERT INTO flarestep_workers VALUES (?, ?, ?, ?)"
            " ON CONFLICT (namespace, workflow, worker) DO UPDATE SET present_until = excluded.present_until",
            (*served, worker, db.now + millis),
        )
        if millis:
            db.execute(
                "INSERT INTO flarestep_retentions VALUES (?, ?, ?)"
                " ON CONFLICT (namespace, workflow) DO UPDATE SET retention = excluded.retention",
                (*served, retention),
            )
    db.execute("DELETE FROM flarestep_workers WHERE namespace = ? AND present_until <= ?", (db.namespace, db.now))


def prune(
    db: Transaction, limit: int, migrated: Retention, gather: Callable[[Transaction], None] = gather_old_endings
) -> tuple[list[str], bool]:
    expired = db.execute(_EXPIRED, (db.namespace, db.now, limit + 1)).fetchall()
    for state in FINISHED:
        bounds = (db.now - migrated.of(State(state)), limit + 1 - len(expired))
        expired += db.execute(_EXPIRED_MIGRATED, (db.namespace, state, *bounds)).fetchall()
    deleted = []
    for *columns, starter_id, ended_at, labels, created_at in expired[:limit]:
        run = Run._make(columns)
        starter = _find_starter(db, run, run.parent_id or starter_id)
        if starter is not None and _is_needed_by(db, run, starter):
            expires_at = db.now + min(max(db.now - ended_at, 0), LONGEST_REPRIEVE)
            db.execute(
                "UPDATE flarestep_runs SET expires_at = ?, kept_from = NULL WHERE seq = ?", (expires_at, run.seq)
            )
            continue
        if starter is not None and not starter.flags & CHILD_PRUNED:
            db.execute("UPDATE flarestep_runs SET flags = ? WHERE seq = ?", (starter.flags | CHILD_PRUNED, starter.seq))
        delete_history(db, run)
        clear_cells_of(db, run)
        drop_tags(db, labels, created_at, run.seq)
        db.execute("DELETE FROM flarestep_envelopes WHERE run = ?", (run.seq,))
        db.execute("DELETE FROM flarestep_runs WHERE seq = ?", (run.seq,))
        deleted.append(run)
    if deleted:
        highest = max(run.epoch for run in deleted)
        db.execute("UPDATE flarestep_epochs SET highest = ?1 WHERE highest < ?1", (highest,))
        _keep_for_sweeper(db, deleted)
    if len(expired) <= limit:
        gather(db)
    return [run.id for run in deleted], len(expired) > limit


def _find_starter(db: Transaction, run: Run, starter_id: str | None) -> Run | None:
    starter = find(db, starter_id) if starter_id else None
    if starter is None or starter.seq >= run.seq:  # a later one only has the same id
        return None
    began_later = "began_at > (SELECT created_at FROM flarestep_runs WHERE seq = ?)"
    has_moved_on = db.one(f"SELECT 1 FROM flarestep_runs WHERE {began_later} AND seq = ?", (run.seq, starter.seq))
    return None if has_moved_on else starter


def _is_needed_by(db: Transaction, run: Run, starter: Run) -> bool:
    if starter.state in FINISHED and (starter.state != "failed" or starter.flags & UNDONE):
        return False
    # A starter that has been restarted will dispatch the run again, and must then find that it exists.
    restarted = "SELECT restart_token FROM flarestep_runs WHERE seq = ?"
    return run.parent_id is not None or db.value(restarted, (starter.seq,)) is not None


def _keep_for_sweeper(db: Transaction, runs: Sequence[Run]) -> None:
    recent = (db.namespace, db.now - SWEEPER_PATIENCE)
    if db.one("SELECT 1 FROM flarestep_sweeps WHERE namespace = ? AND swept_at >= ?", recent):
        for run in runs:
            db.execute("INSERT INTO flarestep_pruned VALUES (?, ?) ON CONFLICT DO NOTHING", (db.namespace, run.id))


def sweep(db: Transaction, swept: Sequence[str], limit: int) -> list[str]:
    db.execute(
        "INSERT INTO flarestep_sweeps VALUES (?, ?) ON CONFLICT (namespace) DO UPDATE SET swept_at = excluded.swept_at",
        (db.namespace, db.now),
    )
    for run_id in swept:
        db.execute("DELETE FROM flarestep_pruned WHERE namespace = ? AND id = ?", (db.namespace, run_id))
    rows = db.execute("SELECT id FROM flarestep_pruned WHERE namespace = ? ORDER BY id LIMIT ?", (db.namespace, limit))
    return [run_id for (run_id,) in rows.fetchall()]
