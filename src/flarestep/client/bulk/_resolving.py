"""Resolve, as a treatment. A wrong answer repeats or skips a payment, so one answer for many runs is hedged about.

An answer goes to the very hold that was counted. A run that `NotDone()` sends on may fall in doubt again, so the same
request, made a second time, must not match it: it names the attempt, and the time up to which its sender has checked.
"""

import asyncio
import dataclasses
import inspect
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from typing import TypeAlias

from flarestep.client.bulk._action import AT_ONCE, Skipped, address_of
from flarestep.core.model._answers import Answer, Done, read_answer, write_answer
from flarestep.core.model._holds import Hold
from flarestep.core.model._keys import Role, StepKey, unescape
from flarestep.core.model._status import RunStatus, State
from flarestep.core.ports import Adapter, make_event
from flarestep.core.values._durations import MINUTE, to_iso
from flarestep.core.values._errors import InvalidInputError, NotFoundError, conflict, show
from flarestep.core.values._names import check_text

Judge: TypeAlias = Callable[[RunStatus, Hold], Answer | Awaitable[Answer | None] | None]
"""Gives the answer for one hold, or None to leave it blocked."""


class Resolution:
    name = "resolve"
    states: Sequence[State] = (State.BLOCKED,)

    def __init__(
        self, step: str, answer: Answer | Judge, attempt: int | None, checked_until: int | None, *, is_by_filter: bool
    ) -> None:
        self._step = check_text(step.strip() if isinstance(step, str) else step, "step name", 1024)
        if attempt is not None and type(attempt) is not int:
            raise InvalidInputError(f"The attempt is {show(attempt)}. Pass its number, from status().holds.")
        if isinstance(answer, Done) and answer.value is not None:
            raise InvalidInputError(
                "One result cannot be that of many runs: an undo would then reverse another run's effect. "
                "Pass a function that finds each run's own result, or resolve them one at a time."
            )
        if not callable(answer):
            write_answer(answer)
        self._answer, self._checked_until = answer, checked_until
        self._is_blind = is_by_filter and not callable(answer)
        self._attempt = 1 if attempt is None and self._is_blind else attempt

    async def choose(self, adapter: Adapter, listed: list[RunStatus]) -> list[RunStatus]:
        if self._checked_until is not None and self._checked_until > adapter.now() + MINUTE:
            raise InvalidInputError(
                f"troubled_before is {to_iso(self._checked_until)}, which is still to come. "
                "Give the time up to which you have checked."
            )
        chosen = []
        for first in range(0, len(listed), AT_ONCE):
            for run in await asyncio.gather(*(_with_holds(adapter, run) for run in listed[first : first + AT_ONCE])):
                if holds := tuple(filter(self._is_meant, run.holds)):
                    chosen.append(dataclasses.replace(run, holds=holds, error=None))
        if not callable(self._answer):
            self._check_alike({hold.state for run in chosen for hold in run.holds})
        return chosen

    def _is_meant(self, hold: Hold) -> bool:
        key = StepKey.parse(hold.step)
        names = (hold.step, unescape(key.path), unescape(key.path.removeprefix(key.scope)))
        if not hold.blocks or self._step not in names:
            return False
        if hold.state != "unresolved":
            return True
        is_checked = self._checked_until is None or _doubted_at(hold) < self._checked_until
        return is_checked and self._attempt in (None, hold.attempt)

    def _check_alike(self, states: set[str]) -> None:
        if len(states) > 1:
            raise InvalidInputError(
                f'The runs are blocked at "{self._step}" in different ways ({", ".join(sorted(states))}), and one '
                "answer means something else to each. Narrow the filter with cause=."
            )
        if "unresolved" in states and self._is_blind and self._checked_until is None:
            raise InvalidInputError(
                f'The effect "{self._step}" is in doubt in these runs, and more may fall in doubt at any moment. '
                "Pass troubled_before= with the time up to which you have checked with the provider."
            )

    async def apply(self, adapter: Adapter, seen: RunStatus, present: RunStatus) -> None:
        counted = {hold.event_type for hold in seen.holds}
        if not (holds := [hold for hold in present.holds if hold.event_type in counted]):
            raise Skipped(f"The block that was counted is over, and the run is {present.state}.")
        answers = [(hold, answer) for hold in holds if (answer := await self._answer_for(present, hold)) is not None]
        if not answers:
            raise Skipped("The function gave no answer for it.")
        events = [(hold, make_event(write_answer(answer))) for hold, answer in answers]
        for hold, event in events:
            if read_answer(event.json)[0] not in hold.answers:
                raise conflict(f'Step "{hold.step}" cannot take that answer. {hold.remedy}')
        for hold, event in events:
            await adapter.send_event(address_of(seen), hold.event_type, event)

    async def _answer_for(self, run: RunStatus, hold: Hold) -> Answer | None:
        answer = self._answer(run, hold) if callable(self._answer) else self._answer
        return await answer if inspect.isawaitable(answer) else answer


async def _with_holds(adapter: Adapter, listed: RunStatus) -> RunStatus:
    """Not every backend lists them."""
    if not listed.holds:
        with suppress(NotFoundError):
            return await adapter.status(address_of(listed))
    return listed


def _doubted_at(hold: Hold) -> int:
    detail = StepKey.parse(hold.event_type.removeprefix("@")).detail(Role.RESOLVE) or ""
    return int(detail.partition("-")[2] or 0)
