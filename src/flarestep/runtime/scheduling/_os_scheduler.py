"""The operating system's scheduler as the wake-up source: a crontab block, or a systemd service and timer.

Both run a command every minute and leave it to the command to find what is due. So the host's time zone does not
matter, sleeping runs wake too, and a changed schedule needs no new installation.
"""

import os
import re
import shlex
import shutil
import subprocess
from collections.abc import Sequence
from pathlib import Path
from typing import TypeAlias

from flarestep.core.values._errors import InvalidInputError, WorkflowError, show

StrPath: TypeAlias = str | os.PathLike[str]

_TITLE = re.compile(r"[A-Za-z0-9][A-Za-z0-9_.-]{0,63}")
_UNWRITABLE = re.compile(r"[\x00-\x1f\x7f\ud800-\udfff]")
_LONGEST_CRON_COMMAND = 990  # Vixie cron and its descendants hold 1,000 bytes
_NO_CRONTAB = re.compile(r"no crontab for|can't open .*No such file")  # the second is BusyBox's
_UNIT_HEADER = "# Written by flarestep, and replaced by the next installation.\n"


def crontab_block(title: str, command: Sequence[str], directory: StrPath) -> str:
    begin, end = _markers(title)
    words, folder = _resolve(command, directory)
    line = f"cd {_quote_for_cron(folder)} && exec {' '.join(map(_quote_for_cron, words))}"
    if (length := len(line.encode())) > _LONGEST_CRON_COMMAND:
        raise InvalidInputError(
            f"The command {show(line)} takes {length} bytes, and cron holds {_LONGEST_CRON_COMMAND}. "
            "Put it in a script and schedule that."
        )
    return f"{begin}\n* * * * * {line}\n{end}\n"


def install_crontab(title: str, command: Sequence[str], directory: StrPath) -> None:
    """Add the block to the current user's crontab, in place of an earlier one with this title."""
    _replace_block(title, crontab_block(title, command, directory))


def uninstall_crontab(title: str) -> bool:
    """Remove the block with this title, and say whether there was one."""
    return _replace_block(title, "")


def systemd_units(title: str, command: Sequence[str], directory: StrPath) -> dict[str, str]:
    """The text of the service and of the timer, by file name."""
    service_name, timer_name = _unit_names(title)
    words, folder = _resolve(command, directory)
    if re.search(r"""["'\\$]""", words[0]):
        raise InvalidInputError(
            f"The program {show(words[0])} has a quote, a backslash or '$' in its path, which systemd cannot run. "
            "Move it, or link to it from a plainer path."
        )
    # This setting takes no quotes. A last space would be dropped, and a last backslash would join the next line.
    folder = folder.replace("%", "%%") + ("/" if folder.endswith((" ", "\\")) else "")
    service = (
        f"[Unit]\nDescription=flarestep tick for {title}\n\n"
        f"[Service]\nType=oneshot\nWorkingDirectory={folder}\nExecStart={' '.join(map(_quote_for_systemd, words))}\n"
    )
    timer = (
        f"[Unit]\nDescription=flarestep tick for {title}, every minute\n\n"
        "[Timer]\nOnCalendar=*-*-* *:*:00 UTC\nAccuracySec=1s\n\n"
        "[Install]\nWantedBy=timers.target\n"
    )
    return {service_name: _UNIT_HEADER + service, timer_name: _UNIT_HEADER + timer}


def install_systemd(folder: StrPath, title: str, command: Sequence[str], directory: StrPath) -> list[Path]:
    """Write the service and the timer into `folder`, and return their paths. Enabling the timer is up to the caller."""
    units = systemd_units(title, command, directory)
    paths = _own_unit_paths(folder, title)
    for path in paths:
        path.parent.mkdir(parents=True, exist_ok=True)
        draft = path.with_name(f".{path.name}.{os.getpid()}")  # so that systemd never reads half a unit
        draft.write_text(units[path.name], encoding="utf-8")
        draft.replace(path)
    return paths


def uninstall_systemd(folder: StrPath, title: str) -> list[Path]:
    """Remove the units, and the link that enabling the timer made. Returns what was there."""
    service, timer = _own_unit_paths(folder, title)
    link = timer.parent / "timers.target.wants" / timer.name
    present = [path for path in (link, timer, service) if os.path.lexists(path)]
    for path in present:
        path.unlink()
    return present


def _check_title(title: object) -> None:
    if not isinstance(title, str) or not _TITLE.fullmatch(title):
        raise InvalidInputError(
            f"The title {show(title)} is not legal. Use up to 64 letters, digits, '_', '.' and '-', "
            "starting with a letter or a digit."
        )


