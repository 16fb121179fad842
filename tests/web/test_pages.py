import html
import json
import re
from datetime import timedelta

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from flarestep import Registry, Runtime, workflow
from flarestep.client.views._elapsed import elapsed
from flarestep.core.values._json import dumps
from flarestep.runtime._store import StoreUnavailableError
from flarestep.web._text import excerpt
from scripts.benchmarks import pages as benchmark
from tests.web import shop
from tests.web.support import state_of

ORDER = "/ui/run?workflow=orders/checkout&id=order-1"
JSON = st.recursive(
    st.none() | st.integers() | st.text('a "\\{}[],:é\n'),
    lambda inner: st.lists(inner) | st.dictionaries(st.text('a"{:'), inner),
    max_leaves=8,
)


async def hold_of(run):
    return (await run.status()).holds[0].event_type


@pytest.mark.parametrize(
    ("address", "status", "words"),
    [
        ("/ui/?state=+FAILED", 200, "No dead letters"),
        ("/ui/?state=fine", 400, "The state 'fine' is unknown"),
        ("/ui/?cursor=x", 400, "Start the listing again"),
        ("/ui/?workflow=a%00b", 400, "control character"),
        ("/ui/find?id=nobody", 404, "only these can be searched"),
        (f"/ui/find?id={'%F0%9F%98%80' * 200}", 404, "only these can be searched"),
        ("/ui/run?workflow=echo&id=nobody", 404, 'There is no run "nobody"'),
        ("/ui/run?workflow=echo&id=one&page=two", 400, "Use a whole number"),
        ("/ui/run?workflow=echo&id=one&page=99", 200, "copy"),
        ("/ui/value?workflow=echo&id=one&of=step:other", 404, "no such value"),
    ],
    ids=range(10),
)
async def test_a_bad_address_is_explained(backend, http, post, address, status, words):
    await backend.start(shop.echo, id="one")
    page = await http.get(address)
    assert (page.status_code, words in html.unescape(page.text)) == (status, True)


async def test_a_store_outage_is_explained(backend, http, post, monkeypatch):
    async def unavailable(*_):
        raise StoreUnavailableError("The store is locked.")

    monkeypatch.setattr(backend.store, "list_runs", unavailable)
    page = await http.get("/ui/dead-letters?workflow=echo")
    assert (page.status_code, "The store is locked." in page.text) == (503, True)
    assert page.headers["refresh"] == "3; url=/ui/dead-letters?workflow=echo"


async def test_a_large_value_is_cut_short_and_served_whole_as_plain_text(backend, http, post):
    value = {"big": 2**70, "html": "<b>" * 300_000}
    await backend.start(shop.echo, value, id="one")
    page = (await http.get("/ui/run?workflow=echo&id=one&call=step:copy")).text
    links = re.findall(r'href="([^"]*)">Show all', page)
    assert (len(page) < 50_000, len(links), str(2**70) in page) == (True, 3, True)
    for link in links:
        whole = await http.get(html.unescape(link))
        assert whole.json() == value
        assert whole.headers["content-type"].startswith("text/plain")
        assert whole.headers["x-content-type-options"] == "nosniff"


async def test_a_long_run_is_paged_and_its_trouble_is_one_click_away(backend, http, post):
    @workflow("long")
    async def long(ctx) -> None:
        for number in range(230):
            await ctx.sleep(f"nap-{number}", "1 day" if number == 229 else 0)

    async def names(query):
        return re.findall(r'class="name" [^>]*>([^<]+)', (await http.get(f"/ui/run?workflow=long&id=one&{query}")).text)

    async with Runtime([long], backend.store) as runtime:
        await runtime.client.dispatch(long, id="one")
        await runtime.process_ready()
    assert [name for page in (1, 2, 3) for name in await names(f"page={page}")] == [f"nap-{n}" for n in range(230)]
    assert await names("troubled=1") == ["nap-229"]


