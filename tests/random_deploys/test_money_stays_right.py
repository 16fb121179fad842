"""Deploys that could move money wrongly, as the random trials found. Each is cut down to its core."""

import asyncio
from functools import partial
from types import SimpleNamespace

import pytest

from flarestep import Keep, Retry, State
from tests.random_deploys.shop import WAITING, decline, go


async def test_a_charge_in_doubt_is_not_looked_for_or_fired_with_other_arguments(shop):
    def charging(what):
        async def code(ctx):
            return await shop.charge(ctx, "charge", what, shop.pay_and_hang)

        return code

    await shop.deploy(charging("$5"))
    await shop.until_hanging()
    await shop.deploy(charging("$6"))
    assert [hold.state for hold in (await shop.until(State.BLOCKED)).holds] == ["arguments"]
    await shop.roll_back(charging("$5"))
    assert ((await shop.until(State.COMPLETE)).output, shop.ledger) == ("$5", ["$5"])


@pytest.mark.parametrize("remedy", ["roll back", "keep"])
async def test_a_charge_is_not_undone_with_other_arguments_unasked(shop, remedy):
    def charging(what):
        async def code(ctx):
            await shop.charge(ctx, "charge", what, undo=shop.refund)
            await go(ctx)
            await ctx.step("ship", decline)

        return code

    await shop.deploy(charging("$5"))
    await shop.until(*WAITING)
    await shop.deploy(charging("$6"))
    await shop.run.send_event("go")
    await shop.until(State.BLOCKED)
    assert shop.ledger == ["$5"]
    await (shop.run.resolve("charge", Keep()) if remedy == "keep" else shop.roll_back(charging("$5")))
    await shop.until(State.FAILED)
    assert shop.ledger == ["$5", "refund $6" if remedy == "keep" else "refund $5"]


async def test_an_undo_outlasts_a_visit_from_code_that_lacks_it(shop):
    def charging(undo):
        async def code(ctx):
            await shop.charge(ctx, "charge", "ann", shop.pay_and_hang, undo=undo)
            await go(ctx)
            await ctx.step("ship", decline)

        return code

    await shop.deploy(charging(shop.refund))
    await shop.until_hanging()
    await shop.deploy(charging(None))
    await shop.until(*WAITING)
    await shop.deploy(charging(shop.refund))
    await shop.run.send_event("go")
    await shop.until(State.FAILED)
    assert shop.ledger == ["ann", "refund ann"]


def notifying(*senders):
    async def code(ctx):
        for send in senders:
            await ctx.step("notify", send, "ann", side_effect=True)
        await go(ctx)

    return code


@pytest.fixture
def senders(shop):
    async def mail(who) -> str:
        return await shop.pay(f"mail {who}")

    async def text(who) -> str:
        return await shop.pay(f"text {who}")

    return SimpleNamespace(mail=mail, text=text)


async def test_a_new_namesake_with_the_same_arguments_does_not_make_the_old_one_fire_again(shop, senders):
    async def old(ctx):
        await ctx.step("notify", senders.mail, "ann", side_effect=True)
        await ctx.step("think", shop.hang)

    await shop.deploy(old)
    await shop.until_hanging()
    await shop.deploy(notifying(senders.text, senders.mail))
    assert "the function differs" in (await shop.until(State.BLOCKED)).holds[0].reason
    assert shop.ledger == ["mail ann"]


async def test_a_renamed_function_blocks_no_loop(shop, senders):
    await shop.deploy(notifying(senders.mail, senders.mail))
    await shop.until(*WAITING)
    await shop.deploy(notifying(senders.text, senders.text))
    await shop.run.send_event("go")
    await shop.until(State.COMPLETE)
    assert shop.ledger == ["mail ann"] * 2


@pytest.mark.parametrize("shop", ["store"], indirect=True)
@pytest.mark.parametrize("turns", range(5))
async def test_a_claim_that_a_draining_worker_took_back_excuses_no_other_call(shop, turns):
    looked = asyncio.Event()

    async def look():
        await shop.rest()
        looked.set()

    async def ann(ctx):
        await ctx.step("look", look)
        await shop.charge(ctx, "charge", "ann")

    async def bob(ctx):
        await shop.charge(ctx, "charge", "bob")

    def paying(*branches):
        async def code(ctx):
            await ctx.parallel("all", *branches)
            await go(ctx)

        return code

    await shop.deploy(paying(ann, bob))
    await looked.wait()
    for _ in range(turns):
        await asyncio.sleep(0)
    await shop.deploy(paying(bob, ann), kill=False)
    await shop.until(State.BLOCKED)
    assert shop.ledger.count("bob") == 1


