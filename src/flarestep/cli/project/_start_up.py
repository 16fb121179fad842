"""Whether a Worker's import will fit into the second that Cloudflare gives it."""

import json
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

from flarestep.cli.project import _import_probe
from flarestep.cli.project._finding import Finding

# As measured on workerd: a Worker that imports only the SDK, and what flarestep and pydantic add to that.
_SDK_SECONDS, _YARDSTICK_SECONDS = 0.25, 0.45
_SLOW_SECONDS = 0.9
_WORTH_PROBING_SECONDS = 0.02
_MANY_MODULES = 5
_PATIENCE_SECONDS = 120


def check_import(main: Path, cpu_seconds: float) -> Iterator[Finding]:
    """`cpu_seconds` is what its import took in this process, which had loaded much beforehand and may have compiled."""
    if cpu_seconds < _WORTH_PROBING_SECONDS:
        return
    command = [sys.executable, _import_probe.__file__, str(main.parent.absolute()), main.stem]
    try:
        done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, timeout=_PATIENCE_SECONDS)
        cost = json.loads(done.stdout.splitlines()[-1])
    except (subprocess.TimeoutExpired, ValueError, IndexError):
        yield Finding("note", f"The import of {main.name} could not be timed. Cloudflare gives it a second.")
        return
    if (seconds := _SDK_SECONDS + _YARDSTICK_SECONDS * (1 + cost["share"])) > _SLOW_SECONDS:
        heavy = [f"{name} ({count} modules)" for name, count in cost["modules"].items() if count >= _MANY_MODULES]
        loads = f"It loads {', '.join(heavy[:3])}. " if heavy else ""
        yield Finding(
            "warning",
            f"Importing {main.name} may take about {seconds:.1f} s in a Worker, and Cloudflare refuses a deploy that "
            f"takes more than 1 s. {loads}Move heavy imports and work into the functions that need them.",
        )
