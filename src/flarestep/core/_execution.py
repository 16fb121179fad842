"""One execution of a run: from the top of the workflow until it ends or the backend stops it."""

from __future__ import annotations

import asyncio
import dataclasses
from functools import partial
from typing import Any

from flarestep.core._context import Context
from flarestep.core._opening import Opening
from flarestep.core._tracing import Tracing
from flarestep.core.calls._sleeps import sleep_off_years
from flarestep.core.define._registry import Registry
from flarestep.core.define._workflow import Workflow
from flarestep.core.model._envelope import Envelope
from flarestep.core.model._failure import Failure
from flarestep.core.model._holds import AnswerKind, Explanation
from flarestep.core.model._keys import Role, StepKey
from flarestep.core.model._spans import is_tracing
from flarestep.core.model._status import DELAYED_START
from flarestep.core.ports import Engine, HeldEvent
from flarestep.core.replay._current import CURRENT
from flarestep.core.replay._endings import Endings
from flarestep.core.replay._interceptor import Outcome, chain
from flarestep.core.replay._logging import HeldLines
from flarestep.core.replay._replay import Replay
from flarestep.core.replay._scope import Scope
from flarestep.core.replay._services import Services
from flarestep.core.replay.journal._blocking import Blocker
from flarestep.core.replay.journal._journal import Journal
from flarestep.core.replay.tasks._blame import failure_of_run
from flarestep.core.replay.tasks._tasks import Tasks
from flarestep.core.values._codec import PLAIN, UnfitValueError
from flarestep.core.values._errors import InvalidInputError, NotFoundError
from flarestep.core.values._json import check_output
from flarestep.core.values._sealed import MAX_SEALED_BYTES, check_sealed_size

_PAYLOAD = StepKey.of_run(Role.PAYLOAD)
_UNWINDING_SECONDS = 5


