"""Runs that fail until the test repairs something, and are then retried by an operator."""

import asyncio
from enum import StrEnum

from cases import journal
from cases.common import ONCE, checkpoint
from flarestep import Context, NonRetryableError, current_step, workflow


class Mail(StrEnum):
    REVIEW = "shop.review"


async def ship(repairs: int = 1) -> str:
    await journal.note(f"ship {current_step().idempotency_key}")
    if await journal.count("repaired") < repairs:
        raise NonRetryableError("The warehouse is closed.")
    return "shipped"


async def ship_when_let() -> str:
    await journal.gate("let")
    return await ship()


async def unship(_result: str) -> None:
    await journal.note("unship")


@workflow("retries/beside-effects")
async def beside_effects(ctx: Context) -> list[str]:
    """The other branch's effects begin after the step that fails, so a restart from that step would erase them."""

    async def shipping(ctx: Context) -> str:
        return await ctx.step("ship", ship_when_let, side_effect=True, undo=unship)

    async def billing(ctx: Context) -> str:
        await ctx.step("charge", journal.note, "charge", side_effect=True)
        await ctx.step("receipt", journal.note, "receipt", side_effect=True)
        return "billed"

    results = await ctx.parallel("both", shipping, billing)
    await ctx.step("thank", journal.note, "thank", side_effect=True)
    await checkpoint(ctx)
    return list(results)


@workflow("retries/mail")
async def mail(ctx: Context) -> list[object]:
    first = await ctx.wait_for_event("job", int, timeout="10m")
    await ctx.step("ship", ship_when_let)
    second = await ctx.wait_for_event("job", int, timeout="10m")
    await ctx.step("ship again", ship, 2)
    rest = [await ctx.wait_for_event("job", int, timeout="10m") for _ in range(2)]
    review = await ctx.wait_for_event(Mail.REVIEW, str, timeout="10m")
    await ctx.wait_for_event("go", timeout="10m")
    return [first, second, *rest, review]


@workflow("retries/beside-timers")
async def beside_timers(ctx: Context) -> None:
    async def sleeping() -> None:
        await ctx.sleep("cooling off", "10m")
        await ctx.step("woke", journal.note, "woke")

    async def waiting() -> None:
        await ctx.step("heard", journal.note, f"heard {await ctx.wait_for_event('job', int, timeout='10m')}")

    async def shipping() -> None:
        await ctx.step("ship", ship_when_let)
        await checkpoint(ctx)

    await asyncio.gather(sleeping(), waiting(), shipping())


@workflow("retries/missed")
async def missed(ctx: Context, concurrent: bool) -> int:
    timeout = 600 if await journal.has(ctx, "repaired") else 0.05

    async def take(ctx: Context) -> int:
        return await ctx.wait_for_event("job", int, timeout=timeout)

    return (await ctx.parallel("one", take))[0] if concurrent else await take(ctx)


@workflow("retries/family")
async def family(ctx: Context, depth: int) -> str:
    await ctx.step("charge", journal.note, "charge", side_effect=True)
    if depth:
        book = ctx.envelope.metadata.get("journal", ctx.run_id)
        return await ctx.call(family, depth - 1, metadata={"journal": book})
    await ctx.step("name", journal.note, f"leaf {ctx.run_id}")
    shipped = await ctx.step("ship", ship, retry=ONCE)
    await checkpoint(ctx)
    return shipped


async def reply(message: str) -> None:
    await journal.note(message)
    if message == "ship":
        await ship_when_let()


@workflow("retries/chat")
async def chat(ctx: Context, heard: list[str]) -> list[str]:
    for _ in range(2):
        if (message := await ctx.wait_for_event("message", str, timeout="10m")) == "bye":
            return heard
        await ctx.step("reply", reply, message)
        heard = [*heard, message]
    await ctx.continue_as_new(heard)


@workflow("retries/stuck-before-a-charge")
async def stuck_before_a_charge(ctx: Context, how: str) -> None:
    """It fails, waits or ends before any side effect, so it may be restarted. Once repaired, it charges at once."""
    if how == "failed":
        await ctx.step("ship", ship)
    elif not await ctx.step("look", journal.count, "repaired"):
        return await checkpoint(ctx) if how == "waiting" else None
    await ctx.step("charge", journal.note, "charge", side_effect=True)
    await checkpoint(ctx)
