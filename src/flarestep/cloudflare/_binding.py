"""The Adapter over Workflow bindings."""

import asyncio
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cache, partial
from typing import TYPE_CHECKING, Any

from flarestep.client._batches import Results, creation_json, split_batches
from flarestep.client._reply import REPEATABLE, UnconfirmedError
from flarestep.client.cloudflare._instances import Change, InstanceAdapter
from flarestep.client.cloudflare._look import Instance
from flarestep.client.cloudflare._wording import refusal_in
from flarestep.cloudflare._keys import NO_SECRETS, worker_keys
from flarestep.cloudflare._platform import platform, read_member
from flarestep.cloudflare._subscription import Reading, has_started
from flarestep.core.define._continuing import may_continue
from flarestep.core.define._registry import Registry
from flarestep.core.model._envelope import Envelope, RunAddress
from flarestep.core.model._refusals import has_ended, no_such_run
from flarestep.core.model._skipped import may_have_skipped
from flarestep.core.model._status import History, RunFilter, RunPage, RunStatus, State
from flarestep.core.model._unreadable import readable_history, readable_status
from flarestep.core.ports import Action, Event
from flarestep.core.sharing._port import Coordinator
from flarestep.core.values._durations import wall_clock
from flarestep.core.values._errors import NotFoundError, SendError, WorkflowError, unsupported
from flarestep.core.values._json import dumps

if TYPE_CHECKING:
    from flarestep.cloudflare.generations._routing import Routing
    from flarestep.cloudflare.index._asking import Index
    from flarestep.core.model.finding._overview import Counts, Overview

_CREATE_PAUSES_MILLIS = (1000, 2000)  # Cloudflare creates 100 instances of a workflow a second
_TERMINATE_PATIENCE_SECONDS = 2.0


