"""Child processes, and folders for their data."""

import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from scripts.benchmarks.harness._measure import Figures
from scripts.environment import ROOT

COMMAND = Path(sys.executable).with_name("flarestep")

_START_SECONDS = 60
_LONGEST_SECONDS = 900


@contextmanager
def scratch_folder() -> Iterator[Path]:
    # /tmp is often memory, where a commit costs nothing, and Postgres's user may be unable to reach the checkout.
    with tempfile.TemporaryDirectory(prefix="flarestep-benchmark-", dir="/var/tmp") as name:
        Path(name).chmod(0o711)
        yield Path(name)


def output_of(*command: str | Path, cwd: Path = ROOT, **options: Any) -> str:
    """Run a command to its end. What it writes to stderr passes through."""
    output: str = subprocess.check_output(command, cwd=cwd, stdin=subprocess.DEVNULL, encoding="utf-8", **options)
    return output


def figures_from(module: str, *arguments: str, python: str | Path = sys.executable) -> Figures:
    """Run a module in a fresh process, and read the JSON on its last line."""
    figures: Figures = json.loads(
        output_of(python, "-m", module, *arguments, timeout=_LONGEST_SECONDS).splitlines()[-1]
    )
    return figures


@contextmanager
def background(*command: str | Path, log: Path, is_ready: Callable[[], bool], **options: Any) -> Iterator[None]:
    """Keep a server running for the length of the block."""
    with log.open("wb") as output:
        process = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=output, stderr=output, **options)
    try:
        deadline = time.monotonic() + _START_SECONDS
        while not is_ready():
            if process.poll() is not None or time.monotonic() > deadline:
                raise RuntimeError(f"{command[0]} did not start:\n{log.read_text(encoding='utf-8')}")
            time.sleep(0.02)
        yield
    finally:
        process.terminate()
        try:
            process.wait(10)
        except subprocess.TimeoutExpired:
            process.kill()
            process.wait()
