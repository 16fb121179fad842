"""Times and values as the pages word them."""

import re
from datetime import datetime, timedelta
from typing import NamedTuple

from flarestep.client.views._elapsed import elapsed
from flarestep.core.values._json import byte_size

# The closing quote is optional, since the text may have been cut inside a string.
_JSON_TOKEN = re.compile(r'"(?:[^"\\]|\\.?)*"?|\[\]|\{\}|\S')


class Excerpt(NamedTuple):
    text: str
    whole_bytes: int | None
    """The size of the value, if the text is only its beginning."""


def relative(moment: datetime, now: datetime) -> str:
    if not (seconds := abs(now - moment) // timedelta(seconds=1)):
        return "just now"
    length = elapsed(timedelta(seconds=seconds if seconds < 120 else seconds - seconds % 60))
    return f"in {length}" if moment > now else f"{length} ago"


def stamp(moment: datetime, *, millis: bool = False) -> str:
    fraction = f".{moment.microsecond // 1000:03}" if millis else ""
    return f"{moment:%Y-%m-%d %H:%M:%S}{fraction} {moment:%Z}"


def excerpt(json: str, limit: int = 4000) -> Excerpt:
    """Indent the first `limit` characters. Nothing is parsed, so numbers stay as stored and size costs nothing."""
    parts, depth, room, end = [], 0, limit * 2, 0
    for found in _JSON_TOKEN.finditer(json, 0, limit):
        part = token = found[0]
        depth += (token in ("{", "[")) - (token in ("}", "]"))
        if token in ("{", "[", ","):
            part = f"{token}\n{'  ' * depth}"
        elif token in ("}", "]"):
            part = f"\n{'  ' * depth}{token}"
        elif token == ":":
            part = ": "
        parts.append(part)
        end, room = found.end(), room - len(part)
        if room < 0:  # deep nesting is mostly indentation
            break
    return Excerpt("".join(parts), byte_size(json) if end < len(json.rstrip()) else None)
