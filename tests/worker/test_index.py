"""The coordinator's index on the fake binding: what it costs, outages, mending and expiry."""

import asyncio
import re
from pathlib import Path

import pytest

from flarestep import Context, Cron, Registry, Retry, SendError, State, cloudflare, workflow
from flarestep.cloudflare._cpython import PlatformError
from flarestep.testing import FakeWorkflowBinding
from flarestep.testing.fake._coordinator import FakeObject
from tests.virtual_time import virtual_time

PAGE = (Path(__file__).parents[2] / "docs/finding-runs.md").read_text()
COSTS = [int(requests) for requests in re.findall(r"(?m)^\| .+ \| (\d+) \|$", PAGE)]
TOKEN = "a-token-for-the-index"


async def take_a_while() -> None:
    for _ in range(30):
        await asyncio.sleep(0)


@workflow("waits")
async def waits(ctx: Context, times: int) -> int:
    for _ in range(3):
        await ctx.step("plain", take_a_while)
    for _ in range(times):
        await ctx.wait_for_event("go", timeout="300d")
        await ctx.step("after", take_a_while)
    return times


@workflow("buggy")
async def buggy(ctx: Context, naps: int) -> None:
    await ctx.step("plain", int)
    for _ in range(naps):
        await ctx.sleep("nap", "1s")
    raise KeyError("card 4242")


async def ship() -> None:
    if not FAULTS:
        return
    raise ValueError(FAULTS[0])


FAULTS = []


@workflow("brief", retention="2h")
async def brief(ctx: Context) -> None:
    await ctx.step("ship", ship, retry=Retry(attempts=1))


@workflow("report", cron=Cron("0 * * * *", name="hourly", missed="catch-up-latest", tags={"team": "books"}))
async def report(ctx: Context) -> None:
    await ctx.call(waits, 0)


REGISTRY = Registry([waits, buggy, brief, report])


class Default(cloudflare.DispatchEntrypoint):
    registry = REGISTRY


@pytest.fixture
async def fake():
    async with FakeWorkflowBinding(REGISTRY, env={"FLARESTEP_TOKEN": TOKEN}) as binding:
        yield binding


@pytest.fixture
def outage(monkeypatch):
    async def fail(*_):
        raise PlatformError("Error", "Durable Object is overloaded.")

    monkeypatch.setattr(FakeObject, "index", fail)
    return monkeypatch.undo


async def states(fake, **where):
    await fake.settle()
    return [run.state async for run in fake.client.runs(**where)]


async def instance_of(fake, run):
    return await fake.get((await run.status()).instance_id)


def shards(fake):
    return [each for each in fake.env.COORDINATOR.objects.values() if each.is_index]


async def test_it_costs_what_the_docs_say_and_no_step(fake):
    async def cost(action):
        before = fake.index_requests()
        result = await action
        await fake.settle()
        return fake.index_requests() - before, result

    with fake.at_capacity():
        dispatch, plain = await cost(fake.client.dispatch(waits, 0))
        assert await states(fake) == [State.QUEUED]
    whole, _ = await cost(plain.result())
    run = await fake.client.dispatch(waits, 3)
    await fake.settle()
    wait, _ = await cost(run.send_event("go"))
    control, _ = await cost(run.resume())
    searches = [(await cost(each))[0] for each in (fake.client.page(), fake.client.counts(), fake.client.overview())]
    assert [dispatch, whole, wait, control, *set(searches)] == COSTS
    assert (fake.billed_steps(plain), fake.coordinator_requests()) == (3, 0)


async def test_a_long_run_spares_its_requests_and_still_reports_a_block(fake):
    run = await fake.client.dispatch(buggy, 200)
    await fake.advance("4m")
    assert fake.index_requests() < 120
    assert [(each.id, each.cause) async for each in fake.client.runs(state="blocked")] == [(run.id, "bug (KeyError)")]


async def test_runs_go_on_through_an_outage_and_the_index_catches_up(fake, outage, caplog):
    done, blocked = await fake.client.dispatch(waits, 0), await fake.client.dispatch(buggy, 0)
    assert (await done.result(), fake.billed_steps(done)) == (0, 3)
    assert "The index of runs is out of reach" in caplog.text
    with pytest.raises(SendError, match="The coordinator failed"):
        await fake.client.page()
    outage()
    await fake.advance("2m")
    assert await states(fake, key=blocked.id) == [State.BLOCKED]


async def test_an_index_that_never_answers_holds_up_no_dispatch_and_no_run(fake, monkeypatch):
    monkeypatch.setattr(FakeObject, "index", lambda *_: asyncio.Event().wait())
    with virtual_time():
        run = await fake.client.dispatch(waits, 1)
        await run.send_event("go")
        assert (await run.result(timeout=30), fake.billed_steps(run)) == (1, 5)
        await asyncio.sleep(3)  # the last report is given up too


