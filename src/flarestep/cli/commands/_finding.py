"""`flarestep list`, `counts` and `overview`."""

import dataclasses
from collections.abc import Sequence
from itertools import islice
from typing import Annotated

from typer import Option

from flarestep.cli._backend import Backend
from flarestep.cli._filters import filtered
from flarestep.cli._holds import explain_many
from flarestep.cli._options import AsJson, Url
from flarestep.cli._terminal import Part, Terminal, count_of, cut
from flarestep.cli._views import show_time, status_record, styled
from flarestep.client._finding import ListOptions, make_filter
from flarestep.client.views._elapsed import elapsed
from flarestep.client.views._wording import place_of, reason_for
from flarestep.core.model._status import RunStatus, State
from flarestep.core.model.finding._overview import Counts, Overview
from flarestep.core.values._tags import SCHEDULE_TAG, write_tags

_NO_MATCH = "No runs match."
_CAUSES_SHOWN = 10


@filtered
def list_runs(
    where: ListOptions,
    limit: Annotated[int, Option("--limit", metavar="N", min=0, help="The most runs to list, or 0 for all.")] = 50,
    url: Url = None,
    as_json: AsJson = False,
) -> None:
    """Failed, blocked and retrying runs are listed by when they became so."""
    terminal, backend = Terminal(as_json), Backend(url)
    with backend.connect() as client:
        runs = client.runs(**where)
        wanted = islice(runs, limit or None)
        if as_json:
            for status in wanted:
                terminal.record(status_record(backend, status))
            return
        if not (shown := list(wanted)):
            terminal.note(_no_match(where))
            return
        _print_list(terminal, backend, shown, is_of_trouble=make_filter(where).is_of_trouble)
        if next(runs, None) is not None:
            terminal.note(f"These are the newest {limit:,}. Pass --limit 0 for all.")


def _no_match(where: ListOptions) -> str:
    if where.get("cause") is not None:
        return f"{_NO_MATCH} A cause has to be written as `flarestep overview` prints it."
    return (
        f"{_NO_MATCH} A tag's value or a key has to be given whole, in its own case."
        if where.get("tags") or where.get("key")
        else _NO_MATCH
    )


def _print_list(terminal: Terminal, backend: Backend, runs: Sequence[RunStatus], *, is_of_trouble: bool) -> None:
    columns: dict[str, list[Part]] = {
        "STATE": [styled(run.state) for run in runs],
        "WORKFLOW": [run.workflow for run in runs],
        "ID": [run.id for run in runs],
        "KEY": [run.key or "" for run in runs],
        "TAGS": [
            cut(" ".join(write_tags({n: v for n, v in run.tags.items() if n != SCHEDULE_TAG})), 60) for run in runs
        ],
        "SINCE": [show_time(run.troubled_at if is_of_trouble else None) for run in runs],
    }
    columns = {heading: cells for heading, cells in columns.items() if any(cells)}
    if "SINCE" not in columns:
        columns["CREATED"] = [show_time(run.created_at) for run in runs]
    columns[""] = [_trouble(run) for run in runs]
    terminal.table(list(columns), list(zip(*columns.values(), strict=True)))
    if explanation := explain_many(backend, runs):
        terminal.note("\n", explanation)


def _trouble(status: RunStatus) -> str:
    if status.unserved:
        return "No worker has this workflow"
    if hold := next((hold for hold in status.holds if hold.blocks), None):
        return cut(f"At {place_of(hold)}: {reason_for(hold)}", 200)
    return f"Retrying: {status.cause}" if status.retrying else cut(str(status.error or status.cause or ""), 70)


@filtered
def counts(where: ListOptions, url: Url = None, as_json: AsJson = False) -> None:
    terminal = Terminal(as_json)
    with Backend(url).connect() as client:
        found = client.counts(**where)
    terminal.record({"workflows": found.by_workflow, "states": found.by_state, "total": found.total})
    _print_counts(terminal, found, _no_match(where))


def _print_counts(terminal: Terminal, found: Counts, if_none: str) -> None:
    if not found.total:
        return terminal.note(if_none)
    states = list(found.by_state)
    lines = [*found.by_workflow.items(), *([("(all)", found.by_state)] if len(found.by_workflow) > 1 else [])]
    rows = [[name, *(f"{own.get(state, 0):,}" for state in states), f"{sum(own.values()):,}"] for name, own in lines]
    return terminal.table(["WORKFLOW", *(state.upper() for state in states), "TOTAL"], rows)


def overview(
    workflow: Annotated[str | None, Option("--workflow", metavar="NAME", help="Only this workflow's runs.")] = None,
    url: Url = None,
    as_json: AsJson = False,
) -> None:
    terminal, backend = Terminal(as_json), Backend(url)
    with backend.connect() as client:
        found = client.overview(workflow)
    terminal.record(dataclasses.asdict(found))
    _print_counts(terminal, found.counts, _NO_MATCH if workflow else "There are no runs.")
    _print_endings(terminal, found)
    for each in found.workflows:
        if each.due_since is not None:
            waits = f"{count_of(each.due, 'run')} due, the oldest for {elapsed(found.at - each.due_since)}."
            remedy = f" Start one: {backend.command('worker')}" * backend.needs_a_worker
            terminal.line(f"{each.name}: {waits}", (f" No worker has this workflow.{remedy}" * each.unserved, "red"))
    if found.causes:
        _print_causes(terminal, backend, found)


def _print_endings(terminal: Terminal, found: Overview) -> None:
    if found.endings:
        sums = {state: sum(getattr(each, state) for each in found.endings) for state in State if state.finished}
        terminal.line("\nIn the last day: ", ", ".join(f"{runs:,} {state}" for state, runs in sums.items()), ".")


def _print_causes(terminal: Terminal, backend: Backend, found: Overview) -> None:
    rows: list[list[Part]] = [
        [
            f"{group.runs:,}",
            "retrying" if group.state is State.WAITING else styled(group.state),
            group.workflow,
            show_time(group.first_at),
            show_time(group.last_at),
            group.cause,
        ]
        for group in found.causes[:_CAUSES_SHOWN]
    ]
    terminal.line()
    terminal.table(["RUNS", "STATE", "WORKFLOW", "FIRST", "LAST", "CAUSE"], rows)
    if len(found.causes) > _CAUSES_SHOWN:
        terminal.note(f"These are the {_CAUSES_SHOWN} commonest causes. Pass --json for more.")
    first = found.causes[0]
    options = ("--workflow", first.workflow, "--state", first.state, "--cause", first.cause)
    terminal.note(f"\nTo list the first group: {backend.command('list', *options)}")
