"""A run's page has one row for each call that its code made, whatever flarestep stores for that."""

import asyncio
import re
from datetime import UTC, datetime, timedelta

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from flarestep import Limit, NonRetryableError, NotDone, Retry, Runtime, current_step, workflow
from flarestep.client.views._calls import group_calls
from flarestep.core.model._status import StepInfo
from flarestep.web.pages._timeline import Timeline
from tests.conformance.backends import eventually
from tests.web import shop
from tests.web.support import link, rows, submit, words

NOON = datetime(2027, 3, 1, 12, tzinfo=UTC)
STORY = r'<ol class="story">.*?</ol>'


async def run_of(backend, *workflows):
    async with backend.deployed(*workflows) as runtime:
        run = await runtime.client.dispatch(workflows[0])
        await runtime.process_ready()
    return run


async def test_children_are_one_row_each_with_their_state_and_a_link(backend, get):
    @workflow("parent")
    async def parent(ctx):
        await ctx.call(shop.echo, "hello")
        await ctx.dispatch(shop.listen)
        await ctx.dispatch_many(shop.echo, range(130))
        await ctx.call(shop.checkout, shop.Order())

    shop.broken.add("charge")
    run = await run_of(backend, parent, shop.echo, shop.listen, shop.checkout)
    await backend.work(after="2m")
    page = await get(run)
    assert rows(page) == [
        "echo child Open the run",
        "listen dispatch Open the run (waiting)",
        "echo dispatch 130 runs",
        "orders/checkout child blocked Open the run",
    ]
    assert 'It waits for a child that is blocked: orders/checkout, at step "charge".' in words(page)
    assert '"hello"' in words(await get(link(page, "Open the run")))


@pytest.mark.parametrize("is_effect", [False, True])
@pytest.mark.parametrize("is_replayed", [False, True])
async def test_a_step_that_left_a_limits_queue_is_shown_as_stopped(backend, get, is_effect, is_replayed):
    daily = Limit("daily", rate="1/day")

    @workflow("late")
    async def late(ctx):
        def pay(branch):
            return branch.step("pay", lambda: 1, limit=daily, side_effect=is_effect, returns=int)

        async def move_on():
            await asyncio.sleep(0.05)
            backend.pass_time(0 if is_replayed else 11_000)

        await pay(ctx)
        await ctx.race("first", {"pay": pay, "quick": lambda branch: branch.step("compute", lambda: 1)})
        await ctx.step("move on", move_on)

    async with backend.deployed(late) as runtime:
        run = await runtime.client.dispatch(late)
        await runtime.process_ready()
        backend.pass_time(11_000)
        await runtime.process_ready()
    assert (await run.status()).state == "complete"
    (loser,) = [row for row in rows(await get(run)) if row.startswith("first/pay/")]
    assert loser == "first/pay/pay stopped" if is_replayed else "stopped lost the race" in loser


async def test_bookkeeping_is_left_out_and_a_race_has_losers(backend, get):
    @workflow("tangle")
    async def tangle(ctx):
        await ctx.now()
        await ctx.map("items", lambda branch, item: branch.step("a/b #1 @50%", lambda: item), ["x"])
        branches = {
            "mail": lambda branch: branch.wait_for_event("mail", timeout="1h"),
            "quick": lambda branch: branch.step("compute", lambda: 1),
        }
        await ctx.race("first", branches)
        await ctx.wait_for_event("mail", timeout="2h")

    run = await run_of(backend, tangle)
    before = ["now", "items/0/a/b #1 @50%", "first/mail/mail wait stopped lost the race", "first/quick/compute"]
    assert sorted(rows(await get(run))[:-1]) == sorted(before)
    assert rows(await get(run))[-1].startswith("mail wait waiting times out in 1 h 59")
    await run.send_event("mail", "for the second wait")
    async with backend.deployed(tangle) as runtime:
        await runtime.process_ready()
    page = await get(run, call="wait:mail")
    assert sorted(rows(page)) == sorted([*before, "mail wait"])
    assert '"for the second wait"' in words(page)


