"""Retry, cancel, resume and resolve by filter."""

import threading
from collections import Counter
from datetime import timedelta

import httpx
import pytest

from flarestep import (
    AsyncClient,
    Context,
    Done,
    InvalidInputError,
    Keep,
    NotDone,
    Registry,
    Retry,
    SendError,
    State,
    current_step,
    workflow,
)
from flarestep.client import RestAdapter
from flarestep.testing import AsyncSandbox, Sandbox

ONCE = Retry(attempts=1)


async def act(name: str, item: str) -> str:
    """Fails while its name and item are among the faults."""
    env = current_step().env
    env.calls[name, item] += 1
    if (name, item) in env.faults or name in env.faults:
        raise ConnectionError(f"{name} is down")
    return f"{name} {item}"


async def release(_result: str, _name: str, item: str) -> None:
    await act("release", item)


@workflow("ship", step_retry=ONCE)
async def ship(ctx: Context, item: str):
    await ctx.step("pack", act, "pack", item, undo=release if item == "fragile" else None)
    return await ctx.step("send", act, "send", item)


@workflow("approval")
async def approval(ctx: Context, item: str):
    await ctx.step("reserve", act, "reserve", item, undo=release)
    return await ctx.wait_for_event("approve", timeout="30 days")


@workflow("pay")
async def pay(ctx: Context, item: str):
    return await ctx.step("charge", act, "charge", item, side_effect=True, claim_ttl=0)


@workflow("pay-each")
async def pay_each(ctx: Context, items: list[str]):
    return await ctx.map("items", pay.fn, items)


def prepare(sandbox):
    sandbox.env.calls, sandbox.env.faults = Counter(), {"send", "charge"}
    sandbox.register(Registry([ship, approval, pay, pay_each]))
    return sandbox


@pytest.fixture
async def box():
    async with AsyncSandbox() as sandbox:
        yield prepare(sandbox)


async def start(box, target, *items, **options):
    runs = [await box.dispatch(target, item, id=item, **options) for item in items]
    await box.advance("1m")
    return runs


def verdicts(action):
    return {each.id: each.verdict for each in action.outcomes}


async def test_a_retry_counts_and_asks_first_and_reports_each_refusal(box):
    await start(box, ship, "a", "b", "fragile")
    box.env.faults.clear()
    declined = await box.retry(workflow=ship, confirm=lambda _: False)
    assert (declined.total, declined.left, declined.counts.by_workflow) == (3, 3, {"ship": {State.FAILED: 3}})
    assert (await box.counts(state="failed")).total == 3

    progress = []
    action = await box.retry(workflow=ship, confirm=lambda _: True, on_progress=lambda each: progress.append(each.left))
    assert verdicts(action) == {"a": "done", "b": "done", "fragile": "refused"}
    assert ["has been undone" in each.reason for each in action.problems] == [True]
    assert (progress[-1], box.env.calls["pack", "a"], await box.get(ship, "a").result()) == (0, 1, "send a")
    assert verdicts(await box.retry(workflow=ship)) == {"fragile": "refused"}


async def test_runs_that_fail_again_are_retried_once_however_many_pages_there_are(box):
    await box.dispatch_many(ship, map(str, range(130)))
    action = await box.retry(state="failed", cause="ConnectionError in send")
    assert action.count("done") == action.total == 130
    assert {box.env.calls["send", str(number)] for number in range(130)} == {2}


async def test_a_run_that_has_changed_since_it_was_counted_is_left_alone(box):
    again, mended, _ = await start(box, ship, "again", "mended", "same")
    seen = [status async for status in box.runs(state="failed")]
    box.env.faults = {("send", "again")}
    for run in (again, mended):
        await run.retry()
    action = await box.retry(runs=seen)
    assert verdicts(action) == {"again": "skipped", "mended": "skipped", "same": "done"}
    assert box.env.calls["send", "again"] == 2


