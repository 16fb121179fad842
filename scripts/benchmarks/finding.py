"""Fills a store, and times the requests that find runs in it. Prints the median milliseconds of each as JSON.

Usage: python -m scripts.benchmarks.finding CROWD STORE_URL COUNT
"""

import asyncio
import json
import statistics
import sys
import time
from collections.abc import Awaitable, Callable
from contextlib import closing
from typing import Any

from flarestep import AsyncClient, Failure, State
from flarestep.core.model._envelope import make_envelope
from flarestep.core.model._status import RunFilter
from flarestep.core.values._durations import DAY, from_epoch_millis
from flarestep.core.values._json import dumps
from flarestep.runtime._formats import new_run
from flarestep.runtime._open import open_store
from flarestep.runtime._rows import Lease
from flarestep.runtime._store import Store
from scripts.benchmarks.harness._measure import Figures, check

CROWDS = {
    "usual": [*[State.COMPLETE] * 15, State.QUEUED, State.WAITING, State.BLOCKED, State.FAILED, State.CANCELLED],
    "outage": [*[State.FAILED, State.QUEUED] * 9, State.BLOCKED, State.WAITING],
}
_WORKFLOWS = [f"orders/kind-{number}" for number in range(7)]
_CAUSES = [f"TimeoutError in step-{number}" for number in range(11)]
_ERROR = dumps(Failure("TimeoutError", "No answer", "charge").to_dict())
_BATCH = 2000
_SAMPLES = 9
_RUNS_PER_CUSTOMER = 10


async def _fill(store: Store, states: list[State], count: int) -> None:
    def move(lease: Lease, number: int) -> Awaitable[Any]:
        state, cause = states[number % len(states)], _CAUSES[number % len(_CAUSES)]
        if state.finished:
            return store.finish(lease, state, None, _ERROR if state is State.FAILED else None, DAY, (), cause)
        return store.park(lease, state, store.now() + DAY, [], [], None, cause)

    for first in range(0, count, _BATCH):
        runs, moved = [], {}
        for number in range(first, min(first + _BATCH, count)):
            tags = {"region": "eu", "customer": f"c-{number // _RUNS_PER_CUSTOMER}"}
            name, key = _WORKFLOWS[number % len(_WORKFLOWS)], f"order-{number}"
            runs.append(new_run(make_envelope(name, "{}", store.now(), idempotency_key=key, tags=tags), ""))
            if states[number % len(states)] is not State.QUEUED:
                moved[runs[-1].id] = number
        await store.create(runs)
        leased = await store.lease_due([], _BATCH, DAY, list(moved))
        await asyncio.gather(*[move(run.lease, moved[run.lease.id]) for run in leased.runs])
    check(sum(row.runs for row in await store.count_runs(RunFilter())), count, "Counting the crowd")


async def _time_requests(client: AsyncClient, count: int, halfway: int) -> Figures:
    async def size(**where: Any) -> int:
        return len((await client.page(**where)).runs)

    async def total(**where: Any) -> int:
        return (await client.counts(**where)).total

    async def causes() -> int:
        return len((await client.overview()).causes)

    requests: dict[str, Callable[[], Awaitable[int]]] = {
        "overview": causes,
        "counts": total,
        "count of one cause": lambda: total(cause=_CAUSES[7]),
        "count of a rare tag": lambda: total(tags={"customer": "c-1"}),
        "newest runs": size,
        "failed runs": lambda: size(state="failed"),
        "failed before a time": lambda: size(state="failed", troubled_before=from_epoch_millis(halfway + 1)),
        "one cause": lambda: size(cause=_CAUSES[7]),
        "retrying runs": lambda: size(retrying=True),
        "a key": lambda: size(key=f"order-{count // 2}"),
        "a rare tag": lambda: size(tags={"customer": "c-1"}),
        "a rare tag and a common one": lambda: size(tags={"region": "eu", "customer": "c-1"}),
        "a tag that every run has": lambda: size(tags={"region": "eu"}),
        "failed, with a rare tag": lambda: size(state="failed", tags={"customer": "c-3"}),
        "failed, with the common tag": lambda: size(state="failed", tags={"region": "eu"}),
    }
    figures = {}
    for name, request in requests.items():
        samples = []
        for _ in range(_SAMPLES):
            began = time.perf_counter()
            found = await request()
            samples.append((time.perf_counter() - began) * 1000)
            check(found > 0, True, f"Finding something for {name!r}")
        figures[name] = statistics.median(samples)
    return figures


async def _measure(crowd: str, url: str, count: int) -> Figures:
    with closing(open_store(url).store) as store:
        began = store.now()
        await _fill(store, CROWDS[crowd], count)
        halfway = store.now() if count <= _BATCH else (began + store.now()) // 2
    async with AsyncClient(url) as client:
        return await _time_requests(client, count, halfway)


if __name__ == "__main__":
    print(json.dumps(asyncio.run(_measure(sys.argv[1], sys.argv[2], int(sys.argv[3])))))
