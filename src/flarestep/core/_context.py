"""What a workflow can do. Each method checks its arguments and fixes the call's identity before it is awaited."""

from __future__ import annotations

import logging
import math
import re
import uuid as uuids
from collections.abc import Awaitable, Callable, Coroutine, Iterable, Mapping
from datetime import datetime
from functools import partial
from typing import Any, Literal, NoReturn, TypeAlias, TypeVar, TypeVarTuple, overload

from flarestep.core.calls._children import BATCH_SIZE, call_child, child_envelope, dispatch_child, dispatch_children
from flarestep.core.calls._effects import DEFAULT_CLAIM_TTL_MILLIS, run_effect
from flarestep.core.calls._fanout import check_room, fan_out, in_order
from flarestep.core.calls._generations import continue_as_new, should_continue_as_new, write_state
from flarestep.core.calls._patches import is_patched
from flarestep.core.calls._publishing import publish, write_own_item
from flarestep.core.calls._race import run_race
from flarestep.core.calls._sleeps import sleep_for, sleep_until
from flarestep.core.calls._specs import check_callable, child_call, step_spec
from flarestep.core.calls._steps import run_step
from flarestep.core.calls._waits import wait_until
from flarestep.core.calls.events._events import wait_for_event
from flarestep.core.define._workflow import Workflow, name_of, result_codec_of
from flarestep.core.model._answers import Done, NotDone
from flarestep.core.model._envelope import Envelope
from flarestep.core.model._keys import Role, StepKey, escape_name
from flarestep.core.ports import Isolation
from flarestep.core.replay._interceptor import CallView
from flarestep.core.replay._logging import RunLogger
from flarestep.core.replay._scope import Scope
from flarestep.core.sharing._limit import Limit, check_limit
from flarestep.core.values._codec import PLAIN, codec_for
from flarestep.core.values._durations import (
    CENTURY,
    Duration,
    Time,
    from_epoch_millis,
    to_epoch_millis,
    to_millis,
)
from flarestep.core.values._errors import InvalidInputError, check_count, show
from flarestep.core.values._names import check_event_type
from flarestep.core.values._retry import MAX_ATTEMPTS, Retry
from flarestep.core.values._tags import Tags

T = TypeVar("T")
P = TypeVar("P")
A = TypeVar("A")
B = TypeVar("B")
C = TypeVar("C")
D = TypeVar("D")
Args = TypeVarTuple("Args")
Call: TypeAlias = Coroutine[Any, Any, T]
Branch: TypeAlias = "Callable[[Context], Awaitable[T]]"
Answer: TypeAlias = Done[T] | NotDone

_ISO_DATE = re.compile(r"\s*\d{4}-\d\d-\d\d")
_DISPATCH_OPTIONS = ("id", "idempotency_key", "delay", "at", "priority", "group", "metadata", "tags")
_NO_DATABASE = (
    "ctx.transaction needs a store in Postgres or in a SQLite file. On Cloudflare, Redis and memory:// nothing can "
    "commit together with a step's record, so use ctx.step with side_effect=True and recover=."
)


