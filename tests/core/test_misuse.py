"""A mistake in a `ctx` call is refused at once, in the same way on every backend."""

import asyncio
import re
from functools import partial, wraps

import pytest

from flarestep import InvalidInputError, RunFailedError, workflow


@workflow("child")
async def child(ctx): ...


def refund(receipt): ...


class Till:
    def refund(self, receipt, cents): ...


@wraps(refund)
def refund_with_more(receipt, cents): ...


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda ctx: ctx.dispatch(child, key="k"), r'"child@dispatch" of run .* no option \'key\'.*idempotency_key='),
        (lambda ctx: ctx.dispatch(child, parent=("a", "b")), "no option 'parent'"),
        (lambda ctx: ctx.map("all", print, [1], steps_per_item="2"), r'"all" of run .* steps_per_item is \'2\''),
        (lambda ctx: ctx.map("all", print, [1], concurrency=0), "concurrency is 0"),
        (lambda ctx: ctx.map("all", [1], print, return_exceptions=True), r'"all" of run .* A branch is a list'),
        (lambda ctx: ctx.step("pay", abs, 5, undo=refund), r'"pay" of run .* undo=refund cannot be called with 2 arg'),
        (lambda ctx: ctx.step("pay", int, undo=Till().refund), "cannot be called with 1 argument. Make it take"),
    ],
)
def test_it_is_refused_before_any_step(sandbox, call, message):
    @workflow("parent")
    async def parent(ctx):
        with pytest.raises(InvalidInputError, match=message):
            await call(ctx)

    run = sandbox.dispatch(parent)
    run.result()
    assert sandbox.steps(run).names == []


@pytest.mark.parametrize(
    "undo",
    [Till().refund, refund_with_more, lambda *_: None, lambda a, b=1, c=2: None, partial(Till.refund, Till())],
)
def test_an_undo_that_can_be_called_is_accepted(sandbox, undo):
    @workflow("pay")
    async def pay(ctx):
        await ctx.step("pay", abs, 5, undo=undo)

    run = sandbox.dispatch(pay)
    assert run.status().state == "complete"


def test_returning_a_step_without_awaiting_it_says_so(sandbox):
    @workflow("forgetful")
    async def forgetful(ctx):
        return ctx.step("count", int)

    with pytest.raises(RunFailedError, match="Write `return await"):
        sandbox.run(forgetful)


def charge() -> None: ...


@pytest.mark.parametrize(
    "call",
    [
        lambda ctx: ctx.step("pay", charge, side_effect=True),
        lambda ctx: ctx.parallel("pay", lambda ctx: ctx.step("card", charge, side_effect=True)),
    ],
)
async def test_a_run_that_forgets_to_await_a_charge_blocks(call):
    @workflow("shop")
    async def shop(ctx):
        await ctx.step("reserve", int)
        call(ctx)

    status = await shop.advance(id="1", store="memory://")
    assert status.state == "blocked"
    assert re.search('"pay" of run .* was never awaited', status.holds[0].reason)


async def test_a_call_that_is_awaited_later_or_cancelled_is_not_forgotten():
    @workflow("shop")
    async def shop(ctx):
        later = ctx.step("pay", charge, side_effect=True)
        await ctx.step("reserve", int)
        await later
        asyncio.create_task(ctx.sleep("reminder", "1d")).cancel()

    assert (await shop.advance(id="1", store="memory://")).state == "complete"
