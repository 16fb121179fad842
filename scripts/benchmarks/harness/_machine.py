"""What the figures were measured on."""

import os
import platform
import sqlite3
import statistics
import time
from importlib.metadata import version
from pathlib import Path

from scripts.benchmarks.harness._processes import output_of, scratch_folder
from scripts.benchmarks.harness._report import Table, show


def describe_machine(*, quick: bool) -> Table:
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / 2**30
    rows = [
        ["Hardware", f"{_processor()}, {os.cpu_count()} cores, {memory:.0f} GiB"],
        ["System", f"{platform.system()} {platform.release()}, load {os.getloadavg()[0]:.1f} at the start"],
        ["One fsync", f"{show(_fsync_millis())} ms"],
        ["Python", f"{platform.python_implementation()} {platform.python_version()}"],
        ["Libraries", ", ".join(f"{name} {version(name)}" for name in ("flarestep", "pydantic", "redis"))],
        ["SQLite", sqlite3.sqlite_version],
        ["Redis", output_of("redis-server", "--version").partition("v=")[2].split()[0]],
    ]
    note = "A quick run: the sizes are tiny, so the figures and verdicts mean nothing." if quick else ""
    return Table("Machine", ["Part", "Description"], rows, note)


def processor_ticks() -> tuple[int, int]:
    """The time that this machine has wanted to run, and the part of it that its host has given to others."""
    user, nice, system, _, _, hard, soft, stolen = map(int, Path("/proc/stat").read_bytes().split()[1:9])
    return user + nice + system + hard + soft + stolen, stolen


def _processor() -> str:
    lines = Path("/proc/cpuinfo").read_text(encoding="utf-8").splitlines()
    return next((line.partition(":")[2].strip() for line in lines if line.startswith("model name")), platform.machine())


def _fsync_millis() -> float:
    samples = []
    with scratch_folder() as folder, (folder / "probe").open("wb", buffering=0) as file:
        for _ in range(50):
            file.write(bytes(4096))
            began = time.perf_counter()
            os.fsync(file.fileno())
            samples.append(1000 * (time.perf_counter() - began))
    return statistics.median(samples)
