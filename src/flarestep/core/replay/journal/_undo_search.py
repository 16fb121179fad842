"""Gets the replay of a cancelled run as far as its undos, when a deploy has put something in the way.

An engine starts no step of such a run. But the undos beyond a step are known only once it has given a result. So a
plain step, or a race's decision, is then made here with no record, which both allow.
"""

from __future__ import annotations

import asyncio
import contextvars
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from flarestep.core.ports import StepCall, TryAgain
from flarestep.core.replay.tasks._tasks import Tasks

_MOST_ATTEMPTS = 3  # with no delay between them, since nothing durable can wait any more


class UndoSearch:
    def __init__(self, tasks: Tasks, unknown_undos: Callable[[], object]) -> None:
        self._tasks, self._unknown_undos = tasks, unknown_undos
        self._in_the_way: dict[asyncio.Future[str], tuple[StepCall, contextvars.Context]] = {}
        self._dead_ends: dict[asyncio.Future[None], None] = {}
        self._all_parked: Callable[[], asyncio.Future[None]] | None = None
        self._attempts: list[asyncio.Task[None]] = []
        self._has_begun = self._awaits_parking = False

    def dead_end(self, all_parked: Callable[[], asyncio.Future[None]]) -> asyncio.Future[None]:
        """Done once the search has begun, every task has parked, and an undo is still unknown. Else it is cancelled."""
        found, self._all_parked = asyncio.get_running_loop().create_future(), all_parked
        self._dead_ends[found] = None
        found.add_done_callback(self._dead_ends.pop)
        if self._has_begun:
            self.go_on()
        return found

    def follow(
        self, call: StepCall, recorded: asyncio.Future[str], dead_end: asyncio.Future[None] | None
    ) -> asyncio.Future[str]:
        """A step that unchanged code may be waiting for too is taken to be in the way only at a dead end."""
        outcome: asyncio.Future[str] = recorded.get_loop().create_future()
        recorded.add_done_callback(partial(self._pass_on, outcome, dead_end))
        take_up = partial(self._take_up, outcome, call, contextvars.copy_context())
        if dead_end is None:
            take_up()
        else:
            dead_end.add_done_callback(lambda _: None if dead_end.cancelled() else take_up())
        return outcome

    def _take_up(self, outcome: asyncio.Future[str], call: StepCall, context: contextvars.Context) -> None:
        if not outcome.done():
            self._in_the_way[outcome] = call, context
        if self._has_begun:
            self.go_on()

    def _pass_on(
        self, outcome: asyncio.Future[str], dead_end: asyncio.Future[None] | None, recorded: asyncio.Future[str]
    ) -> None:
        self._in_the_way.pop(outcome, None)
        if dead_end is not None:
            dead_end.cancel()
        if not (outcome.done() or recorded.cancelled()):
            error = recorded.exception()  # which only a check of code against a history gives
            outcome.set_result(recorded.result()) if error is None else outcome.set_exception(error)

    def go_on(self) -> None:
        """Make the steps that are in the way, and from now on any that follow."""
        self._has_begun = True
        while self._in_the_way and self._unknown_undos():
            outcome, (call, context) = self._in_the_way.popitem()
            self._tasks.begin_work()
            self._attempts.append(asyncio.Task(self._attempt(call, outcome), loop=outcome.get_loop(), context=context))
        if self._all_parked and not self._awaits_parking and not all(each.done() for each in self._dead_ends):
            self._awaits_parking = True
            self._all_parked().add_done_callback(self._on_parked)

    def _on_parked(self, _: object) -> None:
        self._awaits_parking, is_dead_end = False, bool(self._unknown_undos())
        for each in self._dead_ends:
            each.set_result(None) if is_dead_end and not each.done() else each.cancel()

    async def _attempt(self, call: StepCall, outcome: asyncio.Future[str]) -> None:
        try:
            for number in range(1, _MOST_ATTEMPTS + 1):
                with suppress(TryAgain):
                    record = await call.attempt(number)
                    if not outcome.done():
                        outcome.set_result(record)
                    return
        finally:
            self._tasks.end_work()

    def close(self) -> None:
        self._in_the_way.clear()
        self._all_parked, self._has_begun = None, False
        for each in [*self._dead_ends, *self._attempts]:
            each.cancel()
