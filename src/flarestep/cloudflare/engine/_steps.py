"""Hands steps and their claims to the engine."""

import asyncio
import contextvars
import os
from collections.abc import Callable
from functools import partial
from typing import Any

from flarestep.client.cloudflare._marks import CLAIM_MARK, LONGEST_ATTEMPT
from flarestep.client.cloudflare._wording import is_refused_for_rollback
from flarestep.cloudflare._platform import platform
from flarestep.cloudflare.engine._attempts import Attempts, OpenStep, step_config
from flarestep.cloudflare.engine._calls import Calls
from flarestep.cloudflare.engine._rollback import Rollbacks
from flarestep.core.model._packing import unpack
from flarestep.core.model._records import write_record
from flarestep.core.ports import Claim, StepCall, StepFuture
from flarestep.core.replay.journal._journal import constant
from flarestep.core.values._durations import MINUTE
from flarestep.core.values._json import dumps, loads
from flarestep.core.values._sealed import is_sealed

_MAX_UNFIRED = 4096

# The claims made in this isolate whose effect has not fired. Each holds a nonce and is in one isolate only, and firing
# removes it, so an effect fires once at most whatever the engine does with its attempt numbers.
_unfired: dict[str, None] = {}


def _count_firing(claim: str, number: int) -> int:
    return max(number, 2) if _unfired.pop(claim, True) else number


def _fingerprint_in(claim: str) -> str:
    """A claim holds a nonce, a fingerprint and the run's salt. In version 1 it held the nonce alone."""
    value = loads(claim)["value"]
    return str(value[1]) if isinstance(value, list) else ""


class Steps:
    def __init__(self, calls: Calls) -> None:
        self._calls, self._step_do = calls, calls.step.do
        self._open: dict[str, OpenStep] = {}  # those in flight, and those with an undo
        self.attempts = Attempts(calls, _count_firing)
        self.rollbacks = Rollbacks(calls, self.attempts, self._open)

    def do(self, call: StepCall, record: StepFuture) -> None:
        context = contextvars.copy_context()
        if (claim := call.claim) is None:
            return self._do(call, context, None, record.set_result)

        async def make_claim(_number: int) -> str:
            if call.before_claim is not None:
                await call.before_claim.acquire()
            return self._write_claim(claim)

        def claimed(stored: str) -> None:
            claim.fingerprint = _fingerprint_in(stored)
            self._do(call, context, stored, record.set_result)

        claiming = StepCall(call.name + CLAIM_MARK, make_claim, 1, MINUTE, may_wait=call.before_claim is not None)
        takes_time = claiming.may_wait or self._calls.journal.seal is not None
        return self._do(claiming, context, None, claimed, None if takes_time else partial(self._write_claim, claim))

    def _write_claim(self, claim: Claim) -> str:
        facts = [os.urandom(16).hex(), claim.fingerprint, self._calls.journal.salt]
        record = write_record("value", dumps(facts), self._calls.now())
        _unfired[record] = None
        if len(_unfired) > _MAX_UNFIRED:
            del _unfired[next(iter(_unfired))]
        return record

    def _step(self, name: str) -> OpenStep:
        if (step := self._open.get(name)) is None:
            begun = self._calls.journal.begun.get(f"step:{name}")
            step = self._open[name] = OpenStep(name, *((begun.idle_attempts, begun.postponements) if begun else (0, 0)))
        return step

    def _do(
        self,
        call: StepCall,
        context: contextvars.Context,
        claim: str | None,
        then: Callable[[str], None],
        at_once: Callable[[], str] | None = None,
    ) -> None:
        """`at_once` makes a claim without the turn of the event loop that an attempt takes."""
        calls, call_id, step = self._calls, f"step:{call.name}", self._step(call.name)
        step.take_up(call, context, calls.tasks, claim)

        def hand_on(record: str) -> None:
            if call.undo is None and not self.rollbacks.has_handler(step):
                self._open.pop(call.name, None)
            step.record, step.packed, step.body = record, None, None
            then(record)

        def stored(text: Any) -> None:
            self.rollbacks.note_known_to_engine(step)
            if platform.is_nothing(text):
                return calls.note_rebuilding()
            calls.asked[call_id] = None
            if step.record is not None and text == step.packed:
                return hand_on(step.record)
            record = unpack(text)
            return calls.journal.note_sealed(call.name, record) if is_sealed(record) else hand_on(record)

        def refused(_name: str, message: str) -> bool:
            if is_refused_for_rollback(message) and calls.journal.is_done(call_id):
                self._read_from_journal(call.name, hand_on)
            return False

        if call_id in calls.asked and calls.asked[call_id] is None:
            self._read_from_journal(call.name, hand_on)
        elif calls.is_undoing and call_id not in calls.asked:
            if calls.journal.is_done(call_id):
                self._read_from_journal(call.name, hand_on)
        elif (output := self._output_at_hand(call_id, call)) is None:
            calls.call(call_id, partial(self._begin, step, at_once), stored, refused)
        elif (seal := calls.journal.seal) is None:
            stored(output)
        else:
            calls.call(call_id, lambda: seal.record_from(constant(output), call.name, lambda: None), stored)

    def _output_at_hand(self, call_id: str, call: StepCall) -> str | None:
        """It spares a replayed step its call to the engine, unless the engine has to be given a rollback handler."""
        journal = self._calls.journal
        if (output := journal.outputs.pop(call_id, None)) is None or call_id in self._calls.asked:
            return None
        begun = journal.begun.get(call_id)
        return output if begun is not None and begun.origin == "plain" and call.undo is None else None

    def _read_from_journal(self, name: str, then: Callable[[str], None]) -> None:
        """For a record that the engine has given once already, or no longer gives since the run is being undone."""
        calls, tasks = self._calls, self._calls.tasks

        async def read() -> None:
            try:
                record = await calls.journal.record(name)
                if tasks is calls.tasks:
                    then(record)
            finally:
                tasks.end_work()

        tasks.begin_work()
        calls.run_errand(read())

    def _begin(self, step: OpenStep, at_once: Callable[[], str] | None = None) -> Any:
        call, attempts = step.call, self.attempts
        is_undoable = call is None or call.undo is not None

        def begin_attempt(info: Any) -> Any:
            if at_once is not None and attempts.is_checked and step.owner is self._calls.tasks:
                return at_once()
            self.rollbacks.note_known_to_engine(step)
            return attempts.begin(step, info, is_guarded=is_undoable or step.name.endswith(CLAIM_MARK))

        limits = (1, LONGEST_ATTEMPT) if call is None else (call.max_attempts, call.timeout_millis)
        arguments = [step.name, step_config(*limits, is_undoable, call is None or call.may_wait), begin_attempt]
        if is_undoable:
            arguments.append(self.rollbacks.options(step))
        answer, seal = self._step_do(*arguments), self._calls.journal.seal
        return answer if seal is None else seal.record_from(answer, step.name, lambda: step.packed)

    async def has_anything_to_undo(self) -> bool:
        """Once a replay has ended."""
        for step in list(self._open.values()):
            undo = None if step.call is None else step.call.undo
            applies = undo is not None and (step.record is None or undo.applies(step.record))
            if undo is not None and applies and not (undo.is_moot is not None and await undo.is_moot()):
                return True
        return False

    def ask_ahead(self, name: str) -> asyncio.Future[Any]:
        """Give the engine a rollback handler for a step that the replay has not reached."""
        return self._calls.ask_ahead(f"step:{name}", partial(self._begin, self._step(name)))