class Execution:
    def __init__(
        self, registry: Registry, envelope: Envelope, engine: Engine, services: Services, tasks: Tasks
    ) -> None:
        self._registry, self._envelope, self._services, self._tasks = registry, envelope, services, tasks
        self._journal = Journal(engine, tasks)
        self._replay: Replay | None = None
        self._is_stopped = False

    @property
    def explanations(self) -> dict[str, str]:
        """Of the holds that it has opened, for `write_holds`."""
        return self._journal.explanations

    @property
    def has_mail(self) -> bool:
        return self._replay is not None and any(mailbox.has_strays for mailbox in self._replay.mailboxes.values())

    def held_events(self) -> list[HeldEvent]:
        """Once it has ended or stopped, those that the engine gave it and that it has not used, oldest first."""
        mailboxes = () if self._replay is None else self._replay.mailboxes.values()
        return [HeldEvent(mailbox.event_type, delivery) for mailbox in mailboxes for delivery in mailbox.unused()]

    def start(self, *, delay: bool = False) -> asyncio.Task[Outcome]:
        """With `delay`, it first sleeps until the envelope's scheduled time."""
        if is_tracing() and self._services.is_traced:
            self._services = dataclasses.replace(
                self._services, interceptor=chain(Tracing(), self._services.interceptor)
            )
        if (interceptor := self._services.interceptor) is None:
            return self._tasks.spawn(self._execute(delay))

        async def intercepted() -> Outcome:
            return await interceptor.around_execution(self._envelope, partial(self._execute, delay))

        return self._tasks.spawn(intercepted())

    def reach_undos(self) -> None:
        """The engine starts no more steps, since the run is to be undone. Get past what a deploy has put in the way."""
        self._journal.undo_search().go_on()

    def seal(self) -> set[asyncio.Task[Any]]:
        """Let workflow code start nothing more, then cancel it."""
        self._is_stopped = True
        if self._replay is not None and not self._replay.is_sealed:
            self._replay.seal()
        self._journal.close()
        tasks = self._tasks.all_tasks()
        for task in tasks:
            task.cancel()
        return tasks

    async def stop(self) -> None:
        if tasks := self.seal():
            await asyncio.wait(tasks, timeout=_UNWINDING_SECONDS)

    async def _execute(self, delay: bool) -> Outcome:
        envelope, journal = self._envelope, self._journal
        self._tasks.watch_creation()
        await journal.load()
        if not envelope.salt and any(key.role == Role.TIMER for _, key in journal.marked):
            await journal.load_records()  # version 1 noted in a race's ledger which wait had answered a call
        if delay and (start := envelope.scheduled_millis or 0) > envelope.created_millis:
            key = StepKey("sleep", "", DELAYED_START)
            await sleep_off_years(journal, key, lambda _: start - journal.engine.now())
            await asyncio.shield(journal.sleep_until(key, start))
        blocker = Blocker(journal, envelope.address, self._services)
        if (alerts := self._registry.alerts) is not None:
            from flarestep.core.calls._alerting import Alerting

            alerting = Alerting(alerts, envelope, journal, self._services)
            blocker.on_block = alerting.tell_of_block
            if (confirmed := await alerting.confirmed_payload()) is None:
                return Outcome("null")
            if confirmed is not envelope.payload_json:
                envelope = self._envelope = dataclasses.replace(envelope, payload_json=confirmed)
        try:
            workflow = self._registry[envelope.name]
            text, payload = await self._read_payload(workflow)
        except (NotFoundError, InvalidInputError) as error:
            if not journal.has_calls:  # a bad dispatch, and not a deploy that broke a run in progress
                return Outcome(failure=Failure.capture(error))
            workflow, text = await self._block_on_payload(blocker, error)
            payload = workflow.read_payload(text)
        for retries, note in enumerate(journal.retries):
            if not envelope.salt or any(entry.undoable for call in note.aside if (entry := journal.entries.get(call))):
                await self._rehearse(Replay(workflow, envelope, self._services, self._tasks, blocker, retries), text)
        while True:
            endings = Endings(replay := Replay(workflow, envelope, self._services, self._tasks, blocker))
            opening = Opening(replay) if Opening.applies_to(replay) else None
            if opening is not None and (settled := await opening.enter(workflow.read_payload(text))) is not None:
                return settled
            outcome = await self._play(replay, payload, endings)
            if outcome.failure is None or (failure := await endings.after_failure(outcome.failure)) is not None:
                outcome = outcome if outcome.failure is None else Outcome(failure=failure)
                if opening is not None:
                    await opening.leave(outcome)
                return outcome
            self._tasks.strand().begin_again()
            if not envelope.salt:  # version 1 began it
                before = Replay(workflow, envelope, self._services, self._tasks, blocker, len(replay.retries))
                await self._rehearse(before, text)
            payload = workflow.read_payload(text)  # the last replay may have changed its own

    async def _read_payload(self, workflow: Workflow[Any, Any]) -> tuple[str, Any]:
        journal, text = self._journal, self._envelope.payload_json
        if not journal.has(_PAYLOAD):
            payload, pinned = workflow.receive_payload(text)
            if pinned is None:
                return text, payload
            if journal.has_calls and self._envelope.salt:  # version 1, which had no salt, pinned nothing
                workflow.read_stored_payload(text)
            text = pinned
        text = await journal.write(_PAYLOAD, text)
        return text, workflow.read_stored_payload(text)

    async def _block_on_payload(self, blocker: Blocker, error: Exception) -> tuple[Workflow[Any, Any], str]:
        workflow = self._registry.get(self._envelope.name)
        codec = PLAIN if workflow is None else workflow.payload_codec
        # With no such workflow, only a deploy can help.
        refuses: tuple[AnswerKind, ...] = ("not-done", "done") if workflow is None else ("not-done",)
        _, text = await blocker.open(
            _PAYLOAD.plus(Role.STALE, kind="wait"), Explanation(str(error), refuses), codec
        ).answer()
        assert workflow is not None
        return workflow, text

    async def _rehearse(self, replay: Replay, payload_json: str) -> None:
        """Replay the run as it stood before a retry, and start nothing.

        That is how a handler's undos become known, and what version 1 did not note: the handler's calls and arguments.
        """
        fingerprints = replay.frontier.fingerprints = {}
        with replay.frontier.stopped():
            playing = self._tasks.spawn(self._play(replay, replay.workflow.read_payload(payload_json), None))
            await replay.frontier.all_parked()
            replay.seal()
            for task in (others := self._tasks.all_tasks() - {asyncio.current_task()}):
                task.cancel()
            await asyncio.wait([playing, *others], timeout=_UNWINDING_SECONDS)
        failure = playing.result().failure if playing.done() and not playing.cancelled() else None
        note = self._journal.retries[len(replay.retries)]
        reached = {StepKey.from_id(each).path for each in fingerprints}
        if failure and not self._envelope.salt and any(StepKey.from_id(each).path in reached for each in note.again):
            self._journal.handlers[note.position] = failure.set_aside
            self._journal.rehearsed |= {call: fingerprints[call] for call in failure.set_aside if call in fingerprints}

    async def _play(self, replay: Replay, payload: Any, endings: Endings | None) -> Outcome:
        envelope, tasks, workflow = self._envelope, self._tasks, replay.workflow
        self._replay = replay
        clock = max(envelope.created_millis, envelope.scheduled_millis or 0)
        scope = Scope(replay, "", clock, HeldLines(None, live=not self._journal.has_calls))
        pause = endings.pause_after_retry() if endings is not None and replay.retries else None
        try:
            try:
                result = await scope.perform(partial(workflow.enter, Context(scope), payload))
                outcome = Outcome(None if replay.next_payload_json else self._encode_output(workflow, result))
                if replay.owed:
                    replay.check_all_were_awaited()
            except (KeyboardInterrupt, GeneratorExit):
                raise
            except BaseException as error:
                if self._services.is_crash(error):
                    raise
                if self._is_stopped or (replay.is_sealed and not replay.next_payload_json):
                    raise asyncio.CancelledError from None
                outcome = Outcome(failure=failure_of_run(error))
            tasks.enter()
            if replay.next_payload_json:
                outcome = Outcome(next_payload_json=replay.next_payload_json)
            elif endings is not None and not replay.frontier.is_clear:
                await endings.admit(scope.gate, outcome.failure)
        finally:
            if pause is not None:
                pause.cancel()
        replay.seal()
        for other in () if tasks.is_alone else tasks.workflow_tasks():
            if other is not asyncio.current_task():
                other.cancel()
        if replay.mailboxes and not tasks.is_alone:
            await tasks.pass_turns()  # so that the tasks which were waiting give up their events
        while replay.unsettled:
            await asyncio.wait(replay.unsettled)
        CURRENT.set(None)  # or the task and its scope would keep each other, and the run's values, in memory
        return outcome

    def _encode_output(self, workflow: Workflow[Any, Any], value: Any) -> str:
        try:
            text = check_output(workflow.result_codec.encode(value)[0])
            is_sealed = self._services.max_value_bytes == MAX_SEALED_BYTES
            return check_sealed_size(text, "workflow's result") if is_sealed else text
        except UnfitValueError as error:
            reason = f"{error}. Annotate the workflow's result, and return that type."
            if asyncio.iscoroutine(value):
                value.close()
                reason = "it is a call that was never made. Write `return await ...`."
            raise InvalidInputError(f"The result of {self._envelope.address} cannot be stored: {reason}") from None
