from __future__ import annotations

import asyncio
import uuid
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any, Self, cast

from flarestep.client._async_client import AsyncClient
from flarestep.client._async_run import AsyncRun
from flarestep.client._http import HttpAdapter
from flarestep.cloudflare import BindingAdapter, Coordinator, DispatchEntrypoint, WorkflowEntrypoint
from flarestep.cloudflare._cpython import PlatformError, parse_json
from flarestep.core.define._registry import Registry
from flarestep.core.model._envelope import RunAddress
from flarestep.core.model._status import RunStatus
from flarestep.core.values._durations import Duration, Time, to_epoch_millis, to_millis
from flarestep.core.values._json import dumps
from flarestep.core.values._names import to_instance_id
from flarestep.testing._step_limit import check_max_steps
from flarestep.testing.fake import _limits as limits
from flarestep.testing.fake._clock import FakeClock, read_advance
from flarestep.testing.fake._coordinator import FakeNamespace
from flarestep.testing.fake._instance import FakeInstance
from flarestep.testing.fake._kv import FakeKVNamespace
from flarestep.testing.fake._workers_import import stand_in_for_workers

if TYPE_CHECKING:
    import httpx


class FakeWorkflowBinding:
    """A Workflow binding, and the engine behind it, in this process. It runs your real entrypoint classes.

    `env` gives the Worker's other bindings and its secrets. Pass another fake's `env` to join it as a second `binding`.
    The Worker has a coordinator unless `coordinator` is False.
    """

    def __init__(
        self,
        entrypoint: type[WorkflowEntrypoint] | Registry,
        *,
        env: Mapping[str, Any] | SimpleNamespace | None = None,
        binding: str = "WORKFLOWS",
        max_steps: int | None = None,
        retention: Duration = "3 days",
        coordinator: bool = True,
    ) -> None:
        stand_in_for_workers()
        self._name, self._is_full = binding, False
        self._load(entrypoint, max_steps)
        self._retention = to_millis(retention, "retention")
        self.env = env if isinstance(env, SimpleNamespace) else SimpleNamespace(**(env or {}))
        siblings = [value for value in vars(self.env).values() if isinstance(value, FakeWorkflowBinding)]
        self._clock: FakeClock = siblings[0]._clock if siblings else FakeClock()
        setattr(self.env, binding, self)
        for value in vars(self.env).values():
            if isinstance(value, FakeKVNamespace):
                value.now = self._clock.now
        name = self._entrypoint.coordinator_binding
        if coordinator and not siblings and not hasattr(self.env, name):
            setattr(self.env, name, FakeNamespace(lambda ctx: _Coordinator(ctx, self.env), self._clock))
        self._coordinator: FakeNamespace | None = getattr(self.env, name, None)
        self._instances: dict[str, FakeInstance] = {}
        self._retentions: dict[str, dict[str, int | str]] = {}
        self._created_at: deque[int] = deque(maxlen=limits.CREATIONS_PER_SECOND)
        self.client = AsyncClient(_SkippingAdapter(self))
        """Dispatches through the binding. Awaiting a result moves the clock on to whatever the runs wait for."""

    def _load(self, entrypoint: type[WorkflowEntrypoint] | Registry, max_steps: int | None) -> None:
        check_max_steps(max_steps)
        if isinstance(entrypoint, Registry):
            members = {"registry": entrypoint, "binding": self._name} | ({"max_steps": max_steps} if max_steps else {})
            entrypoint = type("Workflows", (WorkflowEntrypoint,), members)
        self._entrypoint = entrypoint
        self._max_steps = max_steps or entrypoint.max_steps

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.aclose()

    async def aclose(self) -> None:
        await asyncio.gather(*(instance.stop() for instance in self._instances.values()))
        if self._coordinator is not None:
            await self._coordinator.aclose()

    # For tests.

    async def settle(self) -> None:
        """Wait until every run has ended or is waiting."""
        await self._clock.settle()

    async def advance(self, duration: Duration) -> None:
        """Move the clock on, letting each sleep, timeout and retry on the way take its course."""
        await self._clock.advance(read_advance(duration))

    async def crash(self) -> None:
        """Stop every run wherever it is, and replay it. The coordinator loses what it has not stored."""
        if self._coordinator is not None:
            await self._coordinator.reset()
        for instance in list(self._instances.values()):
            await instance.crash()

    async def deploy(self, entrypoint: type[WorkflowEntrypoint] | Registry, *, max_steps: int | None = None) -> None:
        """Stop every run wherever it is, and replay it with other code."""
        self._load(entrypoint, max_steps)
        for instance in self._instances.values():
            instance.max_steps = self._max_steps
        await self.crash()

    @contextmanager
    def at_capacity(self) -> Iterator[None]:
        """New runs stay queued meanwhile, as when the Workflow is at its concurrency limit."""
        self._is_full = True
        try:
            yield
        finally:
            self._is_full = False
            for instance in self._instances.values():
                instance.start()

    def billed_steps(self, run: AsyncRun[Any]) -> int:
        """The steps, sleeps and waits that Cloudflare would charge for so far, in all of the run's generations."""
        instance = self._instances.get(to_instance_id(run.workflow, run.id)) or self._instances[run.id]
        billed = ("step_started", "sleep_started", "wait_started")
        later = [each for each in self._instances.values() if each is not instance and each.origin == instance.id]
        entries = ((each.id, entry) for each in (instance, *later) for entry in each.history)
        return len({(id, entry["type"], entry["stepName"]) for id, entry in entries if entry["type"] in billed})

    def coordinator_requests(self) -> int:
        """The Durable Object requests that Cloudflare would charge for so far: calls and alarms, of all runs.

        Those of the index are apart, in `index_requests`.
        """
        return 0 if self._coordinator is None else self._coordinator.requests(of_index=False)

    def index_requests(self) -> int:
        """The Durable Object requests that keeping and reading the index of runs has cost so far."""
        return 0 if self._coordinator is None else self._coordinator.requests(of_index=True)

    def transport(self, handler: type[DispatchEntrypoint]) -> httpx.AsyncBaseTransport:
        """An httpx transport that leads to your `Default` class."""
        import httpx

        from flarestep.testing.fake._workers import serve

        return httpx.MockTransport(lambda request: serve(handler(None, self.env), request))

    def http_client(self, handler: type[DispatchEntrypoint], token: str | None = None) -> AsyncClient:
        """A client that goes through your `Default` class, by default with the token that `env` holds."""
        token = getattr(self.env, handler.token_secret, "") if token is None else token
        return AsyncClient(
            HttpAdapter(f"http://localhost{handler.prefix}", token=token, transport=self.transport(handler))
        )

    async def trigger_cron(self, handler: type[DispatchEntrypoint], cron: str = "", at: Time | None = None) -> None:
        """Call `scheduled` as a cron trigger would, first moving the clock on to `at`."""
        fired_at = self.now() if at is None else to_epoch_millis(at)
        await self._clock.advance(max(fired_at - self.now(), 0))
        await handler(None, self.env).scheduled(SimpleNamespace(cron=cron, scheduledTime=fired_at), None, None)

    def now(self) -> int:
        return self._clock.now()

    async def pause(self, millis: int) -> None:
        """The library's wait after a rate limit, which a test should not sit through."""
        self._clock.skip(millis)

    # Cloudflare's own methods.

    async def get(self, id: str) -> FakeInstance:
        if not self._exists(id):
            raise PlatformError("Error", "instance.not_found")
        return self._instances[id]

    async def create(self, options: dict[str, Any] | None = None) -> FakeInstance:
        reply = await self.createBatch({"instances": [options or {}]})
        if reply["errors"]:
            raise limits.binding_error("instance.already_exists", "Workflow instance with this id already exists")
        created: FakeInstance = reply["created"][0]
        return created

    async def create_batch(self, instances: list[dict[str, Any]]) -> list[FakeInstance]:
        """The older form, which leaves duplicates out without a word."""
        return list((await self.createBatch({"instances": instances}))["created"])

    async def createBatch(self, options: dict[str, Any]) -> dict[str, Any]:
        batch = [{"id": str(uuid.uuid4()), **each} for each in options["instances"]]
        if not 1 <= len(batch) <= limits.BATCH_SIZE:
            raise limits.binding_error("body", "Batch size exceeds maximum allowed")
        limits.check_message_size(batch)
        for each in batch:
            limits.check_instance_id(each["id"])
        if sum(moment > self.now() - 1000 for moment in self._created_at) + len(batch) > limits.CREATIONS_PER_SECOND:
            raise limits.binding_error("rate_limited", "Too many instances were created in this second")
        created: list[FakeInstance] = []
        errors = []
        for index, each in enumerate(batch):
            if self._exists(each["id"]):
                code = 10415 if any(instance.id == each["id"] for instance in created) else 10405
                errors.append({"index": index, "id": each["id"], "code": code, "message": "instance.already_exists"})
                continue
            params = parse_json(dumps(each.get("params") or {}))
            parts = (each["id"], params, self._run, self._clock, self._max_steps, self._name)
            created.append(FakeInstance(*parts, queued=self._is_full))
            self._instances[each["id"]] = created[-1]
            self._retentions[each["id"]] = each.get("retention") or {}
            self._created_at.append(self.now())
        return {"created": created, "errors": errors}

    def _exists(self, instance_id: str) -> bool:
        if (instance := self._instances.get(instance_id)) is None or instance.ended_at is None:
            return instance is not None
        has_succeeded = any(entry["type"] == "workflow_completed" for entry in reversed(instance.history))
        own = self._retentions.get(instance_id, {}).get("successRetention" if has_succeeded else "errorRetention")
        kept = self._retention if own is None else own if isinstance(own, int) else to_millis(own, "retention")
        return self.now() < instance.ended_at + kept

    async def _run(self, event: Any, step: Any) -> Any:
        return await self._entrypoint(None, self.env).run(event, step)


