import asyncio
import dataclasses
import logging
import sys
from contextlib import suppress
from functools import partial
from itertools import count
from typing import TYPE_CHECKING, Any, ClassVar

from flarestep.client.cloudflare._errands import Errand, is_errand_id
from flarestep.client.cloudflare._marks import SUPERSEDED
from flarestep.client.cloudflare._wording import TERMINATED, discards_steps, is_cpu_limit, may_be_fatal, refusal_in
from flarestep.cloudflare._binding import BindingAdapter
from flarestep.cloudflare._configured import Configured
from flarestep.cloudflare._keys import worker_keys
from flarestep.cloudflare._platform import platform, read_member, read_timestamp
from flarestep.cloudflare._r2 import R2Blobs
from flarestep.cloudflare.engine._buffer import types_named_by
from flarestep.cloudflare.engine._calls import Calls, Halt, Observer, Reporter
from flarestep.cloudflare.engine._engine import CloudflareEngine
from flarestep.cloudflare.engine._journal import Journal
from flarestep.core._execution import Execution
from flarestep.core.define._continuing import continues
from flarestep.core.define._registry import Registry
from flarestep.core.model._envelope import Envelope
from flarestep.core.model._failure import Failure
from flarestep.core.model._holds import unreadable_key
from flarestep.core.model._params import read_params, refuse_native_schedule
from flarestep.core.model._status import State
from flarestep.core.replay._interceptor import Outcome
from flarestep.core.replay._logging import LOGGER
from flarestep.core.replay._services import Services
from flarestep.core.values._durations import MINUTE, SECOND
from flarestep.core.values._errors import InvalidInputError, NotFoundError, WorkflowError
from flarestep.core.values._json import dumps, loads, protect_output
from flarestep.core.values._names import digest
from flarestep.core.values._sealed import is_sealed
from flarestep.protocol._items import SEND_READABLE_JSON

if TYPE_CHECKING:
    from flarestep.cloudflare.engine._opening import Opener
    from flarestep.cloudflare.generations._handover import Handover


class _Spoiled(Exception):
    pass


