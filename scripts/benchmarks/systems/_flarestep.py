"""flarestep, with its default settings."""

import asyncio
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager

from flarestep import AsyncClient, Context, Runtime, workflow
from scripts.benchmarks.harness._serving import serving
from scripts.benchmarks.systems import Producer
from scripts.benchmarks.systems import _order as shop
from scripts.benchmarks.systems._order import Order, Stage


async def _echo(number: int) -> int:
    return number


def _echo_sync(number: int) -> int:
    return number


@workflow("chain")
async def _chain(ctx: Context, steps: int) -> int:
    return sum([await ctx.step("echo", ctx.env, number) for number in range(1, steps + 1)])


async def _price(order: Order) -> Stage:
    await asyncio.sleep(shop.SERVICE_SECONDS)
    return shop.price(order)


async def _pass_on(service: str, before: Stage) -> Stage:
    await asyncio.sleep(shop.SERVICE_SECONDS)
    return shop.pass_on(service, before)


async def _charge(order: Order, before: Stage) -> Stage:
    await asyncio.sleep(shop.SERVICE_SECONDS)
    return shop.charge(order, before)


@workflow("order")
async def _order(ctx: Context, order: Order) -> Stage:
    stage = await ctx.step("price", _price, order)
    for service in shop.BEFORE_THE_CHARGE:
        stage = await ctx.step(service, _pass_on, service, stage)
    stage = await ctx.step("charge", _charge, order, stage, side_effect=True)
    for service in shop.AFTER_THE_CHARGE:
        stage = await ctx.step(service, _pass_on, service, stage)
    return stage


def _producer(client: AsyncClient) -> Producer:
    async def chains(runs: int, steps: int) -> list[int]:
        started = [await client.dispatch(_chain, steps) for _ in range(runs)]
        return [await run.result() for run in started]

    async def place(orders: Sequence[Order]) -> list[Stage]:
        started = [await client.dispatch(_order, order) for order in orders]
        return [await run.result() for run in started]

    async def orders(shares: Sequence[Sequence[Order]]) -> list[list[Stage]]:
        return await asyncio.gather(*map(place, shares))

    return Producer(chains, orders)


@asynccontextmanager
async def worker(url: str, sync_steps: bool) -> AsyncIterator[Producer]:
    async with serving(Runtime([_chain, _order], url, env=_echo_sync if sync_steps else _echo)) as client:
        yield _producer(client)


@asynccontextmanager
async def producer(url: str) -> AsyncIterator[Producer]:
    async with AsyncClient(url) as client:
        yield _producer(client)
