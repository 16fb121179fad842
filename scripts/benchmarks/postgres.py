"""The Postgres store beside DBOS and Absurd on one server, and what a crowded or churned store costs it."""

import asyncio
import statistics
import sys
import time
from collections.abc import Awaitable, Callable, Iterator
from contextlib import ExitStack, closing
from itertools import count

import psycopg

from flarestep import State
from flarestep.core.model._status import RunFilter
from flarestep.runtime import PostgresStore
from flarestep.runtime._rows import NewRun
from scripts.benchmarks.harness._install import peers_python
from scripts.benchmarks.harness._measure import Figures, check, medians
from scripts.benchmarks.harness._options import Options
from scripts.benchmarks.harness._processes import figures_from
from scripts.benchmarks.harness._report import MOST_GROWTH, Cell, Table, Target, targets_table
from scripts.benchmarks.harness._stores import postgres_server
from scripts.servers.postgres import PgBouncer, PostgresServer
from scripts.servers.proxy import Proxy

_SYSTEMS = {"flarestep": "flarestep", "dbos": "DBOS", "absurd": "Absurd"}
_SETTINGS = {"direct": "On loopback", "delayed": "With 1 ms of network delay", "pgbouncer": "Behind PgBouncer"}
_HEADINGS = {"w1": "W1 steps/s", "w2": "W2 runs/s", "w3": "W3 ms"}
_BOUNDS = {"w1": 3, "w2": 4, "w3": 1 / 3}
_LEASE_MILLIS = 30_000
_CHURN_BATCH = 500
# Runs that have been through the store would take ten minutes to make. These have their rows, in every index.
_FINISHED_RUNS = """
WITH made AS (
    INSERT INTO flarestep.runs (namespace, id, workflow, state, lane, created_at, updated_at, expires_at, epoch, output)
    SELECT 'default', 'wf_' || md5(n::text), 'orders', 'complete', '', n, n, 9e14, 1, 'null'
    FROM generate_series(1, %(runs)s) AS n RETURNING seq
), counted AS (INSERT INTO flarestep.endings VALUES ('default', 'orders', 'complete', '', 0, 0, %(runs)s))
INSERT INTO flarestep.envelopes SELECT seq, '{}' FROM made
"""


def tables(options: Options) -> Iterator[Table]:
    systems, cases = options.choose(_SYSTEMS, [*_SETTINGS, "crowd"])
    targets: list[Target] = []
    with postgres_server() as server:
        for case in cases:
            if case == "crowd":
                yield asyncio.run(_crowd_table(server, options, targets))
            else:  # the peers are not set up for a pooler
                yield _peers_table(server, case, ["flarestep"] if case == "pgbouncer" else systems, options, targets)
    if targets:
        yield targets_table("Targets on Postgres", targets)


def _peers_table(
    server: PostgresServer, setting: str, systems: list[str], options: Options, targets: list[Target]
) -> Table:
    size = 20 if options.quick else 1000 if setting == "direct" else 500
    workloads, rounds = [f"w1={size}", f"w2={size}", f"w3={size // 10}"], options.rounds_or(3)
    samples: dict[str, list[Figures]] = {system: [] for system in systems}
    with ExitStack() as stack:
        port = server.port
        if setting == "delayed":
            port = stack.enter_context(Proxy(port, round_trip=0.001)).port
        elif setting == "pgbouncer":
            port = stack.enter_context(PgBouncer(server)).port
        for system in systems * rounds:
            url = server.new_database().replace(f":{server.port}/", f":{port}/")
            python = sys.executable if system == "flarestep" else peers_python()
            samples[system].append(figures_from("scripts.benchmarks.trial", system, url, *workloads, python=python))
        note = f"An empty query takes {_round_trip_millis(url):.2f} ms. Sizes: {', '.join(workloads)}."
    results = {system: medians(figures) for system, figures in samples.items()}
    rows: list[list[Cell]] = [[_SYSTEMS[system], *figures.values()] for system, figures in results.items()]
    if (ours := results.pop("flarestep", None)) and results:
        ratios = {w: ours[w] / (min if w == "w3" else max)(peer[w] for peer in results.values()) for w in _HEADINGS}
        rows.append(["flarestep / the better peer", *ratios.values()])
        targets += [
            Target(f"{w.upper()} / the better peer", ratios[w], "at most" if w == "w3" else "at least", bound)
            for w, bound in _BOUNDS.items()
            if setting == "direct"
        ]
    return Table(_SETTINGS[setting], ["System", *_HEADINGS.values()], rows, f"{note} Rounds to a median: {rounds}.")