async def test_a_killed_charge_is_one_firing_and_says_how_it_was_settled(backend, http, get):
    began = asyncio.Event()

    async def charge() -> str:
        began.set()
        await asyncio.Future()

    @workflow("pay")
    async def pay(ctx):
        await ctx.step("charge", charge, side_effect=True)

    async with Runtime([pay], backend.store) as runtime:
        run, serving = await runtime.client.dispatch(pay), asyncio.create_task(runtime.serve())
        await began.wait()
        for task in (*runtime._worker._tasks, serving):
            task.cancel()
        await asyncio.wait([serving])
    async with backend.deployed(pay) as runtime:
        for _ in range(2):
            await backend.work(after="5m")
            await runtime.process_ready()
        page = await get(run)
        assert rows(page) == ["charge effect blocked"]
        await submit(http, await get(link(page, "It happened…")), "Resolve as Done", result='"ch_9"', confirmed="on")
        await runtime.process_ready()
    page = await get(run, call="step:charge")
    assert rows(page) == ["charge effect settled by an operator"]
    assert re.search("Attempt 1 was left in doubt.Interrupted.*answered that it happened", words(page, STORY))
    assert '"ch_9"' in words(page)


async def test_a_stale_page_cannot_answer_a_later_attempt(backend, http, get):
    run = await backend.block()
    stale = await get(link(await get(run), "It did not happen…"))
    await run.resolve("charge", NotDone())
    await backend.work()
    await backend.work(after="2m")
    page = await submit(http, stale, "Resolve as NotDone and run it again", confirmed="on")
    assert "this one was not sent" in words(page)
    assert "Did attempt 2 of charge take effect?" in words(page)
    await backend.work()
    assert (rows(await get(run))[-1], shop.calls["charge"]) == ("charge effect blocked 2 attempts", 2)


async def test_an_answer_that_misfits_later_names_the_field_and_keeps_its_text(backend, http, get):
    run = await backend.block()
    form = await get(link(await get(run), "It happened…"))
    sent = await submit(http, form, "Resolve as Done", result='{"id": 7}', confirmed="on")
    assert "had not read it" in words(sent)
    assert sent.headers["refresh"].endswith("url=/ui/run?workflow=orders%2Fcheckout&id=order-1")
    await backend.work()
    page = await get(link(await get(run), "It happened…"))
    assert "did not fit the step's type. charge: Field required." in words(page)
    assert words(page, "<textarea.*</textarea>") == '{"id":7}'


async def test_a_double_click_is_one_answer_that_is_truly_reported(backend, http, get):
    run = await backend.block()
    form = await get(link(await get(run), "It happened…"))
    clicks = [submit(http, form, "Resolve as Done", result='{"charge": "ch_2"}', confirmed="on") for _ in range(3)]
    pages = [*await asyncio.gather(*clicks[:2]), await clicks[2]]
    assert all("Your answer was sent" in words(page) for page in pages)
    assert len((await run.history()).buffered) == 1


async def test_a_step_that_came_through_keeps_its_earlier_errors(backend, get):
    def flaky() -> str:
        if (attempt := current_step().attempt) < 8:
            raise ConnectionError(f"try {attempt}")
        return "through"

    @workflow("flaky")
    async def persistent(ctx):
        return await ctx.step("fetch", flaky, retry=Retry(attempts=9, initial="1m", multiplier=1, jitter=0))

    run = await run_of(backend, persistent)
    assert re.fullmatch(r"fetch retrying is tried again in \d+ s", rows(page := await get(run))[0])
    assert "ConnectionError: try 1" in words(page)
    async with backend.deployed(persistent) as runtime:
        for _ in range(7):
            await backend.work(after="1m")
            await runtime.process_ready()
    page = await get(run, call="step:fetch")
    assert (rows(page), await run.result()) == (["fetch 8 attempts"], "through")
    assert re.findall(r"Attempt (\d) failed.ConnectionError: try \1", words(page, STORY)) == list("34567")


