"""An action on the runs that a filter picks, as the command shows it: the count, a question, progress and a report."""

import dataclasses
import sys
from collections.abc import Callable
from typing import Annotated, Any, NoReturn

from typer import Argument, Exit, Option

from flarestep.cli._backend import Backend
from flarestep.cli._exits import ExitCode, describe
from flarestep.cli._terminal import Terminal, count_of
from flarestep.client._finding import ListOptions
from flarestep.client.bulk._action import BulkAction
from flarestep.core.values._errors import InvalidInputError

OneWorkflow = Annotated[str | None, Argument(metavar="WORKFLOW", help="The workflow's name, for one run.")]
OneId = Annotated[str | None, Argument(metavar="ID", help="The run's id. For many runs, pass a filter instead.")]
Yes = Annotated[bool, Option("--yes", "-y", help="With a filter, go ahead without asking.")]
DryRun = Annotated[bool, Option("--dry-run", help="With a filter, list the runs and change nothing.")]

_WORDS = {
    "retry": ("Retry", "Retrying", "Retried"),
    "cancel": ("Cancel and undo", "Cancelling", "Cancelled"),
    "resume": ("Resume", "Resuming", "Resumed"),
    "resolve": ("Answer", "Answering", "Answered"),
}
_STYLES = {"skipped": "dim", "refused": "yellow", "failed": "red"}


def conditions_of(action: str, where: ListOptions, *run: str | None, dry_run: bool) -> dict[str, Any]:
    """Empty if the command is about one run. A missing id must never turn it into a command about them all."""
    given = {name: value for name, value in where.items() if value is not None and value is not False}
    usage = f"flarestep {action} WORKFLOW ID{' STEP' * (action == 'resolve')}"
    if given and any(part is not None for part in run):
        raise InvalidInputError(f"Name one run, as in `{usage}`, or pass a filter such as --workflow, but not both.")
    if not given and None in run:
        raise InvalidInputError(f"Name one run, as in `{usage}`, or pass a filter such as --workflow NAME.")
    if not given and dry_run:
        raise InvalidInputError("--dry-run applies only to a filter, so nothing was done. Leave it out.")
    return given


class Many:
    def __init__(self, url: str | None, *, yes: bool, dry_run: bool, as_json: bool) -> None:
        self._backend, self._terminal = Backend(url), Terminal(as_json)
        self._needs_asking, self._is_dry = not yes, dry_run
        self._progress = self._terminal.progress()
        self._begun: BulkAction | None = None
        self._reported = 0

    def run(self, method: Callable[..., BulkAction], *arguments: Any, **options: Any) -> NoReturn:
        """`method` is one of `Client`'s."""
        try:
            with self._backend.connect() as client:
                action = method(client, *arguments, confirm=self._confirm, on_progress=self._report, **options)
        finally:  # after Ctrl-C too
            if self._begun is not None:
                self._report(self._begun)
                self._progress.stop()
                self._summarize(self._begun)
        if not action.total:
            self._terminal.record(_summary(action))
            self._terminal.line(f"No run that can take a {action.name} matches the filter.")
        raise Exit(ExitCode.OK if self._is_dry else _exit_code(action, was_begun=self._begun is not None))

    def _confirm(self, action: BulkAction) -> bool:
        terminal, (verb, doing, _) = self._terminal, _WORDS[action.name]
        terminal.record({"action": action.name, "matched": action.total, "workflows": action.counts.by_workflow})
        groups = action.counts.by_workflow.items()
        rows = [[name, state.value, f"{runs:,}"] for name, states in groups for state, runs in states.items()]
        terminal.table(["WORKFLOW", "STATE", "RUNS"], rows)
        if self._is_dry:
            for run in action.runs:
                terminal.record({"workflow": run.workflow, "id": run.id, "state": run.state, "cause": run.cause})
                terminal.line(f"{run.workflow}  {run.id}  ", (run.cause or run.state.value, "dim"))
            return False
        if self._needs_asking and not self._ask(f"{verb} {count_of(action.total, 'run')}?"):
            terminal.line("Nothing was done.")
            return False
        self._begun = action
        self._progress.add_task(doing, total=action.total)
        self._progress.start()
        return True

    def _ask(self, question: str) -> bool:
        answer = ""
        if not self._terminal.as_json and sys.stdin is not None:
            self._terminal.err.print(f"{question} [y/N] ", end="", markup=False, highlight=False)
            answer = sys.stdin.readline()
        if not answer:
            raise InvalidInputError(f"{question} Nobody could be asked, so nothing was done. Pass --yes to go ahead.")
        return answer.strip().lower() in ("y", "yes")

    def _report(self, action: BulkAction) -> None:
        news, self._reported = action.outcomes[self._reported :], len(action.outcomes)
        for outcome in news:
            reason = describe(InvalidInputError(outcome.reason))
            self._terminal.record(dataclasses.asdict(outcome) | {"reason": reason or None})
            if outcome.verdict != "done":
                verdict = (f"{outcome.verdict.capitalize()} ", _STYLES[outcome.verdict])
                self._terminal.line(verdict, f"{outcome.workflow} {outcome.id}: {reason}")
        self._progress.update(self._progress.task_ids[0], completed=self._reported)

    def _summarize(self, action: BulkAction) -> None:
        summary = _summary(action)
        self._terminal.record(summary)
        others = {"skipped": "skipped", "refused": "refused", "failed": "not confirmed", "left": "not reached"}
        rest = "".join(f"; {summary[key]:,} {words}" for key, words in others.items() if summary[key])
        self._terminal.line(f"{_WORDS[action.name][2]} {summary['done']:,} of {count_of(action.total, 'run')}{rest}.")
        if summary["failed"] or summary["left"]:
            self._terminal.note("Run the same command again for the rest.")


def _summary(action: BulkAction) -> dict[str, Any]:
    verdicts = {verdict: action.count(verdict) for verdict in ("done", "skipped", "refused", "failed")}
    return {"action": action.name, "total": action.total, **verdicts, "left": action.left}


def _exit_code(action: BulkAction, *, was_begun: bool) -> ExitCode:
    if action.total and not was_begun:
        return ExitCode.FAILED
    if action.left or action.count("failed"):
        return ExitCode.UNREACHABLE
    return ExitCode.REFUSED if action.count("refused") else ExitCode.OK