class _Runner(Configured):
    # `run` lives in a plain mixin because the SDK then passes it the JavaScript event and step as they are.

    ctx: Any
    max_steps: ClassVar[int] = 1024
    """The Free plan's limit. On a paid plan, set it to `limits.steps`."""
    blobs_binding: ClassVar[str] = "BLOBS"
    """The R2 bucket for large values, if `env` has one by this name."""

    async def run(self, event: Any, step: Any) -> Any:
        show_logs()
        if is_errand_id(platform.member(event, "instanceId")):
            return await self._run_errand(Errand.read(read_member(event, "payload")))
        try:
            envelope, journal = await self._open(event, step)
        except InvalidInputError as error:
            return await _fail(Failure.capture(error), self._reporter_of_unreadable(event, step))
        calls = Calls(step, journal)
        journal.on_obstacle = calls.spoil
        with suppress(InvalidInputError):  # the keys are malformed, and so nothing can be dispatched
            calls.reporter = self._reporter(envelope, step, journal.instance)
        calls.observer = self._observer(envelope, calls)
        engine = CloudflareEngine(calls, self.max_steps)
        try:
            return await self._replay_until_done(envelope, calls, engine)
        except asyncio.CancelledError:
            engine.cancel_bodies()
            raise
        finally:
            calls.close()

    async def _run_errand(self, errand: Errand) -> Any:
        from flarestep.cloudflare._errand import run_errand

        try:
            report = await run_errand(self._adapter(), errand)
        except WorkflowError as error:
            return await _fail(Failure.capture(error), None)
        return platform.parse_json(protect_output(dumps(list(report))))

    async def _open(self, event: Any, step: Any) -> tuple[Envelope, Journal]:
        try:
            envelope = self._read_event(event)
            journal = Journal(envelope.address, partial(self._own_instance, envelope), step, read_timestamp(event))
            await journal.load()
            envelope = await self._unseal(envelope, journal)
            if await journal.was_begun_by_version_1():
                return envelope, journal
        except BaseException as error:
            if not is_cpu_limit(error):
                raise
            await platform.pause(step, SECOND)
            return await self._open(event, step)
        # Both outlast a restart, and one of them differs wherever else the id is used.
        salt = digest(str(platform.member(event, "workflowName") or ""), str(envelope.created_millis))
        if envelope.origin not in (None, envelope.id):  # a later generation, which goes by the id of the first
            envelope, salt = dataclasses.replace(envelope, id=str(envelope.origin)), digest(salt, envelope.id)
        journal.salt = salt
        return dataclasses.replace(envelope, salt=salt), journal

    async def _unseal(self, envelope: Envelope, journal: Journal) -> Envelope:
        try:
            keys = worker_keys(self.env)
        except InvalidInputError as error:  # a slip in a secret must not fail every run
            LOGGER.error("%s", error)
            journal.obstacle = unreadable_key("", "")
            return envelope
        if keys is not None:
            from flarestep.cloudflare.engine._opening import Opener

            journal.seal = Opener(keys, envelope.id)
            if not journal.begun:
                journal.seal.warn_of_clear("payload", envelope.payload_json)
            envelope = await journal.seal.open_envelope(envelope)
        if is_sealed(envelope.payload_json):
            journal.note_sealed("", envelope.payload_json)
        return envelope

    def _observer(self, envelope: Envelope, calls: Calls) -> Observer | None:
        if not self.indexes_runs or (namespace := getattr(self.env, self.coordinator_binding, None)) is None:
            return None
        from flarestep.cloudflare.index._reporter import observer_of

        return observer_of(envelope, calls, namespace, self.ctx)

    def _reporter(self, envelope: Envelope, step: Any, instance: Any) -> Reporter | None:
        if not isinstance(registry := getattr(self, "registry", None), Registry) or registry.alerts is None:
            return None
        from flarestep.cloudflare._alerting import AlertReporter

        return AlertReporter(registry.alerts, envelope, self._adapter(), step, instance)

    def _reporter_of_unreadable(self, event: Any, step: Any) -> Reporter | None:
        """Params that cannot be read name no workflow, so its alert has Cloudflare's name for the Workflow."""
        name, created = str(platform.member(event, "workflowName") or "unknown"), read_timestamp(event)
        envelope = Envelope(platform.member(event, "instanceId"), name, "null", "", "", created, salt=str(created))
        return self._reporter(envelope, step, None)

    async def _replay_until_done(self, envelope: Envelope, calls: Calls, engine: CloudflareEngine) -> Any:
        """Nothing that `run` can return or raise makes the engine call it again. So a spoiled replay is redone here."""
        for replays in count():
            try:
                if calls.journal.obstacle is not None:
                    from flarestep.cloudflare.engine._unreadable import stay_blocked

                    return _halt(calls, await stay_blocked(calls, engine, calls.journal.obstacle))
                if replays:
                    await platform.pause(calls.step, min(10 * 4**replays, MINUTE))
                    await engine.prepare_again()
                engine.prepare()
                return await self._replay(envelope, calls, engine)
            except _Spoiled:
                pass
            except BaseException as error:
                if not is_cpu_limit(error):
                    raise
                LOGGER.warning("The %s has run out of CPU time, so it is replayed again.", envelope.address)
                calls.spoil()

    async def _replay(self, envelope: Envelope, calls: Calls, engine: CloudflareEngine) -> Any:
        adapter = self._adapter()
        handover = engine.watcher = self._handover(adapter, envelope, calls, engine)
        if resumes_rollback := calls.journal.has_rollback_begun:
            handover = None  # the run has ended as far as the coordinator is concerned
        if handover is not None and await handover.is_superseded():
            return platform.parse_json(dumps(SUPERSEDED))
        execution = Execution(
            self._registry(), envelope, engine, self._services(adapter, calls.journal.seal), calls.tasks
        )
        calls.seal, calls.reach_undos = execution.seal, execution.reach_undos
        if calls.observer is not None:
            calls.observer.explanations = execution.explanations
        workflow = execution.start(delay=True)
        calls.note_replay()
        if resumes_rollback:
            execution.reach_undos()
            workflow = calls.run_errand(_as_a_failure(workflow, engine))
        signals: list[asyncio.Future[Any]] = [calls.halted, calls.rebuilding, calls.spoiled]
        try:
            await asyncio.wait([workflow, *signals], return_when=asyncio.FIRST_COMPLETED)
            outcome = workflow.result() if workflow.done() and not (workflow.cancelled() or resumes_rollback) else None
            if outcome is not None and (outcome.failure is not None or (handover is not None and handover.is_needed)):
                workflow = calls.run_errand(self._close(envelope, outcome, execution, engine, handover))
                await asyncio.wait([workflow, *signals], return_when=asyncio.FIRST_COMPLETED)
                if not workflow.done():
                    workflow.cancel()
            if calls.is_undoing or workflow.cancelled():  # ending now would cut the rollback short
                await asyncio.wait(signals, return_when=asyncio.FIRST_COMPLETED)
            if calls.spoiled.done():
                raise _Spoiled
            if calls.rebuilding.done():
                execution.reach_undos()
                await engine.offer_every_undo()
                # A live execution can get the same answers. If it returned, the instance would count as complete.
                return _halt(calls, Halt("Error", TERMINATED))
            if workflow.done() and not workflow.cancelled() and not calls.is_undoing:
                if calls.observer is not None:
                    calls.observer.note_outcome(workflow.result())
                return await self._finish(workflow.result(), adapter, envelope, calls)
            halt = calls.halted.result()
            if discards_steps(halt.message):
                engine.cancel_bodies()
            else:
                await engine.catch_up()
            if calls.reporter is not None and may_be_fatal(halt.message):
                await calls.reporter.tell_of_end(State.FAILED, Failure(*halt), is_certain=False)
            return _halt(calls, halt)
        finally:
            await execution.stop()

    async def _close(
        self,
        envelope: Envelope,
        outcome: Outcome,
        execution: Execution,
        engine: CloudflareEngine,
        handover: "Handover | None",
    ) -> Outcome:
        """Keep what the run needs in order to go on, after a retry or in its next generation."""
        types = partial(types_named_by, self._registry().get(envelope.name), envelope.address)
        if outcome.failure is not None:
            await engine.prepare_to_fail(outcome.failure, types)
        if handover is None or not handover.is_needed:
            return outcome
        return await handover.close(outcome, execution.held_events, lambda: engine.take_unread(types()))

    def _handover(
        self, adapter: BindingAdapter, envelope: Envelope, calls: Calls, engine: CloudflareEngine
    ) -> "Handover | None":
        if adapter.coordinator is None:
            return None
        from flarestep.cloudflare.generations._handover import Handover

        workflow = self._registry().get(envelope.name)
        return Handover(adapter.coordinator, engine, calls, envelope, continues=bool(workflow and continues(workflow)))

    def _read_event(self, event: Any) -> Envelope:
        instance_id = platform.member(event, "instanceId")
        try:
            facts = loads(platform.write_json(event))
        except ValueError as error:
            raise InvalidInputError(
                f'The params of instance "{instance_id}" cannot be read: {error}. {SEND_READABLE_JSON}'
            ) from None
        refuse_native_schedule(facts)
        return read_params(facts.get("payload"), instance_id, read_timestamp(event), self._registry().sole_name)

    async def _own_instance(self, envelope: Envelope) -> Any:
        """It is almost always behind its workflow's binding, but may have been created by hand behind another."""
        tried: list[Any] = []
        for workflow in (envelope.name, *(workflow.name for workflow in self._registry())):
            if (chosen := self.binding_for(workflow) or self.binding) in tried:
                continue
            tried.append(chosen)
            if (binding := getattr(self.env, chosen, None) if isinstance(chosen, str) else chosen) is not None:
                try:
                    return await platform.raw(binding).get(envelope.id)
                except platform.PlatformError as error:
                    if refusal_in(platform.describe_error(error)[1]) != "not-found":
                        raise
        raise NotFoundError(
            f"{type(self).__name__} has no binding that leads to its own Workflow. Set `binding` on the class to the "
            "name that its [[workflows]] entry in wrangler.toml gives."
        )

    def _services(self, adapter: BindingAdapter, seal: "Opener | None") -> Services:
        bucket = getattr(self.env, self.blobs_binding, None)
        services = Services(adapter, self.env, None if bucket is None else R2Blobs(bucket), is_crash=is_cpu_limit)
        return services if seal is None else seal.adapt(services)

    async def _finish(self, outcome: Outcome, adapter: BindingAdapter, envelope: Envelope, calls: Calls) -> Any:
        if outcome.next_payload_json is not None:
            return platform.parse_json(dumps(SUPERSEDED))
        await adapter.tell_parent(envelope)
        if outcome.failure is not None:
            return await _fail(outcome.failure, calls.reporter, calls.journal.seal)
        output, seal = outcome.output_json or "null", calls.journal.seal
        return platform.parse_json(protect_output(output) if seal is None else await seal.protect_output(output))


