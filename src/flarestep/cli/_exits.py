"""Exit codes, and errors as a line of text."""

import re
import traceback
from enum import IntEnum

from flarestep.cli._terminal import Terminal
from flarestep.core.values._errors import InvalidInputError, NotFoundError, SendError, WorkflowError


class ExitCode(IntEnum):
    OK = 0
    FAILED = 1
    BAD_INPUT = 2
    NOT_FOUND = 3
    REFUSED = 4
    UNREACHABLE = 5
    BLOCKED = 6
    UNFINISHED = 7
    BUG = 70
    INTERRUPTED = 130


# The library's remedies name Python's arguments and methods.
_REMEDIES = {
    r"Pass repeat_effects=True": "Pass --repeat-effects",
    r'pass id="([\w-]+)"': r"pass --id \1",
    r"Both id= and idempotency_key=": "Both --id and --key",
    r"pass any text as idempotency_key=": "dispatch with any text as --key",
    r"Both delay= and at=": "Both --delay and --at",
    r"(Pass|Leave) workflow=": r"\1 --workflow",
    r"Set it, or pass (?:token|account_id)= as a string": "Set it",
    r"and pass (?:the token as )?token=": "and put the token in its variable",
    r"Check the token\.": "Check FLARESTEP_TOKEN, or CLOUDFLARE_API_TOKEN for a cloudflare:// URL.",
    r"run\.resolve\(.*?, Done\(result\)\)(?= (?:if|to) )": "`resolve --done RESULT`",
    r"run\.resolve\(.*?, NotDone\(\)\)(?= (?:if|to) )": "`resolve --not-done`",
    r"run\.resolve\(.*?, Keep\(\)\)(?= (?:if|to) )": "`resolve --keep`",
    r"Pass troubled_before=": "Pass --checked-until",
    r"(?:The )?troubled_before (?=is|['\"])": "--checked-until ",
    r"with cause=": "with --cause",
    r"Pass a function that finds each run's own result, or resolve": "Resolve",
    r"Use restart\(\)": "Use `flarestep restart`",
    r"client\.get\(\.\.\.\)\.result\(\)": "`flarestep result`",
    r"Add tzinfo, or an offset": "Add an offset",
    r"Use an aware datetime or text": "Use text",
    r"Use a timedelta, seconds from 0 up, or": "Use seconds from 0 up, or",
}


def describe(error: Exception) -> str:
    if isinstance(error, OSError) and error.filename:
        return f"{error.filename}: {error.strerror}."
    message = str(error)
    for python, shell in _REMEDIES.items():
        message = re.sub(python, shell, message)
    return message


def exit_code_of(error: Exception) -> ExitCode:
    match error:
        case InvalidInputError() | OSError():
            return ExitCode.BAD_INPUT
        case NotFoundError():
            return ExitCode.NOT_FOUND
        case SendError(retryable=True):
            return ExitCode.UNREACHABLE
        case WorkflowError():
            return ExitCode.REFUSED
    return ExitCode.BUG


def report_error(error: Exception, *, as_json: bool) -> int:
    terminal, code = Terminal(as_json), exit_code_of(error)
    message = "".join(traceback.format_exception(error)) if code is ExitCode.BUG else describe(error)
    terminal.record({"error": type(error).__name__, "message": message, "exit_code": code}, aside=True)
    terminal.note(("Error: ", "bold red"), message)
    return code