class _Coordinator(Coordinator):
    def _runner_classes(self) -> list[Any]:
        """Not every class in this process belongs to this Worker."""
        return [fake._entrypoint for fake in vars(self.env).values() if isinstance(fake, FakeWorkflowBinding)]


class _Deployed:
    """Stands for the registry, which a deploy replaces."""

    def __init__(self, fake: FakeWorkflowBinding) -> None:
        self._fake = fake

    def get(self, name: str) -> Any:
        return self._fake._entrypoint.registry.get(name)


class _SkippingAdapter(BindingAdapter):
    def __init__(self, fake: FakeWorkflowBinding) -> None:
        super().__init__(
            fake,
            binding_for=lambda name: fake._entrypoint(None, fake.env)._find_binding(name) or fake,
            coordinator=fake._coordinator,
            registry=cast(Registry, _Deployed(fake)),
            index=fake._entrypoint.indexes_runs,
        )
        self._fake_clock = fake._clock

    async def status(self, run: RunAddress, wait_seconds: float = 0) -> RunStatus:
        clock, loop = self._fake_clock, asyncio.get_running_loop()
        deadline = loop.time() + wait_seconds
        while wait_seconds and await clock.settle(deadline - loop.time()):
            if (status := await super().status(run)).settled or (due := clock.next_timer()) is None:
                return status
            clock.skip(due - clock.now())
        return await super().status(run)
