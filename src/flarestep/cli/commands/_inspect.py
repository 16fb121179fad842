"""`flarestep show` and `result`."""

from contextlib import suppress
from typing import Annotated, Any

from typer import Exit, Option

from flarestep.cli._backend import Backend
from flarestep.cli._options import AsJson, RunId, Timeout, Url, WorkflowName
from flarestep.cli._run_view import calls_record, print_run
from flarestep.cli._terminal import Terminal
from flarestep.cli._views import history_record, report_outcome, status_record
from flarestep.client._sync import Run
from flarestep.client.views._run import RunView
from flarestep.core.model._status import RunFailedError, StepBlockedError
from flarestep.core.values._durations import from_epoch_millis, to_millis, wall_clock
from flarestep.core.values._errors import WorkflowError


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
        view = RunView(run.status(), run.history(), from_epoch_millis(wall_clock()))
        children = {}
        for child in view.children_to_ask([]):
            with suppress(WorkflowError):  # it then keeps the state that its parent last saw
                children[child] = client.get(*child).status()
    view.learn(children)
    terminal.record(
        status_record(backend, view.status) | history_record(view.history, view.status) | calls_record(view)
    )
    print_run(terminal, backend, view, full=full)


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
