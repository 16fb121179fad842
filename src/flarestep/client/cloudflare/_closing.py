"""What an instance writes into its log as it fails or hands its run on, so that the run can go on later.

    @unread3          a wait that takes an event out of the engine's buffer, which the instance's end would empty
    @undos-NONCE      a step whose rollback handler runs the undos that the local engine has forgotten
    @retry-NONCE      the note of a retry, written ahead by a run that fails with nothing to undo
    @failed-NONCE     the *retry point*: a sleep that begins while that note is being written

A retry restarts the instance from its retry point, which erases that sleep and nothing else. So a finished note whose
retry point is missing has been acted on, and counts from then on. Until then no replay and no history shows it.

    mail@took3        a sleep in place of the wait `mail`, which got the event of `@unread3`
    pause@since2      the rest of the sleep `pause`, whose timer the second retry erased
"""

import re
from collections.abc import Container

from flarestep.core.model._keys import Role, StepKey

HANDOVER = StepKey.of_run(Role.HANDOVER).text
_NOTE = f"@{Role.RETRY}-"
_POINT = "@failed-"
_UNREAD = "@unread"
UNDOS = "@undos-"
_TOOK = re.compile(r"(.+)@took(\d+)", re.DOTALL)


def note_and_point(nonce: str) -> tuple[str, str]:
    return _NOTE + nonce, _POINT + nonce


def is_retry_note(name: str) -> bool:
    return name.startswith(_NOTE)


def is_retry_point(name: str) -> bool:
    return name.startswith(_POINT)


def was_acted_on(note: str, sleeps: Container[str]) -> bool:
    """For a note that has been finished."""
    return _POINT + note.removeprefix(_NOTE) not in sleeps


def unread_name(number: int | str) -> str:
    return f"{_UNREAD}{number}"


def is_unread(name: str) -> bool:
    return name.startswith(_UNREAD)


def took_name(wait: str, unread: str) -> str:
    return f"{wait}@took{unread.removeprefix(_UNREAD)}"


def split_took(sleep: str) -> tuple[str, str] | None:
    """The wait that this sleep stands in for, and the one whose event it got."""
    found = _TOOK.fullmatch(sleep) if "@took" in sleep else None
    return None if found is None else (found[1], unread_name(found[2]))


def rest_of_sleep(sleep: str, retries: int) -> str:
    return f"{sleep}@since{retries}"


def is_closing_mark(name: str) -> bool:
    return name.startswith((_UNREAD, UNDOS, _NOTE, _POINT)) or name == HANDOVER
