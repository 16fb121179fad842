"""Streams through deploys, crashes, generations and outages, and what they cost."""

import asyncio
from collections import Counter

import pytest

from flarestep import (
    NonRetryableError,
    Registry,
    RunFailedError,
    SendError,
    State,
    cloudflare,
    current_step,
    workflow,
)
from flarestep.cli.project._features import SHARED_FEATURES, first_use
from flarestep.cloudflare._asking import DurableCoordinator
from flarestep.core.model._envelope import RunAddress
from flarestep.core.sharing._stream import Read
from flarestep.core.values._names import to_instance_id
from flarestep.histories._fetching import take_snapshot
from flarestep.histories._rehearsal import UNKNOWN_ENV, Rehearsal
from flarestep.runtime._coordinator import StoreCoordinator
from flarestep.testing import FakeWorkflowBinding


def values(run):
    return [item.value for item in run.stream()]


async def tokens() -> None:
    for number in range(100):
        await current_step().publish(number)


@workflow("job")
async def job(ctx):
    await ctx.publish("begun")
    await ctx.step("charge", lambda: 1, side_effect=True, returns=int)
    await ctx.publish("charged")
    await ctx.sleep("rest", "30 days")
    await ctx.publish("done")


def test_reading_moves_the_virtual_clock(sandbox):
    began = sandbox.now()
    assert values(sandbox.dispatch(job)) == ["begun", "charged", "done"]
    assert (sandbox.now() - began).days == 30


def test_a_deploy_may_add_remove_and_move_items(sandbox):
    @workflow("job")
    async def changed(ctx):
        await ctx.publish("new, and passed")
        await ctx.step("charge", lambda: 1, side_effect=True, returns=int)
        await ctx.sleep("rest", "30 days")
        await ctx.publish("charged")
        await ctx.publish("new")

    run = sandbox.dispatch(job)
    sandbox.register(changed)
    assert values(run) == ["begun", "charged", "new"]
    assert run.status().state is State.COMPLETE


async def test_a_crash_after_any_step_repeats_and_drops_nothing(async_sandbox, monkeypatch, tmp_path):
    log, ask = tmp_path / "streams", StoreCoordinator.ask  # a variable would be put back after each trial

    async def watched(self, key, request, **options):
        reply = await ask(self, key, request, **options)
        with log.open("a") as file:
            print("".join(text[-2] for _, text in await ask(self, key, Read(0))), file=file)
        return reply

    @workflow("plain")
    async def plain(ctx):
        for _ in range(2):
            await ctx.publish(1)
            await ctx.step("work", lambda: 1)
        await ctx.publish(2)

    monkeypatch.setattr(StoreCoordinator, "ask", watched)
    report = await async_sandbox.crash_everywhere(plain)
    seen = Counter(log.read_text().split())
    assert seen.keys() == {"1", "11", "112"}
    assert seen["112"] > len(report.crashes) > 0


def test_each_generation_publishes_to_the_one_stream(sandbox):
    @workflow("chat")
    async def chat(ctx, turns: int):
        await ctx.publish("turn")
        await ctx.sleep("think", "1h")
        if turns:
            await ctx.continue_as_new(turns - 1)

    assert values(sandbox.dispatch(chat, 3)) == ["turn"] * 4


def test_a_retry_repeats_nothing_and_an_undo_is_heard(sandbox):
    outcomes = [NonRetryableError("no")]

    def flaky():
        if outcomes:
            raise outcomes.pop()

    async def undo(_):
        await current_step().publish("undone")

    @workflow("retried")
    async def retried(ctx):
        await ctx.publish("before")
        await ctx.step("flaky", flaky)
        await ctx.publish("after")
        await ctx.step("book", lambda: 1, undo=undo)
        raise NonRetryableError("full")

    run = sandbox.dispatch(retried)
    assert values(run) == ["before"]
    run.retry()
    assert values(run) == ["before", "after", "undone"]


def test_an_item_that_is_too_large_is_refused(sandbox):
    @workflow("large")
    async def large(ctx):
        await ctx.publish("x" * 70_000)

    with pytest.raises(RunFailedError, match="the limit is 65,536"):
        sandbox.run(large)


