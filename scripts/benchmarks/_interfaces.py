"""The ways in to flarestep, behind the few verbs that the wide suite times."""

import json
import os
import subprocess
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import AbstractAsyncContextManager, asynccontextmanager, contextmanager, suppress
from functools import partial
from typing import Any
from unittest.mock import patch

from flarestep import AsyncClient, Client, RunFailedError, RunStatus, Runtime
from flarestep.client.cloudflare import _allowance
from flarestep.core.model._status import History
from flarestep.testing import AsyncSandbox
from scripts.benchmarks._rest_mock import rest_mock
from scripts.benchmarks.app import TOKEN, benchmark_worker
from scripts.benchmarks.features import TICK, Job, echo, exercise, registry
from scripts.benchmarks.harness._processes import COMMAND, background, scratch_folder
from scripts.benchmarks.harness._serving import serving
from scripts.benchmarks.harness._stores import fresh_store
from scripts.environment import ROOT
from scripts.ports import LOOPBACK, free_port, is_listening

_PATIENCE = "5m"


class Interface:
    """Through an `AsyncClient`. A subclass acts another way, and keeps `client` for what is not timed."""

    def __init__(self, client: AsyncClient) -> None:
        self.client = client

    async def run(self, job: Job) -> Any:
        """Take a run of `exercise` to its end. Gives its result, or the type of its error."""
        run = await self.client.dispatch(exercise, job, id=job.id)
        for _ in _events(job):
            await run.send_event(TICK, job.value)
        return await self.outcome(exercise.name, job.id)

    async def outcome(self, workflow: str, run_id: str) -> Any:
        try:
            return await self.client.get(workflow, run_id).result(_PATIENCE)
        except RunFailedError as error:
            return _outcome(error.status)

    async def dispatch(self, job: Job) -> list[str]:
        return [(await self.client.dispatch(echo, job.value)).id for _ in range(job.count)]

    async def dispatch_many(self, job: Job) -> list[str]:
        return [run.id for run in await self.client.dispatch_many(echo, [job.value] * job.count)]

    async def listed(self, limit: int) -> int:
        return len((await self.client.page(limit=limit)).runs)

    async def step_outputs(self, job: Job) -> list[Any]:
        return _outputs(await self.client.get(exercise, job.id).history())


def _events(job: Job) -> range:
    return range(job.count if job.feature == "event" else 0)


def _outcome(status: RunStatus) -> Any:
    return status.error.type if status.error else status.output


def _outputs(history: History) -> list[Any]:
    return [json.loads(step.output_json or "null") for step in history.steps]


class _Blocking(Interface):
    """The calls hold up this event loop, on which nothing else runs."""

    def __init__(self, client: AsyncClient, blocking: Client) -> None:
        super().__init__(client)
        self._blocking = blocking

    async def run(self, job: Job) -> Any:
        run = self._blocking.dispatch(exercise, job, id=job.id)
        for _ in _events(job):
            run.send_event(TICK, job.value)
        with suppress(RunFailedError):
            return run.result(_PATIENCE)
        return _outcome(run.status())

    async def dispatch(self, job: Job) -> list[str]:
        return [self._blocking.dispatch(echo, job.value).id for _ in range(job.count)]

    async def dispatch_many(self, job: Job) -> list[str]:
        return [run.id for run in self._blocking.dispatch_many(echo, [job.value] * job.count)]

    async def listed(self, limit: int) -> int:
        return len(self._blocking.page(limit=limit).runs)

    async def step_outputs(self, job: Job) -> list[Any]:
        return _outputs(self._blocking.get(exercise, job.id).history())


