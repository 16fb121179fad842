"""Since when a schedule has had its present times, which is as far back as it may be caught up.

Instances are all the state that a Worker has, and a finished one is soon forgotten. So each version of a schedule that
catches up leaves a bookmark: a run that is delayed for a century, whose metadata holds the version and that time. A
schedule's bookmarks are numbered from 1, and the last is in force. A rollback is one more version.
"""

from datetime import timedelta
from itertools import islice
from typing import Any

from flarestep.cloudflare._binding import BindingAdapter
from flarestep.cloudflare.index._entries import BOOKMARK_PREFIX
from flarestep.core.cron._cron import Cron
from flarestep.core.model._envelope import RunAddress, make_envelope
from flarestep.core.values._durations import CENTURY, DAY, LONGEST, to_epoch_millis, to_iso
from flarestep.core.values._errors import WorkflowError
from flarestep.core.values._names import digest, id_for_key, to_instance_id

_NEVER = timedelta(milliseconds=CENTURY - LONGEST)
_LONGEST_RETENTION = 30 * DAY
# In occurrences. They thin out, since a firing may make only so many calls.
_AGES_SEARCHED = frozenset(int(1.25**power) for power in range(-1, 38))


class Bookmarks:
    def __init__(self, adapter: BindingAdapter, workflow: str, cron: Cron) -> None:
        self._adapter, self._workflow, self._cron = adapter, workflow, cron
        self._version = {"cronName": cron.name, "cronSchedule": cron.schedule, "cronTimezone": cron.timezone}

    async def in_force_since(self, now: int) -> int:
        """The earliest time that may be started. A version that is new is bookmarked, and owes nothing before now."""
        if not (last := await self._last()):
            # One that skips costs no bookmark, unless it has to end the time of a version that catches up.
            return 0 if self._cron.missed == "skip" else await self._add(1, await self._seen_firing(now) or now)
        if (facts := await self._metadata(self._address(last))) is None:
            if not (await self._adapter.status(self._address(last))).state.finished:
                return now  # it is still queued
        elif self._version.items() <= facts.items():
            return min(to_epoch_millis(facts["cronSince"]), now)
        return await self._add(last + 1, now)

    def _address(self, number: int) -> RunAddress:
        run_id = f"{BOOKMARK_PREFIX}{digest(self._cron.name)[:12]}-{number}"
        return RunAddress(self._workflow, to_instance_id(self._workflow, run_id))

    async def _last(self) -> int:
        """By doubling and halving, since two versions that take turns in a gradual deploy leave many."""
        present, absent = 0, 1
        while await self._adapter.exists(self._address(absent)):
            present, absent = absent, 2 * absent
        while (middle := (present + absent) // 2) > present:
            exists = await self._adapter.exists(self._address(middle))
            present, absent = (middle, absent) if exists else (present, middle)
        return present

    async def _metadata(self, run: RunAddress) -> dict[str, Any] | None:
        envelope = (await self._adapter.history(run)).envelope
        return None if envelope is None else envelope.metadata

    async def _add(self, number: int, since: int) -> int:
        bookmark = make_envelope(
            self._workflow,
            "null",
            self._adapter.now(),
            id=self._address(number).instance_id,
            delay=_NEVER,
            metadata=self._version | {"cronSince": to_iso(since)},
        )
        [result] = await self._adapter.create([bookmark])
        if isinstance(result, WorkflowError):
            raise result
        return since

    async def _seen_firing(self, now: int) -> int | None:
        """With no bookmark, only a run that this very expression started shows that it was in force by then."""
        cron = self._cron
        past = cron.timetable.newest_first(now - _LONGEST_RETENTION, now - 1)
        for age, occurrence in enumerate(islice(past, max(_AGES_SEARCHED) + 1)):
            if age not in _AGES_SEARCHED:
                continue
            run = RunAddress(self._workflow, id_for_key(self._workflow, cron.run_key(self._workflow, occurrence)))
            if await self._adapter.exists(run):
                return occurrence if (await self._metadata(run) or {}).get("cronSchedule") == cron.schedule else None
        return None
