"""Cells in SQL, as the SQL stores and the Durable Object both keep them."""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from flarestep.core.model._envelope import RunAddress
from flarestep.core.sharing._draft import Alarm, Draft, Fate, Item

Query: TypeAlias = Callable[[str, Sequence[Any]], Sequence[Any]]
"""Executes one statement, and gives its rows."""

SQLITE_CELL_TABLES = """
-- A cell's state is its item with the empty rank.
CREATE TABLE flarestep_items (
    namespace TEXT NOT NULL,
    key TEXT NOT NULL,
    rank TEXT NOT NULL,
    value TEXT NOT NULL,
    PRIMARY KEY (namespace, key, rank)
) WITHOUT ROWID;

CREATE TABLE flarestep_alarms (
    namespace TEXT NOT NULL,
    key TEXT NOT NULL,
    name TEXT NOT NULL,
    due INTEGER,
    workflow TEXT,  -- with run_id, the run that it waits for
    run_id TEXT,
    every INTEGER NOT NULL,
    request TEXT NOT NULL,
    PRIMARY KEY (namespace, key, name)
) WITHOUT ROWID;
CREATE INDEX flarestep_alarms_by_due ON flarestep_alarms (namespace, due) WHERE due IS NOT NULL;
CREATE INDEX flarestep_alarms_by_run ON flarestep_alarms (namespace, run_id) WHERE run_id IS NOT NULL;
"""
_CELL = "namespace = ? AND key = ?"
STATE, _LOWEST = "", "\1"
SELECT_VALUE = f"SELECT value FROM flarestep_items WHERE {_CELL} AND rank = ?"


def select_span(cell: tuple[str, str], low: str, high: str, limit: int, backwards: bool) -> tuple[str, Sequence[Any]]:
    return (
        f"SELECT rank, value FROM flarestep_items WHERE {_CELL} AND rank >= ? AND rank < ?"
        f" ORDER BY rank {'DESC' if backwards else 'ASC'} LIMIT ?",
        (*cell, low or _LOWEST, high, limit),
    )


class CellRows:
    """A `Source`, within a transaction that has the cell to itself."""

    def __init__(self, query: Query, namespace: str, key: str, fate_of: Callable[[RunAddress], Fate]) -> None:
        self._query, self._cell, self._fate_of = query, (namespace, key), fate_of

    def state(self) -> str | None:
        return self._value(STATE)

    def get(self, rank: str) -> str | None:
        return self._value(rank) if rank else None

    def _value(self, rank: str) -> str | None:
        rows = self._query(SELECT_VALUE, (*self._cell, rank))
        return rows[0][0] if rows else None

    def scan(self, low: str, high: str, limit: int, backwards: bool) -> list[Item]:
        return [Item(*row) for row in self._query(*select_span(self._cell, low, high, limit, backwards))]

    def fate_of(self, run: RunAddress) -> Fate:
        return self._fate_of(run)

    def clear(self) -> None:
        self._query(f"DELETE FROM flarestep_items WHERE {_CELL}", self._cell)
        self._query(f"DELETE FROM flarestep_alarms WHERE {_CELL}", self._cell)

    def write_contents(self, draft: Draft) -> None:
        if draft.is_cleared:
            self.clear()
        if draft.has_new_state:
            self._write(STATE, draft.state())
        for low, high in draft.trims:
            span = (*self._cell, low or _LOWEST, high)
            self._query(f"DELETE FROM flarestep_items WHERE {_CELL} AND rank >= ? AND rank < ?", span)
        for rank, value in draft.edits.items():
            self._write(rank, value)

    def _write(self, rank: str, value: str | None) -> None:
        if value is None:
            self._query(f"DELETE FROM flarestep_items WHERE {_CELL} AND rank = ?", (*self._cell, rank))
        else:
            self._query(
                "INSERT INTO flarestep_items VALUES (?, ?, ?, ?)"
                " ON CONFLICT (namespace, key, rank) DO UPDATE SET value = excluded.value",
                (*self._cell, rank, value),
            )

    def write_alarm(self, name: str, alarm: Alarm | None) -> None:
        self._query(f"DELETE FROM flarestep_alarms WHERE {_CELL} AND name = ?", (*self._cell, name))
        if alarm is not None:
            row = (*self._cell, name, alarm.due, *(alarm.run or (None, None)), alarm.every, alarm.request)
            self._query("INSERT INTO flarestep_alarms VALUES (?, ?, ?, ?, ?, ?, ?, ?)", row)


def next_alarm(query: Query, namespace: str) -> int | None:
    due: int | None = query(
        "SELECT min(due) FROM flarestep_alarms WHERE namespace = ? AND due IS NOT NULL", (namespace,)
    )[0][0]
    return due
