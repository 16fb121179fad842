from typing import Any, ClassVar

from flarestep.client._async_client import AsyncClient
from flarestep.cloudflare._binding import BindingAdapter
from flarestep.core.define._registry import Registry
from flarestep.core.values._errors import InvalidInputError


class Configured:
    """What both entrypoints are told in their class bodies."""

    env: Any
    registry: ClassVar[Registry]
    binding: ClassVar[str] = "WORKFLOWS"
    coordinator_binding: ClassVar[str] = "COORDINATOR"
    indexes_runs: ClassVar[bool] = True
    """Whether the coordinator, if there is one, keeps the index by which runs are listed and counted."""

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if isinstance(registry := getattr(cls, "registry", None), Registry) and registry.retentions:
            from flarestep.client._retention import check_for_cloudflare

            for workflow, retention in registry.retentions.items():
                check_for_cloudflare(workflow, retention)

    def binding_for(self, workflow: str) -> Any:
        """The Workflow binding that runs a workflow, or its name in `env`, or None. Override it to use several."""
        return self.binding

    @property
    def client(self) -> AsyncClient:
        """Dispatches through the bindings."""
        return AsyncClient(self._adapter())

    def _adapter(self) -> BindingAdapter:
        binding, coordinator = getattr(self.env, self.binding, None), getattr(self.env, self.coordinator_binding, None)
        registry = getattr(self, "registry", None)
        return BindingAdapter(
            binding,
            binding_for=self._find_binding,
            coordinator=coordinator,
            registry=registry,
            env=self.env,
            index=self.indexes_runs,
        )

    def _find_binding(self, workflow: str) -> Any:
        chosen = self.binding_for(workflow)
        return getattr(self.env, chosen, None) if isinstance(chosen, str) else chosen

    def _registry(self) -> Registry:
        if not isinstance(registry := getattr(self, "registry", None), Registry):
            raise InvalidInputError(f"{type(self).__name__} has no registry. Add `registry = Registry([...])` to it.")
        return registry
