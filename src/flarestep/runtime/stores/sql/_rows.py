"""What the transitions share: the transaction, and the rows that most of them read and write."""

import json
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

from flarestep.core.model._status import State
from flarestep.core.model._unread import REMEMBERED_EVENT_IDS
from flarestep.core.model.finding._causes import UNKNOWN_CAUSE
from flarestep.core.sharing._draft import OWNER
from flarestep.core.values._names import child_event_type
from flarestep.runtime._rows import STEP_ORDER, EventRow, Progress, StepRow
from flarestep.runtime._store import WORK, alarm_topic
from flarestep.runtime.stores._lanes import RANK_DIGITS

# Bits of `flags`.
PAUSING = 1
HAS_EFFECT = 2
HAS_UNDOABLE = 4
UNDONE = 8
ENDING_UNSEEN = 16
CHILD_PRUNED = 32
HAS_STARTS = 64  # `send_or_start` has been used on it

_PROGRESS = tuple(Progress)

FINISHED = ("complete", "failed", "cancelled")
LOCKED = "/* locked */"
"""Ends a query whose runs a writing transaction must have to itself, in a database that locks rows."""
STEP_COLUMNS = ", ".join(StepRow._fields)
_WRITE_STEP = (
    f"INSERT INTO flarestep_steps (run, {STEP_COLUMNS}) VALUES (?{', ?' * len(StepRow._fields)})"
    f" ON CONFLICT (run, key) DO UPDATE SET {', '.join(f'{name} = excluded.{name}' for name in StepRow._fields[1:])}"
)
END_RUN = (
    "UPDATE flarestep_runs SET state = ?1, output = ?2, error = ?3, updated_at = ?4, expires_at = ?5, due = NULL,"
    f" flags = flags & ~{PAUSING | ENDING_UNSEEN}, awaited = NULL, hold_names = NULL, builds = NULL,"
    " cause = ?6, troubled_at = ?7"
)
RESERVED = "substr(type, 1, 1) = '@'"
"""Picks the events that are flarestep's own."""
FORGET_START = "DELETE FROM flarestep_starts WHERE run = ? AND type = ? AND id = ?"
WATCHES = f"flarestep_alarms.name != '{OWNER}'"
"""Picks, of the alarms that name a run, those that wait for its end."""
_LANE = "namespace = ?1 AND workflow = ?2 AND lane = ?3"
_FIRST_RUN = f"SELECT due, seq FROM flarestep_runs WHERE {_LANE} AND due >= 0 ORDER BY due, seq LIMIT 1"
FIRST_TURN = (
    "coalesce((SELECT turn - 1 FROM flarestep_turns AS served"
    " WHERE served.namespace = ?1 AND served.workflow = ?2 AND served.rank = {rank}), 0)"
)
_LIST_LANE = (
    "INSERT INTO flarestep_lanes (namespace, workflow, lane, rank, due, seq, turn)"
    f" VALUES (?1, ?2, ?3, ?4, ?5, ?6, CASE WHEN ?5 <= ?7 THEN {FIRST_TURN.format(rank='?4')} END)"
    " ON CONFLICT (namespace, workflow, lane) DO UPDATE SET due = ?5, seq = ?6,"
    " turn = CASE WHEN ?5 <= ?7 THEN coalesce(?8, turn, excluded.turn) END"
)


class Cursor(Protocol):
    @property
    def rowcount(self) -> int: ...
    @property
    def lastrowid(self) -> int | None: ...
    def fetchall(self) -> list[Any]: ...


class Transaction:
    """`execute` takes SQL whose parameters are written `?`, or `?1` by number."""

    __slots__ = ("execute", "format", "namespace", "now", "topics")

    def __init__(self, execute: Callable[[str, Sequence[Any]], Cursor], namespace: str, now: int, format: int) -> None:
        self.execute = execute
        self.namespace = namespace
        self.now = now
        self.format = format
        self.topics: dict[str, None] = {}

    def all(self, sql: str, values: Sequence[Any]) -> list[Any]:
        return self.execute(sql, values).fetchall()

    def all_of(self, queries: Sequence[tuple[str, Sequence[Any]]]) -> list[list[Any]]:
        """On Postgres they share one round trip."""
        return [cursor.fetchall() for cursor in [self.execute(*query) for query in queries]]

    def one(self, sql: str, values: Sequence[Any]) -> Any:
        rows = self.execute(sql, values).fetchall()
        return rows[0] if rows else None

    def value(self, sql: str, values: Sequence[Any]) -> Any:
        rows = self.execute(sql, values).fetchall()
        return rows[0][0] if rows else None

    def announce(self, topic: str) -> None:
        self.topics[topic] = None

    def hold_cell(self, key: str) -> None:
        """Keep other writers from a cell, where they are not kept from the whole database."""

    def relist(self, workflow: str, lane: str, turn: int | None) -> None:
        key = (self.namespace, workflow, lane)
        if (first := self.one(_FIRST_RUN, key)) is None:
            self.execute(f"DELETE FROM flarestep_lanes WHERE {_LANE}", key)
        else:
            self.execute(_LIST_LANE, (*key, lane[:RANK_DIGITS], *first, self.now, turn))


