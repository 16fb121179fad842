"""Keeps requests for leases from walking the index entries of all the runs that have passed since the last vacuum.

Those lie behind the oldest due run, and ahead, where the leases would have run out. So a request that closely follows
another looks only between the two. A run can turn up far behind, as when a long transaction dispatched it, and so the
whole index is still read several times a second.
"""

import time
from typing import NamedTuple

_WIDE_EVERY_SECONDS = 0.25
_MARGIN_MILLIS = 1000
_FOR_EVER = 2**62


class Span(NamedTuple):
    earliest: int
    millis_ahead: int

    def cap(self, next_due: int | None, now: int) -> int | None:
        """If the span was narrow, the next request must come no later than its end."""
        return now + self.millis_ahead if next_due is None and self is not WIDE else next_due


WIDE = Span(0, _FOR_EVER)


class Window:
    def __init__(self) -> None:
        self._last: tuple[str, float, int] = ("", 0.0, 0)  # replaced whole, since several loops may share it

    def span_for(self, workflows: str) -> Span:
        last_workflows, wide_at, earliest = self._last
        seconds_left = wide_at - time.monotonic()
        return (
            Span(earliest, int(1000 * seconds_left) + 1) if workflows == last_workflows and seconds_left > 0 else WIDE
        )

    def note(self, workflows: str, span: Span, next_due: int | None, now: int) -> None:
        wide_at = time.monotonic() + _WIDE_EVERY_SECONDS if span is WIDE else self._last[1]
        self._last = workflows, wide_at, (now if next_due is None else min(next_due, now)) - _MARGIN_MILLIS
