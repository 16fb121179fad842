"""Tells the store which workflows a worker serves, so that a status can say when none does."""

import asyncio
import uuid
from contextlib import suppress

from flarestep.core.define._registry import Registry
from flarestep.core.values._durations import SECOND
from flarestep.runtime._rows import Retention
from flarestep.runtime._store import Store

_REPEAT_MILLIS = 20 * SECOND
_VALID_MILLIS = 3 * _REPEAT_MILLIS


class Presence:
    def __init__(self, store: Store, registry: Registry, retention: Retention) -> None:
        self._store = store
        self._workflows: dict[int, list[str]] = {}
        """By the retention that the store is to give a run which it cancels by itself."""
        for each in registry:
            kept = retention if each.retention is None else retention.under(each.retention)
            self._workflows.setdefault(kept.usual, []).append(each.name)
        self._worker = uuid.uuid4().hex
        self._said_at: int | None = None

    async def renew(self) -> None:
        """May be called often: it writes only when the last word is getting old."""
        now = self._store.now()
        if self._workflows and (self._said_at is None or not 0 <= now - self._said_at < _REPEAT_MILLIS):
            await self._attend(_VALID_MILLIS)
            self._said_at = now

    async def leave(self) -> None:
        if self._said_at is not None:
            self._said_at = None
            with suppress(Exception):  # it lapses by itself, so this is no reason for a shutdown to fail or wait
                await asyncio.wait_for(self._attend(0), 1)

    async def _attend(self, millis: int) -> None:
        for retention, workflows in self._workflows.items():
            await self._store.attend(self._worker, workflows, millis, retention)