class Run(NamedTuple):
    """The columns that transitions decide by."""

    seq: int
    id: str
    state: str
    epoch: int
    recoveries: int
    flags: int
    parent_id: str | None
    ending: str | None
    workflow: str
    lane: str
    cause: str | None


RUN_COLUMNS = ", ".join(Run._fields)
# By format, since a file is not migrated just to be read.
_FIND = {
    version: f"SELECT {columns} FROM flarestep_runs WHERE namespace = ? AND id = ? {LOCKED}"
    for version, columns in {1: RUN_COLUMNS.replace("lane, cause", "'', NULL"), 2: RUN_COLUMNS}.items()
}


def find(db: Transaction, run_id: str) -> Run | None:
    rows = db.execute(_FIND[db.format], (db.namespace, run_id)).fetchall()
    return Run._make(rows[0]) if rows else None


def list_lane(db: Transaction, workflow: str, lane: str, turn: int | None = None) -> None:
    """Follows every change to the due time of a run. `turn` is that of a lane that has just been served."""
    if lane:
        db.relist(workflow, lane, turn)


def queue(db: Transaction, run: Run) -> None:
    db.execute(
        "UPDATE flarestep_runs SET state = CASE WHEN start_at > ?1 THEN 'scheduled' ELSE 'queued' END, updated_at = ?1,"
        " due = CASE WHEN start_at > ?1 THEN start_at ELSE ?1 END, awaited = NULL, hold_names = NULL,"
        " kept_from = NULL, expires_at = NULL WHERE seq = ?2",
        (db.now, run.seq),
    )
    list_lane(db, run.workflow, run.lane)
    db.announce(WORK)


def ending_values(
    db: Transaction, state: State, output: str | None, error: str | None, retention: int, cause: str | None = None
) -> tuple[Any, ...]:
    """Those of `END_RUN`."""
    trouble = (cause or UNKNOWN_CAUSE, db.now) if state is State.FAILED else (None, None)
    return (state.value, output, error, db.now, db.now + retention, *trouble)


def end(
    db: Transaction,
    run: Run,
    state: State,
    output: str | None,
    error: str | None,
    retention: int,
    cause: str | None = None,
) -> None:
    db.execute(f"{END_RUN} WHERE seq = ?", (*ending_values(db, state, output, error, retention, cause), run.seq))
    list_lane(db, run.workflow, run.lane)
    db.announce(run.id)
    ring = f"UPDATE flarestep_alarms SET due = ?, run_id = NULL WHERE namespace = ? AND run_id = ? AND {WATCHES}"
    if db.execute(ring, (db.now, db.namespace, run.id)).rowcount:
        db.announce(alarm_topic(db.now))
    parent = None if run.parent_id is None else find(db, run.parent_id)
    if parent is not None and parent.state not in FINISHED:
        buffer_event(db, parent, child_event_type(run.id), None, "")
    if run.flags & HAS_STARTS and state is not State.FAILED:
        _start_for_unread(db, run)


def _start_for_unread(db: Transaction, run: Run) -> None:
    first = "SELECT type, id, envelope, lane FROM flarestep_events JOIN flarestep_starts USING (run, type, id)"
    if (
        event := db.one(f"{first} WHERE run = ? AND data IS NOT NULL ORDER BY type, seq LIMIT 1", (run.seq,))
    ) is not None:
        db.execute(FORGET_START, (run.seq, *event[:2]))
        begin_generation(db, run._replace(lane=event[3]), event[2])


def put_back(db: Transaction, run: Run, held: Sequence[EventRow]) -> None:
    for event_type, event_id, data in held:  # each still has its row, and so its place
        update = "UPDATE flarestep_events SET data = ? WHERE run = ? AND type = ? AND id = ? AND data IS NULL"
        db.execute(update, (data, run.seq, event_type, event_id))


