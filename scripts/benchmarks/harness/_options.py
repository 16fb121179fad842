"""What the command line says about a run of the benchmarks."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Options:
    output: Path
    quick: bool = False
    rounds: int | None = None
    only: tuple[str, ...] = ()

    def rounds_or(self, usual: int) -> int:
        return self.rounds or (1 if self.quick else usual)

    def choose(self, *choices: Iterable[str]) -> list[list[str]]:
        """Narrow each list to the names in `only`. A list of which it names none is kept whole."""
        lists = [list(names) for names in choices]
        known = [name for names in lists for name in names]
        if unknown := [name for name in self.only if name not in known]:
            raise SystemExit(f"This suite has no {', '.join(unknown)}. Give --only some of: {', '.join(known)}.")
        return [[name for name in names if name in self.only] or names for names in lists]
