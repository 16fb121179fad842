"""The real worker, driven by hand: it works until nothing can move, and then the clock jumps."""

from __future__ import annotations

import asyncio
import os
from collections.abc import Awaitable, Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any, TypedDict, Unpack, cast

from flarestep.client._async_client import AsyncClient
from flarestep.client._finding import check_option_names
from flarestep.client._streams import Page, read_page
from flarestep.core._execution import Execution
from flarestep.core.define._registry import Registry
from flarestep.core.define._workflow import Workflow
from flarestep.core.model._envelope import Envelope, RunAddress
from flarestep.core.model._status import History, RunFilter, RunPage, RunStatus, StepWindow
from flarestep.core.model.finding._overview import Counts, Overview
from flarestep.core.ports import Action, Adapter, Engine, Event, Finder, Joiner, Pager, Starter
from flarestep.core.replay._current import CURRENT
from flarestep.core.replay._scope import Scope
from flarestep.core.replay._services import Services
from flarestep.core.replay.tasks._tasks import Tasks
from flarestep.core.sharing._cell import Request
from flarestep.core.values._durations import Time, to_epoch_millis, wall_clock
from flarestep.core.values._errors import InvalidInputError, NonRetryableError, WorkflowError
from flarestep.runtime._adapter import StoreAdapter
from flarestep.runtime._open import open_store
from flarestep.runtime._rows import DEFAULT_RETENTION
from flarestep.runtime.execution._deployment import Deployment
from flarestep.runtime.execution._worker import Worker
from flarestep.runtime.process._threads import Threads
from flarestep.runtime.scheduling._scheduler import Scheduler
from flarestep.testing._errors import SandboxError
from flarestep.testing._step_limit import LimitedEngine, check_max_steps
from flarestep.testing.driver._database import SandboxDatabase
from flarestep.testing.driver._dead_ends import DeadEnds
from flarestep.testing.driver._store import MemoryBlobs, SandboxStore
from flarestep.testing.driver._watch import Watcher

_CONCURRENCY = 100
_LEASE_MILLIS = 30_000


class SandboxOptions(TypedDict, total=False):
    env: Any
    start: Time | None
    always_replay: bool
    max_steps: int | None
    blobs: bool
    database: str | os.PathLike[str] | None


@dataclass(frozen=True)
class _LimitedDeployment(Deployment):
    max_steps: int
    on_excess: Callable[[str], None]

    def prepare(self, envelope: Envelope, engine: Engine, tasks: Tasks) -> Execution:
        limited = LimitedEngine(engine, max_steps=self.max_steps, on_excess=self.on_excess)
        return super().prepare(envelope, cast(Engine, limited), tasks)


