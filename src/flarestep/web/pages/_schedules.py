"""Each schedule with its last firings, those that it has missed, and its next."""

import asyncio
from datetime import datetime
from itertools import islice
from typing import NamedTuple

from starlette.responses import Response

from flarestep.core.cron._cron import Cron
from flarestep.core.model._status import RunStatus, State
from flarestep.core.values._durations import MINUTE, from_epoch_millis, to_epoch_millis
from flarestep.runtime._rows import DEFAULT_RETENTION
from flarestep.web._visit import Visit, if_supported

MOST_COUNTED = 100
_FIRINGS_SHOWN = 14
_TIMES_SHOWN = 3
_GRACE_MILLIS = 2 * MINUTE
_REFRESH_SECONDS = 30


class Firing(NamedTuple):
    at: datetime
    state: str
    """That of its run; or `due`, `missed`, or `no-run` where one may have been pruned or was never owed."""
    run: RunStatus | None


class Schedule(NamedTuple):
    workflow: str
    cron: Cron
    next_times: list[datetime]
    firings: list[Firing] | None
    """Oldest first. None if the backend cannot list a schedule's runs."""
    last_run: Firing | None
    missed: int


async def schedules(visit: Visit) -> Response:
    crons = [(workflow.name, cron) for workflow in visit.registry or () for cron in workflow.crons]
    rows = await asyncio.gather(*(_schedule(visit, *each) for each in crons))
    visit.keep_current(_REFRESH_SECONDS if rows else None, "schedules")
    return visit.render(
        "schedules.html",
        schedules=sorted(rows, key=lambda row: (not _is_troubled(row), row.next_times[0].timestamp())),
        has_registry=visit.registry is not None,
        most_counted=MOST_COUNTED,
    )


def _is_troubled(row: Schedule) -> bool:
    return bool(row.missed or (row.last_run and row.last_run.state in (State.FAILED, State.BLOCKED)))


async def _schedule(visit: Visit, workflow: str, cron: Cron) -> Schedule:
    after = now = visit.client.adapter.now()
    zone = cron.timetable.zone
    times = [from_epoch_millis(after := cron.next_after(after)).astimezone(zone) for _ in range(_TIMES_SHOWN)]
    page = await if_supported(visit.client.page(workflow=workflow, schedule=cron.name, limit=_FIRINGS_SHOWN))
    if page is None:
        return Schedule(workflow, cron, times, None, None, 0)
    prefix = cron.run_key(workflow, 0).removesuffix("1970-01-01T00:00:00.000Z")
    runs = {to_epoch_millis(key.removeprefix(prefix)): run for run in page.runs if prefix in (key := run.key or "")}
    firings = firings_of(cron, runs, now)
    last_run = next((each for each in reversed(firings) if each.run), None)
    missed = sum(each.state == "missed" for each in firings)
    return Schedule(workflow, cron, times, firings[-_FIRINGS_SHOWN:], last_run, missed)


def firings_of(cron: Cron, runs: dict[int, RunStatus], now: int) -> list[Firing]:
    """`runs` are by the time that each was for. The oldest firing comes first."""
    timetable, since = cron.timetable, cron.since_millis
    # A run at a time that the schedule lacks is from before an edit, and today's times were not owed then.
    edited = [time for time in runs if next(timetable.newest_first(time - 1, time), None) is None]
    earliest = max(edited, default=-1 if since is None else since - 1)
    owed_from = min(runs, default=now) if since is None or len(runs) == _FIRINGS_SHOWN else earliest
    # Failed runs are kept longer than others, so a gap among old ones may only be what has been pruned.
    kept_from = min([now - DEFAULT_RETENTION.usual, *(time for time in runs if runs[time].state is State.COMPLETE)])
    wanted = _FIRINGS_SHOWN if owed_from == now else MOST_COUNTED + 1
    times = islice(timetable.newest_first(max(earliest, owed_from if runs else -1), now), wanted)

    def state_at(time: int) -> str:
        if time in runs:
            return runs[time].state.value
        if time > now - _GRACE_MILLIS:
            return "due"
        return "missed" if time > max(owed_from, kept_from) else "no-run"

    return [
        Firing(from_epoch_millis(time).astimezone(timetable.zone), state_at(time), runs.get(time))
        for time in sorted({*times, *runs})
    ]
