"""Starting other runs from a workflow, and awaiting one."""

from __future__ import annotations

import asyncio
import dataclasses
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from http import HTTPStatus
from itertools import count
from typing import Any

from flarestep.core.calls._steps import Step, StepSpec, run_step
from flarestep.core.define._workflow import Workflow, name_of, write_payload
from flarestep.core.model._envelope import Envelope, RunAddress, make_envelope
from flarestep.core.model._failure import Failure
from flarestep.core.model._holds import Explanation, HoldState
from flarestep.core.model._records import kind_of, read_record, write_record
from flarestep.core.model._status import RunStatus, State
from flarestep.core.ports import Action, StepCall, TryAgain, UndoCall, UndoFailed
from flarestep.core.replay._current import current_step, run_identity
from flarestep.core.replay._interceptor import Invocation
from flarestep.core.replay._logging import LOGGER
from flarestep.core.replay._replay import Replay
from flarestep.core.replay._scope import Scope
from flarestep.core.replay.journal._call import Call
from flarestep.core.replay.tasks._blame import blame, error_from
from flarestep.core.values._codec import PLAIN, UnfitValueError
from flarestep.core.values._durations import DAY, LONGEST, MINUTE, SECOND
from flarestep.core.values._errors import InvalidInputError, NotFoundError, SendError, WorkflowError
from flarestep.core.values._json import dumps
from flarestep.core.values._names import child_event_type, digest
from flarestep.core.values._retry import Retry
from flarestep.core.values._sealed import SealedError
from flarestep.core.values._tags import inherit_tags

BATCH_SIZE = 100
# Patient, since Cloudflare answers a burst of new instances with 429, and its retries cost nothing.
START_RETRY = Retry(attempts=40, initial="1s", multiplier=1.5, max_interval="1m", jitter=0.5)
_READ_RETRY = Retry(attempts=12, initial="50ms", multiplier=2, max_interval="1m")
_TIMEOUT = 5 * MINUTE
_SEALED = "sealed"


def child_id(parent: Envelope, key: str, index: int = 0) -> str:
    """Derived from the step, so that starting the child again after a crash finds the first one."""
    return "wf_" + digest("child", *run_identity(parent), key, str(index))


def child_envelope(
    replay: Replay, workflow: Workflow[Any, Any] | str, payload: Any, options: dict[str, Any], key: str, index: int = 0
) -> Envelope:
    if options.get("id") is None and options.get("idempotency_key") is None:
        options = options | {"id": child_id(replay.envelope, key, index)}
    options = options | {name: value for name, value in replay.envelope.order.items() if options.get(name) is None}
    text = write_payload(workflow, payload)
    child = make_envelope(name_of(workflow), text, replay.now(), trace_id=replay.envelope.trace_id, **options)
    if replay.envelope.tags:
        child.tags = inherit_tags(replay.envelope.tags, child.tags)
        child.check_size()
    return child


async def _create(replay: Replay, envelopes: list[Envelope]) -> list[bool]:
    results = await replay.services.adapter.create(envelopes)
    for result in results:
        if isinstance(result, SendError) and result.retryable:
            raise result
        if isinstance(result, WorkflowError):
            raise InvalidInputError(str(result))
    return [result is True for result in results]


async def _start_runs(scope: Scope, call: Call, build: Callable[[str], list[Envelope]]) -> list[str]:
    async def start() -> list[str]:
        envelopes = build(current_step().name)
        await _create(scope.replay, envelopes)
        return [envelope.run_id for envelope in envelopes]

    return list(await run_step(scope, StepSpec(call, Invocation(start, (), True, _TIMEOUT), START_RETRY)))


async def dispatch_child(
    scope: Scope, call: Call, workflow: Workflow[Any, Any] | str, payload: Any, options: dict[str, Any]
) -> str:
    ids = await _start_runs(scope, call, lambda step: [child_envelope(scope.replay, workflow, payload, options, step)])
    return ids[0]


