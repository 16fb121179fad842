"""What JSON does not say about a value, written beside it under keys that start with `$py.`.

    {"email": null, "$py.unset": "email"}                       these fields were left at their defaults
    {"at": "2027-...+01:00", "$py.zone/at": "Europe/Paris"}     the zone of the time at that path
    {"$py.bytes": "iVBORw=="}                                   bytes that a model cannot write as text
    {"$py.value": "2027-...+01:00", "$py.zone": "Europe/Paris"} a value with notes and no object to hold them

A note goes in the nearest object, so a reader that ignores unknown keys sees the same data as without it.
"""

from __future__ import annotations

import base64
import json
import re
from collections import deque
from datetime import UTC, date, datetime, time, timedelta, timezone
from decimal import Decimal
from enum import Enum
from typing import Any
from uuid import UUID

import pydantic
import pydantic_core

from flarestep.core.values.exact._layout import ABSENT, SCALARS, Field, Layout, members_of
from flarestep.core.values.exact._sets import in_order, sort_key

MARK = '"$py.'
UNSET = "$py.unset"
BYTES_MARK = '"$py.bytes"'
_TIMES = (datetime, time)
_HOLD_NO_TIME = SCALARS | {Decimal, UUID, date, timedelta, bytes}
_FIXED_ZONES = (type(None), timezone)
_ZONE, _BYTES, _VALUE = "$py.zone", "$py.bytes", "$py.value"

_REST = r'[^"\\]*(?:\\.[^"\\]*)*"'
_NOTE = rf'\s*"\$py\.(?:unset|zone){_REST}\s*:\s*"{_REST}\s*'
_NOTES_AS_WRITTEN = re.compile(rf',"\$py\.(?:unset|zone){_REST}:"{_REST}')  # ten times as quick to find
_LAST_NOTE = re.compile(r'"\$py\.unset":"([^"\\]*)"\}\Z')
_NOTES = re.compile(rf",{_NOTE}|(\{{)(?:{_NOTE},?)+")
_WRAPPED = re.compile(r'\{\s*"\$py\.value"\s*:(.*)\}', re.DOTALL)
_WRAPPED_BYTES = re.compile(rf'\{{\s*"\$py\.bytes"\s*:\s*("{_REST})\s*\}}')


def without_notes(text: str) -> str:
    """The plain JSON of a value, for a reader that does not know its type."""
    if MARK in text and MARK in (text := _bare(text)):
        return _WRAPPED_BYTES.sub(r"\1", text)
    return text


def _bare(text: str) -> str:
    if MARK not in (text := _NOTES_AS_WRITTEN.sub("", text)):
        return text
    text = _NOTES.sub(r"\1", text)
    return wrapped[1] if (wrapped := _WRAPPED.fullmatch(text)) else text


def parse(text: str | bytes) -> Any:
    return pydantic_core.from_json(text)  # a model may be set to write Infinity


def parse_with_bytes(text: str) -> Any:
    return json.loads(_bare(text), object_hook=lambda one: base64.b64decode(one[_BYTES]) if _BYTES in one else one)


def wrap_bytes(data: Any) -> Any:
    """Make what pydantic dumped as Python objects fit for JSON, whatever bytes it holds."""
    if isinstance(data, bytes | bytearray):
        return {_BYTES: base64.b64encode(data).decode()}
    if isinstance(data, dict):
        return {key: wrap_bytes(member) for key, member in data.items()}
    return [wrap_bytes(member) for member in data] if isinstance(data, list | tuple | set | frozenset | deque) else data


def unwrap(data: Any) -> Any:
    return data.get(_VALUE, data) if isinstance(data, dict) else data


