"""The transitions that take, use and give up a lease. `Store` says what each one means."""

from collections.abc import Sequence
from typing import Any

from flarestep.core.model._skipped import MAX_SKIPPED_EVENTS
from flarestep.core.model._status import State
from flarestep.core.model.finding._causes import UNKNOWN_CAUSE
from flarestep.core.values._json import dumps
from flarestep.runtime._rows import (
    CANCELLING,
    LONG_HISTORY_ROWS,
    EventRow,
    Lease,
    LeasedRun,
    LongHistory,
    NewRun,
    Progress,
    Signal,
    StepRow,
)
from flarestep.runtime._store import BLOCKED, MAX_BUILDS, WORK
from flarestep.runtime.stores._builds import NAME_LENGTH, name_of_build
from flarestep.runtime.stores.sql._requests import create, pause
from flarestep.runtime.stores.sql._rows import (
    END_RUN,
    ENDING_UNSEEN,
    FORGET_START,
    HAS_STARTS,
    LOCKED,
    PAUSING,
    STEP_COLUMNS,
    UNDONE,
    WATCHES,
    Run,
    Transaction,
    begin_generation,
    buffered_types_of,
    end,
    ending_values,
    find,
    list_lane,
    put_back,
    queue,
    read_names,
    read_step,
    steps_of,
    write_names,
    write_step,
)

# The two commonest writes, each with its fence in one statement. They write nothing unless the run is in the plainest
# of conditions, and the long way then decides. A step that is there already is left to it too.
_PLAINLY_HELD = (
    "namespace = ? AND id = ? AND epoch = ? AND state = 'running'"
    f" AND recoveries = 0 AND ending IS NULL AND flags & {PAUSING} = 0"
)
_ADD_PLAIN_STEP = (
    f"INSERT INTO flarestep_steps ({STEP_COLUMNS}, run) SELECT ?, ?, {Progress.DONE:d}, ?, ?, ?, NULL, 0, 0, ?, seq"
    f" FROM flarestep_runs WHERE {_PLAINLY_HELD} {LOCKED} ON CONFLICT DO NOTHING"
)
_HAS_LONG_HISTORY = f"SELECT 1 FROM flarestep_steps WHERE run = ? LIMIT 1 OFFSET {LONG_HISTORY_ROWS - 1}"
_END_PLAIN_RUN = (
    f"{END_RUN} WHERE {_PLAINLY_HELD} AND flags & {HAS_STARTS} = 0"
    " AND lane = '' AND parent_id IS NULL AND NOT EXISTS (SELECT 1 FROM flarestep_alarms"
    f" WHERE flarestep_alarms.namespace = flarestep_runs.namespace AND run_id = flarestep_runs.id AND {WATCHES})"
)
# The time keeps an epoch from recurring even after the database is restored from a backup.
_LEASE = (
    "UPDATE flarestep_runs SET state = 'running', recoveries = recoveries + (state = 'running'),"
    " epoch = max(CASE epoch WHEN 0 THEN (SELECT highest FROM flarestep_epochs) ELSE epoch END + 1, ?1),"
    f" flags = flags & ~{ENDING_UNSEEN}, due = ?2, updated_at = ?1, awaited = NULL, hold_names = NULL"
)
_LEASED = "SELECT seq, epoch, recoveries, envelope FROM flarestep_runs JOIN flarestep_envelopes ON run = seq"


def lease_all(db: Transaction, rows: Sequence[Any], lease_millis: int) -> list[LeasedRun]:
    runs = [Run._make(row) for row in rows]
    mark_leased(db, runs, lease_millis)
    for run in runs:
        list_lane(db, run.workflow, run.lane)
    return read_leased(db, runs)


def _of_runs(db: Transaction, statement: str, values: tuple[int, ...], runs: Sequence[Run]) -> list[Any]:
    if len(runs) == 1:  # a set costs a temporary table
        return db.all(f"{statement} WHERE seq = ?", (*values, runs[0].seq))
    among = dumps([run.seq for run in runs])
    return db.all(f"{statement} WHERE seq IN (SELECT value FROM json_each(?))", (*values, among)) if runs else []


def mark_leased(db: Transaction, runs: Sequence[Run], lease_millis: int) -> None:
    _of_runs(db, _LEASE, (db.now, db.now + lease_millis), runs)


