"""The steps of alerts: one in the run that blocks, and one in an alert that was dispatched before its run had ended."""

from __future__ import annotations

import asyncio
import dataclasses
from contextlib import suppress

from flarestep.core.calls._children import START_RETRY
from flarestep.core.define._alerts import Alerts, Certainty
from flarestep.core.model._envelope import Envelope, RunAddress
from flarestep.core.model._failure import Failure
from flarestep.core.model._holds import Hold
from flarestep.core.model._keys import Role, StepKey
from flarestep.core.model._records import read_record, write_failure, write_record
from flarestep.core.model._status import RunStatus, State
from flarestep.core.ports import Adapter, Postponed, StepCall, TryAgain
from flarestep.core.replay._logging import LOGGER
from flarestep.core.replay._services import Services
from flarestep.core.replay.journal._call import marks_in
from flarestep.core.replay.journal._journal import Journal
from flarestep.core.sharing._permits import pause_after
from flarestep.core.values._durations import MINUTE
from flarestep.core.values._errors import NotFoundError, SendError, WorkflowError

_CONFIRMATION = StepKey.of_run(Role.ALERT)
_GRACE = 10 * MINUTE
"""A run that has neither ended nor begun an undo by then has been retried, before its alert could look."""
_FALSE_ALARM = "null"


async def try_to_dispatch(adapter: Adapter, alert: Envelope, about: RunAddress, attempt: int) -> Failure | None:
    """Raises `TryAgain`, or returns why the alert has been given up. No error of an alert's may stop the run."""
    if not isinstance(result := (await adapter.create([alert]))[0], WorkflowError):
        return None
    failure = Failure.capture(result)
    if isinstance(result, SendError) and result.retryable and attempt < START_RETRY.attempts:
        raise TryAgain(START_RETRY.delay_after(attempt, alert.id), failure)
    LOGGER.error('The alert "%s" about %s could not be dispatched. %s', alert.name, about, result)
    return failure


class Alerting:
    def __init__(self, alerts: Alerts, envelope: Envelope, journal: Journal, services: Services) -> None:
        self._alerts, self._envelope, self._journal, self._adapter = alerts, envelope, journal, services.adapter
        self._is_a_check = not services.is_traced

    async def tell_of_block(self, block: StepKey, hold: Hold, explained_at: int) -> None:
        """`explained_at` sets it apart from a block under the same key before a restart."""
        if self._is_a_check or not self._alerts.covers_block_of(self._envelope):
            return
        key, now = self._key_of_alert(block), self._journal.engine.now

        async def attempt(number: int) -> str:
            alert = self._alerts.of_block(self._envelope, hold, f"{key} {explained_at}", now())
            if (failure := await try_to_dispatch(self._adapter, alert, self._envelope.address, number)) is not None:
                return write_failure(failure, now())
            return write_record("value", f'"{alert.run_id}"', now())

        if not self._journal.is_done(key):
            await asyncio.shield(self._journal.do(key, StepCall(key.text, attempt, START_RETRY.attempts, MINUTE)))

    def _key_of_alert(self, block: StepKey) -> StepKey:
        """A value can become unreadable again after the run has moved on, and its block then has the same key."""
        journal, first = self._journal, block.plus(Role.ALERT)
        told = [(at, key) for at, key in journal.marked if key.role == Role.ALERT and key.id.startswith(first.id)]
        if not told:
            return first
        position, last = told[-1]
        has_moved_on = block.role == Role.STALE and any(mark.position > position for mark in marks_in(journal).values())
        return first.extended(len(told) + 1) if has_moved_on else last

    async def confirmed_payload(self) -> str | None:
        """On Cloudflare a run cannot act once it has ended, so its alert waits for that. None for a false alarm."""
        envelope, now = self._envelope, self._journal.engine.now
        if envelope.name not in self._alerts.names or (certainty := Certainty.of(envelope)) is Certainty.KNOWN:
            return envelope.payload_json
        if self._is_a_check and not self._journal.is_done(_CONFIRMATION):
            return envelope.payload_json

        async def attempt(_number: int) -> str:
            status = await self._confirm(self._alerts.read(envelope.payload_json), certainty)
            return write_record("value", _FALSE_ALARM if status is None else self._alerts.write(status), now())

        handed = StepCall(_CONFIRMATION.text, attempt, 1, MINUTE, may_wait=True)
        text = read_record(await asyncio.shield(self._journal.do(_CONFIRMATION, handed))).json
        return None if text == _FALSE_ALARM else text

    async def _confirm(self, reported: RunStatus, certainty: Certainty) -> RunStatus | None:
        run = RunAddress(reported.workflow, reported.instance_id)
        waited = self._journal.engine.now() - self._envelope.created_millis
        is_worth_waiting = waited < _GRACE
        with suppress(SendError):
            try:
                if (status := await self._adapter.status(run)).state.finished:
                    return _as_it_ended(reported, status, certainty)
                is_worth_waiting = is_worth_waiting or await self._is_being_undone(run)
            except NotFoundError:
                is_worth_waiting = False
        if is_worth_waiting:
            raise Postponed(pause_after(waited), Failure("Alert", f"It waits for {run} to end."))
        return None if certainty is Certainty.SUSPECTED else reported

    async def _is_being_undone(self, run: RunAddress) -> bool:
        return any(step.kind == "undo" for step in (await self._adapter.history(run)).steps)


def _as_it_ended(reported: RunStatus, ended: RunStatus, certainty: Certainty) -> RunStatus | None:
    assert reported.error is not None
    undo = ended.error and ended.error.undo
    if undo and State.CANCELLED in (reported.state, ended.state):
        return dataclasses.replace(reported, state=ended.state, error=ended.error)
    if ended.state is State.CANCELLED and reported.state is State.FAILED:  # a cancel has overtaken the failure
        return None
    if certainty is Certainty.SUSPECTED:
        # The error of a class has been raised by the workflow, which has reported that by itself.
        is_the_engines = ended.error is not None and not ended.error.module
        return dataclasses.replace(reported, error=ended.error) if is_the_engines else None
    return dataclasses.replace(reported, error=dataclasses.replace(reported.error, undo=undo or reported.error.undo))
