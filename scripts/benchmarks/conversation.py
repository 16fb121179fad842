"""One conversation of thousands of turns, through kills. It must take each message once and in order."""

import asyncio
import statistics
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from flarestep import AsyncClient, AsyncRun
from scripts.benchmarks.app import TOKEN
from scripts.benchmarks.chat.chat_worker import Chat, chat
from scripts.benchmarks.harness._measure import check
from scripts.benchmarks.harness._options import Options
from scripts.benchmarks.harness._report import MOST_GROWTH, Cell, Table, Target, ratio, targets_table
from scripts.benchmarks.harness._stores import fresh_store
from scripts.environment import ROOT
from scripts.workerd import LocalWorker

_TURNS = {"sqlite": 5000, "redis": 5000, "workerd": 1000}
_QUICK_TURNS, _QUICK_GENERATION = 60, 10
_PATIENCE_SECONDS = 600
_SERVE = (
    "import asyncio, sys, flarestep; from scripts.benchmarks.chat.chat_worker import registry; "
    "asyncio.run(flarestep.Runtime(registry, sys.argv[1], lease='1s').serve())"
)


class _Host(NamedTuple):
    client: AsyncClient
    kill_and_restart: Callable[[], None]
    needs_waking: bool = False
    """After a restart the local engine leaves an instance alone until it is sent an event."""


@contextmanager
def _on_a_store(kind: str, size: int) -> Iterator[_Host]:
    workers: list[subprocess.Popen[bytes]] = []

    def kill() -> None:
        while workers:
            (worker := workers.pop()).kill()
            worker.wait()

    def restart() -> None:
        kill()
        workers.extend(subprocess.Popen([sys.executable, "-c", _SERVE, url], cwd=ROOT) for _ in range(size))

    with fresh_store(kind) as url:
        try:
            restart()
            yield _Host(AsyncClient(url), restart)
        finally:
            kill()


@contextmanager
def _on_workerd() -> Iterator[_Host]:
    def restart() -> None:
        server.kill()
        server.start()

    with LocalWorker(
        Path(__file__).with_name("chat") / "wrangler.toml", variables={"FLARESTEP_TOKEN": TOKEN}
    ) as server:
        yield _Host(AsyncClient(server.url, token=TOKEN, timeout=60), restart, needs_waking=True)


async def _turns_taken(run: AsyncRun[Chat]) -> int:
    if (history := await run.history()).envelope is None:
        return 0
    replies = sum(step.name.startswith("reply") for step in history.steps)
    return int(history.envelope.payload.get("turn", 0)) + replies


async def _converse(host: _Host, turns: int, kills: int, first: Chat) -> Chat:
    """Each kill comes halfway through a batch of messages, and the batch's last ten are then sent again."""

    async def say(number: int) -> AsyncRun[Chat]:
        return await host.client.send_or_start(chat, first, "message", number, id="chat", event_id=str(number))

    size = turns // (kills + 1)
    async with host.client, asyncio.timeout(_PATIENCE_SECONDS):
        for start in range(0, turns, size):
            for number in range(start, end := min(start + size, turns)):
                run = await say(number)
            if end < turns:
                while await _turns_taken(run) < start + size // 2:
                    await asyncio.sleep(0.5 if host.needs_waking else 0.05)
                await asyncio.to_thread(host.kill_and_restart)
                for number in range(end - 10, end):
                    await say(number)
                if host.needs_waking:
                    await run.send_event("wake")
        return await (await say(-1)).result()


def tables(options: Options) -> Iterator[Table]:
    rows: list[list[Cell]] = []
    targets = []
    for kind in options.choose(_TURNS)[0]:
        turns, kills = (_QUICK_TURNS, 1) if options.quick else (_TURNS[kind], 4)
        first = Chat(most_turns=_QUICK_GENERATION if options.quick else turns)
        with _on_workerd() if kind == "workerd" else _on_a_store(kind, 2 if options.quick else 3) as host:
            last = asyncio.run(_converse(host, turns, kills, first))
        check((last.turn, last.wrong_turns), (turns, 0), f"Counting all turns and the wrong ones on {kind}")
        half = len(last.costs) // 2
        early, late = statistics.median(last.costs[:half]), statistics.median(last.costs[-half:])
        rows.append([kind, turns, len(last.costs) + 1, kills, early, late])
        targets.append(Target(f"{kind}: a late turn over an early one", ratio(late, early), "at most", MOST_GROWTH))
    columns = ["Backend", "Turns", "Generations", "Kills", "First half, ms a turn", "Second half, ms a turn"]
    yield Table("A conversation through kills", columns, rows, "Every message was taken once and in order.")
    yield targets_table("The cost of a turn", targets)
