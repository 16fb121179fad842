# mypy: disable-error-code="import-not-found,untyped-decorator"
"""DBOS, polling 100 times as often as its default, and woken on each dispatch from its own process.

Its steps are always plain functions: async ones add a hop to a thread for each write.
"""

import asyncio
import sqlite3
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager, closing
from typing import Any

from dbos import DBOS, DBOSClient

from scripts.benchmarks.harness._measure import check
from scripts.benchmarks.systems import ORDER_POLL_SECONDS, QUEUE_POLL_SECONDS, Producer, in_threads, result_poll_seconds
from scripts.benchmarks.systems import _order as shop
from scripts.benchmarks.systems._order import Order, Stage, blocking

_QUEUE = "benchmark"


@DBOS.step()
def _echo(number: int) -> int:
    return number


@DBOS.workflow(name="chain")
def _chain(steps: int) -> int:
    return sum(_echo(number) for number in range(1, steps + 1))


_price, _pass_on, _charge = (DBOS.step()(blocking(work)) for work in (shop.price, shop.pass_on, shop.charge))


@DBOS.workflow(name="order")
def _order(order: Order) -> Stage:
    stage: Stage = _price(order)
    for service in shop.BEFORE_THE_CHARGE:
        stage = _pass_on(service, stage)
    stage = _charge(order, stage)
    for service in shop.AFTER_THE_CHARGE:
        stage = _pass_on(service, stage)
    return stage


def _producer(enqueue: Callable[[str, Any], Any]) -> Producer:
    def results(name: str, payloads: Sequence[Any], poll_seconds: float) -> list[Any]:
        handles = [enqueue(name, payload) for payload in payloads]
        return [handle.get_result(polling_interval_sec=poll_seconds) for handle in handles]

    return in_threads(
        lambda runs, steps: results("chain", [steps] * runs, result_poll_seconds(runs, steps)),
        lambda orders: results("order", orders, ORDER_POLL_SECONDS),
    )


def _enqueue_and_wake(name: str, payload: Any) -> Any:
    handle = DBOS.enqueue_workflow(_QUEUE, _chain if name == "chain" else _order, payload)
    DBOS.wake_queue(_QUEUE)
    return handle


def _launch(url: str) -> None:
    if url.startswith("sqlite:"):
        with closing(sqlite3.connect(url.removeprefix("sqlite:///"))) as database:
            database.execute("PRAGMA journal_mode=WAL")  # DBOS leaves the slower rollback journal on.
            check(database.execute("PRAGMA synchronous").fetchone(), (2,), "Asking if SQLite's default is FULL")
    DBOS(config={"name": "benchmark", "system_database_url": url, "enable_otlp": False, "log_level": "ERROR"})
    DBOS.launch()
    DBOS.register_queue(_QUEUE, worker_concurrency=64, polling_interval_sec=QUEUE_POLL_SECONDS)


@asynccontextmanager
async def worker(url: str, sync_steps: bool) -> AsyncIterator[Producer]:
    await asyncio.to_thread(_launch, url)
    try:
        yield _producer(_enqueue_and_wake)
    finally:
        await asyncio.to_thread(DBOS.destroy)


@asynccontextmanager
async def producer(url: str) -> AsyncIterator[Producer]:
    client = DBOSClient(system_database_url=url)
    try:
        yield _producer(lambda name, payload: client.enqueue({"queue_name": _QUEUE, "workflow_name": name}, payload))
    finally:
        client.destroy()
