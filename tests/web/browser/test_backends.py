"""What an operator does on call, in a browser, on each store and on a Worker on workerd."""

import re
import uuid

import pytest
import pytest_asyncio
from playwright.async_api import expect

from flarestep import State
from flarestep.web import create_app
from flarestep.web.pages import _actions, _run
from tests.conformance import backends
from tests.conformance.backends import PATIENCE, SelfHosted, Worker, eventually
from tests.web.browser.support import address_of, call, follow, mounted, open_run, press, signed_in
from tests.web.support import TOKEN

pytestmark = pytest.mark.asyncio(loop_scope="session")


@pytest.fixture(params=["sqlite", "redis", "postgres", "workerd"])
def opening(request, store_url, tmp_path, monkeypatch):
    monkeypatch.setattr(_actions, "WATCHING_SECONDS", (0.1,) * 10 + (0.5,) * 2 * PATIENCE)  # the machine may be busy
    if request.param == "workerd":
        return Worker.open(request.getfixturevalue("conformance_worker").url, backends.TOKEN)
    return SelfHosted.open(store_url(request.param), tmp_path, lease=30)


@pytest_asyncio.fixture(loop_scope="session")
async def backend(opening):
    async with opening as backend:
        yield backend


@pytest_asyncio.fixture(loop_scope="session")
async def page(browser, backend):
    async with mounted(create_app(backend.client, token=TOKEN)) as site, signed_in(browser, site) as page:
        yield page


async def keys_of(backend, run, what):
    return [line.split()[1] for line in await backend.journal(run) if line.startswith(f"{what} ")]


async def answer_done(page, result):
    await page.get_by_label("The result").fill(result)
    await page.get_by_role("checkbox").check()
    await page.get_by_role("button", name="Resolve as Done").dblclick()


async def test_an_effect_in_doubt_is_answered_while_its_sibling_runs(backend, page):
    run = await backend.start("inspected/doubt", True)

    async def is_asked_beside_a_running_step():
        history = await run.history()
        return history.doubts and ("order/1/pack", "running") in [(step.name, step.state) for step in history.steps]

    await eventually(is_asked_beside_a_running_step, lambda: "the doubt")
    await open_run(page, run)
    await expect(call(page, "order/1/pack")).to_contain_text(re.compile(r"running.*\d m?s", re.S))
    await expect(page.locator(".hold .key")).to_have_text(await keys_of(backend, run, "charge"))
    await follow(page, "It happened…")
    await expect(page.locator(".expects code")).to_have_text('{"charge": string}')
    await answer_done(page, '{"id": "ch_found"}')
    await expect(page.get_by_role("alert")).to_contain_text("charge: Field required")
    await expect(page.get_by_label("The result")).to_have_value('{"id": "ch_found"}')
    await backend.write(run, "packed")
    await answer_done(page, '{"charge": "ch_found"}')
    await expect(page.get_by_role("status")).to_have_text("The run took your answer.")
    assert await run.result(timeout=PATIENCE) == {"charge": "ch_found"}
    await follow(page, "order/0/charge")
    await expect(page.locator(".step.open .what")).to_contain_text("settled by an operator")
    await expect(page.locator(".story")).to_contain_text(re.compile("Attempt 1 was left in doubt.*did not fit", re.S))
    assert len(await keys_of(backend, run, "charge")) == 1


async def test_a_parent_leads_to_its_blocked_child(backend, page):
    run = await backend.start("inspected/parent")

    async def shows_the_child():
        return "child that is blocked" in await (await page.request.get(address_of(run))).text()

    await eventually(shows_the_child, lambda: "the child to block")
    await open_run(page, run)
    await expect(page.locator(".step .what")).to_have_text([re.compile(r"inspected/doubt\s+child\s+blocked\s+Open")])
    await follow(page, "Open the run")
    await expect(page.locator(".hold h2")).to_have_text("Did attempt 1 of charge take effect?")
    await expect(page.locator(".crumbs")).to_contain_text(f'child of run "{run.id}"')


