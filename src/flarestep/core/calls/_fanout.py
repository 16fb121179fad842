"""`ctx.parallel` and `ctx.map`.

Which items run must not depend on timing, or a replay after a failure would start new ones or miss an undo. So an
item starts only if it lies within `concurrency` places of the first that has not succeeded, or if a recorded decision
has let the others go on past a slow one.
"""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable, Iterable
from functools import partial
from typing import Any, TypeVar

from flarestep.core.model._keys import Role, StepKey
from flarestep.core.replay._ledger import Ledger
from flarestep.core.replay._scope import Scope
from flarestep.core.replay.journal._call import Call, Weight
from flarestep.core.replay.tasks._blame import first_of, origin_of
from flarestep.core.replay.tasks._tasks import Strand
from flarestep.core.values._errors import InvalidInputError

T = TypeVar("T")

_PATIENCE_SECONDS = 0.1  # how long a slow item may hold up the rest before a step is spent on passing it
_PENDING: Any = object()


class _FanOut:
    def __init__(
        self,
        scope: Scope,
        key: StepKey,
        job: Callable[[Scope, int], Awaitable[Any]],
        size: int,
        width: int,
        keep_going: bool,
    ) -> None:
        self._scope, self._key, self._job = scope, key, job
        self._size, self._width, self._keep_going = size, width, keep_going
        self._results: list[Any] = [_PENDING] * size
        self._failures: dict[int, BaseException] = {}
        self._running: dict[asyncio.Task[Any], Scope] = {}
        self._next = self._head = self._owed = 0
        self._granted = size if keep_going else 0
        self._closed = self._is_left_behind = False
        self._slow_head = -1
        self._asking: asyncio.Task[None] | None = None
        self._moved = asyncio.Event()
        self._ledger = Ledger(scope.replay, scope.gate.lineage, key.plus(Role.PASS), self._decide, self._apply)
        # Ended items gather here, so that a later one starts from the scope as it was, whatever the timing.
        self._ended = scope.branch(key, "")
        self._strand = scope.replay.tasks.strand()
        self._reach = Strand(self._strand, is_ours=True)

    async def run(self) -> list[Any]:
        dead_end = self._scope.replay.frontier.dead_end() if self._width < self._size else None
        if dead_end is not None:
            dead_end.add_done_callback(self._owe_items_with_undos)
        try:
            while self._start_items() or self._running or self._needs_ledger():
                if self._asking is None and self._needs_ledger():
                    self._asking = self._scope.replay.tasks.spawn(self._ask())
                self._moved.clear()
                await self._moved.wait()
                if self._is_left_behind:
                    raise asyncio.CancelledError
        finally:
            for task in [*self._running, self._asking, dead_end]:
                if task is not None:
                    task.cancel()
        self._scope.join(self._ended, self._strand)
        self._strand.follow(self._reach)
        if not self._failures:
            for result in self._results if self._keep_going else ():
                if isinstance(result, Exception):
                    self._scope.replay.note_error(result)
            return self._results
        error = first_of([self._failures[index] for index in sorted(self._failures)])
        if self._closed:
            origin_of(error).records.append(self._ledger.last_key.id)
        raise error

    def _owe_items_with_undos(self, dead_end: asyncio.Future[None]) -> None:
        """A deploy may have lowered the concurrency, and in a cancelled run no item ends to make room for another."""
        if not dead_end.cancelled():
            stem = self._key.branch("").removesuffix("/")
            scopes = (key.scope for key in self._scope.replay.journal.unknown_undos() if key.scope.startswith(stem))
            labels = {scope.removeprefix(stem).partition("/")[0] for scope in scopes}
            self._owed = max((index + 1 for index in range(self._size) if str(index) in labels), default=0)
            self._moved.set()

    def _limit(self) -> int:
        return min(max(self._head + self._width, self._granted), self._size)

    def _start_items(self) -> bool:
        scope, limit = self._scope, self._limit()
        first = self._next
        while self._next < self._owed or (self._next < limit and len(self._running) < self._width):
            branch = scope.branch(self._key, str(self._next))
            branch.concurrent = branch.is_positional = True
            task = scope.replay.tasks.spawn(branch.perform(partial(self._job, branch, self._next)))
            task.add_done_callback(partial(self._on_item_end, self._next))
            self._running[task] = branch
            self._next += 1
        return self._next > first

    def _on_item_end(self, index: int, task: asyncio.Task[Any]) -> None:
        self._ended.join(self._running.pop(task), self._reach)
        # A race cancels a loser, but not the tasks that it has started. Those are cancelled at their next call.
        self._is_left_behind |= task.cancelled() and self._scope.gate.has_lost
        error = RuntimeError(f'Item {index} of "{self._key}" was cancelled') if task.cancelled() else task.exception()
        if error is None or (self._keep_going and isinstance(error, Exception)):
            self._results[index] = task.result() if error is None else error
        else:
            self._failures[index] = error
        while self._head < self._size and self._results[self._head] is not _PENDING:
            self._head += 1
        self._moved.set()

    def _needs_ledger(self) -> bool:
        if self._closed or self._next == self._size:
            return False
        return bool(self._failures) or (self._next >= self._limit() and len(self._running) < self._width)

    async def _ask(self) -> None:
        head, tasks = self._head, self._scope.replay.tasks
        try:
            if not (self._failures or self._ledger.is_replaying) and head != self._slow_head:
                tasks.begin_work()
                try:
                    await asyncio.sleep(_PATIENCE_SECONDS)
                finally:
                    tasks.end_work()
            if self._failures or head == self._head:
                self._slow_head = head
                await self._ledger.read_until(lambda: not (self._needs_ledger() and self._ledger.is_replaying))
                if self._failures and self._needs_ledger():  # they may come of a bad deploy, which must leave no mark
                    await self._scope.gate.catch_up(Call(self._key.plus(Role.PASS), Weight.PROGRESS))
                await self._ledger.read_until(lambda: not self._needs_ledger())
        finally:
            self._asking = None
            self._moved.set()

    def _decide(self) -> int | None:
        return None if self._failures else self._next + self._width

    def _apply(self, granted: int | None) -> None:
        self._closed = granted is None
        self._granted = max(self._granted, granted or 0)
        self._moved.set()


async def fan_out(
    scope: Scope, key: StepKey, job: Callable[[Scope, int], Awaitable[Any]], size: int, width: int, keep_going: bool
) -> list[Any]:
    return await _FanOut(scope, key, job, size, width, keep_going).run()


def in_order(items: Iterable[T]) -> list[T]:
    if isinstance(items, set | frozenset):
        raise InvalidInputError("A set's order changes between processes, so a replay would mix up items. Sort it.")
    return list(items)


def check_room(scope: Scope, name: StepKey, steps: int) -> None:
    left = scope.replay.journal.steps_left()
    if left is not None and steps > left:
        raise InvalidInputError(
            f'"{name}" in {scope.replay} needs at least {steps:,} steps and the run has {left:,} left. '
            "Handle several items in each step, hand parts to child runs with ctx.call, or on a paid plan raise "
            "limits.steps in wrangler.toml together with max_steps on the entrypoint."
        )
