from functools import cached_property
from typing import TYPE_CHECKING, Any

from flarestep.cloudflare._asking import DurableCoordinator
from flarestep.cloudflare._platform import platform
from flarestep.cloudflare._workflow_entrypoint import WorkflowEntrypoint, show_logs
from flarestep.cloudflare.coordinator._keeper import Keeper
from flarestep.cloudflare.coordinator._runs import Runs
from flarestep.cloudflare.coordinator._storage import Storage
from flarestep.core.define._continuing import continues
from flarestep.core.sharing import _stream  # noqa: F401  # makes its requests known
from flarestep.core.values._retention import OwnRetention

if TYPE_CHECKING:
    from flarestep.cloudflare.coordinator._shard import Shard


class Coordinator(platform.DurableBase):  # type: ignore[misc]
    """Holds what runs share. Subclass it in the Worker's main module, and bind that as COORDINATOR, on SQLite.

    It needs no settings: it reaches runs by the bindings of the Worker's `WorkflowEntrypoint` classes.
    """

    async def ask(self, key: str, request: str, wait_millis: int) -> str:
        self._runs.own_key = key
        return await self._keeper.ask(key, request, wait_millis)

    async def index(self, shard: int, verb: str, arguments: str) -> str:
        return await self._shard.answer(shard, verb, arguments)

    async def alarm(self) -> None:
        # An object does not know its name, so its tables have to say what it is.
        is_a_shard = Storage(self.ctx.storage).has_table("flarestep_runs")
        await (self._shard if is_a_shard else self._keeper).wake()

    @cached_property
    def _shard(self) -> "Shard":
        from flarestep.cloudflare.coordinator._shard import Shard

        show_logs()
        return Shard(self.ctx, lambda workflow: self._runners(workflow)[0]._adapter(), self._retention_of)

    @cached_property
    def _keeper(self) -> Keeper:
        show_logs()
        return Keeper(self.ctx, self._runs)

    @cached_property
    def _runs(self) -> Runs:
        namespaces = (getattr(self.env, each.coordinator_binding, None) for each in self._runner_classes())
        coordinator = next((DurableCoordinator(each) for each in namespaces if each is not None), None)
        return Runs(self._bindings_for, coordinator, self._continues, self._retention_of)

    def _continues(self, workflow: str) -> bool:
        registries = (each.registry for each in self._runner_classes())
        return any(continues(registry[workflow]) for registry in registries if workflow in registry)

    def _retention_of(self, workflow: str) -> OwnRetention | None:
        return next(filter(None, (each.registry.retentions.get(workflow) for each in self._runner_classes())), None)

    def _runner_classes(self) -> list[Any]:
        # Cloudflare does not say which module is the main one, and the user's classes may be defined in another.
        found = [WorkflowEntrypoint]
        for each in found:
            found += each.__subclasses__()
        return [each for each in found if hasattr(each, "registry")]

    def _runners(self, workflow: str) -> list[Any]:
        """Those that have the workflow come first."""
        runners = [object.__new__(each) for each in self._runner_classes()]
        for runner in runners:
            runner.env = self.env
        return sorted(runners, key=lambda runner: workflow not in runner.registry)

    def _bindings_for(self, workflow: str) -> list[Any]:
        runners = self._runners(workflow)
        choices = [runner.binding_for(workflow) for runner in runners] + [runner.binding for runner in runners]
        distinct = {choice if isinstance(choice, str) else id(choice): choice for choice in choices}.values()
        bindings = [getattr(self.env, choice, None) if isinstance(choice, str) else choice for choice in distinct]
        return [binding for binding in bindings if binding is not None]
