"""A deployment on each backend, whose keys can be replaced and whose stored bytes can be read."""

import asyncio
import sqlite3
from contextlib import asynccontextmanager, closing, suppress

import httpx

from flarestep import AsyncClient, Runtime, SendError, cloudflare
from flarestep.core.sealing._keyring import Keyring, new_key
from flarestep.testing import FakeR2Bucket, FakeWorkflowBinding
from tests.conformance.backends import TOKEN, Backend, Worker, eventually
from tests.encryption.app.worker import cards
from tests.encryption.searching import files_in
from tests.virtual_time import virtual_time

VARIABLE = "FLARESTEP_ENCRYPTION_KEYS"
OLD, NEW = new_key(), new_key()


def id_of(key):
    return Keyring(key).ids[0]


class Deployment(Backend):
    """`keys` is None for a deployment that has none."""

    async def calls(self, run):
        return [call.split()[0] for call in await self.all_calls() if call.split()[1] == run.id]

    async def all_calls(self):
        return cards.calls

    def handle(self, run):
        """One that goes by the deployment's present client."""
        return self.client.get(run.workflow, run.id)

    async def until_alerted(self, text):
        """Until an alert has been told something with this text in it."""
        told = {}

        async def probe():
            async for run in self.client.runs(workflow="alert", state="complete"):
                if run.id not in told:
                    told[run.id] = ""
                    with suppress(SendError):  # that of an earlier test on this Worker, under other keys
                        told[run.id] = await self.handle(run).result()
            return any(text in each for each in told.values())

        await eventually(probe, lambda: f"an alert with {text!r} among {told}")


class SelfHosted(Deployment):
    @classmethod
    @asynccontextmanager
    async def open(cls, url, folder, keys):
        deployment = cls(None)
        deployment.url, deployment.folder, deployment.serving = url, folder, None
        await deployment.deploy(keys)
        try:
            yield deployment
        finally:
            await deployment.stop()

    async def deploy(self, keys):
        await self.stop()
        self.runtime = Runtime(cards.registry, self.url, blobs=self.folder / "blobs", encryption_keys=keys)
        self.client, self.serving = self.runtime.client, asyncio.create_task(self.runtime.serve())

    async def stop(self):
        if self.serving is not None:
            await self.runtime.aclose()
            await self.serving

    async def wake(self, run):
        await self.runtime.store.resume((await self.handle(run).status()).instance_id)

    def stored(self):
        return files_in(self.folder)

    def sql(self, statement, *values):
        with closing(sqlite3.connect(self.folder / "runs.db", isolation_level=None, timeout=30)) as database:
            return database.execute(statement, values).fetchall()


class Default(cloudflare.DispatchEntrypoint):
    registry = cards.registry


class Fake(Deployment):
    is_cloudflare = True

    @classmethod
    @asynccontextmanager
    async def open(cls, keys, **env):
        env = {"BLOBS": FakeR2Bucket(), "FLARESTEP_TOKEN": TOKEN, VARIABLE: keys} | env
        with virtual_time():
            async with FakeWorkflowBinding(cards.registry, env=env) as binding, binding.http_client(Default) as client:
                deployment = cls(client, binding.env)
                deployment.binding = binding
                yield deployment

    async def deploy(self, keys):
        setattr(self.env, VARIABLE, keys)
        await self.binding.deploy(cards.registry)

    async def wake(self, run):
        """A deploy has woken it already."""

    async def instance(self, run):
        return self.binding._instances[(await run.status()).instance_id]

    def stored(self):
        for instance in self.binding._instances.values():
            yield repr((instance._event, instance.history, instance.slots, instance.events, instance._facts)).encode()
        for each in self.env.COORDINATOR.objects.values():
            yield b"" if each.storage._database is None else "".join(each.storage._database.iterdump()).encode()
        yield repr(self.env.BLOBS.objects).encode()


class OnWorkerd(Deployment):
    is_cloudflare = True

    @classmethod
    @asynccontextmanager
    async def open(cls, server, keys):
        async with (
            AsyncClient(server.url, token=TOKEN) as client,
            httpx.AsyncClient(base_url=server.url, timeout=60, limits=httpx.Limits(keepalive_expiry=2)) as http,
        ):
            deployment = cls(client)
            deployment.server, deployment.http = server, http
            await deployment.deploy(keys)
            yield deployment

    async def deploy(self, keys):
        """The Worker's own secret is `OLD`."""
        (await self.http.post("/secrets", json={} if keys == OLD else {VARIABLE: keys})).raise_for_status()

    resume = Worker.resume

    async def wake(self, run):
        await self.replay(run)

    async def all_calls(self):
        return (await self.http.get("/calls")).json()

    def stored(self):
        folder = self.server.log.parent
        return files_in(folder / "project/.wrangler/state", folder / "scratch/logs", self.server.log)
