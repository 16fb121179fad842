"""One action on many runs. They are listed first, so it reaches only those that were counted, and each once."""

from __future__ import annotations

import asyncio
from collections import Counter, deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from http import HTTPStatus
from typing import Literal, Protocol, TypeAlias

from flarestep.core.model._envelope import RunAddress
from flarestep.core.model._status import RunStatus, State
from flarestep.core.model.finding._overview import CountRow, Counts
from flarestep.core.ports import Adapter
from flarestep.core.values._errors import InvalidInputError, NotFoundError, SendError

Verdict: TypeAlias = Literal["done", "skipped", "refused", "failed"]

AT_ONCE = 8
_FAILURES_IN_A_ROW = 10


class Skipped(Exception):
    """The run is left alone, for the reason given."""


class Treatment(Protocol):
    name: str
    states: Sequence[State]
    """Those of the runs that it applies to."""

    async def choose(self, adapter: Adapter, listed: list[RunStatus]) -> list[RunStatus]:
        """Those of the listed runs that it is for."""

    async def apply(self, adapter: Adapter, seen: RunStatus, present: RunStatus) -> None:
        """Raises `Skipped` if the run is no longer as it was seen."""


@dataclass(frozen=True, slots=True)
class RunOutcome:
    """What became of the request for one run.

    - `done`: the backend took it.
    - `skipped`: the run had changed since it was counted, or was gone, so it was not sent.
    - `refused`: the run cannot take it.
    - `failed`: an error got in the way, such as an outage. The request may have arrived.
    """

    workflow: str
    id: str
    verdict: Verdict
    reason: str = ""


class BulkAction:
    """The runs that a filter has picked, and what has become of each so far."""

    def __init__(self, treatment: Treatment, runs: Sequence[RunStatus]) -> None:
        self.name = treatment.name
        """`retry`, `cancel`, `resume` or `resolve`."""
        self.runs = runs
        """As they were counted and in the order of the work, without their errors."""
        self.outcomes: list[RunOutcome] = []
        self._treatment, self._waiting = treatment, deque(runs)
        self._verdicts: Counter[Verdict] = Counter()
        self._failures_in_a_row = 0

    def __repr__(self) -> str:
        tally = "".join(f", {number} {verdict}" for verdict, number in self._verdicts.items())
        return f"<BulkAction {self.name}: {self.total} runs{tally}>"

    @property
    def total(self) -> int:
        return len(self.runs)

    @property
    def counts(self) -> Counts:
        """The runs by workflow and state, as they were counted."""
        found = Counter((run.workflow, run.state) for run in self.runs)
        return Counts.from_rows(CountRow(*group, number) for group, number in found.items())

    def count(self, verdict: Verdict) -> int:
        return self._verdicts[verdict]

    @property
    def problems(self) -> list[RunOutcome]:
        """The outcomes that are `refused` or `failed`."""
        return [each for each in self.outcomes if each.verdict in ("refused", "failed")]

    @property
    def left(self) -> int:
        """How many runs have no outcome. In the end that is none, unless it was declined or has given up."""
        return self.total - len(self.outcomes)

    @property
    def has_given_up(self) -> bool:
        """Whether so many requests in a row have failed that the backend must be out of reach."""
        return self._failures_in_a_row >= _FAILURES_IN_A_ROW

    @property
    def _may_go_on(self) -> bool:
        return bool(self._waiting) and not self.has_given_up


def is_confirmed(action: BulkAction, confirm: Callable[[BulkAction], bool] | None) -> bool:
    if confirm is None or not action.total:
        return True
    # Anything else may be true by accident, such as the text "no", or what an async function returns.
    if not isinstance(verdict := confirm(action), bool):
        raise InvalidInputError(f"confirm returned a {type(verdict).__name__}, so nothing was done. Return a bool.")
    return verdict


async def advance(action: BulkAction, adapter: Adapter, seconds: float = 0.2) -> bool:
    """Work for about so long, which lets a caller show progress from its own thread. False if nothing was left."""
    clock = asyncio.get_running_loop().time
    deadline, had_work = clock() + seconds, action._may_go_on

    async def work() -> None:
        while action._may_go_on:
            outcome = await _treat(action._treatment, adapter, action._waiting.popleft())
            action.outcomes.append(outcome)
            action._verdicts[outcome.verdict] += 1
            if not action.has_given_up:
                action._failures_in_a_row = action._failures_in_a_row + 1 if outcome.verdict == "failed" else 0
            if clock() >= deadline:
                return

    await asyncio.gather(*(work() for _ in range(AT_ONCE)))
    return had_work


def address_of(run: RunStatus) -> RunAddress:
    return RunAddress(run.workflow, run.instance_id)


async def _treat(treatment: Treatment, adapter: Adapter, seen: RunStatus) -> RunOutcome:
    try:
        await treatment.apply(adapter, seen, await adapter.status(address_of(seen)))
    except (Skipped, NotFoundError) as reason:
        return RunOutcome(seen.workflow, seen.id, "skipped", str(reason))
    except InvalidInputError as error:
        return RunOutcome(seen.workflow, seen.id, "refused", str(error))
    except SendError as error:
        is_refusal = error.status_code in (HTTPStatus.CONFLICT, HTTPStatus.NOT_IMPLEMENTED)
        return RunOutcome(seen.workflow, seen.id, "refused" if is_refusal else "failed", str(error))
    except Exception as error:  # a caller's function may raise anything, and the other outcomes must not be lost
        return RunOutcome(seen.workflow, seen.id, "failed", f"{type(error).__name__}: {error}")
    return RunOutcome(seen.workflow, seen.id, "done")