async def test_a_group_of_branches_that_is_moved_ahead_of_a_finished_one_blocks(shop):
    async def pay_and_wait(name, ctx):
        await shop.charge(ctx, name, name)
        await go(ctx)

    def ordering(*names):
        async def code(ctx):
            for name in names:
                await ctx.parallel(name, partial(pay_and_wait, name))

        return code

    await shop.deploy(ordering("deposit", "balance"))
    await shop.until(*WAITING)
    await shop.deploy(ordering("balance", "deposit"))
    await shop.run.send_event("go")
    await shop.until(State.BLOCKED)
    assert shop.ledger == ["deposit"]


async def test_a_step_that_was_cut_short_does_not_run_again_while_others_show_a_shift(shop):
    async def book(who) -> str:
        return await (shop.pay_and_hang if who == "ann" else shop.pay)(who)

    def booking(*people):
        async def code(ctx):
            await ctx.map("all", lambda ctx, who: ctx.step("book", book, who, undo=shop.refund), people)

        return code

    await shop.deploy(booking("ann", "bob"))
    await shop.until(*WAITING)
    await shop.deploy(booking("bob", "ann"))
    await shop.until(State.BLOCKED)
    assert shop.ledger == ["ann", "bob"]


async def test_an_item_whose_charge_was_cut_short_is_not_charged_again_in_another_place(shop):
    def billing(*people):
        async def code(ctx):
            await ctx.map("all", lambda ctx, who: shop.charge(ctx, "charge", who, shop.pay_and_hang), people)

        return code

    await shop.deploy(billing("ann"))
    await shop.until_hanging()
    await shop.deploy(billing("cy", "ann"))
    await shop.until(State.BLOCKED)
    assert shop.ledger == ["ann"]


async def test_an_effect_with_no_arguments_is_known_by_its_function_when_it_is_renamed_and_moved(shop):
    async def pay_rent() -> str:
        return await shop.pay("rent")

    async def old(ctx):
        await ctx.step("rent", pay_rent, side_effect=True)
        await go(ctx)

    async def new(ctx):
        await go(ctx)
        await ctx.step("pay", pay_rent, side_effect=True)

    await shop.deploy(old)
    await shop.until(*WAITING)
    await shop.deploy(new)
    await shop.run.send_event("go")
    await shop.until(State.BLOCKED)
    assert shop.ledger == ["rent"]


async def test_a_shift_shows_when_a_loop_comes_to_its_race_again(shop):
    def billing(*people):
        async def code(ctx):
            for who in people:
                await ctx.race("race", {"pay": partial(shop.charge, name="charge", what=who)})
                await go(ctx)

        return code

    await shop.deploy(billing("bob"))
    await shop.until(*WAITING)
    await shop.deploy(billing("ann", "bob"))
    await shop.run.send_event("go")
    await shop.until(State.BLOCKED)
    assert shop.ledger == ["bob"]


@pytest.mark.parametrize("left", ["cut short", "backing off"])
async def test_a_cancel_reaches_the_undos_beyond_a_plain_step_that_other_code_went_on_without(shop, left):
    looks = []

    async def look() -> None:
        looks.append(left)
        if left == "backing off" and len(looks) == 1:
            raise ConnectionError
        if left == "cut short":
            await shop.hang()

    async def without(ctx):
        await shop.charge(ctx, "charge", "ann", undo=shop.refund)
        await go(ctx)

    async def looking(ctx):
        await ctx.step("look", look, retry=Retry(attempts=2, initial="10m"))
        await without(ctx)

    await shop.deploy(looking)
    await shop.until(*WAITING)
    await shop.deploy(without)
    await asyncio.sleep(700)
    await shop.deploy(looking)
    await shop.run.cancel()
    assert ((await shop.until(State.CANCELLED)).error, shop.ledger) == (None, ["ann", "refund ann"])
