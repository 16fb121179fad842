"""Times the inspector's pages over loopback HTTP, on a store of each kind that is full of runs."""

import asyncio
import statistics
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import closing
from typing import Any
from urllib.parse import urlencode

import httpx
import psycopg

from flarestep import Context, Cron, Registry, workflow
from flarestep.core.model._envelope import make_envelope
from flarestep.core.model._failure import Failure
from flarestep.core.model._holds import resolve_key
from flarestep.core.model._keys import StepKey
from flarestep.core.model._records import write_record
from flarestep.core.model._status import RunFilter, State
from flarestep.core.values._durations import DAY
from flarestep.core.values._json import dumps
from flarestep.runtime._formats import fresh_salt, new_run
from flarestep.runtime._open import open_store
from flarestep.runtime._rows import Lease, NewRun, Progress, StepRow
from flarestep.runtime._store import Store
from flarestep.web import serve
from scripts.benchmarks.app import TOKEN
from scripts.benchmarks.harness._options import Options
from scripts.benchmarks.harness._processes import background, scratch_folder
from scripts.benchmarks.harness._report import Table, Target, targets_table
from scripts.benchmarks.harness._stores import fresh_store
from scripts.environment import ROOT
from scripts.servers.ports import LOOPBACK, free_port, is_listening

_STORES = ("sqlite", "redis", "postgres")
_SAMPLES = 15
_BATCH = 2000
_CUSTOMERS = 1009
_CAUSE = "TimeoutError in charge"
_WORKFLOWS = [f"orders/kind-{number}" for number in range(7)]
_MIX = [
    *[State.COMPLETE] * 10,
    *[State.QUEUED, State.SCHEDULED, State.WAITING] * 2,
    *[State.RUNNING, State.BLOCKED, State.FAILED, State.CANCELLED],
]
_ERROR = dumps(Failure("TimeoutError", "No answer", "charge", '  File "shop.py", line 1, in charge\n' * 20).to_dict())
_LARGE = dumps([{"line": number, "text": "x" * 70} for number in range(10_000)])


async def _nothing(ctx: Context) -> None:
    pass


def _registry() -> Registry:
    cron = Cron("30 1 * * *", name="nightly", timezone="America/New_York")
    return Registry(workflow(name, cron=cron)(_nothing) for name in _WORKFLOWS)


def tables(options: Options) -> Iterator[Table]:
    runs = 200 if options.quick else 1_000_000
    (kinds,) = options.choose(_STORES)
    targets = [Target(f"{page}, ms", millis, "under", 100) for page, millis in measure(runs, kinds).items()]
    yield targets_table(f"The inspector's pages with {runs:,} runs", targets)


def measure(runs: int, kinds: Sequence[str] = _STORES) -> dict[str, float]:
    """The median milliseconds to fetch each page, under keys such as `sqlite: dead letters`."""
    if runs < len(_MIX) * len(_WORKFLOWS):
        raise ValueError(f"{runs} runs leave some pages empty. Use {len(_MIX) * len(_WORKFLOWS)} or more.")
    medians: dict[str, float] = {}
    for kind in kinds:
        with fresh_store(kind) as url:
            with closing(open_store(url).store) as store:
                cursor = asyncio.run(_fill(store, runs))
            if kind == "postgres":  # autovacuum is up to a minute behind, and here that is much of the store
                with psycopg.connect(url, autocommit=True) as connection:
                    connection.execute("VACUUM flarestep.runs")
            medians |= {f"{kind}: {page}": millis for page, millis in _time_pages(url, runs, cursor).items()}
    return medians


async def _fill(store: Store, runs: int) -> str | None:
    """Returns the cursor of a page among the oldest runs."""
    cursor = None
    for first in range(0, runs, _BATCH):
        await _add_batch(store, range(first, min(first + _BATCH, runs)))
        cursor = cursor or (await store.list_runs(RunFilter(), 50, None))[1]
    await _add_finished(store, "ordinary", 10, '{"charge":"ch_1"}')
    await _add_finished(store, "long", 10_000, '{"charge":"ch_1"}')
    await _add_finished(store, "large", 5, _LARGE)
    return cursor


def _new(store: Store, name: str, run_id: str, payload: str, **options: Any) -> NewRun:
    return new_run(make_envelope(name, payload, store.now(), id=run_id, **options), fresh_salt())


async def _claim(store: Store, ids: Sequence[str]) -> list[Lease]:
    return [claim.lease for claim in (await store.lease_due([], len(ids), DAY, ids)).runs]


