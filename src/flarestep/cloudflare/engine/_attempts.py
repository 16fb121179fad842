"""One step as the engine knows it, and how each of its attempts is run and answered."""

import asyncio
import contextvars
import re
from collections.abc import Awaitable, Callable
from functools import lru_cache
from typing import Any

from flarestep.client.cloudflare._marks import LONGEST_ATTEMPT, marked_timeout
from flarestep.client.cloudflare._wording import is_cpu_limit
from flarestep.cloudflare._platform import platform
from flarestep.cloudflare.engine._calls import Calls
from flarestep.cloudflare.engine._journal import HELD_BACK, STILL_RUNNING, TURNED_AWAY, WAITS
from flarestep.core.model._failure import Failure
from flarestep.core.model._packing import pack
from flarestep.core.ports import Postponed, StepCall, TryAgain, UndoFailed
from flarestep.core.replay._logging import LOGGER
from flarestep.core.replay.tasks._tasks import Tasks
from flarestep.core.values._durations import HOUR, MINUTE, SECOND
from flarestep.core.values._retry import CRASH_ALLOWANCE, MAX_ATTEMPTS
from flarestep.core.values._retry_after import MOST_POSTPONEMENTS

MOST_RETRIES = MAX_ATTEMPTS + CRASH_ALLOWANCE
_SLICE_MILLIS = LONGEST_ATTEMPT - MINUTE
_SHORT_WAIT = SECOND
_DELAY = re.compile(r"Retrying in (\d+) ms\. ")


class OpenStep:
    def __init__(self, name: str, idle_attempts: int, postponements: int = 0) -> None:
        self.name, self.idle_attempts, self.postponements = name, idle_attempts, postponements
        self.call: StepCall | None = None
        """None until a replay has reached it."""
        self.context = contextvars.Context()
        self.owner: Tasks | None = None
        self.nonce: str | None = None
        self.taken_up: asyncio.Future[None] | None = None
        self.body: asyncio.Task[Any] | None = None
        self.outlasting: asyncio.Task[Any] | None = None
        """A body that has outlasted one of the engine's attempts."""
        self.record: str | None = None
        self.packed: str | None = None

    def take_up(self, call: StepCall, context: contextvars.Context, owner: Tasks, nonce: str | None) -> None:
        self.call, self.context, self.owner, self.nonce = call, context, owner, nonce
        if self.taken_up is not None and not self.taken_up.done():
            self.taken_up.set_result(None)


class _Idle(Exception):
    """Ends one of the engine's attempts without counting as one of the step's."""

    def __init__(self, delay_millis: int, reason: str) -> None:
        self.delay_millis, self.reason = delay_millis, reason


def _read_delay(info: Any) -> int:
    found = _DELAY.search(str(platform.member(platform.member(info, "error"), "message")))
    return int(found[1]) if found else SECOND


@lru_cache(maxsize=1)
def _delay_function() -> Any:
    return platform.keep_for_ever(_read_delay)


@lru_cache(maxsize=128)
def step_config(max_attempts: int, timeout_millis: int, undoable: bool, may_wait: bool = False) -> Any:
    # Both are set beyond ours, so that our code decides when a step has failed and can record why.
    may_idle = undoable or may_wait or timeout_millis > _SLICE_MILLIS
    limit = MOST_RETRIES if may_idle else max_attempts + CRASH_ALLOWANCE
    retries = {"limit": limit, "delay": _delay_function(), "backoff": "constant"}
    timeout = marked_timeout(timeout_millis + MINUTE, undoable=undoable)
    return platform.js_object({"retries": retries, "timeout": timeout})


