"""Installs what is missing, runs the benchmarks on loopback, checks their results and prints Markdown tables."""

import argparse
import importlib
import json
import signal
import sys
import time
from dataclasses import asdict

from scripts.benchmarks.harness._options import Options
from scripts.environment import ROOT, enter_environment

_SUITES = ["peers", "worker", "scale", "wide", "startup"]
_ON_REQUEST = ["postgres", "pages", "conversation", "encryption"]  # Each takes minutes.


def main() -> None:
    suites, options = _read_arguments()
    enter_environment()
    from scripts.benchmarks.harness._machine import describe_machine, processor_ticks
    from scripts.programs.redis import ensure_redis_server

    ensure_redis_server()
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # The servers stop only if this process unwinds.
    options.output.mkdir(parents=True, exist_ok=True)
    machine = describe_machine(quick=options.quick)
    print(machine.to_markdown(), flush=True)
    for suite in suites:
        began, ticks, tables = time.monotonic(), processor_ticks(), [machine]
        for table in importlib.import_module(f"scripts.benchmarks.{suite}").tables(options):
            print(table.to_markdown(), flush=True)
            tables.append(table)
        file = options.output / f"{suite}.json"
        file.write_text(json.dumps([asdict(table) for table in tables], indent=1), encoding="utf-8")
        wanted, stolen = (after - before for before, after in zip(ticks, processor_ticks(), strict=True))
        took = f"{time.monotonic() - began:.0f} s, while the host withheld {stolen / max(wanted, 1):.0%} of the CPU"
        print(f"{suite} took {took}, and is saved in {file}", file=sys.stderr)


def _read_arguments() -> tuple[list[str], Options]:
    parser = argparse.ArgumentParser(prog="python -m scripts.benchmarks", description=__doc__)
    parser.add_argument(
        "suites",
        nargs="*",
        metavar="SUITE",
        help=f"by default {', '.join(_SUITES)}; on request {', '.join(_ON_REQUEST)}",
    )
    parser.add_argument("--quick", action="store_true", help="tiny sizes, which prove the harness and nothing else")
    parser.add_argument("--rounds", type=int, help="how many samples each median is taken from")
    parser.add_argument(
        "--only",
        type=lambda words: tuple(word.strip().lower() for word in words.split(",")),
        default=(),
        metavar="NAME,...",
        help="run part of a suite, as in: peers --only flarestep-redis,w2,plain",
    )
    given = parser.parse_args()
    if unknown := set(given.suites) - {*_SUITES, *_ON_REQUEST}:
        parser.error(f"there is no suite {', '.join(sorted(unknown))}; choose from {', '.join(_SUITES + _ON_REQUEST)}")
    if given.rounds is not None and given.rounds < 1:
        parser.error("--rounds must be 1 or more")
    output = ROOT / ".work" / ("benchmarks-quick" if given.quick else "benchmarks")
    return given.suites or _SUITES, Options(output, given.quick, given.rounds, given.only)


if __name__ == "__main__":
    main()
