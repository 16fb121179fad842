"""Only the second Worker class and the second runtime have alerts, so the suite's other failures start no run."""

from cases.common import ONCE, CardDeclined, checkpoint
from cases.journal import count, gate, note, write
from flarestep import Context, RunStatus, current_step, workflow


def alerts_about(run_id):
    return f"{run_id}.alerts"


async def page(status: RunStatus) -> None:
    error = status.error
    cause = [error.type, *([error.undo.type] if error.undo else [])] if error else [status.holds[0].state]
    await write(current_step().env, alerts_about(status.id), " ".join([status.state, *cause]))


@workflow("second/alert")
async def alert(ctx: Context, status: RunStatus):
    await ctx.step("page", page, status)


ALERTS = {"on_failure": alert, "on_blocked": alert}


async def decline() -> None:
    raise CardDeclined("no payment", code=51)


async def refund(_charge: int, how: str) -> None:
    await note("refund")
    if how == "held":
        await gate("open")
    if how in ("refused", "held"):
        raise ConnectionError("the provider is down")


async def charge(_how: str) -> int:
    return await note("charge")


async def time_out() -> None:
    await note("fire")
    if not await count("mended"):
        raise TimeoutError


async def look_up() -> None:
    await note("look up")
    if not await count("mended"):
        raise KeyError("plan")


@workflow("second/alerts/order", step_retry=ONCE, retention="2 days", dead_letter_retention="3 days")
async def order(ctx: Context, how: str):
    if how == "in doubt":
        return await ctx.step("charge", time_out, side_effect=True, claim_ttl=0)
    if how == "flaky":
        return await ctx.step("call", time_out)
    if how == "bug":
        return await ctx.step("look up", look_up)
    if how == "endless":
        for _ in range(25):
            await ctx.step("count", int)
    if how != "declined":
        await ctx.step("charge", charge, how, undo=refund)
        await checkpoint(ctx)
    await ctx.step("ship", decline)
