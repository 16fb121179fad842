"""One connection, on which any number of statements share a round trip.

It uses psycopg's binding of libpq. A cursor takes several times the CPU for a statement, and only the binding lets an
event loop and a thread take turns on one connection.
"""

import select
import time
from collections.abc import Callable, Sequence
from typing import Any

import psycopg
from psycopg import pq

from flarestep.runtime.stores.sql.postgres.link._dialect import Dialect, Query, Result, unescape

REPLY_SECONDS = 10.0
PATIENCE_SECONDS = 5.0
"""For how long a call is tried again while others have its rows."""
BEGIN: Query = ("BEGIN ISOLATION LEVEL READ COMMITTED", ())
COMMIT: Query = ("COMMIT", ())

_MOST_PREPARED = 400
_CONTENTION = ("55P03", "40P01", "40001")  # a lock's timeout, a deadlock, a conflict
_INTEGERS = {20, 21, 23, 1700}
_BOOLEAN = 16
_SYNC, _ROWS, _DONE, _ERROR = map(
    int, (pq.ExecStatus.PIPELINE_SYNC, pq.ExecStatus.TUPLES_OK, pq.ExecStatus.COMMAND_OK, pq.ExecStatus.FATAL_ERROR)
)


class RefusedError(Exception):
    """Postgres refused a statement and undid its transaction. The connection is still good."""

    def __init__(self, code: str, message: str) -> None:
        super().__init__(message)
        self.code, self.is_contention = code, code in _CONTENTION


class Wire:
    """Any error but `RefusedError` leaves it unknown what took effect, and the wire `is_busy` for good."""

    def __init__(self, connection: psycopg.Connection[Any], dialect: Dialect, settings: Query | None) -> None:
        """`settings` begins each transaction behind a pooler, where nothing lasts from one to the next."""
        self._connection, self._pq, self._encode = connection, connection.pgconn, dialect.encode
        self.opening: list[Query] = [] if settings is None else [settings]
        self.socket = self._pq.socket
        self._poll = select.poll() if hasattr(select, "poll") else None  # which Windows lacks
        self.is_busy = self.is_sending = False
        self._names: dict[str, bytes] = {}
        self._last_name = 0
        self._expected: list[str | None] = []  # the next result last; a text stands for its preparation
        self._results: list[Result] = []
        self._wanted = slice(0, 0)
        self._needed, self._has_hints = 0, False
        self._refusal: RefusedError | None = None
        self._pq.enter_pipeline_mode()

    def close(self) -> None:
        self._connection.close()

    def send_transaction(self, queries: Sequence[Query], hints: Sequence[Query] = ()) -> None:
        """Begin a round trip that is a whole transaction. The `hints` follow its commit, and may fail unnoticed."""
        if not hints and not self.opening:
            return self.send(queries)
        self.send([BEGIN, *self.opening, *queries, COMMIT], hints)
        self._wanted = slice(1 + len(self.opening), self._needed - 1)

    def send(self, queries: Sequence[Query], hints: Sequence[Query] = ()) -> None:
        # First, since a value that cannot be encoded must leave no trace.
        commands = [self._encode(sql, values) for sql, values in (*queries, *hints)]
        self.is_busy, self._results, self._refusal = True, [], None
        self._wanted, self._needed, self._has_hints = slice(0, len(queries)), len(queries), bool(hints)
        connection, expected = self._pq, self._expected
        for text, encoded in commands:
            name = self._names.get(text)
            if name is None and not self.opening and len(self._names) < _MOST_PREPARED:
                self._last_name += 1
                name = self._names[text] = b"flarestep%d" % self._last_name
                connection.send_prepare(name, text.encode())
                expected.append(text)
            if name is None:
                connection.send_query_params(text.encode(), encoded)
            else:
                connection.send_query_prepared(name, encoded)
            expected.append(None)
        expected.reverse()
        self._sync()

    def _sync(self) -> None:
        self._pq.pipeline_sync()
        self.is_sending = bool(self._pq.flush())

    def advance(self) -> list[Result] | None:
        """Do what can be done without waiting. Gives the results once the round trip is over."""
        connection = self._pq
        connection.consume_input()
        if self.is_sending:
            self.is_sending = bool(connection.flush())
        while not connection.is_busy():
            if (result := connection.get_result()) is None:
                if connection.status == pq.ConnStatus.BAD:
                    raise ConnectionError("the server closed the connection")
            elif (status := result.status) != _SYNC:
                self._take(result, status)
            elif self._refusal is None:
                self.is_busy = False
                return self._results[self._wanted]
            elif connection.transaction_status == pq.TransactionStatus.INERROR:
                connection.send_query_params(b"ROLLBACK", None)
                self._expected.append(None)
                self._sync()
            else:
                self.is_busy = False
                raise self._refusal
        return None

    def _take(self, result: pq.abc.PGresult, status: int) -> None:
        preparing = self._expected.pop() if self._expected else None
        if status == _ROWS:
            self._results.append(Result(rows := _rows_of(result), len(rows)))
        elif status == _DONE:
            if preparing is None:
                self._results.append(Result([], result.command_tuples or 0))
        else:
            if preparing is not None:
                del self._names[preparing]
            if status == _ERROR:
                self._note_error(result)

    def _note_error(self, result: pq.abc.PGresult) -> None:
        # The detail is left out, since it can quote a row.
        fields = pq.DiagnosticField
        severity, code, message = (
            (result.error_field(field) or b"").decode(errors="replace")
            for field in (fields.SEVERITY_NONLOCALIZED, fields.SQLSTATE, fields.MESSAGE_PRIMARY)
        )
        if severity != "ERROR" or code.startswith("08"):
            raise ConnectionError(message or "the server closed the connection")
        if not self._has_hints or len(self._results) < self._needed:
            self._refusal = self._refusal or RefusedError(code, message)

    def wait(self, seconds: float) -> bool:
        """Whether there is something to `advance` on within that time."""
        if self._poll is None:
            return any(select.select([self.socket], [self.socket] if self.is_sending else [], [], seconds))
        self._poll.register(self.socket, select.POLLIN | select.POLLOUT if self.is_sending else select.POLLIN)
        return bool(self._poll.poll(seconds * 1000))

    def receive(self) -> list[Result]:
        """Blocks until the round trip is over."""
        deadline = time.monotonic() + REPLY_SECONDS
        while self.wait(max(deadline - time.monotonic(), 0)):
            if (results := self.advance()) is not None:
                return results
        raise no_reply()


def no_reply() -> TimeoutError:
    return TimeoutError(f"it has not answered for {REPLY_SECONDS:g} seconds")


def _text(value: bytes) -> str:
    return unescape(value.decode())


def _rows_of(result: pq.abc.PGresult) -> list[Any]:
    if not (count := result.ntuples):
        return []
    readers: list[tuple[int, Callable[[bytes], Any]]] = [
        (column, int if (kind := result.ftype(column)) in _INTEGERS else b"t".__eq__ if kind == _BOOLEAN else _text)
        for column in range(result.nfields)
    ]
    get = result.get_value
    return [
        tuple([None if (value := get(row, column)) is None else read(value) for column, read in readers])
        for row in range(count)
    ]
