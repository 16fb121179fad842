"""The tasks of one execution, each known from its creation. A run can be suspended when all of them are parked."""

from __future__ import annotations

import asyncio
import math
import sys
from collections.abc import Callable, Coroutine
from contextvars import ContextVar
from typing import Any, TypeAlias, TypeVar

from flarestep.core.replay.tasks._joining import awaited_by, is_joining

T = TypeVar("T")
Trail: TypeAlias = "list[str | Trail]"
"""The ids of a task's calls in order, and among them the trails of the tasks that it started."""

# Between a future's end and its task's waking lie the callbacks of `gather` and `shield`, a turn of the loop each.
_CALLBACK_TURNS = 8
_CREATE_TASK = asyncio.create_task.__code__

_EXECUTING: ContextVar[Tasks | None] = ContextVar("flarestep_tasks", default=None)


class Strand:
    """What a replay knows about one task."""

    __slots__ = (
        "calls",
        "creator",
        "creator_calls",
        "depth",
        "failed",
        "has_ended",
        "is_from_handler",
        "is_loose",
        "is_ours",
        "last_guarded",
        "last_reached",
        "loose",
        "may_set_off_a_cancel",
        "open_calls",
        "started",
        "trail",
    )

    def __init__(self, creator: Strand | None, *, is_ours: bool) -> None:
        self.creator, self.is_ours = creator, is_ours
        self.depth: float = creator.depth + 1 if creator else 0
        self.is_from_handler: bool = creator is not None and (creator.is_from_handler or sys.exception() is not None)
        self.is_loose = self.may_set_off_a_cancel = False
        self.loose = 0
        """How many of its tasks that are alive came from `asyncio.create_task`, and so belong to no group."""
        self.has_ended = False
        self.calls = self.open_calls = 0
        self.started = 0
        """How many of the tasks that its code has started are alive."""
        self.creator_calls: int = creator.calls if creator else 0
        self.last_reached: float = creator.last_reached if creator else -1
        """How far it has come, as a position in the journal."""
        self.last_guarded: float = creator.last_guarded if creator else -1
        """The same, leaving out plain steps, which new code may put in any order."""
        self.failed: list[asyncio.Task[Any]] = []
        """The tasks that its code has started, which have ended with an error that has not reached it."""
        self.trail: Trail | None = None
        """Kept from the first error that reaches it."""
        if creator is not None and creator.trail is not None:
            self.trail = []
            creator.trail.append(self.trail)

    @property
    def is_in_workflow_code(self) -> bool:
        return not self.open_calls and (self.calls > 0 or not self.is_ours)

    def begin_again(self) -> None:
        self.last_reached = self.last_guarded = -1
        self.calls, self.open_calls, self.failed, self.trail = 0, 0, [], None

    def comes_after(self, other: Strand, call: int) -> bool:
        """Whether what this task does now can rest on the result of the other's call of that number."""
        forks: dict[Strand, float] = {self: math.inf}
        strand = self
        while strand.creator is not None:
            forks[strand.creator], strand = strand._forked_at, strand.creator
        moment: float = call
        while other not in forks and other.creator is not None:
            if not (other.is_ours or other.has_ended):  # a task of ours ends within the call that started it
                return False
            moment, other = other._forked_at, other.creator
        return forks.get(other, math.inf) > moment

    @property
    def _forked_at(self) -> float:
        """Ours start within one of the creator's calls, and the workflow's own between two."""
        return self.creator_calls + (0 if self.is_ours else 0.5)

    def follow(self, other: Strand) -> None:
        """It has waited for the other's end, and so has come at least as far."""
        self.last_reached = max(self.last_reached, other.last_reached)
        self.last_guarded = max(self.last_guarded, other.last_guarded)


class _Announcer:
    """Stands in for a loop's `create_task`. A task factory would displace a loop's own tasks, such as Pyodide's."""

    def __init__(self, create_task: Any) -> None:
        self._create_task = create_task

    def __call__(self, *args: Any, **options: Any) -> Any:
        task = self._create_task(*args, **options)
        if (tasks := _EXECUTING.get()) is not None:
            tasks.note_created(task, is_loose=sys._getframe(1).f_code is _CREATE_TASK)
        return task


