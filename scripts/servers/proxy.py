"""A TCP proxy from one loopback port to another, which stands in for a network: slow, silent, lossy or cut."""

import asyncio
import selectors
import threading
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Literal, Self, TypeAlias

from scripts.servers.ports import LOOPBACK, free_port

__all__ = ["Loss", "Proxy"]

Loss: TypeAlias = Literal["request", "reply", "delay"]
"""The client's connection breaks, and the message never arrives; arrives; or arrives only after `release`."""


class _Side(asyncio.Protocol):
    def __init__(self, proxy: "Proxy", other: "_Side | None" = None) -> None:
        self._proxy, self._other, self._is_client = proxy, other, other is None
        self.transport: asyncio.Transport

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        assert isinstance(transport, asyncio.Transport)
        self.transport = transport
        self._proxy.open.add(transport)
        if self._is_client:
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
        if self._other is None or self._proxy.is_silent:
            return
        if self._is_client and (loss := self._proxy.loss_for(data)):
            server, self._other = self._other, None
            self.transport.abort()
            finish = partial(server.hear_last, b"" if loss == "request" else data)
            self._proxy.delayed.append(finish) if loss == "delay" else finish()
        else:
            self._proxy.loop.call_later(self._proxy.delay, self._other.pass_on, data)

    def pass_on(self, data: bytes) -> None:
        if not self.transport.is_closing():
            self.transport.write(data)

    def hear_last(self, data: bytes) -> None:
        """It is only half closed, since a reset could keep the server from acting on the message."""
        self.pass_on(data)
        with suppress(OSError):
            self.transport.write_eof()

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
        self.lost = 0
        self._losses: deque[tuple[bytes, Loss]] = deque()
        self.delayed: list[Callable[[], None]] = []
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

    def lose(self, marker: bytes, how: Loss) -> None:
        """Strike the next message to the server that contains `marker`."""
        self._losses.append((marker, how))

    def loss_for(self, message: bytes) -> Loss | None:
        if not self._losses or self._losses[0][0] not in message:
            return None
        self.lost += 1
        return self._losses.popleft()[1]

    def release(self) -> None:
        while self.delayed:
            self.loop.call_soon_threadsafe(self.delayed.pop(0))

    def cut(self) -> None:
        """Drop every connection."""

        async def abort() -> None:
            for transport in list(self.open):
                with suppress(OSError):
                    transport.abort()

        asyncio.run_coroutine_threadsafe(abort(), self.loop).result()
