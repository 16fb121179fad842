import asyncio
from contextlib import AsyncExitStack

import pytest
from starlette.applications import Starlette
from starlette.routing import Mount

from flarestep import AsyncClient, Client, Done, NotFoundError, Runtime, SendError, WorkflowError
from flarestep.protocol._endpoint import MAX_BODY_BYTES
from flarestep.web import create_app
from flarestep.web._app import client_for
from tests.web import shop
from tests.web.support import TOKEN, http_to, link, listening, sign_in, state_of, submit

BEARER = {"Authorization": f"Bearer {TOKEN}"}


def produce(url):
    with Client(url, token=TOKEN) as client:
        order = shop.Order(total=5000)
        run = client.dispatch(shop.checkout, order, idempotency_key="cart 7/é?")
        assert not client.dispatch(shop.checkout, order, idempotency_key="cart 7/é?").created
        run.send_event("approval", {"by": "finance"})
        assert run.result(timeout=60) == shop.Receipt(charge="ch_1")
        assert [step.name for step in run.history().steps] == ["reserve", "approval", "charge", "ship"]
        exact = {"big": 2**70, "whole": 2.0}
        assert repr(client.dispatch("echo", exact).result(timeout=60)) == repr(exact)
        assert [status.id for status in client.page(workflow=shop.checkout).runs] == [run.id]
        with pytest.raises(NotFoundError):
            client.get("echo", "no/such %41 run").status()
        with pytest.raises(WorkflowError, match="total"):
            client.dispatch("orders/checkout", {"total": "many"})
    with Client(url, token="wrong") as stranger, pytest.raises(SendError) as refusal:
        stranger.dispatch("echo")
    assert refusal.value.status_code == 401


@pytest.mark.parametrize(("store", "prefix"), [("sqlite", ""), ("sqlite", "/api/flows"), ("redis", "")])
async def test_a_producer_needs_only_the_url(store, prefix, store_url):
    shop.broken.clear()
    url = store_url(store)
    app = create_app(url, token=TOKEN, registry=shop.registry)
    async with AsyncExitStack() as stack:
        runtime = await stack.enter_async_context(Runtime(shop.registry, url))
        serving = asyncio.create_task(runtime.serve())
        site = await stack.enter_async_context(listening(Starlette(routes=[Mount(prefix, app)]) if prefix else app))
        await asyncio.to_thread(produce, site + prefix)
        async with app.router.lifespan_context(app):  # only now, to close the store
            pass
    await serving


async def test_a_producer_can_resolve_a_blocked_effect(backend):
    run = await backend.block()
    async with listening(backend.app) as url, AsyncClient(url, token=TOKEN) as client:
        await client.get(run.workflow, run.id).resolve("charge", Done(shop.Receipt(charge="ch_2")))
    await backend.work()
    assert (await run.status()).output == {"charge": "ch_2"}


async def test_the_inspector_works_over_a_remote_endpoint(backend, monkeypatch):
    monkeypatch.delenv("FLARESTEP_TOKEN", raising=False)
    run, address = await backend.block(), "/ui/run?workflow=orders/checkout&id=order-1"
    async with (
        listening(backend.app) as url,
        client_for(url, TOKEN) as client,
        http_to(create_app(client, token=TOKEN)) as http,
    ):
        await sign_in(http)
        assert ">order-1<" in (await http.get("/ui/blocked")).text
        form = await http.get(link(await http.get(address), "It happened…"))
        await submit(http, form, "Resolve as Done", result='{"charge": "ch_2"}', confirmed="on")
    await backend.work()
    assert await state_of(run) == "complete"


@pytest.mark.parametrize(
    ("path", "headers", "status", "most_read"),
    [
        ("/dispatch", BEARER, 413, MAX_BODY_BYTES + 65536),
        ("/dispatch", BEARER | {"Content-Length": str(MAX_BODY_BYTES + 1)}, 413, 0),
        ("/dispatch", {}, 401, 0),
        ("/ui/sign-in", {}, 413, 65536),
        ("/ui/run", {}, 401, 0),
    ],
)
async def test_a_body_is_read_no_further_than_its_limit(http, path, headers, status, most_read):
    read = 0

    async def body():
        nonlocal read
        for _ in range(200):
            read += 65536
            yield b" " * 65536

    assert (await http.post(path, content=body(), headers=headers)).status_code == status
    assert read <= most_read
