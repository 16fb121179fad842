"""Retry, cancel and resume, as treatments."""

from collections.abc import Awaitable, Callable, Sequence
from typing import Any, Literal, TypeAlias, TypeVar

from flarestep.client._async_run import AsyncRun
from flarestep.client.bulk._action import Skipped, address_of
from flarestep.core.model._envelope import RunAddress
from flarestep.core.model._status import RunStatus, State
from flarestep.core.ports import Adapter
from flarestep.core.values._codec import PLAIN

T = TypeVar("T")
ControlName: TypeAlias = Literal["retry", "cancel", "resume"]

UNFINISHED = [State.QUEUED, State.SCHEDULED, State.RUNNING, State.WAITING, State.PAUSED, State.BLOCKED]
_STATES = {"retry": [State.FAILED], "cancel": UNFINISHED, "resume": [State.PAUSED, State.BLOCKED]}


class _CountedRun(AsyncRun[Any]):
    """A handle on that very instance. A run's id can stand for two, if one of them was created by hand."""

    def __init__(self, adapter: Adapter, seen: RunStatus) -> None:
        super().__init__(adapter, seen.workflow, seen.id, PLAIN)
        self._instance = address_of(seen)

    def _ask(self, request: Callable[[RunAddress], Awaitable[T]]) -> Awaitable[T]:
        return request(self._instance)


class Control:
    def __init__(self, name: ControlName, *, is_for_any_state: bool) -> None:
        """A cancel that names no state or cause is meant for its runs however far they have come since."""
        self.name: str = name
        self.states: Sequence[State] = _STATES[name]
        self._minds_change = name != "cancel" or not is_for_any_state

    async def choose(self, adapter: Adapter, listed: list[RunStatus]) -> list[RunStatus]:
        return listed

    async def apply(self, adapter: Adapter, seen: RunStatus, present: RunStatus) -> None:
        if present.state not in self.states or (self._minds_change and present.state is not seen.state):
            raise Skipped(f"It is {present.state} by now.")
        if self._minds_change and _is_in_other_trouble(seen, present):
            raise Skipped(f"It has moved on since it was counted, and is {present.state} again.")
        await getattr(_CountedRun(adapter, seen), self.name)()


def _is_in_other_trouble(seen: RunStatus, present: RunStatus) -> bool:
    """Not every backend gives each of these, in a listing and in a status."""
    signs = [(run.cause, run.troubled_at, [hold.event_type for hold in run.holds]) for run in (seen, present)]
    return any(then and now and then != now for then, now in zip(*signs, strict=True))
