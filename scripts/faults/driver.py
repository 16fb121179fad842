"""Dispatches the runs, sends their events and cancels, and injects faults meanwhile."""

import asyncio
import json
import random
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from flarestep import AsyncClient, AsyncRun, NotFoundError, RunStatus, SendError, State
from scripts.environment import ROOT
from scripts.faults import targets
from scripts.faults.checker import find_violations, is_in_last_generation, read_lines
from scripts.faults.witness import Log

T = TypeVar("T")

_MOVES = [
    "step",
    "step",
    "effect",
    "effect",
    "sleep",
    "event",
    "race",
    "map",
    "child",
    "limited",
    "turn",
    "continue",
    "fee",
]
_COSTLY_MOVES = {"blob outage": "blob", "fork": "fork"}  # each is made only in a run that has its fault
_QUIET_SECONDS = 60  # how long runs may go without one of them ending, once the faults are over


@dataclass
class Report:
    runs: int
    faults: Counter[str]
    witnessed: Counter[str]
    violations: list[str]
    seconds: float


def make_plans(runs: int, seed: int, faults: dict[str, int], *, can_cancel: bool) -> list[dict[str, Any]]:
    chance = random.Random(seed)
    endings = ["complete"] * 4 + ["fail"] + ["cancel"] * can_cancel
    moves = _MOVES * 3 + [move for fault, move in _COSTLY_MOVES.items() if fault in faults]
    return [
        {"name": f"r{n}", "moves": chance.choices(moves, k=chance.randint(1, 4)), "ending": chance.choice(endings)}
        for n in range(runs)
    ]


async def _insist(request: Callable[[], Awaitable[T]]) -> T:
    for _ in range(600):
        try:
            return await request()
        except SendError as error:
            if not error.retryable:
                raise
            await asyncio.sleep(0.2)
    raise TimeoutError("The backend stayed out of reach.")


class _Drill:
    def __init__(self, client: AsyncClient, log: Log) -> None:
        self._client, self._log = client, log
        self._open: dict[str, AsyncRun[Any]] = {}
        self._read = 0
        self.outcomes: dict[str, tuple[str, Any]] = {}

    async def dispatch(self, plans: list[dict[str, Any]]) -> None:
        runs = await _insist(lambda: self._client.dispatch_many("mixed", plans, id=lambda plan: plan["name"]))
        await self._follow(runs, plans)

    async def dispatch_across_a_fork(self, plans: list[dict[str, Any]], url: str) -> None:
        command = [sys.executable, "-m", "scripts.faults.forking_producer", url]
        await asyncio.to_thread(subprocess.run, command, input=json.dumps(plans), text=True, cwd=ROOT, check=True)
        await self._follow([self._client.get("mixed", plan["name"]) for plan in plans], plans)

    async def _follow(self, runs: list[AsyncRun[Any]], plans: list[dict[str, Any]]) -> None:
        self._open.update({run.id: run for run in runs})
        await asyncio.gather(*map(self._send_events, runs, plans))

    async def _send_events(self, run: AsyncRun[Any], plan: dict[str, Any]) -> None:
        for index, move in enumerate(plan["moves"]):
            for _ in range({"event": 2, "race": 1}.get(move, 0)):
                try:
                    await _insist(lambda: run.send_event(f"m{index}", f"for m{index}", id=f"e{index}"))  # noqa: B023
                except NotFoundError:  # the run was lost, which its outcome shows
                    return
                except SendError as error:
                    if error.status_code != 409:  # a resend may find the run over
                        raise

    async def until_a_step_runs(self) -> None:
        """On a busy machine every worker may still be starting, and a fault would then strike nothing."""
        size, deadline = self._log.path.stat().st_size, time.monotonic() + 10
        while self._log.path.stat().st_size == size and time.monotonic() < deadline:
            await asyncio.sleep(0.01)

    async def cancel_the_ready(self) -> None:
        with self._log.path.open() as file:
            file.seek(self._read)
            text = file.read()
        text = text[: text.rfind("\n") + 1]
        self._read += len(text)
        ready = {line.run for line in read_lines(text) if line.kind == "ready"} & self._open.keys()
        await asyncio.gather(*(_insist(self._open[name].cancel) for name in ready))

    async def collect(self, patience: float, target: targets.Target) -> None:
        await self.cancel_the_ready()
        last_end = time.monotonic()
        while self._open and time.monotonic() < last_end + patience:
            for name, run in list(self._open.items()):
                try:
                    status = await _insist(run.status)
                except NotFoundError:
                    self.outcomes[name] = ("gone", self._open.pop(name))
                    continue
                error = status.error
                self.outcomes[name] = (status.state, status.output if error is None else error.undo or error.type)
                if status.state.finished:
                    del self._open[name]
                    last_end = time.monotonic()
                elif not target.heals:
                    await self._resume_blocked(run, status)
            await self.cancel_the_ready()
            await asyncio.to_thread(target.revive)
            await asyncio.sleep(0.5)

    async def _resume_blocked(self, run: AsyncRun[Any], status: RunStatus) -> None:
        """It may be a child that is blocked."""
        lines = read_lines(self._log.path.read_text())
        ids = {line.step for line in lines if line.kind == "child" and line.run.startswith(f"{run.id}.")}
        for each in (run, *(self._client.get("child", child_id) for child_id in ids)):
            with suppress(SendError):
                if (status if each is run else await each.status()).state is State.BLOCKED:
                    await each.resume()

    async def restart_parents_of_the_pruned(self, plans: list[dict[str, Any]]) -> None:
        """Each must be refused, since its child would start afresh and fire its effect again."""
        children = {line.run: line.step for line in read_lines(self._log.path.read_text()) if line.kind == "child"}
        by_name = {plan["name"]: plan for plan in plans}
        for name, child_id in children.items():
            parent, _, index = name.partition(".m")
            if not is_in_last_generation(by_name[parent], int(index)):  # a restart does not go back so far
                continue
            try:
                await self._client.get("child", child_id).status()
            except NotFoundError:
                self._log.write(f"pruned {name}")
                with suppress(SendError):
                    await self._client.get("mixed", parent).restart()
                    self._log.write(f"restarted {name}")


