"""Two releases of one app. A deploy rewrites this file with the word below replaced by True or False."""

import asyncio
from functools import partial

from cases import journal
from cases.journal import count, note
from pydantic import BaseModel, create_model

from flarestep import (
    Done,
    NonRetryableError,
    NotDone,
    Registry,
    Retry,
    RetryExhaustedError,
    Workflow,
    current_step,
    workflow,
)

NEW = False
ONCE, TWICE = Retry(attempts=1), Retry(attempts=2, initial=0)
AT_ONCE = {"side_effect": True, "claim_ttl": 0}


async def pay(what, *_) -> str:
    await note(f"pay {what}")
    return f"receipt {what}"


async def refund(receipt, *_):
    await note(f"refund {receipt}")


async def look(what) -> str:
    await note(f"look {what}")
    return str(what)


async def pay_from_try(number) -> str:
    if await note("try") < number:
        raise ConnectionError
    return await pay("card")


async def pay_and_lose_reply() -> str:
    await pay("card")
    raise ConnectionError


async def not_done(*_):
    await note("recover")
    return NotDone()


async def fail_once() -> None:
    if await note("try") == 1:
        raise ConnectionError


def charge(ctx, what, *more, name="charge"):
    return ctx.step(name, pay, what, *more, side_effect=True, undo=refund)


def rest(ctx):
    return ctx.wait_for_event("go", timeout="1h")


async def subscribe(ctx, before=None, *, pause="month", arguments=lambda month: (month,)):
    """Eight months, of which six have passed when the run rests."""
    for month in range(1, 9):
        if before:
            await before(month)
        await charge(ctx, *arguments(month))
        await ctx.sleep(pause, "1ms")
        if month == 6:
            await rest(ctx)


# Changes that a run must take in its stride.


async def card_or_fallback(ctx, succeeds_on, attempts):
    try:
        retry = Retry(attempts=attempts, initial=0)
        await ctx.step("card", pay_from_try, succeeds_on, retry=retry, recover=lambda _: NotDone(), **AT_ONCE)
    except RetryExhaustedError:
        await charge(ctx, "fallback")
    await rest(ctx)


@workflow("fewer-attempts")
async def fewer_attempts(ctx):
    await card_or_fallback(ctx, 3, 2 if NEW else 4)


@workflow("more-attempts")
async def more_attempts(ctx):
    await card_or_fallback(ctx, 3, 4 if NEW else 2)


@workflow("recover-added")
async def recover_added(ctx):
    receipt = await ctx.step("card", pay_and_lose_reply, recover=not_done if NEW else None, retry=TWICE, **AT_ONCE)
    await rest(ctx)
    return receipt


@workflow("recover-removed")
async def recover_removed(ctx):
    recover = None if NEW else lambda: Done("found")
    receipt = await ctx.step("card", pay_and_lose_reply, recover=recover, retry=TWICE, **AT_ONCE)
    await rest(ctx)
    return receipt


@workflow("run-retry-removed", run_retry=None if NEW else TWICE)
async def run_retry_removed(ctx):
    await charge(ctx, "card")
    await ctx.step("ship", fail_once, retry=ONCE)
    await rest(ctx)


@workflow("sleeps-changed")
async def sleeps_changed(ctx):
    await ctx.sleep("past", "1h" if NEW else "1ms")
    await charge(ctx, "card")
    await ctx.race("race", {"sleep": lambda c: c.sleep("current", "1ms" if NEW else "1h"), "event": rest})
    await charge(ctx, "end", name="last")


@workflow("model-widened")
async def model_widened(ctx):
    amount = await ctx.wait_for_event("amount", int | str if NEW else int, timeout="1h")
    await charge(ctx, amount)
    await rest(ctx)
    return amount