def read_leased(db: Transaction, runs: Sequence[Run]) -> list[LeasedRun]:
    """`runs` are as they were before `mark_leased`."""
    leases = {row[0]: row[1:] for row in _of_runs(db, _LEASED, (), runs)}
    return [_leased_run(db, run, *leases[run.seq]) for run in runs]


def _leased_run(db: Transaction, run: Run, epoch: int, recoveries: int, envelope: str) -> LeasedRun:
    steps: Sequence[StepRow] | LongHistory = []
    if run.epoch:
        steps = LongHistory(run.epoch) if db.value(_HAS_LONG_HISTORY, (run.seq,)) else steps_of(db, run)
    return LeasedRun(Lease(run.id, epoch), envelope, steps, recoveries, run.ending, bool(run.flags & PAUSING))


def _held(db: Transaction, lease: Lease) -> Run | None:
    run = find(db, lease.id)
    return run if run is not None and run.epoch == lease.epoch and run.state == "running" else None


def _signal(run: Run) -> Signal:
    return Signal.END if run.ending is not None else Signal.PAUSE if run.flags & PAUSING else Signal.GO


def renew(db: Transaction, leases: Sequence[Lease], lease_millis: int) -> list[Signal]:
    signals = []
    for lease in leases:
        if run := _held(db, lease):
            db.execute("UPDATE flarestep_runs SET due = ? WHERE seq = ?", (db.now + lease_millis, run.seq))
            list_lane(db, run.workflow, run.lane)
        signals.append(Signal.LOST if run is None else _signal(run))
    return signals


def record_plainly(db: Transaction, lease: Lease, step: StepRow) -> Signal | None:
    """The commonest case of `record`, in one statement. None, with nothing written, if this is another case."""
    key, position, progress, attempts, started_at, ended_at, wake_at, claimed, undoable, data = step
    if progress is not Progress.DONE or claimed or undoable or wake_at is not None or key.startswith("undo:"):
        return None
    values = (key, position, attempts, started_at, ended_at, data, db.namespace, *lease)
    return Signal.GO if db.execute(_ADD_PLAIN_STEP, values).rowcount else None


def record(db: Transaction, lease: Lease, step: StepRow) -> Signal:
    if (signal := record_plainly(db, lease, step)) is not None:
        return signal
    if (run := _held(db, lease)) is None:
        return Signal.LOST
    write_step(db, run, step)
    return _signal(run)


def set_recoveries(db: Transaction, lease: Lease, recoveries: int) -> Signal:
    if (run := _held(db, lease)) is None:
        return Signal.LOST
    db.execute("UPDATE flarestep_runs SET recoveries = ? WHERE seq = ?", (recoveries, run.seq))
    return _signal(run)


def take_event(db: Transaction, lease: Lease, wait: StepRow, event_type: str) -> tuple[Signal, StepRow]:
    if (run := _held(db, lease)) is None:
        return Signal.LOST, wait
    row = db.one(f"SELECT {STEP_COLUMNS} FROM flarestep_steps WHERE run = ? AND key = ?", (run.seq, wait.key))
    stored = None if row is None else read_step(row)
    if stored is not None and stored.progress is Progress.DONE:
        return _signal(run), stored
    deadline = wait.wake_at
    assert deadline is not None
    event, arrived_at, data = db.one(
        "SELECT seq, arrived_at, data FROM flarestep_events"
        " WHERE run = ? AND type = ? AND data IS NOT NULL ORDER BY seq LIMIT 1",
        (run.seq, event_type),
    ) or (None, 0, None)
    if event is not None and arrived_at <= deadline:
        db.execute("UPDATE flarestep_events SET data = NULL, arrived_at = ? WHERE seq = ?", (db.now, event))
        wait = wait._replace(progress=Progress.DONE, ended_at=db.now, data=data)
    elif deadline <= db.now:
        wait = wait._replace(progress=Progress.DONE, ended_at=db.now, data=None)
    else:
        wait = wait._replace(progress=Progress.WAITING)
    if wait != stored:
        write_step(db, run, wait)
    return _signal(run), wait