class Attempts:
    """Runs a body only for a replay that has asked for it, and only once the journal is known to be whole."""

    def __init__(self, calls: Calls, count_firing: Callable[[str, int], int]) -> None:
        self._calls, self._count_firing = calls, count_firing
        self._first: tuple[str, int] | None = None
        self._check: asyncio.Task[Any] | None = None
        self._running: set[asyncio.Task[Any]] = set()
        self.is_checked = False
        self.never_ran: set[str] = set()

    def cancel(self) -> None:
        for task in self._running:
            task.cancel()

    def answer(self, work: Callable[[], Awaitable[str | None]], context: contextvars.Context) -> Any:
        """The promise of an attempt's outcome."""
        deferred = platform.Deferred()
        self._start(self._answer(work, deferred), context)
        return deferred.promise

    def _start(self, work: Any, context: contextvars.Context) -> asyncio.Task[Any]:
        # Not by `create_task`, to which Pyodide adds a callback that costs a turn of its slow event loop.
        self._running.add(task := asyncio.Task(work, loop=self._calls.loop, context=context.copy()))
        return task

    async def _answer(self, work: Callable[[], Awaitable[str | None]], deferred: Any) -> None:
        try:
            deferred.resolve(await work())
        except Postponed as later:
            mark = WAITS if later.last_record is None else TURNED_AWAY
            deferred.reject("Waiting", f"Retrying in {later.delay_millis}{mark}{await self._message(later.failure)}")
        except TryAgain as again:
            deferred.reject("Error", f"Retrying in {again.delay_millis} ms. {await self._message(again.failure)}")
        except _Idle as idle:
            deferred.reject("Error", f"Retrying in {idle.delay_millis} ms. {idle.reason}")
        except UndoFailed as failed:
            deferred.reject("NonRetryableError", f"NonRetryableError: {await self._message(failed.failure)}")
        except BaseException as error:
            if not (isinstance(error, Exception) or is_cpu_limit(error)):
                raise
            # The next attempt takes it for a crash.
            deferred.reject("Error", await self._message(Failure.capture(error)))
        finally:
            self._running.discard(asyncio.current_task())

    async def _message(self, failure: Failure) -> str:
        seal = self._calls.journal.seal
        return (failure if seal is None else await seal.seal_failure(failure)).to_message()

    def begin(self, step: OpenStep, info: Any, *, is_guarded: bool) -> Any:
        """What the engine calls for each attempt."""
        calls, deferred, number = self._calls, platform.Deferred(), int(platform.member(info, "attempt"))
        if calls.is_undoing:
            return deferred.promise
        self._first = self._first or (step.name, number)
        call = step.call if step.owner is calls.tasks else None
        must_check = not self.is_checked and (is_guarded or calls.journal.may_have_past)
        must_check = must_check and not (calls.is_paused and self._is_retry(step))
        if call is None or must_check or calls.journal.has_rollback_begun or call.timeout_millis > _SLICE_MILLIS:
            self._start(self._answer(lambda: self._run_with_care(step, number, must_check), deferred), step.context)
        else:
            step.body = self._start(self._answer(lambda: self._run(step, number), deferred), step.context)
        return deferred.promise

    def _is_retry(self, step: OpenStep) -> bool:
        """It needs no check, which after a pause would take the calls of later executions for missed ones."""
        begun = self._calls.journal.begun.get(f"step:{step.name}")
        return begun is not None and not begun.never_ran

    async def _run(self, step: OpenStep, number: int) -> str:
        assert step.call is not None
        number -= step.idle_attempts
        number = number if step.nonce is None else self._count_firing(step.nonce, number)
        self._tell_observer(step, None)
        try:
            try:
                step.record = await step.call.attempt(number)
            except Postponed as later:
                step.record = await self._wait_out(step, number, later)
        except Postponed as later:
            step.postponements += later.last_record is not None
            if later.last_record is None or step.postponements <= MOST_POSTPONEMENTS:
                step.idle_attempts += 1
                self._tell_observer(step, later)
                raise
            step.record = later.last_record
        except TryAgain as again:
            step.postponements = 0
            self._tell_observer(step, again)
            raise
        seal = self._calls.journal.seal
        step.packed = pack(step.record) if seal is None else await seal.pack(step.name, step.record)
        return step.packed

    def _tell_observer(self, step: OpenStep, again: TryAgain | None) -> None:
        if self._calls.observer is not None:
            self._calls.observer.note_attempt(step.name, again)

    async def _wait_out(self, step: OpenStep, number: int, later: Postponed) -> str:
        """A short wait is spent inside the attempt. Ending that takes an error, which the runtime logs."""
        calls, until = self._calls, self._calls.now() + _SHORT_WAIT
        while later.last_record is None and later.delay_millis <= _SHORT_WAIT and calls.now() < until:
            await platform.pause(calls.step, later.delay_millis)
            if step.call is None or step.owner is not calls.tasks or not calls.takes_attempts:
                break
            try:
                return await step.call.attempt(number)
            except Postponed as again:
                later = again
        raise later

    async def _run_with_care(self, step: OpenStep, number: int, must_check: bool) -> str:
        if (body := step.outlasting) is None:
            await self._wait_for_leave(step, number, must_check)
            body = step.body = self._start(self._run(step, number), step.context)
            body.add_done_callback(self._running.discard)
        # A body may take longer than Cloudflare allows an attempt. It then runs on through several of them.
        await platform.wait_at_most(self._calls.step, body, _SLICE_MILLIS)
        step.outlasting = None if body.done() else body
        if not body.done():
            step.idle_attempts += 1
            raise _Idle(0, STILL_RUNNING)
        return str(body.result())

    async def _wait_for_leave(self, step: OpenStep, number: int, must_check: bool) -> None:
        calls = self._calls
        begun = calls.journal.begun.get(f"step:{step.name}")
        if number == 1 or (begun is not None and begun.never_ran):
            self.never_ran.add(step.name)
        if must_check and not self.is_checked and calls.takes_attempts:
            if self._check is None or self._check.done():  # if it is done, it was cut short by a crash
                self._check = self._start(self._check_journal(), contextvars.Context())
                self._check.add_done_callback(self._running.discard)
            await asyncio.wait([self._check])
        while step.owner is not calls.tasks and calls.takes_new_calls:
            step.taken_up, caught_up = calls.loop.create_future(), calls.run_errand(calls.caught_up())
            await asyncio.wait([step.taken_up, caught_up], return_when=asyncio.FIRST_COMPLETED)
            caught_up.cancel()
            if not step.taken_up.done():
                break
        if step.owner is not calls.tasks or not calls.takes_attempts or (must_check and not self.is_checked):
            step.idle_attempts += 1
            raise _Idle(min(SECOND * 4 ** min(step.idle_attempts - 1, 9), HOUR), HELD_BACK)
        self.never_ran.discard(step.name)

    async def _check_journal(self) -> None:
        assert self._first is not None
        journal = self._calls.journal
        if not await journal.is_whole(*self._first, self._calls.asked):
            LOGGER.warning("The %s had read only part of its history, so it is replayed again.", journal.run)
            self._calls.spoil()
        self.is_checked = True
