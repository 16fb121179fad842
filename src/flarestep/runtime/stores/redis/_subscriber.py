"""Hears what other store objects announce. A store's own announcements come with its replies."""

import logging
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from flarestep.runtime._store import EVERYTHING
from flarestep.runtime.stores._forks import ForkAware
from flarestep.runtime.stores._listeners import Listeners
from flarestep.runtime.stores.redis._server import Server

_PING_SECONDS = 5.0
_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 0.05, 1.0
# Under load, messages are left to gather for this long, since each waking of this thread interrupts the event loop.
_GATHER_SECONDS = 0.002
_MOST_GATHERED = 1000
_QUIET_MESSAGES_PER_SECOND, _QUIET_BURST = 1000, 4
_logger = logging.getLogger("flarestep.store")


class Subscriber(ForkAware):
    def __init__(self, server: Server, channel: str, own_name: Callable[[], str], listeners: Listeners) -> None:
        self._server, self._channel, self._own_name, self._listeners = server, channel, own_name, listeners
        self._starting = threading.Lock()
        self._closed = threading.Event()
        self._thread: threading.Thread | None = None
        self._connection: Any = None
        super().__init__()

    def after_fork(self, *, in_child: bool) -> None:
        if in_child:
            self._starting, self._closed = threading.Lock(), threading.Event()
            self._thread = self._connection = None

    def listen(self) -> None:
        with self._starting:
            if self._thread is None or not self._thread.is_alive():
                self._thread = threading.Thread(target=self._serve, name="flarestep-subscriber", daemon=True)
                self._thread.start()

    def close(self) -> None:
        self._closed.set()
        if (connection := self._connection) is not None:
            with suppress(Exception):  # the thread may be disconnecting it too
                connection.disconnect()
        if self._thread is not None:
            self._thread.join(_LONGEST_PAUSE_SECONDS)

    def _serve(self) -> None:
        pause, has_warned = _FIRST_PAUSE_SECONDS, False
        while not self._closed.is_set():
            connection = self._connection = self._server.new_connection()
            try:
                connection.connect()
                connection.send_command("SUBSCRIBE", self._channel)
                connection.read_response()
                self._listeners.announce([EVERYTHING])
                pause, has_warned = _FIRST_PAUSE_SECONDS, False
                self._relay(connection)
            except Exception as error:  # `close` pulls the socket away, and redis-py can then raise nearly anything
                if not has_warned and not self._closed.is_set():
                    has_warned = True
                    _logger.warning("Announcements are not being heard. %s", self._server.translate(error))
            finally:
                with suppress(Exception):
                    connection.disconnect()
            self._closed.wait(pause)
            pause = min(pause * 2, _LONGEST_PAUSE_SECONDS)

    def _relay(self, connection: Any) -> None:
        load, measured_at = 0.0, time.monotonic()
        while not self._closed.is_set():
            if not connection.can_read(_PING_SECONDS):
                # A peer that vanished sends nothing, so ask for something whose absence times out.
                connection.send_command("PING")
            topics: list[str] = []
            for _ in range(_MOST_GATHERED):
                load += 1
                kind, *_, message = connection.read_response()
                sender, *announced = message.split("\n")
                if kind == "message" and sender != self._own_name():
                    topics += announced
                if not connection.can_read(0):
                    break
            if topics:
                self._listeners.announce(list(dict.fromkeys(topics)))
            now = time.monotonic()
            load = min(max(load - (now - measured_at) * _QUIET_MESSAGES_PER_SECOND, 0), 4 * _QUIET_BURST)
            measured_at = now
            if load > _QUIET_BURST:
                self._closed.wait(_GATHER_SECONDS)
