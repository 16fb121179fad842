"""A check's verdict, held against what a worker then really does with the same code."""

import asyncio
import dataclasses
import json
import logging
from types import SimpleNamespace

import pytest
from cases import journal

from flarestep import Done, Registry, Retry, State, Workflow
from flarestep.core.model._envelope import RunAddress
from flarestep.histories import _rehearsal
from flarestep.histories._fetching import take_snapshot
from flarestep.histories._rehearsal import UNKNOWN_ENV
from flarestep.histories._verdicts import check
from flarestep.testing import FakeR2Bucket
from tests.changes.deploys import NEW, OLD, load

GO_ON = [
    *("fewer-attempts", "more-attempts", "recover-removed", "run-retry-removed", "sleeps-changed"),
    *("plain-steps-edited", "lone-argument", "added-argument", "added-field", "new-prompt", "patched-fee"),
    *("patched-branches", "dropped-field", "set", "handler-undo", "leap-year"),
]
BLOCK = [
    *("renamed", "renamed-beside-wait", "unguarded-fee", "added-sleep", "renamed-sleep", "shifted", "shifted-look-up"),
    *("shifted-lambda", "shifted-partial", "shifted-map", "branch-in-front", "added-approval", "typo-before"),
    *("typo-after", "typo-in-race", "renamed-error", "renamed-field"),
]


async def snapshot_of(sandbox, run):
    return await take_snapshot(sandbox.adapter, RunAddress(run.workflow, run.id), None)


@pytest.mark.parametrize("name", GO_ON + BLOCK)
async def test_the_verdict_is_the_workers(async_sandbox, tmp_path, name):
    sandbox, sandbox.env.JOURNAL = async_sandbox, FakeR2Bucket()
    sandbox.register(old := load(OLD, tmp_path))
    run = await sandbox.dispatch(name)
    await sandbox.advance("1m")
    snapshot, done = await snapshot_of(sandbox, run), await journal.read(sandbox.env, run.id)
    assert (await check(snapshot, old, UNKNOWN_ENV)).outcome == "continues"
    verdict = await check(snapshot, new := load(NEW, tmp_path), sandbox.env)
    assert await journal.read(sandbox.env, run.id) == done
    assert verdict.outcome == ("blocks" if name in BLOCK else "continues"), verdict

    sandbox.register(new)
    await run.send_event("go")
    await sandbox.advance("1m")
    assert [(hold.step, hold.state, hold.reason) for hold in (await run.status()).holds] == (
        [(verdict.hold.step, verdict.hold.state, verdict.hold.reason)] if name in BLOCK else []
    )
    if name in BLOCK:
        blocked = await snapshot_of(sandbox, run)
        assert (await check(blocked, new, sandbox.env)).outcome == "blocks"
        assert (await check(blocked, old, sandbox.env)).outcome == "heals"


def pay(*_) -> str:
    return "receipt"


def never(*_) -> str:
    pytest.fail("a body was called")


def charge(ctx, *args, name="charge", fn=pay):
    return ctx.step(name, fn, *args, side_effect=True)


def rest(ctx):
    return ctx.wait_for_event("go", timeout="1h")


async def checkout(ctx):
    await charge(ctx, 500)
    await rest(ctx)


@pytest.fixture
def verdict_of(async_sandbox):
    async def verdict(new, old=checkout, *, env=UNKNOWN_ENV, events=(), edit=lambda snapshot: snapshot):
        run = await async_sandbox.dispatch(Workflow("flow", old))
        for event in events:
            await run.send_event("go", event)
        return await check(edit(await snapshot_of(async_sandbox, run)), Registry([Workflow("flow", new)]), env)

    return verdict


async def test_a_changed_argument_blocks_if_its_name_is_about_to_be_repeated(verdict_of):
    def billing(cents, wait):
        async def flow(ctx):
            while True:
                await charge(ctx, cents)
                await wait(ctx)
                await ctx.step("look", never)

        return flow

    for wait in (rest, lambda ctx: ctx.sleep("month", "30 days")):
        verdict = await verdict_of(billing(600, wait), billing(500, wait))
        assert (verdict.outcome, verdict.hold.state, verdict.hold.step) == ("blocks", "arguments", "charge")
        assert (await verdict_of(billing(500, wait), billing(500, wait))).outcome == "continues"


async def test_it_follows_a_run_past_an_event_that_it_can_only_pass_on(verdict_of):
    async def new(ctx):
        await charge(ctx, 500)
        order = await rest(ctx)
        await ctx.step("ship", never, order.lines[0]["sku"], order.cents * 2)
        return amuont  # noqa: F821

    verdict = await verdict_of(new)
    assert verdict.outcome == "blocks"
    assert verdict.reason.startswith("NameError: name 'amuont'")


async def test_it_follows_a_run_quietly_past_the_open_wait_of_a_race_that_is_over(verdict_of, caplog):
    async def old(ctx):
        await ctx.race("first", {"event": rest, "step": lambda inner: inner.step("look", pay)})
        await ctx.sleep("day", "1 day")

    async def new(ctx):
        await old(ctx)
        return amuont  # noqa: F821

    assert (await verdict_of(new, old)).reason.startswith("NameError: name 'amuont'")
    assert [record.message for record in caplog.records if record.name == "asyncio"] == []


@pytest.mark.parametrize(
    "use", [bool, json.dumps, len, ",".join, int, "{}".format, list, lambda x: x == 1, lambda x: x]
)
async def test_what_the_code_does_with_an_event_to_come_is_no_finding(verdict_of, use):
    async def new(ctx) -> int:
        await charge(ctx, 500)
        use(event := await rest(ctx))
        await ctx.sleep("cooling", event)
        return event

    assert (await verdict_of(new)).outcome == "continues"


