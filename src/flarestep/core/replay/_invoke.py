"""Calls a user's function, sync or async, under a timeout."""

import asyncio
import contextvars
import time
from collections.abc import Awaitable, Callable
from functools import partial
from inspect import isawaitable
from typing import Any

from flarestep.core.model._failure import sole_cause
from flarestep.core.replay._current import CURRENT, CurrentStep
from flarestep.core.replay._interceptor import Invocation
from flarestep.core.replay._replay import Replay
from flarestep.core.replay.tasks._deadlines import Deadlines
from flarestep.core.values._errors import NonRetryableError


class BodyStillRunning(TimeoutError):
    """A side effect's thread has outlived its timeout by so long that it was given up on."""


def invoke(replay: Replay, step: CurrentStep, call: Invocation) -> Awaitable[Any]:
    return _invoke(replay, step, call) if replay.services.interceptor is None else _intercept(replay, step, call)


async def _intercept(replay: Replay, step: CurrentStep, call: Invocation) -> Any:
    assert replay.services.interceptor is not None
    token = CURRENT.set(step)
    try:
        return await replay.services.interceptor.around_attempt(step, call, partial(_invoke, replay, step))
    finally:
        CURRENT.reset(token)


async def _invoke(replay: Replay, step: CurrentStep, call: Invocation) -> Any:
    task = asyncio.current_task()
    assert task is not None
    thread: _InThread | None = None
    token = CURRENT.set(step)
    due = replay.deadlines.start(task, call.timeout_millis / 1000)
    try:
        if call.is_async:
            return await call.fn(*call.args)
        if replay.services.run_in_thread is None:
            result = call.fn(*call.args)
            if task.get_loop().time() > due and not isawaitable(result):
                raise _timeout(call)
        else:
            thread = _InThread(call, replay.services.run_in_thread)
            if thread.outcome.done() and step.has_published:
                await asyncio.sleep(0)  # its items are still on their way from the thread
            result = await thread.result(replay.deadlines, task)
        return await result if isawaitable(result) else result
    except asyncio.CancelledError as error:
        if not replay.deadlines.has_expired(task):
            if task.cancelling():
                raise
            raise RuntimeError("The body awaited something that was cancelled") from error
        if thread is not None and call.outlast_thread and not await replay.deadlines.outlast(thread.outcome):
            # A second attempt of an undo must not run beside the first.
            hung = NonRetryableError if step.phase == "undo" else BodyStillRunning
            raise hung(f"{_timeout(call)} Its thread had not ended, and may still take effect.") from None
        raise _timeout(call) from None
    except ExceptionGroup as group:
        if (cause := sole_cause(group)) is group:
            raise
        raise cause from cause.__cause__
    except (Exception, KeyboardInterrupt, GeneratorExit):
        raise
    except BaseException as error:  # such as SystemExit, which would otherwise stop the worker and every run on it
        if replay.services.is_crash(error):
            raise
        raise RuntimeError(f"The body raised {error!r}") from error
    finally:
        if thread is not None:
            thread.give_up()
        replay.deadlines.stop(task)
        CURRENT.reset(token)


class _InThread:
    """A sync body. Its time counts from when a thread takes it up, and if it is given up before that it never runs."""

    __slots__ = ("_began_at", "_call", "outcome")

    def __init__(self, call: Invocation, run_in_thread: Callable[[Callable[[], Any]], asyncio.Future[Any]]) -> None:
        self._call = call
        self._began_at: float | None = None
        self.outcome = run_in_thread(partial(contextvars.copy_context().run, self._run))

    def _run(self) -> Any:
        self._began_at = time.monotonic()
        try:
            return self._call.fn(*self._call.args)
        except StopIteration as error:  # a future cannot carry it
            raise RuntimeError("The body raised StopIteration") from error

    async def result(self, deadlines: Deadlines, task: asyncio.Task[Any]) -> Any:
        while True:
            try:
                return await asyncio.shield(self.outcome)
            except asyncio.CancelledError:
                spent = 0 if self._began_at is None else time.monotonic() - self._began_at
                left = self._call.timeout_millis / 1000 - spent
                if left <= 0 or not deadlines.has_expired(task):
                    raise
                deadlines.stop(task)
                deadlines.start(task, left)
                if task.cancelling():  # it was cancelled for another reason too
                    raise

    def give_up(self) -> None:
        if not self.outcome.cancel() and not self.outcome.cancelled():
            self.outcome.exception()  # one that came too late is no reason for asyncio to warn


def _timeout(call: Invocation) -> TimeoutError:
    return TimeoutError(f"It did not end within {call.timeout_millis / 1000:g} s. Raise timeout= if it needs longer.")
