"""Runs that get into the states which the inspector has to explain."""

from pydantic import BaseModel

from cases.common import ONCE, QUICK, CardDeclined
from cases.journal import count, gate, note
from flarestep import Context, current_step, workflow


class Receipt(BaseModel):
    charge: str


class Approval(BaseModel):
    by: str
    limit: int = 0


async def charge(loses_reply: bool) -> Receipt:
    await note(f"charge {current_step().idempotency_key}")
    if loses_reply:
        raise ConnectionResetError("The gateway closed the connection")
    return Receipt(charge="ch_1")


async def pack() -> str:
    await note("packing")
    await gate("packed")
    return "parcel-9"


@workflow("inspected/doubt")
async def doubt(ctx: Context, has_sibling: bool = False) -> Receipt:
    def pay(branch):
        return branch.step("charge", charge, True, side_effect=True, claim_ttl=0.05, retry=ONCE)

    if not has_sibling:
        return await pay(ctx)
    receipt, _ = await ctx.parallel("order", pay, lambda branch: branch.step("pack", pack))
    return receipt


@workflow("inspected/parent")
async def parent(ctx: Context) -> Receipt:
    return await ctx.call(doubt, False)


@workflow("inspected/approvals")
async def approvals(ctx: Context) -> list[str]:
    first = await ctx.wait_for_event("approval", Approval, timeout="10m")
    second = await ctx.wait_for_event("approval", Approval, timeout="10m", name="second opinion")
    return [first.by, second.by]


@workflow("inspected/busy")
async def busy(ctx: Context) -> None:
    async def hold() -> None:
        await gate("released")

    await ctx.step("reserve", lambda: "A-7", undo=lambda _: None, returns=str)
    await ctx.step("pack", pack, undo=lambda _: None)
    await ctx.step("hold", hold)


@workflow("inspected/refund")
async def refund(ctx: Context) -> None:
    async def fail_to_refund(_receipt: Receipt, _loses_reply: bool) -> None:
        await note(f"refund {current_step().idempotency_key}")
        raise CardDeclined("The card is closed", code=46)

    def ship() -> None:
        raise CardDeclined("Out of stock", code=0)

    await ctx.step("reserve", lambda: "A-7", undo=lambda _: None, returns=str)
    await ctx.step("charge", charge, False, side_effect=True, undo=fail_to_refund)
    await ctx.step("label", lambda: "L-1", undo=lambda _: None, returns=str)
    await ctx.step("ship", ship)


@workflow("inspected/outage")
async def outage(ctx: Context) -> str:
    async def ship() -> str:
        if not await count("mended"):
            raise ConnectionError(f"No route on attempt {current_step().attempt}")
        return "parcel-9"

    await ctx.step("charge", charge, False, side_effect=True)
    return await ctx.step("ship", ship, retry=QUICK)
