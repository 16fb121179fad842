"""Where each call's bar goes.

On an even scale a 3-day wait would leave 5 ms steps no width at all. So a bar's width grows with the logarithm of its
length, on one scale for the whole run, and a longer call never looks shorter.
"""

import math
from collections.abc import Sequence
from datetime import datetime, timedelta
from typing import NamedTuple

from flarestep.client.views._calls import Call

MOST_IN_SEQUENCE = 12
"""With more calls than this, bars that follow one another would be too thin to compare, so all start at the left."""
_NARROWEST = 0.8
_MILLISECOND = timedelta(milliseconds=1)


class Bar(NamedTuple):
    left: float
    width: float
    """Both in percent of the axis."""


def _extent(length: timedelta) -> float:
    # Squared, so that a second stands out from a hundredth of one.
    return math.log2(2 + length / _MILLISECOND) ** 2


class Timeline:
    def __init__(self, calls: Sequence[Call], now: datetime) -> None:
        self._now = now
        self.is_in_sequence = len(calls) <= MOST_IN_SEQUENCE
        self._starts: dict[str, float] = {}
        if self.is_in_sequence:
            whole = self._put_in_sequence(calls)
        else:
            whole = _extent(max(filter(None, (call.length(now) for call in calls)), default=timedelta(0)))
        self._scale = (100 - _NARROWEST) / whole

    def _put_in_sequence(self, calls: Sequence[Call]) -> float:
        """Each bar starts where the last of those ends that had ended when its call began. Returns the whole width."""
        ends: list[tuple[datetime, float]] = []
        for call in calls:
            if call.started_at is not None and (length := call.length(self._now)) is not None:
                start = max((end for ended_at, end in ends if ended_at <= call.started_at), default=0.0)
                self._starts[call.id] = start
                ends.append((call.started_at + length, start + _extent(length)))
        return max((end for _, end in ends), default=1.0)

    def bar(self, call: Call) -> Bar | None:
        if (length := call.length(self._now)) is None:
            return None
        left, width = self._starts.get(call.id, 0) * self._scale, _extent(length) * self._scale
        return Bar(round(left, 2), round(max(width, _NARROWEST), 2))
