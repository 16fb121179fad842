"""The methods of `Client` that act on many runs. A caller's functions are kept off the thread of the client's loop."""

from __future__ import annotations

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Callable, Coroutine
from typing import TYPE_CHECKING, Any, TypeVar, Unpack

from flarestep.client.bulk._methods import BulkOptions, filter_among

if TYPE_CHECKING:
    from flarestep.client.bulk._action import BulkAction
    from flarestep.client.bulk._controlling import ControlName
    from flarestep.client.bulk._resolving import Judge
    from flarestep.core.model._answers import Answer

T = TypeVar("T")


class BulkMethods(ABC):
    @abstractmethod
    def _call(self, request: Callable[[Any], Coroutine[Any, Any, T]]) -> T: ...

    def retry(self, **options: Unpack[BulkOptions]) -> BulkAction:
        return self._control_all("retry", options)

    def cancel(self, **options: Unpack[BulkOptions]) -> BulkAction:
        return self._control_all("cancel", options)

    def resume(self, **options: Unpack[BulkOptions]) -> BulkAction:
        return self._control_all("resume", options)

    def resolve(
        self, step: str, answer: Answer | Judge, *, attempt: int | None = None, **options: Unpack[BulkOptions]
    ) -> BulkAction:
        from flarestep.client.bulk._planning import plan_resolution

        given = _in_a_thread(answer) if callable(answer) else answer
        where = _read_here(options)
        planned = self._call(lambda client: plan_resolution(client.adapter, step, given, attempt, where))
        return self._carry_out(planned, options)

    def _control_all(self, name: ControlName, options: BulkOptions) -> BulkAction:
        from flarestep.client.bulk._planning import plan_control

        where = _read_here(options)
        return self._carry_out(self._call(lambda client: plan_control(client.adapter, name, where)), options)

    def _carry_out(self, action: BulkAction, options: BulkOptions) -> BulkAction:
        from flarestep.client.bulk._action import advance, is_confirmed

        if is_confirmed(action, options.get("confirm")):
            while self._call(lambda client: advance(action, client.adapter)):
                if (on_progress := options.get("on_progress")) is not None:
                    on_progress(action)
        return action


def _in_a_thread(judge: Callable[..., Any]) -> Judge:
    return lambda status, hold: asyncio.to_thread(judge, status, hold)


def _read_here(options: BulkOptions) -> dict[str, Any]:
    """`runs=` may be a generator that itself calls the client."""
    where = filter_among(options)
    return where | {"runs": list(where["runs"])} if hasattr(where.get("runs"), "__next__") else where
