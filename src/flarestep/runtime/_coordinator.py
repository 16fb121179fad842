"""The Coordinator over a Store."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar, cast

from flarestep.core.ports import Engine
from flarestep.core.sharing._cell import Request
from flarestep.runtime._rows import Signal
from flarestep.runtime._store import LeaseLostError, Store, cell_topic
from flarestep.runtime._topics import Topics
from flarestep.runtime.execution._engine import StoreEngine
from flarestep.runtime.execution._leases import persist

Reply = TypeVar("Reply")

_POLL_SECONDS = 2.0  # only for announcements that were lost


class StoreCoordinator:
    def __init__(self, store: Store, topics: Topics) -> None:
        self._store, self._topics = store, topics

    async def ask(
        self, key: str, request: Request[Reply], *, wait_seconds: float = 0, by: Engine | None = None
    ) -> Reply:
        def once() -> Awaitable[Reply]:
            return self._store.ask(key, request) if by is None else self._ask_for(cast(StoreEngine, by), key, request)

        return await (once() if wait_seconds <= 0 else self._follow(key, once, wait_seconds))

    async def _follow(self, key: str, once: Callable[[], Awaitable[Reply]], seconds: float) -> Reply:
        clock = asyncio.get_running_loop().time
        deadline = clock() + seconds
        while True:
            with self._topics.listening(cell_topic(key)) as heard_or:
                if (reply := await once()) is not None or clock() >= deadline:
                    return reply
                await heard_or(min(deadline, clock() + _POLL_SECONDS))

    async def _ask_for(self, engine: StoreEngine, key: str, request: Request[Any]) -> Any:
        life = engine.life
        try:
            return await persist(self._store.ask, key, request, life.lease)
        except LeaseLostError:
            life.holding.hear(Signal.LOST)
        return await asyncio.get_running_loop().create_future()
