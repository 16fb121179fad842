"""Transfers between accounts, through faults: `python -m scripts.bank [postgres] [failover] [sqlite]`."""

import argparse
import math
import sys
import tempfile
from pathlib import Path

from scripts.environment import enter_environment

_TRANSFERS = 10_000
_ON_WORKERS = {"kill": 60, "freeze": 20}
_ON_POSTGRES = _ON_WORKERS | {"drop": 30, "lost commits": 30, "restart": 10}
_SETTINGS = {
    "postgres": ("postgres", _ON_POSTGRES),
    "failover": ("postgres", _ON_POSTGRES | {"failover": 1}),
    "sqlite": ("sqlite", _ON_WORKERS),
}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("settings", nargs="*", help=f"any of {', '.join(_SETTINGS)}; all by default")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--scale", type=float, default=1, help="such as 0.1 for a tenth of the transfers and faults")
    arguments = parser.parse_args()
    if unknown := [name for name in arguments.settings if name not in _SETTINGS]:
        parser.error(f"{unknown[0]} is unknown. Use any of {', '.join(_SETTINGS)}.")
    if not 0.01 <= arguments.scale <= 100:
        parser.error("The scale must be from 0.01 to 100.")
    enter_environment()
    from scripts.bank.driver import run_bank

    failed = False
    for name in arguments.settings or _SETTINGS:
        backend, faults = _SETTINGS[name]
        scaled = {kind: math.ceil(times * arguments.scale) for kind, times in faults.items()}
        with tempfile.TemporaryDirectory() as folder:
            report = run_bank(backend, Path(folder), math.ceil(_TRANSFERS * arguments.scale), scaled, arguments.seed)
        print(f"{name}: {report.transfers:,} transfers in {report.seconds:.0f} s, through {dict(report.faults)}")
        print(f"  {report.lost_commits} commits were cut off on purpose\n  {len(report.violations)} violations")
        print("".join(f"  {violation}\n" for violation in report.violations[:20]), end="", flush=True)
        failed |= bool(report.violations)
    return int(failed)


sys.exit(main())
