"""The options by which a command picks runs."""

import inspect
from collections.abc import Callable
from contextlib import suppress
from datetime import datetime
from typing import Annotated, Any

from typer import Option

from flarestep.client._finding import ListOptions
from flarestep.core.values._durations import from_epoch_millis, to_epoch_millis, to_millis, wall_clock
from flarestep.core.values._errors import InvalidInputError, show
from flarestep.core.values._tags import read_tags

_MOMENT = "an ISO time with its offset, or a duration before now such as 2h"


def _read_filter(
    workflow: Annotated[str | None, Option("--workflow", metavar="NAME", help="Only this workflow's runs.")] = None,
    state: Annotated[
        str | None, Option("--state", metavar="STATE", help="Only runs that are failed, blocked, waiting and so on.")
    ] = None,
    tags: Annotated[
        list[str] | None, Option("--tag", metavar="NAME=VALUE", help="Only runs with this tag. It can be repeated.")
    ] = None,
    key: Annotated[
        str | None, Option("--key", metavar="TEXT", help="Only runs with this idempotency key or id.")
    ] = None,
    schedule: Annotated[str | None, Option("--schedule", metavar="NAME", help="Only this schedule's runs.")] = None,
    cause: Annotated[
        str | None, Option("--cause", metavar="TEXT", help="Only runs with this cause, as `overview` prints it.")
    ] = None,
    retrying: Annotated[bool, Option("--retrying", help="Only runs that wait to try something again.")] = False,
    since: Annotated[str | None, Option("--since", metavar="WHEN", help=f"Created after {_MOMENT}.")] = None,
    until: Annotated[str | None, Option("--until", metavar="WHEN", help="Created before then.")] = None,
    troubled_since: Annotated[
        str | None, Option("--troubled-since", metavar="WHEN", help="Failed, blocked or began retrying after then.")
    ] = None,
    troubled_until: Annotated[
        str | None, Option("--troubled-until", metavar="WHEN", help="The same, before then.")
    ] = None,
) -> ListOptions:
    return ListOptions(
        workflow=workflow,
        state=state,
        tags=read_tags(tags) if tags else None,
        key=key,
        schedule=schedule,
        cause=cause,
        retrying=retrying,
        created_after=_read_moment(since, "--since"),
        created_before=_read_moment(until, "--until"),
        troubled_after=_read_moment(troubled_since, "--troubled-since"),
        troubled_before=_read_moment(troubled_until, "--troubled-until"),
    )


def filtered(command: Callable[..., None]) -> Callable[..., None]:
    """Give a command the filter's options, in place of its first parameter, which gets them as `ListOptions`."""
    options = inspect.signature(_read_filter).parameters
    parameters = [*options.values(), *list(inspect.signature(command).parameters.values())[1:]]

    def run(**given: Any) -> None:
        command(_read_filter(**{name: given.pop(name) for name in options}), **given)

    run.__doc__, run.__annotations__ = command.__doc__, {each.name: each.annotation for each in parameters}
    run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    return run


def _read_moment(text: str | None, option: str) -> datetime | None:
    if text is None:
        return None
    with suppress(InvalidInputError):
        return from_epoch_millis(to_epoch_millis(text))
    with suppress(InvalidInputError):
        return from_epoch_millis(wall_clock() - to_millis(text.lower().removesuffix("ago")))
    raise InvalidInputError(f"{option} is {show(text)}. Use {_MOMENT}, as in 2027-05-24T09:00Z.")
