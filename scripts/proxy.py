"""A TCP proxy from one loopback port to another, which stands in for a network: slow, silent or cut."""

import asyncio
import selectors
import threading
from contextlib import suppress
from typing import Self

from scripts.ports import LOOPBACK, free_port

__all__ = ["Proxy"]


class _Side(asyncio.Protocol):
    def __init__(self, proxy: "Proxy", other: "_Side | None" = None) -> None:
        self._proxy, self._other = proxy, other
        self.transport: asyncio.Transport

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        assert isinstance(transport, asyncio.Transport)
        self.transport = transport
        self._proxy.open.add(transport)
        if self._other is None:
            transport.pause_reading()
            self._connecting = asyncio.ensure_future(self._connect())

    async def _connect(self) -> None:
        try:
            _, self._other = await self._proxy.loop.create_connection(
                lambda: _Side(self._proxy, self), LOOPBACK, self._proxy.target
            )
        except OSError:
            return self.transport.abort()
        if self.transport.is_closing():
            return self._other.transport.abort()
        return self.transport.resume_reading()

    def data_received(self, data: bytes) -> None:
        if self._other is not None and not self._proxy.is_silent:
            self._proxy.loop.call_later(self._proxy.delay, self._other.transport.write, data)

    def connection_lost(self, error: Exception | None) -> None:
        self._proxy.open.discard(self.transport)
        if self._other is not None:
            self._proxy.loop.call_later(self._proxy.delay, self._other.transport.close)


class Proxy:
    """Runs on a thread of its own. It adds `round_trip` seconds to a request and its reply together."""

    def __init__(self, target: int, *, round_trip: float = 0) -> None:
        self.port, self.target, self.delay = free_port(), target, round_trip / 2
        self.is_silent = False
        """While this is set, whatever is sent either way is lost."""
        self.open: set[asyncio.Transport] = set()
        self.loop = asyncio.SelectorEventLoop(selectors.SelectSelector())  # epoll rounds a wait up to a millisecond
        self._thread = threading.Thread(target=self.loop.run_forever, daemon=True)

    def __enter__(self) -> Self:
        self._thread.start()
        listening = self.loop.create_server(lambda: _Side(self), LOOPBACK, self.port)
        self._server = asyncio.run_coroutine_threadsafe(listening, self.loop).result()
        return self

    def __exit__(self, *_: object) -> None:
        self.loop.call_soon_threadsafe(self._server.close)
        self.cut()
        self.loop.call_soon_threadsafe(self.loop.stop)
        self._thread.join()
        self.loop.close()

    def url_for(self, url: str) -> str:
        return url.replace(f"{LOOPBACK}:{self.target}", f"{LOOPBACK}:{self.port}")

    def cut(self) -> None:
        """Drop every connection."""

        async def abort() -> None:
            for transport in list(self.open):
                with suppress(OSError):
                    transport.abort()

        asyncio.run_coroutine_threadsafe(abort(), self.loop).result()
