"""`@workflow(retention=...)`."""

import json
import uuid
from contextlib import closing
from datetime import UTC, datetime

import httpx
import pytest

from flarestep import (
    AsyncClient,
    Context,
    Cron,
    Debounce,
    InvalidInputError,
    NonRetryableError,
    NotFoundError,
    Registry,
    Runtime,
    cloudflare,
    pipeline,
    workflow,
)
from flarestep.client import RestAdapter
from flarestep.core.values._durations import DAY, HOUR
from flarestep.runtime import PostgresStore, RedisStore, SQLiteStore
from flarestep.testing import FakeWorkflowBinding
from tests.stores.support import Clock


async def behave(ctx: Context, how: str):
    if how == "fails":
        raise NonRetryableError("no")
    if how.startswith("says"):
        await ctx.publish(how)
    if how == "waits":
        await ctx.wait_for_event("go", timeout="1 day")


ping = workflow("ping", retention="2h")(behave)
audit = workflow("audit", retention="40 days")(behave)
noisy = workflow("noisy", dead_letter_retention="5h")(behave)
usual = workflow("usual")(behave)


async def exists(run):
    try:
        return bool(await run.status())
    except NotFoundError:
        return False


@pytest.fixture(params=["sqlite", "redis", "postgres"])
def store(request, tmp_path):
    kind = {"sqlite": SQLiteStore, "redis": RedisStore, "postgres": PostgresStore}[request.param]
    place = tmp_path / "runs.db" if kind is SQLiteStore else request.getfixturevalue(f"shared_{request.param}").url
    with closing(kind(place, namespace=uuid.uuid4().hex, clock=(clock := Clock()))) as opened:
        yield opened, clock


async def test_a_run_keeps_the_retention_that_it_ended_with_whichever_worker_prunes(store):
    store, clock = store
    async with Runtime([ping, audit, noisy, usual], store) as runtime:
        runs = {
            f"{each.name} {how}": await runtime.client.dispatch(each, how)
            for each in runtime.registry
            for how in ("ends", "fails", "waits")
        }
        await runtime.process_ready()
        for name, run in runs.items():
            if name.endswith("waits"):
                await run.cancel()  # which the store does by itself
    start, gone = clock.now, {}
    other_code = workflow("audit", retention=0)(behave)
    async with Runtime([other_code], store, retention=0, dead_letter_retention=0) as pruner:
        for hours in (1, 3, 6, 8 * 24, 31 * 24, 41 * 24):
            clock.now = start + hours * HOUR
            await pruner.tick()
            for name, run in runs.items():
                if not await exists(pruner.client.get(run.workflow, run.id)):
                    gone.setdefault(name, hours)
    by_hours = {hours: sorted(name for name in gone if gone[name] == hours) for hours in gone.values()}
    assert by_hours == {
        3: ["ping ends", "ping waits"],
        6: ["noisy fails"],
        8 * 24: ["noisy ends", "noisy waits", "usual ends", "usual waits"],
        31 * 24: ["ping fails", "usual fails"],
        41 * 24: ["audit ends", "audit fails", "audit waits"],
    }


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"retention": "soon"}, "retention"),
        ({"dead_letter_retention": -1}, "dead_letter_retention"),
        ({"retention": "1m", "debounce": Debounce("10s")}, "1 hour or more"),
    ],
)
def test_a_bad_retention_is_refused(options, words):
    with pytest.raises(InvalidInputError, match=words):
        workflow("bad", **options)(behave)
    with pytest.raises(InvalidInputError, match=words):
        pipeline("bad", **options)


# On Cloudflare.


@workflow("parent")
async def parent(ctx: Context):
    return await ctx.dispatch(ping, "ends")


class Default(cloudflare.DispatchEntrypoint):
    registry = Registry([ping, noisy, usual, parent])


@pytest.fixture
async def fake():
    async with FakeWorkflowBinding(Default.registry, env={"FLARESTEP_TOKEN": "a-token-for-the-tests"}) as binding:
        yield binding


async def test_a_worker_gives_each_instance_its_workflows_retention_however_it_is_started(fake):
    async with fake.http_client(Default) as client:
        runs = {
            "by name": await client.dispatch("ping", "ends"),
            "by the coordinator": await client.send_or_start("ping", "waits", "go", id="chat"),
            "noisy failure": await client.dispatch("noisy", "fails"),
            "failure": await client.dispatch("ping", "fails"),
            "usual": await client.dispatch("usual", "ends"),
            "child": client.get(ping, await (await fake.client.dispatch(parent)).result()),
        }
        await fake.advance("119m")
        assert all([await exists(run) for run in runs.values()])
        await fake.advance("4h")
        assert [name for name, run in runs.items() if await exists(run)] == ["failure", "usual", "child"]


def test_a_worker_with_a_retention_that_cloudflare_lacks_does_not_start():
    with pytest.raises(InvalidInputError, match='"audit" has a retention of 40 days'):

        class Workflows(cloudflare.WorkflowEntrypoint):
            registry = Registry([audit])


async def test_an_id_that_is_free_again_does_not_inherit_the_stream(fake):
    await fake.client.dispatch(ping, "says one", id="a")
    await fake.advance("121m")
    again = await fake.client.dispatch(ping, "says two", id="a")
    await fake.settle()
    assert [item.value async for item in again.stream()] == ["says two"]


async def test_cron_does_not_catch_up_on_a_run_that_cloudflare_has_forgotten():
    fired = []

    @workflow("report", retention="2h", cron=Cron("0 0 * * *", name="nightly", missed="catch-up-latest"))
    async def report(ctx: Context):
        await ctx.step("write", fired.append, 1)

    class Scheduled(cloudflare.DispatchEntrypoint):
        registry = Registry([report])

    async with FakeWorkflowBinding(Scheduled.registry) as fake:
        midnight = (fake.now() // DAY + 1) * DAY
        for hours in (0, 3, 12):
            await fake.trigger_cron(Scheduled, at=datetime.fromtimestamp((midnight + hours * HOUR) / 1000, UTC))
            await fake.settle()
    assert fired == [1]


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, None),
        ({"retention": "1m"}, {"success_retention": HOUR}),
        ({"retention": "20 days"}, {"success_retention": 20 * DAY, "error_retention": 20 * DAY}),
        ({"dead_letter_retention": "7 days"}, {"error_retention": 7 * DAY}),
        ({"retention": "40 days"}, "at most 30 days"),
    ],
)
async def test_the_rest_api_is_given_it_in_its_own_words(options, expected):
    bodies = []

    def answer(request):
        bodies.append(json.loads(request.content))
        return httpx.Response(200, json={"success": True, "result": {"id": bodies[-1]["instance_id"]}})

    settings = {"account_id": "account", "token": "token", "base_url": "http://127.0.0.1/never-called"}
    async with AsyncClient(RestAdapter("flows", **settings, transport=httpx.MockTransport(answer))) as client:
        dispatching = client.dispatch(workflow("any", **options)(behave), "ends")
        if isinstance(expected, str):
            with pytest.raises(InvalidInputError, match=expected):
                await dispatching
        else:
            await dispatching
    assert [body.get("instance_retention") for body in bodies] == ([] if isinstance(expected, str) else [expected])
