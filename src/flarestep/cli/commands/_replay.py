"""`flarestep replay`."""

import asyncio
import sys
from collections.abc import Callable, Sequence
from contextlib import ExitStack, redirect_stdout
from http import HTTPStatus
from typing import Annotated, Any, get_args

from typer import Exit, Option

from flarestep.cli._backend import Backend
from flarestep.cli._exits import ExitCode
from flarestep.cli._inputs import read_file
from flarestep.cli._options import App, AsJson, Blobs, Url
from flarestep.cli._terminal import Terminal, count_of
from flarestep.cli.commands._checking import Checked, Job, check_backend, check_file
from flarestep.client._async_client import AsyncClient
from flarestep.core.model._envelope import RunAddress
from flarestep.core.model._status import State
from flarestep.core.values._errors import InvalidInputError, SendError, show, unsupported
from flarestep.core.values._names import check_text
from flarestep.histories._fetching import LIVE, find_runs
from flarestep.histories._report import Cause, Report
from flarestep.histories._snapshots import saving
from flarestep.histories._verdicts import Outcome

_UNLISTED = (
    "A Worker does not list a run that has slept since before its index was deployed. "
    "To check those too, use a cloudflare:// URL."
)


def replay(
    workflows: Annotated[
        list[str] | None, Option("--workflow", metavar="NAME", help="Only this workflow's runs. It can be repeated.")
    ] = None,
    ids: Annotated[
        list[str] | None,
        Option("--id", metavar="ID", help="Only this run, or those in @FILE, one on each line. It can be repeated."),
    ] = None,
    state: Annotated[
        str | None, Option("--state", metavar="STATE", help="The runs in this state, instead of all that are live.")
    ] = None,
    save: Annotated[
        str | None, Option("--save", metavar="FILE", help="Also save the histories. They hold your users' data.")
    ] = None,
    source: Annotated[
        str | None, Option("--from", metavar="FILE", help="Check saved histories, instead of a backend's.")
    ] = None,
    env: Annotated[
        str | None, Option("--env", metavar="MODULE:NAME", help="An object to be ctx.env, if the code decides on it.")
    ] = None,
    blobs: Blobs = None,
    url: Url = None,
    app: App = None,
    as_json: AsJson = False,
) -> None:
    """It executes no step and changes no run. Exits with 1 if a run would block or could not be checked."""
    terminal, report, met = Terminal(as_json), Report(), set[str]()
    if state is not None and (source is not None or ids):
        raise InvalidInputError("--state picks among the runs that a backend lists. Leave it out with --from or --id.")
    job = Job(app, env, blobs, list(dict.fromkeys(workflows or ())), _read_ids(ids) if ids else None, save is not None)
    with ExitStack() as stack:
        stack.enter_context(redirect_stdout(sys.stderr))  # whatever the app prints
        registry, _ = job.load()
        keep = len if save is None else stack.enter_context(saving(save)).write
        progress = stack.enter_context(terminal.progress())
        task = progress.add_task("Listing" if source is None else "Checking", total=None)

        def deliver(checked: Checked | None) -> None:
            progress.advance(task)
            if checked is not None:
                keep(checked.line)
                report.add(checked.verdict)
                met.add(checked.verdict.run.workflow)

        if source is not None:
            asyncio.run(check_file(job, source, deliver))
        else:
            backend = Backend(url)
            runs = asyncio.run(_find(job, backend, state, lambda found: progress.update(task, completed=found)))
            if job.ids is None and backend.scheme in ("http", "https"):
                terminal.note(_UNLISTED)
            progress.reset(task, description="Checking", total=len(runs))
            check_backend(job, backend, runs, deliver)
        for name in set(job.workflows) - met:
            registry[name]  # raises, since a mistyped name must not pass for a workflow with no runs
    _print(terminal, report)
    if save is not None:
        terminal.note(f"Saved {count_of(report.counts.total(), 'run')} in {save}, with their payloads and results.")
    raise Exit(ExitCode.FAILED if report.causes else ExitCode.OK)


def _read_ids(given: list[str]) -> list[str]:
    ids = (word for each in given for word in (read_file(each[1:]).split() if each.startswith("@") else [each]))
    return [check_text(each, "run id", 271) for each in dict.fromkeys(ids)]


async def _find(job: Job, backend: Backend, state: str | None, on_page: Callable[[int], object]) -> list[RunAddress]:
    if job.ids is not None:
        if len(job.workflows) != 1:
            raise InvalidInputError("An id names a run of one workflow. Pass --workflow once, with its name.")
        return [RunAddress(job.workflows[0], run_id) for run_id in job.ids]
    if state is not None and State.read(state) is State.UNKNOWN:
        raise InvalidInputError(f"The state {show(state)} is unknown. Use one of {', '.join(list(State)[:-1])}.")
    names: Sequence[str | None] = job.workflows or [None]
    states = LIVE if state is None else (State.read(state),)
    try:
        async with AsyncClient(backend.existing()) as client:
            return list({run: None for name in names for run in await find_runs(client, name, states, on_page)})
    except SendError as error:
        if error.status_code != HTTPStatus.NOT_IMPLEMENTED:
            raise
    raise unsupported(
        "This Worker keeps no index, so it cannot list its runs. Pass --url cloudflare://ACCOUNT/WORKFLOW, which can, "
        "or name the runs with --workflow NAME and --id ID or --id @FILE."
    )


def _print(terminal: Terminal, report: Report) -> None:
    for cause in report.causes:
        terminal.record(_record(cause))
    terminal.record({"runs": report.counts.total()} | {each: report.counts[each] for each in get_args(Outcome)})
    for heading, details in report.paragraphs():
        terminal.line((heading, "bold red"))
        for detail in details:
            terminal.line("  ", detail.replace("\n", "\n  "))
        terminal.line()
    terminal.line(report.summary if report.counts else "No runs match.")


def _record(cause: Cause) -> dict[str, Any]:
    run, outcome, reason, remedy, hold = cause.example
    return {
        "outcome": outcome,
        "workflow": run.workflow,
        "step": hold and hold.step,
        "state": hold and hold.state,
        "reason": reason,
        "remedy": remedy,
        "traceback": (hold and hold.traceback) or None,
        "ids": cause.ids,
    }