def forget_steps(db: Transaction, run: Run) -> None:
    """Delete the steps, and the events that were addressed to them. The other events stay, as do the latest ids."""
    db.execute("DELETE FROM flarestep_steps WHERE run = ?", (run.seq,))
    spent = f"{RESERVED} OR (id IS NULL AND data IS NULL)"
    db.execute(f"DELETE FROM flarestep_events WHERE run = ? AND ({spent})", (run.seq,))
    consumed = "FROM flarestep_events WHERE run = ?1 AND data IS NULL"
    latest = f"SELECT seq {consumed} ORDER BY arrived_at DESC, seq DESC LIMIT {REMEMBERED_EVENT_IDS}"
    db.execute(f"DELETE {consumed} AND seq NOT IN ({latest})", (run.seq,))
    unread = "SELECT type, id FROM flarestep_events WHERE run = ?1 AND data IS NOT NULL"
    db.execute(f"DELETE FROM flarestep_starts WHERE run = ?1 AND (type, id) NOT IN ({unread})", (run.seq,))


def begin_generation(db: Transaction, run: Run, envelope: str) -> None:
    """The run moves to `run.lane`, which may be another only if it has ended."""
    forget_steps(db, run)
    db.execute("UPDATE flarestep_envelopes SET envelope = ? WHERE run = ?", (envelope, run.seq))
    db.execute(
        f"UPDATE flarestep_runs SET flags = flags & {HAS_STARTS}, began_at = ?, start_at = NULL, recoveries = 0,"
        " ending = NULL, error = NULL, output = NULL, builds = NULL, restart_token = NULL, lane = ?,"
        " cause = NULL, troubled_at = NULL WHERE seq = ?",
        (db.now, run.lane, run.seq),
    )
    queue(db, run)


def buffer_event(db: Transaction, run: Run, event_type: str, event_id: str | None, data: str) -> None:
    event = (run.seq, event_type, event_id, db.now, data)
    db.execute("INSERT INTO flarestep_events (run, type, id, arrived_at, data) VALUES (?, ?, ?, ?, ?)", event)
    if run.state == "running":
        db.announce(run.id)
    elif event_type in read_names(db.value("SELECT awaited FROM flarestep_runs WHERE seq = ?", (run.seq,))):
        queue(db, run)


def delete_history(db: Transaction, run: Run) -> None:
    db.execute("DELETE FROM flarestep_steps WHERE run = ?", (run.seq,))
    db.execute("DELETE FROM flarestep_events WHERE run = ?", (run.seq,))
    forget_starts(db, run)


def forget_starts(db: Transaction, run: Run) -> None:
    if run.flags & HAS_STARTS:
        db.execute("DELETE FROM flarestep_starts WHERE run = ?", (run.seq,))


def envelope_of(db: Transaction, run: Run) -> str:
    return str(db.value("SELECT envelope FROM flarestep_envelopes WHERE run = ?", (run.seq,)))


def steps_of(db: Transaction, run: Run) -> list[StepRow]:
    rows = db.execute(f"SELECT {STEP_COLUMNS} FROM flarestep_steps WHERE run = ?", (run.seq,)).fetchall()
    return sorted(map(read_step, rows), key=STEP_ORDER)


def buffered_types_of(db: Transaction, run: Run) -> list[str]:
    # Steps from type to type, however many events each has.
    following = (
        "SELECT type FROM flarestep_events WHERE run = ? AND type > ? AND data IS NOT NULL ORDER BY type LIMIT 1"
    )
    types = [""]
    while (event_type := db.value(following, (run.seq, types[-1]))) is not None:
        types.append(event_type)
    return types[1:]


def write_step(db: Transaction, run: Run, step: StepRow) -> None:
    db.execute(_WRITE_STEP, (run.seq, *step))
    flags = run.flags | step.claimed * HAS_EFFECT | step.undoable * HAS_UNDOABLE | step.key.startswith("undo:") * UNDONE
    recoveries = 0 if step.progress == Progress.DONE else run.recoveries
    if flags != run.flags or recoveries != run.recoveries:
        db.execute("UPDATE flarestep_runs SET flags = ?, recoveries = ? WHERE seq = ?", (flags, recoveries, run.seq))


def read_step(row: Any) -> StepRow:
    key, position, progress, attempts, started_at, ended_at, wake_at, claimed, undoable, data = row
    return StepRow(
        key, position, _PROGRESS[progress], attempts, started_at, ended_at, wake_at, claimed == 1, undoable == 1, data
    )


def write_names(names: Sequence[str]) -> str | None:
    return json.dumps(list(names)) if names else None


def read_names(text: str | None) -> list[str]:
    return json.loads(text) if text else []
