"""Why a backend turns a request about a run down, in the same words everywhere."""

from collections.abc import Iterator
from contextlib import contextmanager
from http import HTTPStatus

from flarestep.core.model._envelope import RunAddress
from flarestep.core.values._errors import NotFoundError, SendError, conflict


def no_such_run(run: RunAddress) -> NotFoundError:
    return NotFoundError(
        f"There is no {run}. Check the id and the workflow's name; a finished run is kept only a while."
    )


def has_ended(run: RunAddress, request: str) -> SendError:
    return conflict(f"The {run} has ended or is being undone, so it cannot {request}. Check its status.")


@contextmanager
def may_have_ended(is_under_way: bool) -> Iterator[None]:
    """For the later parts of a resume. The first may have let the run go on to its end, and that is no refusal."""
    try:
        yield
    except SendError as error:
        if not (is_under_way and error.status_code == HTTPStatus.CONFLICT):
            raise


def has_not_failed(run: RunAddress) -> SendError:
    return conflict(f"The {run} has not failed, so there is nothing to retry. Check its status.")


def has_been_undone(run: RunAddress) -> SendError:
    return conflict(
        f"The {run} has been undone, wholly or in part, so its finished steps may no longer hold. "
        "See what was and was not undone with `flarestep show`, and settle the rest before you dispatch a new run."
    )


def would_repeat_effects(run: RunAddress, reason: str = "has begun a side effect") -> SendError:
    return conflict(f"The {run} {reason}, and a restart would repeat it. Pass repeat_effects=True if that is wanted.")
