"""Carries what a replay publishes to its stream, in order, and as many items at a time as have gathered."""

from __future__ import annotations

import asyncio
import os
from collections import Counter, deque

from flarestep.core.model._envelope import Envelope
from flarestep.core.ports import Engine
from flarestep.core.replay._logging import LOGGER
from flarestep.core.replay._services import Services
from flarestep.core.replay.tasks._tasks import Tasks
from flarestep.core.sharing._stream import MAX_BYTES, Append, stream_key
from flarestep.core.values._durations import DAY
from flarestep.core.values._retention import OwnRetention

_BATCH_ITEMS, _BATCH_CHARACTERS = 1000, 128 * 1024


class Outlet:
    def __init__(
        self, envelope: Envelope, services: Services, engine: Engine, tasks: Tasks, retention: OwnRetention | None
    ) -> None:
        self._envelope, self._coordinator, self._engine, self._tasks = envelope, services.coordinator, engine, tasks
        self._expires = not services.wakes_runs  # such a backend tells nobody what has become of a run
        self._look_millis = DAY if retention is None else min(retention.shortest_on_cloudflare // 3, DAY)
        self._waiting: deque[tuple[str | None, str, asyncio.Future[None] | None]] = deque()
        self._size = 0
        self._warnings: set[str] = set()
        self.sending: asyncio.Task[None] | None = None
        self.uses: Counter[str] = Counter()
        """How often the workflow's code has published each value in each scope."""

    def add(self, text: str, mark: str | None = None, sent: asyncio.Future[None] | None = None) -> None:
        """Nobody waits for a step's items, so they are dropped once more of them wait than the stream could hold."""
        if sent is None and self._size > MAX_BYTES:
            return self._warn("its steps publish faster than its stream takes them")
        self._waiting.append((mark, text, sent))
        self._size += len(text)
        if self.sending is None or self.sending.done():
            self._tasks.begin_work()  # or the run could be suspended with items unsent
            self.sending = self._tasks.spawn(self._send_all())
            self.sending.add_done_callback(lambda _: self._tasks.end_work())
        return None

    async def _send_all(self) -> None:
        while self._waiting:
            batch = [self._waiting.popleft()]
            size = len(batch[0][1])
            while self._waiting and len(batch) < _BATCH_ITEMS and size < _BATCH_CHARACTERS:
                batch.append(self._waiting.popleft())
                size += len(batch[-1][1])
            self._size -= size
            await self._send([(mark, text) for mark, text, _ in batch])
            for _, _, sent in batch:
                if sent is not None and not sent.done():
                    sent.set_result(None)

    async def _send(self, items: list[tuple[str | None, str]]) -> None:
        if self._coordinator is None:
            return self._warn("this Worker has no coordinator. Run `flarestep check` to see how to add one")
        run = self._envelope.address
        request = Append(run, self._envelope.salt, os.urandom(8).hex(), items, self._expires, self._look_millis)
        try:
            await self._coordinator.ask(stream_key(run), request, by=self._engine)
        except Exception as error:  # an outage is waited out, so this is a refusal, which must not fail the run
            self._warn(f"its stream refused them with {error!r}")
        return None

    def _warn(self, reason: str) -> None:
        if reason not in self._warnings:
            self._warnings.add(reason)
            LOGGER.warning("Items that %s published are lost, because %s.", self._envelope.address, reason)
