"""The connections of steps' transactions. They are apart from the store's, which a slow body must not hold."""

import os
import socket
import threading
from contextlib import closing, suppress
from typing import Any

import psycopg

from flarestep.runtime.process._threads import Threads
from flarestep.runtime.stores._forks import ForkAware
from flarestep.runtime.stores.sql.postgres.link._server import Server
from flarestep.runtime.stores.sql.postgres.transactions._lent import LentAsyncConnection

_CANCEL_SECONDS = 5.0
_DEAD_PEER_MILLIS = 30_000


class _Opened(psycopg.Connection[Any]):
    def __del__(self, *_: Any) -> None:
        """One that is abandoned is meant to be closed by being dropped, which is no reason to warn."""


class Line:
    def __init__(self, server: Server) -> None:
        opened = server.connect(**{"tcp_user_timeout": _DEAD_PEER_MILLIS} | server.address.parameters)
        opened.__class__ = _Opened
        self._connection, self.pgconn = opened, opened.pgconn
        # A descriptor of its own, since libpq closes the other when it fails, and its number is then used again.
        self._socket = socket.socket(fileno=os.dup(self.pgconn.socket))
        self._own = LentAsyncConnection(self.pgconn)
        self._own.prepare_threshold = None

    async def execute(self, statements: str, values: Any = None) -> None:
        if not self._own.autocommit:
            await self._own.set_autocommit(True)
        await self._own.execute(statements, values)

    @property
    def status(self) -> psycopg.pq.TransactionStatus:
        return psycopg.pq.TransactionStatus(self.pgconn.transaction_status)

    @property
    def is_broken(self) -> bool:
        return self.pgconn.status != psycopg.pq.ConnStatus.OK

    def close(self) -> None:
        self._connection.close()
        self._socket.close()

    def abandon(self) -> None:
        """Have the server roll back. A thread may be inside libpq, so the connection is not closed, only dropped."""
        threading.Thread(target=self._cut, name="flarestep-rollback", daemon=True).start()

    def _cut(self) -> None:
        with suppress(psycopg.Error):  # a server at work on a statement would not notice that its client has gone
            self._connection.cancel_safe(timeout=_CANCEL_SECONDS)
        with self._socket, suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)


class Lines(ForkAware):
    """Its borrowers are bounded, so it needs no count of its own."""

    def __init__(self, server: Server) -> None:
        self._server = server
        self._idle: list[Line] = []
        self._is_closed = False
        super().__init__()

    def after_fork(self, *, in_child: bool) -> None:
        if in_child:  # closing one would say goodbye on the parent's behalf
            _inherited.extend(self._idle)
            self._idle = []

    async def take(self) -> Line:
        with suppress(IndexError):
            return self._idle.pop()
        with closing(Threads()) as threads:
            line: Line = await threads.run(lambda: Line(self._server))
            return line

    def give_back(self, line: Line) -> None:
        self._idle.append(line)
        if self._is_closed:
            self.close_idle()

    def close_idle(self) -> None:
        with suppress(IndexError):
            while True:
                self._idle.pop().close()

    def close(self) -> None:
        self._is_closed = True
        self.close_idle()


_inherited: list[Line] = []