class _Command(Interface):
    def __init__(self, client: AsyncClient, url: str) -> None:
        super().__init__(client)
        self._url = url

    def _call(self, *words: str, payloads: list[Any] | None = None) -> list[dict[str, Any]]:
        command = [str(COMMAND), *words, "--url", self._url, "--json"]
        lines = "\n".join(map(json.dumps, payloads or []))
        done = subprocess.run(command, input=lines, capture_output=True, encoding="utf-8", cwd=ROOT)
        if done.returncode not in (0, 1):  # 1 is for a run that failed
            raise RuntimeError(f"flarestep {words[0]} exited with {done.returncode}: {done.stdout}{done.stderr}")
        return [json.loads(line) for line in done.stdout.splitlines()]

    async def run(self, job: Job) -> Any:
        start = partial(self._call, "dispatch", exercise.name, "-", "--id", job.id, payloads=[vars(job)])
        if _events(job):
            start()
        for _ in _events(job):
            self._call("send", exercise.name, job.id, TICK, "-", payloads=[job.value])
        (status,) = start("--timeout", _PATIENCE)
        return status["error"]["type"] if status["error"] else status["output"]

    async def dispatch(self, job: Job) -> list[str]:
        return [self._call("dispatch", echo.name, "-", payloads=[job.value])[0]["id"] for _ in range(job.count)]

    async def dispatch_many(self, job: Job) -> list[str]:
        records = self._call("dispatch", echo.name, "--lines", "-", "--batch", job.id, payloads=[job.value] * job.count)
        return [record["id"] for record in records if record.get("created")]

    async def listed(self, limit: int) -> int:
        return len(self._call("list", "--limit", str(limit)))

    async def step_outputs(self, job: Job) -> list[Any]:
        return [step["output"] for step in self._call("show", exercise.name, job.id)[0]["steps"]]


@contextmanager
def _served_store() -> Iterator[tuple[str, str]]:
    """A SQLite store, and the server that executes its runs in another process. Gives the URL of each."""
    port, environment = free_port(), os.environ | {"FLARESTEP_TOKEN": TOKEN}
    with fresh_store("sqlite") as store, scratch_folder() as folder:
        address = ["--url", store, "--host", LOOPBACK, "--port", str(port)]
        work = ["--work", "--app", "scripts.benchmarks.features", "--blobs", str(folder / "blobs")]
        is_ready = partial(is_listening, port)
        with background(
            COMMAND, "serve", *address, *work, log=folder / "log", is_ready=is_ready, env=environment, cwd=ROOT
        ):
            yield store, f"http://{LOOPBACK}:{port}"


@asynccontextmanager
async def _async_client(kind: str) -> AsyncIterator[Interface]:
    with fresh_store(kind) as store, scratch_folder() as blobs:
        async with serving(Runtime(registry, store, blobs=blobs)) as client:
            yield Interface(client)


@asynccontextmanager
async def _client() -> AsyncIterator[Interface]:
    with _served_store() as (store, _), Client(store) as blocking:
        async with AsyncClient(store) as client:
            yield _Blocking(client, blocking)


@asynccontextmanager
async def _command() -> AsyncIterator[Interface]:
    with _served_store() as (store, _):
        async with AsyncClient(store) as client:
            yield _Command(client, store)


@asynccontextmanager
async def _server() -> AsyncIterator[Interface]:
    with _served_store() as (_, url):
        async with AsyncClient(url, token=TOKEN) as client:
            yield Interface(client)


@asynccontextmanager
async def _workerd() -> AsyncIterator[Interface]:
    with benchmark_worker() as worker:
        async with AsyncClient(worker.url, token=TOKEN, timeout=_PATIENCE) as client:
            yield Interface(client)


@asynccontextmanager
async def _rest() -> AsyncIterator[Interface]:
    # The adapter's waits for Cloudflare's rate limit are no cost of the client's, and the mock has no limit.
    with rest_mock() as url, patch.multiple(_allowance, _WINDOW_SECONDS=0.0, _POLL_GAP_SECONDS=0.0):
        async with AsyncClient("cloudflare://account/benchmark", token=TOKEN, base_url=url) as client:
            yield Interface(client)


@asynccontextmanager
async def _sandbox() -> AsyncIterator[Interface]:
    async with AsyncSandbox(blobs=True) as sandbox:
        sandbox.register(registry)
        yield Interface(sandbox)


OPENERS: dict[str, Callable[[], AbstractAsyncContextManager[Interface]]] = {
    "async-sqlite": partial(_async_client, "sqlite"),
    "async-redis": partial(_async_client, "redis"),
    "client": _client,
    "server": _server,
    "command": _command,
    "sandbox": _sandbox,
    "rest": _rest,
    "workerd": _workerd,
}