class WorkflowEntrypoint(_Runner, platform.WorkflowBase):  # type: ignore[misc]
    """Runs every workflow of its `registry`. Subclass it under the `class_name` given in wrangler.toml."""

    def __init_subclass__(cls, **options: Any) -> None:
        if sys.platform == "emscripten" and "run" in vars(cls):  # the SDK would convert its arguments
            raise InvalidInputError(f"{cls.__name__} overrides `run`. Move that code into the workflow or a step.")
        super().__init_subclass__(**options)


async def _as_a_failure(workflow: asyncio.Task[Outcome], engine: CloudflareEngine) -> Outcome:
    """Only a failure makes the engine take up a rollback again. Its log does not say what began the first."""
    await engine.prepare_to_resume_rollback(workflow)
    if workflow.done() and (outcome := workflow.result()).failure is not None:
        return outcome
    message = (
        "The run had failed or been cancelled, and was interrupted while its steps were being undone. "
        "It has started nothing since. Its history shows the steps and their undos."
    )
    return Outcome(failure=Failure("UndoInterrupted", message))


def _halt(calls: Calls, halt: Halt) -> Any:
    if calls.observer is not None:
        calls.observer.note_halt(halt.message)
    return platform.fail_run(*halt)


async def _fail(failure: Failure, reporter: Reporter | None, seal: "Opener | None" = None) -> Any:
    if reporter is not None:
        await reporter.tell_of_end(State.FAILED, failure)
    # The engine treats an error of this name, or a message that starts with it, in a way of its own.
    name = "Error" if failure.type == "NonRetryableError" else failure.type
    message = (failure if seal is None else await seal.seal_failure(failure)).to_message()
    return platform.fail_run(name, f"The run failed: {message}" if message.startswith("NonRetryableError") else message)


def show_logs() -> None:
    """A Worker has no start-up code in which to configure logging, and its lines would otherwise go nowhere."""
    if sys.platform == "emscripten" and not LOGGER.hasHandlers():
        LOGGER.addHandler(logging.StreamHandler(sys.stdout))
        LOGGER.setLevel(logging.INFO)
