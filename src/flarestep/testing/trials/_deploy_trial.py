"""One rerun of a workflow whose code is swapped on the way, and swapped back if that blocks it."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Sequence
from typing import Any, Literal, NamedTuple

from flarestep.core.define._workflow import Workflow
from flarestep.core.model._answers import Done
from flarestep.core.model._envelope import RunAddress
from flarestep.core.model._holds import Hold
from flarestep.core.model._keys import Role, StepKey
from flarestep.core.ports import Event
from flarestep.core.replay._current import CurrentStep
from flarestep.core.replay._interceptor import Invocation
from flarestep.core.values._fingerprint import digest_arguments
from flarestep.histories._verdicts import reason_of
from flarestep.testing._errors import SandboxError
from flarestep.testing.driver._driver import Driver
from flarestep.testing.driver._watch import Declaration
from flarestep.testing.driver._world import View, describe_change
from flarestep.testing.trials._firings import Firing, name_of_function
from flarestep.testing.trials._trial import Trial

_CHILDREN = (Role.CALL, Role.DISPATCH, Role.BATCH)


class RestPoint(NamedTuple):
    """`after`: an outcome is stored, and the worker hands the run back. `in`: the run sleeps, waits or backs off."""

    moment: Literal["before", "after", "in"]
    workflow: str = ""
    kind: str = ""
    step: str = ""
    run: int = 1
    """Which run of that workflow."""

    def __str__(self) -> str:
        if self == START:
            return "before the run starts"
        which = f" (run {self.run})" if self.run > 1 else ""
        return f'{self.moment} {self.kind} "{self.step}" of "{self.workflow}"{which}'


START = RestPoint("before")


class DeployTrial(Trial):
    def __init__(
        self,
        driver: Driver,
        look: Callable[[], View],
        old: Sequence[Workflow[Any, Any]],
        new: Sequence[Workflow[Any, Any]],
        plan: RestPoint | None,
    ) -> None:
        super().__init__(driver, look)
        driver.register(old)
        self._new, self._plan = new, plan
        self._replaced: list[Workflow[Any, Any]] = []
        self._events: list[tuple[str, Event]] = []
        self.points: dict[RestPoint, None] = {}
        """Every point that the runs passed."""
        self._fired: list[tuple[str, Firing]] = []
        self.has_deployed = False
        self.block: tuple[str, Hold] | None = None
        """The workflow that the deploy blocked, and how. The old code has been deployed again since."""

    @property
    def firings(self) -> list[Firing]:
        notes = self.driver.watcher.notes
        return [each._replace(has_lost=each.step.startswith(tuple(notes[run].losers))) for run, each in self._fired]

    async def begin(self, run: RunAddress, events: Sequence[tuple[str, Event]]) -> None:
        """An event is held back until the run waits for it, or there would be no deploy during that wait."""
        self._run, self._events = run, list(events)
        self._pass(START)

    def _pass(self, point: RestPoint) -> bool:
        """Whether the deploy is made here."""
        self.points[point] = None
        if self.has_deployed or point != self._plan:
            return False
        self.has_deployed, self._replaced = True, list(self.driver.workflows.values())
        self.driver.register(self._new)
        return True

    def _point(self, moment: Literal["after", "in"], run: RunAddress, kind: str, step: str) -> RestPoint:
        return RestPoint(moment, run.workflow, kind, step, self._number_of(run))

    async def _after_step(self, run_id: str, key: str) -> None:
        kind, _, name = key.partition(":")
        envelope = self.driver.watcher.notes[run_id].execution
        # The store reads this next, and so has this one run handed back to the worker with the new code.
        self.driver.store.always_replay = (
            envelope is not None and kind != "undo" and self._pass(self._point("after", envelope.address, kind, name))
        )

    async def intervene(self) -> bool:
        return await self._roll_back() or await self._pass_waits() or await self._send_event()

    async def _roll_back(self) -> bool:
        blocks = [(run.workflow, hold) for run in await self._blocked_runs() for hold in run.holds if hold.awaits_code]
        if not (blocks and self.has_deployed):
            return False
        workflow, hold = blocks[0]
        if self.block is not None:
            raise SandboxError(
                f'Stuck run: "{workflow}" was blocked at "{self.block[1].step}", and after a rollback it is blocked at '
                f'"{hold.step}". {reason_of(hold)} Neither version can finish it. Put the whole change '
                "under ctx.patched."
            )
        self.block = workflow, hold
        self.driver.register(self._replaced)
        return True

    async def _pass_waits(self) -> bool:
        points = [
            self._point("in", notes.execution.address, kind, name)
            for run_id, notes in list(self.driver.watcher.notes.items())
            if notes.execution is not None
            for kind, name, _ in await self.driver.store.waiting_steps(run_id)
            if StepKey.parse(name).role != Role.CALL  # its child rests too
        ]
        return any(map(self._pass, points))

    async def _send_event(self) -> bool:
        awaited = self.driver.watcher.notes[self._run.instance_id].waits.values()
        if (due := next((each for each in self._events if each[0] in awaited), None)) is None:
            return False
        if (await self.driver.client.adapter.status(self._run)).state.finished:
            return False
        self._events.remove(due)
        await self.driver.client.adapter.send_event(self._run, *due)
        return True

    async def around_attempt(
        self, step: CurrentStep, invocation: Invocation, proceed: Callable[[Invocation], Awaitable[Any]]
    ) -> Any:
        key, envelope = StepKey.parse(step.name), step.envelope
        if key.role in _CHILDREN:
            result = await proceed(invocation)
            self._fired.append((envelope.id, Firing(envelope.name, key.path, is_child=True)))
            return result
        declared = self.driver.watcher.notes[envelope.id].steps.get(key.path, Declaration())
        if key.role is not None or declared.polls:
            return await proceed(invocation)
        is_undo = step.phase == "undo"
        arguments = digest_arguments(declared.fn, invocation.args[is_undo:], env=self.driver.env, thorough=True)
        async with self._turn:
            before = None if declared.side_effect or declared.has_undo or declared.is_transaction else self._look()
            result = await proceed(invocation)
            has_fired = before is None or describe_change(before, self._look()) is not None
        if has_fired and (step.phase != "recover" or isinstance(result, Done)):
            firing = Firing(envelope.name, key.path, name_of_function(declared.fn), arguments, is_undo)
            self._fired.append((envelope.id, firing))
        return result
