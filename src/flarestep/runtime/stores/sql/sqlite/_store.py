import os
from collections.abc import Awaitable, Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from flarestep.core.model._status import RunFilter, State, StepWindow
from flarestep.core.model.finding._overview import CountRow, Survey
from flarestep.core.sharing._cell import Request
from flarestep.core.sharing.index._paging import window_of
from flarestep.core.values._durations import wall_clock
from flarestep.runtime._database import SharedDatabase
from flarestep.runtime._rows import (
    DEFAULT_RETENTION,
    EventRow,
    Lease,
    LeasedRun,
    LeasedRuns,
    NewRun,
    Outlook,
    Retention,
    RunRow,
    Signal,
    StepPage,
    StepRow,
    Verdict,
)
from flarestep.runtime._store import check_namespace
from flarestep.runtime.stores._listeners import Listener
from flarestep.runtime.stores.sql import _cells as cells
from flarestep.runtime.stores.sql import _leases as worker
from flarestep.runtime.stores.sql import _reads as reads
from flarestep.runtime.stores.sql import _requests as requests
from flarestep.runtime.stores.sql import _upkeep as upkeep
from flarestep.runtime.stores.sql.sqlite import _leasing as leasing
from flarestep.runtime.stores.sql.sqlite import _queries as queries
from flarestep.runtime.stores.sql.sqlite._connection import Connection
from flarestep.runtime.stores.sql.sqlite._database import SQLiteDatabase
from flarestep.runtime.stores.sql.sqlite._file import IN_MEMORY


class SQLiteStore:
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

    def _write(self, apply: Callable[..., Any], *args: Any) -> Awaitable[Any]:
        return self._connection.submit((apply, args, True))

    def _read(self, apply: Callable[..., Any], *args: Any) -> Awaitable[Any]:
        return self._connection.submit((apply, args, False))

    def create(self, runs: Sequence[NewRun]) -> Awaitable[Sequence[bool]]:
        return self._write(requests.create, runs)

    def read(self, run_id: str) -> Awaitable[RunRow | None]:
        return self._connection.read(run_id)

    def history(self, run_id: str) -> Awaitable[tuple[str, Sequence[StepRow]] | None]:
        return self._read(reads.history, run_id)

    def history_page(self, run_id: str, window: StepWindow) -> Awaitable[StepPage | None]:
        return self._read(reads.history_page, run_id, window)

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

    def post_event(self, run_id: str, event_type: str, event_id: str, data: str) -> Awaitable[Verdict]:
        return self._write(requests.post_event, run_id, event_type, event_id, data)

    def send_or_start(self, run: NewRun, event_type: str, event_id: str, data: str) -> Awaitable[bool]:
        return self._write(requests.send_or_start, run, event_type, event_id, data)

    def cancel(self, run_id: str) -> Awaitable[Verdict]:
        return self._write(requests.cancel, run_id)

    def pause(self, run_id: str) -> Awaitable[Verdict]:
        return self._write(requests.pause, run_id)

    def resume(self, run_id: str) -> Awaitable[Verdict]:
        return self._write(requests.resume, run_id)

    def restart(self, run_id: str, token: str, *, repeat_effects: bool) -> Awaitable[Verdict]:
        return self._write(requests.restart, run_id, token, repeat_effects)

    def retry(self, run_id: str, note: StepRow) -> Awaitable[Verdict]:
        return self._write(requests.retry, run_id, note)

    def served(self, workflows: Sequence[str]) -> Awaitable[Sequence[str]]:
        return self._read(reads.served, workflows)

    def ask(self, key: str, request: Request[Any], lease: Lease | None = None) -> Awaitable[Any]:
        return (self._write if request.writes else self._read)(cells.ask, key, request, lease)

    def next_alarm(self) -> Awaitable[int | None]:
        return self._read(cells.next_alarm)

    def ring_alarms(self, limit: int) -> Awaitable[int | None]:
        return self._write(cells.ring_alarms, limit)

    def attend(self, worker: str, workflows: Sequence[str], millis: int, retention: int) -> Awaitable[None]:
        return self._write(upkeep.attend, worker, workflows, millis, retention)

    def lease_due(
        self,
        workflows: Sequence[str],
        limit: int,
        lease_millis: int,
        only: Sequence[str] | None = None,
        asked_at: int | None = None,
    ) -> Awaitable[LeasedRuns]:
        return self._write(leasing.lease_due, workflows, limit, lease_millis, only, asked_at)

    def lease_blocked(
        self, workflows: Sequence[str], build: str, limit: int, lease_millis: int
    ) -> Awaitable[Sequence[LeasedRun]]:
        return self._write(leasing.lease_blocked, workflows, build, limit, lease_millis)

    def renew(self, leases: Sequence[Lease], lease_millis: int) -> Sequence[Signal]:
        renewal = (worker.renew, (leases, lease_millis), True)
        signals: Sequence[Signal] | Exception = self._connection.run([renewal])[0]
        if isinstance(signals, Exception):
            raise signals
        return signals

    def record(self, lease: Lease, step: StepRow) -> Awaitable[Signal]:
        return self._write(worker.record, lease, step)

    def set_recoveries(self, lease: Lease, recoveries: int) -> Awaitable[Signal]:
        return self._write(worker.set_recoveries, lease, recoveries)

    def take_event(self, lease: Lease, wait: StepRow, event_type: str) -> Awaitable[tuple[Signal, StepRow]]:
        return self._write(worker.take_event, lease, wait, event_type)

    def skip_event(self, lease: Lease, event_type: str, event_id: str, line: str) -> Awaitable[Signal]:
        return self._write(worker.skip_event, lease, event_type, event_id, line)

    def outlook(self, run_id: str) -> Awaitable[Outlook]:
        return self._read(reads.outlook, run_id)

    def buffered_types(self, run_id: str) -> Awaitable[Sequence[str]]:
        return self._read(reads.buffered_types, run_id)

    def park(
        self,
        lease: Lease,
        state: State,
        wake_at: int | None,
        event_types: Sequence[str],
        holds: Sequence[str],
        build: str | None = None,
        cause: str | None = None,
    ) -> Awaitable[Signal]:
        return self._write(worker.park, lease, state, wake_at, event_types, holds, build, cause)

    def begin_ending(self, lease: Lease, ending: str) -> Awaitable[str | None]:
        return self._write(worker.begin_ending, lease, ending)

    def continue_run(self, lease: Lease, envelope: str, held: Sequence[EventRow]) -> Awaitable[Signal]:
        return self._write(worker.continue_run, lease, envelope, held)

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
        return self._write(worker.finish, lease, state, output, error, retention, held, cause, runs)

    def cursors(self) -> Awaitable[Mapping[str, int]]:
        return self._read(upkeep.cursors)

    def advance_cursor(self, key: str, expected: int | None, to: int, runs: Sequence[NewRun]) -> Awaitable[int | None]:
        return self._write(upkeep.advance_cursor, key, expected, to, runs)

    def prune(self, limit: int, migrated: Retention) -> Awaitable[tuple[Sequence[str], bool]]:
        return self._write(upkeep.prune, limit, migrated)

    def sweep(self, swept: Sequence[str], limit: int) -> Awaitable[Sequence[str]]:
        return self._write(upkeep.sweep, swept, limit)
