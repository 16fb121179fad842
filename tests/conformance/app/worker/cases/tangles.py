"""Features in combination, where a replay or a retry could take another path than the first run."""

import asyncio
from functools import partial

from cases.common import ONCE, QUICK, CardDeclined, checkpoint
from cases.failures import decline
from cases.journal import count, gate, has, milestone, note
from flarestep import Context, NotDone, Retry, StepFailedError, current_step, pipeline, step, workflow


def charge(ctx, label="charge"):
    return ctx.step(label, note, label, side_effect=True, undo=lambda *_: note(f"undo {label}"))


async def lose_reply(after: str) -> None:
    await gate(after)
    await note("in doubt")
    raise ConnectionError


def stop(ctx):
    return ctx.wait_for_event("stop", timeout="10m")


@workflow("tangles/loser-after-parallel")
async def loser_after_parallel(ctx: Context):
    async def work(inner):
        await inner.parallel(
            "checks", lambda c: c.step("stock", gate, "open"), lambda c: c.step("fraud", note, "fraud")
        )
        await charge(inner)

    async def stop_slowly(inner):
        await stop(inner)
        await charge(inner, "mail")

    await ctx.race("race", {"work": work, "stop": stop_slowly})
    await checkpoint(ctx)


@workflow("tangles/loser-in-doubt")
async def loser_in_doubt(ctx: Context):
    async def unreachable() -> None:
        await note("fire")
        raise ConnectionError

    async def recover() -> NotDone:
        await gate("lost")
        return NotDone()

    def pay(inner):
        return inner.step("charge", unreachable, side_effect=True, recover=recover, claim_ttl=0, retry=QUICK)

    winner, _ = await ctx.race("race", {"paid": pay, "stop": stop})
    await ctx.step("tell", note, "lost")
    await checkpoint(ctx)
    return winner


@workflow("tangles/fallback")
async def fallback(ctx: Context):
    async def give_up(inner):
        await stop(inner)
        try:
            await inner.step("decline", decline, "too slow")
        finally:
            await milestone(inner)

    async def pay(inner):
        await inner.step("prepare", note, "prepare")
        await inner.step("charge", lose_reply, "prepare", side_effect=True, claim_ttl=0)

    try:
        await ctx.race("race", {"give up": give_up, "pay": pay})
    except CardDeclined:
        await ctx.step("fallback", note, "fallback")


@workflow("tangles/doubt-in-map")
async def doubt_in_map(ctx: Context):
    async def pay(inner, card):
        if card == "lost":
            return await inner.step("charge", lose_reply, "backup", side_effect=True, claim_ttl=0)
        try:
            await inner.step("charge", decline, "no")
        except CardDeclined:
            await charge(inner, "backup")
            await milestone(inner)
            await checkpoint(inner)

    await charge(ctx, "reserve")
    await ctx.map("orders", pay, ["lost", "declined"])


@workflow("tangles/group", run_retry=Retry(attempts=2, initial=0))
async def group(ctx: Context, is_caught: bool):
    async def pay():
        await ctx.sleep("cool-off", 1.5)
        await charge(ctx)

    async def check() -> None:
        if await note("check") == 1:
            raise ConnectionError

    try:
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(pay())
            tasks.create_task(ctx.step("check", check, retry=ONCE))
    except* StepFailedError:
        if not is_caught:
            raise
        await ctx.step("reject", note, "reject")
    await checkpoint(ctx)


@workflow("tangles/mail")
async def mail(ctx: Context, text: str):
    await ctx.step("send", note, f"mail {text}")
    return text


async def report(ctx, text):
    book = {"journal": ctx.run_id}
    await ctx.step("status", note, f"status {text}")
    await ctx.step(f"ledger {text}", note, f"ledger {text}", side_effect=True)
    await ctx.parallel("both", lambda c: c.step("audit", note, f"audit {text}"))
    await ctx.dispatch(mail, f"sent {text}", id=f"{ctx.run_id}-{text}", metadata=book)
    return text


