"""The transitions that clients ask for. `Store` says what each one means."""

from collections.abc import Sequence

from flarestep.core.model._status import State
from flarestep.core.sharing.index._tables import add_tags
from flarestep.runtime._rows import CANCELLING, DEFAULT_RETENTION, NewRun, StepRow, Verdict
from flarestep.runtime._store import WORK
from flarestep.runtime.stores._lanes import lane_of
from flarestep.runtime.stores.sql._rows import (
    CHILD_PRUNED,
    ENDING_UNSEEN,
    FINISHED,
    HAS_EFFECT,
    HAS_STARTS,
    HAS_UNDOABLE,
    PAUSING,
    UNDONE,
    Run,
    Transaction,
    begin_generation,
    buffer_event,
    delete_history,
    end,
    find,
    forget_starts,
    forget_steps,
    list_lane,
    queue,
    write_step,
)

_EVENT = "run = ? AND type = ? AND id = ?"
_CLAIMED_STEP = "SELECT 1 FROM flarestep_steps WHERE run = ? AND claimed = 1 LIMIT 1"


def create(db: Transaction, runs: Sequence[NewRun]) -> list[bool]:
    now, created = db.now, []
    for run in runs:
        due = max(now, run.start_at or 0)
        state = "scheduled" if due > now else "queued"
        origin, lane = (run.parent_id, run.parent_id or run.starter_id or ""), lane_of(run)
        inserted = db.execute(
            "INSERT INTO flarestep_runs (namespace, id, workflow, state, created_at, updated_at, start_at, due,"
            " parent_id, starter_id, lane, labels) VALUES (?, ?, ?, ?, ?5, ?5, ?, ?, ?, ?, ?, ?)"
            " ON CONFLICT (namespace, id) DO NOTHING",
            (db.namespace, run.id, run.workflow, state, now, run.start_at, due, *origin, lane, run.labels),
        )
        created.append(inserted.rowcount == 1)
        if inserted.rowcount:
            db.execute("INSERT INTO flarestep_envelopes VALUES (?, ?)", (inserted.lastrowid, run.envelope))
            if run.labels is not None:
                add_tags(db, run.labels, now, inserted.lastrowid or 0)
            list_lane(db, run.workflow, lane)
            db.announce(WORK)
    return created


def post_event(db: Transaction, run_id: str, event_type: str, event_id: str, data: str) -> Verdict:
    if (run := find(db, run_id)) is None:
        return Verdict.MISSING
    if db.one(f"SELECT 1 FROM flarestep_events WHERE {_EVENT}", (run.seq, event_type, event_id)):
        return Verdict.OK
    if run.state in FINISHED:
        return Verdict.ENDED
    buffer_event(db, run, event_type, event_id, data)
    return Verdict.OK


def send_or_start(db: Transaction, new: NewRun, event_type: str, event_id: str, data: str) -> bool:
    (is_started,), run = create(db, [new]), find(db, new.id)
    assert run is not None
    if db.one(f"SELECT 1 FROM flarestep_events WHERE {_EVENT}", event := (run.seq, event_type, event_id)):
        return False
    if not run.flags & HAS_STARTS:
        db.execute("UPDATE flarestep_runs SET flags = ? WHERE seq = ?", (run.flags | HAS_STARTS, run.seq))
    buffer_event(db, run, event_type, event_id, data)
    if run.state in ("complete", "cancelled"):
        begin_generation(db, run._replace(lane=lane_of(new)), new.envelope)
        return True
    if not is_started:
        db.execute("INSERT INTO flarestep_starts VALUES (?, ?, ?, ?, ?)", (*event, new.envelope, lane_of(new)))
    return is_started


