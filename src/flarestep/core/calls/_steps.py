"""A plain step: its attempts, the record they end in, and the value that the record gives back."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any

from flarestep.core.calls._blobs import NO_BLOB_STORE, get_blob, put_blob
from flarestep.core.calls._permits import Permit
from flarestep.core.calls._publishing import publish_from_step
from flarestep.core.model._failure import WITHDRAWN, Failure
from flarestep.core.model._keys import Role, StepKey
from flarestep.core.model._records import Record, has_result, kind_of, read_record, write_failure, write_record
from flarestep.core.ports import Postponed, StepCall, TryAgain, UndoCall, UndoFailed
from flarestep.core.replay._current import CurrentStep, Phase
from flarestep.core.replay._interceptor import Invocation
from flarestep.core.replay._invoke import invoke
from flarestep.core.replay._replay import Replay
from flarestep.core.replay._scope import Scope
from flarestep.core.replay.journal._call import Call
from flarestep.core.replay.tasks._blame import blame, error_from
from flarestep.core.sharing._limit import Limit
from flarestep.core.values._codec import TooDeepError, UnfitValueError
from flarestep.core.values._errors import InvalidInputError, NonRetryableError
from flarestep.core.values._json import byte_size, dumps, loads
from flarestep.core.values._retry import CRASH_ALLOWANCE, Retry
from flarestep.core.values._retry_after import RetryAfter
from flarestep.core.values._signatures import is_async

_NOTHING: Any = object()
_LARGE_RECORD = 16_384


@dataclass(slots=True)
class StepSpec:
    call: Call
    body: Invocation
    retry: Retry
    undo: Callable[..., Any] | None = None
    limit: Limit | None = None


class Step:
    """Made once its call is admitted, and so has its final key."""

    __slots__ = (
        "_fresh",
        "_replacement",
        "attempted",
        "call",
        "fingerprint",
        "invoke",
        "name",
        "permit",
        "replay",
        "scope",
        "spec",
    )

    def __init__(self, scope: Scope, spec: StepSpec) -> None:
        self.scope, self.replay, self.spec, self.call = scope, scope.replay, spec, spec.call
        self.name, self.fingerprint = spec.call.identity or spec.call.key.text, spec.call.fingerprint
        self.attempted = False
        self._fresh: tuple[str, int, Any] | None = None  # the record made in this process, its time and its value
        self._replacement = _NOTHING
        self.permit: Permit | None = None
        self.invoke: Callable[[Replay, CurrentStep, Invocation], Awaitable[Any]] = invoke
        if spec.limit is not None:
            self.permit = Permit(self.replay, spec.limit, self.name, spec.body.timeout_millis, scope.gate)
            self.invoke = self.permit.invoke

    def current(self, attempt: int, phase: Phase = "step") -> CurrentStep:
        services = self.replay.services
        return CurrentStep(self.replay.envelope, self.name, attempt, phase, services.env, services.blobs, self)

    async def publish(self, step: CurrentStep, value: Any) -> None:
        await publish_from_step(self.scope, step, value)

    def begin_attempt(self) -> None:
        self.attempted = True
        if not self.scope.lines.live:
            self.scope.lines.go_live()

    def hand_over(self, key: StepKey) -> Awaitable[str]:
        spec = self.spec
        call = StepCall(key.text, self.attempt, spec.retry.attempts, spec.body.timeout_millis, None, self.undo_call())
        call.may_wait = True
        return self.scope.gate.step(key, call)

    async def attempt(self, number: int) -> str:
        self.begin_attempt()
        if number > self.spec.retry.attempts + CRASH_ALLOWANCE:
            return self.record_failure(self.crashed(number - 1))
        if self.permit is not None and number == 1 and await self.permit.withdraw_if_lost():
            return self.record_failure(self.withdrawn())
        try:
            value = await self.invoke(self.replay, self.current(number), self.spec.body)
        except Exception as error:
            return self.record_failure(self.judge(error, number))
        try:
            return await self.record_value(value)
        except UnfitValueError as error:
            return self.record_failure(self.unfit(error, number))

    def judge(self, error: Exception, number: int) -> Failure:
        """The final failure that an error amounts to. Raises `TryAgain` if it is not final."""
        spec = self.spec
        if isinstance(error, Postponed):
            raise error
        if isinstance(error, NonRetryableError | InvalidInputError):
            return Failure.capture(error, self.name, number)
        failure = Failure.capture(error, self.name, number, "exhausted")
        if isinstance(error, RetryAfter):
            raise Postponed(error.millis_from(self.replay.now()), failure, self.record_failure(failure))
        if number < spec.retry.attempts:
            raise TryAgain(self.delay_after(number), failure)
        return failure

    def delay_after(self, number: int) -> int:
        return self.spec.retry.delay_after(number, f"{self.replay.envelope.id}:{self.name}")

    def crashed(self, attempts: int) -> Failure:
        message = "The process stopped during this step again and again. Look for a crash, or a memory or CPU limit."
        return Failure("WorkerCrashed", message, self.name, attempts=attempts)

    def withdrawn(self) -> Failure:
        return Failure(
            WITHDRAWN, "Its branch lost the race while it waited at its limit, so it was not called.", self.name
        )

    def unfit(self, error: UnfitValueError, number: int) -> Failure:
        return Failure(
            "UnstorableResult", f"Its result cannot be stored: {error}.", self.name, attempts=number, is_bug=True
        )

    def record_failure(self, failure: Failure) -> str:
        return write_failure(failure, self.replay.now(), "failure", self.fingerprint)

    async def record_value(self, value: Any) -> str:
        replay, codec = self.replay, self.call.codec
        try:
            text, decoded = codec.encode_result(value)
        except TooDeepError:
            raise
        except UnfitValueError as error:
            remedy = "Return the declared type" if codec.typed else "Annotate the function's result or pass returns="
            raise UnfitValueError(f"{error}. {remedy}, and leave secrets out") from None
        if len(text) * 4 <= (limit := replay.services.max_value_bytes) or (size := byte_size(text)) <= limit:
            record = write_record("value", text, now := replay.now(), self.fingerprint)
        elif replay.services.blobs is None:
            raise UnfitValueError(
                f"it is {size:,} bytes as JSON and the limit is {limit:,} (1 MiB less its wrapping). "
                f"{NO_BLOB_STORE}, or return less"
            )
        else:
            key = await put_blob(replay.services.blobs, replay.envelope.id, text)
            record = write_record("blob", dumps(key), now := replay.now(), self.fingerprint)
        self._fresh = (record, now, decoded)
        return record

    async def stands(self, text: str) -> bool:
        """Whether a record is this call's own. If not, an operator has said what to do, and admission will know."""
        return self.call.mark is None or await self.replay.frontier.stands(self.call, text)

    async def deliver(self, text: str, key: StepKey | None = None) -> Any:
        """Turn a final record into the step's value, or raise its failure. `key` is the record's, if not the call's."""
        scope, replay, key = self.scope, self.replay, key or self.call.key
        if not self.attempted:
            scope.lines.drop()
        if len(text) > _LARGE_RECORD and replay.workflow.run_retry is None:
            replay.journal.let_go(key)
        fresh, self._fresh = self._fresh, None
        if fresh is not None and fresh[0] == text:
            scope.advance_clock(fresh[1])
            return fresh[2]
        try:
            record = read_record(text)
            scope.advance_clock(record.at)
            if record.kind == "failure":
                raise blame(error_from(record.failure, str(replay)), self.name, key.id)
            return await self.decode(record)
        except UnfitValueError as error:
            self._replacement = await replay.replacement_for(self.call.key, self.call.codec, error)
            return self._replacement

    async def decode(self, record: Record) -> Any:
        if self._replacement is not _NOTHING:
            return self._replacement
        if record.kind == "value":
            return self.call.codec.decode_stored(record.json)
        with self.replay.journal.reading():
            return self.call.codec.decode_stored(await get_blob(self.replay.services.blobs, loads(record.json)))

    def undo_call(self) -> UndoCall | None:
        if self.spec.undo is None:
            return None
        return UndoCall(self.undo_record, has_result, self.spec.retry.attempts, self.spec.body.timeout_millis)

    async def undo_record(self, text: str | None, number: int) -> None:
        assert text is not None
        try:
            value = await self.decode(read_record(text))
        except UnfitValueError as error:
            raise UndoFailed(Failure("UndecodableResult", f"{error}.", self.name)) from None
        await self.undo_value(value, number)

    async def undo_value(self, value: Any, number: int) -> None:
        spec = self.spec
        assert spec.undo is not None
        call = Invocation(spec.undo, (value, *spec.body.args), is_async(spec.undo), spec.body.timeout_millis, True)
        try:
            await self.invoke(self.replay, self.current(number, "undo"), call)
        except Exception as error:
            raise UndoFailed(self.judge(error, number)) from None


async def run_step(scope: Scope, spec: StepSpec) -> Any:
    while scope.gate.is_open or (given := await scope.gate.admit(spec.call)) is None:
        step, key = Step(scope, spec), spec.call.key
        text = await step.hand_over(key)
        if spec.call.mark is None or await step.stands(text):
            tries = 1
            while scope.gate.contenders and _is_withdrawn(text):  # a retry of the run may have opened the race again
                await scope.gate.admit_stage(key := spec.call.key.plus(Role.TRY, tries := tries + 1))
                text = await step.hand_over(key)
            return await step.deliver(text, key)
    return given.value


def _is_withdrawn(text: str) -> bool:
    return kind_of(text) == "failure" and read_record(text).failure.type == WITHDRAWN