class BindingAdapter(InstanceAdapter):
    """Lets Worker code use `AsyncClient`: `AsyncClient(BindingAdapter(env.WORKFLOWS))`.

    With `binding_for`, each workflow's name picks its binding, or None if it has none. If the Worker has a
    coordinator, pass `coordinator=env.COORDINATOR`. Also pass its `registry`, which shows the workflows that never
    continue as new, or every request about a run has to ask the coordinator where that is. The encryption keys are
    those of `env`, which by default is the Worker's own.
    """

    def __init__(
        self,
        binding: Any = None,
        *,
        binding_for: Callable[[str], Any] | None = None,
        coordinator: Any = None,
        registry: Registry | None = None,
        env: Any = None,
        index: bool = True,
    ) -> None:
        self.keys = worker_keys(platform.env_of(binding) if env is None else env)
        self._pick = binding_for or (lambda _workflow: binding)
        self._registry = registry
        self._clock = wall_clock if binding is None else platform.clock_of(binding)
        self.coordinator: Coordinator | None = None
        self._routing: Routing | None = None
        self.index: Index | None = None
        if coordinator is not None and index:
            from flarestep.cloudflare.index import _asking

            self.index = _asking.Index(coordinator)
        if coordinator is not None:
            from flarestep.cloudflare._asking import DurableCoordinator
            from flarestep.cloudflare.generations import _routing

            self.coordinator = DurableCoordinator(coordinator)
            instances = BindingAdapter(binding, binding_for=binding_for, env=NO_SECRETS)
            instances.keys = self.keys
            instances.tell_parent = self.tell_parent  # type: ignore[method-assign]
            self._routing = _routing.Routing(instances, self.coordinator, partial(may_continue, registry))
            if self.keys is not None:
                from flarestep.core.sealing._streams import SealedStreams

                self.coordinator = SealedStreams(self.coordinator, self.keys)

    def now(self) -> int:
        return self._clock()

    async def aclose(self) -> None:
        pass

    def _binding(self, workflow: str) -> Any:
        if (binding := self._pick(workflow)) is None:
            raise NotFoundError(
                f"No Cloudflare Workflow binding for {workflow}. Add one under [[workflows]] in wrangler.toml, "
                "and name it in the entrypoint's `binding` or `binding_for`."
            )
        return binding

    # Runs, which may have generations.

    async def _create(self, envelopes: Sequence[Envelope]) -> list[bool | WorkflowError]:
        if self._registry is not None:
            for envelope in envelopes:
                if (workflow := self._registry.get(envelope.name)) is not None:
                    envelope.retention = workflow.retention
        results = await (self._routing.create if self._routing else self.create_instances)(envelopes)
        if self.index is not None:
            await self.index.note_started([each for each, new in zip(envelopes, results, strict=True) if new is True])
        return results

    async def status(self, run: RunAddress, wait_seconds: float = 0) -> RunStatus:
        look = self._routing.look if self._routing else self._look
        return readable_status((await look(run, wait_seconds=wait_seconds)).status)

    async def history(self, run: RunAddress) -> History:
        look = self._routing.look if self._routing else self._look
        return readable_history(run, (await look(run, every_step=True)).history)

    async def send_event(self, run: RunAddress, event_type: str, event: Event) -> None:
        event = await self._sealed(run, event_type, event)
        await (self._routing.send_event if self._routing else super().send_event)(run, event_type, event)

    async def control(self, run: RunAddress, action: Action) -> None:
        await (self._routing.control if self._routing else super().control)(run, action)
        if self.index is not None:
            await self.index.look_at(run)

    async def send_or_start(self, envelope: Envelope, event_type: str, event: Event) -> bool:
        if self._routing is None:
            raise unsupported(
                "send_or_start needs a coordinator, and this Worker has none. Add the Coordinator class and its "
                "binding, which `flarestep check` prints, and deploy."
            )
        if (seal := self._seal_of(envelope.address)) is not None:
            envelope, event = await seal.seal_envelope(envelope), await seal.seal_event(event_type, event)
        asked_at = self.now()
        if (is_started := await self._routing.send_or_start(envelope, event_type, event)) and self.index is not None:
            await self.index.note_started([envelope], generation_at=asked_at)
        return is_started

    async def list_runs(self, where: RunFilter, limit: int, cursor: str | None) -> RunPage:
        return await self._index().list_runs(where, limit, cursor)

    async def count_runs(self, where: RunFilter) -> "Counts":
        return await self._index().count_runs(where)

    async def overview(self, workflow: str | None) -> "Overview":
        return await self._index().overview(workflow, self.now())

    def _index(self) -> "Index":
        if self.index is None:
            remedy = "Add the Coordinator class and its binding" if self._routing is None else "Set indexes_runs = True"
            raise unsupported(
                f"This Worker keeps no index of its runs, so it cannot list or count them. {remedy} and deploy, "
                "or list them with a cloudflare:// URL."
            )
        return self.index

    # Instances.

    async def look_at(self, run: RunAddress, *, wait_seconds: float = 0, every_step: bool = False) -> Instance:
        return await self._look(run, wait_seconds=wait_seconds, every_step=every_step)

    async def create_instances(self, envelopes: Sequence[Envelope]) -> list[bool | WorkflowError]:
        results: Results = {}
        groups: dict[int, tuple[Any, list[tuple[int, str]]]] = {}
        binding_of = cache(self._binding)  # a hook may wrap one binding anew each time, which would undo the batching
        for position, envelope in enumerate(envelopes):
            try:
                binding = binding_of(envelope.name)
            except NotFoundError as error:
                results[position] = error
                continue
            groups.setdefault(id(binding), (binding, []))[1].append((position, creation_json("id", envelope)))
        for binding, items in groups.values():
            for batch in split_batches(items):
                results.update(zip(batch, await _create_batch(binding, list(batch.values())), strict=True))
        return [results[position] for position in range(len(envelopes))]

    async def _create_errand(self, errand: RunAddress, params_json: str) -> bool:
        item = f'{{"id":"{errand.instance_id}","params":{params_json}}}'
        (result,) = await _create_batch(self._binding(errand.workflow), [item])
        if isinstance(result, WorkflowError):
            raise result
        return result

    async def restart_instance(self, run: RunAddress) -> None:
        await self._change(run, "restart")

    async def restart_from(self, run: RunAddress, sleep: str) -> None:
        with _translated(run):
            await (await self._instance(run)).restart(
                platform.parse_json(dumps({"from": {"name": sleep, "type": "sleep"}}))
            )

    async def _instance(self, run: RunAddress) -> Any:
        return await platform.raw(self._binding(run.workflow)).get(run.instance_id)

    async def engine_state(self, run: RunAddress) -> State:
        """Cheaper than a status, but it does not tell a run that waits or is blocked from one that is running."""
        with _translated(run):
            return State.read(platform.member(await (await self._instance(run)).status(), "status"))

    async def is_surely_live(self, run: RunAddress) -> bool:
        """Much cheaper than a status, which alone can say that the run has ended."""
        with suppress(NotFoundError):
            at = await self._routing.likeliest_instance(run) if self._routing else run
            return not (await self.engine_state(at)).finished
        return False

    async def exists(self, run: RunAddress) -> bool:
        with suppress(NotFoundError), _translated(run):
            await self._instance(run)
            return True
        return False

    async def _look(self, run: RunAddress, *, wait_seconds: float = 0, every_step: bool = False) -> Instance:
        reading = Reading()
        with _translated(run):
            instance = await self._instance(run)
            facts = await _read_status(instance)
            finished = State.read(facts["status"]).finished
            # The status is still worth having without its finer points.
            with suppress(platform.PlatformError, ValueError, TimeoutError):
                if facts["status"] != "queued" or await has_started(instance):
                    await reading.read(instance, every_step=every_step, wait_seconds=wait_seconds * (not finished))
            if not (finished and reading.is_certain):
                facts = await _read_status(await self._instance(run) if wait_seconds else instance)
                state = State.read(facts["status"])
                # It has ended since its log was read, and only the log may say that an undo failed.
                is_log_behind = not finished and state in (State.FAILED, State.CANCELLED) and not reading.is_certain
                if is_log_behind or (finished and not state.finished):  # or it has been retried meanwhile
                    return await self._look(run, every_step=every_step)
        facts["queued"] = reading.started_at
        found = await self._describe(run, facts, reading.log, reading.params, complete=reading.complete)
        found = found._replace(is_certain=reading.is_certain)
        # Only the steps say why such a hold is there, and whether it still is, or why an event was passed over.
        needs_steps = any(hold.awaits_code for hold in found.status.holds)
        needs_steps = needs_steps or may_have_skipped(step.name for step in found.history.steps)
        return await self._look(run, every_step=True) if needs_steps and not every_step else found

    async def _change(self, run: RunAddress, change: Change) -> None:
        with _translated(run, repeatable=change in REPEATABLE):
            instance = await self._instance(run)
            if change != "terminate":
                await getattr(instance, change)()
                return
            # It may not return before the undos have run, and those can take minutes. They go on without us.
            terminating = asyncio.ensure_future(instance.terminate(platform.js_object({"rollback": True})))
            terminating.add_done_callback(lambda done: done.cancelled() or done.exception())
            await asyncio.wait([terminating], timeout=_TERMINATE_PATIENCE_SECONDS)
            if terminating.done():
                terminating.result()
            elif not ((seen := await self._look(run)).is_undoing or seen.status.state.finished):
                await terminating

    async def _post_event(self, run: RunAddress, event_type: str, payload_json: str) -> None:
        with _translated(run):
            instance = await self._instance(run)
            # The local engine would take the event and drop it.
            if State.read(platform.member(await instance.status(), "status")).finished:
                raise has_ended(run, "take an event")
            await instance.sendEvent(platform.parse_json(f'{{"type":{dumps(event_type)},"payload":{payload_json}}}'))


