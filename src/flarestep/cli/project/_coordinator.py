"""Where a Worker's coordinator, its binding and its storage disagree, or are missing."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import count
from typing import Any

from flarestep.cli.project._features import SHARED_FEATURES, first_use
from flarestep.cli.project._finding import Finding, is_subclass
from flarestep.cli.project._wrangler import Config, Settings
from flarestep.cloudflare import Coordinator


def check_coordinator(config: Config, members: Mapping[str, Any], entrypoints: Sequence[Any]) -> Iterator[Finding]:
    """`members` are those of the main module."""
    if len(names := sorted({each.coordinator_binding for each in entrypoints})) > 1:
        yield Finding("error", f"The classes differ in coordinator_binding: {', '.join(names)}. Give them all one.")
    if len(names) != 1:
        return
    name, bindings = names[0], config.settings.durable_objects.bindings
    classes = [label for label, value in members.items() if is_subclass(value, Coordinator)]
    if (bound := next((each for each in bindings if each.name == name), None)) is not None:
        if bound.script_name not in (None, config.settings.name):
            return
        class_name = bound.class_name
        if class_name not in classes:
            message = f'{name} has class_name "{class_name}", which is not a coordinator in the main module.'
            yield Finding("error", f"{message} Correct the name, or add:", _source(class_name))
    else:
        class_name = next(iter(classes), "Coordinator")
        fix = config.write({"durable_objects.bindings": [{"name": name, "class_name": class_name}]})
        if config.path.suffix != ".toml":
            fix = config.write({"durable_objects": {"bindings": [{"name": name, "class_name": class_name}]}})
        if classes:
            yield Finding("error", f"The class {class_name} is not bound as {name}, so no run can use it. Add:", fix)
        elif feature := first_use((config.path.parent / config.settings.main).parent, SHARED_FEATURES):
            yield Finding("error", f"{feature} needs a coordinator. Add to the main module:", _source(class_name))
            yield Finding("error", "The coordinator needs a binding. Add:", fix)
        else:
            return
    yield from _check_storage(config, class_name)


def _source(class_name: str) -> str:
    return f"class {class_name}(cloudflare.Coordinator):\n    pass"


def _check_storage(config: Config, class_name: str) -> Iterator[Finding]:
    settings = config.settings
    if (storage := _storage_of(settings, class_name)) is None:
        if any(each.type == "durable-object" for each in settings.exports.values()):  # which rules migrations out
            entry = {"type": "durable-object", "storage": "sqlite"}
            is_toml = config.path.suffix == ".toml"
            fix = config.write({f"exports.{class_name}": entry} if is_toml else {"exports": {class_name: entry}})
        else:
            tags = ("coordinator" if number == 1 else f"coordinator-{number}" for number in count(1))
            tag = next(each for each in tags if all(each != migration.tag for migration in settings.migrations))
            fix = config.write({"migrations": [{"tag": tag, "new_sqlite_classes": [class_name]}]})
        yield Finding("error", f"Nothing creates the Durable Object class {class_name}. Add, after any others:", fix)
    elif storage != "sqlite":
        message = f"The class {class_name} has key-value storage, and a coordinator needs SQLite."
        yield Finding("error", f"{message} Create it with new_sqlite_classes, under a new name if it is deployed.")


def _storage_of(settings: Settings, class_name: str) -> str | None:
    storages = {name: export.storage for name, export in settings.exports.items()}
    for migration in settings.migrations:
        storages |= dict.fromkeys(migration.new_classes, "legacy-kv")
        storages |= dict.fromkeys(migration.new_sqlite_classes, "sqlite")
        # Only the other Worker's file says what a transferred class has.
        storages |= {moved.get("to", ""): "sqlite" for moved in migration.transferred_classes}
        for renamed in migration.renamed_classes:
            storages[renamed.get("to", "")] = storages.pop(renamed.get("from", ""), None)
        storages |= dict.fromkeys(migration.deleted_classes)
    return storages.get(class_name)
