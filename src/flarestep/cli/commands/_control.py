"""The commands that act on one run. Some also act on all that a filter picks."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Annotated, Any

from typer import Argument, Option

from flarestep.cli._app import find_registry
from flarestep.cli._backend import Backend
from flarestep.cli._filters import filtered
from flarestep.cli._inputs import read_value
from flarestep.cli._many import DryRun, Many, OneId, OneWorkflow, Yes, conditions_of
from flarestep.cli._options import VALUE_FORMS, App, AsJson, Payload, RunId, Url, WorkflowName
from flarestep.cli._terminal import Terminal
from flarestep.client._finding import ListOptions
from flarestep.client._sync import Client, Run
from flarestep.client.views._wording import RESUMPTIONS, no_worker_for, resumption_of
from flarestep.core.model._answers import Answer, Done, Keep, NotDone
from flarestep.core.values._errors import InvalidInputError

_ACKNOWLEDGEMENTS = {
    "send": "Sent the event to {run}.",
    "cancel": "Cancelled {run}. Any undos may still be running.",
    "pause": "Paused {run}. Steps under way will finish first.",
    "restart": "Restarted {run}.",
    "retry": "Queued {run} to go on from its failure.",
    "resolve": "Sent the answer to {run}. A result that does not fit the step's type leaves it blocked.",
}


@contextmanager
def _acting(action: str, workflow: str, run_id: str, url: str | None, as_json: bool) -> Iterator[Run[Any]]:
    with Backend(url).connect() as client:
        yield client.get(workflow, run_id)
    terminal = Terminal(as_json)
    terminal.record({"workflow": workflow, "id": run_id, "action": action})
    terminal.line(_ACKNOWLEDGEMENTS[action].format(run=f'run "{run_id}" of "{workflow}"'))


def send(
    workflow: WorkflowName,
    run_id: RunId,
    event_type: Annotated[str, Argument(metavar="TYPE", help="The type that the run waits for.")],
    payload: Payload = None,
    event_id: Annotated[str | None, Option("--event-id", metavar="ID", help="A run takes each id once.")] = None,
    or_start: Annotated[
        str | None, Option("--or-start", metavar="PAYLOAD", help="If no run is live, start one with this payload.")
    ] = None,
    app: App = None,
    url: Url = None,
    as_json: AsJson = False,
) -> None:
    """An early event is kept until the run waits for it."""
    if or_start is not None:
        registry, terminal = find_registry(app), Terminal(as_json)
        target: Any = workflow if registry is None else registry[workflow]
        first, event = read_value(or_start, "payload"), read_value(payload, "event's payload")
        with Client(Backend(url).lasting()) as client:
            created = client.send_or_start(target, first, event_type, event, id=run_id, event_id=event_id).created
        terminal.record({"workflow": workflow, "id": run_id, "action": "send", "created": created})
        terminal.line(f'{"Started" if created else "Found"} run "{run_id}" of "{workflow}", and sent it the event.')
        return
    with _acting("send", workflow, run_id, url, as_json) as run:
        run.send_event(event_type, read_value(payload, "event's payload"), id=event_id)


@filtered
def cancel(
    where: ListOptions,
    name: OneWorkflow = None,
    run_id: OneId = None,
    yes: Yes = False,
    dry_run: DryRun = False,
    url: Url = None,
    as_json: AsJson = False,
) -> None:
    if conditions := conditions_of("cancel", where, name, run_id, dry_run=dry_run):
        Many(url, yes=yes, dry_run=dry_run, as_json=as_json).run(Client.cancel, **conditions)
    assert name is not None and run_id is not None
    with _acting("cancel", name, run_id, url, as_json) as run:
        run.cancel()


def pause(workflow: WorkflowName, run_id: RunId, url: Url = None, as_json: AsJson = False) -> None:
    with _acting("pause", workflow, run_id, url, as_json) as run:
        run.pause()


@filtered
def resume(
    where: ListOptions,
    name: OneWorkflow = None,
    run_id: OneId = None,
    yes: Yes = False,
    dry_run: DryRun = False,
    url: Url = None,
    as_json: AsJson = False,
) -> None:
    """A blocked run is replayed with the code that is deployed, and asks `recover` again about an effect in doubt."""
    if conditions := conditions_of("resume", where, name, run_id, dry_run=dry_run):
        Many(url, yes=yes, dry_run=dry_run, as_json=as_json).run(Client.resume, **conditions)
    assert name is not None and run_id is not None
    _resume_one(name, run_id, Backend(url), Terminal(as_json))


def _resume_one(workflow: str, run_id: str, backend: Backend, terminal: Terminal) -> None:
    with backend.connect() as client:
        before = (run := client.get(workflow, run_id)).status()
        run.resume()
    effect = resumption_of(before)
    terminal.record({"workflow": workflow, "id": run_id, "action": "resume", "was": before.state, "effect": effect})
    terminal.line(f'Run "{run_id}" of "{workflow}": {RESUMPTIONS[effect]}')
    if effect == "looking":
        terminal.line(f"For the outcome: {backend.command('show', workflow, run_id)}")
    if before.unserved:
        terminal.line(no_worker_for(before))


def restart(
    workflow: WorkflowName,
    run_id: RunId,
    repeat_effects: Annotated[bool, Option("--repeat-effects", help="Even if a side effect would repeat.")] = False,
    url: Url = None,
    as_json: AsJson = False,
) -> None:
    with _acting("restart", workflow, run_id, url, as_json) as run:
        run.restart(repeat_effects=repeat_effects)


@filtered
def retry(
    where: ListOptions,
    name: OneWorkflow = None,
    run_id: OneId = None,
    yes: Yes = False,
    dry_run: DryRun = False,
    url: Url = None,
    as_json: AsJson = False,
) -> None:
    """The steps that succeeded are kept."""
    if conditions := conditions_of("retry", where, name, run_id, dry_run=dry_run):
        Many(url, yes=yes, dry_run=dry_run, as_json=as_json).run(Client.retry, **conditions)
    assert name is not None and run_id is not None
    with _acting("retry", name, run_id, url, as_json) as run:
        run.retry()


@filtered
def resolve(
    where: ListOptions,
    name: OneWorkflow = None,
    run_id: OneId = None,
    step: Annotated[str | None, Argument(metavar="STEP", help="The blocked step, as `show` names it.")] = None,
    step_of_many: Annotated[str | None, Option("--step", metavar="STEP", help="With a filter, the step.")] = None,
    checked_until: Annotated[
        str | None,
        Option("--checked-until", metavar="TIME", help="With a filter, up to when you have checked with the provider."),
    ] = None,
    done: Annotated[
        str | None, Option("--done", metavar="RESULT", help=f"It happened, with this result: {VALUE_FORMS}")
    ] = None,
    not_done: Annotated[bool, Option("--not-done", help="It did not happen, so let the step run.")] = False,
    keep: Annotated[bool, Option("--keep", help="What is stored stands, though the code has changed.")] = False,
    attempt: Annotated[
        int | None,
        Option("--attempt", metavar="N", min=0, help="Answer only if this attempt is in doubt, or with 0 if none is."),
    ] = None,
    yes: Yes = False,
    dry_run: DryRun = False,
    url: Url = None,
    as_json: AsJson = False,
) -> None:
    """`show` lists the answers that a block takes. Any other is refused."""
    if (done is not None) + not_done + keep != 1:
        raise InvalidInputError("Give one answer: pass either --done RESULT or --not-done, or --keep.")
    answer: Answer = Keep() if keep else NotDone() if not_done else Done(read_value(done, "result"))
    if where.get("troubled_before") is not None:  # it may be relative, and a repeat would then reach further
        raise InvalidInputError("An answer needs a time that stays put. Pass --checked-until, not --troubled-until.")
    where["troubled_before"] = checked_until
    if conditions := conditions_of("resolve", where, name, run_id, step, dry_run=dry_run):
        if step_of_many is None:
            raise InvalidInputError("Say which blocked step the answer is for. Pass --step.")
        many = Many(url, yes=yes, dry_run=dry_run, as_json=as_json)
        many.run(Client.resolve, step_of_many, answer, attempt=attempt, **conditions)
    assert name is not None and run_id is not None and step is not None
    if step_of_many is not None:
        raise InvalidInputError("--step goes with a filter. For one run, the step follows the id.")
    with _acting("resolve", name, run_id, url, as_json) as run:
        run.resolve(step, answer, attempt=attempt)
