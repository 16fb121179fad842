"""The commands that execute runs in this process: `run`, `worker`, `tick` and `serve`."""

import asyncio
import os
import secrets
import signal
import sys
import uuid
from contextlib import redirect_stdout, suppress
from importlib.util import find_spec
from typing import Annotated, Any

from typer import Exit, Option

from flarestep.cli import _options as options
from flarestep.cli._app import find_registry, load_object, load_registry
from flarestep.cli._backend import Backend
from flarestep.cli._inputs import read_value
from flarestep.cli._terminal import Terminal, count_of
from flarestep.cli._views import report_outcome
from flarestep.client._async_client import AsyncClient
from flarestep.core.model._status import RunFailedError, RunStatus, StepBlockedError
from flarestep.core.values._errors import InvalidInputError, NotFoundError
from flarestep.core.values._names import check_id
from flarestep.runtime._runtime import Runtime
from flarestep.runtime.process._threads import run_process


def runtime_options(
    concurrency: int | None, lease: str | None, retention: str | None, dead_letters: str | None, blobs: str | None
) -> dict[str, Any]:
    """Those that were given. The defaults are `Runtime`'s own."""
    named = {"concurrency": concurrency, "lease": lease, "retention": retention, "dead_letter_retention": dead_letters}
    return {name: value for name, value in (named | {"blobs": blobs}).items() if value is not None}


def env_option(env: str | None) -> dict[str, Any]:
    return {} if env is None else {"env": load_object(env, "--env")}


def run(
    workflow: options.WorkflowName,
    payload: options.Payload = None,
    run_id: Annotated[str | None, Option("--id", metavar="ID", help="The same id again resumes the run.")] = None,
    no_wait: Annotated[bool, Option("--no-wait", help="Exit with 7 once the run has to sleep or wait.")] = False,
    blobs: options.Blobs = None,
    env: options.Env = None,
    verbose: options.Verbose = False,
    app: options.App = None,
    url: options.Url = None,
    as_json: options.AsJson = False,
) -> None:
    """It needs no worker, and executes the children that the run awaits too."""
    terminal, backend = Terminal(as_json), Backend(url)
    store, registry = backend.self_hosted("run"), load_registry(app)
    target, given = registry[workflow], read_value(payload, "payload")
    settings = env_option(env)
    identity = f"run-{uuid.uuid4().hex[:16]}" if run_id is None else check_id(run_id)

    async def execute() -> RunStatus:
        async with AsyncClient(store) as client:  # which also keeps a memory:// store alive
            handle = client.get(workflow, identity)
            try:
                envelope = (await handle.history()).envelope
                value = envelope.payload if envelope else given
                terminal.note((f"The run {identity} exists, and goes on with its first payload.", "dim"))
            except NotFoundError:
                target.write_payload(value := given)
                terminal.note((f"Running {workflow}. If it is cut short, resume it with --id {identity}", "dim"))
            terminal.record({"workflow": workflow, "id": identity}, aside=True)
            begin = target.advance if no_wait else target.run
            with suppress(RunFailedError, StepBlockedError):
                await begin(value, id=identity, store=store, registry=registry, blobs=blobs, **settings)
            return await handle.status()

    # What a step prints must not mix with the result.
    with terminal.showing_logs("debug" if verbose else "info"), redirect_stdout(sys.stderr):
        status = run_process(execute())
    raise Exit(report_outcome(terminal, backend, status))


def worker(
    concurrency: options.Concurrency = None,
    lease: options.Lease = None,
    retention: options.Retention = None,
    dead_letter_retention: options.DeadLetterRetention = None,
    blobs: options.Blobs = None,
    env: options.Env = None,
    metrics: options.Metrics = None,
    verbose: options.Verbose = False,
    app: options.App = None,
    url: options.Url = None,
    as_json: options.AsJson = False,
) -> None:
    """Ctrl-C or SIGTERM lets the steps under way finish. Any number of workers may share a store."""
    terminal, backend = Terminal(as_json), Backend(url)
    store, registry = backend.self_hosted("worker"), load_registry(app)
    settings = runtime_options(concurrency, lease, retention, dead_letter_retention, blobs) | env_option(env)

    async def work() -> None:
        loop = asyncio.get_running_loop()
        async with Runtime(registry, store, metrics=metrics, **settings) as runtime:

            def drain() -> None:
                terminal.note("Finishing the steps under way. Press Ctrl-C again to abandon them.")
                loop.remove_signal_handler(signal.SIGINT)
                runtime.stop()

            loop.add_signal_handler(signal.SIGINT, drain)
            terminal.record({"serving": registry.names, "url": str(backend)})
            terminal.note(f"Serving {count_of(len(registry), 'workflow')} on {backend}: {', '.join(registry.names)}")
            await runtime.serve()

    with terminal.showing_logs("debug" if verbose else "info"):
        run_process(work())


