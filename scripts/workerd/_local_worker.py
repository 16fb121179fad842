"""One `wrangler dev` server that can be killed and started again."""

import contextlib
import http.client
import os
import re
import shutil
import signal
import subprocess
import tempfile
import time
from collections.abc import Mapping, Sequence
from datetime import datetime
from functools import partial
from pathlib import Path
from typing import Self

from scripts.servers.ports import LOOPBACK, free_port, is_listening
from scripts.workerd._layout import lay_out
from scripts.workerd._wrangler import run_wrangler, wrangler_command, wrangler_environment

_START_SECONDS = 120
_POLL_SECONDS = 0.05
_SHORTCUTS = {"X_LOCAL_OBSERVABILITY": "false", "MINIFLARE_WORKERD_V8_FLAGS": "--no-wasm-inlining"}
_START_FAILURE = "The Workers runtime failed to start"
_IMPORT_MARK = re.compile(r"^--- (\S+) \w+\n\[shim\] import (started|finished)$", re.MULTILINE)


class LocalWorker:
    """The Python Worker that the wrangler.toml at `config` describes, served by workerd on a loopback port.

    `variables` join the Worker's `env`, `sources` (packages or files) its import path, and `requirements` its vendored
    wheels. The code is copied at construction. Leaving the `with` block deletes the state and the log.

    `shortcuts` save much CPU time: bytecode comes from a cache, whatever the configuration says, V8 optimises less,
    and wrangler collects no traces. Turn them off to measure a Worker.
    """

    def __init__(
        self,
        config: Path,
        *,
        variables: Mapping[str, str] = {},
        sources: Sequence[Path] = (),
        requirements: Sequence[str] = (),
        shortcuts: bool = True,
    ) -> None:
        self._temporary = tempfile.TemporaryDirectory(prefix="workerd-")
        self._folder = Path(self._temporary.name)
        self._project = self._folder / "project"
        self._process: subprocess.Popen[bytes] | None = None
        self._settings = _SHORTCUTS if shortcuts else {}
        self._lay_out = partial(
            lay_out, variables=variables, sources=sources, requirements=requirements, shortcuts=shortcuts
        )
        self._lay_out(self._project, config)
        self.port = free_port()
        self.url = f"http://{LOOPBACK}:{self.port}"
        self.log = self._folder / "server.log"

    def __enter__(self) -> Self:
        self.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.kill()
        self._temporary.cleanup()

    def start(self) -> None:
        """Return once the Worker answers, or raise `RuntimeError` with the server's output."""
        if self._process is not None:
            raise RuntimeError(f"The Worker at {self.url} is already started; kill() it first")
        address = ["--ip", LOOPBACK, "--port", str(self.port), "--inspector-ip", LOOPBACK, "--inspector-port", "0"]
        with self.log.open("ab") as log:
            earlier_output = log.tell()
            self._process = subprocess.Popen(
                wrangler_command("dev", "--local", *address),
                cwd=self._project,
                env=wrangler_environment(self._folder / "scratch") | self._settings,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,  # A group of its own, so that one signal reaches wrangler and workerd.
            )
        try:
            self._wait_until_ready(self._process, earlier_output)
        except BaseException:
            self.kill()
            raise

    def kill(self) -> None:
        """End the server as a crash would. Its state and its port are kept for the next `start`."""
        if self._process is None:
            return
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()
        self._process = None
        deadline = time.monotonic() + 10
        while is_listening(self.port):
            if time.monotonic() > deadline:
                raise RuntimeError(f"Port {self.port} is still in use after its server was killed")
            time.sleep(_POLL_SECONDS)

    def deploy(self, config: Path) -> None:
        """Replace the code of a server that is not running. Its state is kept."""
        shutil.rmtree(self._project / "modules")
        self._lay_out(self._project, config)

    def wrangler(self, *arguments: str) -> subprocess.CompletedProcess[str]:
        """Run wrangler in this Worker's project, where `--local` commands reach this server and its state."""
        # The `workflows` commands talk to a running server, and would look for it on wrangler's default port.
        port = ["--port", str(self.port)] if arguments[:1] == ("workflows",) and "--port" not in arguments else []
        return run_wrangler(*arguments, *port, cwd=self._project)

    def import_seconds(self) -> float:
        """How long the latest start spent importing the main module, the Workers SDK included.

        workerd's clocks stand still during start-up. This is the time between two lines that the shim prints around
        the import, as stamped in wrangler's debug log when they arrived.
        """
        debug_log = max((self._folder / "scratch/logs").glob("*.log")).read_text(encoding="utf-8")
        stamps = {event: datetime.fromisoformat(stamp) for stamp, event in _IMPORT_MARK.findall(debug_log)}
        return (stamps["finished"] - stamps["started"]).total_seconds()

    def _wait_until_ready(self, process: subprocess.Popen[bytes], earlier_output: int) -> None:
        deadline = time.monotonic() + _START_SECONDS
        while not self._answers():
            exited = process.poll() is not None
            output = self.log.read_bytes()[earlier_output:].decode(errors="replace")
            # wrangler outlives a Worker that fails to load, to wait for an edit.
            if exited or _START_FAILURE in output or time.monotonic() > deadline:
                raise RuntimeError(f"The Worker did not start:\n{output}")
            time.sleep(_POLL_SECONDS)

    def _answers(self) -> bool:
        with contextlib.closing(http.client.HTTPConnection(LOOPBACK, self.port, timeout=2)) as connection:
            try:
                connection.request("GET", "/health")
                connection.getresponse().read()
            except (OSError, http.client.HTTPException):
                return False
        return True