async def _read_status(instance: Any) -> dict[str, Any]:
    status = await instance.status()
    # Member by member, since the local engine adds every step's output to it.
    return {key: read_member(status, key) for key in ("status", "output", "error", "rollback")}


async def _create_batch(binding: Any, items: list[str]) -> list[bool | WorkflowError]:
    options = platform.parse_json(f'{{"instances":[{",".join(items)}]}}')
    for pause in (*_CREATE_PAUSES_MILLIS, None):
        try:
            reply = await platform.raw(binding).createBatch(options)
            break
        except platform.PlatformError as error:
            failure = _refusal(platform.describe_error(error)[1])
            if pause is None or not failure.retryable:
                return [failure] * len(items)
        await platform.pause(binding, pause)
    results: list[bool | WorkflowError] = [True] * len(items)
    for problem in read_member(reply, "errors") or ():
        refusal = refusal_in("", [problem["code"]])
        refused = SendError(f"Cloudflare refused the run: {problem['message']}", retryable=refusal != "bad-request")
        results[problem["index"]] = False if refusal == "duplicate" else refused
    return results


def _refusal(message: str) -> SendError:
    permanent = refusal_in(message) in ("bad-request", "invalid-id")
    return SendError(f"The Workflow binding failed: {message}", retryable=not permanent)


@contextmanager
def _translated(run: RunAddress, *, repeatable: bool = True) -> Iterator[None]:
    try:
        yield
    except platform.PlatformError as error:
        message = platform.describe_error(error)[1]
        if refusal_in(message) in ("not-found", "invalid-id"):
            raise no_such_run(run) from None
        if refusal_in(message) == "ended":
            raise has_ended(run, "take this request") from None
        refusal = _refusal(message)
        raise (UnconfirmedError(f"{refusal}.") if refusal.retryable and not repeatable else refusal) from None