@workflow("plain-steps-edited")
async def plain_steps_edited(ctx):
    for name in ["added", "second", "first"] if NEW else ["first", "second", "dropped"]:
        await ctx.step(name, look, name)
    await charge(ctx, "card")
    if not NEW:
        await ctx.step("last", look, "last")
    await rest(ctx)
    await charge(ctx, "end", name="end")


@workflow("failing-step-dropped")
async def failing_step_dropped(ctx):
    if not NEW:
        await ctx.step("stock", fail_once, retry=Retry(attempts=2, initial="1h"))
    await charge(ctx, "card")
    await rest(ctx)


@workflow("step-added-in-race")
async def step_added_in_race(ctx):
    async def work(inner):
        if NEW:
            await inner.step("added", look, "added")
        await charge(inner, "card")
        await rest(inner)

    await ctx.race("race", {"work": work, "deadline": lambda inner: inner.sleep("deadline", "1h")})


@workflow("concurrency-lowered")
async def concurrency_lowered(ctx):
    async def bill(inner, month):
        await charge(inner, month)
        await inner.sleep("month", "1h")

    await ctx.map("months", bill, [1, 2, 3], concurrency=1 if NEW else 2)


@workflow("lone-argument")
async def lone_argument(ctx):
    receipt = await charge(ctx, 600 if NEW else 500)
    await rest(ctx)
    return receipt


@workflow("lone-argument-undone")
async def lone_argument_undone(ctx):
    await charge(ctx, "hotel", name="hotel")
    await charge(ctx, 600 if NEW else 500)
    await rest(ctx)


@workflow("added-argument")
async def added_argument(ctx):
    await subscribe(ctx, arguments=lambda month: (month, "EUR") if NEW else (month,))


Bill = create_model("Bill", month=(int, ...), **({"currency": (str, "EUR")} if NEW else {}))


@workflow("added-field")
async def added_field(ctx):
    await subscribe(ctx, arguments=lambda month: (month, Bill(month=month)))


@workflow("new-prompt")
async def new_prompt(ctx):
    await subscribe(ctx, lambda month: ctx.step("draft", str, f"{'Kindly write' if NEW else 'Write'} {month}"))


@workflow("patched-fee")
async def patched_fee(ctx):
    async def fee(month):
        if NEW and await ctx.patched("fee"):
            await charge(ctx, f"fee {month}", name="fee")

    await subscribe(ctx, fee)
    await ctx.wait_for_event("end", timeout="1h")


@workflow("patched-branches")
async def patched_branches(ctx):
    async def item(c, name):
        if NEW and await c.patched("fee"):
            await charge(c, f"fee {name}", name="fee")
        await charge(c, name)
        if name == "b":
            await rest(c)

    await ctx.map("items", item, ["a", "b", "c"], concurrency=1)


# Changes that must block.


@workflow("renamed")
async def renamed(ctx):
    await charge(ctx, "card", name="payment" if NEW else "charge")
    await rest(ctx)


@workflow("renamed-beside-wait")
async def renamed_beside_wait(ctx):
    await asyncio.gather(charge(ctx, "card", name="payment" if NEW else "charge"), rest(ctx))


@workflow("unguarded-fee")
async def unguarded_fee(ctx):
    await subscribe(ctx, (lambda month: charge(ctx, f"fee {month}", name="fee")) if NEW else None)


@workflow("added-sleep")
async def added_sleep(ctx):
    await subscribe(ctx, (lambda _: ctx.sleep("notice", "3 days")) if NEW else None)


@workflow("renamed-sleep")
async def renamed_sleep(ctx):
    await subscribe(ctx, pause="period" if NEW else "month")


PEOPLE = ["cy", "ann", "bob"] if NEW else ["ann", "bob"]


@workflow("shifted")
async def shifted(ctx):
    for person in PEOPLE:
        await charge(ctx, person)
    await rest(ctx)


@workflow("shifted-look-up")
async def shifted_look_up(ctx):
    for person in PEOPLE:
        await charge(ctx, await ctx.step("account", str.upper, person))
    await rest(ctx)