async def test_a_row_outlasts_a_look_that_fails(fake, monkeypatch):
    async def fail(*_):
        raise PlatformError("Error", "Network connection lost.")

    await fake.client.dispatch(waits, 1)
    await fake.settle()
    with monkeypatch.context() as patch:
        patch.setattr(FakeWorkflowBinding, "get", fail)
        await fake.advance("2m")
    assert await states(fake) == [State.WAITING]


async def test_a_lost_ending_is_found_by_looking(fake, monkeypatch):
    run = await fake.client.dispatch(waits, 1)
    assert await states(fake) == [State.WAITING]
    with monkeypatch.context() as patch:
        patch.setattr(FakeObject, "index", lambda *_: _lost())
        await run.send_event("go")
        await run.result()
    assert await states(fake) == [State.WAITING]
    await fake.advance("2m")
    assert await states(fake) == [State.COMPLETE]
    assert sum(bar.complete for bar in (await fake.client.overview()).endings) == 1


async def _lost():
    return "null"


async def test_a_terminate_that_the_run_never_hears_of_is_mended_once_it_is_listed(fake, monkeypatch):
    run = await fake.client.dispatch(waits, 1)
    for duration in ("40d", "2m"):
        await fake.advance(duration)
    with monkeypatch.context() as patch:
        patch.setattr(FakeObject, "index", lambda *_: _lost())
        await (await instance_of(fake, run)).terminate()
        await fake.settle()
    assert await states(fake) == [State.WAITING]
    await fake.advance("5s")
    assert await states(fake) == [State.CANCELLED]


async def test_a_retried_run_leaves_the_dead_letters(fake):
    FAULTS[:] = ["card 4242"]
    run = await fake.client.dispatch(brief)
    assert await states(fake, cause="ValueError in ship") == [State.FAILED]
    FAULTS.clear()
    await run.retry()
    await run.result()
    assert (await states(fake), await states(fake, state="failed")) == ([State.COMPLETE], [])
    overview = await fake.client.overview()
    assert (overview.counts.by_state, overview.causes) == ({State.COMPLETE: 1}, [])
    assert [sum(getattr(bar, name) for bar in overview.endings) for name in ("failed", "complete")] == [1, 1]


async def test_it_holds_no_message(fake):
    await fake.client.dispatch(buggy, 0, metadata={"card": "4242"})
    assert await states(fake) == [State.BLOCKED]
    dumps = [line for each in shards(fake) if each.storage._database for line in each.storage._database.iterdump()]
    assert any("KeyError" in line for line in dumps)
    assert not any("card" in line for line in dumps)


async def test_rows_go_with_their_runs_and_an_empty_shard_erases_itself(fake):
    await fake.client.dispatch(waits, 0, tags={"a": "1"})
    await fake.client.dispatch(brief)
    await fake.advance("3h")
    assert list((await fake.client.counts()).by_workflow) == ["waits"]
    await fake.advance("3d")
    assert ((await fake.client.counts()).total, await states(fake, tags={"a": "1"})) == (0, [])
    await fake.advance("2d")
    assert not any(each.storage.sql.exec("SELECT 1 FROM sqlite_master") for each in shards(fake))


async def test_an_id_that_is_used_again_has_its_new_tags():
    async with FakeWorkflowBinding(REGISTRY, retention="1h") as fake:
        await fake.client.dispatch(waits, 0, id="again", tags={"time": "first"})
        await fake.advance("2h")
        await fake.client.dispatch(waits, 1, id="again", tags={"time": "second"})
        assert [await states(fake, tags={"time": time}) for time in ("first", "second")] == [[], [State.WAITING]]
        assert (await fake.client.counts()).by_state == {State.WAITING: 1}


async def test_a_schedule_has_its_runs_and_its_bookmark_is_none(fake):
    for hour in "789":
        await fake.trigger_cron(Default, at=f"2100-01-01T0{hour}:00:00Z")
    assert await states(fake, workflow=report) == await states(fake, schedule="hourly") == [State.COMPLETE] * 3
    assert (await fake.client.counts(tags={"team": "books"})).total == 6


async def test_a_run_that_was_created_by_hand_is_listed(fake):
    await fake.create({"id": "by-hand", "params": {"name": "waits", "payload": 1, "tags": {"via": "dashboard"}}})
    assert await states(fake, key="by-hand", tags={"via": "dashboard"}) == [State.WAITING]


class Unindexed(cloudflare.WorkflowEntrypoint):
    registry = REGISTRY
    indexes_runs = False


@pytest.mark.parametrize(("entrypoint", "coordinator"), [(REGISTRY, False), (Unindexed, True)])
async def test_without_an_index_nothing_is_spent_and_a_search_is_refused(entrypoint, coordinator):
    async with FakeWorkflowBinding(entrypoint, coordinator=coordinator) as fake:
        await (await fake.client.dispatch(waits, 0, tags={"a": "1"})).result()
        for search in (fake.client.page, fake.client.counts, fake.client.overview):
            with pytest.raises(SendError, match="keeps no index") as refusal:
                await search()
            assert refusal.value.status_code == 501
        assert fake.index_requests() == 0
