"""What encryption costs: the same work with a key and without, on each store and on workerd."""

import asyncio
import statistics
from collections.abc import Iterator
from contextlib import ExitStack

from flarestep import AsyncClient, Runtime
from flarestep.core.sealing._keyring import new_key
from flarestep.core.values._sealed import KEYS_VARIABLE
from scripts.benchmarks.app import TOKEN, benchmark_worker
from scripts.benchmarks.features import Job, exercise, registry
from scripts.benchmarks.harness._measure import timed
from scripts.benchmarks.harness._options import Options
from scripts.benchmarks.harness._report import Cell, Table
from scripts.benchmarks.harness._serving import serving
from scripts.benchmarks.harness._stores import fresh_store

_CASES = (("step", 100, 500), ("side-effect", 100, 250), ("step", 100_000, 50))  # a feature, its bytes and its uses


def tables(options: Options) -> Iterator[Table]:
    rows: list[list[Cell]] = []
    for backend in options.choose(["sqlite", "redis", "postgres", "workerd"])[0]:
        clear, sealed = (_measure(backend, key, options) for key in (None, new_key()))
        for (feature, size, _), without, with_key in zip(_CASES, clear, sealed, strict=True):
            rows.append([backend, feature, size, without, with_key, with_key / without])
    columns = ["Backend", "Feature", "Bytes", "In clear", "Encrypted", "Ratio"]
    yield Table("Encryption", columns, rows, "Milliseconds for each use, one after another in one run.")


def _measure(backend: str, key: str | None, options: Options) -> list[float]:
    async def on_a_store(url: str) -> list[float]:
        async with serving(Runtime(registry, url, encryption_keys=key)) as client:
            return await _time_cases(client, options)

    async def on_a_worker(url: str) -> list[float]:
        async with AsyncClient(url, token=TOKEN) as client:
            return await _time_cases(client, options)

    with ExitStack() as stack:
        if backend != "workerd":
            return asyncio.run(on_a_store(stack.enter_context(fresh_store(backend))))
        worker = stack.enter_context(benchmark_worker({} if key is None else {KEYS_VARIABLE: key}))
        return asyncio.run(on_a_worker(worker.url))


async def _time_cases(client: AsyncClient, options: Options) -> list[float]:
    async def run(job: Job) -> int:
        return await (await client.dispatch(exercise, job)).result()

    medians = []
    for feature, size, uses in _CASES:
        jobs = [Job(feature, 2 if options.quick else uses, size) for _ in range(1 + options.rounds_or(3))]
        millis = [1000 * await timed(run(job), job.total, feature) / job.count for job in jobs]
        medians.append(statistics.median(millis[1:]))  # the first warms up
    return medians
