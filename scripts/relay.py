"""A TCP relay between two loopback ports, which loses messages as a network can."""

import socket
import threading
from collections import deque
from contextlib import suppress
from typing import Literal, Self, TypeAlias

from scripts.ports import LOOPBACK, free_port

__all__ = ["Loss", "Relay"]

Loss: TypeAlias = Literal["request", "reply", "delay"]
"""The client's connection breaks, and the message never arrives; arrives; or arrives only after `release`."""


class Relay:
    def __init__(self, server_port: int) -> None:
        self._server_port, self.port = server_port, free_port()
        self._listener = socket.create_server((LOOPBACK, self.port), backlog=256)
        self._sockets: set[socket.socket] = set()
        self._losses: deque[tuple[bytes, Loss]] = deque()
        self._lock, self._released = threading.Lock(), threading.Event()
        self.release = self._released.set
        self.lost = 0

    def __enter__(self) -> Self:
        threading.Thread(target=self._accept, daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        _shut(self._listener)
        self._listener.close()
        self.release()
        self.drop_all()

    def lose(self, marker: bytes, how: Loss) -> None:
        """Strike the next message to the server that contains `marker`."""
        self._losses.append((marker, how))

    def drop_all(self) -> None:
        _shut(*self._sockets.copy())

    def _accept(self) -> None:
        with suppress(OSError):
            while True:
                threading.Thread(target=self._serve, args=(self._listener.accept()[0],), daemon=True).start()

    def _serve(self, client: socket.socket) -> None:
        with client, suppress(OSError), socket.create_connection((LOOPBACK, self._server_port)) as server:
            for each in (client, server):
                each.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            self._sockets |= {client, server}
            (answering := threading.Thread(target=_pass_on, args=(server, client), daemon=True)).start()
            try:
                self._pass_on_requests(client, server)
            finally:
                self._sockets -= {client, server}
                _shut(server, how=socket.SHUT_WR)
                answering.join()

    def _pass_on_requests(self, client: socket.socket, server: socket.socket) -> None:
        while message := client.recv(65536):
            if (how := self._loss_for(message)) is None:
                server.sendall(message)
                continue
            _shut(client)
            if how == "delay":
                self._released.wait()
            if how != "request":
                server.sendall(message)
            return

    def _loss_for(self, message: bytes) -> Loss | None:
        with self._lock:
            if not self._losses or self._losses[0][0] not in message:
                return None
            self.lost += 1
            return self._losses.popleft()[1]


def _pass_on(server: socket.socket, client: socket.socket) -> None:
    with suppress(OSError):
        while message := server.recv(65536):
            client.sendall(message)
    _shut(client)


def _shut(*sockets: socket.socket, how: int = socket.SHUT_RDWR) -> None:
    for each in sockets:
        with suppress(OSError):
            each.shutdown(how)
