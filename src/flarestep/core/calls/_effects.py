"""A side effect: claimed before it fires, and never fired again until someone says that it did not happen.

Each firing is a step of its own, so that every turn below is recorded and a replay takes the same ones:

    fire ── result, or NonRetryableError ──> the outcome
      ├── RetryAfter: sleep, and fire again
      └── anything else: in doubt ──> wait claim_ttl ──> recover ── no answer ──> operator
                                                            └── Done: the outcome; NotDone: fire again
"""

from __future__ import annotations

import asyncio
import dataclasses
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from itertools import count
from typing import Any

from flarestep.core.calls._permits import OwnPermitError
from flarestep.core.calls._steps import Step, StepSpec
from flarestep.core.model._answers import Done, NotDone
from flarestep.core.model._failure import Failure
from flarestep.core.model._holds import EXPECTS, Explanation, resolve_key, turn_key
from flarestep.core.model._keys import Role, StepKey
from flarestep.core.model._records import Record, kind_of, read_record, write_failure
from flarestep.core.ports import Claim, Postponed, StepCall, TryAgain, UndoCall, UndoFailed
from flarestep.core.replay._interceptor import Invocation
from flarestep.core.replay._invoke import BodyStillRunning
from flarestep.core.replay._scope import Scope
from flarestep.core.replay.tasks._blame import blame, error_from
from flarestep.core.values._codec import UnfitValueError
from flarestep.core.values._errors import NonRetryableError, show
from flarestep.core.values._retry import CRASH_ALLOWANCE
from flarestep.core.values._retry_after import MOST_POSTPONEMENTS, RetryAfter
from flarestep.core.values._signatures import is_async

DEFAULT_CLAIM_TTL_MILLIS = 60_000

_INTERRUPTED = "Interrupted"
_PUT_OFF = "put_off_millis"
_NOT_DONE = Failure("NotDone", "recover found that the effect did not happen")
_NOT_ITS_OWN: Any = object()


