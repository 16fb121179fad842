"""Tables of figures, and the targets that they are held to."""

import math
import operator
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple, TypeAlias

Cell: TypeAlias = str | float | None

MOST_GROWTH = 1.5
"""The cost of a unit of work at a larger size over its cost at a smaller one. Linear is 1; the rest is for noise."""

_COMPARISONS = {"at least": operator.ge, "at most": operator.le, "under": operator.lt}


@dataclass(frozen=True)
class Table:
    title: str
    columns: Sequence[str]
    rows: Sequence[Sequence[Cell]]
    note: str = ""

    def to_markdown(self) -> str:
        has_figures = [any(isinstance(row[i], int | float) for row in self.rows) for i in range(len(self.columns))]
        rule = ["---:" if right else "---" for right in has_figures]
        lines = [f"| {' | '.join(map(show, row))} |" for row in [self.columns, rule, *self.rows]]
        return "\n\n".join(filter(None, [f"### {self.title}", self.note, "\n".join(lines)])) + "\n"


class Target(NamedTuple):
    what: str
    measured: float | None
    comparison: Literal["at least", "at most", "under"]
    bound: float

    @property
    def verdict(self) -> str:
        if self.measured is None:
            return "not measured"
        return "met" if _COMPARISONS[self.comparison](self.measured, self.bound) else "**missed**"


def targets_table(title: str, targets: Iterable[Target]) -> Table:
    rows = [[t.what, t.measured, f"{t.comparison} {t.bound:g}", t.verdict] for t in targets]
    return Table(title, ["Measure", "Result", "Target", "Verdict"], rows)


def ratio(figure: float | None, reference: float | None) -> float | None:
    return None if figure is None or not reference else figure / reference


def show(cell: Cell) -> str:
    """A count is shown in full, and a measurement to three significant digits or to the unit."""
    if cell is None:
        return "-"
    if isinstance(cell, str):
        return cell
    if isinstance(cell, int) or cell == 0:
        return f"{cell:,.0f}"
    return f"{cell:,.{max(0, 2 - math.floor(math.log10(abs(cell))))}f}"
