"""Runs the shared transitions in a Postgres transaction, whoever's that is.

A transition locks each run that it decides by, and so has it to itself, as it has in SQLite. Locks are taken in this
order: a cell, a run, that run's parent. Where two transitions still meet crosswise, one gives up and is made again.
"""

import re
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any, TypeAlias

from flarestep.runtime.stores.sql._rows import LOCKED, Transaction
from flarestep.runtime.stores.sql.postgres._lanes import STIR
from flarestep.runtime.stores.sql.postgres._schema import POSTGRES_FORMAT, check_format
from flarestep.runtime.stores.sql.postgres.link._dialect import Query, Result
from flarestep.runtime.stores.sql.postgres.link._server import CLOCK

Trip: TypeAlias = Callable[[Sequence[Query]], Sequence[Result]]
"""Executes statements in order, in as few round trips as it can."""

HOLD = "SELECT pg_advisory_xact_lock(hashtextextended(? || ' ' || ?, 'flarestep_format'::regclass::oid::bigint))"
"""Takes a namespace and the name of something that has no row to lock."""

RENEWING = "FOR NO KEY UPDATE"
"""The lock of a renewal. To a step's transaction, any write under FOR UPDATE may have ended the lease."""

_LOCK_RUN = "SELECT FROM flarestep_runs WHERE namespace = ? AND id = ? FOR UPDATE"
_OPEN: Query = (f"SELECT {CLOCK}, version FROM flarestep_format", ())
_GIVES_ROWS = re.compile(r"\s*(SELECT|WITH)|.*\bRETURNING\b", re.DOTALL)


class _Pending:
    """A statement that is sent only when its result, or that of a later one, is wanted."""

    __slots__ = ("_db", "_gives_rows", "result")

    def __init__(self, db: "PostgresTransaction", gives_rows: bool) -> None:
        self._db, self._gives_rows = db, gives_rows
        self.result: Result | None = None

    def _get(self) -> Result:
        if self.result is None:
            self._db.flush()
        assert self.result is not None
        return self.result

    @property
    def rowcount(self) -> int:
        return self._get().rowcount

    @property
    def lastrowid(self) -> int:
        return int(self._get().rows[0][0])

    def fetchall(self) -> list[Any]:
        return self._get().rows if self._gives_rows else []


def name_of_cell(key: str) -> str:
    return f"cell {key}"


@lru_cache(maxsize=1024)
def _adapt(sql: str, lock: str) -> tuple[str, bool]:
    if sql.startswith("INSERT INTO flarestep_runs "):
        sql += " RETURNING seq"  # for `lastrowid`
    return sql.replace(LOCKED, lock), _GIVES_ROWS.match(sql) is not None


class PostgresTransaction(Transaction):
    """`trip` leads into an open transaction. Call `flush`, or send what `take_unsent` gives, before it commits."""

    def __init__(self, trip: Trip, namespace: str, fixed_time: int | None = None, *, writes: bool = True) -> None:
        self.execute, self.namespace, self.format, self.topics = self._defer, namespace, POSTGRES_FORMAT, {}
        self._trip, self._writes, self.fixed_time = trip, writes, fixed_time
        self.lock = "FOR UPDATE" if writes else ""
        self._queries: list[Query] = []
        self._pending: list[_Pending] = []
        self.server_time: int | None = None

    @property
    def now(self) -> int:  # type: ignore[override]
        """The server's time when the first locks had been got."""
        if self.fixed_time is None and self.server_time is None:
            self.flush()
        return self.server_time or 0 if self.fixed_time is None else self.fixed_time

    def _defer(self, sql: str, values: Sequence[Any]) -> _Pending:
        sql, gives_rows = _adapt(sql, self.lock)
        self._queries.append((sql, values))
        self._pending.append(pending := _Pending(self, gives_rows))
        return pending

    def flush(self) -> None:
        queries, pending, self._queries, self._pending = self._queries, self._pending, [], []
        if self.server_time is None:
            *results, opened = self._trip([*queries, _OPEN])
            self.server_time, version = opened.rows[0]
            check_format(version)
        else:
            results = list(self._trip(queries)) if queries else []
        for each, result in zip(pending, results, strict=True):
            each.result = result

    def take_unsent(self) -> list[Query]:
        """The last writes, which can share the round trip of the commit."""
        if self.server_time is None:  # the format has not been checked
            self.flush()
        queries, self._queries, self._pending = self._queries, [], []
        return queries

    def lock_run(self, run_id: str) -> None:
        self.execute(_LOCK_RUN, (self.namespace, run_id))

    def hold(self, name: str) -> None:
        if self._writes:
            self.execute(HOLD, (self.namespace, name))

    def hold_cell(self, key: str) -> None:
        self.hold(name_of_cell(key))

    def relist(self, workflow: str, lane: str, turn: int | None) -> None:
        self.execute(STIR, (self.namespace, self.now, workflow, lane))
