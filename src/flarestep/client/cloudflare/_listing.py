"""Cloudflare's list of a Workflow's instances, which shows one that has handed its run on as complete."""

from collections.abc import Awaitable, Callable

from flarestep.client.cloudflare._marks import is_generation_id
from flarestep.core.model._status import RunFilter, RunPage, RunStatus, State
from flarestep.core.values._durations import MINUTE, to_epoch_millis

LARGEST_PAGE = 100
_HANDOVER_MILLIS = 10 * MINUTE  # how long before or after an instance's end the next generation may be created


class Listing:
    """Only a request for each instance can tell those apart, so that is made only where there are generations."""

    def __init__(
        self,
        fetch: Callable[[RunFilter, int, str | None], Awaitable[RunPage]],
        is_superseded: Callable[[RunStatus], Awaitable[bool]],
    ) -> None:
        self._fetch, self._is_superseded = fetch, is_superseded
        self._has_seen_generations = False

    async def page(self, where: RunFilter, limit: int, cursor: str | None) -> RunPage:
        page = await self._fetch_and_watch(where, limit, cursor)
        complete = [run for run in page.runs if run.state is State.COMPLETE]
        # With no such filter, later generations have been listed before the earlier.
        may_hide_some = where.state is not None or where.created_before is not None
        if self._has_seen_generations or (complete and may_hide_some and await self._may_have_heirs(where, complete)):
            superseded = [run for run in complete if await self._is_superseded(run)]
            return RunPage([run for run in page.runs if run not in superseded], page.cursor)
        return page

    async def _fetch_and_watch(self, where: RunFilter, limit: int, cursor: str | None) -> RunPage:
        page = await self._fetch(where, limit, cursor)
        self._has_seen_generations |= any(is_generation_id(run.instance_id) for run in page.runs)
        return page

    async def _may_have_heirs(self, where: RunFilter, runs: list[RunStatus]) -> bool:
        """Looks among the instances created around their ends, for as long as that is cheaper than asking each."""
        if len(ends := [to_epoch_millis(run.updated_at) for run in runs if run.updated_at]) < len(runs):
            return True
        around, cursor = (
            RunFilter(where.workflow, None, min(ends) - _HANDOVER_MILLIS, max(ends) + _HANDOVER_MILLIS),
            None,
        )
        for _ in runs:
            cursor = (await self._fetch_and_watch(around, LARGEST_PAGE, cursor)).cursor
            if self._has_seen_generations or cursor is None:
                return self._has_seen_generations
        return True
