# mypy: disable-error-code="import-not-found,untyped-decorator"
"""Restate, streaming over HTTP/2 to its SDK. The producer is a bare kept-alive connection, the lightest there is."""

import asyncio
import json
import logging
import uuid
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, closing
from functools import partial
from http.client import HTTPConnection
from typing import Any
from urllib.parse import urlsplit

import restate

from scripts.benchmarks.systems import Producer, in_threads
from scripts.benchmarks.systems import _order as shop
from scripts.benchmarks.systems._order import Order, Stage, awaiting
from scripts.servers.ports import LOOPBACK, free_port, is_listening


async def _echo(number: int) -> int:
    return number


def _echo_sync(number: int) -> int:
    return number


def _app(sync_steps: bool) -> Any:
    service, echo = restate.Service("Benchmark"), _echo_sync if sync_steps else _echo

    @service.handler()
    async def chain(ctx: restate.Context, steps: int) -> int:
        return sum([await ctx.run_typed("echo", echo, number=number) for number in range(1, steps + 1)])

    price, pass_on, charge = awaiting(shop.price), awaiting(shop.pass_on), awaiting(shop.charge)

    @service.handler()
    async def order(ctx: restate.Context, order: Order) -> Stage:
        options = restate.RunOptions(type_hint=Stage)
        stage: Stage = await ctx.run_typed("price", price, options, order)
        for name in shop.BEFORE_THE_CHARGE:
            stage = await ctx.run_typed(name, pass_on, options, name, stage)
        stage = await ctx.run_typed("charge", charge, options, order, stage)
        for name in shop.AFTER_THE_CHARGE:
            stage = await ctx.run_typed(name, pass_on, options, name, stage)
        return stage

    return restate.app([service])


def _request(connection: HTTPConnection, path: str, body: object = None) -> Any:
    if body is None:
        connection.request("GET", path)
    else:
        # The key makes Restate keep the result, as the other systems do.
        headers = {"content-type": "application/json", "idempotency-key": uuid.uuid4().hex}
        connection.request("POST", path, json.dumps(body).encode(), headers)
    reply = connection.getresponse()
    if reply.status >= 300:
        raise RuntimeError(f"Restate answered {path} with {reply.status}: {reply.read().decode()}")
    return json.load(reply)


def _results(ingress: HTTPConnection, handler: str, payloads: Sequence[object]) -> list[Any]:
    if len(payloads) == 1:
        return [_request(ingress, f"/Benchmark/{handler}", payloads[0])]
    ids = [_request(ingress, f"/Benchmark/{handler}/send", payload)["invocationId"] for payload in payloads]
    return [_request(ingress, f"/restate/invocation/{run}/attach") for run in ids]


def _chains(ingress: HTTPConnection, runs: int, steps: int) -> list[int]:
    return _results(ingress, "chain", [steps] * runs)


def _orders(url: str, orders: Sequence[Order]) -> list[Stage]:
    with closing(HTTPConnection(urlsplit(url).netloc)) as ingress:
        payloads = [order.model_dump(mode="json") for order in orders]
        return list(map(Stage.model_validate, _results(ingress, "order", payloads)))


@asynccontextmanager
async def worker(url: str, sync_steps: bool) -> AsyncIterator[Producer]:
    logging.disable(logging.INFO)  # The SDK's server would log each request.
    port = free_port()
    server = asyncio.create_task(restate.serve(_app(sync_steps), host=LOOPBACK, port=port))
    while not (is_listening(port) or server.done()):
        await asyncio.sleep(0.01)
    with closing(HTTPConnection(LOOPBACK, int(urlsplit(url).fragment))) as admin:
        await asyncio.to_thread(_request, admin, "/deployments", {"uri": f"http://{LOOPBACK}:{port}"})
    async with producer(url) as produce:
        yield produce


@asynccontextmanager
async def producer(url: str) -> AsyncIterator[Producer]:
    with closing(HTTPConnection(urlsplit(url).netloc)) as ingress:
        yield in_threads(partial(_chains, ingress), partial(_orders, url))
