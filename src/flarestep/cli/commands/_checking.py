"""Checks the runs that `flarestep replay` was asked about, in this process or, if they are many, on every core."""

import asyncio
import gc
import multiprocessing
import os
import signal
import sys
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, TypeAlias
from urllib.parse import parse_qs, urlsplit

from flarestep.cli._app import load_object, load_registry
from flarestep.cli._backend import Backend
from flarestep.client._async_client import AsyncClient
from flarestep.client._keys import host_keys, sealed_blobs
from flarestep.core.define._registry import Registry
from flarestep.core.model._envelope import RunAddress
from flarestep.core.ports import BlobStore
from flarestep.core.values._errors import NotFoundError, show
from flarestep.core.values._names import to_run_id
from flarestep.histories._fetching import take_snapshot
from flarestep.histories._rehearsal import UNKNOWN_ENV
from flarestep.histories._snapshots import Snapshot, read_snapshots, write_snapshot
from flarestep.histories._verdicts import Verdict, check, for_each
from flarestep.runtime._blob_stores import S3Blobs, open_blobs

_RUNS_PER_PROCESS = 1000  # fewer would not pay for its start
_MOST_PROCESSES = 8
_BATCH = 250


class Checked(NamedTuple):
    verdict: Verdict
    line: str
    """The run's snapshot, if they are being saved."""


Deliver: TypeAlias = Callable[[Checked | None], object]
"""Is called once for each run, with None for one that is passed over."""


@dataclass(frozen=True)
class Job:
    """What the options say. It holds names and no code, so that another process can be given it."""

    app: str | None
    env: str | None
    blobs: str | None
    workflows: Sequence[str]
    ids: Sequence[str] | None
    saves: bool

    def load(self) -> tuple[Registry, Any]:
        return load_registry(self.app), UNKNOWN_ENV if self.env is None else load_object(self.env, "--env")

    def admits(self, snapshot: Snapshot) -> bool:
        """By its workflow. A run without an envelope may be of any."""
        return not self.workflows or snapshot.run.workflow in self.workflows or snapshot.history.envelope is None

    async def check(self, snapshot: Snapshot, code: tuple[Registry, Any]) -> Checked:
        return Checked(await check(snapshot, *code), write_snapshot(snapshot) if self.saves else "")


async def check_file(job: Job, file: str, deliver: Deliver) -> None:
    code, wanted, found = job.load(), set(job.ids or ()), set[str]()

    async def take(snapshot: Snapshot) -> None:
        names = wanted & {to_run_id(*snapshot.run), snapshot.run.instance_id}
        is_chosen = job.admits(snapshot) and (job.ids is None or bool(names))
        found.update(names if is_chosen else ())
        deliver(await job.check(snapshot, code) if is_chosen else None)

    await for_each(read_snapshots(file), take)
    if missing := wanted - found:
        raise NotFoundError(f"{file} has no run {show(min(missing))}. Check the id.")


def check_backend(job: Job, backend: Backend, runs: Sequence[RunAddress], deliver: Deliver) -> None:
    processes = min(len(runs) // _RUNS_PER_PROCESS, os.cpu_count() or 1, _MOST_PROCESSES)
    if processes < 2 or backend.scheme == "cloudflare":  # each process would spend the whole allowance of requests
        return asyncio.run(_check_runs(job, backend, runs, deliver))
    batches = (runs[first : first + _BATCH] for first in range(0, len(runs), _BATCH))
    spawning = multiprocessing.get_context("spawn")
    pool = ProcessPoolExecutor(processes, spawning, _begin_process, (job,))
    try:
        for batch in pool.map(partial(_check_batch, job, backend), batches):
            for checked in batch:
                deliver(checked)
    finally:
        pool.shutdown(cancel_futures=True)
    return None


def _begin_process(job: Job) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the command ends its processes itself
    sys.stdout = sys.stderr  # whatever the app prints
    job.load()
    gc.freeze()  # each replay leaves cycles, and collecting them need not walk the app again


def _check_batch(job: Job, backend: Backend, runs: Sequence[RunAddress]) -> list[Checked | None]:
    batch: list[Checked | None] = []
    asyncio.run(_check_runs(job, backend, runs, batch.append))
    return batch


async def _check_runs(job: Job, backend: Backend, runs: Sequence[RunAddress], deliver: Deliver) -> None:
    code, blobs = job.load(), sealed_blobs(_open_blobs(backend, job.blobs), host_keys())

    async def take(run: RunAddress) -> None:
        try:
            snapshot = await take_snapshot(client.adapter, run, blobs)
        except NotFoundError:
            if job.ids is not None:
                raise
            deliver(None)  # it has ended since it was listed, and been pruned
        else:
            deliver(await job.check(snapshot, code) if job.ids is not None or job.admits(snapshot) else None)

    async with AsyncClient(backend.existing()) as client:
        await for_each(runs, take)


def _open_blobs(backend: Backend, place: str | None) -> BlobStore | None:
    if backend.scheme == "cloudflare" and place is not None and place.startswith("s3://"):
        return S3Blobs(urlsplit(place).netloc)  # a Worker keeps them in R2 under the default prefix, with no namespace
    return open_blobs(place, parse_qs(backend.url.partition("?")[2]).get("namespace", ["default"])[-1])
