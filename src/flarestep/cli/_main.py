"""Finds the command that was asked for, and loads no other: the library takes longer to import than help should."""

import io
import sys
from collections.abc import Sequence
from contextlib import redirect_stderr
from importlib import import_module
from typing import Annotated, Any

import typer

from flarestep.cli._secrets import MaskedStream

_COMMANDS = {
    "init": ("_scaffold:init", "Create a Worker project with a workflow and a test."),
    "check": ("_check:check", "Compare a Worker's code with its wrangler configuration."),
    "replay": ("_replay:replay", "List the live runs that this code would block."),
    "run": ("_hosting:run", "Execute one run in this process and print its result."),
    "worker": ("_hosting:worker", "Execute runs and fire schedules until stopped."),
    "tick": ("_hosting:tick", "Fire due schedules, execute due runs and exit."),
    "serve": ("_hosting:serve", "Serve the dispatch endpoint and the inspector."),
    "migrate": ("_migrate:migrate", "Create or upgrade a Postgres store's tables."),
    "cron": ("_schedules:commands", "List fire times, print triggers, install a timer."),
    "keys": ("_keys:commands", "Make an encryption key, or see which are still needed."),
    "dispatch": ("_dispatch:dispatch", "Start a run, or one for each line of a file."),
    "list": ("_finding:list_runs", "List runs, newest first."),
    "counts": ("_finding:counts", "Count runs by workflow and state."),
    "overview": ("_finding:overview", "Show counts, the queue's age and the causes of trouble."),
    "show": ("_inspect:show_run", "Show a run and the timeline of its steps."),
    "watch": ("_watch:watch", "Print what a run publishes, until it ends."),
    "result": ("_inspect:result", "Wait for a run to end and print its result."),
    "send": ("_control:send", "Send an event to a run."),
    "cancel": ("_control:cancel", "Stop a run and undo its steps."),
    "pause": ("_control:pause", "Hold a run once its current steps have ended."),
    "resume": ("_control:resume", "Let a paused run go on, or a blocked one look again."),
    "restart": ("_control:restart", "Forget a run's steps and begin it again."),
    "retry": ("_control:retry", "Run a failed run on from its failure."),
    "resolve": ("_control:resolve", "Answer for a blocked step."),
}
_HELP = """Durable workflows on Cloudflare Workflows, SQLite, Postgres or Redis.

Options go after the command. Most commands need a backend, from --url or FLARESTEP_URL, and all take --json.
"""
_HELP_OPTIONS = ["-h", "--help"]


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command and return its exit code."""
    words = list(sys.argv[1:] if argv is None else argv) or ["--help"]
    if words[0] in ("cron", "keys") and (
        len(words) == 1 or (words[1].startswith("-") and words[1] not in _HELP_OPTIONS)
    ):
        words.insert(1, "list")
    if isinstance(sys.stdout, io.TextIOWrapper):  # a locale's own encoding cannot hold every result
        sys.stdout.reconfigure(encoding="utf-8", errors=sys.stdout.errors)
    with redirect_stderr(MaskedStream(sys.stderr)):
        try:
            chosen = next((word for word in words if not word.startswith("-")), None)
            typer.main.get_command(_application(chosen)).main(words, prog_name="flarestep")
        except SystemExit as ending:
            if isinstance(ending.code, str):
                raise
            return ending.code or 0
        except KeyboardInterrupt:
            return 130
        except Exception as error:
            from flarestep.cli._exits import report_error

            return report_error(error, as_json="--json" in words)
    return 0


def _application(chosen: str | None) -> typer.Typer:
    # Plain help is quick, and reads nothing in a usage error as markup.
    settings: dict[str, Any] = {"help_option_names": _HELP_OPTIONS, "max_content_width": 100}
    application = typer.Typer(help=_HELP, rich_markup_mode=None, add_completion=False, context_settings=settings)
    application.callback()(_top_options)
    for name, (place, summary) in _COMMANDS.items():
        module, _, attribute = place.partition(":")
        command = (
            getattr(import_module(f"flarestep.cli.commands.{module}"), attribute) if name == chosen else lambda: None
        )
        if isinstance(command, typer.Typer):
            application.add_typer(command, name=name, help=summary)
        else:
            application.command(name, help=f"{summary}\n\n{command.__doc__ or ''}", short_help=summary)(command)
    return application


def _print_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        typer.echo(f"flarestep {version('flarestep')}")
        raise typer.Exit


def _top_options(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    pass
