"""The full fault run: `python -m scripts.faults [sqlite] [redis] [postgres] [workerd]`."""

import argparse
import sys

from scripts.drills import print_violations, read_arguments, rounds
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
    protections = ["fencing", "claims", "frontier", "limits"]
    parser.add_argument("--without", choices=protections, default="", help="on SQLite, to see the checker fail")
    arguments = read_arguments(parser, _SIZES)
    enter_environment()
    from scripts.faults.driver import run_faults

    failed = False
    for backend, folder, runs, faults in rounds(arguments, _SIZES):
        report = run_faults(backend, folder, runs, faults, arguments.seed, arguments.without)
        print(f"{backend}: {report.runs:,} runs in {report.seconds:.0f} s, through {dict(report.faults)}")
        print(f"  witnessed {dict(report.witnessed)}")
        print_violations(report.violations)
        failed |= bool(report.violations)
    return int(failed)


sys.exit(main())
