"""Loopback ports for servers that tests start, kill and start again."""

import random
import socket
from contextlib import suppress

__all__ = ["LOOPBACK", "free_port", "is_listening"]

LOOPBACK = "127.0.0.1"

# Below the ports that Linux and macOS hand out by themselves, so none is taken while its server is down.
_PORTS = range(20_000, 32_768)
_reservations: list[socket.socket] = []


def free_port() -> int:
    """A TCP port that no other caller, in any process, is given until this process ends.

    The reservation is a UDP socket with the same number, which does not stand in the server's way.
    """
    for port in random.SystemRandom().sample(_PORTS, 100):
        with suppress(OSError), socket.socket(type=socket.SOCK_DGRAM) as reservation:
            reservation.bind((LOOPBACK, port))
            socket.create_server((LOOPBACK, port)).close()
            _reservations.append(reservation.dup())
            return port
    raise RuntimeError(f"Found no free port from {_PORTS.start} to {_PORTS[-1]}")


def is_listening(port: int) -> bool:
    with socket.socket() as client:
        return client.connect_ex((LOOPBACK, port)) == 0
