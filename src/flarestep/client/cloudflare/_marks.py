"""What a Worker writes into an instance's log, beside records, for its later executions and for clients to read."""

import re
from typing import Any, Literal, TypeAlias

from flarestep.core.model._holds import block_key
from flarestep.core.model._keys import Role, StepKey
from flarestep.core.values._durations import MINUTE
from flarestep.core.values._json import wrap_exact
from flarestep.core.values._names import digest

Origin: TypeAlias = Literal["plain", "undoable", "version 1", "unknown"]

CLAIM_MARK = f"@{Role.CLAIM}"
ALL_UNDONE = "AllUndone"
"""The error by which a rollback handler that has run every remaining undo tells the engine to stop."""
LONGEST_ATTEMPT = 30 * MINUTE
"""The longest timeout that Cloudflare's documentation allows."""
SUPERSEDED = wrap_exact("null", superseded="The run goes on in another instance.")
"""The output of an instance that has handed its run on. No workflow's result is wrapped like it."""

_GENERATION_ID = re.compile(r"wf_[0-9a-f]{32}-generation-\d+")
_RECEIPT_MARK = "\x1f"
_OCCURRENCE = re.compile(r"(?:@since\d+)?-\d+$")
_LIMIT = re.compile(r"@block-limit-(\d+)(?:\.\d+)?$")
_MILLIS_SHORT: dict[int, Origin] = {2: "plain", 3: "undoable"}


def without_occurrence(logged_name: str) -> str:
    """The log numbers each use of a name, and flarestep uses each name once. A sleep that a retry cut has two parts."""
    return _OCCURRENCE.sub("", logged_name)


def marked_timeout(millis: int, *, undoable: bool) -> int:
    """A step's timeout is all that the log shows of it before it has a record. So its last digits say what it is."""
    return min(-(-millis // MINUTE) * MINUTE, LONGEST_ATTEMPT) - (3 if undoable else 2)


def origin_of(config: Any) -> Origin:
    timeout = config.get("timeout") if isinstance(config, dict) else None
    return _MILLIS_SHORT.get(int(-timeout % MINUTE), "version 1") if isinstance(timeout, int | float) else "unknown"


def limit_key(refused: str, steps_used: int) -> StepKey:
    """A run at its step limit blocks in a sleep of this name, since sleeps are not counted."""
    return block_key(StepKey.parse(refused.partition("@")[0]), "limit", steps_used)


def steps_used_at(name: str) -> int | None:
    """None unless it is the name of such a sleep."""
    return int(found[1]) if (found := _LIMIT.search(name)) else None


def generation_id(unique: str, number: int) -> str:
    """The instance id of a generation other than the first."""
    return f"wf_{digest('generation', unique)}-generation-{number}"


def is_generation_id(instance_id: str) -> bool:
    return _GENERATION_ID.fullmatch(instance_id) is not None


def with_receipt(event_id: str, receipt: int) -> str:
    """The id under which the coordinator sends an event. No user's id holds a control character."""
    return f"{receipt}{_RECEIPT_MARK}{event_id}"


def split_receipt(event_id: str) -> tuple[int | None, str]:
    receipt, mark, own = event_id.partition(_RECEIPT_MARK)
    return (int(receipt), own) if mark and receipt.isdecimal() else (None, event_id)
