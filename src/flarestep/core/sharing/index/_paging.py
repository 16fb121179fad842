"""Where a page of runs begins. Runs are ordered by a time, which the filter chooses, and then by a sequence number."""

import re
from typing import NamedTuple

from flarestep.core.model._status import RunFilter
from flarestep.core.values._errors import InvalidInputError, show

FEW_RUNS = 2000
"""So many runs can be read one by one for a page, where no index has them in the right order."""
_LATEST = 10**15 - 1
_CURSOR = re.compile(r"([0-9]{1,15})-([0-9]{1,13})")


class Window(NamedTuple):
    """The runs from the time `earliest` on that come before the time and sequence number `before`."""

    earliest: int
    before: tuple[int, int]


def span_of(after: int | None, before: int | None) -> Window:
    return Window(0 if after is None else _clamp(after + 1), (_LATEST if before is None else _clamp(before), 0))


def window_of(where: RunFilter, limit: int = 1, cursor: str | None = None) -> Window:
    """Its times are those of trouble if the filter is of that, and otherwise those of creation."""
    if limit < 1:
        raise InvalidInputError(f"The page size is {show(limit)}. Pass 1 or more.")
    earliest, before = span_of(where.created_after, where.created_before)
    if where.is_of_trouble:
        earliest, before = span_of(where.troubled_after, where.troubled_before)
    if cursor is not None:
        if not (found := _CURSOR.fullmatch(cursor)):
            raise strange_cursor(cursor)
        before = min(before, (int(found[1]), int(found[2])))
    return Window(earliest, before)


def strange_cursor(cursor: str) -> InvalidInputError:
    return InvalidInputError(
        f"The cursor {show(cursor)} is not one that this backend gave out. Start the listing again."
    )


def cursor_after(time: int, sequence: int) -> str:
    return f"{time}-{sequence}"


def _clamp(time: int) -> int:
    return max(0, min(time, _LATEST))
