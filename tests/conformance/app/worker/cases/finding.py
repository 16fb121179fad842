"""Runs that get into each state in which an operator looks for them."""

from cases import journal
from cases.common import ONCE, checkpoint
from flarestep import Context, Retry, workflow

_LATER = Retry(attempts=2, initial="1h", jitter=0)


async def refuse(_item: object = None) -> None:
    raise ConnectionError("card 4242")


@workflow("finding/any")
async def any_fate(ctx: Context, fate: str) -> str:
    await ctx.step("first", journal.note, "began")
    match fate:
        case "fail":
            await ctx.map("items", lambda branch, item: branch.step("ship/it", refuse, item, retry=ONCE), [1])
        case "retry":
            await ctx.step("ship", refuse, retry=_LATER)
        case "bug":
            raise KeyError("card 4242")
        case "work":
            await ctx.step("work", journal.gate, "open")
        case "wait":
            await checkpoint(ctx)
    return fate


@workflow("finding/family")
async def family(ctx: Context) -> None:
    await ctx.call(any_fate, "complete", tags={"role": "awaited"})
    await ctx.dispatch(any_fate, "wait", tags={"part": 2})
    await ctx.dispatch_many(any_fate, ["complete"])


@workflow("finding/generations")
async def generations(ctx: Context, left: int) -> None:
    if left:
        await ctx.continue_as_new(left - 1)
    await checkpoint(ctx)
