"""The sandbox's interceptor: it notes each call that a workflow makes, and puts mocks in the place of bodies."""

from __future__ import annotations

import asyncio
from collections import defaultdict
from collections.abc import Awaitable, Callable, Coroutine, Mapping
from contextlib import AbstractContextManager
from functools import partial
from typing import Any, NamedTuple, Protocol, TypeVar

from flarestep.core.define._workflow import Workflow
from flarestep.core.model._envelope import Envelope
from flarestep.core.model._keys import StepKey, escape_name
from flarestep.core.replay._current import CurrentStep
from flarestep.core.replay._interceptor import CallView, Interceptor, Invocation, ScopeView, wrapping
from flarestep.testing.driver._determinism import Call, Performance, Script, arguments_of
from flarestep.testing.driver._mocks import Mocks
from flarestep.testing.driver._mutations import Container, containers_in
from flarestep.testing.driver._store import SandboxStore
from flarestep.testing.driver._world import world_of

T = TypeVar("T")

_KINDS = {"wait_for_event": "wait", "wait_until": "step", "now": "ctx.now()", "uuid": "ctx.uuid()"}
_ARGUMENTS = {"type": "its event type"}
_HEAD_START = 3  # turns of the loop, in which `asyncio.wait` reports a task that has ended


class Host(Protocol):
    """The driver, as its watcher sees it."""

    env: Any
    store: SandboxStore
    workflows: dict[str, Workflow[Any, Any]]

    def adopt(self, workflow: Workflow[Any, Any] | str) -> None: ...

    def guard(self) -> AbstractContextManager[None]: ...

    def halt(self, fault: str) -> None: ...


class Declaration(NamedTuple):
    fn: Any = None
    side_effect: bool = False
    has_recover: bool = False
    has_undo: bool = False
    polls: bool = False
    is_transaction: bool = False


class RunNotes:
    """What the sandbox has seen of one run."""

    def __init__(self) -> None:
        self.steps: dict[str, Declaration] = {}
        self.waits: dict[str, str] = {}
        """The event type of each wait that workflow code is in. The loser of a race is in none."""
        self.scripts: defaultdict[tuple[int, str], Script] = defaultdict(Script)
        """For each number of retries, after which the run may take another path, and for each scope."""
        self.mutated: dict[str, list[Container]] = {}
        """What each step's body has changed in its arguments, until a replay shows whose that is."""
        self.losers: set[str] = set()
        """The scopes of the branches that have lost a race."""
        self.execution: Envelope | None = None
        self.build = ""
        self.replays = -1
        self.generation = 1
        self.ranks: dict[object, int] = {}
        """The tasks of the workflow's own, numbered as this replay meets them."""

    def begin_replay(self, scope: ScopeView) -> None:
        is_new_generation = self.execution is not None and self.execution.salt != scope.envelope.salt
        self.generation += is_new_generation
        if scope.build != self.build or is_new_generation:  # neither need do as the last replay did
            self.scripts.clear()
            self.mutated.clear()
        self.execution, self.build, self.waits, self.ranks = scope.envelope, scope.build, {}, {}
        self.replays += 1


