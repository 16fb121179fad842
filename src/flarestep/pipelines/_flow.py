"""The stages that a pipeline's methods add.

A stage is known by its name and never by its position, so adding one leaves the records of the others where they are.
"""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable, Iterator, Mapping
from dataclasses import dataclass
from datetime import datetime
from functools import partial, reduce
from inspect import isawaitable
from types import GenericAlias
from typing import TYPE_CHECKING, Any, TypeAlias, TypeVar, get_args, get_origin

from flarestep.core.replay.tasks._blame import blame, first_of
from flarestep.core.values._durations import Duration
from flarestep.core.values._errors import InvalidInputError, NonRetryableError
from flarestep.pipelines._stage import (
    Defaults,
    In_contra,
    NamedStage,
    Out_co,
    Stage,
    declared_input,
    declared_output,
    either,
    first_known,
)

if TYPE_CHECKING:
    from flarestep.core._context import Context

T = TypeVar("T")
Test: TypeAlias = Callable[[T], object]
AnyStage: TypeAlias = Stage[Any, Any]


@dataclass(frozen=True, eq=False)
class Chain(AnyStage):
    """Stages one after another. With none, it passes its input on."""

    stages: tuple[AnyStage, ...] = ()

    async def run(self, ctx: Context, value: Any, defaults: Defaults) -> Any:
        for stage in self.stages:
            value = await stage.run(ctx, value, defaults)
        return value

    def names(self) -> list[str]:
        return [name for stage in self.stages for name in stage.names()]

    def input_type(self, needed_next: Any) -> Any:
        return reduce(lambda needed, stage: stage.input_type(needed), reversed(self.stages), needed_next)

    def output_type(self, given: Any) -> Any:
        for stage in self.stages:
            given = stage.output_type(stage.input_type(Any) if given is Any else given)
        return given


@dataclass(frozen=True, eq=False, repr=False)
class Nested(NamedStage[In_contra, Out_co]):
    chain: Chain
    defaults: Defaults
    payload: Any

    async def run(self, ctx: Context, value: In_contra, defaults: Defaults) -> Out_co:
        result: Out_co = await _in_scope(ctx, self.name, self.chain, value, {**defaults, **self.defaults})
        return result

    def input_type(self, needed_next: Any) -> Any:
        return self.chain.input_type(needed_next) if self.payload is None else self.payload

    def output_type(self, given: Any) -> Any:
        return self.chain.output_type(first_known([given, self.input_type(Any)]))


@dataclass(frozen=True, eq=False)
class Transform(AnyStage):
    fn: Callable[[Any], Any]
    returns: Any

    async def run(self, ctx: Context, value: Any, defaults: Defaults) -> Any:
        return self.fn(value)

    def names(self) -> list[str]:
        return []

    def input_type(self, needed_next: Any) -> Any:
        return declared_input(self.fn)

    def output_type(self, given: Any) -> Any:
        return declared_output(self.fn, self.returns)


@dataclass(frozen=True, eq=False)
class Parallel(AnyStage):
    legs: tuple[AnyStage, ...]

    async def run(self, ctx: Context, value: Any, defaults: Defaults) -> Any:
        # Not ctx.parallel, which numbers its branches: a leg added in front would rename the rest.
        outcomes = await asyncio.gather(*(leg.run(ctx, value, defaults) for leg in self.legs), return_exceptions=True)
        if errors := [outcome for outcome in outcomes if isinstance(outcome, BaseException)]:
            raise first_of(errors)
        return tuple(outcomes)

    def names(self) -> list[str]:
        return Chain(self.legs).names()

    def input_type(self, needed_next: Any) -> Any:
        return first_known(leg.input_type(Any) for leg in self.legs)

    def output_type(self, given: Any) -> Any:
        return GenericAlias(tuple, tuple(leg.output_type(given) for leg in self.legs))


@dataclass(frozen=True, eq=False, repr=False)
class Branch(NamedStage[Any, Any]):
    test: Test[Any]
    if_true: AnyStage
    if_false: AnyStage

    async def run(self, ctx: Context, value: Any, defaults: Defaults) -> Any:
        chosen = self.if_true if await _decide(ctx, self.name, self.test, value, defaults) else self.if_false
        return await chosen.run(ctx, value, defaults)

    def names(self) -> list[str]:
        return [self.name, *self.if_true.names(), *self.if_false.names()]

    def input_type(self, needed_next: Any) -> Any:
        return first_known([declared_input(self.test), *(a.input_type(needed_next) for a in self._arms())])

    def output_type(self, given: Any) -> Any:
        return either(*(arm.output_type(given) for arm in self._arms()))

    def _arms(self) -> tuple[AnyStage, AnyStage]:
        return self.if_true, self.if_false


