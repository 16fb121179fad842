"""A client's side: it finds a run's current instance. A run that has no generations costs no request to find."""

import asyncio
import dataclasses
from collections.abc import Awaitable, Callable, Sequence
from http import HTTPStatus
from typing import Protocol

from flarestep.client.cloudflare._look import Instance
from flarestep.cloudflare.generations._mail import key_of
from flarestep.cloudflare.generations._requests import Cancel, Locate, Look, Reopen, Send, Whereabouts
from flarestep.core.model._envelope import Envelope, RunAddress
from flarestep.core.model._refusals import has_ended, no_such_run
from flarestep.core.model._status import History, RunStatus, State
from flarestep.core.model._unread import UnreadEvent
from flarestep.core.ports import Action, Event
from flarestep.core.sharing._draft import Fate
from flarestep.core.sharing._port import Coordinator
from flarestep.core.values._errors import NotFoundError, SendError, WorkflowError

_STARTING_SECONDS = (0.05, 0.2, 0.5, 1, 2)


class Instances(Protocol):
    """Cloudflare's instances, each taken as it is."""

    async def create_instances(self, envelopes: Sequence[Envelope]) -> list[bool | WorkflowError]: ...

    async def look_at(self, run: RunAddress, *, wait_seconds: float = 0, every_step: bool = False) -> Instance: ...

    async def send_event(self, run: RunAddress, event_type: str, event: Event) -> None: ...

    async def control_instance(self, run: RunAddress, action: Action, instance: Instance) -> bool: ...