def _resolve(command: Sequence[str], directory: StrPath) -> tuple[list[str], str]:
    """Make the program and the directory absolute: a scheduler has neither this shell's PATH nor its directory."""
    if isinstance(command, str) or not command or not all(isinstance(word, str) for word in command):
        raise InvalidInputError(f"The command is {show(command)}. Pass a list of words, such as ['flarestep', 'tick'].")
    folder = Path(directory).expanduser().absolute()
    if ".." in folder.parts:  # which systemd refuses
        folder = folder.resolve()
    program = folder / command[0] if "/" in command[0] else shutil.which(command[0])
    if program is None:
        raise InvalidInputError(f"The program {show(command[0])} is not on PATH. Install it, or give its full path.")
    words = [str(Path(program).absolute()), *command[1:]]
    for text in (*words, str(folder)):
        if _UNWRITABLE.search(text):
            raise InvalidInputError(
                f"{show(text)} holds a newline, another control character or bytes that are not UTF-8, "
                "which a scheduler's files cannot carry. Remove them."
            )
    return words, str(folder)


def _quote_for_cron(word: str) -> str:
    """Quote for the shell, and for cron before it, which takes a bare `%` for a newline.

    Some crons unescape `\\%` or a doubled backslash and some do not. So `\\%` goes outside the quotes, where the shell
    reads it as `%` either way, and an empty string follows each backslash.
    """
    return r"\%".join(shlex.quote(part).replace("\\", "\\''") for part in word.split("%"))


def _quote_for_systemd(word: str) -> str:
    escaped = word.replace("\\", "\\\\").replace('"', '\\"').replace("%", "%%").replace("$", "$$")
    return f'"{escaped}"'


def _markers(title: str) -> tuple[str, str]:
    _check_title(title)
    return f"# BEGIN flarestep {title}", f"# END flarestep {title}"


def _replace_block(title: str, block: str) -> bool:
    """Returns whether the crontab changed."""
    begin, end = _markers(title)
    current = _read_crontab()
    lines = current.removesuffix("\n").split("\n") if current else []
    markers = [(index, line.strip()) for index, line in enumerate(lines) if line.strip() in (begin, end)]
    if [marker for _, marker in markers] == [begin, end]:
        lines[markers[0][0] : markers[1][0] + 1] = block.split("\n")[:-1]
    elif markers:
        raise InvalidInputError(
            f"The crontab should have one {show(begin, 100)} line and then one {show(end, 100)} line, "
            "and was left alone. Repair or remove the block with `crontab -e`."
        )
    elif block:
        lines += block.split("\n")[:-1]
    else:
        return False
    updated = "".join(f"{line}\n" for line in lines)
    if updated != current:
        written = _run_crontab("-", updated)
        if written.returncode != 0:
            raise _crontab_failure(written)
    return updated != current


def _read_crontab() -> str:
    listed = _run_crontab("-l")
    if listed.returncode == 0:
        return os.fsdecode(listed.stdout)
    # Taking any other failure for an empty crontab would overwrite the user's entries.
    if _NO_CRONTAB.search(os.fsdecode(listed.stderr)):
        return ""
    raise _crontab_failure(listed)


def _run_crontab(argument: str, text: str = "") -> subprocess.CompletedProcess[bytes]:
    english = {**os.environ, "LC_ALL": "C"}
    try:
        return subprocess.run(["crontab", argument], input=os.fsencode(text), capture_output=True, env=english)
    except FileNotFoundError:
        raise WorkflowError("There is no `crontab` program on PATH. Install cron, or use a systemd timer.") from None


def _crontab_failure(result: subprocess.CompletedProcess[bytes]) -> WorkflowError:
    return WorkflowError(
        f"`{shlex.join(result.args)}` exited with {result.returncode}: {show(os.fsdecode(result.stderr).strip(), 300)}."
        " Check that this user may use cron, or use a systemd timer."
    )


def _unit_names(title: str) -> tuple[str, str]:
    _check_title(title)
    return f"flarestep-{title}.service", f"flarestep-{title}.timer"


def _own_unit_paths(folder: StrPath, title: str) -> list[Path]:
    paths = [Path(folder).expanduser() / name for name in _unit_names(title)]
    for path in paths:
        if path.exists() and not path.read_bytes().startswith(_UNIT_HEADER.encode()):
            raise InvalidInputError(
                f"The unit {show(str(path), 300)} was not written by flarestep. Remove it, or use another title."
            )
    return paths
