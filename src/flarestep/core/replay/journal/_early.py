"""The plain steps that new code has put ahead of recorded calls.

An engine starts no step of a run that is being cancelled. But the undos beyond such a step are known only once it has
given a result. So it is then made here, with no record, which a plain step allows.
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


class EarlySteps:
    def __init__(self, tasks: Tasks, hides_undos: Callable[[], object]) -> None:
        self._tasks, self._hides_undos = tasks, hides_undos
        self._open: dict[asyncio.Future[str], tuple[StepCall, contextvars.Context]] = {}
        self._attempts: list[asyncio.Task[None]] = []
        self._is_undoing = False

    def follow(self, call: StepCall, recorded: asyncio.Future[str]) -> asyncio.Future[str]:
        outcome: asyncio.Future[str] = recorded.get_loop().create_future()
        self._open[outcome] = call, contextvars.copy_context()
        recorded.add_done_callback(partial(self._pass_on, outcome))
        if self._is_undoing:
            self.make_unrecorded()
        return outcome

    def _pass_on(self, outcome: asyncio.Future[str], recorded: asyncio.Future[str]) -> None:
        self._open.pop(outcome, None)
        if not (outcome.done() or recorded.cancelled()):
            error = recorded.exception()  # which only a check of code against a history gives
            outcome.set_result(recorded.result()) if error is None else outcome.set_exception(error)

    def make_unrecorded(self) -> None:
        """Those that are open, and any that follow."""
        self._is_undoing = True
        while self._open and self._hides_undos():
            outcome, (call, context) = self._open.popitem()
            self._tasks.begin_work()
            self._attempts.append(asyncio.Task(self._attempt(call, outcome), loop=outcome.get_loop(), context=context))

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
        self._open.clear()
        for attempt in self._attempts:
            attempt.cancel()
