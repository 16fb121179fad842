"""The sandbox is a client, so whatever takes a client can be given one."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Coroutine, Iterable
from datetime import datetime
from typing import Any, Self, TypeAlias, TypeVar, Unpack, overload

from flarestep.client._async_client import AsyncClient, DispatchOptions, Target
from flarestep.client._async_run import AsyncRun
from flarestep.client._joining import Tether
from flarestep.client._sync import Client, Run
from flarestep.core.define._registry import Registry
from flarestep.core.define._workflow import Workflow
from flarestep.core.model._envelope import Envelope
from flarestep.core.model._status import RunFailedError, StepBlockedError
from flarestep.core.replay._current import Phase
from flarestep.core.values._durations import Duration, from_epoch_millis
from flarestep.core.values._errors import InvalidInputError, WorkflowError
from flarestep.histories._report import Report
from flarestep.histories._snapshots import Snapshot, read_snapshots
from flarestep.histories._verdicts import check, for_each
from flarestep.testing._errors import SandboxError
from flarestep.testing._steps import Steps
from flarestep.testing.driver._driver import Driver, SandboxAdapter, SandboxOptions
from flarestep.testing.driver._mocks import StepMock
from flarestep.testing.driver._world import variables_of_caller
from flarestep.testing.fake._clock import read_advance
from flarestep.testing.trials._crash_everywhere import CrashReport, crash_everywhere
from flarestep.testing.trials._deploy_everywhere import DeployOptions, DeployReport, deploy_everywhere
from flarestep.testing.trials._reruns import TrialOptions

P = TypeVar("P")
R = TypeVar("R")
T = TypeVar("T")
Code: TypeAlias = Workflow[Any, Any] | Registry | list[Workflow[Any, Any]]

_OUR_FRAME = re.compile(r'^  File ".*[/\\](flarestep[/\\](core|testing)|concurrent)[/\\].*\n(    .*\n)*', re.MULTILINE)


class _Controls:
    """What needs no event loop."""

    _driver: Driver

    @property
    def env(self) -> Any:
        """What workflows get as `ctx.env`. By default it is a namespace on which a test can set attributes."""
        return self._driver.env

    def now(self) -> datetime:
        return from_epoch_millis(self._driver.store.time)

    def register(self, *workflows: Workflow[Any, Any] | Registry) -> None:
        """Deploy workflows. Each takes the place of any other of its name, for the runs under way too.

        A `Registry` also brings its `on_failure` and `on_blocked`.
        """
        for each in workflows:
            if isinstance(each, Registry) and each.alerts is not None:
                self._driver.alerts = {"on_failure": each.on_failure, "on_blocked": each.on_blocked}
        self._driver.register(_flatten(workflows))

    def mock(self, step: str, *outcomes: Any, phase: Phase = "step", optional: bool = False) -> StepMock:
        """Give each attempt of a step the next outcome, and later attempts the last.

        An exception is raised, a function is called with the step's arguments, and anything else is the result.
        """
        return self._driver.watcher.mocks.add(StepMock(step, outcomes, phase, optional))

    def let_time_out(self, wait: str, *others: str) -> None:
        """Let `result()` move the clock past the timeout of these waits, given by event type or by name."""
        self._driver.dead_ends.may_time_out.update([wait, *others])

    def verify(self, error: BaseException | None = None) -> None:
        """Raise if a mock was never used. If the test is failing with `error`, add to that what may explain it."""
        __tracebackhide__ = True
        complaint = self._driver.watcher.mocks.complaint()
        if error is None:
            if complaint is not None:
                raise SandboxError(complaint)
            return
        status = error.status if isinstance(error, RunFailedError | StepBlockedError) else None
        causes = [] if status is None else [status.error, *status.holds]
        tracebacks = [_OUR_FRAME.sub("", cause.traceback).rstrip() for cause in causes if cause is not None]
        for note in filter(None, [*tracebacks, complaint]):
            if note not in getattr(error, "__notes__", ()):
                error.add_note(note)


class AsyncSandbox(_Controls, AsyncClient):
    """A fresh store, a worker and a virtual clock. Workflows run on the caller's event loop, while it awaits."""

    def __init__(self, **options: Unpack[SandboxOptions]) -> None:
        self._driver = Driver(**options)
        super().__init__(SandboxAdapter(self._driver))

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, _type: object = None, error: Any = None, *_: object) -> None:
        await self.aclose()
        self.verify(error)

    def _envelope(self, workflow: Target, payload: Any, options: Any) -> Envelope:
        self._driver.adopt(workflow)
        return super()._envelope(workflow, payload, options)

    @overload
    async def run(self, workflow: Workflow[P, R], payload: P = ..., **options: Unpack[DispatchOptions]) -> R: ...
    @overload
    async def run(self, workflow: str, payload: Any = None, **options: Unpack[DispatchOptions]) -> Any: ...
    async def run(self, workflow: Any, payload: Any = None, **options: Unpack[DispatchOptions]) -> Any:
        """Dispatch a run and return its result."""
        return await (await self.dispatch(workflow, payload, **options)).result()

    async def advance(self, duration: Duration) -> None:
        """Move the clock on. Sleeps, retries, timeouts and schedules on the way take their course, in order."""
        await self._driver.advance_to(self._driver.store.time + read_advance(duration))

    async def start_cron(self, *workflows: Workflow[Any, Any] | Registry) -> None:
        """From now on, fire these workflows' schedules as the clock moves."""
        if not (scheduled := [workflow for workflow in _flatten(workflows) if workflow.crons]):
            raise InvalidInputError("start_cron got no workflow with a schedule. Pass one that has cron=.")
        for workflow in scheduled:
            self._driver.adopt(workflow)
        self._driver.schedule(scheduled)
        await self._driver.settle()

    async def steps(self, run: AsyncRun[Any]) -> Steps:
        return Steps(await run.history())

    def crash_everywhere(
        self, workflow: Target, payload: Any = None, **options: Unpack[TrialOptions]
    ) -> Coroutine[Any, Any, CrashReport]:
        """Rerun a workflow with a crash before, inside and after every step. Raises `SandboxError` at any harm."""
        return crash_everywhere(self._driver, workflow, payload, variables_of_caller(), options)

    def deploy_everywhere(
        self, old: Code, new: Code, payload: Any = None, **options: Unpack[DeployOptions]
    ) -> Coroutine[Any, Any, DeployReport]:
        """Rerun a workflow with a deploy at each place where it can rest. Raises `SandboxError` at any harm.

        Of several old workflows, the first is dispatched.
        """
        versions = _flatten([old]), _flatten([new])
        return deploy_everywhere(self._driver, *versions, payload, variables_of_caller(), options)

    async def replay(self, file: str | os.PathLike[str], *workflows: Code) -> int:
        """Check workflows, or else the registered ones, against the histories that `flarestep replay --save` wrote.

        Returns the number of runs. Raises `SandboxError` if one would block, or cannot be checked.
        """
        registry, report = Registry(_flatten(workflows)) if workflows else self._driver.registry, Report()

        async def visit(snapshot: Snapshot) -> None:
            report.add(await check(snapshot, registry, self.env))

        await for_each(read_snapshots(file), visit)
        if report.causes:
            causes = ["\n  ".join([f"- {heading}.", *details]) for heading, details in report.paragraphs()]
            raise SandboxError("\n".join([f"The code does not fit the histories in {file}.", *causes, report.summary]))
        return report.counts.total()


