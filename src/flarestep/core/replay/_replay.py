"""What the scopes of one pass over a workflow share."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable, Coroutine
from functools import partial
from inspect import CORO_CREATED, getcoroutinestate
from typing import Any, NoReturn, TypeAlias, TypeVar

from flarestep.core.define._workflow import Workflow
from flarestep.core.model._envelope import Envelope
from flarestep.core.model._holds import Explanation
from flarestep.core.model._keys import Role, StepKey
from flarestep.core.ports import StepFuture
from flarestep.core.replay._logging import HeldLines
from flarestep.core.replay._outlet import Outlet
from flarestep.core.replay._services import Services
from flarestep.core.replay.journal._blocking import Blocker
from flarestep.core.replay.journal._frontier import Frontier
from flarestep.core.replay.journal._journal import Journal
from flarestep.core.replay.tasks._blame import note_arrival, note_rise
from flarestep.core.replay.tasks._deadlines import Deadlines
from flarestep.core.replay.tasks._tasks import Tasks
from flarestep.core.sharing._port import Coordinator
from flarestep.core.values._codec import Codec, UnfitValueError
from flarestep.core.values._errors import InvalidInputError

T = TypeVar("T")
Lineage: TypeAlias = tuple[str, ...]
"""The prefixes of a scope and of those around it. A key cannot tell where it lies, since a long one is shortened."""

_MAX_REFUSALS = 100


class _Follower(asyncio.Future[str]):
    """Resumes the task that awaits it at once where asyncio allows, since a turn of a Worker's loop is slow."""

    _waker: tuple[Any, Any] | None = None

    def add_done_callback(self, fn: Any, /, *, context: Any = None) -> None:
        self._waker = (fn, context)
        super().add_done_callback(fn, context=context)

    def hand_over(self, result: str) -> None:
        if self._waker is None or asyncio.current_task() is not None:  # one task cannot run inside another
            return self.set_result(result)
        wake, context = self._waker
        self.remove_done_callback(wake)
        self.set_result(result)
        context.run(wake, self)


