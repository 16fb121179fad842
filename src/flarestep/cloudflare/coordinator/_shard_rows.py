"""One shard's runs, in its object's database."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from flarestep.cloudflare.coordinator._storage import Storage
from flarestep.cloudflare.index._entries import SHARDS, Report, Standing
from flarestep.core.model._status import State
from flarestep.core.sharing.index._schema import index_tables
from flarestep.core.sharing.index._tables import Query, add_tags, drop_tags
from flarestep.core.values._durations import DAY, MINUTE, SECOND
from flarestep.core.values._retention import SHORTEST_ON_CLOUDFLARE, OwnRetention

FIRST_LOOK = MINUTE
"""How long after it was last heard of a live run is looked at. Each later pause is as long as the silence so far."""
SOON = 2 * SECOND
"""The same, for a run that is known to be changing."""
TRUSTED = 30 * SECOND
"""For how long a live run is listed without being looked at again."""
_LONGEST_PAUSES = {State.WAITING: 7 * DAY, State.SCHEDULED: 7 * DAY}
_SHORTEST_RETENTION = 3 * DAY  # the Free plan's

TABLES = f"""
CREATE TABLE flarestep_runs (
    seq INTEGER PRIMARY KEY,  -- unique among all shards
    namespace TEXT NOT NULL DEFAULT '',
    id TEXT NOT NULL UNIQUE,
    workflow TEXT NOT NULL,
    state TEXT NOT NULL,
    created_at INTEGER NOT NULL,
    updated_at INTEGER NOT NULL,
    labels TEXT,
    cause TEXT,
    troubled_at INTEGER,
    outline TEXT,
    told_at INTEGER NOT NULL,  -- the time of the last report
    is_changing INTEGER NOT NULL,  -- whether that said only that a change is under way
    has_generations INTEGER NOT NULL,
    looked_at INTEGER NOT NULL,  -- when it was last known to be right
    look_at INTEGER NOT NULL
);
CREATE INDEX flarestep_runs_by_state ON flarestep_runs (namespace, workflow, state, created_at);
CREATE INDEX flarestep_runs_by_look ON flarestep_runs (look_at);
{index_tables(ends="state, cause", reopens="state, cause")}"""


class Row(NamedTuple):
    seq: int
    id: str
    workflow: str
    state: str
    created_at: int
    labels: str | None
    cause: str | None
    outline: str | None
    told_at: int
    is_changing: int = 0
    has_generations: int = 0

    @property
    def standing(self) -> Standing:
        return Standing(State(self.state), self.cause, self.outline)


_SELECT = f"SELECT {', '.join(Row._fields)} FROM flarestep_runs"


class Rows:
    """`Tables`, for one moment."""

    namespace = ""

    def __init__(self, storage: Storage) -> None:
        self._storage, self.now = storage, storage.now()

    def all(self, sql: str, values: Sequence[Any]) -> list[Any]:
        return list(self._storage.query(sql, values))

    def all_of(self, queries: Sequence[Query]) -> list[list[Any]]:
        return [self.all(*query) for query in queries]

    def find(self, instance_id: str) -> Row | None:
        return next(map(Row._make, self.all(f"{_SELECT} WHERE id = ?", (instance_id,))), None)

    def due(self, limit: int) -> list[Row]:
        return list(
            map(Row._make, self.all(f"{_SELECT} WHERE look_at <= ? ORDER BY look_at LIMIT ?", (self.now, limit)))
        )

    def next_look(self) -> int | None:
        moment: int | None = self._storage.value("SELECT min(look_at) FROM flarestep_runs")
        return moment

    def take(self, report: Report, shard: int, retention: OwnRetention | None) -> None:
        row = self.find(report.instance_id)
        if row is not None and report.is_first and report.created_at > row.created_at:
            self.delete(row)
            row = None
        if row is not None and report.at <= row.told_at:
            return
        row = row or self._insert(report, shard)
        if not (report.is_first or row.has_generations):
            self._update(row, {"has_generations": 1})
        if report.standing is None:
            self.expect_change(row, report.at)
        elif (report.standing, report.at) != (row.standing, row.told_at):
            self.set(row._replace(told_at=report.at, is_changing=0), report.standing, retention)

    def _insert(self, report: Report, shard: int) -> Row:
        """It has no ending yet, since only a change of state is counted as one."""
        seq = ((self._storage.value("SELECT max(seq) FROM flarestep_runs") or 0) // SHARDS + 1) * SHARDS + shard
        state = report.standing.state if report.standing and report.standing.state is State.QUEUED else State.RUNNING
        row = Row(
            seq,
            report.instance_id,
            report.workflow,
            state.value,
            report.created_at,
            report.labels,
            None,
            None,
            report.at,
        )
        columns = f"{', '.join(Row._fields)}, updated_at, looked_at, look_at"
        values = (*row, self.now, self.now, self.now + FIRST_LOOK)
        self.all(f"INSERT INTO flarestep_runs ({columns}) VALUES ({', '.join('?' * len(values))})", values)
        add_tags(self, row.labels, row.created_at, seq)
        return row

    def set(self, row: Row, standing: Standing, retention: OwnRetention | None) -> None:
        """`retention` is the workflow's own, if it has one."""
        state, cause, outline = standing
        changes: dict[str, Any] = {"told_at": row.told_at, "is_changing": row.is_changing, "outline": outline}
        changes |= {"looked_at": self.now, "look_at": self.now + self.pause(row, state, retention)}
        if state != row.state:
            changes |= {"state": state.value, "updated_at": self.now}
        if cause is not None and (cause != row.cause or (state != row.state and state is State.FAILED)):
            changes |= {"cause": cause, "troubled_at": self.now, "updated_at": self.now}
        elif cause is None and row.cause is not None and (state is not State.RUNNING or row.state == State.FAILED):
            changes |= {"cause": None, "troubled_at": None}  # while it runs, the same trouble may yet come back
        self._update(row, changes)

    def pause(self, row: Row, state: State, retention: OwnRetention | None = None) -> int:
        """Until the next look at a run that is in this state."""
        if state.finished:  # it is only looked at to see whether Cloudflare still has it
            own = None if retention is None else retention.usual if state is State.COMPLETE else retention.failed
            is_new = state != row.state  # if it outlasts its own retention, Cloudflare was not given that
            span = max(own, SHORTEST_ON_CLOUDFLARE) if own is not None and is_new else _SHORTEST_RETENTION
            return min(span, _SHORTEST_RETENTION) + FIRST_LOOK
        shortest = SOON if row.is_changing and state is not State.PAUSED else FIRST_LOOK
        return min(max(self.now - row.told_at, shortest), _LONGEST_PAUSES.get(state, DAY))

    def expect_change(self, row: Row, at: int) -> Row:
        row = row._replace(told_at=max(at, row.told_at), is_changing=1)
        self._update(row, {"told_at": row.told_at, "is_changing": 1, "look_at": self.now + SOON})
        return row

    def put_off(self, row: Row, millis: int) -> None:
        self._update(row, {"look_at": self.now + millis})

    def doubt(self, seqs: Sequence[int]) -> None:
        """Have those of the runs looked at that are live and have not been heard of lately."""
        self.all(
            "UPDATE flarestep_runs SET look_at = ?1 WHERE seq IN (SELECT value FROM json_each(?2))"
            " AND looked_at < ?3 AND look_at > ?1 AND state NOT IN ('complete', 'failed', 'cancelled')",
            (self.now, str(list(seqs)), self.now - TRUSTED),
        )

    def _update(self, row: Row, changes: dict[str, Any]) -> None:
        columns = ", ".join(f"{name} = ?" for name in changes)
        self.all(f"UPDATE flarestep_runs SET {columns} WHERE seq = ?", (*changes.values(), row.seq))

    def delete(self, row: Row) -> None:
        drop_tags(self, row.labels, row.created_at, row.seq)
        self.all("DELETE FROM flarestep_runs WHERE seq = ?", (row.seq,))
