"""The calls that one stay in `run` makes to the JavaScript `step` object, and what the engine's errors mean for it."""

import asyncio
from collections.abc import Callable, Coroutine, Mapping
from typing import Any, NamedTuple, Protocol

from flarestep.client.cloudflare import _wording as wording
from flarestep.cloudflare._platform import platform
from flarestep.cloudflare.engine._journal import Journal
from flarestep.core.model._failure import Failure
from flarestep.core.model._holds import Hold
from flarestep.core.model._status import State
from flarestep.core.ports import TryAgain
from flarestep.core.replay._interceptor import Outcome
from flarestep.core.replay.tasks._tasks import Tasks


class Halt(NamedTuple):
    """The error with which `run` has to end."""

    name: str
    message: str


class Reporter(Protocol):
    """Raises the alerts for what only the engine gets to know."""

    async def tell_of_end(self, state: State, error: Failure, *, is_certain: bool = True) -> None: ...

    async def tell_of_block(self, hold: Hold) -> None: ...


class Observer(Protocol):
    """Follows whether the run is at work, waits or has ended."""

    explanations: Mapping[str, str]
    """Those of the current replay's holds."""

    def note_call(self, call_id: str) -> None:
        """A call has been made, or has been answered."""

    def note_attempt(self, name: str, again: TryAgain | None) -> None:
        """An attempt of a step begins, or has ended and asks for another."""

    def note_outcome(self, outcome: Outcome) -> None: ...

    def note_halt(self, message: str) -> None:
        """`run` is about to end with an error of the engine's."""


class Calls:
    """The engine takes a second call by one name for a new one. So each is made once, and its answer is shared.

    That lets a call be made ahead of the replay, and lets the workflow be replayed again without leaving `run`.
    """

    def __init__(self, step: Any, journal: Journal) -> None:
        self.step, self.journal = step, journal
        self.now = platform.clock_of(step)
        self.loop = asyncio.get_running_loop()
        self.tasks = Tasks()
        """Those of the current replay. Only what is recorded counts as work, so they rest once it has caught up."""
        self.asked: dict[str, asyncio.Future[Any] | None] = {}
        """By `kind:name`. None stands for a record that has been handed on."""
        self.halted: asyncio.Future[Halt] = self.loop.create_future()
        self.rebuilding: asyncio.Future[None] = self.loop.create_future()
        """Set when the engine turns out to be replaying the run only to collect its undos."""
        self.spoiled: asyncio.Future[None] = self.loop.create_future()
        """Set when the current replay has to be given up for another."""
        self.stalled: asyncio.Future[None] = self.loop.create_future()
        """Set when a replay that follows the start of a rollback makes a call which is never going to be answered."""
        self.is_undoing = False
        """Whether the engine is running the rollback beside this execution."""
        self._is_closed = False
        self.seal: Callable[[], object] = lambda: None
        """Stops the current replay."""
        self.reach_undos: Callable[[], None] = lambda: None
        """Tells the current replay that a rollback has begun."""
        self.on_step_limit: Callable[[str], None] = lambda _: None
        self.reporter: Reporter | None = None
        self.observer: Observer | None = None
        self._errands: set[asyncio.Task[Any]] = set()

    @property
    def takes_new_calls(self) -> bool:
        return not (self.is_undoing or self.journal.has_rollback_begun or self._is_closed or self.halted.done())

    @property
    def is_paused(self) -> bool:
        return self.halted.done() and wording.is_pause(self.halted.result().message)

    @property
    def takes_attempts(self) -> bool:
        """Also after a pause, since the local engine gives a retry to every execution that was waiting for it.

        If two of them hold it back, the engine fails the run.
        """
        if self.is_paused:
            return not (self.is_undoing or self.journal.has_rollback_begun)
        return self.takes_new_calls

    def ask(self, call_id: str, begin: Callable[[], Any]) -> asyncio.Future[Any]:
        if (pending := self.asked.get(call_id)) is None:
            pending = self.asked[call_id] = asyncio.ensure_future(begin(), loop=self.loop)
            if self.observer is not None:
                self.observer.note_call(call_id)
        return pending

    def ask_ahead(self, call_id: str, begin: Callable[[], Any]) -> asyncio.Future[Any]:
        """An error counts only once the replay asks too."""
        pending = self.ask(call_id, begin)
        pending.add_done_callback(self._note_early_answer)
        return pending

    def _note_early_answer(self, done: asyncio.Future[Any]) -> None:
        if not done.cancelled() and (error := done.exception()) is not None:
            self.is_undoing = self.is_undoing or wording.is_refused_for_rollback(platform.describe_error(error)[1])

    def call(
        self,
        call_id: str,
        begin: Callable[[], Any],
        on_value: Callable[[Any], None],
        on_error: Callable[[str, str], bool] = lambda _name, _message: False,
    ) -> None:
        """`on_error` may take an error as an outcome. Any other is the engine's own, and user code never sees it."""
        tasks, is_recorded = self.tasks, self.journal.is_done(call_id) and not call_id.startswith("sleep:")

        def settle(done: asyncio.Future[Any]) -> None:
            try:
                if done.cancelled():
                    return
                error = done.exception()
                if self.observer is not None:
                    self.observer.note_call(call_id)
                if tasks is not self.tasks:
                    return
                if error is not None:
                    self._fail(call_id, *platform.describe_error(error), on_error)
                elif is_recorded or self.takes_new_calls:  # a replay goes on to its end, so that every undo is known
                    on_value(done.result())
            except BaseException as error:
                if not wording.is_cpu_limit(error):
                    raise
                self.spoil()
            finally:
                if is_recorded:
                    tasks.end_work()

        if is_recorded:
            tasks.begin_work()
        self.ask(call_id, begin).add_done_callback(settle)

    def _fail(self, call_id: str, name: str, message: str, on_error: Callable[[str, str], bool]) -> None:
        if (abort := wording.abort_in(message)) is not None:
            self._halt("Error", abort)
        elif wording.is_refused_for_rollback(message):
            self.is_undoing = True
            on_error(name, message)
        elif wording.is_step_limit(message):
            self.on_step_limit(call_id)
        elif not on_error(name, message) and not self.is_undoing:  # failing now would start a second rollback
            self._halt(name, message)

    def _halt(self, name: str, message: str) -> None:
        if not self.halted.done():
            self.halted.set_result(Halt(name, message))

    def note_rebuilding(self) -> None:
        if not self.rebuilding.done():
            self.rebuilding.set_result(None)

    def note_unrecorded_call(self) -> None:
        if self.journal.has_rollback_begun and not self.stalled.done():
            self.stalled.set_result(None)

    def spoil(self) -> None:
        if not self.spoiled.done():
            self.seal()
            self.tasks = Tasks()
            self.tasks.begin_work()  # until the next replay has begun
            self.spoiled.set_result(None)

    def note_replay(self) -> None:
        if self.spoiled.done():
            self.spoiled, self.stalled = self.loop.create_future(), self.loop.create_future()
            self.tasks.end_work()

    async def caught_up(self) -> None:
        """Return once the replay has made all the recorded calls that it is going to."""
        while True:
            tasks = self.tasks
            await tasks.rest()
            if tasks is self.tasks:
                return

    def run_errand(self, work: Coroutine[Any, Any, Any]) -> asyncio.Task[Any]:
        """For work of the engine's own, which no replay waits for."""
        self._errands.add(task := asyncio.Task(work, loop=self.loop))
        task.add_done_callback(self._errands.discard)
        return task

    def close(self) -> None:
        self._is_closed = True
        for task in self._errands:
            task.cancel()
