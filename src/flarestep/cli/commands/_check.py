"""`flarestep check`."""

import textwrap
import time
from pathlib import Path
from typing import Annotated

from typer import Exit, Option

from flarestep.cli._app import import_from
from flarestep.cli._exits import ExitCode
from flarestep.cli._options import AsJson
from flarestep.cli._terminal import Terminal, count_of
from flarestep.cli.project._finding import Finding
from flarestep.cli.project._findings import Worker
from flarestep.cli.project._import_probe import stand_ins
from flarestep.cli.project._start_up import check_import
from flarestep.cli.project._wrangler import read_config
from flarestep.core.values._errors import InvalidInputError

_STYLES = {"error": "bold red", "warning": "bold yellow", "note": "bold"}


def check(
    place: Annotated[Path, Option("--config", metavar="PATH", help="The wrangler file, or its folder.")] = Path(),
    environment: Annotated[str | None, Option("--env", metavar="NAME", help="A wrangler environment.")] = None,
    as_json: AsJson = False,
) -> None:
    """It imports the main module, prints what to add, and exits with 1 if anything would not work."""
    terminal, config = Terminal(as_json), read_config(place, environment)
    main = config.path.parent / config.settings.main
    if main.suffix != ".py" or not main.is_file():
        raise InvalidInputError(f"{config.path} names {main} as main, and that is no Python file. Correct the path.")
    with stand_ins():
        began = time.thread_time()
        module = import_from(main.stem, [main.parent.absolute()], "Rename the main module.")
        slowness = check_import(main, time.thread_time() - began)
        found = [*Worker(config, module).findings(), *slowness]
    findings = sorted(dict.fromkeys(found), key=lambda finding: list(_STYLES).index(finding.level))
    for finding in findings:
        _print_finding(terminal, finding)
    errors, warnings = (sum(finding.level == level for finding in findings) for level in ("error", "warning"))
    terminal.record({"ok": not errors, "config": str(config.path), "findings": [each._asdict() for each in findings]})
    terminal.line(
        (f"{config.path} {'does not match' if errors else 'matches'} {main}: ", "red" if errors else "green"),
        f"{count_of(errors, 'error')}, {count_of(warnings, 'warning')}.",
    )
    raise Exit(ExitCode.FAILED if errors else ExitCode.OK)


def _print_finding(terminal: Terminal, finding: Finding) -> None:
    terminal.line((f"{finding.level}: ", _STYLES[finding.level]), finding.message)
    if finding.fix:
        terminal.line((textwrap.indent(finding.fix, "    "), "cyan"))
    terminal.line()