class _Walk:
    """Goes through a value and its JSON together. `holder` is the nearest object, and `path` leads on from it."""

    def __init__(self, layout: Layout) -> None:
        self._records = layout.records

    def visit(self, value: Any, data: Any, holder: dict[str, Any], path: str) -> Any:
        """The value, or the one to put in its place."""
        if isinstance(value, _TIMES):
            return self.visit_time(value, holder, _ZONE + path)
        if type(data) is dict and _BYTES not in data:
            holder, path = data, ""
        if (fields := self._records.get(type(value))) is not None:
            self.visit_record(value, fields, data, holder, path)
        elif getattr(type(value), "__pydantic_root_model__", False):
            value.__dict__["root"] = self.visit(value.root, data, holder, path)
        elif isinstance(value, set | frozenset):
            return self.visit_set(self._visit_members(value, holder, path), data)
        elif isinstance(value, dict):
            return self._visit_dict(value, data, holder, path)
        elif isinstance(value, list | tuple | deque) and not SCALARS.issuperset(map(type, value)):
            members = [self.visit(one, item, holder, f"{path}/{at}") for at, one, item in members_of(value, data)]
            if any(new is not old for new, old in zip(members, value, strict=True)):
                return _like(value, members)
        return value

    def _visit_members(self, value: Any, holder: dict[str, Any], path: str) -> Any:
        if SCALARS.issuperset(map(type, value)):
            return value
        before = sorted(value, key=sort_key)
        after = [self.visit(member, ABSENT, holder, f"{path}/{index}") for index, member in enumerate(before)]
        return value if all(new is old for new, old in zip(after, before, strict=True)) else type(value)(after)

    def _visit_dict(self, value: dict[Any, Any], data: Any, holder: dict[str, Any], path: str) -> Any:
        if SCALARS.issuperset(map(type, value.values())) and SCALARS.issuperset(map(type, value)):
            return value
        pairs, is_changed = [], False
        for key, (label, member, item) in zip(value, list(members_of(value, data)), strict=True):
            new_key = key if type(key) in SCALARS else self.visit(key, ABSENT, holder, f"{path}/{label}/key")
            new = member if type(member) in SCALARS else self.visit(member, item, holder, f"{path}/{label}")
            pairs.append((new_key, new))
            is_changed |= new_key is not key or new is not member
        if is_changed:
            value.clear()
            for key, member in pairs:
                value[key] = member
        return value

    def visit_record(self, value: Any, fields: tuple[Field, ...], data: Any, holder: dict[str, Any], path: str) -> None:
        for field in fields:
            if type(member := getattr(value, field.name, None)) not in SCALARS:
                label, item = field.find(data)
                if (new := self.visit(member, item, holder, f"{path}/{label}")) is not member:
                    object.__setattr__(value, field.name, new)  # it may be frozen

    def visit_time(self, value: datetime | time, holder: dict[str, Any], key: str) -> Any:
        raise NotImplementedError

    def visit_set(self, value: Any, data: Any) -> Any:
        raise NotImplementedError


def _like(sequence: Any, members: list[Any]) -> Any:
    if isinstance(sequence, deque):
        return deque(members, sequence.maxlen)
    return sequence._make(members) if hasattr(sequence, "_make") else type(sequence)(members)


class _Writer(_Walk):
    """Changes the JSON, and never the value."""

    def __init__(self, layout: Layout, omit_unset: bool) -> None:
        super().__init__(layout)
        self._omit_unset, self._has_misplaced_keys = omit_unset, layout.has_misplaced_keys

    def visit_record(self, value: Any, fields: tuple[Field, ...], data: Any, holder: dict[str, Any], path: str) -> None:
        given = getattr(value, "__pydantic_fields_set__", None)
        unset = [] if given is None else [field for field in fields if field.name not in given and field.is_stored]
        if data is holder and (self._omit_unset or self._has_misplaced_keys):
            for field in unset if self._omit_unset else ():
                if not field.has_factory and field.may_be_default(getattr(value, field.name, None)):
                    data.pop(field.written, None)
            misplaced = [field for field in fields if (field.written,) not in field.paths and field.written in data]
            for field, item in [(field, data.pop(field.written)) for field in misplaced]:
                field.place(data, item)
        super().visit_record(value, fields, data, holder, path)
        if unset:
            holder[UNSET + path] = ",".join([field.key or field.find(data)[0] for field in unset])

    def visit_time(self, value: datetime | time, holder: dict[str, Any], key: str) -> Any:
        if value.tzinfo is not UTC and (zone := _zone_name(value.tzinfo)) not in (None, "UTC"):
            holder[key] = zone
        return value

    def visit_set(self, value: Any, data: Any) -> Any:
        if isinstance(data, list) and all(type(item) is str for item in data):
            data.sort()
        return value