class Effect:
    def __init__(self, step: Step, recover: Callable[..., Any] | None, claim_ttl_millis: int) -> None:
        self._step, self._replay, self._spec, self._key = step, step.replay, step.spec, step.call.key
        self._recover = recover and Invocation(
            recover, step.spec.body.args, is_async(recover), step.spec.body.timeout_millis
        )
        self._claim_ttl = claim_ttl_millis
        self._answers: dict[int, Done[Any] | NotDone] = {}
        self._records: list[str] = []
        self._errors = self._crashes = self._postponements = 0
        self._has_hung = False  # whether the thread of the firing in doubt may still be running

    def _firing_key(self, firing: int) -> StepKey:
        return self._key if firing == 1 else self._key.plus(Role.TRY, firing)

    def _undo_call(self, firing: int) -> UndoCall:
        attempt, applies = partial(self._undo, firing), partial(self._may_have_happened, firing)
        return UndoCall(attempt, applies, self._spec.retry.attempts + 1, 2 * self._spec.body.timeout_millis)

    def fire(self, firing: int) -> asyncio.Future[str]:
        spec, key = self._spec, self._firing_key(firing)
        undo = None if spec.undo is None else self._undo_call(firing)
        self._records.append(key.id)
        attempt = partial(self._attempt, firing, claim := Claim(self._step.fingerprint))
        handed = StepCall(key.text, attempt, 1, spec.body.timeout_millis, claim, undo)
        handed.before_claim = self._step.permit
        return self._replay.journal.do(key, handed)

    async def _attempt(self, firing: int, claim: Claim, number: int) -> str:
        step = self._step
        step.begin_attempt()
        if number > 1:
            if step.permit is not None:
                await step.permit.release()
            doubt = Failure(_INTERRUPTED, "The process stopped before the result was stored.", step.name)
            return self._record_doubt(doubt, claim.fingerprint)
        if step.permit is not None and await step.permit.withdraw_if_lost():
            return self._put_off(step.withdrawn(), 0)
        try:
            current = step.current(firing - self._postponements)
            return await step.record_value(await step.invoke(self._replay, current, self._spec.body))
        except RetryAfter as later:
            return self._put_off(Failure.capture(later, step.name, firing), later.millis_from(self._replay.now()))
        except Postponed as later:  # its permit ran out between the claim and the call
            return self._put_off(later.failure, later.delay_millis)
        except (NonRetryableError, OwnPermitError) as error:
            return step.record_failure(Failure.capture(error, step.name, firing))
        except UnfitValueError as error:
            doubt = step.unfit(error, firing)
        except Exception as error:
            doubt = Failure.capture(error, step.name, firing)
        return self._record_doubt(doubt, step.fingerprint)

    def _record_doubt(self, doubt: Failure, fingerprint: str) -> str:
        """It says what shape the result has, since an operator may have to give that."""
        attributes = {EXPECTS: shape} if (shape := self._step.call.codec.shape) else {}
        doubt = dataclasses.replace(doubt, attributes=attributes)
        return write_failure(doubt, self._replay.now(), "doubt", fingerprint)

    def _put_off(self, failure: Failure, millis: int) -> str:
        """A failure says that nothing happened, so no crash from here on leaves this firing in doubt."""
        attributes = {_PUT_OFF: millis} if self._postponements < MOST_POSTPONEMENTS else {}
        return self._step.record_failure(dataclasses.replace(failure, kind="exhausted", attributes=attributes))

    async def _sleep_if_put_off(self, firing: int, text: str) -> bool:
        if kind_of(text) != "failure" or (record := read_record(text)).failure.kind != "exhausted":
            return False
        if (millis := record.failure.attributes.get(_PUT_OFF)) is None:
            return False
        self._postponements += 1
        later = self._key.plus(Role.LATER, firing, "sleep")
        await asyncio.shield(self._replay.journal.sleep_until(later, record.at + millis))
        return True

    async def settle(self, first: asyncio.Future[str]) -> Any:
        step = self._step
        for firing in count(1):
            text = await (self._own_record(first) if firing == 1 else asyncio.shield(self.fire(firing)))
            if text is None:
                return _NOT_ITS_OWN
            if await self._sleep_if_put_off(firing, text):
                if not await self._may_go_on_to(self._firing_key(firing + 1)):
                    return _NOT_ITS_OWN
                if await step.scope.gate.allows(self._firing_key(firing + 1)):
                    continue
            if (doubt := _doubt_in(text)) is None:
                return await step.deliver(text, self._firing_key(firing))
            failure = dataclasses.replace(doubt.failure, attributes={})
            self._has_hung = failure.type == BodyStillRunning.__name__
            self._crashes += failure.type == _INTERRUPTED
            self._errors += failure.type != _INTERRUPTED
            if (cleared := await self._clear(firing, doubt)) is None:
                return _NOT_ITS_OWN
            answer, fires_again = cleared
            self._answers[firing] = answer
            if isinstance(answer, Done):
                return answer.value
            if fires_again and not await self._may_go_on_to(self._firing_key(firing + 1)):
                return _NOT_ITS_OWN
            # An effect that did not happen is not fired again for a branch that has lost its race since.
            if not (fires_again and await step.scope.gate.allows(self._firing_key(firing + 1))):
                spent = step.crashed(firing) if self._crashes > CRASH_ALLOWANCE else failure
                error = error_from(dataclasses.replace(spent, kind="exhausted", attempts=firing), str(self._replay))
                raise blame(error, step.name, *self._records)

    async def _own_record(self, first: asyncio.Future[str]) -> str | None:
        """Only once a firing that was cut short has its record is it known whose it was. Until then nothing starts."""
        journal, mark = self._replay.journal, self._step.call.mark
        is_cut_short = mark is not None and mark.has_fingerprint(journal) and not journal.is_done(self._key)
        with self._replay.frontier.stopped() if is_cut_short else nullcontext():
            text = await asyncio.shield(first)
            return text if await self._step.stands(text) else None

    async def _may_go_on_to(self, stage: StepKey) -> bool:
        """With other arguments than it fired with, `recover` would look for another effect, and a firing make one."""
        return self._replay.journal.is_done(stage) or await self._replay.frontier.confirm(self._step.call)

    @property
    def _is_spent(self) -> bool:
        return self._errors >= self._spec.retry.attempts or self._crashes > CRASH_ALLOWANCE

    async def _clear(self, firing: int, doubt: Record) -> tuple[Done[Any] | NotDone, bool] | None:
        """What became of a firing, and whether another follows if it did not happen. None if it is another call's."""
        journal, codec = self._replay.journal, self._step.call.codec
        pause = (
            self._claim_ttl
            if self._is_spent
            else max(self._claim_ttl, self._step.delay_after(firing - self._postponements))
        )
        self._records.append((settling := self._key.plus(Role.SETTLE, firing, "sleep")).id)
        await asyncio.shield(journal.sleep_until(settling, doubt.at + pause))
        reason = f"It ended with {doubt.failure.type}, and no recover= could say whether it took effect."
        hold = self._replay.blocker.open(resolve_key(self._key, firing, doubt.at), Explanation(reason), codec)
        while True:
            asking = turn_key(self._key.plus(Role.RECOVER, firing), hold.turn)
            # Once an operator has been asked, an answer may be on its way, which today's `recover` must not overtake.
            asks = journal.is_done(asking) or (self._recover is not None and not journal.has(hold.next_wait))
            if asks and not await self._may_go_on_to(asking):
                return None
            if asks and (found := await self._recover_at(asking, firing)) is not None:
                return found
            kind, json = await hold.look()
            if kind is not None:
                return Done(codec.decode(json)) if kind == "done" else NotDone(), True

    async def _recover_at(self, key: StepKey, firing: int) -> tuple[Done[Any] | NotDone, bool] | None:
        journal, spec = self._replay.journal, self._spec
        self._records.append(key.id)
        handed = StepCall(key.text, self._attempt_recovery, spec.retry.attempts, spec.body.timeout_millis)
        handed.may_wait = True
        text = await asyncio.shield(journal.do(key, handed))
        if (record := read_record(text)).kind != "failure":
            return Done(await self._step.deliver(text, key)), False
        if (record.failure.type, record.failure.message) != (_NOT_DONE.type, _NOT_DONE.message):
            return None
        if journal.has(self._firing_key(firing + 1)):
            return NotDone(), True
        if (is_last := record.failure.attributes.get("is_last")) is None:  # version 1 left it to the policy of the day
            is_last = self._is_spent or await self._replay.frontier.has_passed(self._step.scope.prefix)
        return NotDone(), not is_last

    async def _attempt_recovery(self, number: int) -> str:
        step = self._step
        if number > self._spec.retry.attempts + CRASH_ALLOWANCE:
            return step.record_failure(step.crashed(number - 1))
        try:
            answer = await self._ask_recover(number)
            if isinstance(answer, Done):
                return await step.record_value(answer.value)
            return step.record_failure(dataclasses.replace(_NOT_DONE, attributes={"is_last": self._is_spent}))
        except UnfitValueError as error:
            return step.record_failure(step.unfit(error, number))
        except Exception as error:
            return step.record_failure(step.judge(error, number))

    async def _ask_recover(self, number: int) -> Done[Any] | NotDone:
        assert self._recover is not None
        answer = await self._step.invoke(self._replay, self._step.current(number, "recover"), self._recover)
        if not isinstance(answer, Done | NotDone):
            raise TypeError(f"recover returned a {show(type(answer).__name__)}. Return Done(result) or NotDone().")
        if isinstance(answer, NotDone) and self._has_hung:
            raise NonRetryableError("recover found no effect, but the step's thread hung and may still take effect.")
        return answer

    def _may_have_happened(self, firing: int, text: str | None) -> bool:
        return kind_of(text) != "failure" and not isinstance(self._answers.get(firing), NotDone)

    async def _undo(self, firing: int, text: str | None, number: int) -> None:
        doubt = None if text is None else _doubt_in(text)
        if text is not None and doubt is None:
            return await self._step.undo_record(text, number)
        if (answer := self._answers.get(firing)) is None:
            answer = await self._recover_for_undo(doubt, number)
            number -= 1
        if isinstance(answer, Done):
            await self._step.undo_value(answer.value, number)
        return None

    async def _recover_for_undo(self, doubt: Record | None, number: int) -> Done[Any] | NotDone:
        key = self._step.name
        self._has_hung = doubt is not None and doubt.failure.type == BodyStillRunning.__name__
        if self._recover is None:
            message = "Its effect is in doubt and it has no recover=. Check with the provider, and undo by hand."
            raise UndoFailed(Failure("EffectInDoubt", message, key))
        if number == 1:
            # The first attempt of the undo only serves to wait, durably, for a request that may be on its way.
            elapsed = 0 if doubt is None else self._replay.now() - doubt.at
            waiting = Failure("EffectInDoubt", "Waiting for claim_ttl before asking recover.", key)
            raise TryAgain(max(self._claim_ttl - elapsed, 0), waiting)
        try:
            return await self._ask_recover(number - 1)
        except Exception as error:
            raise UndoFailed(self._step.judge(error, number - 1)) from None


def _doubt_in(text: str) -> Record | None:
    return read_record(text) if kind_of(text) == "doubt" else None


async def run_effect(
    scope: Scope,
    spec: StepSpec,
    recover: Callable[..., Any] | None,
    claim_ttl_millis: int,
    kind: Callable[[Step, Callable[..., Any] | None, int], Effect] = Effect,
) -> Any:
    replay, lineage = scope.replay, scope.gate.lineage
    while (given := await scope.gate.admit(spec.call)) is None:
        effect = kind(Step(scope, spec), recover, claim_ttl_millis)
        # In a task of its own, so that it is seen through even if its caller is cancelled or loses a race.
        settling = replay.tasks.spawn(effect.settle(effect.fire(1)))
        replay.effects[settling] = lineage
        settling.add_done_callback(replay.effects.pop)
        if (result := await asyncio.shield(replay.track(lineage, settling))) is not _NOT_ITS_OWN:
            return result
    return given.value
