"""One rerun of a workflow with planned crashes. The trial knows what each body really did, and so can judge."""

from __future__ import annotations

from collections import Counter
from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from typing import Any, Literal, NamedTuple

from flarestep.core.model._answers import Done, NotDone, write_answer
from flarestep.core.model._envelope import RunAddress
from flarestep.core.model._keys import Role, StepKey
from flarestep.core.model._status import RunStatus
from flarestep.core.ports import make_event
from flarestep.core.replay._current import CurrentStep, Phase
from flarestep.core.replay._interceptor import Invocation
from flarestep.core.values._errors import NonRetryableError
from flarestep.testing._step_names import is_named
from flarestep.testing.driver._driver import Driver
from flarestep.testing.driver._watch import Declaration
from flarestep.testing.driver._world import View, describe_change
from flarestep.testing.trials._trial import Trial

_USE_KEY = "pass current_step().idempotency_key to a provider that honours it"


class CrashPoint(NamedTuple):
    """`before`: the body has not begun. `inside`: it has done its work, which is not stored. `after`: it is stored."""

    moment: Literal["before", "inside", "after"]
    workflow: str
    step: str
    phase: Phase = "step"
    run: int = 1
    """Which run of that workflow."""
    execution: int = 1
    generation: int = 1

    @property
    def subject(self) -> str:
        what = "step" if self.phase == "step" else f"the {self.phase} of step"
        return f'{what} "{self.step}" of "{self.workflow}"' + f" in generation {self.generation}" * (
            self.generation > 1
        )

    def __str__(self) -> str:
        return f"{self.moment} {self.subject}"


class _Crashed(Exception):
    """Unwinds the attempt of a worker that is dead. Nothing that it leads to can be written."""


class _Outcome(NamedTuple):
    value: Any
    was_visible: bool