class Context:
    """The first argument of a workflow, and of each of its branches."""

    __slots__ = ("_logger", "_scope")

    def __init__(self, scope: Scope) -> None:
        self._scope = scope
        self._logger: logging.Logger | None = None

    @property
    def run_id(self) -> str:
        return self._scope.replay.envelope.run_id

    @property
    def envelope(self) -> Envelope:
        return self._scope.replay.envelope

    @property
    def trace_id(self) -> str:
        return self._scope.replay.envelope.trace_id

    @property
    def env(self) -> Any:
        """The Worker's bindings and secrets, or what was passed to `Runtime` as `env`."""
        return self._scope.replay.services.env

    @property
    def logger(self) -> logging.Logger:
        if self._logger is None:
            self._logger = RunLogger(self.envelope, self._scope.lines)
        return self._logger

    @overload
    def step(
        self,
        name: str,
        fn: Callable[[*Args], Awaitable[T]],
        *args: *Args,
        retry: Retry | None = None,
        timeout: Duration | None = None,
        returns: Any = None,
        side_effect: bool = False,
        recover: Callable[[*Args], Awaitable[Answer[T]] | Answer[T]] | None = None,
        claim_ttl: Duration | None = None,
        undo: Callable[[T, *Args], object] | None = None,
        limit: Limit | None = None,
    ) -> Call[T]: ...
    @overload
    def step(
        self,
        name: str,
        fn: Callable[[*Args], T],
        *args: *Args,
        retry: Retry | None = None,
        timeout: Duration | None = None,
        returns: Any = None,
        side_effect: bool = False,
        recover: Callable[[*Args], Awaitable[Answer[T]] | Answer[T]] | None = None,
        claim_ttl: Duration | None = None,
        undo: Callable[[T, *Args], object] | None = None,
        limit: Limit | None = None,
    ) -> Call[T]: ...
    def step(  # type: ignore[misc]  # mypy cannot match *Args against *args
        self,
        name: str,
        fn: Callable[..., Any],
        *args: Any,
        retry: Retry | None = None,
        timeout: Duration | None = None,
        returns: Any = None,
        side_effect: bool = False,
        recover: Callable[..., Any] | None = None,
        claim_ttl: Duration | None = None,
        undo: Callable[..., Any] | None = None,
        limit: Limit | None = None,
    ) -> Call[Any]:
        """Call `fn(*args)` and store its result, which a replay gets without calling it again.

        A plain step runs at least once. With `side_effect=True` it is claimed first; if its outcome is then unknown,
        `recover(*args)` is asked after `claim_ttl`, and only `NotDone` lets it run again. `undo(result, *args)` runs
        if the run later fails or is cancelled. Each call of the three waits for a permit of `limit`.
        """
        scope = self._scope
        key = scope.identify("step", name)
        try:
            spec = step_spec(scope, key, fn, args, retry, timeout, returns, side_effect, undo)
            if limit is not None:
                spec.limit = check_limit(limit)
            if side_effect:
                check_callable(recover, "recover")
                millis = DEFAULT_CLAIM_TTL_MILLIS if claim_ttl is None else to_millis(claim_ttl, "claim_ttl")
                pending = scope.operate(run_effect, spec, recover, millis)
            elif recover is not None or claim_ttl is not None:
                raise InvalidInputError("recover= and claim_ttl= apply to a side effect. Add side_effect=True.")
            else:
                pending = scope.operate(run_step, spec)
        except InvalidInputError as error:
            raise self._misuse(key, error) from None
        if scope.replay.services.interceptor is not None:
            shown = {"fn": fn, "args": args, "side_effect": side_effect, "recover": recover, "undo": undo}
            pending = scope.replay.services.interceptor.around_call(CallView(scope, "step", key, shown), pending)
        if side_effect or undo is not None:
            scope.replay.owed.append((key, pending))
        return pending

    @overload
    def transaction(
        self,
        name: str,
        fn: Callable[[Any, *Args], Awaitable[T]],
        *args: *Args,
        isolation: Isolation = "serializable",
        retry: Retry | None = None,
        timeout: Duration | None = None,
        returns: Any = None,
        undo: Callable[[Any, T, *Args], object] | None = None,
    ) -> Call[T]: ...
    @overload
    def transaction(
        self,
        name: str,
        fn: Callable[[Any, *Args], T],
        *args: *Args,
        isolation: Isolation = "serializable",
        retry: Retry | None = None,
        timeout: Duration | None = None,
        returns: Any = None,
        undo: Callable[[Any, T, *Args], object] | None = None,
    ) -> Call[T]: ...
    def transaction(  # type: ignore[misc]
        self,
        name: str,
        fn: Callable[..., Any],
        *args: Any,
        isolation: Isolation = "serializable",
        retry: Retry | None = None,
        timeout: Duration | None = None,
        returns: Any = None,
        undo: Callable[..., Any] | None = None,
    ) -> Call[Any]:
        """Call `fn(connection, *args)` in a transaction on the store's database, Postgres or SQLite.

        Its writes commit together with its stored result, so they happen once. So do those of
        `undo(connection, result, *args)`.
        """
        scope = self._scope
        key = scope.identify("step", name)
        try:
            spec = step_spec(scope, key, fn, args, retry, timeout, returns, True, undo, rolls_back=True)
            if not scope.replay.services.has_database:
                raise InvalidInputError(_NO_DATABASE)
            from flarestep.core.calls._transactions import read_isolation, run_transaction  # a Worker never needs it

            pending = scope.operate(run_transaction, spec, read_isolation(isolation))
        except InvalidInputError as error:
            raise self._misuse(key, error) from None
        return self._show("transaction", key, pending, fn=fn, args=args, undo=undo)

    def _show(self, method: str, key: StepKey, pending: Call[T], /, **arguments: Any) -> Call[T]:
        replay = self._scope.replay
        if (interceptor := replay.services.interceptor) is not None:
            pending = interceptor.around_call(CallView(self._scope, method, key, arguments), pending)
        replay.owed.append((key, pending))
        return pending

    def _misuse(self, key: StepKey, error: InvalidInputError) -> InvalidInputError:
        return InvalidInputError(f'Step "{key}" of {self._scope.replay}: {error}')

    def patched(self, name: str) -> Call[bool]:
        """Guard a change to the workflow: False wherever this run had already passed, and True from there on."""
        key = self._scope.identify("patched", name)
        return self._show("patched", key, self._scope.operate(is_patched, key))

    @property
    def should_continue_as_new(self) -> bool:
        """Whether the history has grown long, or nears Cloudflare's step limit. A replay gets the same answers."""
        return should_continue_as_new(self._scope)

    def continue_as_new(self, state: Any = None) -> Call[NoReturn]:
        """Start the workflow again under the same id, with `state` as its payload and an empty history."""
        self._scope.replay.check_all_were_awaited()
        return self._scope.operate(continue_as_new, write_state(self._scope, state))

    def publish(self, value: Any) -> Call[None]:
        """Add an item to the run's stream. A replay does not repeat it, and it is not a step."""
        return self._scope.operate(publish, write_own_item(self._scope, value))

    def sleep(self, name: str, duration: Duration | datetime) -> Call[None]:
        """Sleep durably, for a duration or until a time. A past time returns at once."""
        scope = self._scope
        key = scope.identify("sleep", name, "sleep")
        try:
            if isinstance(duration, datetime) or (isinstance(duration, str) and _ISO_DATE.match(duration)):
                pending = scope.operate(sleep_until, key, to_epoch_millis(duration))
            else:
                pending = scope.operate(sleep_for, key, to_millis(duration, longest=CENTURY))
        except InvalidInputError as error:
            raise self._misuse(key, error) from None
        return self._show("sleep", key, pending, duration=duration)

    @overload
    def wait_for_event(self, type: str, model: type[T], *, timeout: Duration, name: str | None = None) -> Call[T]: ...
    @overload
    def wait_for_event(
        self, type: str, model: Any = None, *, timeout: Duration, name: str | None = None
    ) -> Call[Any]: ...
    def wait_for_event(self, type: str, model: Any = None, *, timeout: Duration, name: str | None = None) -> Call[Any]:
        """Take the oldest event of this type that fits `model`, or raise `EventTimeoutError`."""
        key = self._scope.identify("wait", type if name is None else name, "wait")
        try:
            codec = PLAIN if model is None else codec_for(model)
            millis = to_millis(timeout, "timeout", longest=CENTURY)
            pending = self._scope.operate(wait_for_event, key, check_event_type(type), codec, millis)
        except InvalidInputError as error:
            raise self._misuse(key, error) from None
        return self._show("wait_for_event", key, pending, type=type, timeout=timeout)

    @overload
    def wait_until(
        self, name: str, predicate: Callable[[], Awaitable[T | None]], *, every: Duration, timeout: Duration
    ) -> Call[T]: ...
    @overload
    def wait_until(
        self, name: str, predicate: Callable[[], T | None], *, every: Duration, timeout: Duration
    ) -> Call[T]: ...
    def wait_until(self, name: str, predicate: Callable[[], Any], *, every: Duration, timeout: Duration) -> Call[Any]:
        """Call `predicate` at intervals and return its first true value, or raise `EventTimeoutError`."""
        key = self._scope.identify("step", name)
        try:
            interval = max(to_millis(every, "interval"), 1)
            checks = math.ceil(to_millis(timeout, "timeout", longest=CENTURY) / interval) + 1
            if checks > MAX_ATTEMPTS:
                raise InvalidInputError(f"That makes {checks:,} checks; the limit is {MAX_ATTEMPTS:,}. Raise every=.")
            spec = step_spec(self._scope, key, predicate, waits=True)
        except InvalidInputError as error:
            raise self._misuse(key, error) from None
        return self._show("wait_until", key, self._scope.operate(wait_until, spec, interval, checks), fn=predicate)

    def now(self) -> Call[datetime]:
        """The time, in UTC, stored so that a replay sees the same."""
        scope = self._scope

        async def read_clock() -> datetime:
            return from_epoch_millis(scope.replay.now())

        key = scope.identify("now", "now").plus(Role.NOW)
        return self._show("now", key, scope.operate(run_step, step_spec(scope, key, read_clock, returns=datetime)))

    def uuid(self) -> Call[uuids.UUID]:
        """A random UUID, stored so that a replay sees the same."""
        key = self._scope.identify("uuid", "uuid").plus(Role.UUID)
        return self._show("uuid", key, self._scope.operate(run_step, step_spec(self._scope, key, _new_uuid)))

    @overload
    def dispatch(
        self,
        workflow: Workflow[P, Any],
        payload: P = ...,
        *,
        id: str | None = None,
        idempotency_key: str | None = None,
        delay: Duration | None = None,
        at: Time | None = None,
        priority: int | None = None,
        group: str | None = None,
        metadata: dict[str, Any] | None = None,
        tags: Tags | None = None,
    ) -> Call[str]: ...
    @overload
    def dispatch(
        self,
        workflow: str,
        payload: Any = None,
        *,
        id: str | None = None,
        idempotency_key: str | None = None,
        delay: Duration | None = None,
        at: Time | None = None,
        priority: int | None = None,
        group: str | None = None,
        metadata: dict[str, Any] | None = None,
        tags: Tags | None = None,
    ) -> Call[str]: ...
    def dispatch(self, workflow: Workflow[Any, Any] | str, payload: Any = None, **options: Any) -> Call[str]:
        """Start another run, without waiting for it, and return its id. A replay starts no second one."""
        scope = self._scope
        key = scope.identify("dispatch", name_of(workflow)).plus(Role.DISPATCH)
        for option in options.keys() - set(_DISPATCH_OPTIONS):
            problem = f"A dispatch has no option {show(option)}. Use {'=, '.join(_DISPATCH_OPTIONS)}=."
            raise self._misuse(key, InvalidInputError(problem))
        pending = scope.operate(dispatch_child, child_call(scope, key, payload), workflow, payload, options)
        return self._show("dispatch", key, pending, workflow=workflow, payload=payload, options=options)

    @overload
    def dispatch_many(self, workflow: Workflow[P, Any], payloads: Iterable[P]) -> Call[list[str]]: ...
    @overload
    def dispatch_many(self, workflow: str, payloads: Iterable[Any]) -> Call[list[str]]: ...
    def dispatch_many(self, workflow: Workflow[Any, Any] | str, payloads: Iterable[Any]) -> Call[list[str]]:
        """Start a run for each payload, a hundred to a step, and return their ids."""
        scope, items = self._scope, in_order(payloads)
        key = scope.identify("dispatch_many", name_of(workflow)).plus(Role.BATCH)
        check_room(scope, key, math.ceil(len(items) / BATCH_SIZE))
        batches = [(first, items[first : first + BATCH_SIZE]) for first in range(0, len(items), BATCH_SIZE)]
        calls = [(child_call(scope, key.extended(first), batch), batch) for first, batch in batches]
        pending = scope.operate(dispatch_children, calls, workflow)
        return self._show("dispatch_many", key, pending, workflow=workflow, payload=items, options={})

    @overload
    def call(
        self,
        workflow: Workflow[P, T],
        payload: P = ...,
        *,
        metadata: dict[str, Any] | None = None,
        tags: Tags | None = None,
    ) -> Call[T]: ...
    @overload
    def call(
        self,
        workflow: str,
        payload: Any = None,
        *,
        metadata: dict[str, Any] | None = None,
        tags: Tags | None = None,
        returns: Any = None,
    ) -> Call[Any]: ...
    def call(
        self,
        workflow: Workflow[Any, Any] | str,
        payload: Any = None,
        *,
        metadata: dict[str, Any] | None = None,
        tags: Tags | None = None,
        returns: Any = None,
    ) -> Call[Any]:
        """Start a child run and return its result. Raises its `NonRetryableError`, or else `RunFailedError`."""
        scope = self._scope
        key = scope.identify("call", name_of(workflow)).plus(Role.CALL)
        given: dict[str, Any] = {"metadata": metadata} | ({} if tags is None else {"tags": tags})
        options = given | {"parent": self.envelope.address}
        call = child_call(scope, key, payload, result_codec_of(workflow, returns))
        pending = scope.operate(
            call_child, call, workflow, partial(child_envelope, scope.replay, workflow, payload, options)
        )
        return self._show("call", key, pending, workflow=workflow, payload=payload, options=given)

    @overload
    def parallel(self, name: str, a: Branch[A], b: Branch[B], /) -> Call[tuple[A, B]]: ...
    @overload
    def parallel(self, name: str, a: Branch[A], b: Branch[B], c: Branch[C], /) -> Call[tuple[A, B, C]]: ...
    @overload
    def parallel(
        self, name: str, a: Branch[A], b: Branch[B], c: Branch[C], d: Branch[D], /
    ) -> Call[tuple[A, B, C, D]]: ...
    @overload
    def parallel(self, name: str, /, *branches: Branch[T]) -> Call[tuple[T, ...]]: ...
    def parallel(self, name: str, /, *branches: Branch[Any]) -> Call[tuple[Any, ...]]:
        """Run branches side by side, each to its end. Return their results, or raise the first failure in order."""
        key = self._scope.identify("scope", name)
        self._check_branches(key, branches)

        async def run_all(scope: Scope) -> tuple[Any, ...]:
            size = len(branches)
            return tuple(await fan_out(scope, key, lambda inner, i: branches[i](Context(inner)), size, size, False))

        return self._show("parallel", key, self._scope.operate(run_all), branches=len(branches))

    @overload
    def map(
        self,
        name: str,
        fn: Callable[[Context, P], Awaitable[T]],
        items: Iterable[P],
        *,
        concurrency: int = 10,
        return_exceptions: Literal[False] = False,
        steps_per_item: int = 1,
    ) -> Call[list[T]]: ...
    @overload
    def map(
        self,
        name: str,
        fn: Callable[[Context, P], Awaitable[T]],
        items: Iterable[P],
        *,
        concurrency: int = 10,
        return_exceptions: Literal[True],
        steps_per_item: int = 1,
    ) -> Call[list[T | Exception]]: ...
    def map(
        self,
        name: str,
        fn: Callable[[Context, Any], Awaitable[Any]],
        items: Iterable[Any],
        *,
        concurrency: int = 10,
        return_exceptions: bool = False,
        steps_per_item: int = 1,
    ) -> Call[list[Any]]:
        """Run `fn(ctx, item)` for each item, `concurrency` at a time, and return the results in order.

        A failure stops the map a few items on and is raised; with `return_exceptions=True` it takes the item's place.
        `steps_per_item` lets work that cannot fit Cloudflare's step limit be refused before it starts.
        """
        key = self._scope.identify("scope", name)
        self._check_branches(key, [fn])
        try:
            check_count(concurrency, "concurrency")
            check_count(steps_per_item, "steps_per_item", 0)
            ordered = in_order(items)
        except InvalidInputError as error:
            raise self._misuse(key, error) from None
        check_room(self._scope, key, len(ordered) * steps_per_item)

        def job(inner: Scope, index: int) -> Awaitable[Any]:
            return fn(Context(inner), ordered[index])

        pending = self._scope.operate(fan_out, key, job, len(ordered), concurrency, return_exceptions)
        return self._show("map", key, pending, items=ordered)

    def race(self, name: str, branches: Mapping[str, Branch[T]]) -> Call[tuple[str, T]]:
        """Return the key and result of the first branch to end, or raise its error. The losers start no new step."""
        key = self._scope.identify("scope", name)
        try:
            if not branches:
                raise InvalidInputError("A race with no branches would never end. Pass at least one.")
            for label in branches:
                escape_name(label)
        except InvalidInputError as error:
            raise self._misuse(key, error) from None
        self._check_branches(key, branches.values())
        pending = self._scope.operate(run_race, key, {label: partial(_enter, fn) for label, fn in branches.items()})
        return self._show("race", key, pending, branches=list(branches))

    def _check_branches(self, key: StepKey, branches: Iterable[object]) -> None:
        for branch in branches:
            if not callable(branch):
                remedy = "Pass a function of the branch's own context, such as lambda ctx: ctx.step(...)."
                raise self._misuse(key, InvalidInputError(f"A branch is a {type(branch).__name__}. {remedy}"))


def _enter(branch: Branch[T], scope: Scope) -> Awaitable[T]:
    return branch(Context(scope))


async def _new_uuid() -> uuids.UUID:
    return uuids.uuid4()
