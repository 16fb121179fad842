"""Tells when moving the clock on would only hide that a test has left something out."""

from collections.abc import Collection

from flarestep.core.model._envelope import RunAddress
from flarestep.core.model._keys import Role, StepKey
from flarestep.core.model._status import RunFilter, State
from flarestep.core.ports import Adapter
from flarestep.runtime._rows import RunRow
from flarestep.testing._errors import SandboxError
from flarestep.testing._step_names import is_named
from flarestep.testing.driver._store import SandboxStore, WaitingStep
from flarestep.testing.driver._watch import Watcher

MAX_SLEEPS = 1024
_ALL = 1_000_000


def _awaits_a_child(step: WaitingStep) -> bool:
    return step.kind == "wait" and StepKey.parse(step.name).role == Role.CALL


class DeadEnds:
    """It looks before each move of the clock, so it reads only the runs that are stalled or about to wake."""

    def __init__(self, store: SandboxStore, adapter: Adapter, watcher: Watcher, served: Collection[str]) -> None:
        """`served` stays up to date with the names of the sandbox's workflows."""
        self._store, self._adapter, self._watcher, self._served = store, adapter, watcher, served
        self.may_time_out: set[str] = set()
        self.how_to_send = "Send it with run.send_event({!r}, ...)"

    async def check(self, awaited: RunAddress, due: int | None) -> None:
        """Raise unless moving to `due` may bring the awaited run, with its children, nearer its end."""
        stalled = {row.id: row for row in await self._stalled(awaited)}
        if stalled and (awaited.instance_id in stalled or await self._others_only_await_children(awaited, stalled)):
            raise SandboxError(await self._explain(stalled.get(awaited.instance_id) or next(iter(stalled.values()))))
        if due is None:
            raise SandboxError(f"Nothing in the sandbox can wake {awaited}. Look at its history.")
        for run in await self._store.runs_due_at(list(self._served), due):
            if run.instance_id not in stalled and self._store.descends_from(run.instance_id, awaited.instance_id):
                await self._check_wake(run, due)

    async def _family(self, awaited: RunAddress, *states: State, workflow: str | None = None) -> list[RunRow]:
        pages = [await self._store.list_runs(RunFilter(workflow=workflow, state=s), _ALL, None) for s in states]
        return [row for rows, _ in pages for row in rows if self._store.descends_from(row.id, awaited.instance_id)]

    async def _stalled(self, awaited: RunAddress) -> list[RunRow]:
        rows = []
        for unknown in sorted(self._store.dispatched_workflows.difference(self._served)):
            rows += await self._family(awaited, State.SCHEDULED, State.QUEUED, workflow=unknown)
        return rows + await self._family(awaited, State.PAUSED, State.BLOCKED)

    async def _others_only_await_children(self, awaited: RunAddress, stalled: Collection[str]) -> bool:
        for row in await self._family(awaited, State.WAITING, State.SCHEDULED, State.QUEUED):
            if row.id in stalled:
                continue
            steps = await self._store.waiting_steps(row.id)
            if row.state is not State.WAITING or not all(map(_awaits_a_child, steps)):
                return False
        return True

    async def _explain(self, row: RunRow) -> str:
        run = RunAddress(row.workflow, row.id)
        if row.state is State.BLOCKED:
            return str((await self._adapter.status(run)).to_error())
        if row.state is State.PAUSED:
            return f"The {run} is paused, so there will be no result. Call resume() on it first."
        return (
            f'The {run} cannot start: the sandbox knows "{row.workflow}" only by name. Pass it to sandbox.register().'
        )

    async def _check_wake(self, run: RunAddress, due: int) -> None:
        if self._store.sleeps[run.instance_id] >= MAX_SLEEPS:
            raise SandboxError(
                f"The {run} has slept {MAX_SLEEPS:,} times, and may never end. Move the clock with sandbox.advance()."
            )
        if not (waits := self._watcher.notes[run.instance_id].waits):
            return
        for step in await self._store.waiting_steps(run.instance_id):
            key, role = (stored := StepKey.parse(step.name)).path, stored.role
            is_deadline = key in waits and (role == Role.TIMER or (step.kind == "wait" and role in (None, Role.NEXT)))
            if not is_deadline or step.wake_at != due:
                continue
            if not any(name == waits[key] or is_named(key, name) for name in self.may_time_out):
                raise SandboxError(
                    f'The {run} waits at "{key}" for an event of type "{waits[key]}" that the test has not sent. '
                    f"{self.how_to_send.format(waits[key])}, or call sandbox.let_time_out({waits[key]!r})."
                )
