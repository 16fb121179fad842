"""The transitions of cells. `Store` says what each one means."""

from typing import Any

from flarestep.core.model._envelope import RunAddress
from flarestep.core.sharing import _tables as tables
from flarestep.core.sharing._alarms import ring
from flarestep.core.sharing._cell import Request, decide
from flarestep.core.sharing._draft import OWNER, Draft, Fate
from flarestep.core.values._errors import WorkflowError
from flarestep.runtime._formats import fresh_salt, new_run, write_event
from flarestep.runtime._rows import Lease
from flarestep.runtime._store import LeaseLostError, alarm_topic, cell_topic
from flarestep.runtime.stores.sql._requests import create, post_event
from flarestep.runtime.stores.sql._rows import LOCKED, Run, Transaction, find

_STATE_OF_RUN = f"SELECT state FROM flarestep_runs WHERE namespace = ? AND id = ? {LOCKED}"
_FIRST_DUE = "SELECT key, name, request FROM flarestep_alarms WHERE namespace = ? AND due <= ? ORDER BY due LIMIT 1"


def _rows_of(db: Transaction, key: str) -> tables.CellRows:
    def fate_of(run: RunAddress) -> Fate:
        return Fate.of(db.value(_STATE_OF_RUN, (db.namespace, run.instance_id)))

    query = db.all if db.format > 1 else lambda *_: ()  # a file that is yet to be migrated has no cells
    return tables.CellRows(query, db.namespace, key, fate_of)


def ask(db: Transaction, key: str, request: Request[Any], lease: Lease | None) -> Any:
    """A refusal is returned, since raising it would undo the other transitions of the batch."""
    if lease is not None and db.format > 1:
        run = find(db, lease.id)
        if run is None or run.state != "running" or run.epoch != lease.epoch:
            return LeaseLostError()
    try:
        reply, draft = decide(key, request, db.now, _rows_of(db, key))
    except WorkflowError as refusal:
        return refusal
    apply(db, key, draft)
    return reply


def apply(db: Transaction, key: str, draft: Draft) -> None:
    rows = _rows_of(db, key)
    if draft.changes_contents:
        rows.write_contents(draft)
        db.announce(cell_topic(key))
    create(db, [new_run(envelope, fresh_salt()) for envelope in draft.starts])
    for run, event_type, event in draft.letters:
        post_event(db, run.instance_id, event_type, event.id, write_event(event, db.now))
    for name, alarm in draft.alarms.items():
        if alarm is not None and alarm.run is not None and rows.fate_of(alarm.run).rings(name):
            alarm = alarm._replace(due=db.now, run=None)
        rows.write_alarm(name, alarm)
        if alarm is not None and alarm.due is not None:
            db.announce(alarm_topic(alarm.due))


def next_alarm(db: Transaction) -> int | None:
    return tables.next_alarm(db.all, db.namespace) if db.format > 1 else None


def ring_alarms(db: Transaction, limit: int) -> int | None:
    for _ in range(limit):  # one at a time, since an alarm may cancel the next
        if (due := db.one(_FIRST_DUE, (db.namespace, db.now))) is None:
            break
        ring_one(db, *due)
    return next_alarm(db)


def ring_one(db: Transaction, key: str, name: str, request: str) -> None:
    apply(db, key, ring(key, name, request, db.now, _rows_of(db, key)))


def clear_cells_of(db: Transaction, run: Run) -> None:
    owned = "SELECT key FROM flarestep_alarms WHERE namespace = ? AND run_id = ? AND name = ?"
    for (key,) in db.all(owned, (db.namespace, run.id, OWNER)):
        db.hold_cell(key)
        _rows_of(db, key).clear()
