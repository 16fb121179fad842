"""What the REST API and a Worker's binding have in common: Cloudflare instances, seen as runs."""

import asyncio
import os
from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import suppress
from itertools import count
from typing import TYPE_CHECKING, Any, Literal, TypeAlias

from flarestep.client._reply import UnconfirmedError
from flarestep.client.cloudflare._errands import Errand, Report, Task, overtaken
from flarestep.client.cloudflare._look import (
    Instance,
    check_has_no_effects,
    check_restartable,
    check_retryable,
    describe_instance,
)
from flarestep.client.cloudflare._step_log import StepLog
from flarestep.core.model._answers import LOOK_AGAIN, is_nudge
from flarestep.core.model._envelope import Envelope, RunAddress
from flarestep.core.model._refusals import has_ended, may_have_ended
from flarestep.core.model._status import History, RunStatus, State
from flarestep.core.model._unreadable import readable_history, readable_status
from flarestep.core.ports import Action, Event, make_event
from flarestep.core.values._durations import wall_clock
from flarestep.core.values._errors import SendError, WorkflowError, conflict
from flarestep.core.values._json import dumps, loads, wrap_exact
from flarestep.core.values._names import child_event_type, to_cloudflare_name
from flarestep.core.values._sealed import KEYS_VARIABLE, SealedError, is_sealed, unreadable

if TYPE_CHECKING:
    from flarestep.client.cloudflare._sealing import InstanceSeal
    from flarestep.core.sealing._keyring import Keyring

Change: TypeAlias = Literal["pause", "resume", "terminate", "restart"]

_UNDER_WAY = ("queued", "running", "waiting")
_LOOKING_SECONDS = (0.01, 0.1, 0.25, 0.5, 1, 2)
_POLL_SECONDS = (0.05, 0.1, 0.25, 0.5, 1, 1, 2, 2, 3)


def event_payload(event: Event) -> str:
    return dumps(wrap_exact(event.json, id=event.id))