async def _drive(
    target: targets.Target, log: Log, runs: int, faults: dict[str, int], seed: int, patience: float
) -> Report:
    began, chance = time.monotonic(), random.Random(seed)
    plans = make_plans(runs, seed, faults, can_cancel=target.can_cancel)
    schedule = [kind for kind, times in faults.items() for _ in range(times)]
    chance.shuffle(schedule)
    async with AsyncClient(target.url, **target.options) as client:
        drill = _Drill(client, log)
        # Each fault strikes while a fresh share of the runs is under way.
        for number, kind in enumerate(schedule):
            share = plans[number * runs // len(schedule) : (number + 1) * runs // len(schedule)]
            if kind == "poison":
                share[0]["ending"] = "poison"
            dispatch = drill.dispatch_across_a_fork(share, target.url) if kind == "fork" else drill.dispatch(share)
            dispatching = asyncio.create_task(dispatch)
            if kind in ("kill", "freeze", "deploy", "bad deploy"):
                await drill.until_a_step_runs()
            await asyncio.sleep(chance.uniform(0.02, 0.3))
            if kind not in ("poison", "fork"):  # which lie in the dispatch itself
                await asyncio.to_thread(target.faults[kind], chance)
            await dispatching
            await drill.cancel_the_ready()
            await asyncio.sleep(chance.uniform(0.2, 0.6))
        await drill.collect(patience, target)
        if "prune" in faults:
            await asyncio.to_thread(target.faults["prune"], chance)
            await drill.restart_parents_of_the_pruned(plans)
    lines = sorted(read_lines(log.read()))
    violations = find_violations(plans, drill.outcomes, lines, target.freezes)
    return Report(runs, Counter(schedule), Counter(line.kind for line in lines), violations, time.monotonic() - began)


def run_faults(backend: str, folder: Path, runs: int, faults: dict[str, int], seed: int, sabotage: str = "") -> Report:
    log = Log(folder)
    with targets.on_workerd(log) if backend == "workerd" else targets.self_hosted(backend, folder, sabotage) as target:
        return asyncio.run(_drive(target, log, runs, faults, seed, 8 if sabotage else _QUIET_SECONDS))
