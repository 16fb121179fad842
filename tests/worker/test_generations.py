"""Generations on the fake binding: what they cost, crashes around a handover, and what REST makes of them."""

import asyncio
import re
from pathlib import Path

import pytest

from flarestep import AsyncClient, Context, Registry, SendError, State, StepBlockedError, workflow
from flarestep.client.cloudflare._marks import SUPERSEDED, generation_id
from flarestep.cloudflare._asking import DurableCoordinator
from flarestep.cloudflare.generations._requests import Cancel, Close
from flarestep.core.model._envelope import RunAddress
from flarestep.core.ports import Event
from flarestep.core.sharing._cell import Cell, Request
from flarestep.core.values._json import dumps
from flarestep.testing import FakeWorkflowBinding
from tests.client.loopback import QUICK, TOKEN, Loopback
from tests.client.rest_translator import success
from tests.client.test_rest import THEN, URL, instance

PAGE = (Path(__file__).parents[2] / "docs/long-runs.md").read_text()
COSTS = {row: (int(steps), int(asks)) for row, steps, asks in re.findall(r"(?m)^\| (.+) \| (\d+) \| (\d+) \|$", PAGE)}
CONTINUING = "`continue_as_new`, in a workflow that waits for one event type"


@workflow("chat")
async def chat(ctx: Context, heard: list[str]) -> list[str]:
    while (message := await ctx.wait_for_event("message", str, timeout="30d")) != "bye":
        heard.append(message)
        if message.startswith("new"):
            await ctx.continue_as_new(heard)
    return heard


@workflow("plain")
async def plain(ctx: Context) -> str:
    return await ctx.wait_for_event("message", str, timeout="30d")


@workflow("counting")
async def counting(ctx: Context, reads: bool) -> None:
    for number in range(7):
        if reads and ctx.should_continue_as_new:
            assert number == 6
        await ctx.step("one", lambda: 1)


REGISTRY = Registry([chat, plain, counting])


@pytest.fixture
async def fake():
    async with FakeWorkflowBinding(REGISTRY, max_steps=8) as binding:
        yield binding


async def test_each_feature_costs_what_the_docs_say(fake):
    client, counted = fake.client, {}
    run = client.get(chat, "c")

    async def count(row, action, *, own_steps=0, started=True):
        """`own_steps` are the workflow's own waits."""
        before = fake.billed_steps(run) if started else 0, fake.coordinator_requests()
        await action
        await fake.settle()
        counted[row] = fake.billed_steps(run) - before[0] - own_steps, fake.coordinator_requests() - before[1]

    await count("`dispatch` with an id", client.dispatch(chat, [], id="c"), own_steps=1, started=False)
    await count("An event, sent and then taken", run.send_event("message", "a"), own_steps=1)
    await count("again", client.send_or_start(chat, [], "message", "b", id="c"), own_steps=1)
    await count(CONTINUING, run.send_event("message", "new"), own_steps=1)
    await count("`status()` or `history()` of a live run", run.status())
    await count("`pause()` or `resume()`", run.resume())
    await count("Returning", run.send_event("message", "bye"))
    await count("`status()` or `history()` of a finished run", run.status())
    await client.send_or_start(chat, [], "message", "c", id="c")
    await fake.settle()
    await count("`cancel()`", run.cancel())
    event = counted.pop("again")
    assert event == counted["An event, sent and then taken"]
    for row in (CONTINUING, "Returning"):
        counted[row] = counted[row][0], counted[row][1] - event[1]

    before, runs = fake.coordinator_requests(), [await client.dispatch(counting, reads) for reads in (True, False)]
    await asyncio.gather(*(each.result() for each in runs))
    steps = fake.billed_steps(runs[0]) - fake.billed_steps(runs[1])
    counted["`should_continue_as_new`, when it first is true"] = steps, fake.coordinator_requests() - before
    assert counted == COSTS


async def test_a_run_that_uses_none_of_it_asks_the_coordinator_nothing(fake):
    runs = [await fake.client.dispatch(plain, id=name) for name in "ab"]
    await fake.settle()
    await runs[0].send_event("message", "hello")
    await runs[1].cancel()
    assert (await runs[0].result(), (await runs[1].status()).state) == ("hello", State.CANCELLED)
    assert (fake.billed_steps(runs[0]), fake.coordinator_requests()) == (1, 0)
    with pytest.raises(SendError, match="was dispatched, and its workflow never continues"):
        await fake.client.send_or_start(plain, None, "message", "again", id="a")


async def test_no_message_is_lost_or_repeated_wherever_everything_crashes():
    messages = ["a", "new 1", "new 2", "b"]
    for turns in range(0, 600, 7):
        async with FakeWorkflowBinding(REGISTRY) as fake:

            async def talk(fake=fake):
                for message in (*messages, "bye"):
                    await fake.client.send_or_start(chat, [], "message", message, id="c", event_id=message)

            talking = asyncio.create_task(talk())
            for _ in range(turns):
                await asyncio.sleep(0)
            await fake.crash()
            await talking
            assert await fake.client.get(chat, "c").result(timeout=10) == messages, turns


