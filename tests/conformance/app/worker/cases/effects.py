"""`plan` says what each firing of the charge does, and how `recover` behaves."""

import asyncio

from cases.common import QUICK, CardDeclined, checkpoint
from cases.journal import count, gate, note
from flarestep import Context, Done, NotDone, StepFailedError, current_step, workflow


async def charge(plan: dict) -> str:
    firing = await note("fire")
    await note(f"key {current_step().idempotency_key}")
    behaviour = plan["firings"][firing - 1]
    if behaviour == "decline":
        raise CardDeclined("declined", code=51)
    if behaviour == "unreachable":
        raise ConnectionError("no route")
    if behaviour == "hang before":
        await gate("never")
    await note("charged")
    if behaviour == "lose reply":
        raise ConnectionError("reset")
    if behaviour in ("hang after", "slow"):
        await gate("open")
    return object() if behaviour == "unstorable" else "receipt"


async def find_charge(plan: dict) -> Done[str] | NotDone:
    await note("recover")
    await note(f"key {current_step().idempotency_key}")
    if plan.get("recover") == "throws":
        raise ConnectionError("lookup is down")
    if plan.get("recover") == "nonsense":
        return False
    return Done("found") if await count("charged") else NotDone()


async def refund(receipt: str, _plan: dict) -> None:
    await note(f"refund {receipt}")


def charge_step(ctx, plan):
    return ctx.step(
        "charge",
        charge,
        plan,
        side_effect=True,
        recover=None if plan.get("recover") == "none" else find_charge,
        claim_ttl=plan.get("ttl", 0.1),
        timeout=plan.get("timeout", 60),
        retry=QUICK,
        undo=refund,
    )


@workflow("effects/charge")
async def pay(ctx: Context, plan: dict):
    await ctx.step("reserve", note, "reserve", undo=lambda *_: note("release"))
    try:
        outcome = await charge_step(ctx, plan)
    except (CardDeclined, StepFailedError) as error:
        await ctx.step("handler", note, "handler")
        outcome = type(error).__name__
    await checkpoint(ctx)
    return outcome


@workflow("effects/transaction")
async def transact(ctx: Context):
    async def body(connection) -> str:
        await note("body")
        return "committed"

    await ctx.step("reserve", note, "reserve", undo=lambda *_: note("release"))
    outcome = await ctx.transaction("credit", body)
    await checkpoint(ctx)
    return outcome


@workflow("effects/sibling")
async def sibling(ctx: Context, plan: dict):
    async def decline_later() -> None:
        await gate("charged")
        await asyncio.sleep(0.3)
        raise CardDeclined("other", code=1)

    try:
        await asyncio.gather(charge_step(ctx, plan), ctx.step("other", decline_later))
    except CardDeclined:
        await ctx.step("handler", note, "handler")


@workflow("effects/nested")
async def nested(ctx: Context, plan: dict) -> list[tuple[str, str]]:
    async def in_race(inner):
        return await inner.race(
            "race", {"pay": lambda c: charge_step(c, plan), "late": lambda c: c.sleep("late", "1h")}
        )

    async def in_map(inner, _item):
        return (await inner.parallel("both", in_race, lambda c: c.step("other", note, "other")))[0]

    return await ctx.map("items", in_map, [0])
