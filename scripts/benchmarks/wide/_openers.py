"""Sets up each interface, on a fresh backend."""

import os
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import AbstractAsyncContextManager, asynccontextmanager, contextmanager
from functools import partial
from unittest.mock import patch

from flarestep import AsyncClient, Client, Runtime
from flarestep.client.cloudflare import _allowance
from flarestep.core.sealing._keyring import new_key
from flarestep.testing import AsyncSandbox
from scripts.benchmarks.app import TOKEN, benchmark_worker
from scripts.benchmarks.features import registry
from scripts.benchmarks.harness._processes import COMMAND, background, scratch_folder
from scripts.benchmarks.harness._serving import serving
from scripts.benchmarks.harness._stores import fresh_store
from scripts.benchmarks.wide._interfaces import PATIENCE, Command, Interface
from scripts.benchmarks.wide._rest_mock import rest_mock
from scripts.environment import ROOT
from scripts.servers.ports import LOOPBACK, free_port, is_listening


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
async def _async_client(kind: str, *, is_encrypted: bool = False) -> AsyncIterator[Interface]:
    with fresh_store(kind) as store, scratch_folder() as blobs:
        async with serving(
            Runtime(registry, store, blobs=blobs, encryption_keys=new_key() if is_encrypted else None)
        ) as client:
            yield Interface(client)


@asynccontextmanager
async def _client() -> AsyncIterator[Interface]:
    with _served_store() as (store, _), Client(store) as blocking:
        async with AsyncClient(store) as client:
            yield Interface(client, blocking)


@asynccontextmanager
async def _command() -> AsyncIterator[Interface]:
    with _served_store() as (store, _):
        async with AsyncClient(store) as client:
            yield Command(client, store)


@asynccontextmanager
async def _server() -> AsyncIterator[Interface]:
    with _served_store() as (_, url):
        async with AsyncClient(url, token=TOKEN) as client:
            yield Interface(client)


@asynccontextmanager
async def _workerd() -> AsyncIterator[Interface]:
    with benchmark_worker(has_coordinator=True) as worker:
        async with AsyncClient(worker.url, token=TOKEN, timeout=PATIENCE) as client:
            yield Interface(client)


@asynccontextmanager
async def _rest() -> AsyncIterator[Interface]:
    # The adapter's waits for Cloudflare's rate limit are no cost of the client's, and the mock has no limit.
    with rest_mock() as url, patch.multiple(_allowance, _WINDOW_SECONDS=0.0, _POLL_GAP_SECONDS=0.0):
        async with AsyncClient("cloudflare://account/benchmark", token=TOKEN, base_url=url) as client:
            yield Interface(client)


@asynccontextmanager
async def _sandbox() -> AsyncIterator[Interface]:
    with scratch_folder() as folder:
        async with AsyncSandbox(blobs=True, database=folder / "runs.db") as sandbox:
            sandbox.register(registry)
            yield Interface(sandbox)


OPENERS: dict[str, Callable[[], AbstractAsyncContextManager[Interface]]] = {
    "async-sqlite": partial(_async_client, "sqlite"),
    "async-redis": partial(_async_client, "redis"),
    "async-postgres": partial(_async_client, "postgres"),
    "encrypted": partial(_async_client, "sqlite", is_encrypted=True),
    "client": _client,
    "server": _server,
    "command": _command,
    "sandbox": _sandbox,
    "rest": _rest,
    "workerd": _workerd,
}