@workflow("shifted-lambda")
async def shifted_lambda(ctx):
    for person in PEOPLE:
        await ctx.step("charge", lambda: pay(person), side_effect=True, returns=str)  # noqa: B023
    await rest(ctx)


@workflow("shifted-partial")
async def shifted_partial(ctx):
    for person in PEOPLE:
        await ctx.step("charge", partial(pay, what=person), side_effect=True)
    await rest(ctx)


@workflow("shifted-map")
async def shifted_map(ctx):
    async def item(c, person):
        await charge(c, person)
        if person == "bob":
            await c.wait_for_event("go", timeout="1h")

    await ctx.map("people", item, PEOPLE, concurrency=1)


@workflow("skips-an-order")
async def skips_an_order(ctx):
    while (order := await rest(ctx)) is not None:
        if NEW and await ctx.step("check", lambda order: order == "A", order):
            continue
        await charge(ctx, order)


@workflow("branch-in-front")
async def branch_in_front(ctx):
    front = [lambda c: c.step("audit", look, "audit")] if NEW else []
    await ctx.parallel("both", *front, lambda c: charge(c, "card"))
    await rest(ctx)


@workflow("added-approval")
async def added_approval(ctx):
    if NEW:
        await ctx.wait_for_event("approval", timeout="1s")
    await charge(ctx, "card")
    await rest(ctx)


def typo():
    if NEW:
        return amuont  # noqa: F821


@workflow("typo-before")
async def typo_before(ctx):
    async def before(month):
        if month == 3:
            typo()

    await subscribe(ctx, before)


@workflow("typo-after")
async def typo_after(ctx):
    async def before(month):
        if month == 7:
            typo()

    await subscribe(ctx, before)


@workflow("typo-in-step")
async def typo_in_step(ctx):
    await subscribe(ctx, lambda _: ctx.step("price", typo, retry=TWICE))


@workflow("typo-child")
async def typo_child(ctx):
    await journal.write(ctx.env, ctx.envelope.metadata["journal"], f"child {ctx.run_id}")
    typo()


@workflow("typo-in-child")
async def typo_in_child(ctx):
    await charge(ctx, "card")
    await rest(ctx)
    await ctx.call(typo_child, metadata={"journal": ctx.run_id})


@workflow("typo-in-race")
async def typo_in_race(ctx):
    async def deadline(c):
        typo()
        await c.sleep("deadline", "1h")

    await charge(ctx, "card")
    return (await ctx.race("race", {"deadline": deadline, "event": rest}))[0]


Declined = type("CardDeclined" if NEW else "Declined", (NonRetryableError,), {})


async def decline() -> None:
    await note("declined")
    raise Declined


@workflow("renamed-error")
async def renamed_error(ctx):
    try:
        await ctx.step("card", decline, side_effect=True)
    except Declined:
        await charge(ctx, "fallback")
    await rest(ctx)


@workflow("undo-removed")
async def undo_removed(ctx):
    await charge(ctx, "card")
    if not NEW:
        await charge(ctx, "hotel", name="hotel")
    await rest(ctx)
    raise ValueError("no seats")


class OldQuote(BaseModel):
    cents: int
    source: str = "list"


class NewQuote(BaseModel):
    amount: int = 0


class BareQuote(BaseModel):
    cents: int


@workflow("renamed-field")
async def renamed_field(ctx):
    quote = await ctx.step("quote", lambda: OldQuote(cents=500), returns=NewQuote if NEW else OldQuote)
    await rest(ctx)
    await charge(ctx, quote.amount if NEW else quote.cents)


@workflow("dropped-field")
async def dropped_field(ctx):
    quote = await ctx.step("quote", lambda: OldQuote(cents=500), returns=BareQuote if NEW else OldQuote)
    await rest(ctx)
    await charge(ctx, quote.cents)


