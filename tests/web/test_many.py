"""Actions on the runs that a filter picks, or that are ticked."""

import asyncio
import html
import re

import pytest

from flarestep.runtime._store import StoreUnavailableError
from flarestep.web.pages import _bulk
from tests.web import shop
from tests.web.support import link, state_of, submit, words


@pytest.fixture(autouse=True)
def patience(monkeypatch):
    monkeypatch.setattr(_bulk, "_QUICK_SECONDS", 60)


async def fail(backend, count):
    shop.broken.add("ship")
    runs = await backend.client.dispatch_many(shop.checkout, [shop.Order()] * count)
    await backend.work()
    await backend.work(after="1s")
    return runs


def ticked(page):
    found = re.findall(r'type="checkbox" name="([^"]*)" value="([^"]*)"[^>]* checked', page.text)
    return {name: html.unescape(value) for name, value in found}


async def test_a_retry_by_filter_asks_first_and_reaches_only_what_it_counted(backend, http, get):
    runs = await fail(backend, 70)
    question = await get(link(await get("/ui/dead-letters"), "Retry all 70…"))
    assert words(question).startswith("Retry 70 runs?")
    assert {await state_of(run) for run in runs} == {"failed"}
    await backend.work(after="1s")
    [late] = await fail(backend, 1)
    assert words(await submit(http, question, "Retry 70 runs")).startswith("Retried 70 of 70 runs")
    assert ({await state_of(run) for run in runs}, await state_of(late)) == ({"queued"}, "failed")
    await backend.work()  # they all fail again
    again = await submit(http, question, "Retry 70 runs", form_id="as after a restart of the server")
    assert words(again).startswith("Retried 0 of 70 runs Left alone, since they had changed70")
    assert shop.calls["charge"] == 71


async def test_a_whole_page_is_selected_and_a_run_that_has_changed_is_left_alone(backend, http, get):
    runs = await fail(backend, 50)
    page = await get(link(await get("/ui/dead-letters"), "Select this page"))
    await runs[0].retry()
    question = await submit(http, page, "Retry selected…", **ticked(page))
    assert "1 of the 50 that you selected cannot be retried" in words(question)
    await runs[1].retry()
    await backend.work(after="1s")
    assert words(await submit(http, question, "Retry 49 runs")).startswith("Retried 48 of 49 runs")
    assert [await state_of(run) for run in runs[:3]] == ["failed", "failed", "queued"]


@pytest.mark.parametrize("way", ["Answer all 2…", "Answer selected…"])
async def test_blocked_runs_share_an_answer_that_never_reaches_a_later_doubt(backend, http, get, way):
    runs = [await backend.block(f"order-{number}") for number in range(2)]
    page = await get("/ui/blocked?ticked=1")
    choices = await (get(link(page, way)) if "all" in way else submit(http, page, way, **ticked(page)))
    assert "It happened" not in words(choices)
    question = await submit(http, choices, "It did not happen…")
    assert (await submit(http, question, "Answer 2 runs")).status_code == 400
    for form_id, outcome in (("first", "Answered 2 of 2"), ("second", "Answered 0 of 2")):
        assert words(await submit(http, question, "Answer 2 runs", confirmed="on", form_id=form_id)).startswith(outcome)
        await backend.work(after="1s")
        await backend.work(after="2m")
        assert ([await state_of(run) for run in runs], shop.calls["charge"]) == (["blocked"] * 2, 4)


async def test_a_cancel_and_a_resume_count_only_the_runs_that_can_take_them(backend, http, get):
    runs = [await backend.start(shop.listen) for _ in range(3)]
    await runs[0].pause()
    await runs[1].cancel()
    await submit(http, await get("/ui/many?action=resume&workflow=listen"), "Resume 1 run")
    assert await state_of(runs[0]) == "queued"
    await submit(http, await get("/ui/many?action=cancel&workflow=listen"), "Cancel 2 runs", confirmed="on")
    assert {await state_of(run) for run in runs} == {"cancelled"}


async def test_a_cancel_by_state_spares_a_run_that_has_taken_the_place_of_another(backend, http, get):
    counted, other = [await backend.start(shop.listen) for _ in range(2)]
    await counted.pause()
    question = await get("/ui/many?action=cancel&state=paused")
    backend.pass_time(1000)
    await counted.resume()
    await other.pause()
    assert words(await submit(http, question, "Cancel 1 run", confirmed="on")).startswith("Cancelled 0 of 1")
    assert await state_of(other) == "paused"


async def test_progress_shows_and_the_work_can_be_stopped(backend, http, get, monkeypatch):
    runs, retry, go_on = await fail(backend, 20), backend.store.retry, asyncio.Event()

    async def slowly(*arguments):
        await go_on.wait()
        await asyncio.sleep(0.2)
        return await retry(*arguments)

    monkeypatch.setattr(backend.store, "retry", slowly)
    monkeypatch.setattr(_bulk, "_QUICK_SECONDS", 0)
    page = await submit(http, await get("/ui/many?action=retry&state=failed"), "Retry 20 runs")
    while "To go20" not in words(page):
        await asyncio.sleep(0.01)
        page = await get(str(page.url))
    assert page.headers["refresh"].startswith("1; ")
    await submit(http, page, "Stop")
    go_on.set()
    while "refresh" in page.headers:
        await asyncio.sleep(0.05)
        page = await get(str(page.url))
    assert "Retried8 Not reached12" in words(page)
    assert [await state_of(run) for run in runs].count("queued") == 8


async def test_an_outage_ends_the_work_and_is_reported(backend, http, get, monkeypatch):
    async def unavailable(*_):
        raise StoreUnavailableError("The store is locked.")

    await fail(backend, 30)
    monkeypatch.setattr(backend.store, "retry", unavailable)
    page = words(await submit(http, await get("/ui/many?action=retry&state=failed"), "Retry 30 runs"))
    assert all(part in page for part in ("Retried 0 of 30", "out of reach", "safe to ask again", "store is locked"))


@pytest.mark.parametrize(
    ("address", "form", "says"),
    [
        ("/ui/many?state=failed", {"action": "retry"}, "No run is selected"),
        ("/ui/many", {"action": "cancel", "by_filter": "1"}, "would pick every run"),
        ("/ui/many?state=failed", {"action": "restart", "by_filter": "1"}, "is unknown"),
        ("/ui/many?state=blocked", {"action": "resolve", "by_filter": "1", "choice": "done 1 charge"}, "No answer"),
        ("/ui/progress?state=failed", {"action": "retry", "by_filter": "1", "form_id": "a"}, "what was counted"),
        ("/ui/stop?job=gone&action=retry", {}, "safe to ask again"),
    ],
)
async def test_a_bad_request_changes_nothing(backend, post, address, form, says):
    [run] = await fail(backend, 1)
    page = await post(address, **form)
    assert (page.status_code in (400, 404), says in words(page), await state_of(run)) == (True, True, "failed")