async def test_a_step_under_way_is_shown_and_costs_no_attempt_if_its_worker_stops(backend, get):
    attempts, release = [], asyncio.Event()

    async def slow() -> None:
        attempts.append(current_step().attempt)
        await release.wait()

    @workflow("slow")
    async def patient(ctx):
        await ctx.step("crunch", slow)

    async def shown():
        return rows(await get(run))

    async with Runtime([patient], backend.store) as runtime:
        run, serving = await runtime.client.dispatch(patient), asyncio.create_task(runtime.serve())
        await eventually(lambda: asyncio.sleep(0, attempts), lambda: "the step")
        await backend.work(after="2s")
        assert await eventually(shown, lambda: "its row") == ["crunch running"]
        assert re.search(r"running \d(\.\d)? s", words(await get(run)))
        serving.cancel()
        await asyncio.wait([serving])
    assert await shown() == ["crunch stopped starts again with the run"]
    release.set()
    async with backend.deployed(patient) as runtime:
        await runtime.process_ready()
    assert (await shown(), attempts) == (["crunch"], [1, 1])


async def test_a_cancel_that_waits_for_a_worker_is_pending(backend, http, get):
    @workflow("held")
    async def held(ctx):
        await ctx.step("reserve", lambda: 1, undo=lambda _: None)
        await ctx.sleep("rest", "1h")

    run = await run_of(backend, held)
    page = await submit(http, await get(run, open="cancel"), "Cancel this run", confirmed="on")
    assert words(page, "<h1>.*</h1>").endswith("cancelling")
    assert "reserve Its undo has not run" in words(page)
    assert "Cancel…" not in words(page)


async def test_only_a_run_that_is_wholly_undone_is_said_to_be(backend, get):
    def checkout(name, **undo):
        @workflow(name)
        async def body(ctx):
            await ctx.step("reserve", lambda: 1, undo=lambda _: None)
            await ctx.step("charge", lambda: "ch_1", side_effect=True, returns=str, **undo)
            raise NonRetryableError("Out of stock")

        return body

    @workflow("parent")
    async def parent(ctx):
        await ctx.step("reserve", lambda: 1, undo=lambda _: None)
        await ctx.call(shop.checkout, shop.Order())
        raise NonRetryableError("Out of stock")

    assert 'would repeat "orders/checkout"' in words(await get(await run_of(backend, parent, shop.checkout)))
    undone = words(await get(await run_of(backend, checkout("refunds", undo=lambda _: None))))
    assert "Each of its side effects has been undone" in undone
    kept = words(await get(await run_of(backend, checkout("keeps"))))
    assert ('A new run would repeat "charge"' in kept, "charge It has no undo" in kept) == (True, True)


async def test_the_slowest_steps_are_listed_and_lead_to_their_page(backend, get):
    @workflow("many")
    async def many(ctx):
        for number in range(220):
            await ctx.step(f"item-{number}", backend.pass_time, {150: 2500, 7: 900}.get(number, 0) * 60)

    page = await get(await run_of(backend, many))
    assert re.search("steps 2 min 30 s item-150 54(.\\d)? s item-7 ", words(page, 'id="slowest".*?</section>'))
    there = await get(re.search(r'<li><a href="([^"]*)"', page.text)[1].replace("&amp;", "&"))
    assert ("Page 2 of 3" in words(there), "item-150" in words(there, 'class="step [^"]* open".*?</p>')) == (True, True)


@settings(derandomize=True, deadline=None, database=None, max_examples=60)
@given(st.lists(st.tuples(st.integers(0, 5000), st.integers(0, 10) | st.integers(0, 10**9)), min_size=1, max_size=20))
def test_a_longer_step_never_looks_shorter(extents):
    def at(millis):
        return NOON + timedelta(milliseconds=millis)

    steps = [StepInfo(f"{n}", "step", "complete", 1, at(a), at(a + b)) for n, (a, b) in enumerate(sorted(extents))]
    calls = list(group_calls(steps).values())
    timeline = Timeline(calls, NOON)
    bars = {call: timeline.bar(call) for call in sorted(calls, key=lambda call: call.length(NOON))}
    assert [bar.width for bar in bars.values()] == sorted(bar.width for bar in bars.values())
    assert all(bar.width > 0 and 0 <= bar.left <= 100.01 - bar.width for bar in bars.values())
    for place, call in enumerate(calls if timeline.is_in_sequence else ()):
        assert all(bars[call].left >= bars[each].left for each in calls[:place] if each.ended_at <= call.started_at)
