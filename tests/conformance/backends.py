"""The backends that the conformance suite runs on, behind one interface."""

import asyncio
import time
import uuid
from contextlib import asynccontextmanager, suppress
from types import SimpleNamespace
from urllib.parse import quote, urlsplit

import httpx
from cases import journal, registry
from cases.alerts import ALERTS

from flarestep import AsyncClient, Registry, Runtime, SendError, State, cloudflare
from flarestep.cloudflare._asking import DurableCoordinator
from flarestep.testing import FakeR2Bucket, FakeWorkflowBinding
from tests.virtual_time import virtual_time

TOKEN = "conformance-token"
PATIENCE = 60
_TLS = httpx.create_ssl_context()  # made once, since reading the certificates takes longer than many a test


async def eventually(probe, what):
    now = asyncio.get_running_loop().time
    deadline, pause = now() + PATIENCE, 0.02
    while True:
        asked_at = now()
        if found := await probe():
            return found
        assert asked_at < deadline, f"still waiting for {what()}"
        # A backend that answers slowly is busy, and looking must not take the time that its runs need.
        await asyncio.sleep(max(pause, 2 * (now() - asked_at)))
        pause = min(1.3 * pause, 0.25)


class Backend:
    is_cloudflare = False
    resume_cuts_a_retry_delay = False

    def __init__(self, client, env=None):
        self.client, self.env, self.runs = client, env, []

    @property
    def coordinator(self):
        return self.client.adapter.coordinator

    async def hold_up_events(self, key):
        """Where a cell's events follow its change, keep them from their runs until the next crash."""

    async def start(self, workflow, payload=None, **options):
        if "idempotency_key" not in options:
            options.setdefault("id", f"t-{uuid.uuid4().hex[:12]}")
        self.runs.append(await self.client.dispatch(workflow, payload, **options))
        return self.runs[-1]

    async def journal(self, run):
        return await journal.read(self.env, run.id)

    async def write(self, run, label):
        await journal.write(self.env, run.id, label)

    async def until_noted(self, run, label, times=1):
        seen = []

        async def probe():
            seen[:] = await self.journal(run)
            return seen.count(label) >= times

        await eventually(probe, lambda: f"{label!r} in {seen}")

    async def until(self, run, state):
        seen = []

        async def probe():
            seen[:] = [await run.status()]
            assert seen[0].state == state or not seen[0].state.finished, seen[0]
            return seen[0].state == state

        await eventually(probe, lambda: f"{state}: {seen}")
        return seen[0]

    async def until_at(self, run, name="go", *, or_past=False):
        """Wait until the run is parked at the sleep or wait of this name. A short one needs `or_past`."""
        seen = []

        async def probe():
            seen[:] = [(step.name, step.state) for step in (await run.history()).steps]
            if (name, "waiting") in seen or (or_past and name in dict(seen)):
                return True
            assert not (status := await run.status()).state.finished, status

        await eventually(probe, lambda: f"{name!r} in {seen}")

    async def passes(self, run):
        """How many times the workflow's code has come by its `milestone`, replays included."""
        return len(await self.journal(SimpleNamespace(id=journal.milestones(run.id))))

    async def until_passed(self, run, times=1):
        await self.until_noted(SimpleNamespace(id=journal.milestones(run.id)), "passed", times)

    async def replay_to_milestone(self, run):
        await run.pause()
        await self.until(run, State.PAUSED)
        before = await self.passes(run)
        await self.resume(run)
        await self.until_passed(run, before + 1)

    async def let_a_control_finish(self):
        """Before asserting that a run did not go on, show that one which was free to has had the time."""
        control = await self.start("steps/held")
        await self.until_noted(control, "began")
        await self.write(control, "open")
        await control.result(timeout=PATIENCE)

    async def resume(self, run):
        await run.resume()

    async def replay(self, run):
        await run.pause()
        await self.until(run, State.PAUSED)
        await self.resume(run)

    async def finish(self, run, event=None):
        """Force a replay at the run's checkpoint, then let it end."""
        await self.until_at(run)
        await self.replay(run)
        await run.send_event("go", event)
        return await run.result(timeout=PATIENCE)


class _Routed:
    registry = registry

    def binding_for(self, workflow):
        return "SECOND" if workflow.startswith("second/") else "WORKFLOWS"


class _Workflows(_Routed, cloudflare.WorkflowEntrypoint):
    pass


class _SecondWorkflows(_Workflows):
    registry = Registry(registry, **ALERTS)
    max_steps = 20
    blobs_binding = "NONE"


class Default(_Routed, cloudflare.DispatchEntrypoint):
    prefix = "/flows"


class Fake(Backend):
    """The fake binding, on virtual time."""

    is_cloudflare = True

    @classmethod
    @asynccontextmanager
    async def open(cls):
        env = {"JOURNAL": FakeR2Bucket(), "BLOBS": FakeR2Bucket(), "FLARESTEP_TOKEN": TOKEN}
        with virtual_time():
            async with (
                FakeWorkflowBinding(_Workflows, env=env) as first,
                FakeWorkflowBinding(_SecondWorkflows, env=first.env, binding="SECOND"),
                first.http_client(Default) as client,
            ):
                backend = cls(client, first.env)
                backend.binding = first
                yield backend

    @property
    def coordinator(self):
        return self.binding.client.adapter.coordinator

    async def billed_steps(self, run):
        return self.binding.billed_steps(run)

    async def terminate(self, instance_id):
        await (await self.binding.get(instance_id)).terminate()

    async def crash(self):
        await self.env.WORKFLOWS.crash()
        await self.env.SECOND.crash()


