"""Spaces a store's notifications out, since each one wakes a server process and a thread for every listener."""

import threading
import time
from collections.abc import Collection
from contextlib import suppress

from flarestep.runtime.stores._forks import ForkAware
from flarestep.runtime.stores.sql.postgres.link._channel import Channel
from flarestep.runtime.stores.sql.postgres.link._dialect import Query
from flarestep.runtime.stores.sql.postgres.link._pool import Pool

_SPACING_SECONDS = 0.005


class Herald(ForkAware):
    """The first after a lull shares its transaction's round trip. The rest are gathered, and sent by a thread."""

    def __init__(self, pool: Pool, channel: Channel) -> None:
        self._pool, self._channel = pool, channel
        self._quiet_until = 0.0
        self._gathered: dict[str, None] = {}
        self._lock = threading.Lock()
        super().__init__()

    def after_fork(self, *, in_child: bool) -> None:
        if in_child:
            self._gathered, self._lock = {}, threading.Lock()

    def begin_lull(self) -> None:
        """Whatever there is to tell is gathered for a moment."""
        self._quiet_until = time.monotonic() + _SPACING_SECONDS

    def notices_now(self, topics: Collection[str]) -> list[Query]:
        """If it gives none, call `tell_soon` after the commit."""
        if not topics or self._gathered or time.monotonic() < self._quiet_until:
            return []
        self.begin_lull()
        return self._channel.notices(topics)

    def tell_soon(self, topics: Collection[str]) -> None:
        with self._lock:
            is_first = not self._gathered
            self._gathered.update(dict.fromkeys(topics))
        if is_first and topics:
            self._pool.in_thread(self._tell_after_lull)

    def _tell_after_lull(self) -> None:
        time.sleep(max(self._quiet_until - time.monotonic(), 0))
        self.tell_now()

    def tell_now(self) -> None:
        """Blocks."""
        with self._lock:
            topics, self._gathered, self._quiet_until = self._gathered, {}, time.monotonic() + _SPACING_SECONDS
        if topics:
            with suppress(Exception), self._pool.borrowed() as wire:  # announcements may be lost
                wire.send(self._channel.notices(topics))
                wire.receive()
