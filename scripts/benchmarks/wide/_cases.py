"""How each feature is timed. A case gives the seconds that a job took, and raises if its results are wrong."""

import asyncio
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from dataclasses import replace
from functools import partial
from typing import Any, TypeAlias

from scripts.benchmarks.features import FEATURES, Job, UndoEverythingError, exercise
from scripts.benchmarks.harness._measure import check, timed
from scripts.benchmarks.wide._interfaces import Interface, outcome_of

Case: TypeAlias = Callable[[Interface, Job], Awaitable[float]]

_POLL_SECONDS = 0.02


async def _check_outcomes(interface: Interface, workflow: str, ids: list[str], expected: Any, job: Job) -> None:
    """Waiting for them also keeps them out of the next measurement."""
    outcomes = [await outcome_of(interface.client.get(workflow, run_id)) for run_id in set(ids)]
    check(outcomes, [expected] * job.count, f"The runs of {job}")


async def _until_counted(interface: Interface, number: int, **where: Any) -> None:
    """On Cloudflare the index is a little behind."""
    async with asyncio.timeout(300):
        while (await interface.client.counts(**where)).total != number:
            await asyncio.sleep(_POLL_SECONDS)


async def _in_a_run(interface: Interface, job: Job) -> float:
    return await timed(interface.run(job), job.total, str(job))


async def _child_dispatch(interface: Interface, job: Job) -> float:
    seconds = await _in_a_run(interface, job)
    await _check_outcomes(interface, "echo", job.child_ids, job.value, job)
    return seconds


async def _undo(interface: Interface, job: Job) -> float:
    seconds = await timed(interface.run(job), UndoEverythingError.__name__, str(job))
    steps = (await interface.client.get(exercise, job.id).history()).steps
    check([step.state for step in steps if step.kind == "undo"], ["complete"] * job.count, str(job))
    return seconds


async def _dispatch(options: Callable[[int], dict[str, Any]], interface: Interface, job: Job) -> float:
    began = time.perf_counter()
    ids = [await interface.dispatch("echo", job.value, **options(index)) for index in range(job.count)]
    seconds = time.perf_counter() - began
    await _check_outcomes(interface, "echo", ids, job.value, job)
    return seconds


async def _batch_dispatch(interface: Interface, job: Job) -> float:
    began = time.perf_counter()
    ids = await interface.dispatch_many("echo", job)
    seconds = time.perf_counter() - began
    await _check_outcomes(interface, "echo", ids, job.value, job)
    return seconds


async def _to_the_end(workflow: str, interface: Interface, job: Job) -> float:
    began = time.perf_counter()
    await _check_outcomes(interface, workflow, await interface.dispatch_many(workflow, job), job.value, job)
    return time.perf_counter() - began


async def _continue(interface: Interface, job: Job) -> float:
    began = time.perf_counter()
    run_id = await interface.dispatch("relay", [job.count, job.value])
    check(await outcome_of(interface.client.get("relay", run_id)), job.value, str(job))
    return time.perf_counter() - began


async def _send_or_start(interface: Interface, job: Job) -> float:
    began = time.perf_counter()
    await interface.send_or_start(replace(job, feature="event"))
    check(await outcome_of(interface.client.get(exercise, job.id)), job.total, str(job))
    return time.perf_counter() - began


async def _listing(interface: Interface, job: Job) -> float:
    await _batch_dispatch(Interface(interface.client), job)
    return await timed(interface.listed(job.count), job.count, str(job))


async def _history(in_pages: bool, interface: Interface, job: Job) -> float:
    await interface.run(replace(job, feature="step"))
    return await timed(interface.step_outputs(job, in_pages=in_pages), [job.value] * job.count, str(job))


async def _stream(interface: Interface, job: Job) -> float:
    await interface.run(replace(job, feature="step-publish"))
    return await timed(interface.streamed(job), [job.value] * job.count, str(job))


@asynccontextmanager
async def _sleepers(interface: Interface, job: Job) -> AsyncIterator[None]:
    await interface.client.dispatch_many("sleeper", [None] * job.count, tags={"job": job.id})
    await _until_counted(interface, job.count, workflow="sleeper", state="waiting")
    yield
    await interface.client.cancel(tags={"job": job.id})
    await _until_counted(interface, job.count, tags={"job": job.id}, state="cancelled")


async def _among_sleepers(verb: Callable[[Interface, Job], Awaitable[int]], interface: Interface, job: Job) -> float:
    async with _sleepers(interface, job):
        return await timed(verb(interface, job), job.count, str(job))


async def _fail_and_alert(interface: Interface, job: Job) -> list[str]:
    alerts = (await interface.client.counts(workflow="alert")).total
    ids = await interface.dispatch_many("flaky", job)
    await _check_outcomes(interface, "flaky", ids, "ConnectionError", job)
    await _until_counted(interface, alerts + job.count, workflow="alert", state="complete")
    return ids


async def _alert(interface: Interface, job: Job) -> float:
    began = time.perf_counter()
    await _fail_and_alert(interface, job)
    return time.perf_counter() - began


async def _bulk_retry(interface: Interface, job: Job) -> float:
    ids = await _fail_and_alert(interface, job)
    await _until_counted(interface, job.count, tags={"job": job.id}, state="failed")
    seconds = await timed(interface.control_all("retry", job), job.count, str(job))
    await _check_outcomes(interface, "flaky", ids, job.value, job)
    return seconds


CASES: dict[str, Case] = {
    **dict.fromkeys(FEATURES, _in_a_run),
    "child-dispatch": _child_dispatch,
    "undo": _undo,
    "dispatch": partial(_dispatch, lambda _: {}),
    "priority-and-group": partial(_dispatch, lambda index: {"priority": index % 3, "group": f"tenant-{index}"}),
    "batch-dispatch": _batch_dispatch,
    "run-limit": partial(_to_the_end, "limited"),
    "debounce": partial(_to_the_end, "debounced"),
    "continue": _continue,
    "send-or-start": _send_or_start,
    "listing": _listing,
    "history": partial(_history, False),
    "history-pages": partial(_history, True),
    "stream": _stream,
    "tags": partial(_among_sleepers, lambda interface, job: interface.listed(job.count, job)),
    "counts": partial(_among_sleepers, lambda interface, job: interface.counted(job)),
    "overview": partial(_among_sleepers, lambda interface, _: interface.waiting_in_overview("sleeper")),
    "replay": partial(_among_sleepers, lambda interface, _: interface.replayed("sleeper")),
    "bulk-cancel": partial(_among_sleepers, lambda interface, job: interface.control_all("cancel", job)),
    "bulk-retry": _bulk_retry,
    "alert": _alert,
}
_HOLD_NO_VALUE = ("sleep", "patch", "tags", "counts", "overview", "replay", "bulk-cancel")
_OF_A_STREAM = ("publish", "step-publish", "stream")


def sizes_for(feature: str) -> dict[str, int]:
    """An item of a stream may have 64 KiB."""
    large = {"50 KB": 50_000} if feature in _OF_A_STREAM else {"500 KB": 500_000}
    return {"100 B": 100} | ({} if feature in _HOLD_NO_VALUE else large)