@dataclass(frozen=True, eq=False, repr=False)
class Foreach(NamedStage[Any, Any]):
    body: AnyStage
    concurrency: int

    async def run(self, ctx: Context, value: Any, defaults: Defaults) -> Any:
        if isinstance(value, str | bytes | Mapping) or not hasattr(value, "__iter__"):
            raise InvalidInputError(
                f'The foreach "{self.name}" of {ctx.envelope.address} got a {type(value).__name__}. '
                "Give it a list, by putting .map() before it."
            )
        return await ctx.map(self.name, partial(self.body.run, defaults=defaults), value, concurrency=self.concurrency)

    def input_type(self, needed_next: Any) -> Any:
        return GenericAlias(list, self.body.input_type(_item_type(needed_next)))

    def output_type(self, given: Any) -> Any:
        return GenericAlias(list, self.body.output_type(_item_type(given)))


@dataclass(frozen=True, eq=False, repr=False)
class Loop(NamedStage[Any, Any]):
    body: AnyStage
    test: Test[Any]
    is_until: bool
    max_rounds: int

    async def run(self, ctx: Context, value: Any, defaults: Defaults) -> Any:
        rounds = 0
        while (self.is_until and not rounds) or await self._goes_on(ctx, value, defaults):
            if rounds == self.max_rounds:
                message = f'The loop "{self.name}" of {ctx.envelope.address} has not ended after {rounds:,} rounds.'
                raise blame(NonRetryableError(f"{message} Check its test, or raise max_rounds=."), self.name)
            value = await _in_scope(ctx, self.name, self.body, value, defaults)
            rounds += 1
        return value

    async def _goes_on(self, ctx: Context, value: Any, defaults: Defaults) -> bool:
        return await _decide(ctx, self.name, self.test, value, defaults) != self.is_until

    def input_type(self, needed_next: Any) -> Any:
        return self.body.input_type(needed_next)

    def output_type(self, given: Any) -> Any:
        after_a_round = self.body.output_type(given)
        return after_a_round if self.is_until else either(after_a_round, given)


@dataclass(frozen=True, eq=False, repr=False)
class Sleep(NamedStage[Any, Any]):
    duration: Duration | datetime | Callable[[Any], Duration | datetime]

    async def run(self, ctx: Context, value: Any, defaults: Defaults) -> Any:
        await ctx.sleep(self.name, self.duration(value) if callable(self.duration) else self.duration)
        return value


@dataclass(frozen=True, eq=False, repr=False)
class WaitForEvent(NamedStage[Any, Any]):
    type: str
    model: Any
    timeout: Duration

    async def run(self, ctx: Context, value: Any, defaults: Defaults) -> Any:
        return value, await ctx.wait_for_event(self.type, self.model, timeout=self.timeout, name=self.name)

    def input_type(self, needed_next: Any) -> Any:
        return _item_type(needed_next) if get_origin(needed_next) is tuple else Any

    def output_type(self, given: Any) -> Any:
        return GenericAlias(tuple, (given, Any if self.model is None else self.model))


@dataclass(frozen=True, eq=False, repr=False)
class WaitUntil(NamedStage[Any, Any]):
    test: Test[Any]
    every: Duration
    timeout: Duration

    async def run(self, ctx: Context, value: Any, defaults: Defaults) -> Any:
        await ctx.wait_until(self.name, partial(_holds, self.test, value), every=self.every, timeout=self.timeout)
        return value

    def input_type(self, needed_next: Any) -> Any:
        return first_known([declared_input(self.test), needed_next])


def event_types_in(part: object) -> Iterator[str]:
    """Those that a stage waits for, itself or in the stages that it holds."""
    if isinstance(part, WaitForEvent):
        yield part.type
    elif isinstance(part, Stage | tuple):
        for member in part if isinstance(part, tuple) else vars(part).values():
            yield from event_types_in(member)


def _item_type(sequence: Any) -> Any:
    return next(iter(get_args(sequence)), Any)


async def _in_scope(ctx: Context, name: str, stage: AnyStage, value: Any, defaults: Defaults) -> Any:
    """A lone branch costs no step, and keeps the names inside it apart from all others."""
    (result,) = await ctx.parallel(name, lambda inner: stage.run(inner, value, defaults))
    return result


async def _decide(ctx: Context, name: str, test: Test[Any], value: Any, defaults: Defaults) -> bool:
    """Stored, so that a replay goes the same way even if the test reads the clock or was edited since."""
    return bool(await ctx.step(name, _holds, test, value, **defaults))


def _holds(test: Test[Any], value: Any) -> Any:
    answer = test(value)
    return _truth_of(answer) if isawaitable(answer) else bool(answer)


async def _truth_of(answer: Awaitable[object]) -> bool:
    return bool(await answer)
