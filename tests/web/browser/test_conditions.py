"""The inspector in a browser when conditions are poor: two tabs, an outage, a proxy, a phone, odd text."""

import re
from contextlib import aclosing
from urllib.parse import urlencode, urlsplit

import pytest
import pytest_asyncio
from playwright.async_api import expect
from starlette.applications import Starlette
from starlette.responses import HTMLResponse
from starlette.routing import Route

from flarestep import AsyncClient
from flarestep.web import _inspector, create_app
from scripts.servers.redis import RedisServer
from tests.web import shop
from tests.web.browser.support import address_of, follow, mounted, open_run, press, sign_in, signed_in, tls_proxy
from tests.web.support import TOKEN, Backend, listening, state_of

pytestmark = pytest.mark.asyncio(loop_scope="session")

MARKUP = "</pre></textarea>\"'><img src=x onerror=alert(1)><script>alert(1)</script>{{7*7}}"


@pytest_asyncio.fixture(loop_scope="session")
async def backend():
    async with aclosing(Backend()) as backend:
        yield backend


@pytest_asyncio.fixture(loop_scope="session")
async def site(backend):
    async with mounted(backend.app) as site:
        yield site


@pytest_asyncio.fixture(loop_scope="session")
async def page(browser, site):
    async with signed_in(browser, site) as page:
        yield page


async def test_signing_in_on_two_tabs_leads_each_back_and_leaves_both_able_to_act(backend, page, site):
    shop.broken.add("ship")
    run, requests = await backend.start(shop.checkout, shop.Order(), id="first"), []
    page.on("request", lambda request: requests.append(request.url))
    await page.goto("runs")
    await press(page, "Sign out")
    await expect(page.get_by_label("Token")).to_be_visible()
    await open_run(page, run)
    assert "C-1042" not in await page.content()
    await (second := await page.context.new_page()).goto(f"{site}/ui?state=failed")
    await sign_in(page, "a guess")
    await expect(page.get_by_role("alert")).to_contain_text("not this server's token")
    await sign_in(page, f" {TOKEN} ")
    await expect(page.locator("#input pre")).to_contain_text("C-1042")
    await sign_in(second)
    await expect(second.locator(".chips [aria-current]")).to_have_text("failed")
    await press(page, "Retry from the failure")
    await expect(page.locator("h1 .badge")).to_have_text("queued")
    (cookie,) = await page.context.cookies()
    assert (cookie["httpOnly"], cookie["sameSite"], cookie["path"]) == (True, "Lax", "/flows/ui")
    assert TOKEN not in f"{cookie} {requests} {await page.content()}"
    assert all(url.startswith(site) for url in requests)


async def test_the_pages_sit_out_an_outage_of_the_store(browser, tmp_path, monkeypatch):
    monkeypatch.setattr(_inspector, "_OUTAGE_SECONDS", 1)
    with RedisServer(tmp_path) as redis:
        async with (
            AsyncClient(redis.url) as client,
            mounted(create_app(client, token=TOKEN)) as site,
            signed_in(browser, site) as page,
        ):
            await page.goto(address_of(run := await client.dispatch("listen"), open="event"))
            await page.get_by_label("Payload").fill('"a long message"')
            redis.kill()
            await press(page, "Send event")
            await expect(page.locator("main")).to_contain_text(re.compile("may not have arrived.*a long message", re.S))
            await follow(page, "Open the page again")
            await expect(page.locator("main")).to_contain_text("This page tries again by itself.")
            redis.start()
            await expect(page.locator("h1")).to_have_text(f"{run.id} queued")


async def test_it_works_behind_a_proxy_that_ends_tls(backend, browser, site, tmp_path):
    run = await backend.start(shop.listen)
    async with tls_proxy(urlsplit(site).port, tmp_path) as proxy, signed_in(browser, f"{proxy}/flows") as page:
        await page.context.clear_cookies()
        await page.goto(f"{proxy}/flows/")
        await sign_in(page)
        await follow(page, "Runs")
        await page.get_by_role("checkbox").check()
        await press(page, "Cancel selected…")
        await page.get_by_role("button", name="Cancel 1 run").click()
        await expect(page.locator("input:invalid")).to_have_count(1)
        assert await state_of(run) == "waiting"
        await page.get_by_role("checkbox").check()
        await press(page, "Cancel 1 run")
        await expect(page.locator("h1")).to_have_text("Cancelled 1 of 1 run")
        (cookie,) = await page.context.cookies()
        assert (page.url.startswith(proxy), cookie["secure"], await state_of(run)) == (True, True, "cancelled")


async def test_a_page_on_another_port_cannot_act_even_with_the_form_key(backend, page):
    run = await backend.start(shop.listen)
    await open_run(page, run)
    target, key = page.url, await page.locator("[name=form_key]").first.input_value()
    html = f"""<form method="post" action="{target}"><input name="form_key" value="{key}">
        <input name="action" value="cancel"><input name="confirmed" value="on"><button>Go</button></form>"""
    async with listening(Starlette(routes=[Route("/", lambda _: HTMLResponse(html))])) as neighbour:
        await page.goto(neighbour)
        await press(page, "Go")
        await expect(page.get_by_role("alert")).to_contain_text("came from another site")
    assert await state_of(run) == "waiting"


async def test_users_text_stays_text(backend, page):
    options = {"idempotency_key": MARKUP, "metadata": {MARKUP: MARKUP}, "tags": {"note": MARKUP}}
    run = await backend.start(shop.hostile, MARKUP, **options)
    await open_run(page, run)
    await expect(page.locator("#error .message")).to_have_text(f"NonRetryableError: {MARKUP}")
    await follow(page, MARKUP)
    await expect(page.locator(".step.open pre")).to_contain_text("<script>")
    queries = [urlencode({name: f"a={MARKUP}"}) for name in ("q", "state", "cause", "tag")]
    for address in [page.url, "dead-letters", f"find?{queries[0]}", *[f"runs?{query}" for query in queries[1:]]]:
        await page.goto(address)
        await expect(page.locator("main img, script")).to_have_count(0)
        await expect(page.locator("h1")).to_have_count(1)


async def test_an_open_form_is_left_alone_and_an_open_step_stays_open(backend, page, monkeypatch):
    monkeypatch.setattr("flarestep.web.pages._run._RESTING_SECONDS", 1)
    run = await backend.start(shop.listen)
    assert "refresh" not in (await page.goto(address_of(run, open="event"))).headers
    await page.goto(address_of(run))
    await follow(page, "note")
    await run.send_event("note", "hello")
    await backend.work()
    await expect(page.locator(".step.open pre")).to_have_text('"hello"')


async def test_every_page_fits_a_phone_and_is_dark_at_night(backend, page):
    run = await backend.block(id="x" * 60)
    failed = await backend.start(shop.hostile, "w" * 150, tags={"customer": "c" * 100})
    await page.set_viewport_size({"width": 360, "height": 740})
    await page.emulate_media(color_scheme="dark")
    runs = [address_of(run, open="event", call="step:charge"), address_of(failed, open="traceback-error")]
    for address in [*runs, "./?still=1", "blocked", "dead-letters", "schedules", "many?action=retry&state=failed"]:
        await page.goto(address)
        assert await page.evaluate("document.documentElement.scrollWidth") <= 360, address
        background = await page.evaluate("getComputedStyle(document.body).backgroundColor")
        assert max(map(int, re.findall(r"\d+", background)), default=255) in range(1, 40)
