import sys
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any

from flarestep.core.define._functions import prepare_steps
from flarestep.core.define._workflow import Workflow
from flarestep.core.values._errors import InvalidInputError, NotFoundError, show

if TYPE_CHECKING:
    from flarestep.core.define._alerts import Alerts


class Registry:
    """The workflows that a worker can run.

    `on_failure` is dispatched whenever one of their runs fails, and `on_blocked` whenever one blocks. Each gets the
    run's `RunStatus` as its payload, and need not be listed among the workflows.
    """

    def __init__(
        self,
        workflows: Iterable[Workflow[Any, Any]],
        *,
        on_failure: Workflow[Any, Any] | None = None,
        on_blocked: Workflow[Any, Any] | None = None,
    ) -> None:
        self.on_failure, self.on_blocked = on_failure, on_blocked
        self.alerts: Alerts | None = None
        if on_failure is not None or on_blocked is not None:
            from flarestep.core.define import _alerts

            self.alerts = _alerts.Alerts(on_failure, on_blocked)
        self._workflows: dict[str, Workflow[Any, Any]] = {}
        for each in (*workflows, *filter(None, (on_failure, on_blocked))):
            if not isinstance(each, Workflow):
                raise InvalidInputError(f'{show(each)} is not a workflow. Decorate it with @workflow("its-name").')
            if self._workflows.setdefault(each.name, each) is not each:
                raise InvalidInputError(f'Two workflows are named "{each.name}". Rename one.')
            each.check()
            if sys.platform == "emscripten":
                prepare_steps(each)
        self.retentions = {each.name: each.retention for each in self if each.retention is not None}

    @property
    def names(self) -> list[str]:
        return list(self._workflows)

    @property
    def sole_name(self) -> str | None:
        """That of its one workflow beside the alerts, if it has just one."""
        names = [name for name, each in self._workflows.items() if each not in (self.on_failure, self.on_blocked)]
        return names[0] if len(names) == 1 else None

    def plus(self, *workflows: Workflow[Any, Any]) -> "Registry":
        return Registry([*self, *workflows], on_failure=self.on_failure, on_blocked=self.on_blocked)

    def __iter__(self) -> Iterator[Workflow[Any, Any]]:
        return iter(self._workflows.values())

    def __len__(self) -> int:
        return len(self._workflows)

    def __contains__(self, name: object) -> bool:
        return name in self._workflows

    def get(self, name: str) -> Workflow[Any, Any] | None:
        return self._workflows.get(name)

    def __getitem__(self, name: str) -> Workflow[Any, Any]:
        if name in self._workflows:
            return self._workflows[name]
        import difflib

        near = difflib.get_close_matches(name.lower(), self._workflows, n=1)
        hint = f'Did you mean "{near[0]}"?' if near else "Add it to the Registry."
        raise NotFoundError(f"Unknown workflow: {name}. {hint}")
