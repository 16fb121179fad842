"""The calls of the Store port that SQLite and Postgres answer with the same transition."""

from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import Any

from flarestep.core.model._status import State, StepWindow
from flarestep.runtime._rows import EventRow, Lease, NewRun, Outlook, Signal, StepPage, StepRow, Verdict
from flarestep.runtime.stores.sql import _cells as cells
from flarestep.runtime.stores.sql import _leases as worker
from flarestep.runtime.stores.sql import _reads as reads
from flarestep.runtime.stores.sql import _requests as requests
from flarestep.runtime.stores.sql import _upkeep as upkeep


class SQLStore(ABC):
    @abstractmethod
    def _read(self, apply: Callable[..., Any], *args: Any) -> Awaitable[Any]: ...

    @abstractmethod
    def _write(self, subject: str | None, apply: Callable[..., Any], *args: Any) -> Awaitable[Any]:
        """No other transition about the same subject runs beside it."""

    def _move(self, run_id: str, apply: Callable[..., Any], *args: Any) -> Awaitable[Any]:
        """A write whose subject is a run."""
        return self._write(run_id, apply, *args)

    def history(self, run_id: str) -> Awaitable[tuple[str, Sequence[StepRow]] | None]:
        return self._read(reads.history, run_id)

    def history_page(self, run_id: str, window: StepWindow) -> Awaitable[StepPage | None]:
        return self._read(reads.history_page, run_id, window)

    def post_event(self, run_id: str, event_type: str, event_id: str, data: str) -> Awaitable[Verdict]:
        return self._move(run_id, requests.post_event, run_id, event_type, event_id, data)

    def send_or_start(self, run: NewRun, event_type: str, event_id: str, data: str) -> Awaitable[bool]:
        return self._move(run.id, requests.send_or_start, run, event_type, event_id, data)

    def cancel(self, run_id: str) -> Awaitable[Verdict]:
        return self._move(run_id, requests.cancel, run_id)

    def pause(self, run_id: str) -> Awaitable[Verdict]:
        return self._move(run_id, requests.pause, run_id)

    def resume(self, run_id: str) -> Awaitable[Verdict]:
        return self._move(run_id, requests.resume, run_id)

    def restart(self, run_id: str, token: str, *, repeat_effects: bool) -> Awaitable[Verdict]:
        return self._move(run_id, requests.restart, run_id, token, repeat_effects)

    def retry(self, run_id: str, note: StepRow) -> Awaitable[Verdict]:
        return self._move(run_id, requests.retry, run_id, note)

    def served(self, workflows: Sequence[str]) -> Awaitable[Sequence[str]]:
        return self._read(reads.served, workflows)

    def next_alarm(self) -> Awaitable[int | None]:
        return self._read(cells.next_alarm)

    def set_recoveries(self, lease: Lease, recoveries: int) -> Awaitable[Signal]:
        return self._move(lease.id, worker.set_recoveries, lease, recoveries)

    def take_event(self, lease: Lease, wait: StepRow, event_type: str) -> Awaitable[tuple[Signal, StepRow]]:
        return self._move(lease.id, worker.take_event, lease, wait, event_type)

    def skip_event(self, lease: Lease, event_type: str, event_id: str, line: str) -> Awaitable[Signal]:
        return self._move(lease.id, worker.skip_event, lease, event_type, event_id, line)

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
        return self._move(lease.id, worker.park, lease, state, wake_at, event_types, holds, build, cause)

    def begin_ending(self, lease: Lease, ending: str) -> Awaitable[str | None]:
        return self._move(lease.id, worker.begin_ending, lease, ending)

    def continue_run(self, lease: Lease, envelope: str, held: Sequence[EventRow]) -> Awaitable[Signal]:
        return self._move(lease.id, worker.continue_run, lease, envelope, held)

    def cursors(self) -> Awaitable[Mapping[str, int]]:
        return self._read(upkeep.cursors)

    def advance_cursor(self, key: str, expected: int | None, to: int, runs: Sequence[NewRun]) -> Awaitable[int | None]:
        return self._write(f"cursor {key}", upkeep.advance_cursor, key, expected, to, runs)

    def sweep(self, swept: Sequence[str], limit: int) -> Awaitable[Sequence[str]]:
        return self._write("prune", upkeep.sweep, swept, limit)
