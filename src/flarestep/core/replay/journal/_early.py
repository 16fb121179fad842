"""The plain steps that stand ahead of recorded calls: new ones, and unfinished ones that other code went on without.

An engine starts no step of a run that is being cancelled. But the undos beyond such a step are known only once it has
given a result. So it is then made here, with no record, which a plain step allows.
"""

from __future__ import annotations

import asyncio
import contextvars
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import TypeAlias

from flarestep.core.ports import StepCall, TryAgain
from flarestep.core.replay.tasks._tasks import Tasks

AllParked: TypeAlias = Callable[[], asyncio.Future[None]]
_Steps: TypeAlias = dict[asyncio.Future[str], tuple[StepCall, contextvars.Context]]

_MOST_ATTEMPTS = 3  # with no delay between them, since nothing durable can wait any more


class EarlySteps:
    def __init__(self, tasks: Tasks, hides_undos: Callable[[], object]) -> None:
        self._tasks, self._hides_undos = tasks, hides_undos
        self._open: _Steps = {}
        self._unfinished: _Steps = {}
        """Until every task has parked, the calls beyond these may be another task's, and the code unchanged."""
        self._all_parked: AllParked | None = None
        self._is_awaiting_tasks = False
        self._attempts: list[asyncio.Task[None]] = []
        self._is_undoing = False

    def follow(self, call: StepCall, recorded: asyncio.Future[str], until: AllParked | None) -> asyncio.Future[str]:
        """`until` is given for an unfinished step."""
        outcome: asyncio.Future[str] = recorded.get_loop().create_future()
        (self._open if until is None else self._unfinished)[outcome] = call, contextvars.copy_context()
        self._all_parked = until or self._all_parked
        recorded.add_done_callback(partial(self._pass_on, outcome))
        if self._is_undoing:
            self.make_unrecorded()
        return outcome

    def _pass_on(self, outcome: asyncio.Future[str], recorded: asyncio.Future[str]) -> None:
        self._open.pop(outcome, None)
        self._unfinished.pop(outcome, None)
        if not (outcome.done() or recorded.cancelled()):
            error = recorded.exception()  # which only a check of code against a history gives
            outcome.set_result(recorded.result()) if error is None else outcome.set_exception(error)

    def make_unrecorded(self) -> None:
        """Those that are open, and any that follow."""
        self._is_undoing = True
        if self._unfinished and self._all_parked is not None and not self._is_awaiting_tasks:
            self._is_awaiting_tasks = True
            self._all_parked().add_done_callback(self._open_unfinished)
        while self._open and self._hides_undos():
            outcome, (call, context) = self._open.popitem()
            self._tasks.begin_work()
            self._attempts.append(asyncio.Task(self._attempt(call, outcome), loop=outcome.get_loop(), context=context))

    def _open_unfinished(self, _: object) -> None:
        self._open |= self._unfinished
        self._unfinished, self._is_awaiting_tasks = {}, False
        self.make_unrecorded()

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
        self._open, self._unfinished, self._all_parked = {}, {}, None
        for attempt in self._attempts:
            attempt.cancel()
