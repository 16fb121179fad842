"""Sends a batch of script calls in one round trip, and learns the server's time from the replies.

redis-py's own pool and pipeline take about three times the CPU: on loopback, 54 against 19 microseconds for one call,
and 14 against 5 for each of a hundred. Nor can they leave a late reply to another thread.
"""

import asyncio
import os
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from flarestep.core.values._durations import wall_clock
from flarestep.core.values._errors import InvalidInputError
from flarestep.runtime.stores._listeners import Listeners
from flarestep.runtime.stores.redis._replicas import Replicas
from flarestep.runtime.stores.redis._server import Server

# While replies are quicker than this, a thread would cost more than it saves. A distant server is kept off the loop.
_QUICK_SECONDS = 0.0005
# Fits an empty socket buffer, so sending it cannot block.
_SMALL_BYTES = 4096


class Call(NamedTuple):
    command: bytes
    read: Callable[[Any], Any]
    writes: bool


class Pipeline:
    def __init__(self, server: Server, replicas: Replicas, listeners: Listeners) -> None:
        self._server, self._replicas, self._listeners = server, replicas, listeners
        self.clock_offset = 0
        # A connection is taken out while in use, so a renewal never queues behind a batch.
        self._idle: list[Any] = []
        self._awaiting_reply: dict[int, tuple[Any, int, list[Any] | None]] = {}
        self._reply_seconds = 0.0
        self._process = os.getpid()
        self._closed = False

    def close(self) -> None:
        self._closed = True
        while (connection := self._take_idle()) is not None:
            connection.disconnect()

    def run(self, calls: Sequence[Call]) -> Sequence[Any]:
        """Blocks. Gives a result or an error for each call."""
        connection, sent_at, replies = self._awaiting_reply.pop(id(calls), (None, 0, None))
        started = time.perf_counter()
        try:
            if connection is None:
                connection = self._take_idle() or self._connect()
                started, sent_at = time.perf_counter(), wall_clock()
                _send(connection, calls)
            replies = replies or self._receive(connection, len(calls))
            self._note_delay(started)
            # Only calls that did not start are sent again: a second `lease_due` or `create` would answer differently.
            if unknown := [index for index, reply in enumerate(replies) if isinstance(reply, self._server.no_script)]:
                self._server.load_scripts(connection)
                _send(connection, [calls[index] for index in unknown])
                for index, reply in zip(unknown, self._receive(connection, len(unknown)), strict=True):
                    replies[index] = reply
            unconfirmed = self._replicas.wait(connection) if self._may_await_replicas(calls) else None
        except self._server.failures as error:
            if connection is not None:
                connection.disconnect()
            return [self._server.translate(error) for _ in calls]
        results = self._conclude(connection, calls, replies, sent_at, None)
        if unconfirmed is None:
            return results
        return [unconfirmed if call.writes else result for call, result in zip(calls, results, strict=True)]

    def _may_await_replicas(self, calls: Sequence[Call]) -> bool:
        return not self._replicas.are_known_absent and any(call.writes for call in calls)

    def try_in_place(self, calls: Sequence[Call]) -> Sequence[Any] | None:
        """Wait a moment on the event loop for a small batch. If its reply is late, `run` takes over from there.

        The server reads so few bytes at once and answers them together, so a reply that has begun does not keep us.
        """
        if self._reply_seconds > _QUICK_SECONDS or sum([len(call.command) for call in calls]) > _SMALL_BYTES:
            return None
        if self._may_await_replicas(calls) or (connection := self._take_idle()) is None:
            return None
        started, sent_at = time.perf_counter(), wall_clock()
        try:
            _send(connection, calls)
            replies = self._receive(connection, len(calls)) if connection.can_read(2 * _QUICK_SECONDS) else None
        except self._server.failures as error:
            connection.disconnect()
            return [self._server.translate(error) for _ in calls]
        self._note_delay(started)
        if replies is None or any(isinstance(reply, self._server.no_script) for reply in replies):
            self._awaiting_reply[id(calls)] = (connection, sent_at, replies)
            return None
        return self._conclude(connection, calls, replies, sent_at, asyncio.get_running_loop())

    def _connect(self) -> Any:
        if self._closed:
            raise InvalidInputError(f"The store in Redis at {self._server.address} has been closed. Open a new one.")
        self._replicas.recount_soon()  # it may lead to another server
        return self._server.connect()

    def _take_idle(self) -> Any:
        if self._process != os.getpid():  # after a fork, the sockets are the parent's
            self._process, self._idle, self._awaiting_reply = os.getpid(), [], {}
        while True:
            try:
                connection = self._idle.pop()
            except IndexError:
                return None
            # One that the server has closed is found out now, while it is still certain that nothing was sent.
            try:
                if not connection.can_read(0):
                    return connection
            except self._server.failures:
                pass
            connection.disconnect()

    def _receive(self, connection: Any, count: int) -> list[Any]:
        replies = []
        for _ in range(count):
            try:
                replies.append(connection.read_response())
            except self._server.refusal as error:
                replies.append(error)
        return replies

    def _note_delay(self, started: float) -> None:
        # One slow reply, as during a log rewrite, says little about the server.
        took = min(time.perf_counter() - started, 4 * _QUICK_SECONDS)
        self._reply_seconds += (took - self._reply_seconds) / 16

    def _conclude(
        self,
        connection: Any,
        calls: Sequence[Call],
        replies: list[Any],
        sent_at: int,
        loop: asyncio.AbstractEventLoop | None,
    ) -> list[Any]:
        received_at, server_time, reusable = wall_clock(), None, not self._closed
        results, topics = [], []
        for call, reply in zip(calls, replies, strict=True):
            if isinstance(reply, Exception):
                results.append(self._server.translate(reply))
                reusable &= not self._server.is_wrong_node(reply)
                continue
            server_time, announced, result = reply
            results.append(call.read(result))
            if announced is not None:
                topics += announced.split("\n")
        if reusable:
            self._idle.append(connection)
        else:
            connection.disconnect()
        if server_time is not None:
            # The server read its clock between our two readings. Moving only as far as needed keeps `now` steady.
            self.clock_offset = min(max(self.clock_offset, server_time - received_at), server_time - sent_at)
        if topics:
            self._listeners.announce(list(dict.fromkeys(topics)), on_loop=loop)
        return results


def _send(connection: Any, calls: Sequence[Call]) -> None:
    connection.send_packed_command([b"".join([call.command for call in calls])], check_health=False)
