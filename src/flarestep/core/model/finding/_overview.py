"""How the runs of a backend stand, in numbers. Times in the rows are epoch milliseconds."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any, NamedTuple

from flarestep.core.model._status import State, check_state
from flarestep.core.values._durations import DAY, MINUTE, Duration, from_epoch_millis, to_epoch_millis, to_millis
from flarestep.core.values._errors import check_count

SLOT_MILLIS = 5 * MINUTE
"""Endings are counted for each such stretch of time."""
ENDINGS_MILLIS = DAY
"""How far back they are known."""
MAX_CAUSES = 50
"""How many of the commonest causes an overview has."""
MAX_COUNTED_DUE = 2000


def slot_of(millis: int) -> int:
    return millis - millis % SLOT_MILLIS


class CountRow(NamedTuple):
    workflow: str
    state: State
    runs: int


class StateRow(NamedTuple):
    workflow: str
    state: State
    runs: int
    since: int
    """When the oldest of them failed or blocked, or in any other state when it was created."""


class CauseRow(NamedTuple):
    workflow: str
    state: State
    cause: str
    runs: int
    first: int
    last: int


class DueRow(NamedTuple):
    workflow: str
    runs: int
    """How many wait for a worker, up to `MAX_COUNTED_DUE`."""
    since: int


class EndingRow(NamedTuple):
    slot: int
    state: State
    runs: int


class Survey(NamedTuple):
    """What a store or a part of an index knows towards an overview. It has no row of zero runs."""

    states: Sequence[StateRow]
    causes: Sequence[CauseRow]
    """The `MAX_CAUSES` that `commonest` picks."""
    retrying: Sequence[CountRow]
    due: Sequence[DueRow]
    endings: Sequence[EndingRow]

    @classmethod
    def read(cls, parts: Sequence[Sequence[Sequence[Any]]]) -> Survey:
        """From plain lists, as JSON and Redis give them."""
        states, causes, retrying, due, endings = parts
        return cls(
            [StateRow(workflow, State(state), *rest) for workflow, state, *rest in states],
            commonest(CauseRow(workflow, State(state), *rest) for workflow, state, *rest in causes),
            [CountRow(workflow, State(state), runs) for workflow, state, runs in retrying],
            list(map(DueRow._make, due)),
            [EndingRow(slot, State(state), runs) for slot, state, runs in endings],
        )


def commonest(causes: Iterable[CauseRow]) -> list[CauseRow]:
    return sorted(causes, key=lambda row: (-row.runs, row.workflow, row.state, row.cause))[:MAX_CAUSES]


@dataclass(frozen=True, slots=True)
class Counts:
    """How many runs there are, by workflow and state. Neither has an entry for zero."""

    by_workflow: dict[str, dict[State, int]]

    @classmethod
    def from_rows(cls, rows: Iterable[CountRow | StateRow]) -> Counts:
        found: dict[str, Counter[State]] = {}
        for row in rows:
            if row.runs:
                found.setdefault(row.workflow, Counter())[row.state] += row.runs
        return cls({name: _in_order(found[name]) for name in sorted(found)})

    @property
    def by_state(self) -> dict[State, int]:
        return _in_order(sum(map(Counter, self.by_workflow.values()), Counter[State]()))

    @property
    def total(self) -> int:
        return sum(self.by_state.values())

    def of(self, state: State | str) -> int:
        return self.by_state.get(check_state(state), 0)


def _in_order(counts: Counter[State]) -> dict[State, int]:
    return {state: counts[state] for state in State if counts[state]}


@dataclass(frozen=True, slots=True)
class WorkflowOverview:
    name: str
    counts: dict[State, int]
    since: dict[State, datetime]
    """When the oldest failed or blocked run became so, and in any other state when the oldest was created."""
    retrying: int = 0
    """How many of the waiting runs wait to try something again."""
    due: int = 0
    """How many runs wait for a worker. Past 2,000 it is a lower bound. Only a self-hosted store can tell."""
    due_since: datetime | None = None
    """When the longest of those waits began, which gives the age of the queue."""
    unserved: bool = False
    """Runs are overdue, and no live worker has the workflow."""


@dataclass(frozen=True, slots=True)
class CauseGroup:
    """The runs of a workflow that have one cause. Those whose state is `waiting` are retrying."""

    workflow: str
    state: State
    cause: str
    runs: int
    first_at: datetime
    last_at: datetime


@dataclass(frozen=True, slots=True)
class Endings:
    """How many runs ended in the stretch of time that begins `at`, even if they have been retried or pruned since."""

    at: datetime
    complete: int = 0
    failed: int = 0
    cancelled: int = 0


@dataclass(frozen=True, slots=True)
class Overview:
    at: datetime
    """The backend's time when it was taken."""
    workflows: list[WorkflowOverview] = field(default_factory=list)
    """By name, each that has runs."""
    causes: list[CauseGroup] = field(default_factory=list)
    """The 50 commonest, the commonest first."""
    endings: list[Endings] = field(default_factory=list)
    """Those stretches of five minutes in the last day in which a run ended, oldest first."""

    @property
    def counts(self) -> Counts:
        return Counts({workflow.name: workflow.counts for workflow in self.workflows})

    @property
    def retrying(self) -> int:
        return sum(workflow.retrying for workflow in self.workflows)

    def chart(self, span: Duration = "24h", bars: int = 48) -> list[Endings]:
        """The endings of the last `span` in equal bars, with the empty ones. A bar is a multiple of five minutes."""
        check_count(bars, "number of bars")
        slots = -(-to_millis(span, "span", longest=ENDINGS_MILLIS) // SLOT_MILLIS)
        width = max(-(-slots // bars), 1) * SLOT_MILLIS
        last = (now := to_epoch_millis(self.at)) - now % width
        sums = {last - back * width: [0, 0, 0] for back in reversed(range(max(slots * SLOT_MILLIS // width, 1)))}
        for each in self.endings:
            if bar := sums.get((at := to_epoch_millis(each.at)) - at % width):
                bar[:] = bar[0] + each.complete, bar[1] + each.failed, bar[2] + each.cancelled
        return [Endings(from_epoch_millis(at), *bar) for at, bar in sums.items()]

    @classmethod
    def from_surveys(cls, surveys: Sequence[Survey], now: int, unserved: Sequence[str] = ()) -> Overview:
        """The surveys are of different runs."""
        states = [row for survey in surveys for row in survey.states]
        since: dict[tuple[str, State], int] = {}
        for name, state, _, time in states:
            since[name, state] = min(time, since.get((name, state), time))
        retrying = Counts.from_rows(row for survey in surveys for row in survey.retrying).by_workflow
        due = {row.workflow: row for survey in surveys for row in survey.due}
        workflows = [
            WorkflowOverview(
                name,
                counts,
                {state: from_epoch_millis(since[name, state]) for state in counts},
                sum(retrying.get(name, {}).values()),
                max(due[name].runs, counts.get(State.QUEUED, 0)) if name in due else 0,
                from_epoch_millis(due[name].since) if name in due else None,
                name in unserved,
            )
            for name, counts in Counts.from_rows(states).by_workflow.items()
        ]
        return cls(from_epoch_millis(now), workflows, _cause_groups(surveys), _endings(surveys))


def _cause_groups(surveys: Sequence[Survey]) -> list[CauseGroup]:
    merged: dict[tuple[str, State, str], CauseRow] = {}
    for row in (row for survey in surveys for row in survey.causes):
        other = merged.get(row[:3], row._replace(runs=0))
        merged[row[:3]] = CauseRow(
            *row[:3], row.runs + other.runs, min(row.first, other.first), max(row.last, other.last)
        )
    return [
        CauseGroup(*row[:4], from_epoch_millis(row.first), from_epoch_millis(row.last))
        for row in commonest(merged.values())
    ]


def _endings(surveys: Sequence[Survey]) -> list[Endings]:
    slots: dict[int, Counter[str]] = {}
    for slot, state, runs in (row for survey in surveys for row in survey.endings):
        slots.setdefault(slot, Counter())[state.value] += runs
    return [Endings(from_epoch_millis(slot), **slots[slot]) for slot in sorted(slots)]
