"""An execution's side: it tells the index how its run stands. That takes no step, and nothing waits for it."""

import asyncio
from collections.abc import Mapping
from typing import Any

from flarestep.client.cloudflare._wording import discards_steps, is_pause, may_be_fatal
from flarestep.cloudflare._platform import platform
from flarestep.cloudflare.engine._calls import Calls, Observer
from flarestep.cloudflare.index._asking import Index
from flarestep.cloudflare.index._entries import Report, Standing, is_indexed
from flarestep.core.model._envelope import Envelope
from flarestep.core.model._holds import holds_among
from flarestep.core.model._keys import StepKey
from flarestep.core.model._status import DELAYED_START, State
from flarestep.core.model.finding._causes import RERUN_CAUSE, cause_of_failure, is_rerun_sleep
from flarestep.core.ports import Postponed, TryAgain
from flarestep.core.replay._interceptor import Outcome
from flarestep.core.values._durations import SECOND

_SETTLING_MILLIS = 500  # a state that passes sooner is not worth a request
_MOST_REPORTS = 100
"""Cloudflare limits a run's requests. Past so many, a run says only whether it is blocked, and the index looks."""
_MOST_FAILURES = 6  # after which the index has to find out by looking


def observer_of(envelope: Envelope, calls: Calls, namespace: Any, ctx: Any) -> Observer | None:
    return _IndexReporter(Index(namespace), envelope, calls, ctx) if is_indexed(envelope) else None


class _IndexReporter:
    def __init__(self, index: Index, envelope: Envelope, calls: Calls, ctx: Any) -> None:
        self._index, self._envelope, self._calls, self._ctx = index, envelope, calls, ctx
        self.explanations: Mapping[str, str] = {}
        self._between_attempts: dict[str, str | None] = {}
        """The steps that wait for their next attempt, each with its cause unless it only waits at a limit."""
        self._told: Standing | None = None
        self._told_at = 0
        self._reports = 2 * sum(begun.kind != "step" for begun in calls.journal.begun.values())
        """For earlier executions it is an estimate."""
        self._telling: asyncio.Task[None] | None = None
        self._has_parked = self._is_stirred = self._is_closed = False
        self._stir()

    def note_call(self, call_id: str) -> None:
        self._has_parked = self._has_parked or not call_id.startswith("step:")
        if self._has_parked:  # until then, no call can change the run's state
            self._stir()

    def note_attempt(self, name: str, again: TryAgain | None) -> None:
        if again is not None:
            cause = None if isinstance(again, Postponed) else cause_of_failure(again.failure)
            self._between_attempts[f"step:{name}"], self._has_parked = cause, True
            self._stir()
        elif self._between_attempts:
            self._between_attempts.pop(f"step:{name}", None)
            self._stir()

    def note_outcome(self, outcome: Outcome) -> None:
        if outcome.next_payload_json is None:
            self._close(Standing.of(State.FAILED if outcome.failure else State.COMPLETE, outcome.failure))

    def note_halt(self, message: str) -> None:
        if may_be_fatal(message) or is_pause(message) or discards_steps(message):  # and not hibernation or a deploy
            self._close(None)

    def _close(self, standing: Standing | None) -> None:
        """`run` does not wait for this, or a cancel could begin to undo a run that then returns as complete."""
        self._is_closed = True
        if self._telling is not None:
            self._telling.cancel()
        platform.outlive(self._ctx, self._index.report([self._report(standing)]))

    def _stir(self) -> None:
        self._is_stirred = True
        if self._telling is None and not self._is_closed:
            self._telling = self._calls.run_errand(self._keep_telling())

    async def _keep_telling(self) -> None:
        failures = 0
        while self._is_stirred or 0 < failures < _MOST_FAILURES:
            await platform.let_settle(_SETTLING_MILLIS)
            self._is_stirred = False
            if (standing := self._standing()) == self._told or await self._tell(standing):
                failures = 0
            else:
                await platform.pause(self._calls.step, SECOND << min(failures := failures + 1, _MOST_FAILURES))
        self._telling = None

    async def _tell(self, standing: Standing) -> bool:
        self._told = None
        if (is_told := await self._index.report([self._report(standing)])) or self._reports >= _MOST_REPORTS:
            self._told = standing
        return is_told

    def _report(self, standing: Standing | None) -> Report:
        self._reports, self._told_at = self._reports + 1, max(self._calls.now(), self._told_at + 1)
        is_first = self._calls.journal.run == self._envelope.address
        return Report.of(self._envelope, self._told_at, standing, is_first=is_first)

    def _standing(self) -> Standing:
        calls = self._calls
        pending = [call_id for call_id, answer in calls.asked.items() if answer is not None and not answer.done()]
        parked = [call_id.partition(":")[2] for call_id in pending if not call_id.startswith("step:")]
        holds = holds_among(parked, self.explanations) if calls.takes_new_calls else ()
        steps = [call_id for call_id in pending if call_id.startswith("step:")]
        if any(hold.blocks for hold in holds):
            return Standing.of(State.BLOCKED, holds=holds)
        is_at_rest = pending and calls.takes_new_calls and self._between_attempts.keys() >= set(steps)
        if not is_at_rest or self._reports >= _MOST_REPORTS:
            return Standing(State.RUNNING)
        if parked and StepKey.parse(parked[0]).path == DELAYED_START:
            return Standing(State.SCHEDULED)
        causes = [*map(self._between_attempts.get, steps), RERUN_CAUSE if any(map(is_rerun_sleep, pending)) else None]
        return Standing.of(State.WAITING, holds=holds, retrying=next(filter(None, causes), None))