class Routing:
    def __init__(self, instances: Instances, coordinator: Coordinator, continues: Callable[[str], bool]) -> None:
        self._instances, self._ask, self._continues = instances, coordinator.ask, continues

    async def create(self, envelopes: Sequence[Envelope]) -> list[bool | WorkflowError]:
        """An id is in use while any generation is, though Cloudflare may have forgotten the first."""
        doubtful = [each for each in envelopes if self._continues(each.name) and not _has_a_fresh_id(each)]
        if not doubtful:
            return await self._instances.create_instances(envelopes)
        found = dict(zip(map(id, doubtful), await asyncio.gather(*map(self._refusal_of, doubtful)), strict=True))
        free = [each for each in envelopes if found.get(id(each)) is None]
        created = iter(await self._instances.create_instances(free) if free else ())
        return [next(created) if (refusal := found.get(id(each))) is None else refusal for each in envelopes]

    async def _refusal_of(self, envelope: Envelope) -> bool | WorkflowError | None:
        try:
            return None if (await self._ask(key_of(envelope.address), Look(envelope.address))).fate is None else False
        except WorkflowError as error:
            return error

    async def send_or_start(self, envelope: Envelope, event_type: str, event: Event) -> bool:
        run = envelope.address
        return await self._ask(key_of(run), Send(run, event_type, event, envelope.to_json(), self._continues(run[0])))

    async def send_event(self, run: RunAddress, event_type: str, event: Event) -> None:
        where = None
        if not self._continues(run.workflow):
            try:
                return await self._instances.send_event(run, event_type, event)
            except (NotFoundError, SendError) as error:
                is_over = not isinstance(error, SendError) or error.status_code == HTTPStatus.CONFLICT
                if not is_over or (where := await self._ask(key_of(run), Locate(run))).fate is None:
                    raise
        if not event_type.startswith("@"):
            await self._ask(key_of(run), Send(run, event_type, event, None, True))
            return None
        # flarestep's own events are for one step, and so for one generation.
        where = where or await self._ask(key_of(run), Locate(run))
        return await self._once_started(run, where, lambda at: self._instances.send_event(at, event_type, event))

    async def likeliest_instance(self, run: RunAddress) -> RunAddress:
        """If that is live, it is the run's current generation."""
        return (await self._ask(key_of(run), Locate(run))).instance if self._continues(run.workflow) else run

    async def _look_unless_routed(
        self,
        run: RunAddress,
        *,
        wait_seconds: float = 0,
        every_step: bool = False,
    ) -> Instance | None:
        """None if the coordinator has to be asked. An instance that has never run does not show who started it."""
        if self._continues(run.workflow):
            return None
        try:
            seen = await self._instances.look_at(run, wait_seconds=wait_seconds, every_step=every_step)
        except NotFoundError:
            return None
        envelope = seen.history.envelope
        is_routed = seen.status.state is State.CANCELLED if envelope is None else envelope.origin is not None
        return None if is_routed or seen.is_superseded else seen

    async def look(self, run: RunAddress, *, wait_seconds: float = 0, every_step: bool = False) -> Instance:
        """At the current generation, as if it were the run."""
        if (seen := await self._look_unless_routed(run, wait_seconds=wait_seconds, every_step=every_step)) is not None:
            return seen
        where = await self._ask(key_of(run), Locate(run))
        while True:
            at, seen, missing = where.instance, None, no_such_run(run)
            try:
                seen = await self._instances.look_at(at, wait_seconds=wait_seconds, every_step=every_step)
            except NotFoundError as error:
                missing = error if at == run else missing
            if seen is not None and not (seen.status.state.finished or seen.is_superseded):
                return _as_run(run, seen, [])
            where, wait_seconds = await self._ask(key_of(run), Look(run)), 0
            if where.instance != at:
                continue
            if seen is not None:
                return _as_run(run, seen, where.unread)
            if where.fate is not Fate.LIVE:
                raise missing
            return Instance(RunStatus(*run, State.QUEUED), History([], None, False), "queued", False, False)

    async def control(self, run: RunAddress, action: Action) -> None:
        seen = await self._look_unless_routed(run)
        if seen is not None and (seen.history.envelope is not None or action is not Action.CANCEL):
            await self._instances.control_instance(run, action, seen)
            return

        async def control_at(at: RunAddress) -> None:
            if await self._instances.control_instance(at, action, _as_run(run, await self._instances.look_at(at), [])):
                await self._ask(key_of(run), Reopen(run, at))

        if action is Action.CANCEL:
            if (where := await self._ask(key_of(run), Cancel(run))).fate is Fate.COMPLETE:
                raise has_ended(run, "be cancelled")
            await self._once_started(run, where, control_at)
            return
        where = await self._ask(key_of(run), Locate(run))
        while True:
            try:
                await self._once_started(run, where, control_at)
                if action not in (Action.PAUSE, Action.RESUME):
                    return
                refusal = None
            except SendError as error:
                refusal = error
            before, where = where.instance, await self._ask(key_of(run), Locate(run))
            if where.instance == before:  # or else it has handed the run on meanwhile, and the next one is meant
                if refusal is not None:
                    raise refusal
                return

    async def _once_started(
        self, run: RunAddress, where: Whereabouts, request: Callable[[RunAddress], Awaitable[None]]
    ) -> None:
        """The coordinator names a generation a moment before its instance exists."""
        for seconds in _STARTING_SECONDS:
            try:
                return await request(where.instance)
            except NotFoundError as error:
                if where.fate is None or (await self._ask(key_of(run), Look(run))).fate is not Fate.LIVE:
                    raise error if where.instance == run else no_such_run(run) from None
            await asyncio.sleep(seconds)
        raise SendError(f"Cloudflare has not started the next generation of {run} yet. Try again.", retryable=True)


def _has_a_fresh_id(envelope: Envelope) -> bool:
    return envelope.idempotency_key == f"idem_{envelope.id.removeprefix('wf_')}"


def _as_run(run: RunAddress, seen: Instance, unread: list[tuple[str, str]]) -> Instance:
    events = tuple(UnreadEvent(*event) for event in unread)
    status = dataclasses.replace(seen.status, instance_id=run.instance_id, unread_events=events)
    envelope = seen.history.envelope and dataclasses.replace(seen.history.envelope, id=run.instance_id)
    return seen._replace(status=status, history=dataclasses.replace(seen.history, envelope=envelope))
