"""`@workflow`. It stands apart from `Workflow` because its types name the context."""

from collections.abc import Awaitable, Callable, Sequence
from typing import Any, Protocol, TypeVar, overload

from flarestep.core._context import Context
from flarestep.core.cron._cron import Cron
from flarestep.core.define._workflow import DEFAULT_RETRY, Workflow
from flarestep.core.sharing._debounce import Debounce
from flarestep.core.sharing._limit import Limit
from flarestep.core.values._durations import Duration
from flarestep.core.values._errors import InvalidInputError
from flarestep.core.values._retry import Retry

P = TypeVar("P")
R = TypeVar("R")


class _Decorator(Protocol):
    @overload
    def __call__(self, fn: Callable[[Context, P], Awaitable[R]], /) -> Workflow[P, R]: ...
    @overload
    def __call__(self, fn: Callable[[Context], Awaitable[R]], /) -> Workflow[None, R]: ...


def workflow(
    name: str,
    *,
    step_retry: Retry = DEFAULT_RETRY,
    step_timeout: Duration = "10m",
    run_retry: Retry | None = None,
    cron: Cron | Sequence[Cron] = (),
    limit: Limit | Callable[[Any], Limit] | None = None,
    debounce: Debounce | None = None,
    retention: Duration | None = None,
    dead_letter_retention: Duration | None = None,
) -> _Decorator:
    """Declare a workflow. `step_retry` and `step_timeout` are the defaults for its steps.

    A run holds a permit of `limit`, which may be a function of the payload, from its start to its end. It is kept
    for `retention` after that. A failed run is kept for `dead_letter_retention`, or else at least as long as usual.
    """
    if callable(name):
        raise InvalidInputError('A workflow needs a name that outlives refactoring. Write @workflow("its-name").')

    def declare(fn: Callable[..., Awaitable[Any]], /) -> Workflow[Any, Any]:
        return Workflow(
            name,
            fn,
            step_retry=step_retry,
            step_timeout=step_timeout,
            run_retry=run_retry,
            cron=cron,
            limit=limit,
            debounce=debounce,
            retention=retention,
            dead_letter_retention=dead_letter_retention,
        )

    return declare
