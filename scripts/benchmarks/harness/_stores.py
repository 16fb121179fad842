"""Fresh stores on loopback, each of which syncs a write to disk before it acknowledges it."""

import os
import sys
import urllib.request
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from unittest.mock import patch

from scripts.benchmarks.harness._install import restate_server
from scripts.benchmarks.harness._measure import check
from scripts.benchmarks.harness._processes import background, output_of, scratch_folder
from scripts.programs.postgres import postgres_programs
from scripts.servers.ports import LOOPBACK, free_port
from scripts.servers.postgres import PostgresServer
from scripts.servers.redis import RedisServer

_TIME_A_COMMIT = """
import os, time
began = time.perf_counter()
os.fdatasync(os.open(".", os.O_RDONLY))
print(time.perf_counter() - began >= 0.001, end="")
"""


@contextmanager
def fresh_store(kind: str) -> Iterator[str]:
    """The URL of an empty store: sqlite, redis, postgres or restate."""
    start = {"sqlite": _sqlite, "redis": _redis, "postgres": _postgres, "restate": _restate}[kind]
    with scratch_folder() as folder, start(folder) as url:
        yield url


@contextmanager
def slow_disk() -> Iterator[None]:
    """Add 1 ms to each commit of the dynamically linked programs that are started in the block."""
    with scratch_folder() as folder:
        shim = folder / "slow_disk.so"
        output_of("cc", "-shared", "-fPIC", "-o", shim, Path(__file__).with_name("slow_disk.c"))
        with patch.dict(os.environ, LD_PRELOAD=str(shim)):
            check(output_of(sys.executable, "-c", _TIME_A_COMMIT), "True", "Asking if a commit takes 1 ms")
            yield


@contextmanager
def _sqlite(folder: Path) -> Iterator[str]:
    yield f"sqlite:///{folder}/runs.db"


@contextmanager
def _redis(folder: Path) -> Iterator[str]:
    with RedisServer(folder) as server:
        yield server.url


@contextmanager
def _postgres(folder: Path) -> Iterator[str]:
    with postgres_server() as server:
        yield server.url


@contextmanager
def postgres_server() -> Iterator[PostgresServer]:
    path = f"{postgres_programs()}{os.pathsep}{os.environ['PATH']}"  # absurdctl runs psql
    with scratch_folder() as disk, PostgresServer(disk) as server, patch.dict(os.environ, PATH=path):
        yield server


@contextmanager
def _restate(folder: Path) -> Iterator[str]:
    """Restate has two addresses, so the URL is that of its ingress with the admin API's port as the fragment."""
    ingress, admin, config = free_port(), free_port(), folder / "restate.toml"
    settings = f"""
        disable-telemetry = true
        default-num-partitions = 1
        listen-mode = "tcp"
        bind-ip = "{LOOPBACK}"
        advertised-host = "{LOOPBACK}"
        bind-port = {free_port()}
        ingress.bind-port = {ingress}
        admin.bind-port = {admin}
        log-filter = "warn"
        shutdown-timeout = "1s"
    """
    config.write_text(settings, encoding="utf-8")

    def is_ready() -> bool:
        return _answers(admin, "/deployments") and _answers(ingress, "/restate/health")

    with background(restate_server(), "-c", config, log=folder / "restate.log", is_ready=is_ready, cwd=folder):
        yield f"http://{LOOPBACK}:{ingress}#{admin}"


def _answers(port: int, path: str) -> bool:
    try:
        urllib.request.build_opener(urllib.request.ProxyHandler({})).open(f"http://{LOOPBACK}:{port}{path}").close()
    except OSError:
        return False
    return True
