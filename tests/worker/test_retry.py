"""`retry()` on the fake binding: crashes, timers, limits and costs, which workerd has no quick way to show."""

import asyncio
import base64
import json
from enum import StrEnum
from pathlib import Path

import pytest

from flarestep import (
    Context,
    EventTimeoutError,
    Limit,
    NonRetryableError,
    Registry,
    SendError,
    State,
    pipeline,
    workflow,
)
from flarestep.client.cloudflare._errands import is_errand_id
from flarestep.cloudflare._binding import BindingAdapter
from flarestep.cloudflare._subscription import Reading
from flarestep.core.define._awaited import awaited_types, computes_a_type
from flarestep.testing import FakeWorkflowBinding
from flarestep.testing.fake._instance import FakeInstance
from tests.formats import workflows as stored
from tests.formats.backends import BACKENDS
from tests.virtual_time import virtual_time


class Shop:
    def __init__(self):
        self.calls, self.is_open = [], False

    async def charge(self) -> None:
        self.calls.append("charge")

    async def ship(self) -> None:
        if not self.is_open:
            raise NonRetryableError("The warehouse is closed.")
        self.calls.append("ship")


@workflow("order")
async def order(ctx: Context) -> list[int]:
    await ctx.step("charge", ctx.env.shop.charge, side_effect=True)
    await ctx.wait_for_event("go", timeout="1d")
    await ctx.step("ship", ctx.env.shop.ship)
    return [await ctx.wait_for_event("job", int, timeout="1d") for _ in range(2)]


@workflow("bare")
async def bare(ctx: Context) -> None:
    await ctx.step("ship", ctx.env.shop.ship)


@workflow("packing")
async def packing(ctx: Context) -> None:
    await ctx.step("charge", ctx.env.shop.charge, side_effect=True)
    await ctx.step("ship", ctx.env.shop.ship)
    if not await ctx.wait_for_event("packed", bool, timeout="1d"):
        raise NonRetryableError("The parcel is torn.")


@workflow("timed")
async def timed(ctx: Context) -> None:
    async def sleeping():
        await ctx.sleep("rest", "10h")
        await ctx.step("woke", lambda: ctx.env.shop.calls.append("woke"))

    async def waiting():
        with pytest.raises(EventTimeoutError):
            await ctx.wait_for_event("never", timeout="12h")
        await ctx.step("gave up", lambda: ctx.env.shop.calls.append("gave up"))

    await asyncio.gather(sleeping(), waiting(), ctx.step("ship", ctx.env.shop.ship))


@workflow("limited", limit=Limit("one", concurrency=1))
async def limited(ctx: Context) -> None:
    await ctx.publish("began")
    await ctx.step("ship", ctx.env.shop.ship)
    await ctx.publish("shipped")
    await ctx.wait_for_event("go", timeout="1d")


def serving(shop, **options):
    return FakeWorkflowBinding(Registry([order, bare, packing, timed, limited]), env={"shop": shop}, **options)


@pytest.fixture(autouse=True)
async def _on_virtual_time():
    with virtual_time():
        yield


async def failed(fake, workflow=bare):
    run = await fake.client.dispatch(workflow)
    await fake.settle()
    assert (await run.status()).state is State.FAILED
    return run


async def turns(count):
    for _ in range(count):
        await asyncio.sleep(0)


@pytest.mark.parametrize("moment", ["failing", "retrying"])
async def test_a_crash_at_any_moment_neither_retries_a_run_nor_loses_its_events(moment):
    for count in range(0, 260, 4):
        async with serving(shop := Shop()) as fake:
            run = await fake.client.dispatch(order)
            await fake.settle()
            for kind, value in (("job", 1), ("job", 2), ("go", None)):
                await run.send_event(kind, value)
            if moment == "failing":
                await turns(count)
                await fake.crash()
            await fake.settle()
            assert (await run.status()).state is State.FAILED, count
            assert not [step for step in (await run.history()).steps if step.name.startswith("@")], count
            shop.is_open = True
            retrying = asyncio.create_task(run.retry())
            if moment == "retrying":
                await turns(count)
                await fake.crash()
            await retrying
            assert await run.result(timeout=10) == [1, 2], count
            assert shop.calls.count("charge") == 1, count