def _round_trip_millis(url: str) -> float:
    with psycopg.connect(url, autocommit=True, prepare_threshold=None) as connection:
        began = time.perf_counter()
        for _ in range(200):
            connection.execute("")
        return 1000 * (time.perf_counter() - began) / 200


async def _crowd_table(server: PostgresServer, options: Options, targets: list[Target]) -> Table:
    finished, churned = (1000, 500) if options.quick else (1_000_000, 200_000)
    url, numbers = server.new_database(), count()
    with closing(PostgresStore(url)) as store, psycopg.connect(url, autocommit=True) as connection:

        async def churn(runs: int) -> None:
            for first in range(0, runs, _CHURN_BATCH):
                size = min(_CHURN_BATCH, runs - first)
                await store.create([NewRun(f"run-{next(numbers)}", "orders", "{}") for _ in range(size)])
                leased = (await store.lease_due(["orders"], size, _LEASE_MILLIS)).runs
                await asyncio.gather(*[store.finish(run.lease, State.COMPLETE, "null", None) for run in leased])

        async def lease_millis(pause: float) -> float:
            await store.create([NewRun(f"run-{next(numbers)}", "orders", "{}")])
            await asyncio.sleep(pause)
            began = time.perf_counter()
            leased = (await store.lease_due(["orders"], 100, _LEASE_MILLIS)).runs
            millis = 1000 * (time.perf_counter() - began)
            check(len(leased), 1, "Leasing the one due run")
            await store.finish(leased[0].lease, State.COMPLETE, "null", None)
            return millis

        async def measure() -> Figures:
            after_pauses = [await lease_millis(0.3) for _ in range(1 if options.quick else 9)]
            return {
                "Lease": statistics.median([await lease_millis(0) for _ in range(10 if options.quick else 200)]),
                "Lease when idle": statistics.median(after_pauses),
                "List 50": await _millis(lambda: store.list_runs(RunFilter(), 50, None)),
                "Count": await _millis(lambda: store.count_runs(RunFilter())),
                "Overview": await _millis(lambda: store.survey(None)),
            }

        await churn(100)
        stages = {"Nearly empty": await measure()}
        connection.execute(_FINISHED_RUNS, {"runs": finished})
        connection.execute("CHECKPOINT")
        stages[f"{finished:,} finished runs"] = await measure()
        connection.execute("ALTER TABLE flarestep.runs SET (autovacuum_enabled = false)")
        await churn(churned)
        stages[f"{churned:,} more have just passed through, with no vacuum"] = await measure()
        connection.execute("VACUUM flarestep.runs")
        stages["After the vacuum"] = await measure()
    (_, empty), *others = stages.items()
    targets += [
        Target(f"Growth of a lease's time: {name.lower()}", figures["Lease"] / empty["Lease"], "at most", MOST_GROWTH)
        for name, figures in others
    ]
    rows: list[list[Cell]] = [[name, *figures.values()] for name, figures in stages.items()]
    return Table("A crowded store", ["Store", *(f"{name}: ms" for name in empty)], rows, "Medians.")


async def _millis(request: Callable[[], Awaitable[object]]) -> float:
    samples = []
    for _ in range(9):
        began = time.perf_counter()
        await request()
        samples.append(1000 * (time.perf_counter() - began))
    return statistics.median(samples)
