"""The real SQLite store, in memory, on a clock that moves only when the sandbox moves it."""

import asyncio
from collections import Counter
from collections.abc import Awaitable, Callable, Sequence
from typing import Any, NamedTuple

from flarestep.core.model._envelope import RunAddress
from flarestep.core.model._status import State
from flarestep.core.values._errors import NotFoundError
from flarestep.core.values._json import dumps
from flarestep.runtime._rows import EventRow, Lease, LeasedRun, LeasedRuns, NewRun, Progress, Signal, StepRow
from flarestep.runtime.stores.sql._rows import Transaction
from flarestep.runtime.stores.sql.sqlite._store import SQLiteStore

_DUE_AT = (
    "SELECT workflow, id FROM flarestep_runs INDEXED BY flarestep_runs_by_due"
    " WHERE namespace = ? AND workflow IN (SELECT value FROM json_each(?)) AND due = ?"
)
_HELD = "SELECT 1 FROM flarestep_runs WHERE namespace = ? AND id = ? AND epoch = ? AND state = 'running'"
_WAITING_STEPS = (
    "SELECT key, wake_at FROM flarestep_steps"
    f" WHERE run = (SELECT seq FROM flarestep_runs WHERE namespace = ? AND id = ?) AND progress = {Progress.WAITING:d}"
)


class WaitingStep(NamedTuple):
    kind: str
    name: str
    wake_at: int | None


def _select(db: Transaction, query: str, *values: object) -> list[Any]:
    return db.execute(query, (db.namespace, *values)).fetchall()


class SandboxStore(SQLiteStore):
    def __init__(self, start_millis: int) -> None:
        self.time = start_millis
        super().__init__(clock=lambda: self.time)
        self.parents: dict[str, str | None] = {}
        self.dispatched_workflows: set[str] = set()
        self.sleeps: Counter[str] = Counter()
        self.crashed: set[str] = set()
        """Runs whose worker has died, and which no other has taken up yet."""
        self.spared_from_crashes = asyncio.Lock()
        self.always_replay = False
        self.after_step: Callable[[str, str], Awaitable[None]] | None = None
        """Gets the run's id and the row's key once an outcome is stored."""
        self._leases: dict[str, Lease] = {}
        self._replays_wanted: dict[str, int] = {}
        self._replays_made: Counter[str] = Counter()

    def replay_at_end(self, run_id: str, times: int) -> None:
        """Have the run replayed so often before it completes."""
        self._replays_wanted[run_id] = max(times, self._replays_wanted.get(run_id, 0))

    def descends_from(self, run_id: str | None, ancestor: str) -> bool:
        while run_id is not None and run_id != ancestor:
            run_id = self.parents.get(run_id)
        return run_id is not None

    async def runs_due_at(self, workflows: Sequence[str], due: int) -> list[RunAddress]:
        return [RunAddress(*row) for row in await self._read(_select, _DUE_AT, dumps(workflows), due)]

    async def waiting_steps(self, run_id: str) -> list[WaitingStep]:
        rows = await self._read(_select, _WAITING_STEPS, run_id)
        return [WaitingStep._make((*key.split(":", 1), wake_at)) for key, wake_at in rows]

    async def crash(self, run_id: str) -> None:
        """Take the lease away, so that fencing drops all that its holder goes on to write."""
        async with self.spared_from_crashes:
            self.crashed.add(run_id)
            # Due a moment on, which the clock reaches only after the old holder has stopped.
            await self.park(self._leases[run_id], State.QUEUED, self.time + 1, (), ())

    async def holds(self, lease: Lease) -> bool:
        return bool(await self._read(_select, _HELD, *lease))

    def create(self, runs: Sequence[NewRun]) -> Awaitable[Sequence[bool]]:
        self._note_dispatched(runs)
        return super().create(runs)

    def send_or_start(self, run: NewRun, event_type: str, event_id: str, data: str) -> Awaitable[bool]:
        self._note_dispatched([run])
        return super().send_or_start(run, event_type, event_id, data)

    def _note_dispatched(self, runs: Sequence[NewRun]) -> None:
        self.parents.update({run.id: run.parent_id for run in runs if run.id not in self.parents})
        self.dispatched_workflows.update(run.workflow for run in runs)

    async def lease_due(self, *args: Any, **options: Any) -> LeasedRuns:
        leased = await super().lease_due(*args, **options)
        self._note_leases(leased.runs)
        return leased

    async def lease_blocked(self, *args: Any, **options: Any) -> Sequence[LeasedRun]:
        self._note_leases(runs := await super().lease_blocked(*args, **options))
        return runs

    def _note_leases(self, runs: Sequence[LeasedRun]) -> None:
        for lease, *_ in runs:
            self._leases[lease.id] = lease
            self.crashed.discard(lease.id)

    async def record(self, lease: Lease, step: StepRow) -> Signal:
        return await self.after_record(lease, step, await super().record(lease, step))

    async def after_record(self, lease: Lease, step: StepRow, signal: Signal) -> Signal:
        if step.progress is not Progress.DONE or signal is Signal.LOST:
            return signal
        self.sleeps[lease.id] += step.key.startswith("sleep:")
        if self.after_step is not None:
            await self.after_step(lease.id, step.key)
        if lease.id in self.crashed:
            return Signal.LOST
        # A pause that nobody asked for lets the steps under way end, parks the run, and wakes it at once.
        return max(signal, Signal.PAUSE) if self.always_replay and not step.key.startswith("undo:") else signal

    async def finish(
        self,
        lease: Lease,
        state: State,
        output: str | None,
        error: str | None,
        retention: int = 0,
        held: Sequence[EventRow] = (),
        cause: str | None = None,
        runs: Sequence[NewRun] = (),
    ) -> Signal:
        if state is State.COMPLETE and await self._replays_first(lease):
            return Signal.LOST
        self._note_dispatched(runs)
        return await super().finish(lease, state, output, error, retention, held, cause, runs)

    async def continue_run(self, lease: Lease, envelope: str, held: Sequence[EventRow]) -> Signal:
        if await self._replays_first(lease):
            return Signal.LOST
        if (signal := await super().continue_run(lease, envelope, held)) is Signal.GO:
            self._replays_made.pop(lease.id, None)
            self._replays_wanted.pop(lease.id, None)
        return signal

    async def _replays_first(self, lease: Lease) -> bool:
        if is_owed := self._replays_made[lease.id] < self._replays_wanted.get(lease.id, self.always_replay):
            self._replays_made[lease.id] += 1
            await self.park(lease, State.QUEUED, None, (), ())
        return is_owed


class MemoryBlobs:
    def __init__(self) -> None:
        self._texts: dict[str, str] = {}

    async def put(self, key: str, text: str) -> None:
        self._texts[key] = text

    async def get(self, key: str) -> str:
        if key not in self._texts:
            raise NotFoundError(f"The sandbox has no blob {key}. Pass on only references that its own runs made")
        return self._texts[key]

    async def delete_run(self, instance_id: str) -> None:
        self._texts = {key: text for key, text in self._texts.items() if not key.startswith(f"{instance_id}/")}
