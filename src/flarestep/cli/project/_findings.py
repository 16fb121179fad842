"""Where a Worker's classes and its wrangler configuration disagree."""

import shlex
from collections import Counter
from collections.abc import Iterator
from datetime import UTC, date, datetime
from itertools import chain, count
from types import ModuleType, SimpleNamespace
from typing import Any

from flarestep.cli.project._coordinator import check_coordinator
from flarestep.cli.project._encryption import check_keys
from flarestep.cli.project._features import first_use
from flarestep.cli.project._finding import Finding, is_subclass
from flarestep.cli.project._wrangler import COMPATIBILITY_DATE, FILE_NAMES, Config, WorkflowEntry
from flarestep.cloudflare import DispatchEntrypoint, WorkflowEntrypoint
from flarestep.cloudflare.triggers._triggers import cron_triggers, missing_triggers
from flarestep.core.cron._cron import Cron
from flarestep.core.define._registry import Registry
from flarestep.core.values._durations import to_millis
from flarestep.core.values._errors import InvalidInputError

# Each flag, and the compatibility date from which it is on anyway.
_NEEDED_FLAGS = {
    "python_no_global_handlers": date(2025, 8, 14),
    "python_workflows": date(2025, 9, 20),
    "enable_python_external_sdk": date(2026, 4, 21),
}
_PYTHON_314 = "python_workers_314", date(2026, 9, 8)
_PAID_STEPS = 10_000
_FREE_TRIGGERS = 5


def _registry_of(entrypoint: object) -> Registry:
    registry = getattr(entrypoint, "registry", None)
    return registry if isinstance(registry, Registry) else Registry([])


