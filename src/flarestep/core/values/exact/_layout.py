"""The models and dataclasses within a type, read from pydantic's schema, and where each field lies in their JSON."""

import dataclasses
from collections import deque
from collections.abc import Iterator
from types import FunctionType
from typing import Any, NamedTuple, TypeAlias

import pydantic

Path: TypeAlias = tuple[str | int, ...]

ABSENT: Any = object()
SCALARS = frozenset({str, int, float, bool, type(None)})
_NOT_SCHEMAS = ("default", "metadata", "expected", "members", "config", "serialization")


class Field(NamedTuple):
    name: str
    written: str
    """The key that pydantic writes."""
    paths: tuple[Path, ...]
    """Where pydantic looks for it, in order."""
    key: str | None
    """The key that it is both written and read under, as most are."""
    is_stored: bool
    default: Any
    """`ABSENT` if it has none, or has a factory."""
    has_factory: bool
    varies: bool
    """Whether its default may be another value each time."""

    def may_be_default(self, member: Any) -> bool:
        return self.has_factory or (self.default is not ABSENT and (member == self.default) is True)

    def find(self, data: Any) -> tuple[str, Any]:
        """Its label and its JSON within the JSON of its object, which is `ABSENT` if it is not there."""
        if self.key is not None:
            return self.key, data.get(self.key, ABSENT) if type(data) is dict else ABSENT
        for path in self.paths:
            item = data
            for key in path:
                try:
                    item = item[key] if type(item) in (dict, list) else ABSENT
                except (LookupError, TypeError):
                    item = ABSENT
            if item is not ABSENT:
                return _label(path), item
        return _label(self.paths[0]), ABSENT

    def place(self, data: Any, item: Any) -> None:
        """Put its JSON where pydantic will look first."""
        path = self.paths[0]
        for key, following in zip(path, (*path[1:], None), strict=True):
            if isinstance(key, int):
                data.extend([None] * (max(key + 1, -key) - len(data)))
            if following is None:
                data[key] = item
            else:
                if (data[key] if isinstance(key, int) else data.get(key)) is None:
                    data[key] = [] if isinstance(following, int) else {}
                data = data[key]


def _label(path: Path) -> str:
    return str(path[0]) if len(path) == 1 else "/".join(map(str, path))


class Layout:
    """What one type is made of. Most types need none of the work below, and the flags say which do."""

    def __init__(self, schema: Any = None) -> None:
        self.records: dict[type, tuple[Field, ...]] = {}
        self._kinds: set[str] = set()
        self._read(schema)
        fields = [field for fields in self.records.values() for field in fields]
        self.has_sets = bool(self._kinds & {"set", "frozenset"})
        self.has_defaults = "default" in self._kinds
        self.runs_user_code = any(kind.startswith("function") for kind in self._kinds)
        self.may_hold_bytes = bool(self._kinds & {"bytes", "any"})
        self.has_misplaced_keys = any((field.written,) not in field.paths for field in fields)
        self.has_times = bool(self._kinds & {"datetime", "time"})
        self.always_needs_a_walk = self.has_sets or self.has_misplaced_keys
        is_alone = len(self.records) == 1 and schema["type"] == "model" and schema["cls"] in self.records
        is_flat = is_alone and not self.always_needs_a_walk and all(field.key for field in fields)
        self.flat_model = [(field.name, field.written) for field in fields if field.is_stored] if is_flat else None
        """The name and key of each field, if the type is one model and only its own unset fields can need a note."""

    def _read(self, node: Any) -> None:
        if isinstance(node, list | tuple):
            for member in node:
                self._read(member)
        elif isinstance(node, dict):
            if not isinstance(kind := node.get("type"), str):  # fields by name, or a union's choices by tag
                self._read(list(node.values()))
                return
            self._kinds.add("function" if node.get("post_init") or node.get("custom_init") else kind)
            if kind in ("model", "dataclass") and not node.get("root_model"):
                fields = self.records[node["cls"]] = _fields_in(node)
                self.records.setdefault(node.get("generic_origin") or node["cls"], fields)
            self._read([member for key, member in node.items() if key not in _NOT_SCHEMAS])

    def gaps(self, value: Any, data: Any, path: str = "") -> Iterator["Gap"]:
        """Each field of a decoded value that its JSON lacks, and each key of the JSON that the value dropped."""
        if isinstance(value, pydantic.RootModel):
            value = value.root
        if (fields := self.records.get(type(value))) is not None:
            if isinstance(data, dict) or data is ABSENT:
                yield from self._gaps_of_record(value, fields, data, path)
        elif isinstance(value, set | frozenset):
            # Which JSON a member came from is not known, so any one member stands for its class.
            if isinstance(data, list) and value:
                member = next(iter(value))
                for item in data:
                    yield from (gap for gap in self.gaps(member, item, path) if gap.data is item)
        else:
            for label, member, item in members_of(value, data):
                if type(member) not in SCALARS:
                    yield from self.gaps(member, item, f"{path}{label}.")

    def _gaps_of_record(self, value: Any, fields: tuple[Field, ...], data: Any, path: str) -> Iterator["Gap"]:
        known = {*(getattr(value, "__pydantic_extra__", None) or ())}
        given = getattr(value, "__pydantic_fields_set__", None)
        for field in fields:
            known.update((field.written, *(str(place[0]) for place in field.paths)))
            label, item = field.find(data)
            member = getattr(value, field.name, None)
            # A validator may have taken it from elsewhere, as from its old name. Only a model says whether one did.
            was_given = not field.may_be_default(member) if given is None else field.name in given
            if item is ABSENT and field.is_stored and not was_given:
                yield Gap(path + label, data, label, field, member)
            if type(member) not in SCALARS and field.is_stored:
                yield from self.gaps(member, item, f"{path}{label}.")
        if data is not ABSENT:
            yield from (Gap(path + key, data, key, None, None) for key in data if key not in known)


