"""What both clients do with `transaction=`."""

import asyncio
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

from flarestep.core.ports import Adapter, Joiner
from flarestep.core.values._errors import unsupported

T = TypeVar("T")

NO_SHARED_DATABASE = (
    "transaction= needs a store in the application's own database: give the client its postgresql:// or sqlite:/// "
    "URL. Redis, Cloudflare, a dispatch endpoint and memory:// cannot commit together with it, so there, send after "
    "the commit, with an id that makes a second try harmless."
)


async def within(adapter: Adapter, transaction: object) -> Adapter:
    if transaction is None:
        return adapter
    if not isinstance(adapter, Joiner):
        raise unsupported(NO_SHARED_DATABASE)
    return await adapter.within(transaction)


class Tether:
    """A transaction that was given to the blocking client. Only the caller's thread may touch it."""

    def __init__(self, handle: object) -> None:
        from queue import SimpleQueue  # not above, where it would slow the start of a Worker, which has no threads

        self._handle = handle
        self._errands: SimpleQueue[tuple[Callable[[Any], Any], Future[Any]] | None] = SimpleQueue()

    async def call(self, work: Callable[[Any], T]) -> T:
        """Have the caller's thread do `work(transaction)`."""
        outcome: Future[T] = Future()
        self._errands.put((work, outcome))
        return await asyncio.wrap_future(outcome)

    def serve_until(self, request: Future[Any]) -> None:
        request.add_done_callback(lambda _: self._errands.put(None))
        while (errand := self._errands.get()) is not None:
            work, outcome = errand
            if outcome.set_running_or_notify_cancel():
                try:
                    outcome.set_result(work(self._handle))
                except Exception as error:
                    outcome.set_exception(error)


def tethered(options: Any) -> Tether | None:
    """Put a tether in the place of the options' transaction, if they have one."""
    if options.get("transaction") is None:
        return None
    tether = options["transaction"] = Tether(options["transaction"])
    return tether
