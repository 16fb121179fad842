"""Group commit: the calls that an event loop makes while the last batch is on its way go out together."""

import asyncio
import queue
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, Generic, TypeVar

from flarestep.runtime._store import Reply
from flarestep.runtime.stores._forks import ForkAware

Call = TypeVar("Call")

_MAX_BATCH = 512
_PATIENT_TURNS = 3


class Lane(Generic[Call]):
    __slots__ = ("busy", "calls", "flush", "futures", "loop", "was_shared")

    def __init__(self, loop: asyncio.AbstractEventLoop, flush: Callable[..., None]) -> None:
        self.loop, self.flush = loop, flush
        self.calls: list[Call] = []
        self.futures: list[Reply] = []
        self.busy = False
        self.was_shared = False


class Batcher(ForkAware, Generic[Call]):
    """`run` blocks in a thread and returns a result or an exception for each call.

    `try_in_place` may instead do the batch on the event loop, when it knows that to be quicker than two thread
    switches. It returns None to decline.
    """

    def __init__(
        self,
        run: Callable[[Sequence[Call]], Sequence[Any]],
        try_in_place: Callable[[Sequence[Call]], Sequence[Any] | None] | None = None,
    ) -> None:
        self._run, self._try_in_place = run, try_in_place
        self._local = threading.local()
        self._jobs: queue.SimpleQueue[tuple[Lane[Call], list[Call], list[Reply]] | None]
        self._jobs = queue.SimpleQueue()
        self._thread: threading.Thread | None = None
        self._starting = threading.Lock()
        self._closed = False
        super().__init__()

    def after_fork(self, *, in_child: bool) -> None:
        if in_child:
            self._local, self._starting, self._thread = threading.local(), threading.Lock(), None

    def submit(self, call: Call) -> asyncio.Future[Any]:
        loop = asyncio.get_running_loop()
        lane: Lane[Call] | None = getattr(self._local, "lane", None)
        if lane is None or lane.loop is not loop:
            lane = self._local.lane = Lane(loop, self._flush)
        future = Reply(loop=loop)
        lane.calls.append(call)
        lane.futures.append(future)
        if not lane.busy:
            lane.busy = True
            loop.call_soon(self._flush, lane)
        return future

    def close(self) -> None:
        with self._starting:
            thread, self._thread, self._closed = self._thread, None, True
        if thread is not None and thread.is_alive():
            self._jobs.put(None)
            thread.join()

    def _flush(self, lane: Lane[Call], turns: int = 0) -> None:
        # Those who shared the last batch will be back within a few turns of the loop. Going without the slower ones
        # would split them into groups that each pay for a commit from then on.
        if lane.was_shared and turns < _PATIENT_TURNS and len(lane.calls) < _MAX_BATCH and may_have_more(lane.loop):
            lane.loop.call_soon(self._flush, lane, turns + 1)
            return
        lane.was_shared = len(lane.calls) > 1
        calls, futures = lane.calls[:_MAX_BATCH], lane.futures[:_MAX_BATCH]
        del lane.calls[:_MAX_BATCH], lane.futures[:_MAX_BATCH]
        try:
            results = self._try_in_place(calls) if self._try_in_place else None
            if results is None and not self._hand_over(lane, calls, futures):
                results = self._run(calls)  # a closed store refuses at once
        except Exception as error:  # left to the loop's handler, it would strand this lane's callers for ever
            results = [error] * len(calls)
        if results is not None:
            settle(futures, results, lane)

    def _hand_over(self, lane: Lane[Call], calls: list[Call], futures: list[Reply]) -> bool:
        """Have the batch done, and then call `settle` on its loop. False if the store is closed."""
        with self._starting:
            if self._closed:
                return False
            if self._thread is None or not self._thread.is_alive():  # a fork leaves threads behind
                self._jobs = queue.SimpleQueue()
                self._thread = threading.Thread(target=self._serve, name="flarestep-store", daemon=True)
                self._thread.start()
            self._jobs.put((lane, calls, futures))
            return True

    def _serve(self) -> None:
        while job := self._jobs.get():
            lane, calls, futures = job
            try:
                results = self._run(calls)
            except Exception as error:
                results = [error] * len(calls)
            with suppress(RuntimeError):  # the loop has closed
                lane.loop.call_soon_threadsafe(settle, futures, results, lane)


def settle(futures: Sequence[Reply], results: Sequence[Any], lane: Lane[Any] | None = None) -> None:
    """Answer calls on their loop, and let the lane that they came from send its next batch."""
    for future, result in zip(futures, results, strict=True):
        if future.done():
            continue
        if isinstance(result, Exception):
            future.set_exception(result)
        else:
            future.set_result(result)
    for future in futures:  # cancelled ones too
        future.tell_observer()
    if lane is not None and lane.calls:
        lane.loop.call_soon(lane.flush, lane)
    elif lane is not None:
        lane.busy = False


def may_have_more(loop: asyncio.AbstractEventLoop) -> bool:
    """Whether anything else is about to run. Only asyncio's own loops show that."""
    return bool(getattr(loop, "_ready", True))
