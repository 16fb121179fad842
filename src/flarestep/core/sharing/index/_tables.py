"""What the queries of an index are run on, and the writes that keep it."""

from collections.abc import Sequence
from typing import Any, Protocol, TypeAlias

from flarestep.core.model.finding._labels import tags_among
from flarestep.core.model.finding._overview import ENDINGS_MILLIS, slot_of

Query: TypeAlias = tuple[str, Sequence[Any]]


class Tables(Protocol):
    """One transaction on a database that has the `index_tables`."""

    namespace: str
    now: int

    def all(self, sql: str, values: Sequence[Any]) -> list[Any]: ...

    def all_of(self, queries: Sequence[Query]) -> list[list[Any]]:
        """The rows of each. Where the database is across a network, they share one round trip."""


def add_tags(db: Tables, labels: str | None, created_at: int, run: int) -> None:
    for tag in tags_among(labels):
        db.all("INSERT INTO flarestep_tags VALUES (?, ?, ?, ?)", (db.namespace, tag, created_at, run))


def drop_tags(db: Tables, labels: str | None, created_at: int, run: int) -> None:
    for tag in tags_among(labels):
        entry = (db.namespace, tag, created_at, run)
        db.all("DELETE FROM flarestep_tags WHERE namespace = ? AND tag = ? AND created_at = ? AND run = ?", entry)


def first_slot(now: int) -> int:
    """The earliest whose endings an overview has."""
    return max(slot_of(now - ENDINGS_MILLIS), 1)


def gather_old_endings(db: Tables) -> None:
    old = "FROM flarestep_endings WHERE namespace = ? AND slot > 0 AND slot < ?"
    values = (db.namespace, first_slot(db.now))
    db.all(
        f"INSERT INTO flarestep_endings SELECT namespace, workflow, state, cause, 0, sum(runs) {old} GROUP BY 2, 3, 4"
        " ON CONFLICT (namespace, workflow, state, cause, slot) DO UPDATE SET runs = runs + excluded.runs",
        values,
    )
    db.all(f"DELETE {old}", values)
    db.all("DELETE FROM flarestep_endings WHERE namespace = ? AND slot = 0 AND runs = 0", values[:1])
