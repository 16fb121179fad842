"""Why a run is in trouble, in a few words that its fellow sufferers share.

A cause is stored in clear beside the run, so it is made of names alone, and never of an error's message.
"""

from collections.abc import Iterable
from urllib.parse import unquote

from flarestep.core.model._failure import Failure
from flarestep.core.model._holds import Hold
from flarestep.core.model._keys import Role, StepKey
from flarestep.core.model._status import TROUBLED, RunStatus, State

UNKNOWN_CAUSE = "unknown"
"""That of a run which failed or blocked before causes were kept."""
RERUN_CAUSE = "run_retry"
"""That of a run which waits to be run again by its workflow's `run_retry`."""
MAX_CAUSE_LENGTH = 200
_RERUN = StepKey.of_run(Role.RERUN, kind="sleep").id


def cause_of(status: RunStatus) -> str | None:
    """As far as a status shows it, which is not for a step between its attempts."""
    if status.state is State.FAILED:
        return UNKNOWN_CAUSE if status.error is None else cause_of_failure(status.error)
    return cause_of_holds(status.holds) if status.state in TROUBLED else None


def cause_of_failure(failure: Failure) -> str:
    return _place(failure.type, "in", failure.step)


def cause_of_holds(holds: Iterable[Hold]) -> str | None:
    """That of the first hold which blocks, or else of the first."""
    if (hold := min(holds, key=lambda each: not each.blocks, default=None)) is None:
        return None
    error_type = hold.reason.partition(":")[0] if hold.state == "bug" else ""
    return _place(f"bug ({error_type})" if error_type.isidentifier() else hold.state, "at", hold.step)


def is_rerun_sleep(call_id: str) -> bool:
    return call_id.startswith(_RERUN)


def _place(what: str, preposition: str, step: str | None) -> str:
    # Without its scope and its count, so that all the items of a `map` have one cause.
    name = unquote(StepKey.parse(step).name) if step else ""
    text = f"{what} {preposition} {name}" if name else what
    return " ".join("".join(each if each.isprintable() else " " for each in text[:MAX_CAUSE_LENGTH]).split())