async def test_checking_a_run_against_new_code_publishes_nothing(async_sandbox):
    run = await async_sandbox.dispatch(job)
    address = RunAddress("job", to_instance_id("job", run.id))
    snapshot = await take_snapshot(async_sandbox._driver.client.adapter, address, None)
    async with Rehearsal(snapshot, Registry([job]), UNKNOWN_ENV, lambda _: None) as rehearsal:
        assert not any(await rehearsal.rest())


@workflow("talk")
async def talk(ctx):
    await ctx.publish("begun")
    await ctx.step("talk", tokens)


@workflow("silent")
async def silent(ctx):
    await ctx.step("work", lambda: 1)


@workflow("effect")
async def effect(ctx):
    await ctx.step("talk", tokens, side_effect=True, timeout="1s")


class Workflows(cloudflare.WorkflowEntrypoint):
    registry = Registry([talk, silent, effect, job])


@pytest.mark.parametrize(("code", "appends", "reads", "items"), [(silent, 0, 2, 0), (talk, 3, 3, 101)])
async def test_billed_steps_and_requests(monkeypatch, code, appends, reads, items):
    requests, ask = Counter(), DurableCoordinator.ask

    async def counted(self, key, request, **options):
        requests[request.kind] += key.startswith("stream/")
        return await ask(self, key, request, **options)

    monkeypatch.setattr(DurableCoordinator, "ask", counted)
    async with FakeWorkflowBinding(Workflows) as binding:
        run = await binding.client.dispatch(code)
        await run.result()
        assert len([item async for item in run.stream()]) == items
        assert (requests["stream.append"], requests["stream.read"], binding.billed_steps(run)) == (appends, reads, 1)


async def test_a_side_effect_ends_while_its_stream_is_out_of_reach(monkeypatch):
    is_back, ask = asyncio.Event(), DurableCoordinator.ask

    async def cut_off(self, key, request, **options):
        if request.kind == "stream.append":
            await is_back.wait()
        return await ask(self, key, request, **options)

    monkeypatch.setattr(DurableCoordinator, "ask", cut_off)
    async with FakeWorkflowBinding(Workflows) as binding, asyncio.timeout(30):
        run = await binding.client.dispatch(effect)
        while not any(step.name == "talk" and step.output_json for step in (await run.history()).steps):
            await asyncio.sleep(0.01)
        is_back.set()
        assert [item.value async for item in run.stream()] == list(range(100))


async def test_on_cloudflare_a_stream_outlasts_a_long_sleep_and_expires_after_the_end():
    async with FakeWorkflowBinding(Workflows) as binding:
        run = await binding.client.dispatch(job)
        await binding.advance("30 days")
        await binding.advance("1h")
        assert [item.value async for item in run.stream()] == ["begun", "charged", "done"]
        await binding.advance("2 days")
        assert [item async for item in run.stream()] == []


async def test_a_reader_goes_on_after_an_outage(monkeypatch):
    reads, ask = [], DurableCoordinator.ask

    async def flaky(self, key, request, **options):
        reads.append(request)
        if len(reads) == 2:
            raise SendError("The connection dropped.", retryable=True)
        return await ask(self, key, request, **options)

    async with FakeWorkflowBinding(Workflows) as binding:
        run = await binding.client.dispatch(talk)
        await run.result()
        monkeypatch.setattr(DurableCoordinator, "ask", flaky)
        assert [item.value async for item in run.stream()] == ["begun", *range(100)]
        assert len(reads) > 2


@pytest.mark.parametrize(
    "source",
    [
        "@workflow('a')\nasync def a(ctx):\n    await ctx.publish(1)",
        "async def a():\n    step = current_step()\n    await step.publish(1)",
    ],
)
def test_check_finds_publishing_without_annotations(tmp_path, source):
    (tmp_path / "app.py").write_text(f"from flarestep import current_step, workflow\n{source}")
    assert first_use(tmp_path, SHARED_FEATURES).startswith("publish")
