"""Tags: a few names with values, by which runs are found."""

import re
import uuid
from collections.abc import Mapping
from typing import TypeAlias

from flarestep.core.values._errors import InvalidInputError, show
from flarestep.core.values._names import check_text

Tags: TypeAlias = Mapping[str, str | int | uuid.UUID]

MAX_TAGS = 10
MAX_WITH_INHERITED = 32
SCHEDULE_TAG = "flarestep.schedule"
"""Holds the name of the `Cron` that started a run. Children do not inherit it, and it does not count as one."""

_NAME = re.compile(r"\w[\w.:/-]*")


def check_tags(tags: object, most: int = MAX_TAGS) -> dict[str, str]:
    """Numbers and UUIDs become their text, and white space around a name or a value is dropped."""
    if tags is None:
        return {}
    if not isinstance(tags, Mapping):
        raise InvalidInputError(f'The tags are a {type(tags).__name__}. Pass a dict, such as {{"customer": "c-42"}}.')
    if (count := len(tags) - (SCHEDULE_TAG in tags)) > most:
        raise InvalidInputError(f"There are {count} tags; the limit is {most}. Put the others in metadata.")
    checked: dict[str, str] = {}
    for given, value in tags.items():
        if (name := _check_name(given)).casefold() in map(str.casefold, checked):
            raise InvalidInputError(f"The tag {show(name)} is given twice. A tag has one value.")
        is_text_like = isinstance(value, str | int | uuid.UUID) and not isinstance(value, bool)
        checked[name] = check_text(f"{value}".strip() if is_text_like else value, f"value of the tag {show(name)}", 256)
    return checked


def _check_name(given: object) -> str:
    name = check_text(given.strip() if isinstance(given, str) else given, "tag name", 64)
    if not _NAME.fullmatch(name):
        raise InvalidInputError(
            f"The tag name {show(name)} is not legal. Start with a letter, a digit or '_', "
            "and go on with those, '-', '.', '/' and ':'."
        )
    return name


def inherit_tags(parents: Mapping[str, str], own: Mapping[str, str]) -> dict[str, str]:
    replaced = {SCHEDULE_TAG, *map(str.casefold, own)}
    inherited = {name: value for name, value in parents.items() if name.casefold() not in replaced}
    return check_tags({**inherited, **own}, MAX_WITH_INHERITED)


def read_tags(terms: list[str]) -> dict[str, str]:
    """Read tags that are each written `name=value`, as on a command line or in a query."""
    tags: dict[str, str] = {}
    for term in terms:
        name, equals, value = (part.strip() for part in term.partition("="))
        if not equals:
            raise InvalidInputError(f"The tag {show(term)} has no value. Write it as name=value.")
        if tags.setdefault(name, value) != value:
            raise InvalidInputError(f"The tag {show(name)} is given twice. A tag has one value.")
    return check_tags(tags)


def write_tags(tags: Mapping[str, str]) -> list[str]:
    return [f"{name}={value}" for name, value in tags.items()]


def terms_of(tags: Mapping[str, str]) -> list[str]:
    """As an index holds them. The case of a name makes no difference, but a value may be an id in which it does."""
    return write_tags({name.casefold(): value for name, value in tags.items()})