class Watcher(Interceptor):
    def __init__(self, host: Host) -> None:
        self._host = host
        self.mocks = Mocks()
        self.notes: defaultdict[str, RunNotes] = defaultdict(RunNotes)
        self.on_function: Callable[[Any], None] = lambda _: None
        self.checks_replays = False
        """Whether a replay that makes other calls than the last one fails the test."""
        self.inner = Interceptor()
        """Sees each attempt, whether or not it is mocked."""
        self._performances: dict[int, Performance] = {}
        self._fakes: dict[int, Any] = {}

    async def around_scope(self, scope: ScopeView, proceed: Callable[[], Awaitable[T]]) -> T:
        notes = self.notes[scope.envelope.id]
        if not scope.prefix:
            notes.begin_replay(scope)
        if self.checks_replays:
            script = notes.scripts[scope.retries, scope.prefix]
            self._performances[id(scope)] = Performance(str(scope.envelope.address), script, self._host.halt)
        try:
            with self._host.guard():
                result = await proceed()
        except Exception:
            self._end(scope, returned=False)
            raise
        else:
            self._end(scope, returned=True)
            return result
        finally:
            self._performances.pop(id(scope), None)

    def _performance(self, scope: ScopeView) -> Performance | None:
        """A `finally` that runs as the scope is cancelled says nothing about its usual path."""
        task = asyncio.current_task()
        is_stopped = scope.is_sealed or task is None or task.cancelling() > 0
        return None if is_stopped else self._performances.get(id(scope))

    def _end(self, scope: ScopeView, *, returned: bool) -> None:
        if (performance := self._performance(scope)) is not None:
            performance.end(returned=returned)

    def around_call(self, call: CallView, pending: Coroutine[Any, Any, T]) -> Coroutine[Any, Any, T]:
        scope, method, key, given = call
        notes = self.notes[scope.envelope.id]
        if "workflow" in given:
            self._host.adopt(given["workflow"])
        if "fn" in given:
            for function in filter(None, map(given.get, ("fn", "recover", "undo"))):
                self.on_function(function)
            flags = (bool(given.get(name)) for name in ("side_effect", "recover", "undo"))
            kinds = (method == "wait_until", method == "transaction")
            notes.steps[key.path] = Declaration._make([given["fn"], *flags, *kinds])
            self.mocks.steps_seen[key.path] = None
            if key.path in notes.mutated:
                self._judge_mutations(call, notes.mutated.pop(key.path))
        if (performance := self._performance(scope)) is not None:
            if "fn" in given:
                arguments = arguments_of(given["fn"], given.get("args", ()))
            else:
                arguments = {_ARGUMENTS.get(name, f"its {name}"): v for name, v in given.items() if name != "workflow"}
            made = Call(_KINDS.get(method, method), key.path, arguments)
            performance.note(made, in_order=asyncio.current_task() is scope.owner)
        if method == "wait_for_event":
            pending = wrapping(self._wait(call, pending), pending)
        elif method == "race":
            pending = wrapping(self._race(call, notes, pending), pending)
        return wrapping(self._vary_order(call, notes, pending), pending)

    async def _wait(self, call: CallView, pending: Awaitable[T]) -> T:
        waits = self.notes[call.scope.envelope.id].waits
        waits[call.key.path] = call.arguments["type"]
        try:
            return await pending
        finally:
            if not call.scope.is_sealed:
                del waits[call.key.path]

    async def _race(self, call: CallView, notes: RunNotes, pending: Awaitable[Any]) -> Any:
        winner, _ = outcome = await pending
        notes.losers.update(call.key.branch(escape_name(each)) for each in call.arguments["branches"] if each != winner)
        return outcome

    async def _vary_order(self, call: CallView, notes: RunNotes, pending: Awaitable[T]) -> T:
        """A replay ends the workflow's own tasks in any order. So they take turns at being last, to expose that."""
        if (task := asyncio.current_task()) is call.scope.owner:
            return await pending
        rank = notes.ranks.setdefault(task, len(notes.ranks))
        result = await pending
        if call.key.count > 1 or _is_awaited_among_others(task):
            self._host.store.replay_at_end(call.scope.envelope.id, 2)
        if notes.replays and (rank + notes.replays) % 2:
            for _ in range(_HEAD_START):
                await asyncio.sleep(0)
        return result

    async def around_attempt(
        self, step: CurrentStep, invocation: Invocation, proceed: Callable[[Invocation], Awaitable[Any]]
    ) -> Any:
        containers: list[Container] = []
        if (mock := self.mocks.find(step)) is not None:
            invocation = invocation._replace(fn=partial(mock.answer, step.attempt), is_async=True)
        elif step.phase == "step":
            containers += containers_in(_changeable(invocation.fn, invocation.args))
        try:
            with self._host.guard():
                return await self.inner.around_attempt(step, invocation, proceed)
        finally:
            self._note_mutations(step, [each for each in containers if each.has_changed])

    def _note_mutations(self, step: CurrentStep, changed: list[Container]) -> None:
        if not changed:
            return
        self.notes[step.envelope.id].mutated.setdefault(StepKey.parse(step.name).path, []).extend(changed)
        if not all(map(self._is_a_known_fake, changed)):  # so that a test with a plain fake meets no extra replay
            self._fakes = world_of(self._host.workflows.values(), {"env": self._host.env}).objects
            if not all(map(self._is_a_known_fake, changed)):
                self._host.store.replay_at_end(step.envelope.id, 1)

    def _is_a_known_fake(self, container: Container) -> bool:
        return any(id(each) in self._fakes for each in container.lineage)

    def _judge_mutations(self, call: CallView, changed: list[Container]) -> None:
        arguments = _changeable(call.arguments["fn"], call.arguments.get("args", ()))
        if own := next((each for each in changed if not each.outlives_a_replay(arguments)), None):
            self._host.halt(
                f'The {call.scope.envelope.address} is not deterministic: the body of step "{call.key}" changed '
                f"{own.argument} in place (a {type(own.lineage[-1]).__name__}). A replay skips the body, so the "
                "workflow would go on without that change. Have the step change a copy and return it."
            )


def _changeable(fn: Any, args: tuple[Any, ...]) -> Mapping[str, Any]:
    owner = getattr(fn.func if isinstance(fn, partial) else fn, "__self__", None)
    return arguments_of(fn, args) | {"its `self`": owner}


def _is_awaited_among_others(task: object) -> bool:
    """By `asyncio.wait` or `as_completed`, which let the workflow see which task ends first."""
    callbacks = getattr(task, "_callbacks", None) or ()
    return any(getattr(callback, "__name__", "").endswith("_completion") for callback, _ in callbacks)
