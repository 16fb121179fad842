"""How an object reaches the runs that its cell names."""

from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from typing import Any, TypeVar

from flarestep.cloudflare._binding import BindingAdapter
from flarestep.cloudflare._keys import NO_SECRETS
from flarestep.cloudflare.generations._mail import key_of
from flarestep.cloudflare.generations._requests import Locate
from flarestep.core.model._envelope import Envelope, RunAddress
from flarestep.core.model._refusals import no_such_run
from flarestep.core.ports import Event
from flarestep.core.sharing._draft import Fate
from flarestep.core.sharing._port import Coordinator
from flarestep.core.values._errors import NotFoundError, SendError, WorkflowError
from flarestep.core.values._retention import OwnRetention

T = TypeVar("T")


class Runs:
    def __init__(
        self,
        bindings_for: Callable[[str], Sequence[Any]],
        coordinator: Coordinator | None,
        continues: Callable[[str], bool],
        retention_of: Callable[[str], OwnRetention | None],
    ) -> None:
        """`bindings_for` gives the Worker's Workflow bindings, beginning with the one that a workflow is sent to."""
        self._bindings_for, self._coordinator, self._continues = bindings_for, coordinator, continues
        self._retention_of = retention_of
        self.own_key = ""
        """That of the object's cell, once a request has told it."""

    def _adapters(self, workflow: str) -> list[BindingAdapter]:
        if not (bindings := self._bindings_for(workflow)):  # which must not be taken to mean that the run is gone
            raise SendError(
                f'The coordinator finds no Workflow binding for "{workflow}". Run flarestep check.', retryable=True
            )
        return [BindingAdapter(binding, env=NO_SECRETS) for binding in bindings]

    async def _wherever_it_is(self, run: RunAddress, call: Callable[[BindingAdapter], Awaitable[T]]) -> T:
        for adapter in self._adapters(run.workflow):
            with suppress(NotFoundError):
                return await call(adapter)
        raise no_such_run(run)

    async def _later_generation(self, run: RunAddress) -> tuple[RunAddress, Fate | None] | None:
        """A run's own cell speaks of its instances, and any other of the run as a whole."""
        if self._coordinator is None or self.own_key.startswith(key_of(RunAddress(run.workflow, ""))):
            return None
        where = await self._coordinator.ask(key_of(run), Locate(run))
        return None if where.instance == run else (where.instance, where.fate)

    async def fate_of(self, run: RunAddress) -> Fate:
        fate = await self._fate_of_instance(run)
        if fate is Fate.LIVE or (later := await self._later_generation(run)) is None:
            return fate
        fate = await self._fate_of_instance(later[0])
        if fate is Fate.GONE and later[1] is Fate.LIVE:  # it is about to start
            return Fate.LIVE
        has_moved_on = fate is not Fate.LIVE and (await self._later_generation(run) or later)[0] != later[0]
        return Fate.LIVE if has_moved_on else fate

    async def _fate_of_instance(self, run: RunAddress) -> Fate:
        try:
            return Fate.of(await self._wherever_it_is(run, lambda adapter: adapter.engine_state(run)))
        except NotFoundError:
            return Fate.GONE

    async def send(self, run: RunAddress, event_type: str, event: Event) -> None:
        """flarestep's own events go to the current generation. The one before it may take a moment to end."""
        is_own = event_type.startswith("@")
        if (later := await self._later_generation(run) if is_own and self._continues(run.workflow) else None) is None:
            try:
                return await self._send_to_instance(run, event_type, event)
            except (NotFoundError, SendError):
                if not is_own or (later := await self._later_generation(run)) is None:
                    raise
        try:
            await self._send_to_instance(later[0], event_type, event)
        except NotFoundError as error:
            raise SendError(str(error), retryable=True) if later[1] is Fate.LIVE else error from None

    async def _send_to_instance(self, run: RunAddress, event_type: str, event: Event) -> None:
        await self._wherever_it_is(run, lambda adapter: adapter.send_event(run, event_type, event))

    async def start(self, envelope: Envelope) -> None:
        envelope.retention = self._retention_of(envelope.name)
        if isinstance(result := (await self._adapters(envelope.name)[0].create([envelope]))[0], WorkflowError):
            raise result
