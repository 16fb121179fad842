"""A real redis-server that a test, a benchmark or a fault run can kill and start again."""

import subprocess
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Self

from scripts.servers.ports import LOOPBACK, free_port

__all__ = ["RedisServer"]

_START_SECONDS = 30
_DURABLE = {"appendonly": "yes", "appendfsync": "always", "save": ""}


class RedisServer:
    """Keeps its data and its log in `folder`. `settings` are redis.conf directives, and override the durable ones."""

    def __init__(self, folder: Path, *, settings: Mapping[str, str] = {}) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self.port = free_port()
        self.url = f"redis://{LOOPBACK}:{self.port}/0"
        self.log = folder / "redis.log"
        self._settings = {**_DURABLE, **settings, "bind": LOOPBACK, "port": str(self.port), "dir": str(folder)}
        self._process: subprocess.Popen[bytes] | None = None

    def __enter__(self) -> Self:
        self.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.kill()

    def start(self) -> None:
        """Return once the server has loaded its data, or raise `RuntimeError` with its output."""
        if self._process is not None:
            raise RuntimeError(f"The server at {self.url} is already started; kill() it first")
        options = [word for name, value in self._settings.items() for word in (f"--{name}", value)]
        with self.log.open("wb") as log:
            self._process = subprocess.Popen(["redis-server", *options], stdout=log, stderr=log)
        deadline = time.monotonic() + _START_SECONDS
        while b"Ready to accept connections" not in self.log.read_bytes():
            if self._process.poll() is not None or time.monotonic() > deadline:
                self.kill()
                raise RuntimeError(f"redis-server did not start:\n{self.log.read_text()}")
            time.sleep(0.01)

    def kill(self) -> None:
        """End the server as a crash would. Its data and its port are kept for the next `start`."""
        if self._process is not None:
            self._process.kill()
            self._process.wait()
            self._process = None
