"""What only Cloudflare's engine can do to a run. A line in the run's journal stands for a deploy."""

import asyncio
import base64
import random

from cases.common import QUICK, checkpoint
from cases.journal import count, gate, has, mark, note
from flarestep import Context, NonRetryableError, Retry, current_step, workflow
from flarestep.cloudflare.engine._journal import Journal
from flarestep.core.values import _signatures

_cut_short = {}
_read_past = Journal._read_past


async def _read_less(journal):
    events = await _read_past(journal)
    return events[: _cut_short.pop(journal.run.instance_id, None)]


Journal._read_past = _read_less


class CpuLimitExceeded(BaseException):
    """The local engine has no CPU limit. The hosted runtime raises a class of this name."""


async def book(item: str) -> str:
    await note(f"book {item}")
    return item


async def unbook(result: str, _item: str) -> None:
    await note(f"unbook {result}")


@workflow("engine/misread")
async def misread(ctx: Context, how: dict):
    """Its second execution reads only `how["events"]` of its past, and has a step renamed."""
    is_renamed = await has(ctx, "deploy") and not await has(ctx, "rollback")
    await ctx.step("quote", book, "quote")
    options = {"effect": {"side_effect": True}, "undoable": {"undo": unbook}}[how["step"]]
    await ctx.step("pay" if is_renamed else "charge", book, "card", **options)
    if not await has(ctx, "deploy"):
        _cut_short[ctx.envelope.id] = how["events"]
    return await checkpoint(ctx)


@workflow("engine/naps")
async def naps(ctx: Context):
    if await has(ctx, "deploy"):
        await ctx.sleep("over", "1 hour")
        await ctx.sleep("open", "1 day")
    else:
        await ctx.sleep("over", 0.01)
        await ctx.sleep("open", 3)
    return "woke"


@workflow("engine/many-undos")
async def many_undos(ctx: Context, steps: int):
    for number in range(steps):
        await ctx.step("book", lambda number=number: number, undo=lambda number: note(f"undo {number}"))
        if number == steps // 2:
            await ctx.step("plain", lambda: None)
            await checkpoint(ctx, "half")
    await checkpoint(ctx)


@workflow("engine/between-steps")
async def between_steps(ctx: Context, ending: str):
    """Its code is busy between two steps, so a pause and a resume pass it by."""
    await ctx.step("flight", book, "flight", undo=unbook)
    await ctx.step("hotel", book, "hotel", undo=unbook)
    await mark(ctx, "busy")
    while not await has(ctx, "open"):
        await asyncio.sleep(0.05)
    if ending == "cancel":
        await ctx.step("car", book, "car", undo=unbook)
        await checkpoint(ctx)
    raise NonRetryableError("It was told to.")


@workflow("engine/large-results")
async def large_results(ctx: Context):
    async def noise() -> str:
        await note("noise")
        return base64.b64encode(random.randbytes(600_000)).decode()

    sizes = [len(await ctx.step("noise", noise)) for _ in range(4)]
    await checkpoint(ctx)
    return sizes


@workflow("engine/renamed")
async def renamed(ctx: Context):
    is_renamed = await has(ctx, "deploy") and not await has(ctx, "rollback")
    await ctx.step("flight", book, "flight", undo=unbook)
    await ctx.step("room" if is_renamed else "hotel", book, "hotel", undo=unbook)
    await ctx.step("car", book, "car", undo=unbook)
    return await checkpoint(ctx)


@workflow("engine/retrying")
async def retrying(ctx: Context):
    async def reserve() -> int:
        await note(f"try {current_step().attempt}")
        if not await count("open"):
            raise ConnectionError("closed")
        return 1

    await ctx.step("flight", book, "flight", undo=unbook)
    await ctx.step("seat", reserve, retry=Retry(attempts=50, initial=0.5, multiplier=1), undo=lambda _: note("unseat"))
    return await checkpoint(ctx)


@workflow("engine/out-of-cpu", step_retry=QUICK)
async def out_of_cpu(ctx: Context):
    async def crunch() -> str:
        if await note("crunch") == 1:
            raise CpuLimitExceeded
        return "crunched"

    await ctx.step("flight", book, "flight", side_effect=True, undo=unbook)
    result = await ctx.step("crunch", crunch)
    event = await checkpoint(ctx)
    if not await has(ctx, "limit"):
        await mark(ctx, "limit")
        raise CpuLimitExceeded
    await ctx.step("hotel", book, "hotel", side_effect=True)
    return [result, event]


@workflow("engine/keys")
async def keys(ctx: Context):
    key = await ctx.step("key", lambda: current_step().idempotency_key)
    child = await ctx.dispatch("steps/echo", 1)
    await checkpoint(ctx)
    return [key, await ctx.step("again", lambda: ctx.envelope.salt), str(child)]


@workflow("engine/long-step")
async def long_step(ctx: Context):
    async def slow() -> int:
        await note("began")
        await gate("open")
        return current_step().attempt

    return await ctx.step("slow", slow, timeout="3 hours", side_effect=True, undo=lambda _: None)


async def never_called() -> list[int]: ...


@workflow("engine/prepared")
async def prepared(ctx: Context):
    return never_called in _signatures._bodies or await ctx.step("never", never_called)
