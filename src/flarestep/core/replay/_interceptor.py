"""The one way to watch or wrap what a run does. Tracing, metrics, the sandbox and `workflow.run` each supply one."""

from __future__ import annotations

import asyncio
import weakref
from collections.abc import Awaitable, Callable, Coroutine, Mapping
from functools import partial
from typing import Any, NamedTuple, Protocol, TypeVar

from flarestep.core.define._workflow import Workflow
from flarestep.core.model._envelope import Envelope
from flarestep.core.model._failure import Failure
from flarestep.core.model._keys import StepKey
from flarestep.core.model._status import State
from flarestep.core.replay._current import CurrentStep

T = TypeVar("T")


class Outcome(NamedTuple):
    output_json: str | None = None
    failure: Failure | None = None
    next_payload_json: str | None = None
    """If there is one, the run has not ended, and continues as new with it."""


class Invocation(NamedTuple):
    """A call of a user's function: a step's body, its `recover` or its `undo`."""

    fn: Callable[..., Any]
    args: tuple[Any, ...]
    is_async: bool
    timeout_millis: int
    outlast_thread: bool = False
    """Whether a timeout is reported only once the body's thread, which cannot be stopped, has ended."""


class ScopeView(Protocol):
    prefix: str
    owner: asyncio.Task[Any] | None

    @property
    def envelope(self) -> Envelope: ...

    @property
    def retries(self) -> int:
        """How often the run had been retried when this replay began. After each, it may take another path."""

    @property
    def build(self) -> str:
        """Stands for the code that it runs."""

    @property
    def is_sealed(self) -> bool:
        """Whether the replay is over, so that whatever still runs is only being unwound."""


class CallView(NamedTuple):
    scope: ScopeView
    method: str
    """The name of the method of `Context`."""
    key: StepKey
    arguments: Mapping[str, Any]


class Interceptor:
    """Lets everything through. A subclass overrides what it needs."""

    def around_execution(self, envelope: Envelope, proceed: Callable[[], Awaitable[Outcome]]) -> Awaitable[Outcome]:
        return proceed()

    def around_scope(self, scope: ScopeView, proceed: Callable[[], Awaitable[T]]) -> Awaitable[T]:
        """Around the workflow's function, and around each of its branches."""
        return proceed()

    def around_call(self, call: CallView, pending: Coroutine[Any, Any, T]) -> Coroutine[Any, Any, T]:
        """Is told of each `ctx` call as it is made, on replay too."""
        return pending

    def on_child(self, workflow: Workflow[Any, Any] | str, instance_id: str) -> None:
        """Is told of each child that the run awaits, on replay too."""

    def around_attempt(
        self, step: CurrentStep, invocation: Invocation, proceed: Callable[[Invocation], Awaitable[Any]]
    ) -> Awaitable[Any]:
        """Around each real call of a user's function. It may put another function in its place."""
        return proceed(invocation)

    def on_limit(self, limit: str, waiter: str, pause_millis: int) -> None:
        """Is told of each request for a permit, and how long its sender has to wait. That is 0 if it got one."""

    def on_end(self, envelope: Envelope, state: State, now: int) -> None:
        """Is told once that a run has ended, by the self-hosted worker that ended it."""


def wrapping(wrapper: Coroutine[Any, Any, T], pending: Coroutine[Any, Any, T]) -> Coroutine[Any, Any, T]:
    """For `around_call`. A wrapper whose task is cancelled before it starts would leave `pending` never awaited."""
    weakref.finalize(wrapper, pending.close).atexit = False
    return wrapper


class _Chain(Interceptor):
    def __init__(self, outer: Interceptor, inner: Interceptor) -> None:
        self._outer, self._inner = outer, inner

    def around_execution(self, envelope: Envelope, proceed: Callable[[], Awaitable[Outcome]]) -> Awaitable[Outcome]:
        return self._outer.around_execution(envelope, partial(self._inner.around_execution, envelope, proceed))

    def around_scope(self, scope: ScopeView, proceed: Callable[[], Awaitable[T]]) -> Awaitable[T]:
        return self._outer.around_scope(scope, lambda: self._inner.around_scope(scope, proceed))

    def around_call(self, call: CallView, pending: Coroutine[Any, Any, T]) -> Coroutine[Any, Any, T]:
        return self._outer.around_call(call, self._inner.around_call(call, pending))

    def on_child(self, workflow: Workflow[Any, Any] | str, instance_id: str) -> None:
        self._outer.on_child(workflow, instance_id)
        self._inner.on_child(workflow, instance_id)

    def around_attempt(
        self, step: CurrentStep, invocation: Invocation, proceed: Callable[[Invocation], Awaitable[Any]]
    ) -> Awaitable[Any]:
        return self._outer.around_attempt(step, invocation, partial(self._inner.around_attempt, step, proceed=proceed))

    def on_limit(self, limit: str, waiter: str, pause_millis: int) -> None:
        self._outer.on_limit(limit, waiter, pause_millis)
        self._inner.on_limit(limit, waiter, pause_millis)

    def on_end(self, envelope: Envelope, state: State, now: int) -> None:
        self._outer.on_end(envelope, state, now)
        self._inner.on_end(envelope, state, now)


def chain(outer: Interceptor, inner: Interceptor | None) -> Interceptor:
    return outer if inner is None else _Chain(outer, inner)
