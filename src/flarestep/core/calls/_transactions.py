"""A transaction: a side effect whose record commits together with its writes, so that it is never in doubt.

It needs no claim. Until it commits nothing has happened, and it is tried again like a plain step. Its undo is a
transaction too. A side effect that a deploy has turned into a transaction may still be in doubt, and is seen through as
the side effect that it was.
"""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable, Coroutine
from dataclasses import replace
from functools import partial
from typing import Any, cast, get_args

from flarestep.core.calls._effects import DEFAULT_CLAIM_TTL_MILLIS, Effect, run_effect
from flarestep.core.calls._steps import Step, StepSpec
from flarestep.core.model._records import has_result, write_record
from flarestep.core.ports import Isolation, StepCall, TransactionCall, UndoCall
from flarestep.core.replay._current import CurrentStep
from flarestep.core.replay._interceptor import Invocation
from flarestep.core.replay._invoke import invoke
from flarestep.core.replay._replay import Replay
from flarestep.core.replay._scope import Scope
from flarestep.core.values._codec import UnfitValueError
from flarestep.core.values._errors import InvalidInputError, show
from flarestep.core.values._retry import CRASH_ALLOWANCE
from flarestep.core.values._signatures import is_async


def read_isolation(level: object) -> Isolation:
    words = " ".join(level.replace("_", " ").lower().split()) if isinstance(level, str) else None
    if words not in (levels := get_args(Isolation)):
        raise InvalidInputError(f"The isolation {show(level)} is unknown. Use one of {', '.join(map(repr, levels))}.")
    return cast(Isolation, words)


class _Transaction(Effect):
    def __init__(self, step: Step, recover: Callable[..., Any] | None, ttl_millis: int, isolation: Isolation) -> None:
        super().__init__(step, recover, ttl_millis)
        self._forward = TransactionCall(isolation, step.spec.body.is_async)
        self._backward = None if step.spec.undo is None else TransactionCall(isolation, is_async(step.spec.undo))
        step.invoke = self._invoke

    def _undo_call(self, firing: int) -> UndoCall:
        return replace(super()._undo_call(firing), transaction=self._backward)

    def fire(self, firing: int) -> asyncio.Future[str]:
        journal, spec, key = self._replay.journal, self._spec, self._firing_key(firing)
        if (entry := journal.entries.get(journal.stored(key).id)) is not None and entry.claimed:
            return super().fire(firing)  # its record is there, or it was a side effect
        handed = StepCall(key.text, self._attempt_to_commit, spec.retry.attempts, spec.body.timeout_millis)
        handed.transaction, handed.may_wait = self._forward, True
        if spec.undo is not None:
            handed.undo = replace(self._undo_call(firing), applies=has_result)
        return journal.do(key, handed)

    async def _attempt_to_commit(self, number: int) -> str:
        step = self._step
        step.begin_attempt()
        if number > self._spec.retry.attempts + CRASH_ALLOWANCE:
            return step.record_failure(step.crashed(number - 1))
        try:
            return await self._invoke(self._replay, step.current(number), self._spec.body)
        except UnfitValueError as error:
            return step.record_failure(step.unfit(error, number))
        except Exception as error:
            return step.record_failure(step.judge(error, number))

    def _invoke(self, replay: Replay, current: CurrentStep, call: Invocation) -> Awaitable[str]:
        is_undo = current.phase == "undo"

        async def body(connection: Any) -> str:
            # A thread that overruns is not waited for, since it loses its connection.
            value = await invoke(replay, current, call._replace(fn=partial(call.fn, connection), outlast_thread=False))
            return write_record("value", "null", replay.now()) if is_undo else await self._step.record_value(value)

        transaction = self._backward if is_undo else self._forward
        assert transaction is not None and transaction.run is not None
        return transaction.run(body)


def run_transaction(scope: Scope, spec: StepSpec, isolation: Isolation) -> Coroutine[Any, Any, Any]:
    return run_effect(scope, spec, None, DEFAULT_CLAIM_TTL_MILLIS, partial(_Transaction, isolation=isolation))
