"""A stream from the command, from `serve`, over REST and after pruning."""

import asyncio

import httpx
import pytest

from flarestep import AsyncClient, Registry, Runtime, SendError, current_step, workflow
from flarestep.runtime._rows import Retention
from flarestep.web import create_app

TOKEN = "a-token-of-some-length"
TEXT = "[red]\x1b[2J\n\nevent: end"


def in_thread():
    asyncio.run(current_step().publish("token"))


@workflow("job")
async def job(ctx):
    await ctx.step("talk", in_thread)
    await ctx.publish(TEXT)


async def run_job(url, **options):
    runtime = Runtime(Registry([job]), url, **options)
    serving = asyncio.create_task(runtime.serve())
    try:
        run = await runtime.client.dispatch(job, id="one")
        return [item.value async for item in run.stream()]
    finally:
        serving.cancel()
        await asyncio.wait([serving])
        await runtime.aclose()


def test_watch_prints_items_as_text_or_json(cli):
    asyncio.run(run_job(url := "sqlite:///runs.db"))
    lines = cli("watch", "job", "one", "--url", url).out.splitlines()
    assert lines == ['1  talk, attempt 1  "token"', r'2  "[red]\u001b[2J\n\nevent: end"']
    assert cli("watch", "job", "one", "--url", url, "--json", "--after", "1").records == [
        {"value": TEXT, "cursor": "2", "step": None, "attempt": None, "missed": 0}
    ]


async def test_the_server_sends_events_to_whoever_has_the_token():
    await run_job(url := "sqlite:///runs.db")
    async with AsyncClient(url) as client:
        transport = httpx.ASGITransport(create_app(client, token=TOKEN))
        async with httpx.AsyncClient(transport=transport, base_url="http://127.0.0.1") as http:
            assert (await http.get("/stream/one?name=job")).status_code == 401
            http.headers["authorization"] = f"Bearer {TOKEN}"
            assert (await http.get("/stream/two?name=job")).status_code == 404
            text = (await http.get("/stream/one?name=job", headers={"last-event-id": "1"})).text
    assert [event.split("\n")[0] for event in text.split("\n\n")] == ["retry: 250", "id: 2", "event: end", ""]


async def test_rest_refuses(monkeypatch):
    monkeypatch.setenv("CLOUDFLARE_API_TOKEN", "unused")  # the folder fixture gives it a loopback base URL
    async with AsyncClient("cloudflare://account/flows") as client:
        with pytest.raises(SendError, match="REST API cannot reach"):
            await anext(client.get("job", "one").stream())


@pytest.mark.parametrize("kind", ["sqlite", "redis"])
async def test_a_run_that_takes_a_pruned_id_starts_empty(store_url, kind):
    url = store_url(kind)
    assert await run_job(url, retention="1ms") == ["token", TEXT]
    async with AsyncClient(url) as client:
        while (await client.page()).runs:
            await client.adapter._store.prune(10, Retention())
    assert await run_job(url) == ["token", TEXT]
