"""Turns the SQL that the stores share, and its values, into what Postgres takes."""

import json
import re
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

Query: TypeAlias = tuple[str, Sequence[Any]]
"""SQL whose parameters are written `?` or `?1` and whose tables are named `flarestep_...`, and its values."""

_Form: TypeAlias = tuple[str, list[tuple[int, bool]]]  # the SQL, and which values it takes, and if each is text
_PARAMETER = re.compile(r"\?(\d*)")
_TABLE = re.compile(r"\bflarestep_(?=[a-z])")
_ESCAPE = re.compile("\1[\1\2]")
_UNESCAPED = {"\1\1": "\0", "\1\2": "\1"}
_MOST_FORMS = 2000
_to_json = json.JSONEncoder(ensure_ascii=False, check_circular=False, separators=(",", ":")).encode


class Statement(NamedTuple):
    text: str
    """SQL for Postgres. Its parameters are `$1`, `$2` and so on, each cast to its type."""
    values: list[int | str]


class Result(NamedTuple):
    rows: list[Any]
    rowcount: int


def escape(text: str) -> str:
    """Postgres cannot hold NUL. This way round it keeps both the order of texts and their prefixes."""
    return text.replace("\1", "\1\2").replace("\0", "\1\1") if "\0" in text or "\1" in text else text


def unescape(text: str) -> str:
    return _ESCAPE.sub(lambda found: _UNESCAPED[found[0]], text) if "\1" in text else text


def json_rows(rows: Sequence[Sequence[Any]]) -> str:
    """One parameter that holds many rows."""
    if "\\u000" not in (text := _to_json(rows)):
        return text
    return _to_json([[escape(value) if isinstance(value, str) else value for value in row] for row in rows])


class Dialect:
    def __init__(self, schema: str) -> None:
        self.schema = schema
        self._forms: dict[tuple[Any, ...], _Form] = {}

    def bind(self, sql: str, values: Sequence[Any]) -> Statement:
        text, used = self._form_of(sql, values)
        return Statement(text, [escape(values[index]) if is_text else int(values[index]) for index, is_text in used])

    def encode(self, sql: str, values: Sequence[Any]) -> tuple[str, list[bytes]]:
        """As `bind`, with the values as libpq takes them."""
        text, used = self._form_of(sql, values)
        return text, [escape(values[index]).encode() if is_text else b"%d" % values[index] for index, is_text in used]

    def _form_of(self, sql: str, values: Sequence[Any]) -> _Form:
        if (form := self._forms.get(key := (sql, *map(type, values)))) is None:
            if len(self._forms) > _MOST_FORMS:
                self._forms.clear()
            form = self._forms[key] = self._new_form(sql, values)
        return form

    def qualify(self, sql: str) -> str:
        return _TABLE.sub(f'"{self.schema}".', sql)

    def _new_form(self, sql: str, values: Sequence[Any]) -> _Form:
        """Postgres infers too few types, and refuses unused values."""
        used: list[int] = []
        highest = 0

        def parameter(found: re.Match[str]) -> str:
            nonlocal highest
            number = int(found[1] or highest + 1)
            highest, value = max(highest, number), values[number - 1]
            if value is None:
                return "NULL"
            if number - 1 not in used:
                used.append(number - 1)
            return f"${used.index(number - 1) + 1}::{'text' if isinstance(value, str) else 'bigint'}"

        return self.qualify(_PARAMETER.sub(parameter, sql)), [(index, isinstance(values[index], str)) for index in used]
