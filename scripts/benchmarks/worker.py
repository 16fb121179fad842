"""On workerd: a step beside the bare SDK's, a replayed step, and the example Worker's start and size."""

import os
import statistics
import time
from collections import ChainMap
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any
from uuid import uuid4

import httpx

from flarestep import Client, Run
from flarestep.core.values._names import to_instance_id
from scripts.benchmarks.app import TOKEN, benchmark_worker, empty_worker
from scripts.benchmarks.harness._measure import Figures, check, medians
from scripts.benchmarks.harness._options import Options
from scripts.benchmarks.harness._report import Cell, Table, Target, targets_table
from scripts.environment import ROOT
from scripts.upload import dry_run_upload
from scripts.workerd import LocalWorker

_EXPLORER = "/cdn-cgi/local/explorer/api/workflows"
_PATIENCE_SECONDS = 120
_RESULTS = {  # the label, the steps in a run, and the most that a step may take beside the bare SDK's
    "empty": ("Empty", 200, 1.0),
    "rows": ("100 KB of rows", 20, 0.2),
    "annotated": ("100 KB of rows, annotated list[dict[str, Any]]", 20, 0.2),
}
_REPLAYS = {"small": ("A small object", 100), "rows": ("100 KB of rows", 20)}
_REPLAYS_OF_A_RUN = 4  # the kernel counts CPU time in hundredths of a second
_REST_SECONDS = 0.15


def tables(options: Options) -> Iterator[Table]:
    (parts,) = options.choose(["steps", "replay", "start"])
    targets: list[Target] = []
    if parts != ["start"]:
        with benchmark_worker() as worker, Client(worker.url, token=TOKEN) as client:
            bench = _Bench(worker, client)
            if "steps" in parts:
                yield _steps_table(bench, options, targets)
            if "replay" in parts:
                yield _replay_table(bench, options, targets)
    if "start" in parts:
        yield _start_table(options, targets)
    yield targets_table("Targets on workerd", targets)


class _Bench:
    def __init__(self, worker: LocalWorker, client: Client) -> None:
        self._worker, self._client = worker, client

    def steps(self, way: str, result: str, steps: int) -> Figures:
        before = self._await_rest()
        run = self._take_steps(way, result, steps, waits=False)
        cpu = 1000 * (self._await_rest() - before) / steps
        millis = _millis(run, steps, calls=steps)
        billed = len(httpx.get(self._url_of(way, run), trust_env=False).json()["result"]["steps"])
        return {way: millis, f"{way} cpu": cpu, f"{way} billed": billed}

    def replay(self, way: str, result: str, steps: int, times: int, *, only_reads: bool = False) -> Figures:
        """It goes straight to the local engine's controls, so that no request to the Worker is counted."""
        run = self._take_steps(way, result, steps, waits=True, only_reads=only_reads)
        url, cpu = self._url_of(way, run), 0.0
        with httpx.Client(trust_env=False) as http:

            def instance() -> Any:
                return http.get(url).json()["result"]

            check(any(instance()["steps"][-1]["type"] == "waitForEvent" for _ in _patiently()), True, "Waiting")
            for number in range(1, times + 1):
                self._await_rest()
                http.patch(f"{url}/status", json={"status": "pause"}).raise_for_status()
                check(any(instance()["status"] == "paused" for _ in _patiently()), True, "Pausing")
                before = self._await_rest()
                http.patch(f"{url}/status", json={"status": "resume"}).raise_for_status()
                self._await_line(f"replayed {run.id}", number)
                cpu += self._await_rest() - before
        run.send_event("go")
        _millis(run, steps, calls=0)
        return {"reading" if only_reads else way: 1000 * cpu / times / steps}

    def _url_of(self, way: str, run: Run[Any]) -> str:
        return f"{self._worker.url}{_EXPLORER}/{way}/instances/{to_instance_id(way, run.id)}"

    def _await_rest(self) -> float:
        """The CPU seconds so far, once they have stopped growing."""
        seconds = self._cpu_seconds()
        for _ in _patiently():
            time.sleep(_REST_SECONDS)
            if seconds == (seconds := self._cpu_seconds()):
                break
        return seconds

    def _take_steps(self, way: str, result: str, steps: int, *, waits: bool, only_reads: bool = False) -> Run[Any]:
        run_id = uuid4().hex
        job = {"id": run_id, "result": result, "steps": steps, "waits": waits, "only_reads": only_reads}
        run = self._client.dispatch(way, job, id=run_id)
        self._await_line(f"timed {run_id}")
        return run

    def _await_line(self, line: str, times: int = 1) -> None:
        if not any(self._worker.log.read_bytes().count(line.encode()) >= times for _ in _patiently()):
            raise TimeoutError(f"The Worker never printed {line!r}:\n{self._worker.log.read_text()[-4000:]}")

    def _cpu_seconds(self) -> float:
        """Of this Worker's workerd processes, which are those that work in its folder."""
        ticks = 0
        for process in Path("/proc").glob("[0-9]*"):
            with suppress(OSError):
                if (process / "cwd").readlink().is_relative_to(self._worker.log.parent):
                    name, _, fields = (process / "stat").read_text().rpartition(")")
                    ticks += sum(map(int, fields.split()[11:13])) if name.endswith("workerd") else 0
        check(ticks > 0, True, "Finding workerd's processes")
        return ticks / os.sysconf("SC_CLK_TCK")