async def _add_batch(store: Store, numbers: range) -> None:
    runs, states = [], {}
    for number in numbers:
        name, state = _WORKFLOWS[number % len(_WORKFLOWS)], _MIX[number % len(_MIX)]
        delay = "1 day" if state is State.SCHEDULED else None
        tags = {"customer": f"c-{number % _CUSTOMERS}"}
        runs.append(_new(store, name, f"order-{number}", f'{{"order":{number}}}', delay=delay, tags=tags))
        if state not in (State.QUEUED, State.SCHEDULED):
            states[runs[-1].id] = state
    await store.create(runs)
    moves = []
    for lease in await _claim(store, list(states)):
        if (state := states[lease.id]).finished:
            output, error = "true" if state is State.COMPLETE else None, _ERROR if state is State.FAILED else None
            moves.append(store.finish(lease, state, output, error, cause=error and _CAUSE))
        elif state is not State.RUNNING:
            holds = [resolve_key(StepKey.parse("charge"), 1, store.now()).text] if state is State.BLOCKED else []
            cause = "unresolved at charge" if holds else None
            moves.append(store.park(lease, state, store.now() + DAY, ["approval"], holds, cause=cause))
    await asyncio.gather(*moves)


async def _add_finished(store: Store, run_id: str, steps: int, value: str) -> None:
    run = _new(store, _WORKFLOWS[0], run_id, value)
    await store.create([run])
    (lease,), now = await _claim(store, [run.id]), store.now()
    data = write_record("value", value, now)
    rows = (
        StepRow(f"step:item-{n}", n, Progress.DONE, 1, now + 5 * n, now + 5 * n + 4, data=data) for n in range(steps)
    )
    await asyncio.gather(*[store.record(lease, row) for row in rows])
    await store.finish(lease, State.COMPLETE, value, None)


def _pages(runs: int, cursor: str | None) -> dict[str, tuple[str, str]]:
    """Each page's address, and some text that shows that it holds what it should."""
    name, middle = _WORKFLOWS[0], f"order-{runs // 2}"
    run = f"run?{urlencode({'workflow': name})}&id="
    return {
        "the overview": ("", _CAUSE),
        "all runs": ("runs", f">order-{runs - 1}<"),
        "an old page of runs": (f"runs?cursor={cursor}", f">order-{min(runs, _BATCH) - 51}<"),
        "one state of one workflow": (f"runs?{urlencode({'state': 'waiting', 'workflow': name})}", "is-waiting"),
        "a state with no runs": ("runs?state=paused", "No run is paused"),
        "dead letters": ("dead-letters", "TimeoutError"),
        "the dead letters of one cause": (f"dead-letters?{urlencode({'cause': _CAUSE})}", "TimeoutError"),
        "the question before retrying them": (
            f"many?action=retry&state=failed&{urlencode({'cause': _CAUSE})}",
            "Among",
        ),
        "search for a tag": ("find?q=customer%3Dc-42", ">order-42<" if runs < 50 * _CUSTOMERS else "c-42"),
        "blocked": ("blocked", "whether attempt 1 took effect"),
        "schedules": ("schedules", "America/New_York"),
        "look-up by id, with its run": (f"find?q={middle}", f"<title>{middle} "),
        "a run of 10 steps": (f"{run}ordinary", "item-9"),
        "a run of 10,000 steps": (f"{run}long", "Page 1 of 100"),
        "a run with seven 1 MB values": (f"{run}large", f"Show all {len(_LARGE):,} bytes"),
    }


def _time_pages(url: str, runs: int, cursor: str | None) -> dict[str, float]:
    port = free_port()
    program = f"from scripts.benchmarks.pages import _serve; _serve({url!r}, {port})"
    with (
        scratch_folder() as folder,
        background(sys.executable, "-c", program, log=folder / "log", is_ready=lambda: is_listening(port), cwd=ROOT),
        httpx.Client(
            base_url=f"http://{LOOPBACK}:{port}/ui/", follow_redirects=True, trust_env=False, timeout=60
        ) as http,
    ):
        http.post("sign-in", data={"token": TOKEN}).raise_for_status()
        return {
            page: statistics.median(_fetch(http, address, proof) for _ in range(_SAMPLES))
            for page, (address, proof) in _pages(runs, cursor).items()
        }


def _serve(url: str, port: int) -> None:
    serve(url, token=TOKEN, registry=_registry(), port=port)


def _fetch(http: httpx.Client, address: str, proof: str) -> float:
    began = time.perf_counter()
    response = http.get(address)
    millis = (time.perf_counter() - began) * 1000
    if proof not in response.raise_for_status().text:
        raise RuntimeError(f"The page {address!r} lacks {proof!r}, so its time would mean nothing.")
    return millis
