"""One execution of a run over its snapshot. It is the execution that a worker would make, up to the first body."""

from __future__ import annotations

import asyncio
import dataclasses
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any, NamedTuple, NoReturn, TypeVar, cast

from flarestep.core._execution import Execution
from flarestep.core.define._registry import Registry
from flarestep.core.model._envelope import Envelope
from flarestep.core.model._failure import Failure
from flarestep.core.model._holds import Hold, holds_among
from flarestep.core.model._keys import Role, StepKey
from flarestep.core.model._records import is_version_1
from flarestep.core.ports import Adapter
from flarestep.core.replay._current import CurrentStep
from flarestep.core.replay._interceptor import CallView, Interceptor, Invocation, ScopeView, wrapping
from flarestep.core.replay._logging import LOGGER, WORKFLOW_LOGGER
from flarestep.core.replay._services import Services
from flarestep.core.replay.tasks._tasks import Tasks
from flarestep.histories._engine import HistoryEngine
from flarestep.histories._snapshots import Snapshot
from flarestep.histories._unknown import WITNESS, NotKnown, Unknown

T = TypeVar("T")

ENV = "ctx.env"
UNKNOWN_ENV = Unknown(ENV)
PATIENCE_SECONDS = 60
_WITH_BRANCHES = ("parallel", "map", "race")
_CUT_SHORT = "The replay needs an answer that only a worker can get.", "Try the change with deploy_everywhere."
_BUILD = "under check"  # no run has met it, so one that a bug has blocked is tried again, as after a deploy

# The lines of a run that is only being checked would read as if it had moved.
for _logger in (LOGGER, WORKFLOW_LOGGER):
    _logger.addFilter(lambda _: WITNESS.get() is None)


class Rest(NamedTuple):
    """Where the execution has come to rest."""

    hold: Hold | None
    """One that only other code or an operator's ruling on the code can lift."""
    failure: Failure | None
    gap: tuple[str, str] | None
    guessed: str | None
    """The first unknown value that the code has had."""
    needed: str | None
    """The first one that it could not go on without."""


class _NoBackend:
    """Stands for the adapter and all that it leads to. Any request ends short of the backend."""

    def __getattr__(self, _: str) -> _NoBackend:
        return self

    def __call__(self, *_: Any, **__: Any) -> NoReturn:
        raise NotKnown


class Rehearsal(Interceptor):
    """Use it as a context manager, in a task of its own. `stand_in` makes the result of a step that is not run."""

    def __init__(self, snapshot: Snapshot, registry: Registry, env: Any, stand_in: Callable[[str], Any]) -> None:
        self._stand_in, self._tasks = stand_in, Tasks()
        self._engine = HistoryEngine(snapshot, self._tasks)
        self._guessed: str | None = None
        self._needed: str | None = None
        self.has_entered = False
        """Whether the workflow's function was called, which it is not for a payload that does not fit."""
        self.skipped: str | None = None
        """The first call that got a stand-in."""
        services = Services(
            cast(Adapter, _NoBackend()),
            env,
            self._engine,
            wakes_runs=True,
            has_database=True,
            build=_BUILD,
            is_crash=lambda error: isinstance(error, NotKnown),
            interceptor=self,
            is_traced=False,
        )
        self._execution = Execution(registry, _envelope_of(snapshot), self._engine, services, self._tasks)

    async def __aenter__(self) -> Rehearsal:
        self._token = WITNESS.set(self)
        self._playing = self._execution.start()
        return self

    async def __aexit__(self, *_: object) -> None:
        self._engine.close()
        await self._execution.stop()
        WITNESS.reset(self._token)

    async def rest(self) -> Rest:
        """Raises `TimeoutError` if workflow code waits for something outside the run."""
        async with asyncio.timeout(PATIENCE_SECONDS):
            await self._tasks.rest()
        playing, failure, gap = self._playing, None, self._engine.gap
        if playing.done() and not (playing.cancelled() or isinstance(playing.exception(), NotKnown)):
            failure = playing.result().failure
        elif playing.done() and self._needed is None:
            gap = gap or _CUT_SHORT
        holds = () if playing.done() else holds_among(self._engine.open_waits, self._execution.explanations)
        hold = next((hold for hold in holds if hold.awaits_code), None)
        return Rest(hold, failure, gap, self._guessed, self._needed)

    def wake(self) -> None:
        self._engine.wake()

    def note_use(self, source: str) -> None:
        self._guessed = self._guessed or source

    def note_decision(self, source: str) -> None:
        self._needed = self._needed or source

    def around_scope(self, scope: ScopeView, proceed: Callable[[], Awaitable[T]]) -> Awaitable[T]:
        self.has_entered = True
        return proceed()

    def around_call(self, call: CallView, pending: Coroutine[Any, Any, T]) -> Coroutine[Any, Any, T]:
        if type(fn := call.arguments.get("fn")) is Unknown:  # so the type of its result is unknown too
            pending.close()
            bool(fn)
        if call.method in _WITH_BRANCHES or self._engine.has_result(call.key):
            return pending
        return wrapping(self._or_stand_in(call.key, pending), pending)

    async def _or_stand_in(self, key: StepKey, pending: Awaitable[T]) -> T:
        try:
            return await pending
        except NotKnown:
            self.skipped = self.skipped or key.path
            self.note_use(key.path)
            return cast(T, self._stand_in(key.path))

    def around_attempt(
        self, step: CurrentStep, invocation: Invocation, proceed: Callable[[Invocation], Awaitable[Any]]
    ) -> Awaitable[Any]:
        """Every body, recover and undo comes by here. Only flarestep's own `now` and `uuid` are let through."""
        if StepKey.parse(step.name).role not in (Role.NOW, Role.UUID):
            raise NotKnown
        return proceed(invocation)


def _envelope_of(snapshot: Snapshot) -> Envelope:
    """A Worker derives the salt, and a client cannot. All that a replay asks is whether the run has one."""
    envelope, steps = snapshot.history.envelope, snapshot.history.steps
    assert envelope is not None
    if envelope.salt or any(is_version_1(step.record) for step in steps):
        return envelope
    return dataclasses.replace(envelope, salt="unknown")