async def test_an_instance_that_has_handed_its_run_on_runs_no_new_code(fake, monkeypatch):
    ask, seen = DurableCoordinator.ask, []

    async def lose_the_reply(self, key, request, **options):
        reply = await ask(self, key, request, **options)
        return await asyncio.Future() if isinstance(request, Close) else reply

    @workflow("chat")
    async def changed(ctx: Context, heard: list[str]) -> None:
        seen.append(heard)
        await ctx.wait_for_event("message", str, timeout="30d")
        await ctx.continue_as_new(heard)

    monkeypatch.setattr(DurableCoordinator, "ask", lose_the_reply)
    await fake.client.send_or_start(chat, [], "message", "new", id="c")
    await fake.settle()
    await fake.deploy(Registry([changed]))
    await fake.settle()
    assert seen == [["new"]]


async def test_a_cancel_that_meets_the_handover_stops_the_run(fake, monkeypatch):
    ask, run = DurableCoordinator.ask, fake.client.get(chat, "c")

    async def cancel_first(self, key, request, **options):
        if isinstance(request, Close):
            await ask(self, key, Cancel(request.run))  # and its sender dies before it has terminated the instance
        return await ask(self, key, request, **options)

    monkeypatch.setattr(DurableCoordinator, "ask", cancel_first)
    await fake.client.send_or_start(chat, [], "message", "new", id="c")
    await fake.advance("2m")
    assert ((await run.status()).state, (await run.history()).envelope.payload) == (State.CANCELLED, [])


async def test_the_id_works_and_stays_taken_after_cloudflare_has_forgotten_the_first_generation(fake):
    run = await fake.client.send_or_start(chat, [], "message", "new", id="c")
    await fake.advance("10d")
    assert not (await fake.client.dispatch(chat, ["other"], id="c")).created
    await run.send_event("message", "bye")
    assert await run.result() == ["new"]
    await fake.advance("10d")
    assert (await fake.client.dispatch(chat, ["other"], id="c")).created


async def test_a_generation_remembers_the_last_thousand_ids():
    async with FakeWorkflowBinding(REGISTRY) as fake:
        messages = [f"new {number}" if number % 167 == 166 else str(number) for number in range(1002)]
        for message in messages:
            run = await fake.client.send_or_start(chat, [], "message", message, id="c", event_id=message)
        await fake.settle()
        for message in ("1", "2", "1000", "bye"):
            await run.send_event("message", message, id=message)
        assert await run.result(timeout=30) == [*messages, "1"]


async def test_without_a_coordinator_continuing_blocks_and_send_or_start_is_refused():
    async with FakeWorkflowBinding(REGISTRY, coordinator=False) as fake:
        run = await fake.client.dispatch(chat, [])
        await run.send_event("message", "new")
        with pytest.raises(StepBlockedError, match="continue_as_new needs a coordinator"):
            await run.result()
        with pytest.raises(SendError, match="send_or_start needs a coordinator"):
            await fake.client.send_or_start(chat, [], "message", "a", id="c")


async def test_rest_does_not_take_an_earlier_generation_for_the_run():
    rows = [(generation_id("c", 2), "running"), ("wf_first", "complete"), ("wf_other", "complete")]

    def answer(seen):
        if seen.path.endswith("/instances"):
            times = {"created_on": THEN, "modified_on": THEN}
            wanted = [row for row in rows if seen.query.get("status") in (None, row[1])]
            return success([{"id": id, "status": status, **times} for id, status in wanted])
        return instance("complete", output=dumps(SUPERSEDED) if "wf_first" in seen.path else "1")

    with Loopback(answer) as api:
        async with AsyncClient(URL, token=TOKEN, base_url=api.url, retry=QUICK) as client:
            run = client.get("chat", "wf_first")
            for request in (run.status, run.result, run.history, run.cancel, run.restart):
                with pytest.raises(SendError, match="later generation"):
                    await request()
            with pytest.raises(SendError, match="REST API cannot reach"):
                await client.send_or_start("chat", [], "message", id="c")
            assert [status.instance_id for status in (await client.page()).runs] == [rows[0][0], "wf_other"]
        async with AsyncClient(URL, token=TOKEN, base_url=api.url, retry=QUICK) as client:
            assert [status.instance_id for status in (await client.page(state="complete")).runs] == ["wf_other"]


class Follow(Request[bool], kind="test.follow-generations"):
    """What a limit does for its holder: it sends it a word, and watches for its end."""

    run: RunAddress
    action: str

    def decide(self, cell: Cell) -> bool:
        if self.action == "watch":
            cell.watch(self.run, Follow(self.run, "ended"))
            cell.send(self.run, "@word", Event("1", "null"))
        elif self.action == "ended":
            cell.state["ended"] = True
        return bool(cell.state)


async def test_another_cell_reaches_the_current_generation_and_sees_only_the_last_one_end(fake):
    run = await fake.client.send_or_start(chat, [], "message", "new", id="c")
    await fake.settle()
    address, ask = run._address, fake.client.adapter.coordinator.ask
    await ask("follower", Follow(address, "watch"))
    await fake.advance("2m")
    first, second = fake._instances.values()
    assert (any(first.events.values()), any(second.events.values())) == (False, True)
    assert not await ask("follower", Follow(address, "read"))
    await run.send_event("message", "bye")
    await fake.advance("2m")
    assert await ask("follower", Follow(address, "read"))