@pytest.mark.parametrize(
    "decides",
    [bool, lambda x: x is None, lambda x: x is not None, lambda x: isinstance(x, dict), lambda x: x.score > 3],
)
async def test_a_run_whose_course_rests_on_a_new_step_is_not_cleared(verdict_of, decides):
    async def new(ctx):
        if decides(await ctx.step("new", never)):
            await charge(ctx, 1, name="fee")
        await checkout(ctx)

    verdict = await verdict_of(new)
    assert verdict.outcome == "unchecked"
    assert '"new"' in verdict.reason


async def test_a_new_steps_result_as_an_argument_of_a_recorded_effect_is_not_cleared(verdict_of):
    async def old(ctx):
        await charge(ctx, "ann")
        await charge(ctx, "bob")
        await rest(ctx)

    async def new(ctx):
        await charge(ctx, await ctx.step("who", never))
        await charge(ctx, "bob")
        await rest(ctx)

    assert (await verdict_of(new, old)).outcome == "unchecked"


async def test_a_new_step_does_not_hide_a_change_behind_it(verdict_of):
    async def new(ctx):
        await ctx.step("new", never)
        await charge(ctx, 500, name="payment")
        await rest(ctx)

    assert (await verdict_of(new)).hold.step == "payment"


async def test_no_body_recover_undo_or_child_is_started(async_sandbox, caplog):
    def flow(body):
        async def doubted(ctx):
            ctx.logger.warning("began")
            await ctx.step("book", pay, undo=never)
            await ctx.step("charge", body, side_effect=True, recover=never, undo=never, claim_ttl="1h")
            await ctx.wait_until("paid", never, every="1m", timeout="1h")
            await ctx.dispatch("other")
            await ctx.call("other")
            raise ValueError

        return Workflow("flow", doubted)

    def lose_reply() -> str:
        raise ConnectionError

    lose_reply.__qualname__ = never.__qualname__  # an effect in doubt blocks under another function
    snapshot = await snapshot_of(async_sandbox, await async_sandbox.dispatch(flow(lose_reply)))
    caplog.clear()
    with caplog.at_level(logging.DEBUG, "flarestep"):
        assert (await check(snapshot, Registry([flow(never)]), None)).outcome == "continues"
    assert caplog.messages == []
    assert len((await async_sandbox.page()).runs) == 1


async def test_a_run_that_waits_for_an_operator_is_no_finding_and_the_answer_is_followed(async_sandbox):
    def lose_reply() -> str:
        raise ConnectionError

    async def flow(ctx):
        await ctx.step("charge", lose_reply, side_effect=True, claim_ttl=0, retry=Retry(initial=0))
        await rest(ctx)

    run = await async_sandbox.dispatch(workflow := Workflow("flow", flow))
    assert (await run.status()).state is State.BLOCKED
    assert (await check(await snapshot_of(async_sandbox, run), Registry([workflow]), None)).outcome == "continues"
    await run.resolve("charge", Done("receipt"))
    assert (await check(await snapshot_of(async_sandbox, run), Registry([workflow]), None)).outcome == "continues"


async def test_the_environment_may_be_passed_on_and_has_to_be_given_for_a_decision(verdict_of):
    async def passes(ctx):
        await charge(ctx, 500, ctx.env.STRIPE_KEY)
        await rest(ctx)

    async def decides(ctx):
        await charge(ctx, 500, name="payment" if ctx.env.NEW_NAMES else "charge")
        await rest(ctx)

    async def calls(ctx):
        await charge(ctx, 500, fn=ctx.env.provider.charge)

    assert (await verdict_of(passes)).outcome == "continues"
    for flow in (decides, calls):
        assert (await verdict_of(flow))[1:4:2] == ("unchecked", "Pass --env MODULE:NAME.")
    assert (await verdict_of(decides, env=SimpleNamespace(NEW_NAMES=True))).outcome == "blocks"
    assert (await verdict_of(decides, env=SimpleNamespace(NEW_NAMES=False))).outcome == "continues"


def with_steps(**changes):
    def edit(snapshot):
        steps = [dataclasses.replace(step, **changes) for step in snapshot.history.steps]
        return snapshot._replace(history=dataclasses.replace(snapshot.history, steps=steps))

    return edit


@pytest.mark.parametrize(
    ("edit", "words"),
    [
        (with_steps(record=None), "lacks the stored result"),
        (with_steps(output_json=None), "has taken an event"),
        (lambda s: s._replace(history=dataclasses.replace(s.history, complete=False)), "left steps out"),
        (lambda s: s._replace(history=dataclasses.replace(s.history, envelope=None)), "what was dispatched"),
    ],
)
async def test_a_history_with_a_gap_is_not_cleared(verdict_of, edit, words):
    async def flow(ctx):
        await checkout(ctx)
        await rest(ctx)

    verdict = await verdict_of(flow, flow, events=[1], edit=edit)
    assert verdict.outcome == "unchecked"
    assert words in verdict.reason


async def test_code_that_waits_outside_a_step_is_given_up_on(verdict_of, monkeypatch):
    async def new(ctx):
        await asyncio.sleep(3600)

    monkeypatch.setattr(_rehearsal, "PATIENCE_SECONDS", 0.01)
    assert (await verdict_of(new)).outcome == "unchecked"


async def test_a_run_that_has_not_started_fails_on_a_payload_that_no_longer_fits(async_sandbox):
    async def takes_a_number(ctx, cents: int):
        pass

    snapshot = await snapshot_of(async_sandbox, await async_sandbox.dispatch("flow", "five"))
    verdict = await check(snapshot, Registry([Workflow("flow", takes_a_number)]), None)
    assert verdict.outcome == "fails"
    assert (await check(snapshot, Registry([]), None)).outcome == "unserved"