async def pay_and_report(ctx: Context):
    async def pay() -> None:
        if await note("pay") <= 2 and not await count("repaired"):
            raise ConnectionError

    try:
        await ctx.step("pay", pay, retry=ONCE)
    except StepFailedError:
        await report(ctx, "failed")
        raise
    result = await report(ctx, "paid")
    await checkpoint(ctx)
    return result


handled_and_rerun = workflow("tangles/handled-and-rerun", run_retry=QUICK)(pay_and_report)
handled = workflow("tangles/handled")(pay_and_report)


@workflow("tangles/finally", run_retry=QUICK)
async def fee_either_way(ctx: Context):
    async def work() -> None:
        if await note("work") == 1:
            raise ConnectionError

    async def release() -> None:
        await note(f"release {current_step().idempotency_key}")

    book = {"journal": ctx.run_id}
    try:
        await ctx.step("work", work, retry=ONCE)
    finally:
        await ctx.step("release", release)
        await ctx.step("fee", note, "fee", side_effect=True)
        await ctx.dispatch(mail, "sent", metadata=book)
        await ctx.call(mail, "called", metadata=book)
    await ctx.sleep("for a second child to show", 1)


@workflow("tangles/sleep-then-namesake")
async def sleep_then_namesake(ctx: Context):
    async def renew(ctx):
        await ctx.sleep("renewal", 2)
        await ctx.step("renewal", note, "charge", side_effect=True)

    winner, _ = await ctx.race("period", {"renew": renew, "quit": lambda ctx: ctx.step("quit", note, "quit")})
    await ctx.sleep("past the renewal", 2.5)
    await checkpoint(ctx)
    return winner


@workflow("tangles/one-handler", run_retry=QUICK)
async def one_handler(ctx: Context):
    async def fail_once(label: str) -> None:
        if await note(label) == 1:
            raise ConnectionError

    try:
        for label in ("a", "b"):
            await ctx.step(label, fail_once, label, retry=ONCE)
    except StepFailedError:
        await ctx.step("credit", note, "credit", side_effect=True)
        raise


@workflow("tangles/handler-in-tasks", run_retry=QUICK)
async def handler_in_tasks(ctx: Context, how: str):
    """The error arises in one task, and is handled in another."""

    async def fail_once() -> None:
        if await note("charge") == 1:
            raise ConnectionError

    async def work(ctx=ctx):
        await ctx.step("charge", fail_once, retry=ONCE)
        await ctx.step("ship", note, "ship", side_effect=True)

    async def tell(whom):
        await ctx.step(whom, note, whom, side_effect=True)

    if how == "except":
        try:
            await asyncio.gather(work())
        except StepFailedError:
            await asyncio.gather(tell("buyer"), tell("seller"))
            raise
        return
    if how == "return_exceptions":
        (error,) = await asyncio.gather(work(), return_exceptions=True)
    elif how == "map":
        (error,) = await ctx.map("all", lambda inner, _: work(inner), [0], return_exceptions=True)
    else:
        await asyncio.wait([task := asyncio.create_task(work())])
        error = task.exception()
    if error is not None:
        await tell("buyer")
        await asyncio.gather(tell("seller"))
        raise error


async def reserve(item: str) -> None:
    if item == "a" and await note("reserve a") == 1:
        raise ConnectionError


@workflow("tangles/bill-the-rest", run_retry=QUICK)
async def bill_the_rest(ctx: Context, how: str):
    """It goes on past an item that fails, bills for the others, and only then fails."""
    reserved, errors = "", []
    for item in "abc":
        try:
            await ctx.step("reserve", reserve, item, retry=ONCE)
        except StepFailedError as error:
            errors.append(error)
            continue
        reserved += item
        if how == "at once":
            await ctx.step("bill", note, f"bill {item}", side_effect=True)
    for part in {"together": [reserved], "with a fee": [reserved, "fee"], "afterwards": reserved}.get(how, ()):
        await ctx.step("bill", note, f"bill {part}", side_effect=True)
    if errors:
        raise errors[0]


