"""The witness: a log that every process appends to, and a file for each effect, both outside flarestep's store."""

import os
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path


class Log:
    def __init__(self, folder: Path) -> None:
        self.path, self._fired = folder / "witness.log", folder / "fired"
        self._fired.mkdir(exist_ok=True)
        self._file = os.open(self.path, os.O_WRONLY | os.O_APPEND | os.O_CREAT)
        self.release = "1"
        """That of a Worker, each of whose executions asks for it."""

    def write(self, text: str) -> None:
        kind, *subject = text.split()
        if kind == "fire":
            self._mark_fired(*subject)
        else:
            os.write(self._file, f"{time.time()} {os.getpid()} {text}\n".encode())

    def _mark_fired(self, run: str, step: str) -> None:
        # One write is both the effect and its evidence, so no kill can come between the two.
        with (self._fired / f"{run} {step}").open("ab", buffering=0) as file:
            file.write(f"{time.time()} {os.getpid()} fire {run} {step}\n".encode())

    def has_fired(self, run: str, step: str) -> bool:
        path = self._fired / f"{run} {step}"
        return path.exists() and path.stat().st_size > 0

    def read(self) -> str:
        return "".join(path.read_text() for path in [self.path, *self._fired.iterdir()])


@contextmanager
def serve_log(log: Log) -> Iterator[str]:
    """The log over loopback HTTP, for a Worker. Gives its URL."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self) -> None:
            length = int(self.headers["content-length"])
            if len(body := self.rfile.read(length)) == length:
                log.write(body.decode())
            self._answer(200)

        def do_GET(self) -> None:
            if self.path == "/release":
                return self._answer(200, log.release.encode())
            return self._answer(200 if log.has_fired(*self.path.strip("/").split("/")) else 404)

        def _answer(self, status: int, body: bytes = b"") -> None:
            self.send_response(status)
            self.send_header("content-length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

        def log_message(self, format: str, *args: object) -> None:
            pass

    class Server(ThreadingHTTPServer):
        request_queue_size = 256

        def handle_error(self, request: object, client_address: object) -> None:
            """A killed Worker drops its connections."""

    with Server(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_address[1]}"
        finally:
            server.shutdown()