def cancel(db: Transaction, run_id: str) -> Verdict:
    if (run := find(db, run_id)) is None:
        return Verdict.MISSING
    if run.state in FINISHED:
        return Verdict.OK if run.state == "cancelled" else Verdict.ENDED
    if run.ending is not None:
        return Verdict.OK
    forget_starts(db, run)
    if run.state != "running" and not run.flags & HAS_UNDOABLE:
        retention = db.value(
            "SELECT retention FROM flarestep_retentions JOIN flarestep_runs USING (namespace, workflow) WHERE seq = ?",
            (run.seq,),
        )
        end(db, run, State.CANCELLED, None, None, DEFAULT_RETENTION.usual if retention is None else retention)
        return Verdict.OK
    flags = run.flags & ~PAUSING | ENDING_UNSEEN
    db.execute("UPDATE flarestep_runs SET ending = ?, flags = ? WHERE seq = ?", (CANCELLING, flags, run.seq))
    if run.state == "running":
        db.announce(run_id)
    else:
        queue(db, run)
    return Verdict.OK


def pause(db: Transaction, run_id: str) -> Verdict:
    if (run := find(db, run_id)) is None:
        return Verdict.MISSING
    if run.state in FINISHED or run.ending is not None:
        return Verdict.ENDED
    if run.state == "running":
        db.execute("UPDATE flarestep_runs SET flags = ? WHERE seq = ?", (run.flags | PAUSING, run.seq))
        db.announce(run_id)
    else:
        db.execute(
            "UPDATE flarestep_runs SET state = 'paused', due = NULL, awaited = NULL, updated_at = ? WHERE seq = ?",
            (db.now, run.seq),
        )
        list_lane(db, run.workflow, run.lane)
    return Verdict.OK


def resume(db: Transaction, run_id: str) -> Verdict:
    if (run := find(db, run_id)) is None:
        return Verdict.MISSING
    if run.state in FINISHED:
        return Verdict.ENDED
    db.execute("UPDATE flarestep_runs SET flags = ? WHERE seq = ?", (run.flags & ~PAUSING, run.seq))
    if run.state in ("paused", "waiting", "blocked"):
        queue(db, run)
    return Verdict.OK


def restart(db: Transaction, run_id: str, token: str, repeat_effects: bool) -> Verdict:
    if (run := find(db, run_id)) is None:
        return Verdict.MISSING
    if token == db.value("SELECT restart_token FROM flarestep_runs WHERE seq = ?", (run.seq,)):
        return Verdict.OK
    # A step that is a transaction leaves its run's row alone on Postgres, so its own row has to tell.
    if not repeat_effects and (run.flags & HAS_EFFECT or db.one(_CLAIMED_STEP, (run.seq,))):
        return Verdict.HAS_EFFECTS
    if run.flags & CHILD_PRUNED and not repeat_effects:
        return Verdict.CHILD_PRUNED
    (forget_steps if run.flags & HAS_STARTS else delete_history)(db, run)
    db.execute(
        "UPDATE flarestep_runs SET flags = ?, builds = NULL, skipped = NULL, restart_token = ? WHERE seq = ?",
        (run.flags & HAS_STARTS, token, run.seq),
    )
    _reopen(db, run)
    db.announce(run_id)
    return Verdict.OK


def retry(db: Transaction, run_id: str, note: StepRow) -> Verdict:
    if (run := find(db, run_id)) is None:
        return Verdict.MISSING
    if db.one("SELECT 1 FROM flarestep_steps WHERE run = ? AND key = ?", (run.seq, note.key)):
        return Verdict.OK
    if run.state != "failed":
        return Verdict.NOT_FAILED
    if run.flags & UNDONE:
        return Verdict.UNDONE
    last = db.value("SELECT max(position) FROM flarestep_steps WHERE run = ?", (run.seq,)) or 0
    write_step(db, run, note._replace(position=last + 1))
    _reopen(db, run)
    return Verdict.OK


def _reopen(db: Transaction, run: Run) -> None:
    queue(db, run)  # first, since a failed run is counted under its cause
    db.execute(
        "UPDATE flarestep_runs SET recoveries = 0, ending = NULL, error = NULL, output = NULL, cause = NULL,"
        " troubled_at = NULL WHERE seq = ?",
        (run.seq,),
    )