def test_a_cancel_reaches_neither_a_run_that_came_later_nor_one_that_has_left_the_state():
    with Sandbox() as sandbox:
        prepare(sandbox)
        healed, _ = (sandbox.dispatch(approval, item, id=item) for item in ("healed", "stuck"))
        for item in ("healed", "stuck"):
            sandbox.get(approval, item).pause()

        def meanwhile(action):
            assert threading.current_thread() is threading.main_thread()
            healed.resume()
            sandbox.dispatch(approval, "late", id="late").pause()
            return action.total == 2

        action = sandbox.cancel(state="paused", confirm=meanwhile)
        assert verdicts(action) == {"healed": "skipped", "stuck": "done"}
        assert [item for name, item in sandbox.env.calls if name == "release"] == ["stuck"]
        assert verdicts(sandbox.resume(runs=sandbox.runs(state="paused"))) == {"late": "done"}


async def test_a_cancel_by_tag_takes_every_unfinished_run_of_it_and_no_other(box):
    _, paused = await start(box, approval, "waiting", "paused", tags={"customer": "c-1"})
    await paused.pause()
    await start(box, approval, "scheduled", tags={"customer": "c-1"}, delay="1h")
    await start(box, ship, "failed", tags={"customer": "c-1"})
    await start(box, approval, "other", tags={"customer": "c-2"})
    assert verdicts(await box.cancel(tags={"customer": "c-1"})) == dict.fromkeys(
        ("waiting", "paused", "scheduled"), "done"
    )
    assert (await box.cancel(tags={"customer": "c-1"})).total == 0
    assert (await box.get(approval, "other").status()).state is State.WAITING


async def test_repeating_a_resolve_fires_no_effect_a_third_time_and_answers_no_run_that_was_not_checked(box):
    await start(box, pay, "a", "b")
    checked = box.now()
    await box.advance("1s")
    await start(box, pay, "later")
    box.env.faults = {("charge", "a")}
    action = await box.resolve("charge", NotDone(), workflow=pay, troubled_before=checked)
    assert verdicts(action) == {"a": "done", "b": "done"}
    await box.advance("1m")
    assert (await box.get(pay, "a").status()).holds[0].attempt == 2
    assert (await box.resolve("charge", NotDone(), workflow=pay, troubled_before=checked)).total == 0
    assert (await box.resolve("charge", NotDone(), workflow=pay, troubled_before=checked, attempt=2)).total == 0
    assert verdicts(await box.resolve("charge", NotDone(), workflow=pay, troubled_before=box.now())) == {
        "later": "done"
    }
    assert [box.env.calls["charge", item] for item in ("a", "b", "later")] == [2, 2, 2]


async def test_an_answer_goes_only_to_the_hold_that_was_counted(box):
    [run] = await start(box, pay, "a")
    seen = await run.status()
    await run.resolve("charge", NotDone())
    await box.advance("1m")
    assert verdicts(await box.resolve("charge", NotDone(), runs=[seen])) == {"a": "skipped"}
    assert box.env.calls["charge", "a"] == 2


def test_a_function_gives_each_run_its_own_answer():
    with Sandbox() as sandbox:
        prepare(sandbox)
        runs = {item: sandbox.dispatch(pay, item, id=item) for item in ("found", "absent", "unknown", "error", "wrong")}
        sandbox.advance("1m")
        sandbox.env.faults.clear()

        def ask_provider(status, hold):
            item = sandbox.get(pay, status.id).history().envelope.payload
            answers = {"found": Done(f"receipt {hold.attempt}"), "absent": NotDone(), "unknown": None, "wrong": Keep()}
            return answers[item]

        action = sandbox.resolve("charge", ask_provider, workflow=pay)
        expected = {"found": "done", "absent": "done", "unknown": "skipped", "error": "failed", "wrong": "refused"}
        assert verdicts(action) == expected
        assert (runs["found"].result(), runs["absent"].result()) == ("receipt 1", "charge absent")
        assert sandbox.counts(state="blocked").total == 3


async def test_a_step_is_found_by_its_name_in_every_branch(box):
    run = await box.dispatch(pay_each, ["x", "y"])
    await box.advance("1m")
    await box.resolve(" charge ", lambda _, hold: Done(hold.step), state="blocked")
    assert await run.result() == ["items/0/charge", "items/1/charge"]


