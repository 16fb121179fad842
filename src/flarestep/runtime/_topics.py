"""Lets callers wait for what a store announces."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence

from flarestep.runtime._store import EVERYTHING, Store

_MOST_NOTED = 1000


class _Listening:
    """A class, since every awaited result passes here and `contextmanager` would cost it several times as much."""

    __slots__ = ("_heard", "_topic", "_waiters")

    def __init__(self, waiters: dict[str, set[asyncio.Future[None]]], topic: str, heard: asyncio.Future[None]) -> None:
        self._waiters, self._topic, self._heard = waiters, topic, heard

    def __enter__(self) -> Callable[[float], Awaitable[None]]:
        self._waiters.setdefault(self._topic, set()).add(self._heard)
        return self._heard_or

    def __exit__(self, *_: object) -> None:
        (others := self._waiters[self._topic]).discard(self._heard)
        if not others:
            del self._waiters[self._topic]

    async def _heard_or(self, deadline: float) -> None:
        timer = self._heard.get_loop().call_at(deadline, _wake, self._heard)
        try:
            await self._heard
        finally:
            timer.cancel()


class Topics:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._waiters: dict[str, set[asyncio.Future[None]]] = {}
        self._watches: dict[asyncio.AbstractEventLoop, Callable[[], None]] = {}
        self._unheard: dict[str, asyncio.AbstractEventLoop] = {}

    def close(self) -> None:
        self._unheard.clear()
        while self._watches:
            self._watches.popitem()[1]()

    def listening(self, topic: str) -> "_Listening":
        """In a `with`, gives a way to wait until the topic has been announced since then, or until a time."""
        loop = asyncio.get_running_loop()
        if loop not in self._watches:
            self._watches[loop] = self._store.watch(self._on_topics)
        return _Listening(self._waiters, topic, loop.create_future())

    def note(self, topic: str) -> None:
        """Keep track from now on of whether the topic is announced, if this loop is listening anyway."""
        if (loop := asyncio.get_running_loop()) in self._watches:
            if len(self._unheard) >= _MOST_NOTED:
                self._unheard.clear()
            self._unheard[topic] = loop

    def take_note(self, topic: str) -> bool:
        """Whether the topic was noted on this loop, and has not been announced since."""
        return (loop := self._unheard.pop(topic, None)) is not None and loop is asyncio.get_running_loop()

    def _on_topics(self, topics: Sequence[str]) -> None:
        loop = asyncio.get_running_loop()
        if EVERYTHING in topics:
            self._unheard.clear()
            topics = list(self._waiters)
        for topic in topics:
            self._unheard.pop(topic, None)
            for waiter in list(self._waiters.get(topic, ())):
                if waiter.get_loop() is loop:
                    _wake(waiter)


def _wake(waiter: asyncio.Future[None]) -> None:
    if not waiter.done():
        waiter.set_result(None)
