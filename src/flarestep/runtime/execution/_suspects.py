"""Runs whose workers keep dying.

A crash takes every run of its worker along, and any of them may be the cause. So with each further crash a run gets a
larger share of the slots, and with that fewer neighbours, until it runs alone. Only crashes while a run had its share
count against it, so a run fails only after it has killed several workers all by itself.
"""

import math
from collections.abc import Iterable

from flarestep.core.model._failure import Failure
from flarestep.core.values._json import dumps
from flarestep.runtime._rows import Progress, StepRow

# One crash is no sign of guilt, since any deploy or lost machine causes it.
_SUSPECT_FROM = 2
_COMPANY = {2: 16, 3: 4}
_MAX_RECOVERIES = 10
_RECOVERIES_FOR_UNDO = 5


def is_suspect(recoveries: int) -> bool:
    return recoveries >= _SUSPECT_FROM


def share_of(recoveries: int, slots: int) -> int:
    """How many of a worker's slots a suspect takes."""
    return math.ceil(slots / _COMPANY.get(recoveries, 1))


def is_guilty(recoveries: int) -> bool:
    return recoveries > _MAX_RECOVERIES


def is_beyond_undoing(recoveries: int) -> bool:
    """Whether even the replay for its undos kills the worker."""
    return recoveries > _MAX_RECOVERIES + _RECOVERIES_FOR_UNDO


def crash_ending(rows: Iterable[StepRow]) -> str:
    step = next((row.key.partition(":")[2] for row in rows if row.progress is Progress.RUNNING), None)
    message = f"Its worker stopped {_MAX_RECOVERIES + 1} times with no step done. Look for a crash or a memory limit."
    return dumps(Failure("WorkerCrashed", message, step).to_dict())
