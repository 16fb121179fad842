"""One measurement at scale, in a process of its own so that its memory is its own. Prints its figures as JSON.

Usage: python -m scripts.benchmarks.scale_cases CASE STORE_URL COUNT
"""

import asyncio
import json
import statistics
import sys
from collections.abc import Awaitable, Callable
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any

import redis

from flarestep import AsyncClient, Runtime, State
from flarestep.core.values._durations import DAY
from flarestep.runtime._open import open_store
from flarestep.runtime._rows import NewRun
from scripts.benchmarks.features import TICK, Job, echo, exercise, registry, sleeper
from scripts.benchmarks.harness._measure import Figures, check, timed
from scripts.benchmarks.harness._serving import serving

_SIZE = 100
_BATCH = 1000
_PAGE = 20
_SAMPLES = 50


def _megabytes(field: str) -> float:
    """VmRSS is the resident memory now, and VmHWM its peak."""
    return int(Path("/proc/self/status").read_text().partition(f"{field}:")[2].split()[0]) * 1024 / 1e6


async def _run(client: AsyncClient, job: Job) -> int:
    return await (await client.dispatch(exercise, job)).result()


async def _cost(work: Awaitable[int], job: Job) -> Figures:
    before = _megabytes("VmRSS")
    seconds = await timed(work, job.total, job.feature)
    return {"seconds": seconds, "megabytes": max(0.0, _megabytes("VmHWM") - before)}


async def _map(feature: str, url: str, count: int) -> Figures:
    async with serving(Runtime(registry, url)) as client:
        await _run(client, Job(feature, 2, _SIZE))  # Warm up.
        job = Job(feature, count, _SIZE)
        return await _cost(_run(client, job), job)


async def _suspend(url: str, count: int) -> Figures:
    status = await exercise.advance(Job("suspend", count, _SIZE), id="suspended", store=url)
    check(status.state, State.WAITING, "Running up to the wait")
    async with AsyncClient(url) as client:
        await client.get(exercise, "suspended").send_event(TICK, "go")
    return {}


async def _resume(url: str, count: int) -> Figures:
    await exercise.run(Job("step", 2, _SIZE), store=url)  # Warm up.
    # A run that was not there would start with this payload, and fail the check.
    resumed = exercise.run(Job("step", 0, 0), id="suspended", store=url)
    return await _cost(resumed, Job("suspend", count, _SIZE))


async def _fill(client: AsyncClient, count: int, delay: str | None) -> None:
    """Add sleepers a batch at a time, so that the producer holds no memory. With a delay, they never start."""
    for first in range(0, count, _BATCH):
        runs = await client.dispatch_many(sleeper, [None] * min(_BATCH, count - first), delay=delay)
        check(all(run.created for run in runs), True, "Creating the runs")
        while (await client.page(state="queued", limit=1)).runs or (await client.page(state="running", limit=1)).runs:
            await asyncio.sleep(0.02)
        check((await runs[-1].status()).state, State.SCHEDULED if delay else State.WAITING, "The batch's last run")
    check((await client.page(state="failed")).runs, [], "Listing the failed runs")


async def _dispatch_rate(client: AsyncClient, runs: int) -> float:
    async def dispatch_and_drain() -> list[str]:
        return [await run.result() for run in [await client.dispatch(echo, "x") for _ in range(runs)]]

    return statistics.median([runs / await timed(dispatch_and_drain(), ["x"] * runs, "Dispatch") for _ in range(3)])


async def _sleeping(url: str, count: int) -> Figures:
    async with serving(Runtime(registry, url)) as client:
        rate = await _dispatch_rate(client, min(count, 500))
        before = _megabytes("VmRSS")
        await _fill(client, count, None)
        added = _megabytes("VmRSS") - before
        return {"megabytes": added, "before": rate, "after": await _dispatch_rate(client, min(count, 500))}


async def _latencies(client: AsyncClient) -> Figures:
    known = await client.dispatch(sleeper, delay="1 day")

    async def dispatch() -> bool:
        return (await client.dispatch(sleeper, delay="1 day")).created

    async def status() -> bool:
        return (await known.status()).state is State.SCHEDULED

    async def list_page() -> bool:
        return len((await client.page(limit=_PAGE)).runs) == _PAGE

    async def list_rare_state() -> bool:
        return not (await client.page(state="failed")).runs

    async def run_three_steps() -> bool:
        return await _run(client, Job("step", 3, _SIZE)) == 3 * _SIZE

    probes = [dispatch, status, list_page, list_rare_state, run_three_steps]
    return {
        name: 1000 * statistics.median([await timed(probe(), True, name) for _ in range(_SAMPLES)])
        for probe in probes
        for name in [probe.__name__.replace("_", " ")]
    }


async def _log_rewritten(url: str) -> None:
    """Filling Redis makes it rewrite its log, which takes a core and the disk for a while."""
    with redis.Redis.from_url(url) as server:
        while any(server.info("persistence")[f"aof_rewrite_{state}"] for state in ("in_progress", "scheduled")):
            await asyncio.sleep(0.2)


async def _crowd(url: str, count: int) -> Figures:
    """Add so many runs to the store, then time each kind of request."""
    async with serving(Runtime(registry, url)) as client:
        await _fill(client, count, "30 days")
        if url.startswith("redis:"):
            await _log_rewritten(url)
        return await _latencies(client)


async def _backlog(url: str, count: int) -> Figures:
    """How many runs of a backlog a worker with one slot is given before a newcomer, and how long its lease takes."""
    figures: Figures = {}
    newcomers: dict[str, dict[str, Any]] = {
        "another workflow": {"workflow": "other"},
        "another group": {"group": "other"},
        "a higher priority": {"priority": 1},
    }
    with closing(open_store(url).store) as store:
        await store.create([NewRun(f"backlog-{number}", "bulk", "") for number in range(count)])
        for name, fields in newcomers.items():
            await store.lease_due(["bulk", "other"], 1, DAY)
            await store.create([NewRun(name, "bulk", "")._replace(**fields)])
            figures[name] = 0
            while (await store.lease_due(["bulk", "other"], 1, DAY)).runs[0].lease.id != name:
                figures[name] += 1
    return figures


async def _groups(url: str, count: int) -> Figures:
    """The milliseconds that a lease takes among so many groups, when all are due and when all but ten sleep."""
    figures: Figures = {}
    with closing(open_store(url).store) as store:

        async def lease_one(workflow: str) -> int:
            return len((await store.lease_due([workflow], 1, DAY)).runs)

        for name, start_at in {"due": None, "asleep": store.now() + DAY}.items():
            await store.create([NewRun(f"{name}-a{n}", name, "", group=str(n % 10)) for n in range(_SAMPLES)])
            await store.create([NewRun(f"{name}-b{n}", name, "", start_at, group=str(n)) for n in range(count)])
            figures[name] = 1000 * statistics.median([await timed(lease_one(name), 1, name) for _ in range(_SAMPLES)])
    return figures


_CASES: dict[str, Callable[[str, int], Awaitable[Figures]]] = {
    **{feature: partial(_map, feature) for feature in ("map", "map-sleep", "map-call")},
    "suspend": _suspend,
    "resume": _resume,
    "sleeping": _sleeping,
    "crowd": _crowd,
    "backlog": _backlog,
    "groups": _groups,
}


async def _main(case: str, url: str, count: str) -> None:
    print(json.dumps(await _CASES[case](url, int(count))))


if __name__ == "__main__":
    asyncio.run(_main(*sys.argv[1:]))
