"""How to reach a Postgres server, what time it has, and what its errors mean."""

import os
import re
import socket
import struct
import weakref
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import psycopg

from flarestep.core.values._durations import wall_clock
from flarestep.core.values._errors import InvalidInputError
from flarestep.runtime._store import StoreUnavailableError
from flarestep.runtime.stores._fitness import inspection
from flarestep.runtime.stores._forks import ForkAware
from flarestep.runtime.stores.sql.postgres.link._address import Address
from flarestep.runtime.stores.sql.postgres.link._dialect import Dialect
from flarestep.runtime.stores.sql.postgres.link._fitness import refuse_if_unfit
from flarestep.runtime.stores.sql.postgres.link._wire import RefusedError, Wire

CLOCK = "floor(date_part('epoch', clock_timestamp()) * 1000)::bigint"
SYNCHRONOUS = "CASE current_setting('synchronous_commit') WHEN 'remote_apply' THEN 'remote_apply' ELSE 'on' END"
"""The setting under which a commit is on the disk of the server, and of its synchronous standbys."""

_SETTINGS = {
    "synchronous_commit": SYNCHRONOUS,
    "default_transaction_isolation": "'read committed'",
    # Giving up early and trying again breaks a deadlock before Postgres would pick a victim, who might be a user.
    "lock_timeout": "'250ms'",
    # So that a process which freezes or vanishes lets go of its rows.
    "idle_in_transaction_session_timeout": "'5s'",
    # Each query is written for an index. Statistics mislead here, since a queue is empty now and huge in a minute.
    "plan_cache_mode": "'force_generic_plan'",
    **dict.fromkeys(["enable_seqscan", "enable_bitmapscan", "enable_sort", "enable_mergejoin", "jit"], "'off'"),
    "max_parallel_workers_per_gather": "'0'",
}
_APPLY = "SELECT " + ", ".join(f"set_config('{name}', {value}, {{local}})" for name, value in _SETTINGS.items())
_INSPECT = f"SELECT {CLOCK}, pg_backend_pid()"
_DEFAULTS = {
    "connect_timeout": 10,
    "fallback_application_name": "flarestep",
    "keepalives_idle": 30,
    "target_session_attrs": "read-write",  # of several hosts, the primary
}
_DENIED = re.compile(r"authentication failed|no password supplied|pg_hba\.conf|does not exist|permission denied")
_NO_PRIVILEGE = "42501"


class Server(ForkAware):
    def __init__(self, address: Address, prepare: Callable[[psycopg.Connection[Any], Dialect], object]) -> None:
        """`prepare` sees to the tables."""
        self.address, self.dialect, self._prepare = address, Dialect(address.schema), prepare
        self.clock_offset = 0
        self._has_answered = False
        self._connections: set[weakref.ref[psycopg.Connection[Any]]] = set()
        self._forking: list[psycopg.Connection[Any]] = []
        super().__init__()

    def before_fork(self) -> None:
        self._forking = [each for reference in self._connections.copy() if (each := reference()) is not None]

    def after_fork(self, *, in_child: bool) -> None:
        # A child that kept the sockets would keep its parent's sessions alive, and closing them would end those.
        for connection in self._forking if in_child else ():
            with suppress(psycopg.Error), Path(os.devnull).open("wb") as nowhere:
                os.dup2(nowhere.fileno(), connection.fileno())
            connection.close()
        self._forking = []

    def connect(self, **parameters: Any) -> psycopg.Connection[Any]:
        """A plain connection in autocommit, with the server's own settings. Pass its errors to `translate`."""
        chosen = _DEFAULTS | self.address.parameters | parameters | {"client_encoding": "utf8"}
        connection = psycopg.connect(autocommit=True, prepare_threshold=None, **chosen)  # type: ignore[arg-type]
        _discard_unsent_on_close(connection.fileno())
        self._connections.add(weakref.ref(connection, self._connections.discard))
        return connection

    def inspect(self, connection: psycopg.Connection[Any]) -> bool:
        """Refuse a database that is unfit. True if the connection is to a pooler, which makes up a process id."""
        sent_at = wall_clock()
        ((server_time, process),) = connection.execute(_INSPECT)
        self.note_time(server_time, sent_at)
        with inspection(was_fit=self._has_answered):
            refuse_if_unfit(connection, self.address)
        return bool(process != connection.info.backend_pid)

    def open_wire(self) -> Wire:
        connection = self.connect()
        try:
            is_pooled = self.inspect(connection)
            self._prepare(connection, self.dialect)
            if not is_pooled:
                connection.execute(_APPLY.format(local="false"))
            self._has_answered = True
            return Wire(connection, self.dialect, (_APPLY.format(local="true"), ()) if is_pooled else None)
        except BaseException:
            connection.close()
            raise

    def note_time(self, server_time: int, sent_at: int) -> None:
        # The server read its clock between our two readings. Moving only as far as needed keeps `now` steady.
        self.clock_offset = min(max(self.clock_offset, server_time - wall_clock()), server_time - sent_at)

    def translate(self, error: Exception) -> Exception:
        """Our error for one of the connection's. Raise it unchained, since the other may hold a password."""
        if not isinstance(error, RefusedError | psycopg.Error | OSError):
            return error
        code = error.code if isinstance(error, RefusedError) else getattr(error, "sqlstate", None) or ""
        text = self.address.mask(" ".join(str(error).split())).rstrip(".")
        if code == _NO_PRIVILEGE or (not code and _DENIED.search(text)):
            remedy = "Check the database, the user and its password."
            if code:
                remedy = "Have the owner of the database run `flarestep migrate --grant ROLE` for this role."
            # Credentials that have worked are being rotated, and runs should wait that out.
            kind = StoreUnavailableError if self._has_answered else InvalidInputError
            return kind(f"Postgres at {self.address} refused access: {text}. {remedy}")
        if code.startswith(("22", "54")):  # a value that it cannot hold, which no second try would mend
            return InvalidInputError(f"Postgres at {self.address} cannot store a value: {text}. Pass a smaller one.")
        remedy = "Check that it is running, reachable and writable."
        if isinstance(error, RefusedError) and error.is_contention:
            remedy = "Another transaction holds the run. Look in pg_stat_activity for one that has been left open."
        return StoreUnavailableError(f"Postgres at {self.address} is unavailable: {text}. {remedy}")


def _discard_unsent_on_close(descriptor: int) -> None:
    """Otherwise the kernel goes on sending a call that timed out, and it could land on top of a later one."""
    with suppress(OSError):
        borrowed = socket.socket(fileno=descriptor)
        try:
            borrowed.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        finally:
            borrowed.detach()
