"""`flarestep show` and `result`."""

import dataclasses
from contextlib import suppress
from typing import Annotated, Any

from typer import Exit, Option

from flarestep.cli._backend import Backend
from flarestep.cli._options import AsJson, RunId, Timeout, Url, WorkflowName
from flarestep.cli._terminal import Terminal
from flarestep.cli._views import history_record, print_run, report_outcome, status_record
from flarestep.cli.commands._finding import list_runs as list_runs
from flarestep.client._sync import Run
from flarestep.core.model._status import RunFailedError, StepBlockedError
from flarestep.core.values._durations import to_millis


def show_run(
    workflow: WorkflowName,
    run_id: RunId,
    full: Annotated[bool, Option("--full", help="Print every step, whole values and tracebacks.")] = False,
    url: Url = None,
    as_json: AsJson = False,
) -> None:
    terminal, backend = Terminal(as_json), Backend(url)
    with backend.connect() as client:
        run = client.get(workflow, run_id)
        status, history = run.status(), run.history()
    if history.envelope:  # a run can be reached by its instance id under any workflow's name
        status = dataclasses.replace(status, workflow=history.envelope.name)
    terminal.record(status_record(backend, status) | history_record(history, status))
    print_run(terminal, backend, status, history, full=full)


def result(
    workflow: WorkflowName, run_id: RunId, timeout: Timeout = None, url: Url = None, as_json: AsJson = False
) -> None:
    """Exits with 0 if the run completed, 1 if it failed or was cancelled, 6 if it is blocked and 7 on a timeout."""
    backend, seconds = Backend(url), read_timeout(timeout)
    with backend.connect() as client:
        run = client.get(workflow, run_id)
        run.status()  # waiting sits an outage out, and would sit out a mistyped URL too
        raise Exit(wait_and_report(Terminal(as_json), backend, run, seconds))


def read_timeout(timeout: str | None) -> float | None:
    return None if timeout is None else to_millis(timeout, "timeout") / 1000


def wait_and_report(terminal: Terminal, backend: Backend, run: Run[Any], seconds: float | None) -> int:
    try:
        with suppress(TimeoutError):
            run.result(seconds)
    except (RunFailedError, StepBlockedError) as error:
        return report_outcome(terminal, backend, error.status)
    return report_outcome(terminal, backend, run.status())
