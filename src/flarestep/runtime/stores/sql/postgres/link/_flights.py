"""Drives scripts. An event loop waits for their replies itself, so it goes on working while Postgres does."""

import asyncio
import sys
import threading
import time
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from typing import Any

from flarestep.core.values._durations import wall_clock
from flarestep.runtime.stores._batcher import may_have_more
from flarestep.runtime.stores._forks import ForkAware
from flarestep.runtime.stores.sql.postgres.link._dialect import Result
from flarestep.runtime.stores.sql.postgres.link._herald import Herald
from flarestep.runtime.stores.sql.postgres.link._pool import Pool
from flarestep.runtime.stores.sql.postgres.link._scripts import UNDECIDED, Batch, Script
from flarestep.runtime.stores.sql.postgres.link._wire import REPLY_SECONDS, RefusedError, Wire, no_reply

# While replies are quicker than this, a lone call on an idle loop waits for its own in place, which costs less.
_QUICK_SECONDS = 0.0005


class Flight:
    """A script on its way. `land` gets an answer or an error for each of its `size` calls, on the loop."""

    __slots__ = ("answers", "batch", "error", "land", "loop", "script", "sent_at", "size", "timer", "untold", "wire")

    wire: Wire
    loop: asyncio.AbstractEventLoop
    land: Callable[["Flight"], None]

    def __init__(self, script: Script, batch: Batch, size: int) -> None:
        self.script, self.batch, self.size = script, batch, size
        self.answers: Sequence[Any] | None = None
        self.error: Exception | None = None
        self.timer: asyncio.TimerHandle | None = None
        self.sent_at = 0
        self.untold: Collection[str] = ()


class Flights(ForkAware):
    def __init__(self, pool: Pool, herald: Herald, most_on_loops: int) -> None:
        self._pool, self._server, self._herald = pool, pool.server, herald
        self._most_on_loops = 0 if sys.platform == "win32" else most_on_loops  # whose loop cannot watch a socket
        self._on_loops: set[Flight] = set()
        self._lock = threading.Lock()
        self._reply_seconds = 0.0
        super().__init__()

    def after_fork(self, *, in_child: bool) -> None:
        if in_child:
            self._on_loops, self._lock = set(), threading.Lock()

    def close(self) -> None:
        self._drop_stranded()

    def run(self, flight: Flight) -> None:
        """Blocks until the flight has its answers."""
        try:
            with self._pool.borrowed() as flight.wire:
                self._resume(flight, None)
                while flight.answers is None:
                    try:
                        results: list[Result] | RefusedError = flight.wire.receive()
                    except RefusedError as refusal:
                        results = refusal
                    self._resume(flight, results)
        except Exception as error:
            self._fail(flight, error)

    def launch(self, flight: Flight, loop: asyncio.AbstractEventLoop, land: Callable[[Flight], None]) -> None:
        flight.loop, flight.land = loop, land
        if not self._board(flight):
            return self._pool.in_thread(lambda: self._run_for_loop(flight))
        try:
            self._resume(flight, None)
            started, is_alone = time.perf_counter(), flight.size == 1 and len(self._on_loops) == 1
            if is_alone and flight.answers is None and not may_have_more(loop):
                self._wait_in_place(flight, started)
            if flight.answers is None:
                flight.timer = loop.call_later(REPLY_SECONDS, self._on_silence, flight)
                loop.add_reader(flight.wire.socket, self._on_ready, flight)
                return self._watch_sending(flight)
        except Exception as error:
            self._fail(flight, error)
        self._end(flight)

    def _board(self, flight: Flight) -> bool:
        """Give it an idle connection, if the loops may have another. Only a thread may wait for a new one."""
        if len(self._on_loops) >= self._most_on_loops:
            self._drop_stranded()
        with self._lock:
            if len(self._on_loops) >= self._most_on_loops or (wire := self._pool.take_idle()) is None:
                return False
            flight.wire = wire
            self._on_loops.add(flight)
            return True

    def _drop_stranded(self) -> None:
        with self._lock:
            for flight in [flight for flight in self._on_loops.copy() if flight.loop.is_closed()]:
                self._on_loops.discard(flight)
                flight.wire.close()

    def _run_for_loop(self, flight: Flight) -> None:
        self.run(flight)
        with suppress(RuntimeError):  # the loop has closed
            flight.loop.call_soon_threadsafe(flight.land, flight)

    def _wait_in_place(self, flight: Flight, started: float) -> None:
        if self._reply_seconds > _QUICK_SECONDS:
            self._reply_seconds *= 0.999  # so that it is tried again now and then
            return
        while flight.answers is None and flight.wire.wait(max(started + 2 * _QUICK_SECONDS - time.perf_counter(), 0)):
            self._advance(flight)
        took = 4 * _QUICK_SECONDS if flight.answers is None else time.perf_counter() - started
        self._reply_seconds += (took - self._reply_seconds) / 16

    def _watch_sending(self, flight: Flight) -> None:
        if flight.wire.is_sending:
            flight.loop.add_writer(flight.wire.socket, self._on_writable, flight)

    def _on_writable(self, flight: Flight) -> None:
        flight.loop.remove_writer(flight.wire.socket)
        self._on_ready(flight)

    def _on_ready(self, flight: Flight) -> None:
        try:
            self._advance(flight)
        except Exception as error:
            self._fail(flight, error)
        if flight.answers is None:
            self._watch_sending(flight)
        else:
            self._end(flight)

    def _on_silence(self, flight: Flight) -> None:
        self._on_ready(flight)  # it may be this process that has stood still
        if flight.answers is None:
            self._fail(flight, no_reply())
            self._end(flight)

    def _advance(self, flight: Flight) -> None:
        try:
            results: list[Result] | RefusedError | None = flight.wire.advance()
        except RefusedError as refusal:
            results = refusal
        if results is not None:
            self._resume(flight, results)

    def _resume(self, flight: Flight, results: list[Result] | RefusedError | None) -> None:
        script, batch = flight.script, flight.batch
        if flight.untold:
            self._herald.tell_soon(flight.untold)
        try:
            queries, topics = script.throw(results) if isinstance(results, RefusedError) else script.send(results)  # type: ignore[arg-type]
        except StopIteration as end:
            flight.answers = end.value
            if batch.server_time is not None:
                self._server.note_time(batch.server_time, flight.sent_at)
        else:
            flight.sent_at = flight.sent_at or wall_clock()
            notices = self._herald.notices_now(topics)
            flight.untold = () if notices else topics
            flight.wire.send_transaction(queries, notices)

    def _fail(self, flight: Flight, error: Exception) -> None:
        """What was refused has been undone, and one call may be to blame, so each then gets a try of its own."""
        is_undone = isinstance(error, RefusedError | UnicodeError | TypeError)
        flight.error = error
        flight.answers = [UNDECIDED if is_undone else self._server.translate(error)] * flight.size

    def _end(self, flight: Flight) -> None:
        if flight.timer is not None:
            flight.timer.cancel()
            for unwatch in (flight.loop.remove_writer, flight.loop.remove_reader):
                with suppress(OSError):  # libpq has closed the socket
                    unwatch(flight.wire.socket)
        self._pool.give_back(flight.wire, flight.error)
        self._on_loops.discard(flight)
        flight.land(flight)
