"""Starts the runs that schedules call for. Any number of processes may do so at once.

Each version of a schedule, meaning its expression and its zone, has a cursor of its own. The cursors of the other
versions tell it which times were theirs to serve, so that neither an edit nor its rollback catches up on those.
"""

from collections import defaultdict
from typing import Any

from flarestep.core.cron._cron import Cron
from flarestep.core.define._cron_runs import cron_envelope
from flarestep.core.define._registry import Registry
from flarestep.core.define._workflow import Workflow
from flarestep.core.model._envelope import Envelope
from flarestep.core.values._durations import MINUTE
from flarestep.core.values._names import digest
from flarestep.runtime._formats import fresh_salt, new_run
from flarestep.runtime._key_use import KeyUse
from flarestep.runtime._store import Store

# A version that leaves a time unserved for this long, while another goes on, has been replaced and is not merely late.
_REPLACED_AFTER_MILLIS = 5 * MINUTE


class Scheduler:
    def __init__(self, store: Store, registry: Registry, key_use: KeyUse | None = None) -> None:
        self._store, self._key_use = store, key_use
        self._schedules = [(workflow, cron) for workflow in registry for cron in workflow.crons]
        self._cursors: dict[str, int] = {}

    def next_due(self) -> int | None:
        now = self._store.now()
        return min(
            (cron.next_after(self._cursors.get(_key(w, cron), now)) for w, cron in self._schedules), default=None
        )

    async def tick(self) -> list[Envelope]:
        if not self._schedules:
            return []
        versions: defaultdict[str, dict[str, int]] = defaultdict(dict)
        for key, cursor in (await self._store.cursors()).items():
            versions[_schedule_of(key)][key] = cursor
        started = []
        for workflow, cron in self._schedules:
            others = versions[_schedule_of(key := _key(workflow, cron))]
            own = others.pop(key, None)
            started += await self._advance(workflow, cron, own, max(others.values(), default=None))
        return started

    async def _advance(
        self, workflow: Workflow[Any, Any], cron: Cron, cursor: int | None, rival: int | None
    ) -> list[Envelope]:
        key = _key(workflow, cron)
        while move := _next_move(cron, cursor, rival, now := self._store.now()):
            to, occurrences = move
            due = [cron_envelope(workflow, cron, occurrence, now) for occurrence in occurrences]
            if due and self._key_use is not None:
                await self._key_use.check()
            cursor = await self._store.advance_cursor(key, cursor, to, [new_run(each, fresh_salt()) for each in due])
            if due and cursor == to:
                self._cursors[key] = to
                return due
        if cursor is not None:
            self._cursors[key] = cursor
        return []


def _next_move(cron: Cron, cursor: int | None, rival: int | None, now: int) -> tuple[int, list[int]] | None:
    """Where the cursor goes, and the occurrences to start. `rival` is the latest cursor of any other version."""
    if cursor is None:
        # A schedule owes nothing for the time before it was first seen, unless it is wholly new and says since when.
        return now if rival is not None or cron.since_millis is None else min(cron.since_millis - 1, now), []
    if (following := cron.next_after(cursor)) > now:
        # The version in force keeps its cursor fresh, which dates its end should another come back.
        return (now, []) if rival is not None and rival <= cursor <= now - MINUTE else None
    if rival is not None and following < rival - _REPLACED_AFTER_MILLIS:
        # Not as far as now, or two versions that take turns would each take the other for its replacement.
        return next(cron.timetable.newest_first(cursor, now), following), []
    return now, cron.due(cursor, now)


def _key(workflow: Workflow[Any, Any], cron: Cron) -> str:
    return f"{workflow.name}:{cron.name}:{digest(cron.schedule, cron.timezone)[:8]}"


def _schedule_of(key: str) -> str:
    return key.rpartition(":")[0]
