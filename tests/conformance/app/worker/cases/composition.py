import asyncio

from cases.common import CardDeclined, checkpoint
from cases.journal import gate, has, milestone, note
from flarestep import Context, EventTimeoutError, workflow


async def after(seconds: float, label: str) -> str:
    await asyncio.sleep(seconds)
    await note(label)
    return label


async def fail_after(seconds: float, code: int) -> None:
    await after(seconds, f"fail {code}")
    raise CardDeclined(code=code)


@workflow("composition/parallel")
async def parallel(ctx: Context):
    reverse = await has(ctx, "reverse")

    def branch(label, lag):
        async def run(inner):
            await asyncio.sleep(lag)
            return [await inner.step("work", after, 0, f"{label}{n}") for n in (1, 2)]

        return run

    results = await ctx.parallel("both", branch("a", 0.1 * reverse), branch("b", 0.1 * (not reverse)))
    await checkpoint(ctx)
    return list(results)


@workflow("composition/failing")
async def failing(ctx: Context):
    try:
        await ctx.parallel(
            "three",
            lambda c: c.step("late failure", fail_after, 0.2, 1),
            lambda c: c.step("early failure", fail_after, 0, 2),
            lambda c: c.step("slow success", after, 0.4, "slow"),
        )
    except CardDeclined as error:
        await ctx.step("handler", note, "handler")
        await checkpoint(ctx)
        return error.code


@workflow("composition/map")
async def mapped(ctx: Context, plan: dict):
    async def work(item: int) -> int:
        await note(f"+{item}")
        is_held = plan.get("slow") is not None and item in (plan["slow"], 20, 21)  # so the map cannot run out meanwhile
        await (gate("open") if is_held else asyncio.sleep(0.01 * (item % 3)))
        await note(f"-{item}")
        if item in plan.get("failing", ()):
            raise CardDeclined(code=item)
        return item * item

    try:
        results = await ctx.map(
            "items",
            lambda c, item: c.step("work", work, item, undo=lambda _, item: note(f"undo {item}")),
            range(plan["size"]),
            concurrency=3,
            return_exceptions=plan.get("keep_going", False),
        )
    except CardDeclined as error:
        results = [error]
    await milestone(ctx)
    await checkpoint(ctx)
    return [f"declined {result.code}" if isinstance(result, CardDeclined) else result for result in results]


@workflow("second/map")
async def too_wide(ctx: Context):
    return await ctx.map("items", lambda c, item: c.step("work", note, "work"), range(21))


def decision(ctx, seconds):
    return ctx.race(
        "decision",
        {
            "approve": lambda c: c.wait_for_event("approve", timeout="10m"),
            "reject": lambda c: c.wait_for_event("reject", timeout="10m"),
            "expire": lambda c: c.sleep("expiry", seconds),
        },
    )


@workflow("composition/decide")
async def decide(ctx: Context, seconds: float):
    winner, value = await decision(ctx, seconds)
    await ctx.step("note", note, f"won {winner}")
    await checkpoint(ctx)
    leftovers = {}
    for event_type in ("approve", "reject"):
        try:
            leftovers[event_type] = await ctx.wait_for_event(event_type, timeout=1)
        except EventTimeoutError:
            leftovers[event_type] = None
    return [winner, value, leftovers]


@workflow("composition/inbox")
async def inbox(ctx: Context, wanted: int):
    got = []
    while len(got) < wanted:
        branches = {"mail": lambda c: c.wait_for_event("mail", timeout="10m"), "idle": lambda c: c.sleep("idle", 0.3)}
        winner, value = await ctx.race("poll", branches)
        await ctx.step("note", note, winner)
        got += [value] * (winner == "mail")
    await checkpoint(ctx)
    return got


@workflow("composition/loser")
async def loser(ctx: Context):
    async def hold() -> None:
        await note("holding")
        await gate("open")
        await note("held")

    async def slow(inner):
        await inner.step("first", note, "first", undo=lambda *_: note("undo first"))
        await inner.step("second", hold, undo=lambda _: note("undo second"))
        await inner.step("third", note, "third")

    winner, _ = await ctx.race("race", {"slow": slow, "event": lambda c: c.wait_for_event("stop", timeout="10m")})
    await ctx.step("note", note, f"won {winner}")
    await milestone(ctx)
    await checkpoint(ctx)
    return winner
