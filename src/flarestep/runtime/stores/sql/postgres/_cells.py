"""A batch of requests to one cell, whose lock the transaction holds. Their reads share a few round trips."""

from collections.abc import Sequence
from typing import Any

from flarestep.core.sharing._draft import Fate, Item
from flarestep.core.sharing._tables import SELECT_VALUE, STATE, select_span
from flarestep.runtime.stores.cells._batches import Decisions, Question, snapshot_for
from flarestep.runtime.stores.cells._snapshot import Snapshot, Standing
from flarestep.runtime.stores.sql._cells import apply
from flarestep.runtime.stores.sql._rows import LOCKED, Transaction

_STANDING = f"SELECT state, epoch FROM flarestep_runs WHERE namespace = ? AND id = ? {LOCKED}"


def settle(db: Transaction, key: str, batch: Sequence[Question]) -> list[Any]:
    snapshot = snapshot_for(batch)
    snapshot.wanted_values[STATE] = None
    _fetch(db, key, snapshot)
    snapshot.now, snapshot.stored_state = db.now, snapshot.values[STATE]
    decisions = Decisions(key, batch, snapshot)
    while not decisions.advance():
        _fetch(db, key, snapshot)
    apply(db, key, decisions.draft)
    return decisions.results


def _fetch(db: Transaction, key: str, snapshot: Snapshot) -> None:
    """Nothing is sent until the first result is read, so all the statements go together."""
    cell = (db.namespace, key)
    runs = {
        run_id: db.execute(_STANDING, (db.namespace, run_id))
        for run_id in sorted(snapshot.wanted_runs.keys() - snapshot.runs)
    }
    values = {rank: db.execute(SELECT_VALUE, (*cell, rank)) for rank in snapshot.wanted_values.keys() - snapshot.values}
    scans = {
        span: (limit, db.execute(*select_span(cell, span.low, span.high, limit, span.backwards)))
        for span, limit in snapshot.wanted_scans.items()
        if limit > snapshot.scans.get(span, (0,))[0]
    }
    for run_id, result in runs.items():
        state, epoch = next(iter(result.fetchall()), (None, None))
        snapshot.runs[run_id] = Standing(Fate.of(state), str(epoch) if state == "running" else None)
    for rank, result in values.items():
        snapshot.values[rank] = next((value for (value,) in result.fetchall()), None)
    for span, (limit, result) in scans.items():
        snapshot.scans[span] = limit, [Item(*row) for row in result.fetchall()]
