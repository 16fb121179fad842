"""`Workflow.run` and `Workflow.advance`: a worker for one run and the children that it awaits."""

import asyncio
import dataclasses
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from flarestep.client._async_run import AsyncRun
from flarestep.core.define._registry import Registry
from flarestep.core.define._workflow import Workflow
from flarestep.core.model._envelope import RunAddress
from flarestep.core.model._status import RunStatus, State
from flarestep.core.replay._interceptor import Interceptor
from flarestep.core.values._errors import AlreadyClaimedError
from flarestep.core.values._names import to_instance_id
from flarestep.runtime._runtime import Runtime
from flarestep.runtime.execution._leases import persist

_LEASE = "5s"  # short, since running it again after a crash has to wait this long
_WATCH_SECONDS = 0.05
_FEW_CHILDREN = 64


class _ChildWatch(Interceptor):
    def __init__(self, adopt: Callable[[Workflow[Any, Any] | str, str], None]) -> None:
        self._adopt = adopt

    def on_child(self, workflow: Workflow[Any, Any] | str, instance_id: str) -> None:
        self._adopt(workflow, instance_id)


class _OneShot(Runtime):
    """It sets its worker to work directly: the process and its signals are the caller's, and it serves no one else."""

    def __init__(self, workflow: Workflow[Any, Any], store: Any, options: dict[str, Any]) -> None:
        others = options.pop("registry", ())
        registry = others if isinstance(others, Registry) else Registry(others)
        super().__init__(registry.plus(workflow), store, **{"lease": _LEASE, **options})
        self._workflow = workflow
        self._ids: list[str] = []
        self._known: set[str] = set()
        self._tidy_at = _FEW_CHILDREN
        self._nudges: set[asyncio.Task[None]] = set()
        self._worker.only = self._ids
        self._deploy(
            services=dataclasses.replace(self._deployment.services, interceptor=_ChildWatch(self._adopt_child))
        )

    def _deploy(self, **changes: Any) -> None:
        self._deployment = dataclasses.replace(self._deployment, **changes)
        self._worker.deploy(self._deployment)

    async def begin(self, payload: Any, run_id: str | None) -> AsyncRun[Any]:
        run = await self.client.dispatch(self._workflow, payload, id=run_id)
        self._ids.append(instance_id := to_instance_id(run.workflow, run.id))
        if not run.created:
            await self._wait_out_lease(RunAddress(run.workflow, instance_id))
            await self._replay_if_parked(instance_id)
        return run

    async def _wait_out_lease(self, run: RunAddress) -> None:
        """Only time tells a live holder from a dead one: a live one renews its lease."""
        first = row = await self.store.read(run.instance_id)
        while first and row and row.state is State.RUNNING and (row.due or 0) > self.store.now():
            if row.due != first.due:
                raise AlreadyClaimedError(
                    f"Another process is executing {run}. Await it with client.get(...).result()."
                )
            await asyncio.sleep(_WATCH_SECONDS)
            row = await self.store.read(run.instance_id)

    async def _replay_if_parked(self, instance_id: str) -> None:
        """A replay is how the children that a parked run awaits become known, and how new code gets to unblock it."""
        row = await persist(self.store.read, instance_id)
        if row is not None and row.state in (State.WAITING, State.BLOCKED):
            await persist(self.store.resume, instance_id)

    def _adopt_child(self, child: Workflow[Any, Any] | str, instance_id: str) -> None:
        if isinstance(child, Workflow) and child.name not in self.registry:
            self.registry = self.registry.plus(child)
            self._deploy(registry=self.registry)
        if instance_id not in self._known and (child if isinstance(child, str) else child.name) in self.registry:
            self._known.add(instance_id)
            self._ids.append(instance_id)
            self._worker.look_again()
            self._nudges.add(nudge := asyncio.create_task(self._take_on(instance_id)))
            nudge.add_done_callback(self._nudges.discard)

    async def _take_on(self, instance_id: str) -> None:
        await self._replay_if_parked(instance_id)
        if len(self._ids) >= self._tidy_at:  # each lease looks up every id, so those that have ended must go
            self._tidy_at = 2 * len(self._ids)
            rows = await asyncio.gather(*(persist(self.store.read, child) for child in self._ids[1:]))
            ended = {row.id for row in rows if row is not None and row.state.finished}
            self._ids[1:] = [child for child in self._ids[1:] if child not in ended]
            self._tidy_at = max(2 * len(self._ids), _FEW_CHILDREN)

    async def work_until_idle(self) -> None:
        await self._worker.work(until_idle=True)
        while self._nudges:
            await asyncio.wait(self._nudges)
            await self._worker.work(until_idle=True)

    async def result_of(self, run: AsyncRun[Any]) -> Any:
        working = asyncio.create_task(self._worker.work(until_idle=False))
        result = asyncio.create_task(run.result())
        try:
            await asyncio.wait([working, result], return_when=asyncio.FIRST_COMPLETED)
            return (result if result.done() else working).result()
        finally:
            result.cancel()
            working.cancel()
            with suppress(asyncio.CancelledError):
                await working


async def run_to_end(
    workflow: Workflow[Any, Any], payload: Any, run_id: str | None, store: Any, options: dict[str, Any]
) -> Any:
    async with _OneShot(workflow, store, options) as runtime:
        return await runtime.result_of(await runtime.begin(payload, run_id))


async def advance(
    workflow: Workflow[Any, Any], payload: Any, run_id: str, store: Any, options: dict[str, Any]
) -> RunStatus:
    async with _OneShot(workflow, store, options) as runtime:
        run = await runtime.begin(payload, run_id)
        await runtime.work_until_idle()
        return await run.status()