class InstanceAdapter(ABC):
    keys: "Keyring | None" = None
    _has_met_sealed = False
    """Cloudflare keeps no note that a Workflow is encrypted, so a client with no key can learn that only from a run."""

    @abstractmethod
    async def _create(self, envelopes: Sequence[Envelope]) -> list[bool | WorkflowError]:
        """They are sealed already."""

    @abstractmethod
    async def _look(self, run: RunAddress, *, wait_seconds: float = 0, every_step: bool = False) -> Instance:
        """Without `every_step`, the history may hold only sleeps, waits and undos."""

    @abstractmethod
    async def _change(self, run: RunAddress, change: Change) -> None:
        """Terminating includes the rollback."""

    @abstractmethod
    async def _post_event(self, run: RunAddress, event_type: str, payload_json: str) -> None: ...

    @abstractmethod
    async def _create_errand(self, errand: RunAddress, params_json: str) -> bool:
        """False if the instance exists already."""

    def now(self) -> int:
        return wall_clock()

    def _seal_of(self, run: RunAddress) -> "InstanceSeal | None":
        if self.keys is None:
            return None
        from flarestep.client.cloudflare._sealing import InstanceSeal

        return InstanceSeal(self.keys, run.instance_id)

    async def _sealed(self, run: RunAddress, event_type: str, event: Event) -> Event:
        if self._has_met_sealed and not is_nudge(event_type, event.json):
            raise _lacks_keys()
        return event if (seal := self._seal_of(run)) is None else await seal.seal_event(event_type, event)

    async def _describe(
        self, run: RunAddress, facts: dict[str, Any], log: StepLog, params: Any, *, complete: bool
    ) -> Instance:
        if (seal := self._seal_of(run)) is not None:
            params = await seal.open_all(facts, log, params, self.now())
        found = describe_instance(run, facts, log, params, self.now(), complete=complete)
        if seal is None and (envelope := found.history.envelope) is not None and is_sealed(envelope.payload_json):
            self._has_met_sealed = True
        return found

    async def create(self, envelopes: Sequence[Envelope]) -> list[bool | WorkflowError]:
        if self.keys is None:
            return [_lacks_keys()] * len(envelopes) if self._has_met_sealed else await self._create(envelopes)
        from flarestep.client.cloudflare._sealing import create_sealed

        return await create_sealed(self.keys, envelopes, self._create)

    async def status(self, run: RunAddress, wait_seconds: float = 0) -> RunStatus:
        return readable_status((await self._look(run, wait_seconds=wait_seconds)).status)

    async def history(self, run: RunAddress) -> History:
        return readable_history(run, (await self._look(run, every_step=True)).history)

    async def send_event(self, run: RunAddress, event_type: str, event: Event) -> None:
        event = await self._sealed(run, event_type, event)
        await self._post_event(run, to_cloudflare_name(event_type), event_payload(event))

    async def tell_parent(self, child: Envelope | None) -> None:
        """Only a nudge: a parent that misses it still finds out at its next check."""
        if child is not None and child.parent is not None:
            with suppress(WorkflowError):
                await self.send_event(child.parent, child_event_type(child.id), make_event("null"))

    async def control(self, run: RunAddress, action: Action) -> None:
        await self.control_instance(run, action, await self._look(run))

    async def control_instance(self, run: RunAddress, action: Action, instance: Instance) -> bool:
        """True if it has itself restarted the instance, which a coordinator has yet to hear. An errand tells it."""
        if action in (Action.RESTART, Action.RESTART_REPEATING_EFFECTS):
            return await self._restart(run, instance, may_repeat_effects=action is Action.RESTART_REPEATING_EFFECTS)
        await (self._retry(run, instance) if action is Action.RETRY else self._steer(run, action, instance))
        return False

    async def _steer(self, run: RunAddress, action: Action, instance: Instance) -> None:
        if action is Action.CANCEL and instance.needs_no_cancel:
            return None
        if instance.status.state.finished or instance.is_undoing:
            raise has_ended(run, "be cancelled" if action is Action.CANCEL else f"be {action}d")
        if action is Action.CANCEL:
            await self._check_undos_can_run(run, instance)
            await self._terminate(run)
            return await self.tell_parent(instance.history.envelope)
        if action is Action.PAUSE:
            return await self._pause(run, instance)
        return await self._resume(run, instance)

    async def _check_undos_can_run(self, run: RunAddress, instance: Instance) -> None:
        """The engine runs a rollback once, and undos that cannot read their steps' results would be lost."""
        why = next((hold.reason for hold in instance.status.holds if hold.is_unreadable), None)
        if (envelope := instance.history.envelope) is not None and is_sealed(envelope.payload_json):
            why = str(unreadable("Its payload", envelope.payload_json))
        if why is not None and any(step.undoable for step in (await self._look(run, every_step=True)).history.steps):
            raise SealedError(f"The {run} cannot be cancelled while its undos cannot read its data. {why}")

    async def _resume(self, run: RunAddress, instance: Instance) -> None:
        holds = [hold for hold in instance.status.holds if hold.blocks]
        is_paused = instance.word in ("paused", "waitingForPause")
        if not is_paused and any(hold.state == "limit" for hold in holds):
            # It has no step left to wait for an event in. Only a new execution can find a higher limit.
            await self._pause(run, instance)
            await self._await_change(run, instance, "running", "waiting", "waitingForPause")
            is_paused = True
        if is_paused:
            await self._change(run, "resume")
        for number, hold in enumerate(hold for hold in holds if hold.state != "limit"):
            with may_have_ended(is_paused or number > 0):
                await self.send_event(run, hold.event_type, make_event(LOOK_AGAIN))
        # Until the run has looked again it still shows as blocked, which would end a `result()` that comes next.
        for seconds in _LOOKING_SECONDS if holds else ():
            await asyncio.sleep(seconds)
            if not instance.blocked_in & (await self._look(run)).blocked_in:
                break

    async def _terminate(self, run: RunAddress) -> None:
        try:
            await self._change(run, "terminate")
        except SendError as error:
            # Its reply may have been lost, or another caller's cancel may have come first.
            with suppress(WorkflowError):
                if (await self._look(run)).needs_no_cancel:
                    return
            raise error

    async def _pause(self, run: RunAddress, instance: Instance) -> None:
        # Cloudflare ignores a pause of an instance that has not started.
        if (await self._await_change(run, instance, "queued")).word == "queued":
            raise conflict(f"The {run} is still queued, and Cloudflare cannot pause it yet. Try again once it runs.")
        if instance.word not in ("paused", "waitingForPause"):
            await self._change(run, "pause")

    async def _await_change(self, run: RunAddress, instance: Instance, *words: str) -> Instance:
        for seconds in _POLL_SECONDS:
            if instance.word not in words:
                break
            await asyncio.sleep(seconds)
            instance = await self._look(run)
        return instance

    async def _retry(self, run: RunAddress, instance: Instance) -> None:
        if instance.retry_point is None and instance.status.state is State.FAILED and not instance.shows_whole_history:
            instance = await self._look(run, every_step=True)  # to tell why
        check_retryable(run, instance)
        await self._send_errand(run, "retry", instance)

    async def _restart(self, run: RunAddress, instance: Instance, *, may_repeat_effects: bool) -> bool:
        if instance.is_undoing and not instance.status.state.finished:
            raise conflict(f"The {run} is being undone, and a restart would cut that short. Wait until it ends.")
        if not may_repeat_effects:
            seen = await self._halt_for_restart(run, instance)
            if seen.is_flaresteps:
                await self._send_errand(run, "restart", seen)
                return False
        await self._change(run, "restart")
        return True

    async def _halt_for_restart(self, run: RunAddress, instance: Instance) -> Instance:
        """A live run is paused first, or an effect could begin between the look at its history and the restart."""
        pausing = not instance.status.state.finished and instance.word not in ("paused", "waitingForPause")
        if pausing:
            # Not if it is going to be refused: a pause and a resume can make the engine run an undo twice.
            check_has_no_effects(run, await self._look(run, every_step=True))
            await self._pause(run, instance)
        try:
            halted = await self._await_change(run, instance, "queued", "running", "waiting", "waitingForPause")
            seen = await self._look(run, every_step=True)
            if halted.is_still and not seen.is_still:
                raise overtaken(run, "restart")
            check_restartable(run, seen)
        except WorkflowError:
            if pausing:
                with suppress(WorkflowError):  # the run may have ended instead, and the first error says more
                    await self._change(run, "resume")
            raise
        return seen

    async def _send_errand(self, run: RunAddress, task: Task, instance: Instance) -> None:
        errand = Errand(task, instance.status.workflow, run.instance_id, instance.retry_point, os.urandom(8).hex())
        try:
            report = await self._await_report(run, errand, instance)
        except SendError as error:
            if not error.retryable:
                raise
            if task == "restart":  # a second one would run the steps once more
                raise UnconfirmedError(str(error), error.status_code) from None
            raise SendError(f"{error} Asking again is safe.", retryable=True, status_code=error.status_code) from None
        if report.refusal is not None:
            raise conflict(report.refusal)
        if report.task != task:
            raise overtaken(run, task)

    async def _await_report(self, run: RunAddress, errand: Errand, instance: Instance) -> Report:
        """Its own, unless another has dealt with the same failure, which can be left behind only once."""
        for number in count(1):
            address = run._replace(instance_id=errand.id(number))
            is_new = await self._create_errand(address, errand.params_json)
            status = (await self._await_change(address, instance._replace(word="queued"), *_UNDER_WAY)).status
            if status.state is State.COMPLETE:
                report = Report(*loads(status.output_json or ""))
                if report.nonce == errand.nonce or (errand.retry_point is not None and report.refusal is None):
                    return report
            elif not status.state.finished:
                message = f"The {errand.task} of {run} is queued, and takes effect once Cloudflare has a slot for it."
                raise SendError(message, retryable=True)
            elif is_new:
                raise SendError(f"Cloudflare could not {errand.task} {run}: {status.error}", retryable=True)
        raise AssertionError


def _lacks_keys() -> SealedError:
    return SealedError(
        f"Runs here are encrypted, and this client has no key, so it has sent nothing. Set {KEYS_VARIABLE}."
    )
