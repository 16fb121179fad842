"""Each feature through each interface, at a usual size and ten times that, with small and large values."""

import asyncio
import math
import time
from collections.abc import Awaitable, Callable, Iterator, Mapping
from dataclasses import replace
from typing import NamedTuple

from scripts.benchmarks._interfaces import OPENERS, Interface
from scripts.benchmarks.features import FEATURES, Job, UndoEverythingError, echo, exercise
from scripts.benchmarks.harness._measure import check, timed
from scripts.benchmarks.harness._options import Options
from scripts.benchmarks.harness._report import MOST_GROWTH, Cell, Table, Target, targets_table

_SIZES = {"100 B": 100, "500 KB": 500_000}
_MOST_EXTRA_ROUNDS = 2
_QUICK_SECONDS = 0.2
_FURTHER = 4
_OF_A_CLIENT = ("dispatch", "batch-dispatch", "listing", "history")
_EVERYTHING = (*FEATURES, *_OF_A_CLIENT)


class Plan(NamedTuple):
    title: str
    counts: tuple[int, int] = (100, 5)
    """The usual number of uses, with small values and with large ones."""
    features: tuple[str, ...] = _EVERYTHING
    counts_for: Mapping[str, tuple[int, int]] = {}


_PLANS = {
    "async-sqlite": Plan("AsyncClient on SQLite, the worker in its process"),
    "async-redis": Plan("AsyncClient on Redis, the worker in its process"),
    "client": Plan("Client on SQLite, the worker in another process"),
    "server": Plan("The server on SQLite, over HTTP"),
    # Each event and each dispatch is a process of its own.
    "command": Plan("The command on SQLite, its start included", counts_for={"event": (1, 1), "dispatch": (1, 1)}),
    "sandbox": Plan("The pytest kit's sandbox"),
    "rest": Plan("REST, against a mock that runs nothing", (10, 2), ("event", *_OF_A_CLIENT)),
    "workerd": Plan("The handler on workerd", (5, 1), tuple(name for name in _EVERYTHING if name != "listing")),
}


def tables(options: Options) -> Iterator[Table]:
    interfaces, features = options.choose(_PLANS, _EVERYTHING)
    targets: list[Target] = []
    for name in interfaces:
        if chosen := [feature for feature in features if feature in _PLANS[name].features]:
            yield asyncio.run(_table(name, chosen, options, targets))
    yield targets_table("The steepest growth in each interface", targets)


async def _table(name: str, features: list[str], options: Options, targets: list[Target]) -> Table:
    plan, growths = _PLANS[name], {}
    rows: list[list[Cell]] = []
    async with OPENERS[name]() as interface:
        await _seconds(interface, Job(features[0], 1, 1))  # Warm up.
        for feature in features:
            for (label, size), usual in zip(_SIZES.items(), plan.counts_for.get(feature, plan.counts), strict=True):
                if feature == "sleep" and label != "100 B":  # A sleep holds no value.
                    continue
                counts = (1, 2) if options.quick else (usual, 10 * usual)
                few, many = await _millis_each(interface, [Job(feature, count, size) for count in counts], options)
                further = None
                if many / few > MOST_GROWTH and feature != "listing":  # No page is longer than the larger size.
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
            best[index] = min(best[index], 1000 * await _seconds(interface, fresh) / job.count)
        is_in_doubt = time.monotonic() < began + _QUICK_SECONDS or best[1] / best[0] > MOST_GROWTH
        if done >= rounds and (options.quick or not is_in_doubt):
            break
    return best


async def _seconds(interface: Interface, job: Job) -> float:
    match job.feature:
        case "dispatch":
            return await _dispatching(interface, interface.dispatch, job)
        case "batch-dispatch":
            return await _dispatching(interface, interface.dispatch_many, job)
        case "listing":
            await _dispatching(interface, Interface(interface.client).dispatch_many, job)
            return await timed(interface.listed(job.count), job.count, str(job))
        case "history":
            await interface.run(replace(job, feature="step"))
            return await timed(interface.step_outputs(job), [job.value] * job.count, str(job))
        case "undo":
            seconds = await timed(interface.run(job), UndoEverythingError.__name__, str(job))
            steps = (await interface.client.get(exercise, job.id).history()).steps
            check([step.state for step in steps if step.kind == "undo"], ["complete"] * job.count, str(job))
            return seconds
    seconds = await timed(interface.run(job), job.total, str(job))
    if job.feature == "child-dispatch":
        await _check_echoes(interface, job.child_ids, job)
    return seconds


async def _dispatching(interface: Interface, dispatch: Callable[[Job], Awaitable[list[str]]], job: Job) -> float:
    began = time.perf_counter()
    ids = await dispatch(job)
    seconds = time.perf_counter() - began
    await _check_echoes(interface, ids, job)
    return seconds


async def _check_echoes(interface: Interface, ids: list[str], job: Job) -> None:
    """Waiting for them also keeps them out of the next measurement."""
    outputs = [await interface.outcome(echo.name, run_id) for run_id in set(ids)]
    check(outputs, [job.value] * job.count, f"The runs of {job}")
