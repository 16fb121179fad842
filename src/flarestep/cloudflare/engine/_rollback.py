"""Undos, as Cloudflare's rollback handlers.

The engine learns of a handler only when a replay reaches its step, and it gives up at the first one that it lacks. So
the newest step with an undo is asked for ahead of the replay. If a rollback then begins early, or the code no longer
reaches every step, that step's handler lets the replay catch up and runs the remaining undos itself.

The local engine also forgets every handler if it is resumed before the paused execution has noticed the pause. That
execution then goes on. So its newest handler runs the remaining undos too, and a failure adds a step to have one.

A handler is told no attempt number, and the engine has let go of a delay function by the time it would call it. So the
attempts are counted here and their delays spent here, where waiting costs nothing. If the isolate is lost, the count
starts again, which only ever makes the undo more patient.
"""

import asyncio
import contextvars
import os
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from typing import Any

from flarestep.client.cloudflare._closing import UNDOS
from flarestep.client.cloudflare._marks import ALL_UNDONE, LONGEST_ATTEMPT
from flarestep.cloudflare._feed import answer_of
from flarestep.cloudflare._platform import platform
from flarestep.cloudflare.engine._attempts import MOST_RETRIES, Attempts, OpenStep
from flarestep.cloudflare.engine._calls import Calls
from flarestep.cloudflare.engine._journal import Begun
from flarestep.core.model._failure import Failure, cancelled_with, undo_missing
from flarestep.core.model._records import has_result, write_failure
from flarestep.core.model._status import State
from flarestep.core.ports import Engine, Postponed, StepCall, TryAgain, UndoCall, UndoFailed
from flarestep.core.replay.journal._journal import constant
from flarestep.core.values._durations import MINUTE
from flarestep.core.values._retry_after import MOST_POSTPONEMENTS

_LONGEST_PAUSE = 10 * MINUTE  # a longer delay is spread over several of the engine's attempts
_SPARE_ATTEMPTS = 200
_MISSING = undo_missing(None).type
CATCHING_UP_SECONDS = 300


class _Undo:
    """One step's undo. A call that the engine has timed out goes on, and the next one waits its turn behind it."""

    def __init__(self, step: OpenStep, calls: Calls) -> None:
        self._step, self._platform_step, self._journal = step, calls.step, calls.journal
        self._turn = asyncio.Lock()
        self._attempts = self._pause_left = 0
        self._last_failure: TryAgain | None = None
        self._is_done = False

    async def attempt(self, undo: UndoCall, output: str | None) -> None:
        async with self._turn:
            if (body := self._step.body) is not None:
                await asyncio.wait([body])
            record = await self._journal.record_in(self._step.name, output) if output else self._step.record
            if self._is_done or not undo.applies(record):
                return
            await self._serve_delay()
            self._attempts += 1
            try:
                await self._attempt_when_let(undo, record)
            except TryAgain as again:
                self._last_failure, self._pause_left = again, again.delay_millis
                raise
            self._is_done = True

    async def _attempt_when_let(self, undo: UndoCall, record: str | None) -> None:
        postponements = 0
        while True:
            try:
                return await undo.attempt(record, self._attempts)
            except Postponed as later:
                if (postponements := postponements + (later.last_record is not None)) > MOST_POSTPONEMENTS:
                    raise UndoFailed(later.failure) from None
                await platform.pause(self._platform_step, later.delay_millis)

    async def _serve_delay(self) -> None:
        if pause := min(self._pause_left, _LONGEST_PAUSE):
            await platform.pause(self._platform_step, pause)
            self._pause_left -= pause
        if self._pause_left and self._last_failure is not None:
            raise TryAgain(self._pause_left, self._last_failure.failure)


