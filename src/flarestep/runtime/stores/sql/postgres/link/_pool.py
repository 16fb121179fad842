"""A store's connections, and the threads that may block on them.

The pool needs no count of its own, because its borrowers are bounded: so many threads, so many round trips on event
loops, and one renewal. psycopg's pool would hide why a connection failed, and could not serve a loop without waiting.
"""

import queue
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from flarestep.core.values._errors import InvalidInputError
from flarestep.runtime.stores._forks import ForkAware
from flarestep.runtime.stores.sql.postgres.link._server import Server
from flarestep.runtime.stores.sql.postgres.link._wire import RefusedError, Wire

_READ_ONLY = "25006"


class Pool(ForkAware):
    def __init__(self, server: Server, threads: int) -> None:
        self.server, self._most_threads = server, threads
        self.is_closed = False
        self._start_afresh()
        super().__init__()

    def _start_afresh(self) -> None:
        self._idle: list[Wire] = []
        self._jobs: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._threads: list[threading.Thread] = []
        self._unfinished = 0
        self._lock = threading.Lock()

    def after_fork(self, *, in_child: bool) -> None:
        if in_child:
            self._start_afresh()

    def close(self) -> None:
        with self._lock:
            self.is_closed, threads, self._threads = True, self._threads, []
        for _ in threads:
            self._jobs.put(None)
        for thread in threads:
            thread.join()
        self._close_idle()

    def _close_idle(self) -> None:
        while (wire := self.take_idle()) is not None:
            wire.close()

    def take_idle(self) -> Wire | None:
        while True:
            try:
                wire = self._idle.pop()
            except IndexError:
                return None
            # One that the server has closed is found out now, while it is still certain that nothing was sent.
            if not wire.wait(0):
                return wire
            wire.close()

    def give_back(self, wire: Wire, error: BaseException | None = None) -> None:
        # After a failover, a new connection may lead to the server that takes writes.
        if wire.is_busy or (isinstance(error, RefusedError) and error.code == _READ_ONLY):
            return wire.close()
        self._idle.append(wire)
        if self.is_closed:
            self._close_idle()

    @contextmanager
    def borrowed(self) -> Iterator[Wire]:
        """Blocks."""
        if self.is_closed:
            raise InvalidInputError(f"The store in Postgres at {self.server.address} has been closed. Open a new one.")
        wire = self.take_idle() or self.server.open_wire()
        try:
            yield wire
        except BaseException as error:
            self.give_back(wire, error)
            raise
        self.give_back(wire)

    def in_thread(self, job: Callable[[], None]) -> None:
        """The job must not raise. Once the pool is closed it is done at once, since all it can do is fail."""
        with self._lock:
            if not self.is_closed:
                self._unfinished += 1
                if len(self._threads) < min(self._unfinished, self._most_threads):
                    self._threads.append(threading.Thread(target=self._serve, name="flarestep-store", daemon=True))
                    self._threads[-1].start()
                return self._jobs.put(job)
        job()

    def _serve(self) -> None:
        while job := self._jobs.get():
            job()
            del job  # or it would keep its values in memory
            with self._lock:
                self._unfinished -= 1
