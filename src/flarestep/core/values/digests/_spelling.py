"""One spelling for each value that is data, the same in every process, to take a digest of."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Collection, Iterator
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal
from enum import Enum
from fractions import Fraction
from functools import lru_cache
from pathlib import PurePath
from typing import Any
from uuid import UUID

import pydantic
from pydantic_core import PydanticUndefined

from flarestep.core.values._codec import codec_for
from flarestep.core.values._json import MAX_DEPTH
from flarestep.core.values.digests._bytecode import assigned_by_methods
from flarestep.core.values.digests._secrets import Held
from flarestep.core.values.exact._layout import is_steady

CHARACTERS_PER_MEMBER = 64
_LONGEST_SETTING = 5  # a string of `env` this short, such as "eu", is no secret, and data may well equal it


class TooLargeError(Exception):
    pass


class Speller:
    """Spells one argument. What is not data is spelled as None, and is left out of whatever holds it.

    A field that equals its default may have been left at it, or may hold a stored value whose default will change.
    So `is_ambiguous` asks for a second, `literal` spelling, and two arguments agree if either spelling does.
    """

    __slots__ = ("_assigned", "_held", "_literal", "_room", "is_ambiguous")

    def __init__(self, held: Held, room: float, assigned: frozenset[str], *, literal: bool) -> None:
        self._held, self._room, self._assigned, self._literal = held, room, assigned, literal
        self.is_ambiguous = False

    def spell(self, value: Any, wary: bool, depth: int = 0) -> str | None:
        """`wary` is for what a function only has at hand, which may be a provider: whatever can change is left out."""
        kind = type(value)
        if kind is str:
            return self._text(value)
        if kind is int:
            return spell_int(value)
        if value is None or kind is bool:
            return str(value)
        if depth > MAX_DEPTH:
            raise TooLargeError
        if (spell_scalar := _COMMON_SCALARS.get(kind)) is not None:
            return spell_scalar(value)
        if value is self._held.env or id(value) in self._held.objects:
            return None
        if isinstance(value, pydantic.BaseModel):
            return self._record(self._model_fields(value, wary), False, depth, wary)
        if hasattr(kind, "__dataclass_fields__"):
            return self._record(list(self._dataclass_fields(value, wary)), wary, depth, wary)
        if isinstance(value, dict | list | set | tuple | frozenset):
            return None if wary and not isinstance(value, tuple | frozenset) else self._container(value, wary, depth)
        return self.spell(value.value, wary, depth + 1) if isinstance(value, Enum) else self._scalar(value)

    def _spend(self, members: int) -> None:
        self._room -= members
        if self._room < 0:
            raise TooLargeError

    def _text(self, text: str) -> str | None:
        if len(text) >= CHARACTERS_PER_MEMBER:
            self._spend(len(text) // CHARACTERS_PER_MEMBER)
        if text in self._held.strings:
            is_setting = len(text) <= _LONGEST_SETTING
            self.is_ambiguous |= is_setting
            if not (is_setting and self._literal):
                return None
        return spell_text(text)

    def _scalar(self, value: Any) -> str | None:
        if isinstance(value, str):
            return self._text(str.__str__(value))
        if isinstance(value, int | float | Decimal):
            return _spell_number(value)
        if isinstance(value, bytes | bytearray):
            self._spend(len(value) // CHARACTERS_PER_MEMBER)
            return f"b{value.hex()};"
        if isinstance(value, date | time):
            return _spell_time(value)
        if isinstance(value, UUID | PurePath | timedelta | Fraction | complex | range):
            return spell_text(str(value))
        kind = type(value)
        if kind.__module__ == "ipaddress":
            return spell_text(str(value))
        if hasattr(kind, "__get_pydantic_core_schema__") and not hasattr(kind, "get_secret_value"):
            return self._text(codec_for(kind).encode(value)[0])  # such as a Ref or a URL
        return None

    def _container(self, value: Any, wary: bool, depth: int) -> str | None:
        if isinstance(value, dict):
            return self._record(value.items(), wary, depth, False) if value else "{}"
        self._spend(len(value))
        members = [self.spell(member, wary, depth + 1) for member in value]
        if members and not any(members):
            return None
        spelled = [member or "?" for member in members]
        return f"[{','.join(sorted(spelled) if isinstance(value, set | frozenset) else spelled)}]"

    def _record(self, members: Collection[tuple[Any, Any]], wary: bool, depth: int, at_hand: bool) -> str | None:
        self._spend(len(members))
        spelled, depth = [], depth + 1
        for key, member in members:
            if (text := self.spell(member, wary, depth)) is not None:
                spelled.append(f"{spell_text(key) if type(key) is str else self.spell(key, False, depth)}:{text}")
        return f"{{{','.join(sorted(spelled))}}}" if spelled or not at_hand else None

    def _counts(self, value: Any, default: Any) -> bool:
        if type(value) is type(default) and (value == default) is True:
            self.is_ambiguous = True
            return self._literal
        return True

    def _model_fields(self, model: pydantic.BaseModel, wary: bool) -> Collection[tuple[str, Any]]:
        cls = type(model)
        state = assigned_by_methods(cls) | self._assigned if wary else ()
        given, values = model.__pydantic_fields_set__, model.__dict__
        fields = []
        for name, default, factory in _defaults_of(cls):
            if name in state or name not in values:
                continue
            value = values[name]
            default = default if factory is None else factory()
            if name in given:
                if default is PydanticUndefined or self._counts(value, default):
                    fields.append((name, value))
            elif not wary and isinstance(default, list | dict | set) and value and not default:
                fields.append((name, value))  # filled in place, which pydantic does not count as setting it
        return [*fields, *extra.items()] if (extra := model.__pydantic_extra__) else fields

    def _dataclass_fields(self, record: Any, wary: bool) -> Iterator[tuple[str, Any]]:
        can_change = wary and not record.__dataclass_params__.frozen
        cls: type = type(record)
        state = assigned_by_methods(cls) | self._assigned if can_change else ()
        for field in dataclasses.fields(record):
            factory: Any = field.default_factory
            is_required = field.default is factory is dataclasses.MISSING
            if not (field.compare and field.init) or field.name in state or (can_change and not is_required):
                continue
            value = getattr(record, field.name)
            # A dataclass does not say whether a factory made the value, and one such as uuid4 never makes it again.
            if factory is not dataclasses.MISSING and not is_steady(factory):
                continue
            if self._counts(value, field.default if factory is dataclasses.MISSING else factory()):
                yield field.name, value


@lru_cache(maxsize=1024)
def _defaults_of(model: type[pydantic.BaseModel]) -> list[tuple[str, Any, Any]]:
    """Each field's name, its default, and its factory if that gives the same value each time."""
    return [
        (name, field.default, field.default_factory if is_steady(field.default_factory) else None)
        for name, field in model.__pydantic_fields__.items()
    ]


def spell_text(text: str) -> str:
    return f"{len(text)}'{text}"


def spell_int(number: int) -> str:
    return f"#{number:x}"


def _spell_number(number: float | Decimal) -> str:
    """Equal amounts are spelled alike, so that a field may go from int to float or Decimal."""
    if isinstance(number, int):
        return spell_int(int(number))
    exact = Decimal(float.__repr__(number)) if isinstance(number, float) else number
    if not exact.is_finite() or abs(exact.adjusted()) > 400:
        return f"#{exact}"
    numerator, denominator = exact.as_integer_ratio()
    return spell_int(numerator) + ("" if denominator == 1 else f"/{denominator:x}")


def _spell_time(value: date | time) -> str:
    return spell_text(
        (value.astimezone(UTC) if isinstance(value, datetime) and value.utcoffset() else value).isoformat()
    )


_COMMON_SCALARS: dict[type, Callable[[Any], str]] = {
    float: _spell_number,
    Decimal: _spell_number,
    datetime: _spell_time,
    date: _spell_time,
}