class Rollbacks:
    def __init__(self, calls: Calls, attempts: Attempts, steps: Mapping[str, OpenStep]) -> None:
        self._calls, self._attempts, self._steps = calls, attempts, steps
        self._undos: dict[str, _Undo] = {}
        self._handlers: dict[str, None] = {}  # in the order of their steps' beginning
        self._ahead: set[str] = set()
        self._known_to_engine: set[str] = set()
        self._awaited: dict[str, asyncio.Future[None]] = {}
        self._is_sealed = False
        self._are_forgotten: bool | None = None

    def options(self, step: OpenStep) -> Any:
        """The last argument of `step.do`."""
        self._handlers[step.name] = None
        if (undo := _undo_of(step)) is None:
            self._ahead.add(step.name)
        limit = MOST_RETRIES if undo is None else min(undo.max_attempts + _SPARE_ATTEMPTS, MOST_RETRIES)
        config = {"retries": {"limit": limit, "delay": 0, "backoff": "constant"}, "timeout": LONGEST_ATTEMPT}
        return platform.js_object({"rollback": platform.keep(partial(self._handle, step)), "rollbackConfig": config})

    def has_handler(self, step: OpenStep) -> bool:
        return step.name in self._handlers

    def note_known_to_engine(self, step: OpenStep) -> None:
        if step.name in self._handlers:
            self._known_to_engine.add(step.name)
            if (known := self._awaited.pop(step.name, None)) is not None:
                known.set_result(None)

    async def until_next_is_known(self) -> None:
        """The engine takes the handler of an unfinished step only with its next attempt, which is then held back."""
        calls = self._calls
        left = [each.name for each in calls.journal.steps() if each.name in self._handlers and not each.has_undo_ended]
        if left and left[-1] not in self._known_to_engine and (answer := calls.asked[f"step:{left[-1]}"]) is not None:
            known = self._awaited[left[-1]] = calls.loop.create_future()
            await asyncio.wait([answer, known], return_when=asyncio.FIRST_COMPLETED)

    async def catch_up(self) -> None:
        """Let the replay go through the records. A step that it has only asked for may yet have other arguments."""
        if not self._is_sealed and any(each.origin == "undoable" for each in self._calls.journal.steps()):
            with suppress(TimeoutError):
                await asyncio.wait_for(self._calls.caught_up(), CATCHING_UP_SECONDS)

    async def are_forgotten(self) -> bool:
        """Such a resume leaves the instance queued for as long as the old execution goes on."""
        if self._are_forgotten is None and self._handlers:
            self._are_forgotten = False
            with suppress(platform.PlatformError, TimeoutError):
                status = await answer_of(self._calls.journal.instance.status())
                self._are_forgotten = platform.member(status, "status") == "queued"
        return bool(self._are_forgotten)

    def _handle(self, step: OpenStep, info: Any) -> Any:
        self._calls.is_undoing = True
        work = partial(self._roll_back_or_report, step, platform.member(info, "output"))
        return self._attempts.answer(work, contextvars.Context())

    async def _roll_back_or_report(self, step: OpenStep, output: str | None) -> None:
        try:
            await self._roll_back(step, output)
        except UndoFailed as failed:  # a run that has failed has raised its alert already, and a cancelled one has not
            if self._calls.reporter is not None and failed.failure.type != ALL_UNDONE:
                await self._calls.reporter.tell_of_end(State.CANCELLED, cancelled_with(failed.failure))
            raise

    async def _roll_back(self, step: OpenStep, output: str | None) -> None:
        if not self._is_sealed:
            self._calls.reach_undos()
            await self.catch_up()
            self._is_sealed = True
            self._calls.seal()
        is_known = await self._undo(step, output)
        if await self.are_forgotten():
            self._known_to_engine.clear()
        elif is_known and step.name not in self._ahead:
            return
        journal = self._calls.journal
        since = [name for name in self._handlers if f"step:{name}" not in journal.begun]
        steps = journal.steps() + [Begun("step", name, origin="undoable") for name in since]
        own = [each.name for each in steps].index(step.name)
        older = [each for each in reversed(steps[:own]) if each.origin != "plain"]
        if is_known and all(each.name in self._known_to_engine for each in older if each.origin == "undoable"):
            return
        await self._undo_the_rest([] if is_known else [steps[own]], older)

    async def _undo(self, step: OpenStep | None, output: str | None = None) -> bool:
        """False if the code has given no undo for it, or one with other arguments than the step had."""
        if step is None or (undo := _undo_of(step)) is None:
            return False
        own = self._undos.setdefault(step.name, _Undo(step, self._calls))
        try:
            await asyncio.Task(own.attempt(undo, output), loop=self._calls.loop, context=step.context.copy())
        except UndoFailed as failed:
            if failed.failure.type == _MISSING:
                return False
            raise
        return True

    async def _undo_the_rest(self, unknown: list[Begun], older: list[Begun]) -> None:
        """It always ends in an error, which is the only way to keep the engine from going on to the same steps."""
        for begun in older:
            step = self._steps.get(begun.name)
            if not await self._undo(step) and (begun.origin == "undoable" or (step and _undo_of(step))):
                unknown.append(begun)
        if missing := [each.name for each in unknown if await self._may_have_acted(each)]:
            raise UndoFailed(_lacking(missing))
        raise UndoFailed(Failure(ALL_UNDONE, "This handler has run the remaining undos itself, and none has failed."))

    async def _may_have_acted(self, step: Begun) -> bool:
        return has_result(await self._calls.journal.record(step.name)) if step.done else not step.never_ran


async def add_a_handler(engine: Engine) -> None:
    """Its step's record is a failure, so that no later execution thinks that it has anything to undo."""
    record = write_failure(Failure("Resumed", "This step stands for the undos that the engine forgot."), engine.now())
    nothing = UndoCall(lambda _record, _number: constant(None), lambda _record: False, 1, MINUTE)
    await engine.do(StepCall(UNDOS + os.urandom(6).hex(), lambda _number: constant(record), 1, MINUTE, undo=nothing))


def _undo_of(step: OpenStep) -> UndoCall | None:
    return None if step.call is None else step.call.undo


def _lacking(steps: list[str]) -> Failure:
    listed = ", ".join(f'"{step}"' for step in steps[:20]) + f" and {len(steps) - 20} more" * (len(steps) > 20)
    cause = f"The code has no undo for {listed}, or did not reach it with the same arguments."
    return Failure(_MISSING, f"{cause} Undo that by hand. Every other undo has run.", steps[0])
