"""The systems that a fault run is aimed at, all started here on loopback, and the faults that each can suffer."""

import asyncio
import os
import random
import sqlite3
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import httpx

from flarestep import Runtime, SendError
from scripts.faults.checker import Freeze
from scripts.faults.witness import Log, serve_log
from scripts.faults.workers import LEASE_SECONDS, Workers
from scripts.servers.postgres import PostgresServer
from scripts.servers.redis import RedisServer
from scripts.workerd import LocalWorker

_TOKEN = "a-token-for-the-fault-run"


@dataclass
class Target:
    url: str
    faults: dict[str, Callable[[random.Random], None]]
    options: dict[str, str] = field(default_factory=dict)
    freezes: list[Freeze] = field(default_factory=list)
    can_cancel: bool = True
    heals: bool = True
    """Whether a rollback moves a blocked run at once. If not, the run is resumed rather than waited for."""
    revive: Callable[[], None] = lambda: None
    """Makes up for faults of the local engine itself, while the runs are awaited."""


def _take_blobs_down(folder: Path, longest_seconds: float, chance: random.Random) -> None:
    """Other faults go on meanwhile."""
    flag, until = folder / "blobs-down", time.time() + longest_seconds * chance.uniform(0.8, 1)
    with suppress(FileNotFoundError):
        until = max(until, flag.stat().st_mtime)
    flag.touch()
    os.utime(flag, (until, until))


def _drop_connections(server: PostgresServer, chance: random.Random) -> None:
    clients = "pg_stat_activity WHERE application_name = 'flarestep'"
    server.sql(f"SELECT pg_terminate_backend(pid) FROM {clients} AND random() < {chance.uniform(0.3, 1)}")


def _prune(url: str, _chance: random.Random) -> None:
    """As a worker of another application does, which shares the store and keeps nothing."""

    async def tick() -> None:
        async with Runtime([], url, retention=0, dead_letter_retention=0) as stranger:
            await stranger.tick()

    with suppress(SendError):  # a frozen worker may hold the lock
        asyncio.run(tick())


@contextmanager
def self_hosted(kind: str, folder: Path, sabotage: str) -> Iterator[Target]:
    with ExitStack() as stack:
        server: RedisServer | PostgresServer | None = None
        if kind == "redis":
            server = stack.enter_context(RedisServer(folder / "redis"))
        elif kind == "postgres":
            server = stack.enter_context(PostgresServer())
        url = server.url if server else f"sqlite:///{folder}/runs.db"

        def outage(chance: random.Random) -> None:
            seconds = LEASE_SECONDS * chance.uniform(0.3, 1.6)
            if server:
                server.kill()
                time.sleep(seconds)
                return server.start()
            with closing(sqlite3.connect(folder / "runs.db", timeout=60, isolation_level=None)) as lock:
                lock.execute("BEGIN IMMEDIATE")
                return time.sleep(seconds)

        command = ("scripts.faults.serve", str(folder), url, str(LEASE_SECONDS), sabotage)
        workers = stack.enter_context(closing(Workers(folder / "workers.log", *command)))
        faults: dict[str, Callable[[random.Random], None]] = {
            "kill": workers.kill,
            "freeze": workers.freeze,
            "deploy": workers.deploy,
            "bad deploy": workers.deploy_a_mistake,
            "outage": outage,
            "prune": partial(_prune, url),
            "blob outage": partial(_take_blobs_down, folder, 3),
            "long blob outage": partial(_take_blobs_down, folder, 25),
        }
        if isinstance(server, PostgresServer):
            faults["dropped connections"] = partial(_drop_connections, server)
        yield Target(url, faults, freezes=workers.freezes)


@contextmanager
def on_workerd(log: Log) -> Iterator[Target]:
    with (
        serve_log(log) as witness_url,
        LocalWorker(
            Path(__file__).with_name("wrangler.toml"), variables={"FLARESTEP_TOKEN": _TOKEN, "WITNESS_URL": witness_url}
        ) as worker,
        httpx.Client(base_url=f"{worker.url}/cdn-cgi/local/explorer/api/workflows/faults", timeout=60) as explorer,
    ):

        def unfinished() -> dict[str, str | None]:
            pages = (explorer.get("/instances", params={"per_page": 100, "page": n}).json() for n in range(1, 100))
            found: dict[str, str | None] = {}
            for page in pages:
                found |= {row["id"]: row.get("status") for row in page["result"]}
                if len(page["result"]) < 100:
                    break
            return {instance: status for instance, status in found.items() if status not in ("complete", "errored")}

        def wake(instances: Iterable[str]) -> None:
            """The local engine leaves an instance that is in no process alone until it is sent an event."""
            for instance in instances:
                explorer.post(f"/instances/{instance}/events/wake", json={})

        def kill(_chance: random.Random) -> None:
            worker.kill()
            worker.start()
            wake(unfinished())

        def change(instances: Iterable[str], status: str) -> None:
            for instance in instances:
                with suppress(httpx.TransportError):
                    explorer.patch(f"/instances/{instance}/status", json={"status": status})

        def wait_for_silence() -> None:
            size = -1
            while size != (size := log.path.stat().st_size):
                time.sleep(3)  # longer than any retry delay

        def pause(chance: random.Random) -> None:
            chosen = [instance for instance in unfinished() if chance.random() < 0.5]
            change(chosen, "pause")
            # A resume makes the local engine forget the undos of an execution that has yet to notice the pause.
            wait_for_silence()
            change(chosen, "resume")
            time.sleep(0.5)
            # It also ignores the start of one that is resumed before its last execution has unwound.
            for _ in range(20):
                if not (
                    left := [each for each, status in unfinished().items() if status == "queued" and each in chosen]
                ):
                    break
                wake(left)
                time.sleep(0.5)

        def deploy(chance: random.Random) -> None:
            """A run meets the new code when it is next replayed."""
            log.release = str(int(log.release) + 1)
            kill(chance)

        def deploy_a_mistake(chance: random.Random) -> None:
            good, log.release = log.release, f"{log.release} bad"
            kill(chance)
            wait_for_silence()
            log.release = good

        were_queued: set[str] = set()

        def revive() -> None:
            """On a busy machine an execution can take longer to unwind than `pause` waits."""
            queued = {instance for instance, status in unfinished().items() if status == "queued"}
            wake(queued & were_queued)
            were_queued.clear()
            were_queued.update(queued)

        # The local engine forgets a terminate whose rollback is cut short by a kill, so nothing is cancelled here.
        faults: dict[str, Callable[[random.Random], None]] = {"kill": kill, "pause": pause}
        faults |= {"deploy": deploy, "bad deploy": deploy_a_mistake}
        yield Target(worker.url, faults, {"token": _TOKEN}, can_cancel=False, heals=False, revive=revive)
