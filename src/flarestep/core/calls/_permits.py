"""A step's or a run's side of its limit. Permits are asked for inside attempts, so a replay asks for none."""

from __future__ import annotations

import os
from contextlib import suppress
from typing import Any

from flarestep.core.model._failure import Failure
from flarestep.core.ports import Postponed
from flarestep.core.replay._current import CurrentStep
from flarestep.core.replay._gate import Gate
from flarestep.core.replay._interceptor import Invocation
from flarestep.core.replay._invoke import invoke
from flarestep.core.replay._replay import Replay
from flarestep.core.sharing._limit import Limit
from flarestep.core.sharing._permits import HELD_ABOVE, REACH_MILLIS, WHOLE_RUN, Acquire, Release
from flarestep.core.sharing._port import Coordinator
from flarestep.core.values._durations import MINUTE
from flarestep.core.values._errors import InvalidInputError, WorkflowError
from flarestep.core.values._json import dumps
from flarestep.core.values._names import digest
from flarestep.core.values._retry_after import RetryAfter

_FRESH_MILLIS = REACH_MILLIS // 2  # the rest is for the call's way to its provider
_LOOK_AT_RACE_MILLIS = 10_000
_MOST_TRIES = 2  # a coordinator that is always slow must not stop every call


class OwnPermitError(InvalidInputError):
    """The permit is held by a run that waits for the one who asks."""


def coordinator_or_wait(replay: Replay, feature: str) -> Coordinator:
    """Inside an attempt, where a run cannot be blocked."""
    if (coordinator := replay.services.coordinator) is None:
        message = f"{feature} needs a coordinator. Add the class and binding that `flarestep check` prints, and deploy."
        raise Postponed(MINUTE, Failure("NoCoordinator", message))
    return coordinator


class Permit:
    def __init__(self, replay: Replay, limit: Limit, step: str, timeout_millis: int, gate: Gate | None = None) -> None:
        self._replay, self._limit, self._step, self._gate = replay, limit, step and digest(step), gate
        self._hold_millis = 2 * timeout_millis + MINUTE  # a thread that has timed out is waited for
        self._nonce = ""
        self._asked_at: int | None = None
        parent = replay.envelope.parent
        self._above = [] if parent is None else [parent]
        self._knows_all_above = parent is None or not limit.concurrency

    async def acquire(self) -> None:
        """Before a claim, where a step cannot fail. It is told of a deadlock when it fires."""
        with suppress(OwnPermitError):
            if not await self._is_unwanted():
                await self.take(tries=1)

    async def _is_unwanted(self) -> bool:
        return self._asked_at is None and self._gate is not None and await self._gate.has_lost_on_record()

    async def withdraw_if_lost(self) -> bool:
        """A step that has no permit yet has not begun, and a branch that has lost its race begins no step."""
        if is_unwanted := await self._is_unwanted():
            await self.release()
        return is_unwanted

    async def take(self, *, is_undo: bool = False, tries: int = _MOST_TRIES) -> None:
        """Raises `Postponed` if there is no room. A permit that has aged is renewed, or its call could come late."""
        replay, limit, envelope = self._replay, self._limit, self._replay.envelope
        coordinator = coordinator_or_wait(replay, f'The limit "{limit.name}"')
        for _ in range(tries):
            if self._asked_at is not None and replay.now() - self._asked_at <= _FRESH_MILLIS:
                return
            self._nonce, self._asked_at, asked_at = self._nonce or os.urandom(8).hex(), None, replay.now()
            budget = (limit.calls, limit.period_millis, limit.concurrency or 0)
            order = (envelope.priority, digest(dumps([envelope.name, envelope.group])))
            above = tuple(run.instance_id for run in (*self._above, *[envelope.address] * (self._step != WHOLE_RUN)))
            holder = (envelope.address, self._step, self._nonce)
            request = Acquire(*holder, *budget, self._hold_millis, *order, above, is_undo)
            pause = await coordinator.ask(limit.cell, request, by=replay.journal.engine)
            if (interceptor := replay.services.interceptor) is not None:
                interceptor.on_limit(limit.name, f"{envelope.id} {self._step}", max(pause, 0))
            if pause:
                if pause == HELD_ABOVE:
                    raise OwnPermitError(
                        f'The {replay} needs a permit of the limit "{limit.name}", of which it or a run that awaits it '
                        "holds one until it ends. They could wait for ever, so give them different limits or keys."
                    )
                await self._look_above()
                raise Postponed(self._shortened(pause), Failure("AtLimit", f'It waits at the limit "{limit.name}".'))
            self._asked_at = asked_at

    def _shortened(self, pause_millis: int) -> int:
        """A run does not end before its steps, so one in a race has to look now and then whether it has lost."""
        if self._gate is None or not self._gate.contenders:
            return pause_millis
        waited = self._replay.now() - self._gate.contenders[0].branch.clock
        return min(pause_millis, max(_LOOK_AT_RACE_MILLIS, waited // 8))

    async def _look_above(self) -> None:
        """An envelope names only the parent. The runs beyond it are looked up once there is a wait to explain."""
        with suppress(WorkflowError):
            while not self._knows_all_above:
                envelope = (await self._replay.services.adapter.history(self._above[-1])).envelope
                if envelope is None or envelope.parent is None or envelope.parent in self._above:
                    self._knows_all_above = True
                else:
                    self._above.append(envelope.parent)

    async def release(self, pause_millis: int = 0) -> None:
        replay, nonce, self._nonce, self._asked_at = self._replay, self._nonce, "", None
        if (coordinator := replay.services.coordinator) is not None:
            request = Release(
                replay.envelope.address, self._step, nonce or None, self._limit.period_millis, pause_millis
            )
            await coordinator.ask(self._limit.cell, request, by=replay.journal.engine)

    async def invoke(self, replay: Replay, step: CurrentStep, call: Invocation) -> Any:
        """If it is cancelled, the permit passes to the step's next attempt, or goes back when the run ends."""
        await self.take(is_undo=step.phase == "undo")
        try:
            value = await invoke(replay, step, call)
        except Exception as error:
            await self.release(error.millis_from(replay.now()) if isinstance(error, RetryAfter) else 0)
            raise
        await self.release()
        return value
