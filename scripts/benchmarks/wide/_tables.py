"""Which features each interface has, at what sizes, and how their time grows."""

import asyncio
import math
import time
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import NamedTuple

from scripts.benchmarks.features import Job
from scripts.benchmarks.harness._options import Options
from scripts.benchmarks.harness._report import MOST_GROWTH, Cell, Table, Target, targets_table
from scripts.benchmarks.wide._cases import CASES, sizes_for
from scripts.benchmarks.wide._interfaces import Interface
from scripts.benchmarks.wide._openers import OPENERS

_MOST_EXTRA_ROUNDS = 2
_QUICK_SECONDS = 0.2
_FURTHER = 4
_OF_REST = ("event", "dispatch", "priority-and-group", "batch-dispatch", "listing", "history", "history-pages")
_ONE_PAGE = ("listing", "tags")  # no page is longer than the larger size


def _all_but(*features: str) -> tuple[str, ...]:
    return tuple(name for name in CASES if name not in features)


class Plan(NamedTuple):
    title: str
    counts: tuple[int, int] = (100, 5)
    """The usual number of uses, with small values and with large ones."""
    features: tuple[str, ...] = _all_but("replay")
    counts_for: Mapping[str, tuple[int, int]] = {}


_PLANS = {
    "async-sqlite": Plan("AsyncClient on SQLite, the worker in its process"),
    "async-redis": Plan("AsyncClient on Redis, the worker in its process", features=_all_but("replay", "transaction")),
    "async-postgres": Plan("AsyncClient on Postgres, the worker in its process"),
    "encrypted": Plan("AsyncClient on an encrypted SQLite store, the worker in its process"),
    "client": Plan("Client on SQLite, the worker in another process"),
    "server": Plan("The server on SQLite, over HTTP"),
    "command": Plan(
        "The command on SQLite, its start included",
        features=_all_but("history-pages"),
        # Each event and each dispatch is a process of its own.
        counts_for=dict.fromkeys(("event", "dispatch", "priority-and-group", "send-or-start"), (1, 1)),
    ),
    "sandbox": Plan("The pytest kit's sandbox"),
    "rest": Plan("REST, against a mock that runs nothing", (10, 2), _OF_REST),
    "workerd": Plan("The handler on workerd", (5, 1), _all_but("replay", "transaction")),
}


def tables(options: Options) -> Iterator[Table]:
    interfaces, features = options.choose(_PLANS, CASES)
    targets: list[Target] = []
    for name in interfaces:
        if chosen := [feature for feature in features if feature in _PLANS[name].features]:
            yield asyncio.run(_table(name, chosen, options, targets))
    yield targets_table("The steepest growth in each interface", targets)


async def _table(name: str, features: list[str], options: Options, targets: list[Target]) -> Table:
    plan, growths = _PLANS[name], {}
    rows: list[list[Cell]] = []
    async with OPENERS[name]() as interface:
        await CASES[features[0]](interface, Job(features[0], 1, 1))  # Warm up.
        for feature in features:
            sizes = sizes_for(feature).items()
            for (label, size), usual in zip(sizes, plan.counts_for.get(feature, plan.counts), strict=False):
                counts = (1, 2) if options.quick else (usual, 10 * usual)
                few, many = await _millis_each(interface, [Job(feature, count, size) for count in counts], options)
                further = None
                if many / few > MOST_GROWTH and feature not in _ONE_PAGE:
                    further = await _growth_further_on(interface, Job(feature, counts[1], size), options)
                growth = growths[f"{feature}, {label}"] = further or many / few
                flag = "**grows faster than its work**" if growth > MOST_GROWTH else ""
                rows.append([feature, label, f"{counts[0]:,}, {counts[1]:,}", few, many, many / few, further, flag])
    steepest = max(growths, key=growths.__getitem__)
    targets.append(Target(f"{plan.title}: {steepest}", growths[steepest], "at most", MOST_GROWTH))
    figures = ["ms each, few", "ms each, many", "Growth", f"And at {_FURTHER} times more"]
    return Table(plan.title, ["Feature", "Values", "Uses", *figures, "Flag"], rows)


async def _growth_further_on(interface: Interface, job: Job, options: Options) -> float:
    """A cost that is paid once, as when values outgrow a cache, levels off. A quadratic term would now be steeper."""
    many, more = await _millis_each(interface, [job, replace(job, count=_FURTHER * job.count)], options)
    return more / many


async def _millis_each(interface: Interface, jobs: list[Job], options: Options) -> list[float]:
    """The best of several samples. Quick work gets more of them, and so does steep growth, which may be a hiccup."""
    best, began, rounds = [math.inf] * len(jobs), time.monotonic(), options.rounds_or(1)
    for done in range(1, rounds + _MOST_EXTRA_ROUNDS + 1):
        for index, job in enumerate(jobs):
            fresh = Job(job.feature, job.count, job.size)
            best[index] = min(best[index], 1000 * await CASES[job.feature](interface, fresh) / job.count)
        is_in_doubt = time.monotonic() < began + _QUICK_SECONDS or best[1] / best[0] > MOST_GROWTH
        if done >= rounds and (options.quick or not is_in_doubt):
            break
    return best