@workflow("added-uuid")
async def added_uuid(ctx):
    if NEW:
        await ctx.uuid()
    reference = await ctx.uuid()
    await ctx.step("before", look, reference)
    await rest(ctx)
    await ctx.step("after", look, reference)


@workflow("new-name" if NEW else "old-name")
async def renamed_workflow(ctx):
    await charge(ctx, "card")
    await rest(ctx)


# No change at all.


async def members() -> set[str]:
    return {"ann", "bob", "cy", "di", "ed", "flo", "gus", "hal"}


@workflow("set")
async def pays_a_set(ctx):
    for number, member in enumerate(await ctx.step("members", members)):
        await charge(ctx, member)
        if number == 3:
            await rest(ctx)


async def pay_second(person) -> str:
    """The first task is held up until the second has taken all else, which a replay does not repeat."""
    while person == "ann" and not await count("pay di"):
        await asyncio.sleep(0.02)
    return await pay(person)


@workflow("shared-list")
async def shared_list(ctx):
    people = ["ann", "bob", "cy", "di"]

    async def payer(name):
        while people:
            await ctx.step(name, pay_second, people.pop(0), side_effect=True)

    await asyncio.gather(payer("first"), payer("second"))
    await rest(ctx)


async def slow_quote() -> None:
    while not await count("pay quick"):
        await asyncio.sleep(0.02)


@workflow("first-of-two")
async def first_of_two(ctx):
    slow = asyncio.ensure_future(ctx.step("slow", slow_quote))
    quick = asyncio.ensure_future(ctx.step("quick", look, "quick"))
    await asyncio.wait([slow, quick], return_when=asyncio.FIRST_COMPLETED)
    supplier = "slow" if slow.done() else "quick"
    await charge(ctx, supplier, name=f"order-{supplier}")
    await slow
    await rest(ctx)


async def ship_or_apologise(ctx, act):
    try:
        await ctx.step("ship", fail_once, retry=ONCE)
    except RetryExhaustedError:
        await act("sorry")
        raise
    finally:
        await ctx.step("close", pay, "close", side_effect=True)
    await act("real")
    await rest(ctx)


async def handler_charges(ctx):
    await ship_or_apologise(ctx, lambda what: ctx.step("charge", pay_with_key, what, side_effect=True))


async def pay_with_key(what) -> str:
    await note(f"key {current_step().idempotency_key}")
    return await pay(what)


@workflow("mail")
async def mail(ctx, text: str):
    await ctx.step("send", pay, text)


async def handler_calls(ctx):
    await ship_or_apologise(ctx, lambda what: ctx.call(mail, what, metadata={"journal": ctx.run_id}))


by_hand = [Workflow("handler-charges", handler_charges), Workflow("handler-calls", handler_calls)]
by_policy = [Workflow(f"{each.name}-rerun", each.fn, run_retry=TWICE) for each in by_hand]


@workflow("handler-undo", run_retry=TWICE)
async def handler_undo(ctx):
    await ship_or_apologise(ctx, partial(charge, ctx))


@workflow("billing", run_retry=Retry(attempts=2, initial="2s", jitter=0))
async def billing(ctx):
    async def bill(c):
        await c.step("invoice", fail_once, retry=ONCE)
        await c.wait_for_event("due", timeout="1h")
        await charge(c, "card")

    branches = {"bill": bill, "cancel": lambda c: c.wait_for_event("cancel", timeout="1h")}
    return (await ctx.race("race", branches | {"deadline": lambda c: c.sleep("deadline", "1h")}))[0]


@workflow("leap-year")
async def leap_year(ctx):
    await charge(ctx, "card")
    branches = {"sleep": lambda c: c.sleep("year", "366 days"), "wait": lambda c: c.wait_for_event("go", timeout="2y")}
    return (await ctx.race("race", branches))[0]


registry = Registry([*(value for value in list(vars().values()) if isinstance(value, Workflow)), *by_hand, *by_policy])
