"""One module for each system. All run the same two workflows.

The steps of the chain return 1, 2, 3... and it returns their sum. `_order` describes the other.
"""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractAsyncContextManager
from typing import NamedTuple, Protocol

from scripts.benchmarks.systems._order import Order, Stage

QUEUE_POLL_SECONDS = 0.01
ORDER_POLL_SECONDS = 0.1  # many producers that polled more often would slow the worker in their process


class Producer(NamedTuple):
    """Each dispatch is acknowledged before the same producer sends its next. The results are read after the last."""

    chains: Callable[[int, int], Awaitable[list[int]]]
    """Dispatches so many runs of so many steps."""
    orders: Callable[[Sequence[Sequence[Order]]], Awaitable[list[list[Stage]]]]
    """Each list of orders has a producer of its own, and they work at the same time."""


class System(Protocol):
    def worker(self, url: str, sync_steps: bool) -> AbstractAsyncContextManager[Producer]:
        """Serve the store, and give the quickest producer that shares the process."""

    def producer(self, url: str) -> AbstractAsyncContextManager[Producer]:
        """A producer for a worker that is in another process."""


def result_poll_seconds(runs: int, steps: int) -> float:
    """For a system that has to poll: often where latency counts, and less where that would only slow its worker."""
    return 0.001 if runs * steps == 1 else 0.01


def in_threads(chains: Callable[[int, int], list[int]], orders: Callable[[Sequence[Order]], list[Stage]]) -> Producer:
    def place(shares: Sequence[Sequence[Order]]) -> list[list[Stage]]:
        with ThreadPoolExecutor(len(shares)) as threads:
            return list(threads.map(orders, shares))

    return Producer(
        lambda runs, steps: asyncio.to_thread(chains, runs, steps), lambda shares: asyncio.to_thread(place, shares)
    )