class _Reader(_Walk):
    def visit_record(self, value: Any, fields: tuple[Field, ...], data: Any, holder: dict[str, Any], path: str) -> None:
        super().visit_record(value, fields, data, holder, path)
        if (note := holder.get(UNSET + path)) and (given := getattr(value, "__pydantic_fields_set__", None)):
            labels = note.split(",")
            given.difference_update([field.name for field in fields if (field.key or field.find(data)[0]) in labels])

    def visit_time(self, value: datetime | time, holder: dict[str, Any], key: str) -> Any:
        if key not in holder:
            return value
        from zoneinfo import ZoneInfo  # slow to import, and most values have no zone

        zone = ZoneInfo(holder[key])
        if isinstance(value, time):
            return value.replace(tzinfo=zone)
        # The same clock reading if it is still the same instant. Otherwise the zone's rules have changed.
        readings = (value.replace(tzinfo=zone, fold=fold) for fold in (0, 1))
        return next((one for one in readings if one.utcoffset() == value.utcoffset()), None) or value.astimezone(zone)

    def visit_set(self, value: Any, data: Any) -> Any:
        return in_order(value, data)


def _zone_name(zone: Any) -> str | None:
    """The IANA name of a zone from zoneinfo or dateutil. Any other is a fixed offset, or does sums like one."""
    if type(zone).__module__.startswith("dateutil."):
        _, found, name = getattr(zone, "_filename", "").rpartition("zoneinfo/")
        return name if found else None
    return getattr(zone, "key", None)


def may_have_a_zone(layout: Layout, value: Any) -> bool:
    """False if no time in the value needs a note. It is several times as quick as `write_notes`."""
    pending = [value]
    for each in pending:
        if (kind := type(each)) in _HOLD_NO_TIME:
            continue
        if kind is datetime:
            if type(each.tzinfo) not in _FIXED_ZONES and _zone_name(each.tzinfo) not in (None, "UTC"):
                return True
        elif (fields := layout.records.get(kind)) is not None:
            pending += [getattr(each, field.name, None) for field in fields]
        elif kind is list or kind is tuple:
            pending += each
        elif kind is dict:
            pending += (*each, *each.values())
        elif not isinstance(each, Enum):
            return True
    return False


def write_notes(layout: Layout, value: Any, data: Any, *, omit_unset: bool = False) -> str:
    """The text of `data`, which is the JSON of `value`, with its notes and with each field where it will be read.

    `omit_unset` leaves out defaults such as None, for a model that would not accept its own default as input.
    """
    outer: dict[str, Any] = {}
    _Writer(layout, omit_unset).visit(value, data, outer, "")
    return pydantic_core.to_json({_VALUE: data} | outer if outer else data).decode()


def note_flat_model(fields: list[tuple[str, str]], model: pydantic.BaseModel, text: str) -> str:
    """`write_notes` for the commonest case, without parsing the text. It must be an object with members."""
    given = model.__pydantic_fields_set__
    note = ",".join([key for name, key in fields if name not in given])
    return f'{text[:-1]},"{UNSET}":{pydantic_core.to_json(note).decode()}}}' if note else text


def apply_notes(layout: Layout, value: Any, text: str) -> Any:
    """Give a freshly decoded value what the notes in its text say, and put its sets in order."""
    if layout.flat_model and text.count(MARK) == 1 and (last := _LAST_NOTE.match(text, text.find(MARK))):
        labels = last[1].split(",")
        value.__pydantic_fields_set__.difference_update([name for name, key in layout.flat_model if key in labels])
        return value
    data = parse(text)
    return _Reader(layout).visit(value, unwrap(data), data if isinstance(data, dict) else {}, "")