async def test_one_answer_is_refused_for_blocks_of_different_kinds(box):
    await start(box, pay, "in-doubt")
    box.env.faults.clear()

    @workflow("other")
    async def other(ctx: Context, item: str):
        await ctx.step("debit", act, "debit", item, side_effect=True)
        await ctx.sleep("rest", "1h")

    @workflow("other")
    async def renamed(ctx: Context, item: str):
        await ctx.step("charge", act, "debit", item, side_effect=True)

    await start(box, other, "renamed")
    box.register(renamed)
    await box.advance("2h")
    with pytest.raises(InvalidInputError, match=r"different ways \(diverged, unresolved\)"):
        await box.resolve("charge", NotDone(), state="blocked", troubled_before=box.now())
    assert verdicts(await box.resolve("charge", Keep(), cause="diverged at charge")) == {"renamed": "done"}


@pytest.mark.parametrize(
    ("request_of", "words"),
    [
        (lambda box: box.cancel(), "Say which runs to cancel"),
        (lambda box: box.cancel(workflow=pay, key=None), "key=None"),
        (lambda box: box.cancel(workflow=pay, tags={}), "tags={}"),
        (lambda box: box.cancel(workflow=pay, runs=[]), "either by a filter"),
        (lambda box: box.cancel(runs=["a"]), "statuses of runs"),
        (lambda box: box.cancel(workflow=pay, confirm=lambda _: "no"), "confirm returned a str"),
        (lambda box: box.cancel(worklow=pay), "worklow.* is unknown"),
        (lambda box: box.retry(state="blocked"), "those that are failed"),
        (lambda box: box.resolve("charge", NotDone(), workflow=pay), "Pass troubled_before="),
        (lambda box: box.resolve("charge", NotDone(), troubled_before=box.now() + timedelta(days=1)), "still to come"),
        (lambda box: box.resolve("charge", Done("ch_1"), troubled_before=box.now()), "cannot be that of many"),
        (lambda box: box.resolve("charge", "not-done", troubled_before=box.now()), "is not Done"),
    ],
)
async def test_a_doubtful_request_is_refused_whole(box, request_of, words):
    [run] = await start(box, pay, "a")
    with pytest.raises(InvalidInputError, match=words):
        await request_of(box)
    assert ((await run.status()).state, box.env.calls["charge", "a"]) == (State.BLOCKED, 1)


async def test_it_gives_up_in_an_outage_and_a_repeat_does_the_rest(box, monkeypatch):
    await box.dispatch_many(ship, map(str, range(40)))
    box.env.faults.clear()
    control, requests = box.adapter.control, iter(range(100))

    async def go_down(run, action):
        if next(requests) >= 5:
            raise SendError("The store is out of reach.", retryable=True, status_code=503)
        await control(run, action)

    with monkeypatch.context() as patch:
        patch.setattr(box.adapter, "control", go_down)
        first = await box.retry(workflow=ship)
    assert (first.count("done"), first.has_given_up, first.left > 0) == (5, True, True)
    assert (await box.retry(workflow=ship)).count("done") == 35
    assert {box.env.calls["send", str(number)] for number in range(40)} == {2}


async def test_through_the_rest_api_a_cancel_lists_without_the_states_that_it_lacks():
    requests = []

    def answer(request):
        requests.append((request.method, request.url.path.rpartition("/instances")[2]))
        instances = {"live": "waiting", "over": "complete"}
        if request.url.path.endswith("/instances"):
            wanted = request.url.params.get("status")
            result = [{"id": id, "status": word} for id, word in instances.items() if wanted in (None, word)]
        else:
            result = {"status": "running", "steps": [], "params": {}}
        return httpx.Response(200, json={"success": True, "result": result})

    settings = {"account_id": "account", "token": "token", "base_url": "http://127.0.0.1/never-called"}
    async with AsyncClient(RestAdapter(**settings, transport=httpx.MockTransport(answer))) as client:
        assert verdicts(await client.cancel(workflow="ship")) == {"live": "done"}
        with pytest.raises(SendError, match="cannot list blocked"):  # and not a count that leaves them out
            await client.resume(workflow="ship")
    assert [path for method, path in requests if method == "PATCH"] == ["/live/status"]
