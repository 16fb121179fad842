"""Runs that a deploy has blocked."""

import re
from contextlib import aclosing

import pytest

from flarestep import Keep, Runtime
from flarestep.core.model._holds import Hold, HoldState
from flarestep.web._answers import forms_for
from tests.web.deploys import CHANGES, MARKUP, deployed
from tests.web.support import link, rows, state_of, submit, words

HOLD = r'<section class="card stack flag hold.*?</section>'


async def deploy(backend, change=""):
    async with aclosing(Runtime(deployed(change), backend.store)) as runtime:
        for _ in range(2):
            await runtime.process_ready()
            await backend.work(after="5s")  # an effect in doubt first sits out its claim_ttl


async def block(backend, change):
    run = await backend.client.dispatch("checkout", id=change.replace(" ", "-"))
    await deploy(backend)
    await run.send_event("packed")
    await deploy(backend, change)
    assert await state_of(run) == "blocked"
    return run


def offered(page):
    return re.findall(r"open=(done|not-done|keep)-at-", page.text)


@pytest.mark.parametrize("change", CHANGES)
async def test_a_block_is_explained_and_offers_only_its_own_answers(backend, get, change):
    run = await block(backend, change)
    [hold], page = (await run.status()).holds, await get(run)
    for text in (words(await get("/ui/blocked")), words(page, HOLD)):
        assert CHANGES[change].says in text
        assert hold.advice in text
    assert offered(page) == CHANGES[change].answers
    assert words(await get(link(page, "Commands")), HOLD).count("flarestep res") == len(hold.answers) + 1
    if change == "typo":
        assert MARKUP in words(await get(link(page, "Traceback")), r'<pre class="traceback".*?</pre>')
    assert "<img src=x" not in page.text
    assert sum(" blocked" in row for row in rows(page)) == 1
    assert not [row for row in rows(page) if "@" in row]


async def test_a_renamed_charge_keeps_its_results(backend, http, get):
    run = await block(backend, "renamed")
    form = await get(link(await get(run), "It was only renamed…"))
    assert offered(await submit(http, form, "Resolve as Keep", confirmed="on")) == []
    await run.send_event("delivered")
    await deploy(backend, "renamed")
    page = await get(run)
    assert words(page, r'id="result".*?</section>').endswith('"shipped"')
    assert "-pay Ada's answered keep" in rows(page)
    assert page.text.count("kind-effect") == 3


async def test_a_step_whose_undo_was_waived_is_not_called_undone(backend, get):
    run = await block(backend, "no undo")
    await run.resolve("reserve", Keep())
    await deploy(backend, "no undo")
    assert "reserve Its undo has not run, so it is still in effect" in words(await get(run))


async def test_a_value_that_has_to_be_replaced_says_its_shape(backend, get):
    page = await get(await block(backend, "retyped"))
    assert "It has the shape integer" in words(await get(link(page, "Replace the stored value…")))


@pytest.mark.parametrize(
    ("change", "button", "mended", "row"),
    [
        ("typo", "Try the deployed code", "", "(run) block cleared bug"),
        ("timeout", "Ask recover again", "recover", "ship effect found by recover"),
    ],
)
async def test_a_run_looks_again(backend, http, get, change, button, mended, row):
    run = await block(backend, change)
    assert "It was blocked, and looks again" in words(await submit(http, await get(run), button))
    await deploy(backend, mended)
    assert row in rows(await get(run))
    assert [each.split()[0] for each in rows(await get(run, troubled=1))] == ["delivered"]


async def test_a_run_that_no_worker_has_says_so(backend, get):
    run = await backend.client.dispatch("retired")
    await backend.work(after="1m")
    assert "No worker has this workflow." in words(await get("/ui/runs"))
    assert 'no live worker has the workflow "retired"' in words(await get(run))


@pytest.mark.parametrize("state", HoldState.__args__)
async def test_every_answer_of_every_state_has_a_form(state):
    hold = Hold("charge", state)
    assert [form.kind for form in forms_for(hold)] == list(hold.answers)
