"""A real Postgres, its standby and a PgBouncer, which a test, a benchmark or a fault run can kill and start again."""

import os
import shutil
import signal
import subprocess
import tempfile
import time
import uuid
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, Self

from scripts.programs.postgres import pgbouncer_program, postgres_programs
from scripts.servers.ports import LOOPBACK, free_port, is_listening

__all__ = ["PgBouncer", "PostgresServer"]

USER = "tester"

_START_SECONDS = 120
_NOBODY = 65534


class _Server:
    """Keeps its files in a folder of its own, which is deleted on leaving the `with` block."""

    _DEADLY = signal.SIGKILL

    def __init__(self, parent: Path | None = None) -> None:
        # Not one of pytest's folders, which are closed to other users.
        self.folder = Path(tempfile.mkdtemp(prefix="flarestep-postgres-", dir=parent))
        self.port, self.log = free_port(), self.folder / "server.log"
        self.url = self.url_of("postgres")
        self._process: subprocess.Popen[bytes] | None = None
        self._as_owner: dict[str, Any] = {"cwd": self.folder, "stdin": subprocess.DEVNULL}
        if os.geteuid() == 0:  # Neither program will run as root.
            os.chown(self.folder, _NOBODY, _NOBODY)
            self._as_owner |= {"user": _NOBODY, "group": _NOBODY, "extra_groups": []}

    def __enter__(self) -> Self:
        try:
            self.start()
        except BaseException:
            shutil.rmtree(self.folder)
            raise
        return self

    def __exit__(self, *_: object) -> None:
        self.kill()
        shutil.rmtree(self.folder)

    def url_of(self, database: str, user: str = USER) -> str:
        return f"postgresql://{user}@{LOOPBACK}:{self.port}/{database}"

    def start(self) -> None:
        raise NotImplementedError

    def kill(self) -> None:
        """End the server as a crash would, with no checkpoint. Its data and its port are kept for the next `start`."""
        if self._process is not None:
            self._process.send_signal(self._DEADLY)
            self._process.wait()
            self._process = None

    def _launch(self, *command: str | Path, is_ready: Callable[[], bool]) -> None:
        if self._process is not None:
            raise RuntimeError(f"The server at {self.url} is already started; kill() it first")
        with self.log.open("wb") as log:
            self._process = subprocess.Popen(command, stdout=log, stderr=log, **self._as_owner)
        self._wait_until(is_ready)

    def _wait_until(self, is_ready: Callable[[], bool]) -> None:
        deadline = time.monotonic() + _START_SECONDS
        while not is_ready():
            if self._process is None or self._process.poll() is not None or time.monotonic() > deadline:
                self.kill()
                raise RuntimeError(f"The server at {self.url} did not get ready:\n{self.log.read_text()}")
            time.sleep(0.02)


class PostgresServer(_Server):
    """Listens on loopback alone, where it trusts every user. `settings` are those of postgresql.conf.

    With `standby_of`, it starts as a copy of that server, which from then on waits for it at every commit.
    """

    _DEADLY = signal.SIGQUIT  # SIGKILL would leave its other processes running

    def __init__(
        self,
        parent: Path | None = None,
        *,
        settings: Mapping[str, str] = {},
        standby_of: "PostgresServer | None" = None,
    ) -> None:
        super().__init__(parent)
        self.data, self._primary = self.folder / "data", standby_of
        address = {"listen_addresses": LOOPBACK, "port": str(self.port), "unix_socket_directories": ""}
        self._settings = {**settings, **address}

    def start(self) -> None:
        """Return once the server takes connections, or raise `RuntimeError` with its output."""
        if is_new := not self.data.exists():
            self._create()
        options = [f"--{name}={value}" for name, value in self._settings.items()]
        program = postgres_programs() / "postgres"
        self._launch(program, "-D", self.data, *options, is_ready=lambda: b"ready to accept" in self.log.read_bytes())
        if is_new and (primary := self._primary) is not None:
            primary.sql("ALTER SYSTEM SET synchronous_standby_names = '*'", "SELECT pg_reload_conf()")
            self._wait_until(lambda: primary.sql("SELECT sync_state FROM pg_stat_replication") == "sync")

    def promote(self) -> None:
        """Make a standby take writes. Kill its primary first."""
        self._run("pg_ctl", "promote", "--wait", "-D", self.data)  # recovery could cancel a query that asked for it

    def new_database(self, options: str = "") -> str:
        """The URL of an empty database. `options` are those of CREATE DATABASE."""
        self.sql(f"CREATE DATABASE {(name := f'd{uuid.uuid4().hex}')} {options}")
        return self.url_of(name)

    def sql(self, *statements: str) -> str:
        """Run statements in the database `postgres`, and return what they print."""
        commands = [f"--command={statement}" for statement in statements]
        return self._run("psql", "-XqAt", "--set=ON_ERROR_STOP=1", *commands, self.url).strip()

    def _create(self) -> None:
        if self._primary is None:
            options = ["--auth=trust", f"--username={USER}", "--encoding=UTF8", "--locale=C"]
        else:
            options = ["--write-recovery-conf", "--checkpoint=fast", f"--dbname={self._primary.url}"]
        self._run("initdb" if self._primary is None else "pg_basebackup", "--no-sync", *options, "-D", self.data)

    def _run(self, program: str, *arguments: str | Path) -> str:
        output: str = subprocess.check_output([postgres_programs() / program, *arguments], text=True, **self._as_owner)
        return output


class PgBouncer(_Server):
    """Stands before every database of a server, in transaction mode. `settings` are those of pgbouncer.ini."""

    def __init__(self, server: PostgresServer, *, settings: Mapping[str, str] = {}) -> None:
        super().__init__()
        (self.folder / "users.txt").write_text(f'"{USER}" ""\n')
        address = {"listen_addr": LOOPBACK, "listen_port": str(self.port), "unix_socket_dir": ""}
        chosen = {"pool_mode": "transaction", "auth_type": "trust", "auth_file": "users.txt", **settings, **address}
        lines = ["[databases]", f"* = host={LOOPBACK} port={server.port}", "[pgbouncer]"]
        (self.folder / "pgbouncer.ini").write_text("\n".join([*lines, *map(" = ".join, chosen.items()), ""]))

    def start(self) -> None:
        self._launch(pgbouncer_program(), "pgbouncer.ini", is_ready=lambda: is_listening(self.port))