async def test_a_pause_at_any_moment_of_a_failure_leaves_the_run_retryable():
    for count in range(0, 120, 3):
        async with serving(shop := Shop()) as fake:
            run = await fake.client.dispatch(bare)
            await turns(count)
            instance = await fake.get((await run.status()).instance_id)
            await instance.pause()
            await fake.settle()
            await instance.resume()
            await fake.settle()
            assert (await run.status()).state is State.FAILED, count
            shop.is_open = True
            await run.retry()
            await run.result(timeout=10)


async def test_a_sleep_and_a_wait_keep_their_deadlines_through_two_retries():
    async with serving(shop := Shop()) as fake:
        run = await failed(fake, timed)
        for shop.is_open in (False, True):
            await fake.advance("2h")
            await run.retry()
        for duration, calls in (("359m", ["ship"]), ("2m", ["woke"]), ("118m", []), ("2m", ["gave up"])):
            await fake.advance(duration)
            assert shop.calls == calls
            shop.calls.clear()


async def test_a_failure_costs_two_steps_and_a_retry_none_of_its_own():
    async with serving(shop := Shop(), coordinator=False) as fake:
        run = await failed(fake)
        assert fake.billed_steps(run) == 1 + 2
        shop.is_open = True
        await run.retry()
        await run.result(timeout=10)
        (errand,) = (each for each in fake._instances.values() if is_errand_id(each.id))
        assert (errand.slots, shop.calls) == ({}, ["ship"])


async def test_a_run_with_no_step_to_spare_fails_and_says_why_it_cannot_be_retried():
    async with serving(Shop(), max_steps=1) as fake:
        with pytest.raises(SendError, match=r"no step to spare.*restart\(\)") as raised:
            await (await failed(fake)).retry()
        assert not raised.value.retryable


@pytest.mark.parametrize("fails_again", [False, True])
async def test_a_retry_that_another_overtakes_is_never_told_to_start_afresh(monkeypatch, fails_again):
    """The other one lands between the look at the run's status and the reading of its log."""
    async with serving(shop := Shop()) as fake:
        run = await fake.client.dispatch(packing)
        await fake.settle()
        read = Reading.read

        async def read_after_another_retry(*arguments, **options):
            monkeypatch.undo()
            shop.is_open = True
            await run.retry()
            await read(*arguments, **options)
            if fails_again:
                await run.send_event("packed", False)
                await fake.settle()

        monkeypatch.setattr(Reading, "read", read_after_another_retry)
        if fails_again:
            await run.retry()
        else:
            with pytest.raises(SendError, match="has not failed"):
                await run.retry()
        await fake.settle()
        assert shop.calls == ["charge", "ship"]


async def test_a_retry_that_cloudflare_drops_can_be_asked_for_again(monkeypatch):
    async with serving(shop := Shop()) as fake:
        run, shop.is_open = await failed(fake), True
        with monkeypatch.context() as patch:
            patch.delattr(FakeInstance, "restart")
            with pytest.raises(SendError, match="could not retry") as raised:
                await run.retry()
        assert raised.value.retryable
        await run.retry()
        await run.result(timeout=10)


@pytest.mark.parametrize("task", ["retry", "restart"])
async def test_an_errand_that_has_to_queue_says_so_and_takes_effect_later(task):
    async with serving(shop := Shop()) as fake:
        run, shop.is_open = await failed(fake), True
        with fake.at_capacity(), pytest.raises(SendError, match="is queued") as raised:
            await getattr(run, task)()
        assert raised.value.retryable is (task == "retry")
        await fake.advance("1m")
        assert (await run.status()).state is State.COMPLETE


async def test_encrypted_events_outlast_a_retry():
    keys = {"FLARESTEP_ENCRYPTION_KEYS": base64.b64encode(bytes(32)).decode()}
    async with FakeWorkflowBinding(Registry([order]), env={"shop": (shop := Shop()), **keys}) as fake:
        run = await fake.client.dispatch(order)
        for kind, value in (("job", 4111111111), ("job", 2), ("go", None)):
            await run.send_event(kind, value)
        await fake.settle()
        shop.is_open = True
        await run.retry()
        assert await run.result(timeout=10) == [4111111111, 2]
        assert "4111111111" not in repr([(each.slots, each.history) for each in fake._instances.values()])


async def test_a_retried_run_waits_for_its_permit_and_repeats_no_item_of_its_stream():
    async with serving(shop := Shop()) as fake:
        run, shop.is_open = await failed(fake, limited), True
        other = await fake.client.dispatch(limited)
        await fake.advance("1m")
        await run.retry()
        await fake.advance("1m")
        assert shop.calls == ["ship"]
        for each in (other, run):
            await each.send_event("go")
            await each.result(timeout=100)
        assert [item.value async for item in run.stream()] == ["began", "shipped"]