class Driver:
    def __init__(self, **options: Unpack[SandboxOptions]) -> None:
        check_option_names(options, SandboxOptions.__optional_keys__, "sandbox")
        start, env = options.get("start"), options.get("env")
        self._max_steps = check_max_steps(options.get("max_steps"))
        self.env = SimpleNamespace() if env is None else env
        self.options = options | SandboxOptions(env=self.env)
        self.store = SandboxStore(wall_clock() // 1000 * 1000 if start is None else to_epoch_millis(start, "start"))
        self.store.database = self.database = SandboxDatabase(self.store, options.get("database"))
        self.client = AsyncClient(StoreAdapter(open_store(self.store)))
        self.watcher = Watcher(self)
        self.workflows: dict[str, Workflow[Any, Any]] = {}
        self.dead_ends = DeadEnds(self.store, self.client.adapter, self.watcher, self.workflows.keys())
        self.scheduled: dict[str, Workflow[Any, Any]] = {}
        self.alerts: dict[str, Workflow[Any, Any] | None] = {}
        self._registered: set[str] = set()
        self._fault: BaseException | None = None
        self._deploys = 0
        self._turn = asyncio.Lock()
        self._threads = Threads()
        self._blobs = MemoryBlobs() if options.get("blobs") else None
        self._worker = Worker(self.store, self._deployment(), _CONCURRENCY, _LEASE_MILLIS, DEFAULT_RETENTION)
        self._scheduler = Scheduler(self.store, Registry([]))
        if options.get("always_replay"):
            self.store.always_replay = True
            self.check_replays()

    def _deployment(self) -> Deployment:
        alerts = {option: each and self.workflows.get(each.name, each) for option, each in self.alerts.items()}
        self.registry = Registry(self.workflows.values(), **alerts)
        services = Services(
            self.client.adapter,
            self.env,
            self._blobs,
            self._threads.run,
            wakes_runs=True,
            has_database=True,
            build=f"deploy-{self._deploys}",
            interceptor=self.watcher,
        )
        if self._max_steps is None:
            return Deployment(self.registry, services)
        return _LimitedDeployment(self.registry, services, self._max_steps, self._report_excess)

    async def aclose(self) -> None:
        self.halt("The sandbox has been closed.")
        async with self._turn:
            self._worker.dormant.clear()
            self._threads.close()
            await self.client.aclose()
            self.store.close()
            self.database.close()

    def check_replays(self) -> None:
        self.watcher.checks_replays = True
        self._worker.dormant.max_bytes = 0

    @contextmanager
    def guard(self) -> Iterator[None]:
        """Carry what `pytest.fail` and `pytest.skip` raise, which is no `Exception`, out to the test."""
        try:
            yield
        except BaseException as error:
            verdict = next(filter(_is_for_the_test, (error, error.__cause__)), None)
            if verdict is None:
                raise
            self.halt(verdict)
            raise NonRetryableError("The test has ended.") from None

    def register(self, workflows: Iterable[Workflow[Any, Any]]) -> None:
        """A deploy: a workflow takes the place of an earlier one of its name, and blocked runs are tried again."""
        registry = Registry(workflows)
        self._registered.update(registry.names)
        self._serve(registry, is_new_build=True)

    def _serve(self, workflows: Iterable[Workflow[Any, Any]], *, is_new_build: bool) -> None:
        self._deploys += is_new_build
        self.workflows |= {workflow.name: workflow for workflow in workflows}
        self._worker.deploy(self._deployment())

    def adopt(self, workflow: Workflow[Any, Any] | str) -> None:
        """Serve a workflow that is started by its object, unless the test has registered one in its place."""
        if not isinstance(workflow, Workflow) or workflow.name in self._registered:
            return
        if self.workflows.get(workflow.name) is not workflow:
            self._serve(Registry([workflow]), is_new_build=workflow.name in self.workflows)

    def schedule(self, workflows: Sequence[Workflow[Any, Any]]) -> None:
        self.scheduled |= {workflow.name: workflow for workflow in workflows}
        self._scheduler = Scheduler(self.store, Registry(self.scheduled.values()))

    def _report_excess(self, step: str) -> None:
        run = f" of {scope.replay}" if isinstance(scope := CURRENT.get(), Scope) else ""
        self.halt(
            f'Step "{step}"{run} is past max_steps={self._max_steps:,}, so Cloudflare would block the run. A side '
            "effect counts twice. Do more in each step, or hand parts to child runs with ctx.call."
        )

    def halt(self, fault: BaseException | str) -> None:
        if self._fault is None:
            self._fault = SandboxError(fault) if isinstance(fault, str) else fault
        self._worker.stop()

    async def settle(self) -> None:
        """Work until nothing can move without time passing."""
        if CURRENT.get() is None:  # else a step has called the sandbox, and the work is under way
            async with self._turn:
                await self._work()

    async def _work(self) -> None:
        if self._fault is None:
            await self.database.take_in_commits()
            await self._scheduler.tick()
            await self._worker.work(until_idle=True)
        if self._fault is not None:
            raise self._fault

    async def next_due(self) -> int | None:
        runs_due = (await self.store.lease_due(list(self.workflows), 0, 1)).next_due
        times = (runs_due, self._scheduler.next_due(), await self.store.next_alarm())
        return min((due for due in times if due is not None), default=None)

    async def advance_to(self, millis: int, intervene: Callable[[], Awaitable[bool]] | None = None) -> None:
        if CURRENT.get() is not None:
            raise InvalidInputError("A step called advance(), but the clock stands still while steps run. Move it out.")
        async with self._turn:
            while True:
                await self._work()
                if intervene is not None and await intervene():
                    continue
                if (due := await self.next_due()) is None or due > millis:
                    break
                self.store.time = max(due, self.store.time)
            self.store.time = max(millis, self.store.time)

    async def skip_until(
        self, run: RunAddress, is_over: Callable[[RunStatus], bool], intervene: Callable[[], Awaitable[bool]] | None
    ) -> RunStatus:
        """Move the clock from one wake-up to the next. Raises if only the test could help the run on.

        `intervene` is called before each move, and says whether it gave the runs something to do.
        """
        async with self._turn:
            while True:
                await self._work()
                if is_over(status := await self.client.adapter.status(run)):
                    return status
                if intervene is not None and await intervene():
                    continue
                due = await self.next_due()
                await self.dead_ends.check(run, due)
                assert due is not None
                self.store.time = max(due, self.store.time)


def _is_for_the_test(error: BaseException | None) -> bool:
    handled = Exception | asyncio.CancelledError | SystemExit | GeneratorExit | KeyboardInterrupt
    return error is not None and not isinstance(error, handled)


class _SandboxCoordinator:
    """A reader that waits moves the clock, as one that waits for a result does."""

    def __init__(self, driver: Driver) -> None:
        self._driver = driver

    async def ask(self, key: str, request: Request[Any], *, wait_seconds: float = 0, by: Engine | None = None) -> Any:
        driver = self._driver
        deadline = driver.store.time + (round(wait_seconds * 1000) if CURRENT.get() is None else 0)
        await driver.settle()
        while (reply := await driver.store.ask(key, request)) is None and driver.store.time < deadline:
            due = await driver.next_due()
            await driver.advance_to(deadline if due is None else min(due, deadline))
        await driver.settle()
        return reply


class SandboxAdapter:
    """Each call finds the runs at rest, and leaves them so. Waiting for a result moves the clock."""

    def __init__(self, driver: Driver) -> None:
        self._driver, self._real = driver, driver.client.adapter
        self.now = driver.store.now
        self.coordinator = _SandboxCoordinator(driver)

    async def within(self, transaction: object) -> Adapter:
        """The runs are left as they are, since the transaction may hold locks that their steps need."""
        await self._driver.database.take_in_commits()
        return await cast(Joiner, self._real).within(transaction)

    async def create(self, envelopes: Sequence[Envelope]) -> list[bool | WorkflowError]:
        await self._driver.database.take_in_commits()
        created = await self._real.create(envelopes)
        await self._driver.settle()
        return created

    async def status(self, run: RunAddress, wait_seconds: float = 0) -> RunStatus:
        if wait_seconds > 0 and CURRENT.get() is None:
            return await self._driver.skip_until(run, lambda status: status.settled, None)
        await self._driver.settle()
        return await self._real.status(run, wait_seconds)

    async def read_stream(self, run: RunAddress, after: int, wait_seconds: float) -> Page:
        await self._driver.settle()
        page = await read_page(self._real, run, after, 0)
        if wait_seconds > 0 and not (page.items or page.has_ended) and CURRENT.get() is None:
            if (due := await self._driver.next_due()) is not None:
                await self._driver.advance_to(due)
            else:  # which says why the run cannot go on
                await self._driver.skip_until(run, lambda status: status.state.finished, None)
        return page

    async def history(self, run: RunAddress) -> History:
        await self._driver.settle()
        return await self._real.history(run)

    async def history_page(self, run: RunAddress, window: StepWindow) -> History:
        await self._driver.settle()
        return await cast(Pager, self._real).history_page(run, window)

    async def send_event(self, run: RunAddress, event_type: str, event: Event) -> None:
        await self._driver.database.take_in_commits()
        await self._real.send_event(run, event_type, event)
        await self._driver.settle()

    async def send_or_start(self, envelope: Envelope, event_type: str, event: Event) -> bool:
        await self._driver.database.take_in_commits()
        started = await cast(Starter, self._real).send_or_start(envelope, event_type, event)
        await self._driver.settle()
        return started

    async def control(self, run: RunAddress, action: Action) -> None:
        await self._driver.database.take_in_commits()
        await self._real.control(run, action)
        if action in (Action.RETRY, Action.RESTART, Action.RESTART_REPEATING_EFFECTS):
            self._driver.watcher.notes.pop(run.instance_id, None)  # with other outcomes, it may take another path
        await self._driver.settle()

    async def list_runs(self, where: RunFilter, limit: int, cursor: str | None) -> RunPage:
        await self._driver.settle()
        return await cast(Finder, self._real).list_runs(where, limit, cursor)

    async def count_runs(self, where: RunFilter) -> Counts:
        await self._driver.settle()
        return await cast(Finder, self._real).count_runs(where)

    async def overview(self, workflow: str | None) -> Overview:
        await self._driver.settle()
        return await cast(Finder, self._real).overview(workflow)

    async def aclose(self) -> None:
        await self._driver.aclose()