class Gap(NamedTuple):
    path: str
    data: Any
    """The JSON of the object in which it lies."""
    label: str
    field: Field | None
    """The field that took its default, or None for a key that was dropped."""
    default: Any


def members_of(value: Any, data: Any) -> Iterator[tuple[Any, Any, Any]]:
    """The label, the value and the JSON of each member of a sequence or a dict."""
    if isinstance(value, list | tuple | deque):
        items = data if isinstance(data, list) and len(data) == len(value) else [ABSENT] * len(value)
        return zip(range(len(value)), value, items, strict=True)
    if not isinstance(value, dict):
        return iter(())
    keys = [key for key in data if not key.startswith("$py.")] if isinstance(data, dict) else []
    if all(type(key) is str for key in value) and keys:  # a TypedDict comes back in the order of its class
        return ((key, member, data.get(key, ABSENT)) for key, member in value.items())
    if len(keys) == len(value):
        return ((key, member, data[key]) for key, member in zip(keys, value.values(), strict=True))
    return ((index, member, ABSENT) for index, member in enumerate(value.values()))


def _fields_in(record: dict[str, Any]) -> tuple[Field, ...]:
    inner = record["schema"]
    while "fields" not in inner and "schema" in inner:  # a validator of the whole model
        inner = inner["schema"]
    declared = inner.get("fields", {})
    by_name = declared if isinstance(declared, dict) else {field["name"]: field for field in declared}
    return tuple(_field(name, schema, record.get("config", {})) for name, schema in by_name.items())


def _field(name: str, schema: dict[str, Any], config: dict[str, Any]) -> Field:
    alias = schema.get("validation_alias") if config.get("validate_by_alias", True) else None
    choices = [[alias]] if isinstance(alias, str) else [alias] if alias and not isinstance(alias[0], list) else alias
    paths = [tuple(choice) for choice in choices or ()]
    if not paths or config.get("validate_by_name") or config.get("populate_by_name"):
        paths.append((name,))
    is_stored = not (schema.get("serialization_exclude") or schema.get("init_only") or schema.get("init") is False)
    default, factory = schema["schema"].get("default", ABSENT), schema["schema"].get("default_factory")
    written = schema.get("serialization_alias", name)
    key = written if paths == [(written,)] else None
    return Field(name, written, tuple(paths), key, is_stored, default, factory is not None, _varies(factory))


def is_steady(factory: Any) -> bool:
    """Whether a default factory gives an equal value each time, as `list` and `lambda: ["new"]` do."""
    if type(factory) is FunctionType:
        code = factory.__code__
        return not (code.co_names or code.co_freevars or code.co_argcount)
    return isinstance(factory, type) and factory.__module__ in ("builtins", "collections", "decimal")


def _varies(factory: Any) -> bool:
    is_record = hasattr(factory, "__pydantic_fields__") or dataclasses.is_dataclass(factory)
    return not (factory is None or is_steady(factory) or is_record)  # a record's fields are looked at in their turn
