"""Holds back the answer to a write until the server's replicas have it, so that a failover cannot lose it."""

import time
from typing import Any

from flarestep.runtime._store import StoreUnavailableError
from flarestep.runtime.stores.redis._fitness import count_replicas, read_info
from flarestep.runtime.stores.redis._server import Server

_COUNT_EVERY_SECONDS = 2.0
_PATIENCE_MILLIS = 5000


class Replicas:
    def __init__(self, server: Server, key: str) -> None:
        self._server, self._count, self._counted_until = server, 0, 0.0
        # WAIT covers this connection's own writes, and a call that is repeated after a lost reply may have made none.
        self._mark = server.pack(("SET", f"{key}replicated", ""))

    @property
    def are_known_absent(self) -> bool:
        return self._server.accepts_data_loss or (not self._count and time.monotonic() < self._counted_until)

    def recount_soon(self) -> None:
        self._counted_until = 0.0

    def wait(self, connection: Any) -> StoreUnavailableError | None:
        """Blocks. Gives the error for the writes that were just made, if a replica has not confirmed them."""
        server = self._server
        if time.monotonic() >= self._counted_until:
            self._count = count_replicas(read_info(server.ask(connection, "INFO", "replication")))
            self._counted_until = time.monotonic() + _COUNT_EVERY_SECONDS
        if not (wanted := self._count):
            return None
        connection.send_packed_command([self._mark + server.pack(("WAIT", wanted, _PATIENCE_MILLIS))])
        server.read_unless_refused(connection)  # a full server refuses the mark, and still renews leases
        if (confirmed := connection.read_response()) >= wanted:
            return None
        self.recount_soon()
        return StoreUnavailableError(
            f"Redis at {server.address} made a write, but only {confirmed} of its {wanted} replicas confirmed it, so a "
            "failover could lose it. Mend or remove the replica that lags."
        )