class Worker(Backend):
    """A Worker at a URL. It can be crashed only if the suite started it."""

    is_cloudflare = True

    @classmethod
    @asynccontextmanager
    async def open(cls, url, token, server=None):
        headers = {"authorization": f"Bearer {token}"}
        limits = httpx.Limits(keepalive_expiry=2)  # workerd hangs up after 5 s, which is also httpx's default
        async with (
            AsyncClient(f"{url}/flows", token=token) as client,
            httpx.AsyncClient(base_url=url, headers=headers, timeout=PATIENCE, limits=limits, verify=_TLS) as http,
        ):
            backend = cls(client)
            backend.http, backend.server = http, server
            # The local engine stores a second in place of the delay that a function gives, and a replay goes by that.
            backend.resume_cuts_a_retry_delay = urlsplit(url).hostname in ("localhost", "127.0.0.1")
            yield backend

    @property
    def coordinator(self):
        async def ask(*message):
            return (await self.http.post("/ask", json=message)).raise_for_status().text

        return DurableCoordinator(SimpleNamespace(getByName=lambda _: SimpleNamespace(ask=ask)))

    async def hold_up_events(self, key):
        (await self.http.post("/cut_off", json=key)).raise_for_status()

    async def journal(self, run):
        return (await self.http.get(f"/journal/{run.id}")).raise_for_status().json()

    async def write(self, run, label):
        (await self.http.post(f"/journal/{run.id}/{quote(label)}")).raise_for_status()

    async def billed_steps(self, run):
        instance = f"/cdn-cgi/local/explorer/api/workflows/conformance/instances/{(await run.status()).instance_id}"
        steps = (await self.http.get(instance)).json()["result"]["steps"]
        return sum(step["type"] in ("step", "sleep", "waitForEvent") for step in steps)

    async def terminate(self, instance_id):
        """As wrangler and the dashboard do it, with no rollback and no word to flarestep."""
        instance = f"/cdn-cgi/local/explorer/api/workflows/conformance/instances/{instance_id}"
        (await self.http.patch(f"{instance}/status", json={"status": "terminate"})).raise_for_status()

    async def resume(self, run):
        """If the last execution has not unwound yet, the local engine leaves the run queued until it gets an event."""
        await run.resume()
        queued_since = time.monotonic()

        async def has_started():
            if (await run.status()).state is not State.QUEUED:
                return True
            if time.monotonic() > queued_since + 2:
                with suppress(SendError):  # it has ended meanwhile
                    await run.send_event("wake")

        await eventually(has_started, lambda: "the resumed run to start")

    @staticmethod
    async def restart_server(server):
        await asyncio.to_thread(server.kill)
        await asyncio.to_thread(server.start)

    async def crash(self):
        await self.restart_server(self.server)
        # After a restart the local engine leaves an instance alone until it is sent an event.
        for run in [*self.runs, *await self._alerts()]:
            with suppress(SendError):
                await run.send_event("wake")

    async def _alerts(self):
        """Those that the runs of this test may have raised."""
        if not any(run.workflow.startswith("second/alerts/") for run in self.runs):
            return []
        listing = await self.http.get("/cdn-cgi/local/explorer/api/workflows/conformance-second/instances?per_page=100")
        live = [each["id"] for each in listing.json()["result"] if each["status"] not in ("complete", "errored")]
        return [self.client.get("second/alert", instance_id) for instance_id in live]


class SelfHosted(Backend):
    """Two runtimes on one store, of which the second has no blob store."""

    @classmethod
    @asynccontextmanager
    async def open(cls, url, folder, lease=2):
        async with AsyncClient(url) as client:
            backend = cls(client, SimpleNamespace(JOURNAL=FakeR2Bucket()))
            backend.url, backend.folder, backend.lease = url, folder, lease
            backend.serve()
            try:
                yield backend
            finally:
                await backend.kill()

    def serve(self):
        second = [workflow for workflow in registry if workflow.name.startswith("second/")]
        first = [workflow for workflow in registry if workflow not in second and not workflow.crons]
        options = {"lease": self.lease, "env": self.env}
        self.runtimes = [
            Runtime(Registry(first), self.url, blobs=self.folder / "blobs", **options),
            Runtime(Registry(second, **ALERTS), self.url, **options),
        ]
        self.serving = [asyncio.create_task(runtime.serve()) for runtime in self.runtimes]

    async def kill(self):
        """Stop as a dead process would: nothing is written, and the leases are left to run out."""
        for runtime, serving in zip(self.runtimes, self.serving, strict=True):
            assert not serving.done(), serving.exception()
            for task in runtime._worker._tasks:
                task.cancel()
            serving.cancel()
        await asyncio.wait(self.serving)
        for runtime in self.runtimes:
            await runtime.aclose()

    async def crash(self):
        await self.kill()
        self.serve()