@workflow("tangles/bill-the-substitute", run_retry=QUICK)
async def bill_the_substitute(ctx: Context):
    """Its calls are those of a loop that bills each item as it goes, yet it means to bill only once."""
    errors = []
    for item in "ab":
        try:
            await ctx.step("reserve", reserve, item, retry=ONCE)
            break
        except StepFailedError as error:
            errors.append(error)
    await ctx.step("bill", note, f"bill {item}", side_effect=True)
    if errors:
        raise errors[0]


@workflow("tangles/bill-in-a-map", run_retry=QUICK)
async def bill_in_a_map(ctx: Context):
    async def sell(inner: Context, item: str):
        await inner.step("reserve", reserve, item, retry=ONCE)
        await inner.step("bill", note, f"bill {item}", side_effect=True)

    for result in await ctx.map("sell", sell, "abc", concurrency=1, return_exceptions=True):
        if isinstance(result, Exception):
            raise result


@workflow("tangles/parallel-left-by-a-loser")
async def parallel_left_by_a_loser(ctx: Context):
    left = []

    async def late(inner: Context):
        await inner.sleep("nap", 0.3)
        await inner.step("late", note, "late")

    async def loser(inner: Context):
        left.append(asyncio.create_task(inner.parallel("both", late)))
        await inner.sleep("long", "1h")

    await ctx.race("race", {"loser": loser, "winner": lambda inner: inner.sleep("short", 0.05)})
    await asyncio.wait(left)
    return left[0].cancelled()


@workflow("tangles/backing-off-beside-a-charge")
async def backing_off_beside_a_charge(ctx: Context):
    async def pay():
        await ctx.step("wait", gate, "reserve a")
        await charge(ctx)
        await checkpoint(ctx)

    async def unreachable() -> None:
        await note("reserve a")
        raise ConnectionError

    await asyncio.gather(ctx.step("reserve", unreachable, retry=Retry(attempts=3, initial="1h")), pay())


@workflow("tangles/handler-removed")
async def handler_removed(ctx: Context):
    if await has(ctx, "deploy"):
        await charge(ctx, "backup")
    else:
        try:
            await ctx.step("card", decline, "no")
        except CardDeclined:
            await charge(ctx, "backup")
    await checkpoint(ctx)


@workflow("tangles/declined-beside-flaky", run_retry=QUICK)
async def declined_beside_flaky(ctx: Context):
    await ctx.parallel(
        "both",
        lambda c: c.step("flaky", lambda: int("flaky"), retry=ONCE),
        lambda c: c.step("charge", decline, "no", side_effect=True),
    )


declined_leg = pipeline("tangles/declined-leg", run_retry=QUICK).parallel(
    step("flaky", retry=ONCE)(lambda: int("flaky")), step("charge", side_effect=True)(partial(decline, "no"))
)


@workflow("tangles/number", run_retry=Retry(attempts=2, initial=0))
async def number(ctx: Context):
    return await ctx.wait_for_event("number", int, timeout=5)


@workflow("tangles/remodelled-in-race")
async def remodelled_in_race(ctx: Context):
    model = int if await has(ctx, "deploy") else str
    await ctx.race("race", {"answer": lambda c: c.wait_for_event("answer", model, timeout="10m"), "stop": stop})
    await charge(ctx)
    await checkpoint(ctx)


@workflow("tangles/long-names")
async def long_names(ctx: Context, rival: str):
    """Keys this long are shortened, and then no longer begin with the key of their scope."""

    async def begin() -> None:
        await note("begun")
        await gate("declined")
        await asyncio.sleep(0.5)
        await note("settled")

    async def give_up(inner):
        await inner.step("wait", gate, "begun")
        await inner.step("decline", decline, "no")

    async def branch(inner):
        try:
            if rival == "effect":
                branches = {"give up": give_up, "pay": lambda c: c.step("charge", begin, side_effect=True)}
                await inner.race("r" * 150, branches)
            else:
                await asyncio.gather(give_up(inner), inner.step("s" * 150, begin))
        except CardDeclined:
            await inner.step("fallback", note, "fallback")

    await ctx.parallel("p" * 100, branch)
