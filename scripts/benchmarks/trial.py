"""One system's turn at the workloads, in this process, on a store that exists. Prints its figures as JSON.

w1  one run of many empty steps, in steps a second
w2  many runs of 3 steps, dispatched one at a time while the worker runs, until all results are read, in runs a second
w3  dispatch to result for a run of one step on an idle worker, the median in ms
w4  orders of 3 KB, each with five steps and a charge that take 1 ms and return a model, sent as in w2, in runs a second

To profile: python -m cProfile -s tottime -m scripts.benchmarks.trial flarestep sqlite:///runs.db w2=1000
"""

import argparse
import asyncio
import importlib
import json
import random
import statistics
import sys
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from decimal import Decimal
from functools import partial

from scripts.benchmarks.harness._measure import Figures, check, timed
from scripts.benchmarks.systems import Producer, System
from scripts.benchmarks.systems._order import AFTER_THE_CHARGE, Order, order_number, total_of


async def _seconds(produce: Producer, runs: int, steps: int) -> float:
    return await timed(produce.chains(runs, steps), [sum(range(1, steps + 1))] * runs, f"{runs} runs of {steps} steps")


async def _w1(produce: Producer, steps: int) -> float:
    return steps / await _seconds(produce, 1, steps)


async def _w2(produce: Producer, runs: int) -> float:
    return runs / await _seconds(produce, runs, 3)


async def _w3(produce: Producer, samples: int) -> float:
    pauses, seconds = random.Random(0), []
    for _ in range(samples):
        await asyncio.sleep(pauses.uniform(0.005, 0.015))  # Go idle, out of phase with any poll.
        seconds.append(await _seconds(produce, 1, 1))
    return 1000 * statistics.median(seconds)


async def _w4(produce: Producer, runs: int, producers: int) -> float:
    async def amounts(shares: list[list[Order]]) -> list[list[tuple[str, Decimal]]]:
        return [[(stage.service, stage.amount) for stage in stages] for stages in await produce.orders(shares)]

    await amounts([[order_number(-1)]])  # Warm up.
    shares = [list(map(order_number, range(first, runs, producers))) for first in range(min(producers, runs))]
    expected = [[(AFTER_THE_CHARGE[-1], total_of(order)) for order in share] for share in shares]
    return runs / await timed(amounts(shares), expected, f"{runs} orders")


@asynccontextmanager
async def _with_worker_apart(system: System, url: str) -> AsyncIterator[Producer]:
    pipe = asyncio.subprocess.PIPE
    command = [sys.executable, "-m", "scripts.benchmarks.trial", *sys.argv[1:], "--serve"]
    worker = await asyncio.create_subprocess_exec(*command, stdin=pipe, stdout=pipe)
    assert worker.stdout is not None
    try:
        check(await worker.stdout.readline(), b"serving\n", "Starting the worker")
        async with system.producer(url) as produce:
            yield produce
    finally:
        await worker.communicate(b"\n")


async def _trial(given: argparse.Namespace) -> Figures:
    system: System = importlib.import_module(f"scripts.benchmarks.systems._{given.system}")
    if given.serve:
        async with system.worker(given.url, given.sync):
            print("serving", flush=True)
            await asyncio.to_thread(sys.stdin.readline)
        return {}
    sizes = dict(workload.split("=") for workload in given.workloads)
    async with (
        _with_worker_apart(system, given.url) if given.apart else system.worker(given.url, given.sync) as produce
    ):
        await _seconds(produce, 20, 3)  # Warm up.
        workloads: dict[str, Callable[[Producer, int], Awaitable[float]]]
        workloads = {"w1": _w1, "w2": _w2, "w3": _w3, "w4": partial(_w4, producers=given.producers)}
        return {name: await workloads[name](produce, int(size)) for name, size in sizes.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("system", choices=["flarestep", "dbos", "restate", "absurd"])
    parser.add_argument("url", help="the store")
    parser.add_argument("workloads", nargs="+", metavar="WORKLOAD=SIZE", help="such as w1=1000 w2=1000 w3=100")
    parser.add_argument("--apart", action="store_true", help="the producer and the worker are separate processes")
    parser.add_argument("--sync", action="store_true", help="step bodies are plain functions")
    parser.add_argument("--producers", type=int, default=1, help="how many dispatch at the same time in w4")
    parser.add_argument("--serve", action="store_true", help=argparse.SUPPRESS)
    print(json.dumps(asyncio.run(_trial(parser.parse_args()))))


if __name__ == "__main__":
    main()
