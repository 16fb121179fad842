"""The methods of `AsyncClient` that act on many runs. They load the rest on first use, to spare a Worker's start."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any, Unpack

from flarestep.client._finding import ListOptions

if TYPE_CHECKING:
    from flarestep.client.bulk._action import BulkAction
    from flarestep.client.bulk._controlling import ControlName
    from flarestep.client.bulk._resolving import Judge
    from flarestep.core.model._answers import Answer
    from flarestep.core.model._status import RunStatus
    from flarestep.core.ports import Adapter


class BulkOptions(ListOptions, total=False):
    runs: Iterable[RunStatus]
    """In place of a filter: these runs, if they are still as they were."""
    confirm: Callable[[BulkAction], bool] | None
    """Gets the runs once they are counted, unless there are none. Nothing is done if it returns False."""
    on_progress: Callable[[BulkAction], object] | None


def filter_among(options: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in options.items() if name not in ("confirm", "on_progress")}


class AsyncBulkMethods:
    adapter: Adapter

    async def retry(self, **options: Unpack[BulkOptions]) -> BulkAction:
        """Retry the failed runs that match a filter, each once."""
        return await self._control_all("retry", options)

    async def cancel(self, **options: Unpack[BulkOptions]) -> BulkAction:
        """Cancel the unfinished runs that match a filter, and so undo their steps."""
        return await self._control_all("cancel", options)

    async def resume(self, **options: Unpack[BulkOptions]) -> BulkAction:
        """Resume the paused and blocked runs that match a filter."""
        return await self._control_all("resume", options)

    async def resolve(
        self, step: str, answer: Answer | Judge, *, attempt: int | None = None, **options: Unpack[BulkOptions]
    ) -> BulkAction:
        """Answer the runs that match a filter and are blocked at `step`.

        `answer` is best a function of a run's status and its hold, which asks the provider, and returns None if it
        cannot tell. One answer for all effects in doubt needs `troubled_before`, and goes only to `attempt`, or to 1.
        """
        from flarestep.client.bulk._planning import plan_resolution

        planned = await plan_resolution(self.adapter, step, answer, attempt, filter_among(options))
        return await self._carry_out(planned, options)

    async def _control_all(self, name: ControlName, options: BulkOptions) -> BulkAction:
        from flarestep.client.bulk._planning import plan_control

        return await self._carry_out(await plan_control(self.adapter, name, filter_among(options)), options)

    async def _carry_out(self, action: BulkAction, options: BulkOptions) -> BulkAction:
        from flarestep.client.bulk._action import advance, is_confirmed

        if is_confirmed(action, options.get("confirm")):
            while await advance(action, self.adapter):
                if (on_progress := options.get("on_progress")) is not None:
                    on_progress(action)
        return action