class CrashTrial(Trial):
    def __init__(
        self, driver: Driver, look: Callable[[], View], plan: Sequence[CrashPoint], may_repeat: Sequence[str]
    ) -> None:
        super().__init__(driver, look)
        self._to_come, self._may_repeat = list(plan), may_repeat
        self.crashes: list[CrashPoint] = []
        self.points: list[CrashPoint] = []
        """Every point that the runs passed."""
        self.effects: dict[str, None] = {}
        self.blocked: dict[str, None] = {}
        self._executions: Counter[tuple[str, str, Phase]] = Counter()
        self._returned: dict[tuple[str, str, Phase], _Outcome] = {}
        self._may_have_happened: set[tuple[str, str]] = set()

    def _point(self, run: RunAddress, step: str, phase: Phase, execution: int) -> CrashPoint:
        generation = self.driver.watcher.notes[run.instance_id].generation
        return CrashPoint("before", run.workflow, step, phase, self._number_of(run), execution, generation)

    def _life_of(self, run_id: str) -> str:
        """A step of the same name in another generation is another step."""
        return f"{run_id} {self.driver.watcher.notes[run_id].generation}"

    async def _pass(self, run_id: str, point: CrashPoint) -> bool:
        """Whether the run's worker lives on."""
        store = self.driver.store
        if run_id not in store.crashed:
            self.points.append(point)
            if self._to_come[:1] == [point]:
                self.crashes.append(self._to_come.pop(0))
                await store.crash(run_id)
        return run_id not in store.crashed

    async def _after_step(self, run_id: str, key: str) -> None:
        kind, _, name = key.partition(":")
        is_recover = (stored := StepKey.parse(name)).has(Role.RECOVER)
        phase: Phase = "undo" if kind == "undo" else "recover" if is_recover else "step"
        envelope = self.driver.watcher.notes[run_id].execution
        if envelope is not None:
            async with self._turn:
                point = self._point(
                    envelope.address, stored.before(Role.RECOVER).text if is_recover else name, phase, 1
                )
                await self._pass(run_id, point._replace(moment="after"))

    async def around_attempt(
        self, step: CurrentStep, invocation: Invocation, proceed: Callable[[Invocation], Awaitable[Any]]
    ) -> Any:
        run_id, body = step.envelope.id, partial(proceed, invocation)
        async with self._turn:
            if run_id in self.driver.store.crashed:
                raise _Crashed
            if self.driver.watcher.mocks.find(step) is not None:
                self._may_have_happened.add((self._life_of(run_id), step.name))
                return await body()
            self._executions[site := (self._life_of(run_id), step.name, step.phase)] += 1
            point = self._point(step.envelope.address, step.name, step.phase, self._executions[site])
            if not await self._pass(run_id, point):
                raise _Crashed
            try:
                result = await self._execute(run_id, point, body)
            except Exception:
                await self._pass(run_id, point._replace(moment="inside"))
                raise
            if not await self._pass(run_id, point._replace(moment="inside")):
                raise _Crashed
            return result

    async def _execute(self, run_id: str, point: CrashPoint, body: Callable[[], Awaitable[Any]]) -> Any:
        key = StepKey.parse(point.step)
        declared = self.driver.watcher.notes[run_id].steps.get(key.path, Declaration())
        if key.role is not None or declared.polls:
            return await body()
        if point.phase == "recover":
            return self._judge_answer(run_id, point, await body())
        site = (self._life_of(run_id), point.step, point.phase)
        earlier = self._returned.get(site)
        # A look costs a walk over the test's objects, and most steps of most trials are never repeated.
        looks = earlier is not None or declared.side_effect or not (self.crashes or self._to_come)
        before = self._look() if looks else None
        change = None
        try:
            try:
                result = await body()
            finally:
                change = None if before is None else describe_change(before, self._look())
                if earlier is not None:
                    self._judge_repeat(point, declared, earlier, change)
        except NonRetryableError:
            raise
        except Exception:
            self._may_have_happened.add((self._life_of(run_id), point.step))
            raise
        self._may_have_happened.add((self._life_of(run_id), point.step))
        self._returned[site] = _Outcome(result, change is not None)
        if change is not None or declared.is_transaction:
            self.effects[point.step] = None
        return result

    def _judge_repeat(self, point: CrashPoint, declared: Declaration, earlier: _Outcome, change: str | None) -> None:
        if any(is_named(point.step, name) for name in self._may_repeat):
            return
        waiver = f"If that is harmless, pass may_repeat=[{StepKey.parse(point.step).name!r}]."
        if point.phase == "step" and declared.side_effect:
            # A repeat that visibly did nothing, where the first firing visibly did something, was deduplicated.
            if change is not None or not earlier.was_visible:
                self._find(
                    f"Repeated effect: {point.subject} had done its work, but its recover said NotDone, so it ran "
                    f"again{f' and {change}' if change else ''}. Have recover look the effect up by the key that the "
                    f"step gave the provider, and return Done(result). {waiver}"
                )
        elif change is not None:
            fix = (
                "A transaction takes back only what goes through its connection, so move the rest to a step of its own"
                if declared.is_transaction
                else f"An undo can run twice, so {_USE_KEY}, or check first whether it is done"
                if point.phase == "undo"
                else f"Add side_effect=True, with a recover= that looks the effect up, or {_USE_KEY}"
            )
            self._find(f"Repeated effect: {point.subject} ran twice, and the second time {change}. {fix}. {waiver}")

    def _judge_answer(self, run_id: str, point: CrashPoint, answer: Any) -> Any:
        if isinstance(answer, Done) and (self._life_of(run_id), point.step) not in self._may_have_happened:
            self._find(
                f"Lost effect: {point.subject} said Done, but the step had not taken effect and now never will. "
                "Have it return NotDone() unless the provider has this very effect. If what it found is left over "
                "from an earlier rerun, clear that with reset=."
            )
        return answer

    async def intervene(self) -> bool:
        return any([await self._resolve(status) for status in await self._blocked_runs()])

    async def _resolve(self, status: RunStatus) -> bool:
        """Act as an operator who knows the truth. False if the run is held up by something that a crash cannot do."""
        run = RunAddress(status.workflow, status.instance_id)
        holds = [hold for hold in status.holds if hold.state == "unresolved"] if self.crashes else []
        for hold in holds:
            self.blocked[hold.step] = None
            if self.driver.watcher.notes[run.instance_id].steps.get(hold.step, Declaration()).has_recover:
                steps = (await self.driver.client.adapter.history(run)).steps
                asking = StepKey.parse(hold.step).plus(Role.RECOVER).text
                error = next((s.error for s in reversed(steps) if s.name.startswith(asking)), None)
                self._find(
                    f'Blocked run: the recover of step "{hold.step}" of "{run.workflow}" gave no answer'
                    f"{f' ({error.type}: {error.message})' if error else ''}. Have it return Done(result) or NotDone()."
                )
            outcome = self._returned.get((self._life_of(run.instance_id), hold.step, "step"))
            answer = NotDone() if outcome is None else Done(outcome.value)
            await self.driver.client.adapter.send_event(run, hold.event_type, make_event(write_answer(answer)))
        return bool(holds)
