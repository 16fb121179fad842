"""Where a generated workflow runs. A host can be given other code, and can be killed."""

import asyncio

from flarestep import Registry, Runtime, cloudflare
from flarestep.runtime import SQLiteStore
from flarestep.testing import FakeWorkflowBinding


class StoreHost:
    """The real runtime and SQLite store. What they do on threads is done on the loop, to keep to virtual time."""

    def __init__(self, *path):
        self._store = SQLiteStore(*path)
        connection = self._store._connection
        connection._batcher._try_in_place, connection._bell = connection.run, None
        self._runtime = self._serving = self.client = None

    async def serve(self, workflows, *, kill):
        await self._stop(kill)
        self._runtime = Runtime(workflows, self._store, lease=2)
        self._runtime._drains_on_sigterm = False
        self.client, self._serving = self._runtime.client, asyncio.create_task(self._runtime.serve())
        _beat_on_the_loop(self._runtime._worker._heartbeat, self._serving)
        await asyncio.sleep(0)

    async def _stop(self, kill):
        if self._runtime is None:
            return
        if kill:  # as a dead process would: nothing is written, and the leases are left to run out
            for task in [*self._runtime._worker._tasks, self._serving]:
                task.cancel()
            await asyncio.wait([self._serving])
        await self._runtime.aclose()

    async def aclose(self):
        await self._stop(kill=True)
        self._store.close()


def _beat_on_the_loop(heartbeat, serving):
    loop = asyncio.get_running_loop()

    def beat():
        if not serving.done():
            heartbeat._renew(loop)
            loop.call_later(heartbeat.period, beat)

    heartbeat._thread, heartbeat.beat_now = serving, lambda: loop.call_soon(heartbeat._renew, loop)
    beat()


class FakeCloudflareHost:
    def __init__(self):
        self._entrypoint = type("Workflows", (cloudflare.WorkflowEntrypoint,), {"registry": Registry([])})
        self._binding = FakeWorkflowBinding(self._entrypoint)
        self.client = self._binding.client

    async def serve(self, workflows, *, kill):
        if not kill:
            await self._binding.settle()
        self._entrypoint.registry = Registry(workflows)
        await self._binding.crash()

    async def aclose(self):
        await self._binding.aclose()


HOSTS = {"store": StoreHost, "fake": FakeCloudflareHost}
