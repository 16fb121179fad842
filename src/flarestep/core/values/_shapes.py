"""A type as a person who has to write its JSON should read it, such as `{"charge": string, "note"?: string | null}`."""

from __future__ import annotations

from functools import lru_cache
from typing import Any

import pydantic

from flarestep.core.values._json import dumps

_LONGEST = 600
_DEEPEST = 4


@lru_cache(maxsize=256)
def shape_of(adapter: pydantic.TypeAdapter[Any]) -> str:
    """Empty if pydantic cannot describe the type."""
    try:
        schema = adapter.json_schema()
        shape = _spell(schema, schema.get("$defs", {}), _DEEPEST)
    except Exception:  # a type's own hooks are user code, and a hint is never worth a failure
        return ""
    return shape if len(shape) <= _LONGEST else f"{shape[:_LONGEST]}…"


def _spell(schema: Any, definitions: dict[str, Any], depth: int) -> str:
    def inner(member: Any) -> str:
        return _spell(member, definitions, depth - 1) if depth else "…"

    match schema:
        case {"$ref": str(reference)}:
            return _spell(definitions[reference.rpartition("/")[2]], definitions, depth)
        case {"const": value}:
            return dumps(value)
        case {"enum": values}:
            return " | ".join(map(dumps, values))
        case {"anyOf": choices} | {"oneOf": choices}:
            return " | ".join(_spell(choice, definitions, depth) for choice in choices)
        case {"properties": fields}:
            marks = dict.fromkeys(schema.get("required", ()), "")
            return (
                f"{{{', '.join(dumps(name) + marks.get(name, '?') + ': ' + inner(fields[name]) for name in fields)}}}"
            )
        case {"type": "object"}:
            return f"{{string: {inner(schema.get('additionalProperties'))}}}"
        case {"prefixItems": members}:
            return f"[{', '.join(map(inner, members))}]"
        case {"type": "array"}:
            return f"[{inner(schema.get('items'))}, …]"
        case {"type": "string", "format": str(form)}:
            return f"string ({form})"
        case {"type": str(name)}:
            return name
    return "anything"