def skip_event(db: Transaction, lease: Lease, event_type: str, event_id: str, line: str) -> Signal:
    if (run := _held(db, lease)) is None:
        return Signal.LOST
    event = (run.seq, event_type, event_id)
    db.execute("UPDATE flarestep_events SET id = NULL WHERE run = ? AND type = ? AND id = ?", event)
    db.execute(FORGET_START, event)
    stored = db.value("SELECT skipped FROM flarestep_runs WHERE seq = ?", (run.seq,))
    lines = [*(earlier for earlier in read_names(stored) if earlier != line), line][-MAX_SKIPPED_EVENTS:]
    db.execute("UPDATE flarestep_runs SET skipped = ? WHERE seq = ?", (write_names(lines), run.seq))
    return _signal(run)


def park(
    db: Transaction,
    lease: Lease,
    state: State,
    wake_at: int | None,
    event_types: Sequence[str],
    holds: Sequence[str],
    build: str | None,
    cause: str | None,
) -> Signal:
    if (run := _held(db, lease)) is None:
        return Signal.LOST
    cause = cause or (UNKNOWN_CAUSE if state is State.BLOCKED else None)
    if cause != run.cause:
        trouble = (cause, db.now if cause else None, run.seq)
        db.execute("UPDATE flarestep_runs SET cause = ?, troubled_at = ? WHERE seq = ?", trouble)
    builds = _with_build(db, run, build) if state is State.BLOCKED and build is not None else None
    if run.flags & PAUSING:
        state, wake_at, event_types = State.PAUSED, None, ()
    elif (
        run.flags & ENDING_UNSEEN
        or (state is State.QUEUED and wake_at is None)
        or (event_types and not set(event_types).isdisjoint(buffered_types_of(db, run)))
    ):
        db.execute("UPDATE flarestep_runs SET builds = ? WHERE seq = ?", (builds, run.seq))
        queue(db, run)
        return Signal.GO
    due, flags = wake_at and max(wake_at, 0), run.flags & ~PAUSING
    db.execute(
        "UPDATE flarestep_runs SET state = ?, due = ?, updated_at = ?, flags = ?, awaited = ?, hold_names = ?,"
        " builds = ? WHERE seq = ?",
        (state.value, due, db.now, flags, write_names(event_types), write_names(holds), builds, run.seq),
    )
    list_lane(db, run.workflow, run.lane)
    if wake_at is not None:
        db.announce(WORK)
    if state is State.BLOCKED:
        db.announce(run.id)
        if builds:
            db.announce(BLOCKED)
    return Signal.GO


def _with_build(db: Transaction, run: Run, build: str) -> str:
    builds: str = db.value("SELECT builds FROM flarestep_runs WHERE seq = ?", (run.seq,)) or ""
    name = name_of_build(build)
    return builds if name in builds else (builds + name)[-MAX_BUILDS * NAME_LENGTH :]


def begin_ending(db: Transaction, lease: Lease, ending: str) -> str | None:
    if (run := _held(db, lease)) is None:
        return None
    in_force = ending if run.ending is None else run.ending
    flags = run.flags & ~(PAUSING | ENDING_UNSEEN)
    db.execute("UPDATE flarestep_runs SET ending = ?, flags = ? WHERE seq = ?", (in_force, flags, run.seq))
    return in_force


def continue_run(db: Transaction, lease: Lease, envelope: str, held: Sequence[EventRow]) -> Signal:
    if (run := _held(db, lease)) is None:
        return Signal.LOST
    if run.ending is not None:
        return Signal.END
    put_back(db, run, held)
    begin_generation(db, run, envelope)
    if run.flags & PAUSING:
        pause(db, run.id)
    return Signal.GO


def finish(
    db: Transaction,
    lease: Lease,
    state: State,
    output: str | None,
    error: str | None,
    retention: int,
    held: Sequence[EventRow],
    cause: str | None,
    runs: Sequence[NewRun] = (),
) -> Signal:
    values = (*ending_values(db, state, output, error, retention, cause), db.namespace, *lease)
    if not (held or runs) and db.execute(_END_PLAIN_RUN, values).rowcount:
        db.announce(lease.id)
        return Signal.GO
    if (run := _held(db, lease)) is None:
        return Signal.LOST
    if run.ending == CANCELLING and state is not State.CANCELLED:
        return Signal.END
    if state is not State.FAILED or run.flags & UNDONE:
        put_back(db, run, held)
    end(db, run, state, output, error, retention, cause)
    create(db, runs)
    return Signal.GO
