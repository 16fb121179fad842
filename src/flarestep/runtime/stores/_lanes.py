"""Lanes: the runs of one workflow that have the same priority and group. `Store.lease_due` says how they take turns.

The plain lane, of priority 0 and no group, is just the workflow's index of due times, and costs no upkeep. Any other is
listed while one of its runs has a due time: as dormant until the earliest comes, and from then on as ready, with a
turn. So leasing never walks the lanes.

Turns are numbers, and the lowest goes first. A workflow that is served, and the lane that it was served from, get a
turn `TURN_STEP` above that of any workflow that the worker asked for. A lane that becomes ready gets the number just
below its workflow's: it goes before the lane that was served last, but no stream of new lanes can hold that one back.
"""

from flarestep.core.values._order import MAX_PRIORITY
from flarestep.runtime._rows import NewRun

PLAIN_LANE = ""
RANK_DIGITS = 4
TURN_STEP = 2
MAX_WOKEN_LANES = 20_000
"""How many of a workflow's dormant lanes one call makes ready, so that it never holds the store for long."""


def _rank(priority: int) -> str:
    return f"{MAX_PRIORITY - priority:0{RANK_DIGITS}}"


PLAIN_RANK = _rank(0)


def lane_of(run: NewRun) -> str:
    """Its rank, by which higher priorities sort first, and then its group."""
    return _rank(run.priority) + (run.group or "") if run.priority or run.group else PLAIN_LANE
