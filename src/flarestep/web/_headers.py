"""A deadline for a request's headers. uvicorn has none, so a client that stalls in them would keep its socket."""

import asyncio
from typing import Any

from uvicorn.protocols.http.auto import AutoHTTPProtocol

DEADLINE_SECONDS = 10.0


class ImpatientProtocol(AutoHTTPProtocol):  # type: ignore[misc, valid-type]
    """The time runs from the connection, or from the first byte after an answer. More bytes do not extend it."""

    _hang_up: asyncio.TimerHandle | None = None

    def connection_made(self, transport: Any) -> None:
        super().connection_made(transport)
        self._start_clock()

    def data_received(self, data: bytes) -> None:
        super().data_received(data)
        if self.cycle is not None and not self.cycle.response_complete:
            self._stop_clock()
        elif self._hang_up is None:
            self._start_clock()

    def connection_lost(self, exc: Exception | None) -> None:
        self._stop_clock()
        super().connection_lost(exc)

    def _start_clock(self) -> None:
        self._hang_up = asyncio.get_running_loop().call_later(DEADLINE_SECONDS, self.transport.close)

    def _stop_clock(self) -> None:
        if self._hang_up is not None:
            self._hang_up.cancel()
            self._hang_up = None