async def test_an_event_is_chosen_and_a_misfit_keeps_its_text(backend, page):
    run = await backend.start("inspected/approvals")
    await run.send_event("approval", {"by": "ann"})
    await backend.until_at(run, "second opinion")
    await page.goto(address_of(run, open="event"))
    await expect(page.locator("fieldset label")).to_contain_text(["approval"])
    await page.get_by_label("Payload").fill('{"limit": 5}')
    await press(page, "Send event")
    await expect(page.get_by_role("alert")).to_contain_text("by: Field required")
    await expect(page.get_by_label("Payload")).to_have_value('{"limit": 5}')
    await page.get_by_label("Payload").fill('{\n"by": "bob"}\n')
    await press(page, "Send event")
    await expect(page.get_by_role("status")).to_have_text("The run took your event.")
    assert await run.result(timeout=PATIENCE) == ["ann", "bob"]


async def test_a_busy_run_shows_what_is_pending_and_keeps_itself_current(backend, page, monkeypatch):
    monkeypatch.setattr(_run, "_NOTICE_SECONDS", 1)
    run = await backend.start("inspected/busy")
    await backend.until_noted(run, "packing")
    await open_run(page, run)
    await press(page, "Pause")
    await expect(page.locator("h1 .badge")).to_have_text("pausing")
    await backend.write(run, "packed")
    await expect(page.locator("h1 .badge")).to_have_text("paused")
    await expect(page.get_by_role("status")).to_have_count(0)
    await follow(page, "Cancel…")
    await page.get_by_role("checkbox").check()
    await press(page, "Cancel this run")
    await expect(page.locator("h1 .badge")).to_have_text("cancelled")
    await expect(page.locator("#consequences .badge")).to_have_text(["undone", "undone"])


async def test_a_failed_refund_says_what_is_still_in_effect(backend, page):
    run = await backend.start("inspected/refund")
    await backend.until(run, State.FAILED)
    await open_run(page, run)
    await expect(page.locator("#consequences .name")).to_have_text(["charge", "reserve", "label"])
    await expect(page.locator("#consequences .badge")).to_have_text(["undo failed", "in effect", "undone"])
    keys = [*await keys_of(backend, run, "charge"), *await keys_of(backend, run, "refund")]
    await expect(page.locator("#consequences li").first.locator(".key")).to_have_text(keys)
    await expect(page.locator("#error .advice")).to_contain_text('A new run would repeat "charge", "reserve"')


async def test_dead_letters_are_retried_by_selection_and_then_by_cause(backend, page):
    batch = uuid.uuid4().hex[:8]
    options = {"metadata": {"journal": batch}, "tags": {"batch": batch}}
    runs = [await backend.start("inspected/outage", idempotency_key=f"{batch} {n}", **options) for n in range(3)]

    async def failed_are(number):
        async def probe():
            return (await backend.client.counts(state="failed", tags={"batch": batch})).total == number

        await eventually(probe, lambda: f"{number} failed runs")

    await failed_are(3)
    await backend.write(book := backend.client.get("none", batch), "mended")
    await page.goto("./?still=1")
    await page.locator('a[href*="inspected%2Foutage&cause="]', has_text="ConnectionError in ship").click()
    await page.get_by_label(f"Select {batch} 0").check()
    await press(page, "Retry selected…")
    await press(page, "Retry 1 run")
    await expect(page.locator("h1")).to_have_text("Retried 1 of 1 run")
    await failed_are(2)
    await follow(page, "Back to the list")
    await follow(page, "Retry all 2…")
    await page.get_by_role("button", name="Retry 2 runs").dblclick()
    await expect(page.locator("h1")).to_have_text("Retried 2 of 2 runs")
    assert [await run.result(timeout=PATIENCE) for run in runs] == ["parcel-9"] * 3
    assert len(await keys_of(backend, book, "charge")) == 3
    await page.goto(address_of(runs[0], call="step:ship"))
    await expect(page.locator(".story")).to_contain_text(re.compile("attempt 1.*attempt 3.*run was retried", re.S))