def _patiently() -> Iterator[None]:
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while time.monotonic() < deadline:
        yield
        time.sleep(0.02)


def _millis(run: Run[Any], steps: int, *, calls: int) -> float:
    report = run.result(_PATIENCE_SECONDS)
    check((report["right"], report["calls"]), (steps, calls), f"The right results and the calls of {run}")
    return float(report["millis"])


def _steps_table(bench: _Bench, options: Options, targets: list[Target]) -> Table:
    rows: list[list[Cell]] = []
    for result, (label, usual, bound) in _RESULTS.items():
        steps = 2 if options.quick else usual
        samples = [
            bench.steps("bare", result, steps) | bench.steps("flarestep", result, steps)
            for _ in range(1 + options.rounds_or(3))
        ]
        got = medians(samples[1:])  # The first round warms up.
        check(got["bare billed"], steps, "The bare SDK's count of steps")
        share, billed = got["flarestep"] / got["bare"], round(got["flarestep billed"])
        cpu_share = got["flarestep cpu"] / max(got["bare cpu"], 1e-9)
        rows.append([label, got["bare"], got["flarestep"], share, cpu_share, steps, billed])
        targets.append(Target(f"{label}: time / the bare SDK's", share, "at most", bound))
        targets.append(Target(f"{label}: extra billed steps", billed - steps, "at most", 0))
    columns = [
        "Result",
        "Bare SDK, ms",
        "flarestep, ms",
        "Ratio",
        "Ratio of CPU",
        "Bare SDK, billed",
        "flarestep, billed",
    ]
    note = (
        "Time for each step, in interleaved runs in one Worker. The CPU is all of workerd's for the whole run. "
        "Billed steps are those that the engine lists."
    )
    return Table("A step on workerd", columns, rows, note)


def _replay_table(bench: _Bench, options: Options, targets: list[Target]) -> Table:
    rows: list[list[Cell]] = []
    for result, (label, usual) in _REPLAYS.items():
        steps, times = (2, 1) if options.quick else (usual, _REPLAYS_OF_A_RUN)
        ways = [partial(bench.replay, way, result) for way in ("bare", "flarestep")]
        if has_floor := result == "small":  # as text, which is what flarestep's own log holds
            ways.append(partial(bench.replay, "bare", "small text", only_reads=True))
        samples = [dict(ChainMap(*[way(steps, times) for way in ways])) for _ in range(1 + options.rounds_or(3))]
        got = medians(samples[1:])  # The first round warms up.
        share = got["flarestep"] / (bare := max(got["bare"], 1e-9))
        rows.append([label, steps, bare, got["flarestep"], share])
        targets.append(Target(f"{label}: CPU ms for a replayed step", got["flarestep"], "under", 10))
        if has_floor:
            rows.append(["Reading that log, with no replay", steps, bare, got["reading"], got["reading"] / bare])
            targets.append(Target(f"{label}: CPU to replay / the bare SDK's", share, "at most", 0.5))
    note = (
        "A run is paused and resumed. The CPU is all of workerd's from the resume until it rests again, divided by the "
        "steps. It includes the local engine's, so it is an upper bound. The Free plan allows 10 ms a step."
    )
    columns = ["Result", "Steps", "Bare SDK, CPU ms", "flarestep, CPU ms", "Ratio"]
    return Table("A replayed step on workerd", columns, rows, note)


def import_millis(worker: LocalWorker, rounds: int) -> float:
    with worker:
        seconds = [worker.import_seconds()]
        while len(seconds) < rounds:
            worker.kill()
            worker.start()
            seconds.append(worker.import_seconds())
    return 1000 * statistics.median(seconds)


def _start_table(options: Options, targets: list[Target]) -> Table:
    example = import_millis(LocalWorker(ROOT / "wrangler.toml", shortcuts=False), options.rounds_or(3))
    upload = dry_run_upload()
    rows: list[list[Cell]] = [
        ["Import of the example Worker, ms", example],
        ["Import of an empty Python Worker, ms", import_millis(empty_worker(), options.rounds_or(1))],
        ["Upload, KiB", upload.kib],
        ["Upload gzipped, KiB", upload.gzip_kib],
        ["Files in the upload", len(upload.modules)],
    ]
    targets.append(Target("Import of the example Worker, ms", example, "under", 700))
    return Table(
        "Starting a Worker",
        ["Measure", "Result"],
        rows,
        "Imports include the SDK. The example uploads bytecode, and the empty Worker none.",
    )
