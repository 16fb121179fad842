"""Transfers between accounts, through faults: `python -m scripts.bank [postgres] [failover] [sqlite]`."""

import argparse
import sys

from scripts.drills import print_violations, read_arguments, rounds
from scripts.environment import enter_environment

_TRANSFERS = 10_000
_ON_WORKERS = {"kill": 60, "freeze": 20}
_ON_POSTGRES = _ON_WORKERS | {"drop": 30, "lost commits": 30, "restart": 10}
_SETTINGS = {
    "postgres": (_TRANSFERS, _ON_POSTGRES),
    "failover": (_TRANSFERS, _ON_POSTGRES | {"failover": 1}),
    "sqlite": (_TRANSFERS, _ON_WORKERS),
}


def main() -> int:
    arguments = read_arguments(argparse.ArgumentParser(description=__doc__), _SETTINGS)
    enter_environment()
    from scripts.bank.driver import run_bank

    failed = False
    for name, folder, transfers, faults in rounds(arguments, _SETTINGS):
        report = run_bank("postgres" if name == "failover" else name, folder, transfers, faults, arguments.seed)
        print(f"{name}: {report.transfers:,} transfers in {report.seconds:.0f} s, through {dict(report.faults)}")
        print(f"  {report.lost_commits} commits were cut off on purpose")
        print_violations(report.violations)
        failed |= bool(report.violations)
    return int(failed)


sys.exit(main())
