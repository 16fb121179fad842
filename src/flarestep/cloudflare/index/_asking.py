"""The index as a Worker uses it. A search asks every shard, and a report goes to that of its run."""

import asyncio
import dataclasses
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from flarestep.cloudflare._asking import call_object
from flarestep.cloudflare.index._entries import KEY_PREFIX, SHARDS, Report, Standing, is_indexed, read_listed, shard_of
from flarestep.core.model._envelope import Envelope, RunAddress
from flarestep.core.model._status import RunFilter, RunPage, State
from flarestep.core.replay._current import CURRENT, CurrentStep
from flarestep.core.replay._logging import LOGGER
from flarestep.core.sharing.index._paging import cursor_after, window_of
from flarestep.core.values._errors import WorkflowError
from flarestep.core.values._json import dumps, loads

if TYPE_CHECKING:
    from flarestep.core.model.finding._overview import Counts, Overview

_PATIENCE_SECONDS = 2.0
_REPORTS_AT_ONCE = 200


class Index:
    def __init__(self, namespace: Any) -> None:
        self._namespace = namespace

    async def _ask(self, shard: int, verb: str, *arguments: Any, retries: int = 2) -> Any:
        message = (shard, verb, dumps(arguments))
        return loads(await call_object(self._namespace, f"{KEY_PREFIX}{shard}", "index", message, retries))

    async def _ask_all(self, verb: str, *arguments: Any) -> list[Any]:
        """It fails if any shard does, since a part of the runs would pass for all of them."""
        return list(await asyncio.gather(*(self._ask(shard, verb, *arguments) for shard in range(SHARDS))))

    # Telling it, which never raises and never takes long.

    async def _tell(self, shard: int, verb: str, *arguments: Any) -> bool:
        try:
            async with asyncio.timeout(_PATIENCE_SECONDS):
                await self._ask(shard, verb, *arguments, retries=0)
        except (WorkflowError, TimeoutError) as error:
            LOGGER.warning("The index of runs is out of reach, so a listing may be behind. %s", error)
            return False
        return True

    async def report(self, reports: Sequence[Report]) -> bool:
        """True if the index has them all."""
        shards: dict[int, list[Report]] = {}
        for each in reports:
            shards.setdefault(shard_of(RunAddress(each.workflow, each.instance_id)), []).append(each)
        batches = [
            self._tell(shard, "report", own[first : first + _REPORTS_AT_ONCE])
            for shard, own in shards.items()
            for first in range(0, len(own), _REPORTS_AT_ONCE)
        ]
        return await batches[0] if len(batches) == 1 else all(await asyncio.gather(*batches))

    async def note_started(self, envelopes: Sequence[Envelope], *, generation_at: int = 0) -> None:
        """So that a run is listed while Cloudflare keeps it queued.

        What may be a later generation needs a time from before its start, to replace the end of the one before.
        """
        if isinstance(CURRENT.get(), CurrentStep):  # a run may make only so many requests
            return
        queued, runs = Standing(State.QUEUED), filter(is_indexed, envelopes)
        await self.report([Report.of(each, generation_at, queued, is_first=not generation_at) for each in runs])

    async def look_at(self, run: RunAddress) -> None:
        """For a change that the run itself may never hear of."""
        await self._tell(shard_of(run), "look", run.instance_id)

    # The `Finder` port.

    async def list_runs(self, where: RunFilter, limit: int, cursor: str | None) -> RunPage:
        window_of(where, limit, cursor)  # which refuses a strange cursor
        shards = await self._ask_all("list", dataclasses.asdict(where), limit + 1, cursor)
        found = sorted((row for rows in shards for row in rows), key=lambda row: row[:2], reverse=True)
        following = cursor_after(*found[limit - 1][:2]) if len(found) > limit else None
        return RunPage([read_listed(row[2:]) for row in found[:limit]], following)

    async def count_runs(self, where: RunFilter) -> "Counts":
        from flarestep.core.model.finding._overview import CountRow, Counts

        shards = await self._ask_all("count", dataclasses.asdict(where))
        return Counts.from_rows(CountRow(name, State(state), runs) for rows in shards for name, state, runs in rows)

    async def overview(self, workflow: str | None, now: int) -> "Overview":
        from flarestep.core.model.finding._overview import Overview, Survey

        return Overview.from_surveys(list(map(Survey.read, await self._ask_all("survey", workflow))), now)