class Sandbox(_Controls, Client):
    """`AsyncSandbox` for tests that block. Workflows run on a thread of its own, during the test's calls."""

    def __init__(self, **options: Unpack[SandboxOptions]) -> None:
        self._async = AsyncSandbox(**options)
        self._driver = self._async._driver
        super().__init__(self._async.adapter)

    def _start(self) -> None:
        sandbox = self._async
        self._open = lambda: sandbox  # type: ignore[assignment]
        super()._start()

    def __exit__(self, _type: object = None, error: Any = None, *_: object) -> None:
        self.close()
        self.verify(error)

    def _call(self, request: Callable[[AsyncClient], Coroutine[Any, Any, T]], tether: Tether | None = None) -> T:
        __tracebackhide__ = True
        try:
            return super()._call(request, tether)
        except (SandboxError, WorkflowError) as error:
            raise error.with_traceback(None) from None  # the frames between the two threads would bury the message

    @overload
    def run(self, workflow: Workflow[P, R], payload: P = ..., **options: Unpack[DispatchOptions]) -> R: ...
    @overload
    def run(self, workflow: str, payload: Any = None, **options: Unpack[DispatchOptions]) -> Any: ...
    def run(self, workflow: Any, payload: Any = None, **options: Unpack[DispatchOptions]) -> Any:
        __tracebackhide__ = True
        return self._call(lambda _: self._async.run(workflow, payload, **options))

    def advance(self, duration: Duration) -> None:
        self._call(lambda _: self._async.advance(duration))

    def start_cron(self, *workflows: Workflow[Any, Any] | Registry) -> None:
        self._call(lambda _: self._async.start_cron(*workflows))

    def steps(self, run: Run[Any]) -> Steps:
        return Steps(run.history())

    def crash_everywhere(self, workflow: Target, payload: Any = None, **options: Unpack[TrialOptions]) -> CrashReport:
        __tracebackhide__ = True
        variables = variables_of_caller()
        return self._call(lambda _: crash_everywhere(self._driver, workflow, payload, variables, options))

    def deploy_everywhere(
        self, old: Code, new: Code, payload: Any = None, **options: Unpack[DeployOptions]
    ) -> DeployReport:
        __tracebackhide__ = True
        variables, versions = variables_of_caller(), (_flatten([old]), _flatten([new]))
        return self._call(lambda _: deploy_everywhere(self._driver, *versions, payload, variables, options))

    def replay(self, file: str | os.PathLike[str], *workflows: Code) -> int:
        __tracebackhide__ = True
        return self._call(lambda _: self._async.replay(file, *workflows))


def _flatten(targets: Iterable[Code]) -> list[Workflow[Any, Any]]:
    return list(Registry(w for each in targets for w in (each if isinstance(each, Registry | list) else [each])))
