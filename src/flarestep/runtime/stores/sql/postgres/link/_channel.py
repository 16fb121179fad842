"""Announcements between processes, by NOTIFY and LISTEN. A store's own reach its listeners directly."""

import json
import logging
import selectors
import socket
import threading
import uuid
from collections.abc import Collection
from contextlib import closing, suppress
from typing import Any

import psycopg

from flarestep.core.values._names import digest
from flarestep.runtime._store import EVERYTHING
from flarestep.runtime.stores._forks import ForkAware
from flarestep.runtime.stores._listeners import Listeners
from flarestep.runtime.stores.sql.postgres.link._dialect import Query
from flarestep.runtime.stores.sql.postgres.link._server import Server
from flarestep.runtime.stores.sql.postgres.link._wire import REPLY_SECONDS, no_reply

POLL_SECONDS = 0.25
"""How often everything is announced behind a pooler, through which nothing can be heard."""

_LONGEST_PAYLOAD = 7900
_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 0.05, 1.0
# Under load, messages are left to gather for this long, since each waking of this thread interrupts the event loop.
_GATHER_SECONDS = 0.002
_logger = logging.getLogger("flarestep.store")


class Channel(ForkAware):
    def __init__(self, server: Server, namespace: str) -> None:
        self._server, self._name = server, f"flarestep{digest(server.address.schema, namespace)}"
        self.listeners = Listeners()
        self._start_afresh()
        super().__init__()

    def _start_afresh(self) -> None:
        self._sender = uuid.uuid4().hex[:16]
        self._starting, self._closed = threading.Lock(), threading.Event()
        self._thread: threading.Thread | None = None
        self._bell: socket.socket | None = None

    def after_fork(self, *, in_child: bool) -> None:
        if in_child:
            self._start_afresh()

    def notices(self, topics: Collection[str], *, to_self: bool = False) -> list[Query]:
        """The statements that tell other stores. Postgres commits these one at a time, so they follow our commit."""
        if not topics:
            return []
        payload = json.dumps(["" if to_self else self._sender, *topics])
        if len(payload) <= _LONGEST_PAYLOAD:
            return [("SELECT pg_notify(?, ?)", (self._name, payload))]
        listed, half = list(topics), len(topics) // 2
        halves = (listed[:half], listed[half:]) if half else ([EVERYTHING],)
        return [notice for part in halves for notice in self.notices(part, to_self=to_self)]

    def listen(self) -> None:
        with self._starting:
            if self._thread is None and not self._closed.is_set():
                self._bell, clapper = socket.socketpair()
                self._thread = threading.Thread(target=self._serve, args=(clapper,), name="flarestep-ear", daemon=True)
                self._thread.start()

    def close(self) -> None:
        with self._starting:
            self._closed.set()
            bell, self._bell = self._bell, None
        if bell is not None and self._thread is not None:
            with bell, suppress(OSError):  # the thread has ended already
                bell.send(b"!")
            self._thread.join(5 * _LONGEST_PAUSE_SECONDS)

    def _serve(self, clapper: socket.socket) -> None:
        pause, has_warned, is_pooled = _FIRST_PAUSE_SECONDS, False, False
        with clapper:
            while not self._closed.is_set() and not is_pooled:
                try:
                    with closing(self._server.connect(**self._server.address.listening)) as connection:
                        is_pooled = not self._server.address.listening and self._server.inspect(connection)
                        if not is_pooled:
                            connection.execute(f"LISTEN {self._name}")
                            pause, has_warned = _FIRST_PAUSE_SECONDS, False
                            self._relay(connection, clapper)
                except Exception as error:
                    if not has_warned and not self._closed.is_set():
                        has_warned = True
                        _logger.warning("Announcements are not being heard. %s", self._server.translate(error))
                    self._closed.wait(pause)
                    pause = min(pause * 2, _LONGEST_PAUSE_SECONDS)
            while not self._closed.wait(POLL_SECONDS):
                self.listeners.announce([EVERYTHING])

    def _relay(self, connection: psycopg.Connection[Any], clapper: socket.socket) -> None:
        wire, is_asking = connection.pgconn, False
        self.listeners.announce([EVERYTHING])
        with selectors.DefaultSelector() as selector:
            selector.register(clapper, selectors.EVENT_READ)
            selector.register(wire.socket, selectors.EVENT_READ)
            while not self._closed.wait(_GATHER_SECONDS):
                if not selector.select(REPLY_SECONDS):
                    if is_asking:
                        raise no_reply()
                    wire.send_query(b"")  # a peer that vanished sends nothing, so ask for something
                    is_asking = True
                wire.consume_input()
                while is_asking and not wire.is_busy():
                    is_asking = wire.get_result() is not None
                topics: dict[str, None] = {}
                while (notice := wire.notifies()) is not None:
                    sender, *announced = json.loads(notice.extra)
                    if sender != self._sender:
                        topics |= dict.fromkeys(announced)
                if topics:
                    self.listeners.announce(list(topics))
