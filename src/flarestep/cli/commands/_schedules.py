"""`flarestep cron`."""

import asyncio
import re
import sys
from pathlib import Path
from typing import Annotated, Any

from typer import Option, Typer

from flarestep.cli import _options as options
from flarestep.cli._app import DEFAULT_APP, load_registry
from flarestep.cli._backend import Backend
from flarestep.cli._secrets import mask_url
from flarestep.cli._terminal import Part, Terminal
from flarestep.cli.commands._hosting import env_option, runtime_options
from flarestep.cli.project._wrangler import write_settings
from flarestep.cloudflare.triggers._triggers import cron_triggers
from flarestep.core.values._durations import from_epoch_millis, to_epoch_millis, wall_clock
from flarestep.core.values._errors import InvalidInputError, NotFoundError
from flarestep.core.values._names import digest
from flarestep.runtime._runtime import Runtime
from flarestep.runtime.scheduling import _os_scheduler as scheduler

commands = Typer(rich_markup_mode=None)

_USER_UNITS = "~/.config/systemd/user"

Systemd = Annotated[bool, Option("--systemd", help="A systemd timer, in place of a crontab entry.")]
UnitFolder = Annotated[
    Path | None, Option("--unit-folder", metavar="FOLDER", help=f"Where the units go, by default {_USER_UNITS}.")
]
Title = Annotated[str | None, Option("--title", metavar="NAME", help="The entry's name, by default from this folder.")]


@commands.command("list")
def list_times(
    count: Annotated[int, Option("--count", metavar="N", min=1, max=1000, help="Times for each schedule.")] = 3,
    after: Annotated[str | None, Option("--after", metavar="TIME", help="From this ISO time, not from now.")] = None,
    app: options.App = None,
    as_json: options.AsJson = False,
) -> None:
    """List each schedule's next fire times. This is the default."""
    terminal, start = Terminal(as_json), wall_clock() if after is None else to_epoch_millis(after)
    rows: list[list[Part]] = []
    for workflow in load_registry(app):
        for cron in workflow.crons:
            instant = start
            times = [from_epoch_millis(instant := cron.next_after(instant)) for _ in range(count)]
            about = {"workflow": workflow.name, "name": cron.name, "schedule": cron.schedule, "timezone": cron.timezone}
            terminal.record(about | {"missed": cron.missed, "next": times})
            for position, time in enumerate(times):
                local = f"{time.astimezone(cron.timetable.zone):%a %Y-%m-%d %H:%M %z}"
                rows.append([*("" if position else text for text in about.values()), local])
    if rows:
        terminal.table(["WORKFLOW", "NAME", "SCHEDULE", "ZONE", "NEXT"], rows)
    else:
        terminal.note('No workflow has a schedule. Add cron=Cron("0 9 * * *", name="daily") to one.')


@commands.command()
def triggers(
    limit: Annotated[int, Option("--limit", metavar="N", min=1, help="The most triggers to use.")] = 5,
    jsonc: Annotated[bool, Option("--jsonc", help="For wrangler.jsonc, not wrangler.toml.")] = False,
    app: options.App = None,
    as_json: options.AsJson = False,
) -> None:
    """Print the Cloudflare triggers that cover the schedules."""
    terminal, crons = Terminal(as_json), [cron for workflow in load_registry(app) for cron in workflow.crons]
    settings = {"crons": cron_triggers(crons, limit=limit)}
    terminal.record(settings)
    terminal.line(write_settings({"triggers": settings}, as_toml=not jsonc))


@commands.command()
def install(
    systemd: Systemd = False,
    unit_folder: UnitFolder = None,
    title: Title = None,
    dry_run: Annotated[bool, Option("--dry-run", help="Print the entry and install nothing.")] = False,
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
    """Have cron or systemd run `flarestep tick` every minute."""
    terminal, title, here = Terminal(as_json), title or _default_title(), Path.cwd()
    command = _tick_command(
        Backend(url), app, env, runtime_options(concurrency, lease, retention, dead_letter_retention, blobs)
    )
    if systemd or unit_folder:
        texts = scheduler.systemd_units(title, command, here)
    else:
        texts = {"crontab": scheduler.crontab_block(title, command, here)}
    if dry_run:
        terminal.line("\n".join(text if name == "crontab" else f"# {name}\n{text}" for name, text in texts.items()))
    elif "crontab" in texts:
        scheduler.install_crontab(title, command, here)
        terminal.line(f"Installed in your crontab:\n{texts['crontab']}")
    else:
        service, timer = scheduler.install_systemd(unit_folder or _USER_UNITS, title, command, here)
        systemctl = "systemctl --user" if timer.parent.name == "user" else "systemctl"
        terminal.line(f"Wrote {service}\nWrote {timer}\nTo start the timer:")
        terminal.line(f"  {systemctl} daemon-reload && {systemctl} enable --now {timer.name}")
    terminal.record({"title": title, "installed": not dry_run, "entries": texts})


@commands.command()
def uninstall(
    systemd: Systemd = False, unit_folder: UnitFolder = None, title: Title = None, as_json: options.AsJson = False
) -> None:
    """Remove what `cron install` wrote."""
    terminal, title = Terminal(as_json), title or _default_title()
    if is_systemd := systemd or unit_folder is not None:
        removed = [str(path) for path in scheduler.uninstall_systemd(unit_folder or _USER_UNITS, title)]
    else:
        removed = ["the crontab entry"] if scheduler.uninstall_crontab(title) else []
    if not removed:
        raise NotFoundError(
            f'No {"systemd timer" if is_systemd else "crontab entry"} is titled "{title}". '
            "Run this in the folder, and with the options, that it was installed with."
        )
    terminal.record({"title": title, "removed": removed})
    terminal.line("\n".join(f"Removed {each}" for each in removed))
    if is_systemd:
        terminal.line(
            f"A timer that is running goes on until you stop it: systemctl [--user] stop flarestep-{title}.timer"
        )


def _default_title() -> str:
    # With the whole path in it, two projects whose folders share a name do not replace each other's entries.
    here = Path.cwd()
    return f"{re.sub(r'[^A-Za-z0-9]+', '-', here.name).strip('-')[:40] or 'app'}-{digest(ascii(str(here)))[:6]}"


def _tick_command(backend: Backend, app: str | None, env: str | None, settings: dict[str, Any]) -> list[str]:
    backend.self_hosted("cron install")
    if mask_url(backend.given) != backend.given:
        raise InvalidInputError(
            "The URL holds a password, which every user of this machine could read in the list of processes. "
            "Put the URL in a file that only you can read, and pass --url @FILE."
        )

    async def try_settings() -> None:
        await Runtime(load_registry(app), backend.lasting(), **settings, **env_option(env)).aclose()

    asyncio.run(try_settings())  # a mistake should show now, and not every minute in cron's mail
    named = {"app": app or DEFAULT_APP, "url": backend.given, **settings, **({"env": env} if env else {})}
    flags = [word for name, value in named.items() for word in (f"--{name.replace('_', '-')}", str(value))]
    return [sys.executable, "-m", "flarestep", "tick", "--quiet", *flags]
