"""Sending an event, and what the page says about those that a run has not used."""

from cases.inspected import approvals

from flarestep import workflow
from tests.web import shop
from tests.web.support import link, submit, words

EVENTS = r'id="events".*?</section>'


async def test_a_type_that_the_run_does_not_await_is_sent_only_on_purpose(backend, http, get):
    run = await backend.start(shop.listen)
    form = await get(run, open="event")
    refused = await submit(http, form, "Send event", type="note", other_type="noet ", payload='"kept"')
    assert refused.status_code == 409
    assert "not waiting for 'noet', so nothing was sent. It waits for 'note'" in words(refused)
    assert '"kept"' in words(refused, "<textarea.*</textarea>")
    assert words(refused, EVENTS) == ""
    sent = await submit(http, form, "Send event", other_type="later", early="on")
    assert "has not read the event" in words(sent, EVENTS)
    assert "(later)" in words(sent, EVENTS)


async def test_the_form_offers_the_type_and_shape_of_a_wait_that_has_another_name(backend, get):
    async with backend.deployed(approvals) as runtime:
        run = await runtime.client.dispatch(approvals)
        await run.send_event("approval", {"by": "ann"})
        await runtime.process_ready()
    choices = words(await get(run, open="event"), "<fieldset>.*</fieldset>")
    assert choices == 'The run waits for approval with the shape {"by": string, "limit"?: integer}'


async def test_an_event_that_is_skipped_later_can_be_corrected(backend, get):
    async with backend.deployed(approvals) as runtime:
        run = await runtime.client.dispatch(approvals)
        await run.send_event("approval", {"name": "<b>"}, id="<b>")
        await runtime.process_ready()
    page = await get(run)
    assert "skipped the event <code>&lt;b&gt;</code> (approval): by: Field required" in page.text
    assert words(await get(link(page, "Correct it…")), "<textarea.*</textarea>") == '{"name":"<b>"}'


async def test_a_finished_run_lists_an_unread_event_as_text(backend, get):
    @workflow("deaf")
    async def deaf(ctx):
        pass

    async with backend.deployed(deaf) as runtime:
        run = await runtime.client.send_or_start(deaf, None, "note", id="run-1", event_id="<b>")
        await runtime.process_ready()
    assert "never read the event <code>&lt;b&gt;</code> (note)" in (await get(run)).text
