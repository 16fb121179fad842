"""A workflow that uses one feature many times. It is served on every backend, workerd included."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from functools import partial
from inspect import isawaitable
from typing import Any, TypeAlias
from uuid import uuid4

from flarestep import (
    Context,
    Debounce,
    Limit,
    NonRetryableError,
    Ref,
    Registry,
    Retry,
    RetryAfter,
    RunStatus,
    current_step,
    workflow,
)

TICK = "tick"

_ROOMY = Limit("roomy", rate="100000/s", concurrency=1000)
_NARROW = Limit("narrow", concurrency=4)
_seen: set[str] = set()


@dataclass(frozen=True)
class Job:
    """Use `feature` `count` times, on values of `size` bytes."""

    feature: str
    count: int
    size: int
    id: str = field(default_factory=lambda: uuid4().hex)

    @property
    def value(self) -> str:
        return "x" * self.size

    @property
    def total(self) -> int:
        return self.count * self.size

    @property
    def child_ids(self) -> list[str]:
        return [f"{self.id}-{index}" for index in range(self.count)]


class UndoEverythingError(NonRetryableError):
    pass


Use: TypeAlias = Callable[[Context, str], Awaitable[int]]
"""One use of a feature. It gives the length of the value that came back."""
Feature: TypeAlias = Callable[[Context, Job], Awaitable[list[int]]]


@workflow("echo")
async def echo(ctx: Context, value: str) -> str:
    return value


async def _same(value: str) -> str:
    return value


def _is_first_call() -> bool:
    """Of this step, in this process."""
    _seen.symmetric_difference_update([key := current_step().idempotency_key])
    return key in _seen


async def _same_when_asked_again(value: str) -> str:
    if _is_first_call():
        raise RetryAfter(0.001)
    return value


async def _same_when_retried(value: str) -> str:
    if _is_first_call():
        raise ConnectionError("This step fails on purpose.")
    return value


async def _same_from_the_database(db: Any, value: str) -> str:
    if isawaitable(cursor := db.execute("SELECT 1")):  # on Postgres
        await cursor
    return value


async def _publish_often(value: str, times: int) -> None:
    for _ in range(times):
        await current_step().publish(value)


async def _take_back(result: str, value: str) -> None:
    if result != value:
        raise NonRetryableError("The undo was given another result than its step's.")


async def _store(value: str) -> Ref[str]:
    return await Ref.store(value)


async def _length_of(blob: Ref[str]) -> int:
    return len(await blob.load())


async def _step(ctx: Context, value: str) -> int:
    return len(await ctx.step("same", _same, value))


async def _side_effect(ctx: Context, value: str) -> int:
    return len(await ctx.step("same", _same, value, side_effect=True))


async def _sleep(ctx: Context, value: str) -> int:
    await ctx.sleep("nap", 0.001)
    return len(value)


async def _event(ctx: Context, value: str) -> int:
    return len(await ctx.wait_for_event(TICK, str, timeout="10m"))


async def _race(ctx: Context, value: str) -> int:
    branch = partial(_step, value=value)
    return (await ctx.race("race", {"first": branch, "second": branch}))[1]


async def _call(ctx: Context, value: str) -> int:
    return len(await ctx.call(echo, value))


async def _blob(ctx: Context, value: str) -> int:
    return await ctx.step("load", _length_of, await ctx.step("store", _store, value))


async def _limited(limit: Limit, ctx: Context, value: str) -> int:
    return len(await ctx.step("same", _same, value, limit=limit))


async def _retry_after(ctx: Context, value: str) -> int:
    return len(await ctx.step("same", _same_when_asked_again, value))


async def _transaction(ctx: Context, value: str) -> int:
    return len(await ctx.transaction("same", _same_from_the_database, value))


async def _publish(ctx: Context, value: str) -> int:
    await ctx.publish(value)
    return len(value)


async def _in_turn(use: Use, ctx: Context, job: Job) -> list[int]:
    return [await use(ctx, job.value) for _ in range(job.count)]


async def _mapped(use: Use, ctx: Context, job: Job) -> list[int]:
    return await ctx.map("map", use, [job.value] * job.count)


async def _parallel(ctx: Context, job: Job) -> list[int]:
    return list(await ctx.parallel("parallel", *[partial(_step, value=job.value)] * job.count))


async def _dispatch(ctx: Context, job: Job) -> list[int]:
    for child in job.child_ids:
        await ctx.dispatch(echo, job.value, id=child)
    return [job.size] * job.count


async def _undo(ctx: Context, job: Job) -> list[int]:
    for _ in range(job.count):
        await ctx.step("same", _same, job.value, undo=_take_back)
    raise UndoEverythingError("This run fails on purpose.")


async def _queue(ctx: Context, job: Job) -> list[int]:
    return await ctx.map("map", partial(_limited, _NARROW), [job.value] * job.count, concurrency=job.count)


async def _patches(ctx: Context, job: Job) -> list[int]:
    return [job.size for index in range(job.count) if await ctx.patched(f"patch-{index}")]


async def _publish_from_a_step(ctx: Context, job: Job) -> list[int]:
    await ctx.step("publish", _publish_often, job.value, job.count)
    return [job.size] * job.count


async def _suspend(ctx: Context, job: Job) -> list[int]:
    lengths = await _in_turn(_step, ctx, job)
    await _event(ctx, job.value)
    return lengths


FEATURES: dict[str, Feature] = {
    "step": partial(_in_turn, _step),
    "side-effect": partial(_in_turn, _side_effect),
    "sleep": partial(_in_turn, _sleep),
    "event": partial(_in_turn, _event),
    "race": partial(_in_turn, _race),
    "parallel": _parallel,
    "map": partial(_mapped, _step),
    "child-dispatch": _dispatch,
    "call": partial(_in_turn, _call),
    "undo": _undo,
    "blob": partial(_in_turn, _blob),
    "patch": _patches,
    "limit": partial(_in_turn, partial(_limited, _ROOMY)),
    "limit-queue": _queue,
    "retry-after": partial(_in_turn, _retry_after),
    "publish": partial(_in_turn, _publish),
    "step-publish": _publish_from_a_step,
    "transaction": partial(_in_turn, _transaction),
}
_AT_SCALE: dict[str, Feature] = {
    "map-sleep": partial(_mapped, _sleep),
    "map-call": partial(_mapped, _call),
    "suspend": _suspend,
}


@workflow("exercise")
async def exercise(ctx: Context, job: Job) -> int:
    """Returns `job.total`, if every value came back."""
    return sum(await (FEATURES | _AT_SCALE)[job.feature](ctx, job))


@workflow("sleeper")
async def sleeper(ctx: Context) -> None:
    await ctx.sleep("long", "30 days")


@workflow("relay")
async def relay(ctx: Context, state: tuple[int, str]) -> str:
    """Hands a value on through so many generations."""
    left, value = state
    if left:
        await ctx.continue_as_new((left - 1, value))
    return value


@workflow("limited", limit=_NARROW)
async def limited(ctx: Context, value: str) -> str:
    return value


@workflow("debounced", debounce=Debounce("100ms", key=len))
async def debounced(ctx: Context, value: str) -> str:
    return value


@workflow("flaky", step_retry=Retry(attempts=1))
async def flaky(ctx: Context, value: str) -> str:
    """It fails, and completes once it is retried."""
    return await ctx.step("same", _same_when_retried, value)


@workflow("alert")
async def alert(ctx: Context, status: RunStatus) -> None:
    pass


registry = Registry([echo, exercise, sleeper, relay, limited, debounced, flaky, alert], on_failure=alert)