class Worker:
    def __init__(self, config: Config, module: ModuleType) -> None:
        self._config, self._settings, self._module = config, config.settings, module
        members: dict[str, Any] = vars(module)
        self._runners = {name: value for name, value in members.items() if is_subclass(value, WorkflowEntrypoint)}
        self._default = members.get("Default")
        self._dispatcher: Any = self._default if is_subclass(self._default, DispatchEntrypoint) else None
        self._bindings = {entry.binding: entry for entry in self._settings.workflows}
        local = [entry for entry in self._settings.workflows if entry.script_name is None]
        self._served = [
            (entry, self._runners[entry.class_name]) for entry in local if entry.class_name in self._runners
        ]
        self._entrypoints = list(filter(None, [self._dispatcher, *(runner for _, runner in self._served)]))

    def findings(self) -> Iterator[Finding]:
        yield from self._check_files()
        yield from self._check_compatibility()
        yield from self._check_classes()
        yield from self._check_names()
        for entry, runner in self._served:
            yield from self._check_step_limit(entry, runner)
            yield from self._check_bucket(runner)
        for entrypoint in self._entrypoints:
            yield from self._check_routes(entrypoint)
        yield from check_coordinator(self._config, vars(self._module), self._entrypoints)
        yield from self._check_transactions()
        yield from self._check_token()
        yield from check_keys(self._config)
        yield from self._check_schedules()

    def _check_transactions(self) -> Iterator[Finding]:
        if use := first_use((self._config.path.parent / self._settings.main).parent, ["transaction"]):
            yield Finding("warning", f"ctx.{use} needs Postgres or SQLite. In a Worker, use a side effect.")

    def _check_files(self) -> Iterator[Finding]:
        path = self._config.path
        if path.name in FILE_NAMES and len(both := [name for name in FILE_NAMES if path.with_name(name).exists()]) > 1:
            yield Finding("warning", f"There are {' and '.join(both)}, and tools differ on which they read. Keep one.")
        elif path.name == "wrangler.json":
            yield Finding("warning", "pywrangler does not read wrangler.json. Rename it to wrangler.jsonc.")
        if path.with_name("requirements.txt").exists():
            yield Finding("warning", "pywrangler refuses a project with requirements.txt. Move it into pyproject.toml.")

    def _check_compatibility(self) -> Iterator[Finding]:
        flags, text = self._settings.compatibility_flags, self._settings.compatibility_date
        if "python_workers" not in flags:
            fix = self._config.write({"compatibility_flags": [*flags, "python_workers"]})
            yield Finding("error", "A Python Worker needs the python_workers flag. Set:", fix)
        fix = self._config.write({"compatibility_date": COMPATIBILITY_DATE})
        try:
            day = datetime.strptime(text or "", "%Y-%m-%d").replace(tzinfo=UTC).date()
        except ValueError:
            yield Finding("error", "The compatibility_date is missing, or is not written as YYYY-MM-DD. Set:", fix)
            return
        if off := [flag for flag, since in _NEEDED_FLAGS.items() if day < since and flag not in flags]:
            yield Finding("error", f"The compatibility_date {day} leaves {', '.join(off)} off. Set:", fix)
        elif day < _PYTHON_314[1] and _PYTHON_314[0] not in flags:
            yield Finding(
                "warning", f"flarestep is tested on a Worker's Python 3.14, and {day} is before it. Set:", fix
            )
        elif day > max(datetime.now(UTC).date(), date.fromisoformat(COMPATIBILITY_DATE)):
            yield Finding("error", f"The compatibility_date {day} is in the future. Set:", fix)

    def _check_classes(self) -> Iterator[Finding]:
        entries = self._settings.workflows
        for binding, uses in Counter(entry.binding for entry in entries).items():
            if uses > 1:
                yield Finding("error", f"{uses} Workflows have the binding {binding}. Give each its own.")
        for entry in entries:
            if entry.script_name is None and not isinstance(getattr(self._module, entry.class_name, None), type):
                message = (
                    f'The Workflow "{entry.name}" has class_name "{entry.class_name}", which the main module lacks.'
                )
                yield Finding("error", f"{message} Correct the name, or add:", _runner_source(entry.class_name))
        if not self._runners and not entries:
            yield Finding(
                "error", "The main module has no class that runs workflows. Add:", _runner_source("Workflows")
            )
        for name, runner in self._runners.items():
            if not any(issubclass(served, runner) for _, served in self._served):
                yield Finding("error", f"No Workflow has the class {name}. Add:", self._entry(runner.binding, name))
        for entrypoint in self._entrypoints:
            if not _registry_of(entrypoint):
                yield Finding("error", f"The class {entrypoint.__name__} has no workflows. Add:", "registry = registry")
        if self._default is None:
            yield Finding("warning", "There is no class Default, so no dispatch endpoint. Add:", _DEFAULT_SOURCE)

    def _check_names(self) -> Iterator[Finding]:
        for entry in self._settings.workflows:
            if entry.script_name in (None, self._settings.name) and (owner := self._config.taken.get(entry.name)):
                message = (
                    f'The Workflow "{entry.name}" is also that of {owner}. An account has one Workflow of a name, so '
                    "the Worker that is deployed last would take it over. Rename the one that has no runs yet, as in:"
                )
                yield Finding("error", message, self._config.write({"name": self._free_name(entry.binding)}))

    def _free_name(self, binding: str) -> str:
        base = self._settings.name
        used = {*self._config.taken, *(entry.name for entry in self._settings.workflows)}
        names = chain([base, f"{base}-{binding.lower()}"], (f"{base}-{number}" for number in count(2)))
        return next(name for name in names if name not in used)

    def _entry(self, binding: str, class_name: str) -> str:
        if binding in self._bindings and self._bindings[binding].class_name != class_name:
            binding = class_name.upper()
        name = self._free_name(binding)
        return self._config.write({"workflows": [{"name": name, "binding": binding, "class_name": class_name}]})

    def _check_step_limit(self, entry: WorkflowEntry, runner: Any) -> Iterator[Finding]:
        limit, believed = entry.limits.steps, runner.max_steps
        about = f'{entry.class_name}.max_steps is {believed:,}, but the Workflow "{entry.name}"'
        if believed > (limit or _PAID_STEPS):
            is_toml = self._config.path.suffix == ".toml"  # where a table's heading would end the Workflow's entry
            fix = f"limits.steps = {believed}" if is_toml else self._config.write({"limits": {"steps": believed}})
            yield Finding("error", f"{about} allows {limit or _PAID_STEPS:,} steps. Lower it, or set there:", fix)
        elif limit is not None and believed < limit:
            yield Finding("warning", f"{about} allows {limit:,} steps. Set in the class:", f"max_steps = {limit}")
        elif limit is None and believed > WorkflowEntrypoint.max_steps:
            yield Finding("note", f"{about} allows that many only on a paid plan.")

    def _check_bucket(self, runner: Any) -> Iterator[Finding]:
        if (name := runner.blobs_binding) not in [bucket.binding for bucket in self._settings.r2_buckets]:
            fix = {"r2_buckets": [{"binding": name, "bucket_name": f"{self._settings.name}-blobs"}]}
            message = f"No R2 bucket is bound as {name}, so a step's result may have 1 MiB at most. For more, add:"
            is_chosen = name != WorkflowEntrypoint.blobs_binding
            yield Finding("warning" if is_chosen else "note", message, self._config.write(fix))

    def _route(self, entrypoint: Any, workflow: str) -> Any:
        """The name of the binding that the class picks. In this `env`, each binding is its own name."""
        instance = entrypoint.__new__(entrypoint)
        instance.env = SimpleNamespace(**self._settings.vars | {name: name for name in self._bindings})
        return instance.binding_for(workflow)

    def _check_routes(self, entrypoint: Any) -> Iterator[Finding]:
        owner = entrypoint.__name__
        for workflow in _registry_of(entrypoint).names:
            try:
                binding = self._route(entrypoint, workflow)
            except Exception as error:
                message = f'{owner}.binding_for("{workflow}") raises {type(error).__name__}: {error}.'
                yield Finding("error", f"{message} Return the name of a Workflow's binding.")
                continue
            if not isinstance(binding, str):
                yield Finding("warning", f'{owner}.binding_for("{workflow}") gives no binding, so it cannot start it.')
            elif (entry := self._bindings.get(binding)) is None:
                if self._bindings or all(runner.binding != binding for runner in self._runners.values()):
                    fix = self._entry(binding, next(iter(self._runners), "Workflows"))
                    yield Finding("error", f"The code uses the binding {binding}, which no Workflow has. Add:", fix)
            elif any(each is entry and workflow not in _registry_of(runner) for each, runner in self._served):
                message = f'"{workflow}" goes to {binding}, whose class {entry.class_name} lacks it.'
                yield Finding("error", f"{message} Add it to that class's registry, or change binding_for.")

    def _check_token(self) -> Iterator[Finding]:
        if self._dispatcher is None:
            return
        name, required = self._dispatcher.token_secret, self._settings.secrets.required
        if name in self._settings.vars:
            message = f"{name} is under vars, where anyone who reads the file has it. Remove it, and run:"
            environment = ["--env", self._config.environment] if self._config.environment else []
            yield Finding("error", message, shlex.join(["wrangler", "secret", "put", name, *environment]))
        elif name not in required:
            fix = self._config.write({"secrets": {"required": [*required, name]}})
            yield Finding("warning", f"The endpoint refuses every request until the secret {name} is set. Set:", fix)

    def _check_schedules(self) -> Iterator[Finding]:
        for entry, _ in self._served:
            if entry.schedules:
                message = f'The schedules of the Workflow "{entry.name}" start runs with no payload or workflow name.'
                yield Finding("warning", f"{message} Use cron=Cron(...) on the workflow.")
        fired = _registry_of(self._dispatcher)
        for workflow in (each for _, runner in self._served for each in _registry_of(runner)):
            if workflow.crons and workflow.name not in fired:
                message = f'"{workflow.name}" has a schedule, which fires only if it is in the registry of:'
                yield Finding("error", message, _DEFAULT_SOURCE)
        if crons := [cron for workflow in fired for cron in workflow.crons]:
            yield from self._check_triggers(crons)
            yield from self._check_retention()

    def _check_triggers(self, crons: list[Cron]) -> Iterator[Finding]:
        configured = self._settings.triggers.crons
        fix = self._config.write({"triggers": {"crons": cron_triggers(crons)}})
        try:
            missing = missing_triggers(crons, configured)
        except InvalidInputError as error:
            yield Finding("error", f"{error} These cover the schedules:", fix)
            return
        if missing:
            names = ", ".join(f'"{cron.name}" ({cron.schedule}, {cron.timezone})' for cron in missing)
            yield Finding("error", f"The triggers miss times of {names}. These cover every schedule:", fix)
        elif len(configured) > _FREE_TRIGGERS:
            yield Finding("note", f"The Free plan allows {_FREE_TRIGGERS} triggers. These cover every schedule:", fix)

    def _check_retention(self) -> Iterator[Finding]:
        believed = to_millis(self._dispatcher.retention, "retention of Default")
        for entry, _ in self._served:
            kept = [span / 1000 if isinstance(span, int) else span for span in entry.default_retention.values()]
            if kept and to_millis(shortest := min(kept, key=to_millis)) < believed:
                message = f'The Workflow "{entry.name}" forgets runs sooner than Default.retention says'
                fix = f"retention = {shortest!r}"
                yield Finding("error", f"{message}, so a scheduled run could start twice. Set in Default:", fix)


_DEFAULT_SOURCE = "class Default(cloudflare.DispatchEntrypoint):\n    registry = registry"


def _runner_source(class_name: str) -> str:
    return f"class {class_name}(cloudflare.WorkflowEntrypoint):\n    registry = registry"
