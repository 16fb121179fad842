"""The threads that sync step bodies run in.

A thread cannot be stopped, so a body that hangs keeps its thread for good. Unlike those of `ThreadPoolExecutor`, these
do not keep the process from exiting, and one that has been given up on no longer counts toward the limit.
"""

import asyncio
import math
import threading
import time
from collections import deque
from collections.abc import Callable, Coroutine
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from functools import partial
from queue import Empty, SimpleQueue
from typing import Any, TypeAlias, TypeVar

_MOST_BODIES = 1024
_IDLE_SECONDS = 60
_REFUSED_SECONDS = 0.1
# While bodies are quicker than this, the loop waits for each, which costs half of what being woken for it does.
_QUICK_SECONDS = 0.0001

T = TypeVar("T")


class _Job:
    __slots__ = ("body", "ended", "is_watched", "outcome")

    def __init__(self, body: Callable[[], Any], is_watched: bool) -> None:
        self.body, self.outcome = body, asyncio.get_running_loop().create_future()
        self.ended: SimpleQueue[tuple[Callable[[Any], None], Any]] = SimpleQueue()
        self.is_watched = is_watched
        """Whether the loop will look into `ended` without being woken."""

    def settle(self, seconds: float = 0) -> None:
        with suppress(Empty):
            settle, value = self.ended.get(timeout=seconds)
            if not self.outcome.cancelled():
                settle(value)


_Inbox: TypeAlias = SimpleQueue[_Job | None]


class Threads:
    def __init__(self) -> None:
        self._free = _MOST_BODIES
        self._waiting: deque[_Job] = deque()
        self._idle: list[_Inbox] = []
        self._is_closed = False
        self._retry: asyncio.TimerHandle | None = None
        self._body_seconds = 0.0

    def run(self, body: Callable[[], Any]) -> asyncio.Future[Any]:
        """Cancelling the future gives the body up. If it has not started by then, it never does."""
        self._waiting.append(job := _Job(body, is_watched=False))
        self._start_waiting()
        return job.outcome

    def run_step(self, body: Callable[[], Any]) -> asyncio.Future[Any]:
        """Like `run`, but the future may be done already, so its caller has to yield to the loop by other means."""
        if self._body_seconds > _QUICK_SECONDS or self._waiting:
            return self.run(body)
        self._waiting.append(job := _Job(body, is_watched=True))
        self._start_waiting()
        job.settle(4 * _QUICK_SECONDS)
        if not job.outcome.done():
            job.is_watched = False
            job.settle()  # its thread may have ended just before that
            self._note_body(math.inf)  # or a thousand slow bodies that start together would each hold the loop
        return job.outcome

    def _note_body(self, seconds: float) -> None:
        self._body_seconds += (min(seconds, 4 * _QUICK_SECONDS) - self._body_seconds) / 16

    def close(self) -> None:
        self._is_closed = True
        while (inbox := self._take_idle()) is not None:
            inbox.put(None)

    def _start_waiting(self) -> None:
        while self._free and self._waiting:
            outcome = self._waiting[0].outcome
            if outcome.cancelled():
                self._waiting.popleft()
            elif (inbox := self._take_idle() or self._start_thread()) is not None:
                self._free -= 1
                outcome.add_done_callback(self._on_done)
                inbox.put(self._waiting.popleft())
            else:
                if self._retry is not None:
                    self._retry.cancel()
                self._retry = outcome.get_loop().call_later(_REFUSED_SECONDS, self._start_waiting)
                return

    def _on_done(self, _: object) -> None:
        self._free += 1
        self._start_waiting()

    def _take_idle(self) -> _Inbox | None:
        try:
            return self._idle.pop()
        except IndexError:
            return None

    def _start_thread(self) -> _Inbox | None:
        inbox: _Inbox = SimpleQueue()
        try:
            threading.Thread(target=self._serve, args=(inbox,), name="flarestep-step", daemon=True).start()
        except RuntimeError:  # the system allows no more threads for now
            return None
        return inbox

    def _serve(self, inbox: _Inbox) -> None:
        while self._serve_one(inbox):  # a call of its own, so that an idle thread keeps no value in memory
            pass

    def _serve_one(self, inbox: _Inbox) -> bool:
        try:
            job = inbox.get(timeout=_IDLE_SECONDS)
        except Empty:
            with suppress(ValueError):  # it has just been taken, and a job is on its way
                self._idle.remove(inbox)
                return False
            return True
        if job is None:
            return False
        outcome, began = job.outcome, time.perf_counter()
        try:
            settle, value = outcome.set_result, job.body()
        except BaseException as error:
            settle, value = outcome.set_exception, error
        self._note_body(time.perf_counter() - began)
        self._idle.append(inbox)
        job.ended.put((settle, value))
        if not job.is_watched:
            with suppress(RuntimeError):  # the loop has closed
                outcome.get_loop().call_soon_threadsafe(job.settle)
        if self._is_closed:
            self.close()
        return True


class _DefaultExecutor(ThreadPoolExecutor):
    """A loop takes no other class for its default executor, though it takes any future from it."""

    def __init__(self, threads: Threads) -> None:
        super().__init__(1)
        self._run = threads.run

    def submit(self, fn: Callable[..., Any], /, *args: Any, **options: Any) -> Any:
        return self._run(partial(fn, *args, **options))


def run_process(main: Coroutine[Any, Any, T]) -> T:
    """`asyncio.run` for a process that is flarestep's own. A step's hung `asyncio.to_thread` does not keep it alive."""
    with closing(Threads()) as threads, asyncio.Runner() as runner:
        runner.get_loop().set_default_executor(_DefaultExecutor(threads))
        return runner.run(main)