async def test_a_run_that_the_first_release_began_can_be_retried_if_it_fails_now(tmp_path, monkeypatch):
    saved = json.loads((Path(stored.__file__).parent / "fixtures/cloudflare-records1-store1.json").read_text())
    original, is_open = stored.ledgers.fn, []

    async def failing_at_the_end(ctx: Context) -> list[object]:
        result = await original(ctx)
        await ctx.step("ship", Shop.ship, type("Shop", (), {"is_open": is_open, "calls": []})())
        return result

    monkeypatch.setitem(
        stored.registry._workflows,
        "formats/ledgers",
        workflow("formats/ledgers", run_retry=stored.ledgers.run_retry)(failing_at_the_end),
    )
    stored.calls.clear()
    async with BACKENDS["cloudflare"](tmp_path, saved) as backend:
        run = backend.client.get("formats/ledgers", "ledgers")
        await run.send_event("go", 5)
        await backend.settle()
        assert (await run.status()).error.step == "ship"
        is_open.append(True)
        await run.retry()
        assert await run.result(timeout=10) == ["steps", "job", 1, "other", 2, [3, 4], 5]
        assert stored.calls == []


async def test_a_restart_that_is_slow_to_arrive_repeats_no_charge_of_a_run_that_had_made_no_step(monkeypatch):
    async with serving(shop := Shop()) as fake:
        run, shop.is_open = await fake.client.dispatch(packing, delay="1m"), True
        await fake.settle()
        create = BindingAdapter._create_errand

        async def create_late(*arguments):
            await run.resume()
            await fake.advance("2m")
            return await create(*arguments)

        monkeypatch.setattr(BindingAdapter, "_create_errand", create_late)
        with pytest.raises(SendError, match="Another caller has"):
            await run.restart()
        await fake.advance("2m")
        assert shop.calls == ["charge", "ship"]


async def test_a_restart_whose_errand_is_created_twice_is_made_once(monkeypatch):
    async with serving(shop := Shop()) as fake:
        run, shop.is_open = await fake.client.dispatch(bare), True
        await run.result(timeout=10)
        create = BindingAdapter._create_errand

        async def create_again_as_after_a_lost_reply(*arguments):
            monkeypatch.undo()
            await create(*arguments)
            return await create(*arguments)

        monkeypatch.setattr(BindingAdapter, "_create_errand", create_again_as_after_a_lost_reply)
        await run.restart()
        await fake.advance("1m")
        assert shop.calls == ["ship", "ship"]


async def test_cancels_that_reach_the_engine_together_both_return():
    async with serving(Shop()) as fake:
        run = await fake.client.dispatch(order)
        await fake.settle()
        await asyncio.wait_for(asyncio.gather(run.cancel(), run.cancel()), 1)
        assert (await run.status()).state is State.CANCELLED


class Kind(StrEnum):
    PAID = "paid"
    SENT = "sent"


REVIEW = "review"


async def helper(ctx):
    await ctx.wait_for_event(type=REVIEW, timeout=1)


def test_the_types_that_a_workflow_names_are_found_in_its_code():
    closed_over = "closed"

    @workflow("named")
    async def named(ctx: Context, computed: str):
        await ctx.race("either", {"a": lambda ctx: ctx.wait_for_event(Kind.PAID, timeout=1), "b": helper})
        await ctx.wait_for_event(Kind.SENT.value, timeout=1)
        await ctx.wait_for_event(closed_over, timeout=1)
        await ctx.wait_for_event(computed, timeout=1)
        await ctx.wait_for_event(f"paid-{computed}", timeout=1)
        await ctx.wait_for_event("sent-" + computed, timeout=1)
        await ctx.wait_for_event("late", timeout=60 * len(computed))

    inner = pipeline("inner", int).wait_for_event("nested", timeout=1)
    assert awaited_types(named) == {"paid", "sent", "review", "closed", "late"}
    assert (computes_a_type(named), computes_a_type(order), computes_a_type(inner)) == (True, False, False)
    assert awaited_types(pipeline("outer", int).wait_for_event("own", timeout=1).then(inner.as_step())) == {
        "own",
        "nested",
    }