class Tasks:
    __slots__ = ("_busy", "_changed", "_moves", "_strands", "on_error", "on_handling")

    def __init__(self) -> None:
        self.on_error: Callable[[BaseException], object] = id
        """Hears of an error that ends a task of the user's own, before a task group does."""
        self.on_handling: Callable[[BaseException], object] = id
        """Hears of an error that has reached the current task, before that task starts another or makes a call."""
        self._busy = 0
        self._moves = 0
        self._changed: asyncio.Future[None] | None = None
        self._strands: dict[asyncio.Task[Any], Strand] = {}

    def begin_work(self) -> None:
        """Something is under way that ends by itself: a step body, a write, a blob being read."""
        self._busy += 1

    def end_work(self) -> None:
        self._busy -= 1
        self._moves += 1
        if self._changed is not None:
            self._note_move()

    def _note_move(self, _: object = None) -> None:
        self._moves += 1
        if self._changed is not None:
            self._changed.set_result(None)
            self._changed = None

    def watch_creation(self) -> None:
        """From here on, learn of each task that the current one starts, and of theirs."""
        loop: Any = asyncio.get_running_loop()
        if not isinstance(loop.create_task, _Announcer):
            loop.create_task = _Announcer(loop.create_task)
        _EXECUTING.set(self)

    def note_created(self, task: asyncio.Task[Any], *, is_loose: bool) -> None:
        # What is started inside a `ctx` call or a step's body belongs to an engine or a library, not to the workflow.
        creator = self._strands.get(asyncio.current_task())  # type: ignore[arg-type]
        if creator is not None and creator.is_in_workflow_code and task not in self._strands:
            if (error := sys.exception()) is not None:
                self.on_handling(error)
            self._note_errors_of_tasks(creator)
            strand = self._add(task, creator, is_ours=False)
            creator.started += 1
            creator.loose += is_loose
            strand.is_loose = is_loose
            if not is_loose and (creator.loose or creator.may_set_off_a_cancel):
                # At the end of its group a loose task may be cancelled, so on replay that one has to go first.
                strand.may_set_off_a_cancel, strand.depth = True, creator.depth + 0.01

    def spawn(self, work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        """Start a task of flarestep's own, which belongs to the run and is cancelled with it."""
        task = asyncio.Task(work, loop=asyncio.get_running_loop())
        self._add(task, self._strands.get(asyncio.current_task()), is_ours=True)  # type: ignore[arg-type]
        return task

    def _add(self, task: asyncio.Task[Any], creator: Strand | None, *, is_ours: bool) -> Strand:
        strand = self._strands[task] = Strand(creator, is_ours=is_ours)
        task.add_done_callback(self._forget)
        self._moves += 1
        return strand

    def _forget(self, task: asyncio.Task[Any]) -> None:
        strand = self._strands.pop(task)
        strand.has_ended = True
        if strand.is_ours:
            if not task.cancelled():
                task.exception()  # its awaiter may have lost a race, which is no reason for asyncio to warn
        elif (creator := strand.creator) is not None:
            creator.started -= 1
            creator.loose -= strand.is_loose
            if (
                error := getattr(task, "_exception", None)
            ) is not None:  # `exception()` would silence asyncio's warning
                self.on_error(error)
                creator.failed.append(task)
            if creator.calls == strand.creator_calls and not task.cancelled():
                creator.follow(strand)  # it made no call of its own meanwhile, so it was waiting for this task
        self._note_move()

    def strand(self, task: asyncio.Task[Any] | None = None) -> Strand:
        task = task or asyncio.current_task()
        assert task is not None
        return self._strands.get(task) or self._add(task, None, is_ours=False)  # made without the loop's `create_task`

    def is_in_handler(self) -> bool:
        """Whether the current task is handling an exception, or was started by one that was."""
        return sys.exception() is not None or self.strand().is_from_handler

    def enter(self) -> Strand:
        """The current task begins a `ctx` call."""
        strand = self._strands.get(asyncio.current_task()) or self.strand()  # type: ignore[arg-type]
        if strand.failed:
            self._note_errors_of_tasks(strand)
        strand.calls += 1
        strand.open_calls += 1
        self._moves += 1
        return strand

    def _note_errors_of_tasks(self, strand: Strand) -> None:
        """Code can handle an error outside an `except` block, as after `gather(..., return_exceptions=True)`."""
        failed, strand.failed = strand.failed, []
        for task in failed:
            if getattr(task, "_log_traceback", True):  # asyncio's own note that nothing has asked for the error
                strand.failed.append(task)
            elif (error := task.exception()) is not None:
                self.on_handling(error)

    def leave(self, strand: Strand) -> None:
        strand.open_calls -= 1
        self._moves += 1

    def workflow_tasks(self) -> list[asyncio.Task[Any]]:
        """Those that run workflow code. One that has made no call and waits for the outside may be a library's."""
        return [task for task, strand in self._strands.items() if strand.calls or self._is_idle(task, strand)]

    def all_tasks(self) -> set[asyncio.Task[Any]]:
        if not self._strands:
            return set()
        return {task for task, strand in self._strands.items() if strand.is_ours}.union(self.workflow_tasks())

    def _is_idle(self, task: asyncio.Task[Any], strand: Strand) -> bool:
        return not strand.is_ours and (
            (awaited := awaited_by(task)) is None or is_joining(task, awaited, self._strands)
        )

    @property
    def is_alone(self) -> bool:
        return len(self._strands) == 1

    def is_still_since(self, mark: int) -> bool:
        return mark == self._moves and not self._busy

    async def rest(self) -> int:
        """Return once every task is parked and no work is under way, with a mark for `is_still_since`."""
        while True:
            while self._busy:
                await self._next_move()
            if await self.are_parked() and not self._busy:
                return self._moves

    async def pass_turns(self) -> bool:
        """Let every task that has just been woken get to its next `ctx` call. True if any has moved."""
        moves = self._moves
        for _ in range(_CALLBACK_TURNS):
            await asyncio.sleep(0)
        return moves != self._moves

    async def are_parked(self) -> bool:
        """Whether each other task waits for the engine or for another. If not, it returns once that may differ."""
        moves = self._moves
        for _ in range(_CALLBACK_TURNS):
            await asyncio.sleep(0)
            if moves != self._moves:
                return False
        current = asyncio.current_task()
        for task, strand in self._strands.items():
            if task is current:
                continue
            if (awaited := awaited_by(task)) is None:
                return False
            if strand.is_in_workflow_code and not is_joining(task, awaited, self._strands):
                await self._next_move(awaited)
                return False
        return True

    async def _next_move(self, *or_end_of: asyncio.Future[Any]) -> None:
        if self._changed is None:
            self._changed = asyncio.get_running_loop().create_future()
        await asyncio.wait([self._changed, *or_end_of], return_when=asyncio.FIRST_COMPLETED)