def tick(
    quiet: Annotated[bool, Option("--quiet", "-q", help="Print only warnings and errors, as cron likes it.")] = False,
    concurrency: options.Concurrency = None,
    lease: options.Lease = None,
    retention: options.Retention = None,
    dead_letter_retention: options.DeadLetterRetention = None,
    blobs: options.Blobs = None,
    env: options.Env = None,
    app: options.App = None,
    url: options.Url = None,
    as_json: options.AsJson = False,
) -> None:
    """Ticks may overlap. A run that sleeps goes on at the first tick after it is due."""
    terminal, backend = Terminal(as_json), Backend(url)
    backend.self_hosted("tick")
    store, registry = backend.lasting(), load_registry(app)
    settings = runtime_options(concurrency, lease, retention, dead_letter_retention, blobs) | env_option(env)

    async def work() -> tuple[list[dict[str, str]], int]:
        async with Runtime(registry, store, **settings) as runtime:
            fired = [{"workflow": each.workflow, "id": each.id} for each in await runtime.tick()]
            return fired, await runtime.process_ready()

    with terminal.showing_logs("warning" if quiet else "info"):
        fired, executed = run_process(work())
    if not quiet:
        terminal.record({"scheduled": fired, "executed": executed})
        terminal.line(f"Schedules started {count_of(len(fired), 'run')}. Executed {count_of(executed, 'run')}.")


def serve(
    host: Annotated[str, Option("--host", metavar="ADDRESS", help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, Option("--port", metavar="PORT", min=1, max=65535, help="The port to listen on.")] = 8000,
    work: Annotated[bool, Option("--work", help="Also execute runs and fire schedules, as `worker` does.")] = False,
    concurrency: options.Concurrency = None,
    lease: options.Lease = None,
    retention: options.Retention = None,
    dead_letter_retention: options.DeadLetterRetention = None,
    blobs: options.Blobs = None,
    env: options.Env = None,
    metrics: options.Metrics = None,
    verbose: options.Verbose = False,
    app: options.App = None,
    url: options.Url = None,
    as_json: options.AsJson = False,
) -> None:
    """The token is FLARESTEP_TOKEN, of 16 characters or more. Without it, one is made and shown once."""
    if missing := [name for name in ("starlette", "uvicorn", "jinja2") if find_spec(name) is None]:
        raise InvalidInputError(f"Serving needs {', '.join(missing)}. Install flarestep with its `server` extra.")
    from flarestep import web
    from flarestep.web._app import check_token

    terminal, backend = Terminal(as_json), Backend(url)
    store = backend.self_hosted("serve --work") if work else backend.lasting()
    registry = load_registry(app) if work else find_registry(app)
    settings = runtime_options(concurrency, lease, retention, dead_letter_retention, blobs) | env_option(env)
    if settings and not work:
        raise InvalidInputError(f"--{next(iter(settings)).replace('_', '-')} applies only with --work. Add that.")
    given = os.environ.get("FLARESTEP_TOKEN", "").strip()
    if not given and backend.scheme in ("http", "https"):
        raise InvalidInputError(f"{backend} answers only with its token. Set FLARESTEP_TOKEN to that.")
    token = check_token(given or secrets.token_urlsafe(24))
    address = f"http://{f'[{host}]' if ':' in host else host}:{port}"
    terminal.record({"address": address, "url": str(backend), "token": None if given else token})
    terminal.line(f"Serving {backend} at {address}")
    if not given:
        terminal.line("Token: ", (token, "bold"), "\nIt is shown only now. Set FLARESTEP_TOKEN to keep one.")
    with terminal.showing_logs("debug" if verbose else "info"):
        web.serve(store, token=token, registry=registry, host=host, port=port, work=work, metrics=metrics, **settings)