class Replay:
    def __init__(
        self,
        workflow: Workflow[Any, Any],
        envelope: Envelope,
        services: Services,
        tasks: Tasks,
        blocker: Blocker,
        retries: int | None = None,
    ) -> None:
        """With `retries`, it sees the run as it stood after so many."""
        self.workflow, self.envelope, self.services, self.tasks = workflow, envelope, services, tasks
        self.blocker = blocker
        self.journal: Journal = blocker.journal
        self.journal.begin_replay(retries)
        self.retries = self.journal.retries[:retries]
        self.frontier = Frontier(self.journal, tasks, blocker, self.retries)
        self.now = self.journal.engine.now
        self.deadlines = services.deadlines or Deadlines()
        self.is_sealed = False
        self.before_sealing: dict[object, Callable[[], None]] = {}
        self.has_met_error = bool(self.retries)
        """If so, a call may come to be set aside, or be looked for among those that were."""
        self.unsettled: dict[asyncio.Future[Any], Lineage] = {}
        """Steps and effects that have started. The run does not end before they do."""
        self.effects: dict[asyncio.Future[Any], Lineage] = {}
        """Side effects that have no outcome yet."""
        self.owed: list[tuple[StepKey, Coroutine[Any, Any, Any]]] = []
        """The calls that a run must not complete without awaiting: all but plain steps."""
        self.cancellations: list[str] = []
        """The ids of the notes which say that a task did not live to see the end of its sleep or wait."""
        tasks.on_error = partial(note_rise, cancellations=self.cancellations)
        tasks.on_handling = self.note_error
        self.next_payload_json: str | None = None
        """Set when the workflow continues as new."""
        self.length_readings = 0
        self.is_long = False
        self.mailboxes: dict[str, Any] = {}
        self.outlet: Outlet | None = None
        self.open_lines: dict[HeldLines, None] = {}
        self._settling: dict[str, asyncio.Task[None]] = {}
        self._refusals = 0

    def __str__(self) -> str:
        return str(self.envelope.address)

    def seal(self) -> None:
        while self.before_sealing:
            self.before_sealing.popitem()[1]()
        self.is_sealed = True
        self.tasks.on_handling = id  # or the two would keep each other in memory
        self.owed.clear()
        if self.services.deadlines is None:
            self.deadlines.close()
        for lines in self.open_lines:
            lines.go_live()

    def check_all_were_awaited(self) -> None:
        """Python would only warn, and the run would complete with a charge skipped."""
        if unstarted := [(key, call) for key, call in self.owed if getcoroutinestate(call) == CORO_CREATED]:
            given_to_tasks = {task.get_coro() for task in self.tasks.all_tasks()}
            if forgotten := [(key, call) for key, call in unstarted if call not in given_to_tasks]:
                for _, call in forgotten:
                    call.close()
                raise InvalidInputError(
                    f'The call "{forgotten[0][0].path}" of {self} was never awaited, so it did not happen. Add `await`.'
                )

    def note_error(self, error: BaseException) -> None:
        self.has_met_error = True
        self.tasks.on_error(error)
        note_arrival(error, self.tasks.strand())

    def track(self, lineage: Lineage, work: asyncio.Future[T]) -> asyncio.Future[T]:
        if not work.done():
            self.unsettled[work] = lineage
            work.add_done_callback(lambda done: self.unsettled.pop(done, None))
        return work

    def follow(self, lineage: Lineage, work: asyncio.Future[str]) -> asyncio.Future[str]:
        """`track` and `asyncio.shield` in one, for the path that every plain step takes."""
        if work.done():
            return work
        if not isinstance(work, StepFuture) or work.observer is not None:
            return asyncio.shield(self.track(lineage, work))
        self.unsettled[work] = lineage
        follower = _Follower(loop=work.get_loop())

        def relay(done: asyncio.Future[str]) -> None:
            work.observer = None
            self.unsettled.pop(done, None)
            if not follower.done():
                follower.hand_over(done.result())

        work.observer = relay
        return follower

    def note(self, lineage: Lineage, key: StepKey, decide: Callable[[], Awaitable[Any]]) -> asyncio.Future[str]:
        return self.track(lineage, self.journal.note(key, decide))

    async def replacement_for(self, key: StepKey, codec: Codec, error: UnfitValueError) -> Any:
        """Failing here would undo real work because of a deploy, so the run waits for new code or a new value."""
        why = Explanation(f"Its stored value is unreadable: {error}.", ("not-done",))
        hold = self.blocker.open(key.plus(Role.STALE, kind="wait"), why, codec)
        with self.frontier.stopped():
            return codec.decode((await hold.answer())[1])

    async def coordinator_for(self, key: StepKey, feature: str) -> Coordinator:
        """Call it from workflow code, outside a step, and only for a call that has no record yet.

        In a Worker that has no coordinator it blocks the run at `key`. The deploy that adds one replays the run.
        """
        if (coordinator := self.services.coordinator) is not None:
            return coordinator
        await self.frontier.wait_for_turn()
        why = Explanation(f"{feature} needs a coordinator, and this Worker has none.")
        hold = self.blocker.open(self.blocker.key_of_block(key, "coordinator", self.frontier.progress), why)
        with self.frontier.stopped():
            while True:
                await hold.look()

    async def steps_settled(self, prefix: str) -> None:
        """Wait until no task has a step under way, or is about to start one, in a scope or below it."""
        if (settling := self._settling.get(prefix)) is None or settling.done():  # shared, as all may fail at once
            depth = self.tasks.strand().depth - 0.001  # after its siblings, and before the task that started them all
            settling = self._settling[prefix] = self.tasks.spawn(self._see_steps_settled(prefix, depth))
        await asyncio.shield(settling)

    async def _see_steps_settled(self, prefix: str, depth: float) -> None:
        while True:
            await self.frontier.let_others_replay(depth)
            await self.tasks.pass_turns()
            if not (under_way := [work for work, lineage in self.unsettled.items() if prefix in lineage]):
                return
            await asyncio.wait(under_way)

    async def effects_settled(self, prefix: str) -> None:
        """Wait for the effects in a scope or below it. How far any other branch has come differs on replay."""
        while open_ := [work for work, lineage in self.effects.items() if prefix in lineage and not work.done()]:
            await asyncio.wait(open_)

    async def refuse(self) -> NoReturn:
        """Answer a `ctx` call that comes after the end: cancel its task, and park one that keeps trying."""
        self._refusals += 1
        if self._refusals > _MAX_REFUSALS:
            await asyncio.get_running_loop().create_future()
        raise asyncio.CancelledError
