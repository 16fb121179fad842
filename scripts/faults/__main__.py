"""The full fault run: `python -m scripts.faults [sqlite] [redis] [postgres] [workerd]`."""

import argparse
import math
import sys
import tempfile
from pathlib import Path

from scripts.environment import enter_environment

_HOST_FAULTS = {
    "kill": 200,
    "freeze": 30,
    "deploy": 10,
    "bad deploy": 20,
    "outage": 20,
    "fork": 20,
    "poison": 5,
    "prune": 30,
    "blob outage": 10,
    "long blob outage": 2,
}
_SIZES = {
    "sqlite": (10_000, _HOST_FAULTS),
    "redis": (10_000, _HOST_FAULTS),
    "postgres": (10_000, _HOST_FAULTS | {"dropped connections": 30}),
    "workerd": (200, {"kill": 10, "pause": 10, "deploy": 2, "bad deploy": 4}),
}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("backends", nargs="*", help=f"any of {', '.join(_SIZES)}; all by default")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--scale", type=float, default=1, help="such as 0.1 for a tenth of the runs and the faults")
    protections = ["fencing", "claims", "frontier", "limits"]
    parser.add_argument("--without", choices=protections, default="", help="on SQLite, to see the checker fail")
    arguments = parser.parse_args()
    if unknown := [name for name in arguments.backends if name not in _SIZES]:
        parser.error(f"{unknown[0]} is no backend. Use any of {', '.join(_SIZES)}.")
    if not 0.01 <= arguments.scale <= 100:
        parser.error("The scale must be from 0.01 to 100.")
    enter_environment()
    from scripts.faults.driver import run_faults

    failed = False
    for backend in arguments.backends or _SIZES:
        runs, faults = _SIZES[backend]
        scaled = {kind: math.ceil(times * arguments.scale) for kind, times in faults.items()}
        with tempfile.TemporaryDirectory() as folder:
            size = math.ceil(runs * arguments.scale)
            report = run_faults(backend, Path(folder), size, scaled, arguments.seed, arguments.without)
        print(f"{backend}: {report.runs:,} runs in {report.seconds:.0f} s, through {dict(report.faults)}")
        print(f"  witnessed {dict(report.witnessed)}\n  {len(report.violations)} violations")
        print("".join(f"  {violation}\n" for violation in report.violations[:20]), end="", flush=True)
        failed |= bool(report.violations)
    return int(failed)


sys.exit(main())
