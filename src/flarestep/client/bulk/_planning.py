"""From a caller's options to the list of runs that an action is for."""

import dataclasses
from collections.abc import Iterable, Mapping
from http import HTTPStatus
from typing import Any

from flarestep.client._finding import lister_of, make_filter
from flarestep.client.bulk._action import BulkAction, Treatment, address_of
from flarestep.client.bulk._controlling import UNFINISHED, Control, ControlName
from flarestep.client.bulk._resolving import Judge, Resolution
from flarestep.core.model._answers import Answer
from flarestep.core.model._status import RunFilter, RunStatus
from flarestep.core.ports import Adapter
from flarestep.core.values._errors import InvalidInputError, SendError, show

_PAGE = 100


async def plan_control(adapter: Adapter, name: ControlName, options: Mapping[str, Any]) -> BulkAction:
    where, runs = _read(name, options)
    is_for_any_state = runs is None and where.state is None and not where.is_of_trouble
    return await _plan(adapter, Control(name, is_for_any_state=is_for_any_state), where, runs)


async def plan_resolution(
    adapter: Adapter, step: str, answer: Answer | Judge, attempt: int | None, options: Mapping[str, Any]
) -> BulkAction:
    where, runs = _read("resolve", options)
    resolution = Resolution(step, answer, attempt, where.troubled_before, is_by_filter=runs is None)
    return await _plan(adapter, resolution, where, runs)


def _read(name: str, options: Mapping[str, Any]) -> tuple[RunFilter, list[RunStatus] | None]:
    conditions = dict(options)
    runs = conditions.pop("runs", None)
    where = make_filter(conditions)
    # In a listing these count as left out. Here a value that went missing would widen the action to other runs.
    for option, value in options.items():
        if value is None or (option == "tags" and not where.tags):
            raise InvalidInputError(f"The filter of this {name} has {option}={show(value)}. Give a value, or omit it.")
    if (runs is None) == (where == RunFilter()):
        raise InvalidInputError(f"Say which runs to {name}: either by a filter, such as workflow=, or by runs=.")
    return where, None if runs is None else _check_statuses(runs)


def _check_statuses(runs: Any) -> list[RunStatus]:
    statuses = list(runs) if isinstance(runs, Iterable) else [runs]
    if not all(isinstance(each, RunStatus) for each in statuses):
        raise InvalidInputError("runs= takes the statuses of runs, as client.runs() and run.status() give them.")
    return statuses


async def _plan(adapter: Adapter, treatment: Treatment, where: RunFilter, runs: list[RunStatus] | None) -> BulkAction:
    listed = await _list(adapter, treatment, where) if runs is None else runs
    distinct = {address_of(run): run for run in listed}
    return BulkAction(treatment, await treatment.choose(adapter, list(distinct.values())))


async def _list(adapter: Adapter, treatment: Treatment, where: RunFilter) -> list[RunStatus]:
    """Oldest first, so that a parent is cancelled before the child that it awaits."""
    if not (states := [state for state in treatment.states if state in where.states]):
        raise InvalidInputError(
            f"The filter picks no run that can take a {treatment.name}, which is for those that are "
            f"{' or '.join(treatment.states)}."
        )
    found: list[RunStatus] = []
    try:
        # Twice if there are several, since a run may pass from a state that is still to come to one that is past.
        for state in states * min(len(states), 2):
            found += await _list_all(adapter, dataclasses.replace(where, state=state))
    except SendError as error:
        if error.status_code != HTTPStatus.NOT_IMPLEMENTED or states != UNFINISHED:
            raise
        # Cloudflare's REST API knows fewer states than we do.
        found = [run for run in await _list_all(adapter, where) if not run.state.finished]
    return sorted(found, key=lambda run: run.created_at.timestamp() if run.created_at else 0)


async def _list_all(adapter: Adapter, where: RunFilter) -> list[RunStatus]:
    found: list[RunStatus] = []
    cursor = None
    while True:
        page = await lister_of(adapter, where).list_runs(where, _PAGE, cursor)
        found += [dataclasses.replace(run, error=None) for run in page.runs]
        if (cursor := page.cursor) is None:
            return found[::-1]
