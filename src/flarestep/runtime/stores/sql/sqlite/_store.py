import os
from collections.abc import Awaitable, Callable, Sequence
from pathlib import Path
from typing import Any

from flarestep.core.model._status import RunFilter, State
from flarestep.core.model.finding._overview import CountRow, Survey
from flarestep.core.sharing._cell import Request
from flarestep.core.sharing.index._paging import window_of
from flarestep.core.values._durations import wall_clock
from flarestep.runtime._rows import (
    DEFAULT_RETENTION,
    EventRow,
    Lease,
    LeasedRun,
    LeasedRuns,
    NewRun,
    Retention,
    RunRow,
    Signal,
    StepRow,
)
from flarestep.runtime._store import check_namespace
from flarestep.runtime.stores._listeners import Listener
from flarestep.runtime.stores.sql import _cells as cells
from flarestep.runtime.stores.sql import _leases as worker
from flarestep.runtime.stores.sql import _requests as requests
from flarestep.runtime.stores.sql import _upkeep as upkeep
from flarestep.runtime.stores.sql._store import SQLStore
from flarestep.runtime.stores.sql.sqlite import _leasing as leasing
from flarestep.runtime.stores.sql.sqlite import _queries as queries
from flarestep.runtime.stores.sql.sqlite._connection import Connection
from flarestep.runtime.stores.sql.sqlite._database import SQLiteDatabase
from flarestep.runtime.stores.sql.sqlite._file import IN_MEMORY
from flarestep.runtime.transactions._database import SharedDatabase


class SQLiteStore(SQLStore):
    """A store in one SQLite file, which the processes of one machine can share, or in memory."""

    def __init__(
        self,
        path: str | os.PathLike[str] = IN_MEMORY,
        *,
        namespace: str = "default",
        clock: Callable[[], int] = wall_clock,
    ) -> None:
        self.path = IN_MEMORY if path == IN_MEMORY else str(Path(path).expanduser().resolve())
        self.namespace, self.now = check_namespace(namespace), clock
        self._connection = Connection(self.path, namespace, clock)
        self.database: SharedDatabase | None = None
        if self.path != IN_MEMORY:
            self.database = SQLiteDatabase(self.path, namespace, clock, self._connection.announce)

    def __repr__(self) -> str:
        return f"SQLiteStore({self.path!r})"

    def watch(self, listener: Listener) -> Callable[[], None]:
        return self._connection.watch(listener)

    def close(self) -> None:
        self._connection.close()

    def _write(self, subject: str | None, apply: Callable[..., Any], *args: Any) -> Awaitable[Any]:
        return self._connection.submit((apply, args, True))  # which has the whole file to itself

    def _read(self, apply: Callable[..., Any], *args: Any) -> Awaitable[Any]:
        return self._connection.submit((apply, args, False))

    def create(self, runs: Sequence[NewRun]) -> Awaitable[Sequence[bool]]:
        return self._write(None, requests.create, runs)

    def read(self, run_id: str) -> Awaitable[RunRow | None]:
        return self._connection.read(run_id)

    def list_runs(
        self, where: RunFilter, limit: int, cursor: str | None
    ) -> Awaitable[tuple[Sequence[RunRow], str | None]]:
        return self._read(queries.list_runs, where, limit, window_of(where, limit, cursor))

    def count_runs(self, where: RunFilter) -> Awaitable[Sequence[CountRow]]:
        return self._read(queries.count_runs, where)

    def workflows(self) -> Awaitable[Sequence[str]]:
        return self._read(queries.workflows)

    def survey(self, workflow: str | None) -> Awaitable[Survey]:
        return self._read(queries.survey, workflow)

    def ask(self, key: str, request: Request[Any], lease: Lease | None = None) -> Awaitable[Any]:
        return self._connection.submit((cells.ask, (key, request, lease), request.writes))

    def ring_alarms(self, limit: int) -> Awaitable[int | None]:
        return self._write(None, cells.ring_alarms, limit)

    def attend(self, worker: str, workflows: Sequence[str], millis: int, retention: int) -> Awaitable[None]:
        return self._write(None, upkeep.attend, worker, workflows, millis, retention)

    def lease_due(
        self,
        workflows: Sequence[str],
        limit: int,
        lease_millis: int,
        only: Sequence[str] | None = None,
        asked_at: int | None = None,
    ) -> Awaitable[LeasedRuns]:
        return self._write(None, leasing.lease_due, workflows, limit, lease_millis, only, asked_at)

    def lease_blocked(
        self, workflows: Sequence[str], build: str, limit: int, lease_millis: int
    ) -> Awaitable[Sequence[LeasedRun]]:
        return self._write(None, leasing.lease_blocked, workflows, build, limit, lease_millis)

    def renew(self, leases: Sequence[Lease], lease_millis: int) -> Sequence[Signal]:
        renewal = (worker.renew, (leases, lease_millis), True)
        signals: Sequence[Signal] | Exception = self._connection.run([renewal])[0]
        if isinstance(signals, Exception):
            raise signals
        return signals

    def record(self, lease: Lease, step: StepRow) -> Awaitable[Signal]:
        return self._write(None, worker.record, lease, step)

    def finish(
        self,
        lease: Lease,
        state: State,
        output: str | None,
        error: str | None,
        retention: int = DEFAULT_RETENTION.usual,
        held: Sequence[EventRow] = (),
        cause: str | None = None,
        runs: Sequence[NewRun] = (),
    ) -> Awaitable[Signal]:
        return self._write(None, worker.finish, lease, state, output, error, retention, held, cause, runs)

    def prune(self, limit: int, migrated: Retention) -> Awaitable[tuple[Sequence[str], bool]]:
        return self._write(None, upkeep.prune, limit, migrated)
