"""`flarestep dispatch`."""

from typing import Annotated, Any

from typer import Exit, Option

from flarestep.cli._app import find_registry
from flarestep.cli._backend import Backend
from flarestep.cli._inputs import read_value
from flarestep.cli._options import App, AsJson, Payload, Timeout, Url, WorkflowName
from flarestep.cli._terminal import Terminal
from flarestep.cli.commands._bulk import Bulk
from flarestep.cli.commands._inspect import read_timeout, wait_and_report
from flarestep.client._async_client import DispatchOptions, Target
from flarestep.client._sync import Client
from flarestep.core.values._errors import InvalidInputError, SendError
from flarestep.core.values._tags import read_tags


def dispatch(
    workflow: WorkflowName,
    payload: Payload = None,
    run_id: Annotated[str | None, Option("--id", metavar="ID", help="The run's id. A repeat starts nothing.")] = None,
    key: Annotated[str | None, Option("--key", metavar="TEXT", help="An idempotency key, in place of an id.")] = None,
    wait: Annotated[bool, Option("--wait", help="Wait for the run to end and print its result.")] = False,
    timeout: Timeout = None,
    lines: Annotated[
        str | None, Option("--lines", metavar="FILE", help="A run for each line of a JSON Lines file, or of -.")
    ] = None,
    key_field: Annotated[
        str | None, Option("--key-field", metavar="FIELD", help="With --lines: the field that holds each run's key.")
    ] = None,
    batch: Annotated[
        str | None, Option("--batch", metavar="NAME", help="With --lines: a new name runs the same lines anew.")
    ] = None,
    skip_bad: Annotated[bool, Option("--skip-bad", help="With --lines: start the good lines anyway.")] = False,
    delay: Annotated[str | None, Option("--delay", metavar="DURATION", help="Start after this long.")] = None,
    at: Annotated[str | None, Option("--at", metavar="TIME", help="Start at this ISO time, with its offset.")] = None,
    priority: Annotated[int | None, Option("--priority", metavar="N", help="Higher goes first. Default 0.")] = None,
    group: Annotated[str | None, Option("--group", metavar="NAME", help="Groups take turns, as tenants might.")] = None,
    metadata: Annotated[str | None, Option("--metadata", metavar="JSON", help="An object to keep with a run.")] = None,
    tags: Annotated[
        list[str] | None, Option("--tag", metavar="NAME=VALUE", help="To find the run by. It can be repeated.")
    ] = None,
    no_check: Annotated[bool, Option("--no-check", help="Do not check the name and payload against the app.")] = False,
    app: App = None,
    url: Url = None,
    as_json: AsJson = False,
) -> None:
    """A file is checked whole before any run starts. Running the same command again starts only what is missing."""
    if lines is None:
        _refuse({"--key-field": key_field, "--batch": batch, "--skip-bad": skip_bad}, "applies only with --lines")
    else:
        single = {"PAYLOAD": payload, "--id": run_id, "--key": key, "--wait": wait, "--timeout": timeout}
        _refuse(single, "is for one run, and --lines starts many")
    terminal, backend = Terminal(as_json), Backend(url)
    registry = None if no_check else find_registry(app)
    target: Target = workflow if registry is None else registry[workflow]
    options = DispatchOptions(
        delay=delay,
        at=at,
        priority=priority,
        group=group,
        metadata=read_value(metadata, "metadata"),
        tags=read_tags(tags or []),
    )
    if lines is not None:
        bulk = Bulk(terminal, target, options, key_field=key_field, batch=batch)
        raise Exit(bulk.run(backend.lasting(), lines, skip_bad=skip_bad))
    seconds, value = read_timeout(timeout), read_value(payload, "payload")
    with Client(backend.lasting()) as client:
        run = client.dispatch(target, value, **options | DispatchOptions(id=run_id, idempotency_key=key))
        if run.created:
            terminal.note(f"Dispatched {workflow}. To follow it: {backend.command('show', workflow, run.id)}")
        else:
            terminal.note("That run exists already and keeps its first payload. Nothing new was started.")
        waits = wait or timeout is not None
        terminal.record({"workflow": workflow, "id": run.id, "created": run.created}, aside=waits)
        if not waits:
            return terminal.line(run.id)
        if run.created and backend.needs_a_worker:
            terminal.note(f"Waiting for a worker to execute it: {backend.command('worker')}")
        try:
            raise Exit(wait_and_report(terminal, backend, client.get(workflow, run.id), seconds))
        except SendError as error:  # running this command again could start a second run
            error.args = (f"{error} The run exists. Wait for it with: {backend.command('result', workflow, run.id)}",)
            raise


def _refuse(given: dict[str, Any], reason: str) -> None:
    for name, value in given.items():
        if value not in (None, False):
            raise InvalidInputError(f"{name} {reason}. Leave it out.")