async def test_a_double_click_sends_one_event(backend, post):
    run = await backend.start(shop.listen, id="one")
    for payload in ("1", "1", ""):
        await post("/ui/run?workflow=listen&id=one", action="event", type="note", payload=payload, form_id="same")
    await backend.work()
    assert (await run.status()).output == [1, None]


@pytest.mark.parametrize(
    ("form", "words"),
    [
        ({"action": "cancel"}, "Tick the box"),
        ({"action": "not-done"}, "Tick the box"),
        ({"action": "done", "result": "null"}, "Tick the box"),
        ({"action": "done", "confirmed": "on"}, "The result is not JSON"),
        ({"action": "done", "confirmed": "on", "result": "“ch_1”"}, "curly quotes"),
        ({"action": "done", "confirmed": "on", "result": "1e999"}, "The result is not"),
        ({"action": "event", "type": "@charge@stale"}, "flarestep reserves"),
        ({"action": "event", "type": "a", "early": "on", "payload": dumps("x" * 2**20)}, "the limit is"),
        ({"action": "retry"}, "has not failed"),
        ({"action": "restart"}, "is unknown"),
    ],
    ids=range(10),
)
async def test_a_refused_form_says_why_and_changes_nothing(backend, http, post, form, words):
    run = await backend.block()
    page = await post(ORDER, hold=await hold_of(run), **form)
    assert page.status_code in (400, 409)
    assert words in re.search(r'role="alert">(.*)', page.text)[1]
    assert await state_of(run) == "blocked"


async def test_a_second_answer_is_refused_while_the_first_waits_for_a_worker(backend, http, post):
    run = await backend.block()
    form = {"hold": await hold_of(run), "confirmed": "on"}
    assert (await post(ORDER, action="done", result='{"charge": "ch_2"}', **form)).status_code == 303
    assert (await post(ORDER, action="not-done", **form)).status_code == 409
    await backend.work()
    assert (await state_of(run), shop.calls["charge"]) == ("complete", 1)


async def test_a_value_that_a_deploy_made_unreadable_can_be_replaced(backend, http, post):
    def version(returns):
        @workflow("orders/checkout")
        async def checkout(ctx) -> str:
            value = await ctx.step("load", lambda: "text", returns=returns)
            await ctx.wait_for_event("go", timeout="1 day")
            return repr(value)

        return Runtime(Registry([checkout]), backend.store)

    async with version(str) as old, version(int) as new:
        run = await old.client.dispatch("orders/checkout", id="order-1")
        await old.process_ready()
        await run.send_event("go")
        await new.process_ready()
        page = await http.get(ORDER)
        assert ("Its stored value is unreadable" in page.text, "Pass over" in page.text) == (True, False)
        await post(ORDER, action="done", result="7", hold=await hold_of(run), confirmed="on")
        await new.process_ready()
    assert (await run.status()).output == "7"


@settings(derandomize=True, deadline=None, database=None, max_examples=60)
@given(JSON, st.integers(1, 40))
def test_an_excerpt_is_the_indented_value_or_says_that_it_is_cut(value, limit):
    indented = json.dumps(value, indent=2, ensure_ascii=False)
    assert excerpt(dumps(value)) == (indented, None)
    short = excerpt(dumps(value), limit)
    assert short.whole_bytes == (None if short.text == indented else len(dumps(value).encode()))


@pytest.mark.parametrize(
    ("seconds", "words"), [(-1, "0 ms"), (0.005, "5 ms"), (59.99, "59.9 s"), (61, "1 min 1 s"), (266_400, "3 d 2 h")]
)
def test_a_span_is_worded_in_two_units_at_most(seconds, words):
    assert elapsed(timedelta(seconds=seconds)) == words


def test_the_benchmark_reaches_every_page(monkeypatch):
    monkeypatch.setattr(benchmark, "_SAMPLES", 1)
    assert {"sqlite: dead letters", "redis: a run of 10,000 steps"} <= benchmark.measure(
        140, ("sqlite", "redis")
    ).keys()
