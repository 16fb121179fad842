from __future__ import annotations

import asyncio
import dataclasses
import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from typing import TYPE_CHECKING, Any, Self

from flarestep.client._async_client import AsyncClient
from flarestep.client._async_run import AsyncRun
from flarestep.client._keys import host_keys, sealed_blobs
from flarestep.core.define._registry import Registry
from flarestep.core.define._workflow import Workflow
from flarestep.core.replay._logging import LOGGER
from flarestep.core.replay._services import Services
from flarestep.core.values._durations import DAY, Duration, to_millis
from flarestep.core.values._errors import InvalidInputError, check_count, show
from flarestep.runtime._adapter import StoreAdapter
from flarestep.runtime._blob_stores import PrunableBlobs, open_blobs
from flarestep.runtime._open import open_store
from flarestep.runtime._presence import Presence
from flarestep.runtime._pruner import Pruner
from flarestep.runtime._rows import Retention
from flarestep.runtime._store import Store, StoreUnavailableError
from flarestep.runtime.execution._alarms import ring_all_due
from flarestep.runtime.execution._deployment import Deployment
from flarestep.runtime.execution._worker import Worker
from flarestep.runtime.process._build import build_of
from flarestep.runtime.process._signals import draining_on_sigterm
from flarestep.runtime.process._threads import Threads
from flarestep.runtime.scheduling._scheduler import Scheduler
from flarestep.runtime.transactions._database import database_of

if TYPE_CHECKING:
    from flarestep.runtime.metrics._endpoint import MetricsEndpoint

_UPKEEP_SECONDS = 30.0
_FOREVER = 36_500 * DAY


class Runtime:
    """Executes the runs in a store. Any number of processes may serve one store.

    `concurrency` bounds the runs that execute at once; a sleeping or waiting run does not count. `lease` is how long
    the runs of a dead worker stay leased to it. Finished runs are deleted after `retention`, and failed ones after
    `dead_letter_retention`. `blobs` is a folder or `s3://bucket/prefix` for values over 1 MiB. `env` becomes `ctx.env`.
    `encryption_keys` defaults to `FLARESTEP_ENCRYPTION_KEYS`.
    `metrics` is a port, or `host:port`, on which `serve` answers Prometheus.
    """

    def __init__(
        self,
        registry: Registry | Iterable[Workflow[Any, Any]],
        store: Store | str | os.PathLike[str],
        *,
        concurrency: int = 100,
        namespace: str | None = None,
        lease: Duration = "30s",
        retention: Duration = "7 days",
        dead_letter_retention: Duration = "30 days",
        blobs: PrunableBlobs | str | os.PathLike[str] | None = None,
        env: Any = None,
        encryption_keys: str | None = None,
        metrics: int | str | None = None,
    ) -> None:
        check_count(concurrency, "concurrency")
        if (lease_millis := to_millis(lease, "lease")) < 100:
            raise InvalidInputError(f"The lease {show(lease)} is too short to renew. Use 100 ms or more.")
        kept = Retention(
            *[to_millis(span, "retention", longest=_FOREVER) for span in (retention, dead_letter_retention)]
        )
        self.registry = registry if isinstance(registry, Registry) else Registry(registry)
        self._metrics: MetricsEndpoint | None = None
        if metrics is not None:
            from flarestep.runtime.metrics import _endpoint

            self._metrics = _endpoint.MetricsEndpoint(metrics, self.registry.names)
        keys = host_keys(encryption_keys)
        adapter = StoreAdapter(open_store(store, namespace), keys)
        self.store, self.client = adapter.store, AsyncClient(adapter)
        blob_store = open_blobs(blobs, self.store.namespace)
        self._threads = Threads()
        services = Services(
            self.client.adapter,
            env,
            sealed_blobs(blob_store, keys),
            self._threads.run_step,
            wakes_runs=True,
            has_database=database_of(self.store) is not None,
            build=build_of(self.registry),
            is_encrypted=keys is not None,
        )
        if self._metrics is not None:
            services = dataclasses.replace(services, interceptor=self._metrics.watch_work())
        self._deployment = Deployment(self.registry, services)
        self._worker = Worker(self.store, self._deployment, concurrency, lease_millis, kept, adapter.key_use)
        self._scheduler = Scheduler(self.store, self.registry, adapter.key_use)
        self._pruner = Pruner(self.store, blob_store, kept)
        self._presence = Presence(self.store, self.registry, kept)
        self._working: asyncio.Future[None] | None = None
        self._is_closed = False

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.aclose()

    async def aclose(self) -> None:
        """Drain, if it is serving, and close the store if it was given as a URL."""
        self._is_closed = True
        if self._working is not None:
            self.stop()
            await asyncio.shield(self._working)
        self._worker.dormant.clear()
        self._threads.close()
        await self._presence.leave()
        await self.client.aclose()

    async def serve(self) -> None:
        """Execute runs, fire schedules and prune until `stop()` or SIGTERM, then drain.

        Inside a server that has signal handlers of its own, they are left alone.
        """
        if self._is_closed:
            return
        with self._at_work(), self._metrics.listening(self.client) if self._metrics else nullcontext():
            upkeep = asyncio.create_task(self._keep_up())
            try:
                await self._worker.work(until_idle=False)
            finally:
                upkeep.cancel()
                self._worker.dormant.clear()

    def stop(self) -> None:
        """Make `serve` start no new step, wait for those under way, hand its runs back, and return."""
        self._worker.stop()

    async def process_ready(self) -> int:
        """Execute runs until none is due. Returns how many times a run was leased."""
        before = self._worker.leases_taken
        with self._at_work():
            await self._presence.renew()
            present = asyncio.create_task(self._repeat(self._presence.renew, lambda: 1))
            try:
                await self._worker.work(until_idle=True)
            finally:
                present.cancel()
        return self._worker.leases_taken - before

    async def tick(self) -> list[AsyncRun[Any]]:
        """Dispatch what the schedules call for by now, and prune. Returns the runs that this call dispatched."""
        started = await self._scheduler.tick()
        await ring_all_due(self.store)
        await self._pruner.prune()
        return [self.client.get(self.registry[envelope.name], envelope.run_id) for envelope in started]

    @contextmanager
    def _at_work(self) -> Iterator[None]:
        if self._working is not None:
            raise InvalidInputError("This Runtime is already serving. Wait for that to end, or make another Runtime.")
        working = self._working = asyncio.get_running_loop().create_future()
        try:
            with draining_on_sigterm(self.stop, self._worker.is_stuck):
                yield
        finally:
            self._working = None
            working.set_result(None)

    async def _keep_up(self) -> None:
        # Apart, so that a long prune delays no schedule.
        await asyncio.gather(
            self._repeat(self._presence.renew, lambda: 1),
            self._repeat(self._scheduler.tick, self._seconds_to_next_schedule),
            self._repeat(self._pruner.prune, lambda: _UPKEEP_SECONDS),
        )

    def _seconds_to_next_schedule(self) -> float:
        due = self._scheduler.next_due()
        return _UPKEEP_SECONDS if due is None else min(max((due - self.store.now()) / 1000, 0.01), _UPKEEP_SECONDS)

    async def _repeat(self, chore: Callable[[], Any], pause: Callable[[], float]) -> None:
        while True:
            try:
                await chore()
                seconds = pause()
            except StoreUnavailableError:
                seconds = 1  # the worker reports the outage
            except Exception:
                LOGGER.exception("Upkeep failed, and will be tried again.")
                seconds = _UPKEEP_SECONDS
            await asyncio.sleep(seconds)
