"""The command line that the fault run and the bank share. It is read before anything is installed."""

import argparse
import math
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path

__all__ = ["print_violations", "read_arguments", "rounds"]

Faults = Mapping[str, int]


def read_arguments(parser: argparse.ArgumentParser, settings: Mapping[str, object]) -> argparse.Namespace:
    parser.add_argument("settings", nargs="*", help=f"any of {', '.join(settings)}; all by default")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--scale", type=float, default=1, help="such as 0.1 for a tenth of the work and the faults")
    arguments = parser.parse_args()
    if unknown := [name for name in arguments.settings if name not in settings]:
        parser.error(f"{unknown[0]} is unknown. Use any of {', '.join(settings)}.")
    if not 0.01 <= arguments.scale <= 100:
        parser.error("The scale must be from 0.01 to 100.")
    return arguments


def rounds(
    arguments: argparse.Namespace, settings: Mapping[str, tuple[int, Faults]]
) -> Iterator[tuple[str, Path, int, dict[str, int]]]:
    """Each chosen setting's name, an empty folder, and its work and faults at the chosen scale."""
    for name in arguments.settings or settings:
        size, faults = settings[name]
        scaled = {kind: math.ceil(times * arguments.scale) for kind, times in faults.items()}
        with tempfile.TemporaryDirectory() as folder:
            yield name, Path(folder), math.ceil(size * arguments.scale), scaled


def print_violations(violations: list[str]) -> None:
    print(f"  {len(violations)} violations", *violations[:20], sep="\n  ", flush=True)
