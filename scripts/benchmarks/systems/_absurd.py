# mypy: disable-error-code="import-not-found"
"""Absurd, with 4 workers of 8 threads, each on a connection of its own. Its steps are always plain functions."""

import sys
import time
from collections.abc import AsyncIterator, Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager, closing
from functools import partial
from pathlib import Path
from typing import Any

from absurd_sdk import Absurd

from scripts.benchmarks.harness._processes import output_of
from scripts.benchmarks.systems import ORDER_POLL_SECONDS, QUEUE_POLL_SECONDS, Producer, in_threads, result_poll_seconds
from scripts.benchmarks.systems import _order as shop
from scripts.benchmarks.systems._order import Order, Stage, blocking

_QUEUE = "benchmark"
_WORKERS = 4


def _chain(steps: int, ctx: Any) -> int:
    return sum(ctx.step("echo", partial(int, number)) for number in range(1, steps + 1))


def _order(payload: Any, ctx: Any) -> Any:
    def step(name: str, work: Callable[..., Stage], *args: Any) -> Stage:
        return Stage.model_validate(ctx.step(name, lambda: blocking(work)(*args).model_dump(mode="json")))

    order = Order.model_validate(payload)
    stage = step("price", shop.price, order)
    for service in shop.BEFORE_THE_CHARGE:
        stage = step(service, shop.pass_on, service, stage)
    stage = step("charge", shop.charge, order, stage)
    for service in shop.AFTER_THE_CHARGE:
        stage = step(service, shop.pass_on, service, stage)
    return stage.model_dump(mode="json")


def _results(client: Any, name: str, payloads: Sequence[Any], poll_seconds: float) -> list[Any]:
    def result(task: str) -> Any:
        # The SDK's own wait starts at 50 ms.
        while (seen := client.fetch_task_result(task)).state not in ("completed", "failed", "cancelled"):
            time.sleep(poll_seconds)
        return seen.result

    tasks = [client.spawn(name, payload, queue=_QUEUE)["task_id"] for payload in payloads]
    return [result(task) for task in tasks]


def _chains(client: Any, runs: int, steps: int) -> list[int]:
    return _results(client, "chain", [steps] * runs, result_poll_seconds(runs, steps))


def _orders(url: str, orders: Sequence[Order]) -> list[Stage]:
    with closing(Absurd(url, _QUEUE)) as client:
        payloads = [order.model_dump(mode="json") for order in orders]
        return list(map(Stage.model_validate, _results(client, "order", payloads, ORDER_POLL_SECONDS)))


@asynccontextmanager
async def worker(url: str, sync_steps: bool) -> AsyncIterator[Producer]:
    output_of(Path(sys.executable).with_name("absurdctl"), "init", "--database", url)
    workers = [Absurd(url, _QUEUE) for _ in range(_WORKERS)]
    workers[0].create_queue()
    with ThreadPoolExecutor(_WORKERS) as threads:
        for each in workers:
            each.register_task("chain")(_chain)
            each.register_task("order")(_order)
            threads.submit(each.start_worker, concurrency=8, poll_interval=QUEUE_POLL_SECONDS)
        try:
            async with producer(url) as produce:
                yield produce
        finally:
            for each in workers:
                each.stop_worker()


@asynccontextmanager
async def producer(url: str) -> AsyncIterator[Producer]:
    with closing(Absurd(url, _QUEUE)) as client:
        yield in_threads(partial(_chains, client), partial(_orders, url))
