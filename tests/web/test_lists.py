"""The overview, the lists, the search and the schedules."""

import re

import pytest

from flarestep import AsyncClient, Cron, NonRetryableError, Retry, workflow
from flarestep.core.ports import Adapter
from flarestep.web import create_app
from tests.web import shop
from tests.web.support import TOKEN, http_to, link, sign_in, words


def listed(page):
    return re.findall(r'<a class="id" [^>]*>([^<]*)</a>', page.text)


async def fail(backend, *keys):
    shop.broken.add("ship")
    for key in keys:
        await backend.start(shop.checkout, shop.Order(), idempotency_key=key, tags={"customer": key[-1]})


async def test_the_first_page_says_what_is_wrong_and_since_when(backend, get):
    @workflow("sync", step_retry=Retry(initial="5h", max_interval="5h", jitter=0))
    async def sync(ctx):
        await ctx.step("fetch", int, "no number")

    await fail(backend, "cart 1", "cart 2", "cart 3")
    await backend.block()
    async with backend.deployed(sync) as runtime:
        await runtime.client.dispatch(sync)
        await runtime.process_ready()
    await backend.client.dispatch_many("retired", range(60))
    await backend.work(after="1h")
    page = await get("/ui/")
    for part in (
        r"No live worker has retired\. 60 runs are overdue, the oldest by 1 h",
        r"Failed 3 oldest 1 h 2 min ago Blocked 1 oldest 1 h ago Retrying 1 oldest 1 h ago Queued 60 oldest 1 h ago",
        r"3 OutOfStock in ship failed orders/checkout .* 1 unresolved at charge blocked",
        r"1 ValueError in fetch retrying",
        r"12:00 UTC: 0 complete, 3 failed",
    ):
        assert re.search(part, words(page)), part
    assert page.headers["refresh"] == "10; url=/ui/"
    assert listed(await get(link(page, "OutOfStock in ship"))) == ["cart 3", "cart 2", "cart 1"]
    assert "Retrying since 1 h ago" in words(await get(link(page, "ValueError in fetch")))


async def test_dead_letters_go_by_their_time_of_failure_and_show_key_and_tags(backend, get):
    shop.broken.add("ship")
    await backend.client.dispatch(shop.checkout, shop.Order(), id="old", delay="1h")
    await fail(backend, "cart 7")
    await backend.work(after="2h")
    page = await get("/ui/dead-letters")
    assert listed(page) == ["old", "cart 7"]
    assert re.search("Failed just now.*cart 7 orders/checkout customer 7 .*OutOfStock.* Failed 2 h ago", words(page))


async def test_runs_are_filtered_and_paged(backend, get):
    await backend.start(shop.listen)
    await backend.client.dispatch_many(shop.echo, range(60), id=lambda number: f"echo-{number}")
    newest = await get("/ui?state=Queued")
    assert "60 runs" in words(newest)
    assert listed(newest) + listed(await get(link(newest, "Older"))) == [f"echo-{n}" for n in reversed(range(60))]
    assert "No runs match this filter" in words(await get("/ui/runs", workflow=" listen ", state="queued"))


async def test_whatever_names_a_run_on_its_page_finds_it(backend, get):
    run = await backend.start(shop.echo, idempotency_key="cart 7/é")
    named = await backend.start(shop.echo, id="order-9")
    for each in (run, named):
        envelope = (await each.history()).envelope
        for text in filter(None, (f" {each.id} ", envelope.id, envelope.given_key)):
            assert words(await get("/ui/find", q=text, state="failed"), "<h1>.*</h1>") == f"{each.id} complete"


async def test_an_id_that_two_workflows_share_lists_both(backend, get):
    for name in ("echo", "not-in-the-registry"):
        await backend.client.dispatch(name, id="same")
    assert listed(await get("/ui/find?id=same")) == ["same", "same"]
    assert (await get("/ui/find?id=same&workflow=echo")).url.query == b"workflow=echo&id=same"


@pytest.mark.parametrize("box", ["/ui/find?state=failed&q=", "/ui/dead-letters?workflow="])
async def test_a_search_among_the_dead_letters_is_never_a_false_all_clear(backend, get, box):
    await fail(backend, "cart 1", "cart 2")
    assert listed(await get(f"{box}CHECK")) == ["cart 2", "cart 1"]
    assert listed(await get(f"{box}customer = 2")) == ["cart 2"]
    assert "Failed at ship" in words(await get(f"{box}cart 1"))
    assert "2 OutOfStock in ship" in words(await get(f"{box}stock"))
    for text in ("cart", "customer=9", "=", shop.provider_keys[-1]):
        page = await get(f"{box}{text}")
        assert (page.status_code, "only these can be searched" in words(page)) == (404, True)


async def test_a_backend_without_an_index_says_so_and_still_finds_a_run(backend):
    methods = {name: getattr(backend.client.adapter, name) for name in vars(Adapter) if name[0] != "_"}
    app = create_app(AsyncClient(type("Bare", (), methods)()), token=TOKEN, registry=shop.registry)
    await backend.start(shop.echo, idempotency_key="cart 7")
    async with http_to(app) as http:
        await sign_in(http)
        for address in ("/ui/", "/ui/schedules"):
            assert "has no index" in words(await http.get(address))
        assert "copy" in words(await http.get("/ui/find?q=cart 7", follow_redirects=True))


async def test_schedules_show_their_next_times_in_their_own_zone(backend, get):
    await backend.work(after="11 days")
    times = re.findall(r"2027-\S+ \S+ E[SD]T(?=</p>)", (await get("/ui/schedules")).text)
    assert times == ["2027-03-13 01:30:00 EST", "2027-03-14 01:30:00 EST", "2027-03-15 01:30:00 EDT"]


async def test_each_schedule_shows_its_own_runs_and_the_firings_that_it_missed(backend):
    def report(minute):
        crons = [Cron(f"{minute} * * * *", name="eu", payload="eu"), Cron("0 * * * *", name="us", payload="us")]

        @workflow("report", cron=crons)
        async def body(ctx, region: str):
            if region == "us":
                raise NonRetryableError("No data")

        return body

    async def after(minute, *hours):
        """What the page says of each schedule, once a worker has ticked after each of these pauses."""
        async with backend.deployed(report(minute)) as runtime:
            for pause in hours:
                await backend.work(after=f"{pause}h")
                await runtime.tick()
                await runtime.process_ready()
            async with http_to(create_app(runtime.client, token=TOKEN, registry=runtime.registry)) as http:
                await sign_in(http)
                items = re.findall("<li>.*?</li>", (await http.get("/ui/schedules")).text, re.S)
        return {re.search(r"schedule=(\w+)", item)[1]: item for item in items}

    def firings(item):
        return [state for state in re.findall(r'aria-label="[^"]*: ([a-z ]+)"', item) if state != "no run"]

    assert "It has no run" in (await after(0, 0.1))["eu"]
    shown = await after(0, 1, 3)
    assert firings(shown["eu"]) == ["complete", "missed", "missed", "complete"]
    assert firings(shown["us"]) == ["failed", "missed", "missed", "failed"]
    assert ("It missed 2 firings" in shown["eu"], "No data" in shown["eu"], "No data" in shown["us"]) == (1, 0, 1)
    assert firings((await after(30, 0, 1))["eu"]) == ["complete"] * 3  # an edit owes nothing for the time before it