async def dispatch_children(
    scope: Scope, batches: list[tuple[Call, list[Any]]], workflow: Workflow[Any, Any] | str
) -> list[str]:
    def build(payloads: list[Any], step: str) -> list[Envelope]:
        return [child_envelope(scope.replay, workflow, each, {}, step, index) for index, each in enumerate(payloads)]

    ids: list[str] = []
    for call, payloads in batches:
        ids += await _start_runs(scope, call, partial(build, payloads))
    return ids


class _AwaitedChild:
    def __init__(self, scope: Scope, call: Call, child: RunAddress) -> None:
        self._scope, self._replay, self._call, self._key, self._child = scope, scope.replay, call, call.key, child
        self._child_has_ended = False

    async def start(self, build: Callable[[], Envelope]) -> bool | None:
        """True if the child had ended already, as after a restart. None if the record is of another call."""

        async def create() -> list[bool | str]:
            (is_new,) = await _create(self._replay, [build()])
            has_ended = not is_new and (await self._replay.services.adapter.status(self._child)).state.finished
            return [has_ended, self._child.instance_id]  # the id is for those who read the history

        starting = dataclasses.replace(self._call, codec=PLAIN)
        step = Step(self._scope, StepSpec(starting, Invocation(create, (), True, _TIMEOUT), START_RETRY))
        undo = self._undo(self._is_awaited)
        handed = StepCall(self._key.text, step.attempt, START_RETRY.attempts, _TIMEOUT, undo=undo)
        text = await self._scope.gate.step(self._key, handed)
        if not await step.stands(text):
            return None
        started = await step.deliver(text)
        return bool(started[0] if isinstance(started, list) else started)  # version 1 kept no id

    def _undo(self, applies: Callable[[str | None], bool]) -> UndoCall:
        return UndoCall(self._cancel, applies, _READ_RETRY.attempts, _TIMEOUT, self._has_ended_unseen)

    def _is_awaited(self, record: str | None) -> bool:
        return not self._child_has_ended and kind_of(record) != "failure"

    async def _has_ended_unseen(self) -> bool:
        """A branch that has lost its race does not look at its child again."""
        with suppress(WorkflowError):
            return (await self._replay.services.adapter.status(self._child)).state.finished
        return False

    async def _cancel(self, _record: str | None, number: int) -> None:
        try:
            with suppress(NotFoundError):
                await self._replay.services.adapter.control(self._child, Action.CANCEL)
        except SendError as error:
            if error.status_code == HTTPStatus.CONFLICT:  # it has ended by itself
                return
            failure = Failure.capture(error, self._key.text, number)
            if number < _READ_RETRY.attempts:
                raise TryAgain(_READ_RETRY.delay_after(number, self._key.text), failure) from None
            raise UndoFailed(failure) from None

    async def result(self, ended: bool) -> Any:
        scope, replay, codec = self._scope, self._replay, self._call.codec
        patience, is_sealed = 15 * SECOND, False
        for turn in count(1):
            key = self._key.extended(turn)
            if not ended:
                await scope.gate.admit_stage(key.extended("-wait"))
                # The child's word can be lost, and nobody sends it when the child is terminated from outside.
                interval = LONGEST if replay.services.wakes_runs else patience
                wait = replay.journal.wait(
                    key.extended("", "wait"), child_event_type(self._child.instance_id), interval
                )
                ended = await scope.park(key.extended("-waited"), asyncio.shield(wait)) is not None
            await scope.gate.admit_stage(reading := key.extended("-read"))
            if is_sealed and not replay.journal.has(reading):
                await self._block_while_sealed()
            handed = StepCall(reading.text, self._reader(ended), _READ_RETRY.attempts, _TIMEOUT)
            if replay.journal.stored(reading) is not reading:  # the child's failure ended this run, which was retried
                # It has an undo of its own, since Cloudflare spent that of the child's start on the failure.
                handed.attempt, handed.undo = self._retry, self._undo(lambda _: not self._child_has_ended)
            record = read_record(await asyncio.shield(replay.journal.do(reading, handed)))
            if record.kind == "value":
                self._child_has_ended = True
                scope.advance_clock(record.at)
                try:
                    return codec.decode_stored(record.json)
                except UnfitValueError as error:
                    return await replay.replacement_for(self._key, codec, error)
            if (state := State.read(record.failure.attributes["state"])).finished:
                self._child_has_ended = True
                scope.advance_clock(record.at)
                raise blame(self._error(state, record.failure.attributes["error"]), self._key.text, reading.id)
            # On Cloudflare a short wait keeps the parent's slot, which a queued child may be waiting for.
            patience = min(max(4 * patience, 16 * MINUTE if state is State.QUEUED else 0), DAY)
            ended = is_sealed = _SEALED in record.failure.attributes

    async def _block_while_sealed(self) -> None:
        """The child has ended, and this worker cannot read how."""
        replay, hold = self._replay, None
        await replay.frontier.wait_for_turn()
        with replay.frontier.stopped():
            while True:
                try:
                    with replay.journal.reading():
                        await replay.services.adapter.status(self._child)
                    return
                except SealedError as error:
                    state: HoldState = "altered" if error.key_id is None else "key"
                    key = replay.blocker.key_of_block(self._key, state, replay.frontier.progress)
                    hold = hold or replay.blocker.open(key, Explanation(str(error)))
                except WorkflowError:
                    return
                await hold.look()

    async def _retry(self, number: int) -> str:
        """In place of a look at the child. If it has been retried already, or cannot be, this is only a look."""
        try:
            await self._replay.services.adapter.control(self._child, Action.RETRY)
        except WorkflowError as error:
            if isinstance(error, SendError) and error.retryable:
                if number < _READ_RETRY.attempts:
                    delay = _READ_RETRY.delay_after(number, self._key.text)
                    raise TryAgain(delay, Failure.capture(error, self._key.text, number)) from None
                return self._not_complete(RunStatus(*self._child, State.QUEUED))  # it may need this run's slot
            LOGGER.info("The %s does not retry its child. %s", self._replay, error)
            return str(await self._reader(expect_end=False)(number))
        return self._not_complete(RunStatus(*self._child, State.RUNNING))

    def _not_complete(self, status: RunStatus, **marks: bool) -> str:
        return write_record("failure", dumps(self._seen_as(status, **marks).to_dict()), self._replay.now())

    def _seen_as(self, status: RunStatus, **marks: bool) -> Failure:
        facts = {"state": status.state.value, "error": status.error and status.error.to_dict(), **marks}
        return Failure("ChildNotComplete", f"The {self._child} is {status.state}.", self._key.text, attributes=facts)

    def _reader(self, expect_end: bool) -> Callable[[int], Any]:
        async def read(number: int) -> str:
            marks = {}
            try:
                status = await self._replay.services.adapter.status(self._child)
            except NotFoundError as error:
                status = RunStatus(*self._child, State.FAILED, error=Failure.capture(error))
            except SendError as error:
                status = RunStatus(*self._child, State.UNKNOWN)
                marks = {_SEALED: True} if isinstance(error, SealedError) else {}
            if status.state is State.COMPLETE:
                return write_record("value", status.output_json or "null", self._replay.now())
            # A child sends its word just before it ends, and before its undos run.
            if expect_end and not (status.state.finished or marks) and number < _READ_RETRY.attempts:
                raise TryAgain(_READ_RETRY.delay_after(number, self._key.text), self._seen_as(status))
            return self._not_complete(status, **marks)

        return read

    def _error(self, state: State, error: dict[str, Any] | None) -> Exception:
        failure = Failure.from_dict(error) if error else None
        if failure is not None and failure.kind == "non-retryable" and failure.undo is None:
            return error_from(dataclasses.replace(failure, records=(), set_aside=()), str(self._child))
        return RunStatus(*self._child, state, error=failure).to_error()


async def call_child(
    scope: Scope, call: Call, workflow: Workflow[Any, Any] | str, build: Callable[[str], Envelope]
) -> Any:
    while (given := await scope.gate.admit(call)) is None:
        child = _AwaitedChild(
            scope, call, address := RunAddress(name_of(workflow), child_id(scope.replay.envelope, call.key.text))
        )
        if (interceptor := scope.replay.services.interceptor) is not None:
            interceptor.on_child(workflow, address.instance_id)
        if (ended := await child.start(partial(build, call.key.text))) is not None:
            return await child.result(ended)
    return given.value
