"""A workflow that is built from stages instead of written as a function."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from datetime import datetime
from functools import cached_property
from typing import TYPE_CHECKING, Any, TypeVar, overload

from flarestep.core.cron._cron import Cron
from flarestep.core.define._awaited import awaited_types
from flarestep.core.define._workflow import Workflow
from flarestep.core.sharing._debounce import Debounce
from flarestep.core.sharing._limit import Limit
from flarestep.core.values._codec import Codec, codec_for
from flarestep.core.values._durations import Duration
from flarestep.core.values._errors import InvalidInputError, show
from flarestep.core.values._retry import Retry
from flarestep.core.values._signatures import is_async
from flarestep.pipelines._flow import (
    AnyStage,
    Branch,
    Chain,
    Foreach,
    Loop,
    Nested,
    Parallel,
    Sleep,
    Test,
    Transform,
    WaitForEvent,
    WaitUntil,
    event_types_in,
)
from flarestep.pipelines._stage import NamedStage, Stage, check_function, check_names, check_stage, without_none

if TYPE_CHECKING:
    from flarestep.core._context import Context

P = TypeVar("P")
R = TypeVar("R")
A = TypeVar("A")
B = TypeVar("B")
C = TypeVar("C")
D = TypeVar("D")


class Pipeline(Workflow[P, R]):
    """Stages from a payload `P` to a result `R`. Each method returns a longer pipeline and leaves this one as it is."""

    def __init__(self, name: str, payload: Any, options: dict[str, Any], chain: Chain) -> None:
        super().__init__(name, self._run, **options)
        self._payload, self._options, self._chain = payload, options, chain
        self._step_defaults = without_none(retry=options.get("step_retry"), timeout=options.get("step_timeout"))

    async def _run(self, ctx: Context, payload: Any) -> Any:
        return await self._chain(ctx, payload)

    @cached_property
    def _payload_type(self) -> Any:
        return self._chain.input_type(Any) if self._payload is None else self._payload

    @cached_property
    def payload_codec(self) -> Codec:
        return codec_for(self._payload_type)

    @cached_property
    def result_codec(self) -> Codec:
        return codec_for(self._chain.output_type(self._payload_type))

    def check(self) -> None:
        self._check_not_empty()
        super().check()

    def _check_not_empty(self) -> None:
        if not self._chain.stages:
            raise InvalidInputError(
                f'The pipeline "{self.name}" has no stages. Methods such as .then() return a new pipeline: keep that.'
            )

    def _add(self, stage: AnyStage) -> Pipeline[P, Any]:
        chain = Chain((*self._chain.stages, stage))
        check_names(chain, f'The pipeline "{self.name}"')
        return Pipeline(self.name, self._payload, self._options, chain)

    def _count(self, stage: str, option: str, value: int) -> int:
        if type(value) is not int or value < 1:
            raise InvalidInputError(
                f'The stage "{stage}" of "{self.name}" has {option}={show(value)}. Use a whole number from 1 up.'
            )
        return value

    def then(self, stage: Stage[R, A]) -> Pipeline[P, A]:
        """Give the value to a stage."""
        return self._add(check_stage(stage))

    def map(self, fn: Callable[[R], A], *, returns: Any = None) -> Pipeline[P, A]:
        """Reshape the value. Nothing is stored, so `fn` runs on every replay and must be pure."""
        if is_async(check_function(fn, "map")):
            raise InvalidInputError(f'A .map() of "{self.name}" is async. Make it a @step and add it with .then().')
        return self._add(Transform(fn, returns))

    @overload
    def parallel(self, a: Stage[R, A], b: Stage[R, B], /) -> Pipeline[P, tuple[A, B]]: ...
    @overload
    def parallel(self, a: Stage[R, A], b: Stage[R, B], c: Stage[R, C], /) -> Pipeline[P, tuple[A, B, C]]: ...
    @overload
    def parallel(
        self, a: Stage[R, A], b: Stage[R, B], c: Stage[R, C], d: Stage[R, D], /
    ) -> Pipeline[P, tuple[A, B, C, D]]: ...
    @overload
    def parallel(self, *legs: Stage[R, A]) -> Pipeline[P, tuple[A, ...]]: ...
    def parallel(self, *legs: Stage[R, Any]) -> Pipeline[P, Any]:
        """Give the value to each leg at once. All run to their end, and the first failure in order is raised."""
        if not legs:
            raise InvalidInputError(f'A .parallel() of "{self.name}" has no legs. Pass the stages to run.')
        return self._add(Parallel(tuple(map(check_stage, legs))))

    @overload
    def branch(self, name: str, test: Test[R], if_true: Stage[R, A], if_false: Stage[R, B]) -> Pipeline[P, A | B]: ...
    @overload
    def branch(self, name: str, test: Test[R], if_true: Stage[R, A]) -> Pipeline[P, A | R]: ...
    def branch(self, name: str, test: Test[R], if_true: AnyStage, if_false: AnyStage | None = None) -> Pipeline[P, Any]:
        """Give the value to one of two stages, and store the choice. With no `if_false`, the value goes on as it is."""
        otherwise = Chain() if if_false is None else check_stage(if_false)
        return self._add(Branch(name, check_function(test, name), check_stage(if_true), otherwise))

    @overload
    def foreach(
        self: Pipeline[P, list[A]], name: str, body: Stage[A, B], *, concurrency: int = 1
    ) -> Pipeline[P, list[B]]: ...
    @overload
    def foreach(
        self: Pipeline[P, tuple[A, ...]], name: str, body: Stage[A, B], *, concurrency: int = 1
    ) -> Pipeline[P, list[B]]: ...
    @overload
    def foreach(
        self: Pipeline[P, Sequence[A]], name: str, body: Stage[A, B], *, concurrency: int = 1
    ) -> Pipeline[P, list[B]]: ...
    def foreach(self, name: str, body: AnyStage, *, concurrency: int = 1) -> Pipeline[P, Any]:
        """Give each item of the value to `body`, and collect the results in order."""
        return self._add(Foreach(name, check_stage(body), self._count(name, "concurrency", concurrency)))

    @overload
    def loop(self, name: str, body: Stage[R, R], *, while_: Test[R], max_rounds: int = 100) -> Pipeline[P, R]: ...
    @overload
    def loop(self, name: str, body: Stage[R, R], *, until: Test[R], max_rounds: int = 100) -> Pipeline[P, R]: ...
    def loop(
        self,
        name: str,
        body: Stage[R, R],
        *,
        while_: Test[R] | None = None,
        until: Test[R] | None = None,
        max_rounds: int = 100,
    ) -> Pipeline[P, R]:
        """Feed `body` its own output. `while_` is tested before each round and `until` after it, and each is stored.

        A loop that wants more than `max_rounds` fails the run.
        """
        if len(tests := [test for test in (while_, until) if test is not None]) != 1:
            raise InvalidInputError(f'The loop "{name}" of "{self.name}" needs one test. Pass while_= or until=.')
        rounds = self._count(name, "max_rounds", max_rounds)
        return self._add(Loop(name, check_stage(body), check_function(tests[0], name), while_ is None, rounds))

    def sleep(self, name: str, duration: Duration | datetime | Callable[[R], Duration | datetime]) -> Pipeline[P, R]:
        """Sleep for a duration or until a time, which a pure function may take from the value."""
        return self._add(Sleep(name, duration))

    @overload
    def wait_for_event(
        self, type: str, model: type[A], *, timeout: Duration, name: str | None = None
    ) -> Pipeline[P, tuple[R, A]]: ...
    @overload
    def wait_for_event(
        self, type: str, model: Any = None, *, timeout: Duration, name: str | None = None
    ) -> Pipeline[P, tuple[R, Any]]: ...
    def wait_for_event(
        self, type: str, model: Any = None, *, timeout: Duration, name: str | None = None
    ) -> Pipeline[P, Any]:
        """Wait for an event, and go on with the pair of the value and the event."""
        return self._add(WaitForEvent(type if name is None else name, type, model, timeout))

    def wait_until(self, name: str, test: Test[R], *, every: Duration, timeout: Duration) -> Pipeline[P, R]:
        """Try `test` on the value at intervals, and go on once it holds."""
        return self._add(WaitUntil(name, check_function(test, name), every, timeout))

    def as_step(self, name: str | None = None) -> NamedStage[P, R]:
        """This pipeline as a stage of another, in the same run. Its steps keep their retry and timeout defaults."""
        self._check_not_empty()
        return Nested(self.name if name is None else name, self._chain, self._step_defaults, self._payload)


@awaited_types.register(Pipeline)
def _awaited_by_stages(workflow: Pipeline[Any, Any]) -> set[str]:
    return set(event_types_in(workflow._chain))


class _Start(Pipeline[Any, Any]):
    """A pipeline whose first step will say what its payload is."""

    def then(self, stage: Stage[A, B]) -> Pipeline[A, B]:
        return super().then(stage)


@overload
def pipeline(
    name: str,
    *,
    step_retry: Retry | None = None,
    step_timeout: Duration | None = None,
    run_retry: Retry | None = None,
    cron: Cron | Sequence[Cron] = (),
    limit: Limit | Callable[[Any], Limit] | None = None,
    debounce: Debounce | None = None,
    retention: Duration | None = None,
    dead_letter_retention: Duration | None = None,
) -> _Start: ...
@overload
def pipeline(
    name: str,
    payload: type[P],
    *,
    step_retry: Retry | None = None,
    step_timeout: Duration | None = None,
    run_retry: Retry | None = None,
    cron: Cron | Sequence[Cron] = (),
    limit: Limit | Callable[[Any], Limit] | None = None,
    debounce: Debounce | None = None,
    retention: Duration | None = None,
    dead_letter_retention: Duration | None = None,
) -> Pipeline[P, P]: ...
def pipeline(name: str, payload: Any = None, **options: Any) -> Pipeline[Any, Any]:
    """Begin a pipeline. Its payload has the type that its first stage takes, unless `payload` gives one."""
    return _Start(name, payload, without_none(**options), Chain())
