"""The Lua scripts, as the server gets them."""

import hashlib
import re
from functools import cache
from importlib import resources
from typing import NamedTuple

from flarestep.core.model._skipped import MAX_SKIPPED_EVENTS
from flarestep.core.model._unread import MAX_UNREAD_EVENTS, REMEMBERED_EVENT_IDS
from flarestep.core.model.finding._causes import UNKNOWN_CAUSE
from flarestep.core.model.finding._overview import ENDINGS_MILLIS, MAX_CAUSES, MAX_COUNTED_DUE, SLOT_MILLIS
from flarestep.core.sharing._draft import OWNER
from flarestep.core.sharing.index._paging import FEW_RUNS
from flarestep.runtime._rows import DEFAULT_RETENTION, LONG_HISTORY_ROWS
from flarestep.runtime._store import ALARM, LONGEST_REPRIEVE, MAX_BUILDS, SWEEPER_PATIENCE
from flarestep.runtime.stores._builds import NAME_LENGTH
from flarestep.runtime.stores._lanes import MAX_WOKEN_LANES, PLAIN_RANK, TURN_STEP

REDIS_FORMAT = 2
_CONSTANTS = {
    "FORMAT": str(REDIS_FORMAT),
    "ALARM": ALARM,
    "OWNER": OWNER,
    "SMALL_CELL_ITEMS": 32,
    "SMALL_CELL_BYTES": 16_384,
    "BUILDS_LENGTH": MAX_BUILDS * NAME_LENGTH,
    "DEFAULT_RETENTION": DEFAULT_RETENTION.usual,
    "ENDINGS_MILLIS": ENDINGS_MILLIS,
    "FEW_RUNS": FEW_RUNS,
    "MAX_CAUSES": MAX_CAUSES,
    "MAX_COUNTED_DUE": MAX_COUNTED_DUE,
    "SLOT_MILLIS": SLOT_MILLIS,
    "UNKNOWN_CAUSE": UNKNOWN_CAUSE,
    "LONG_HISTORY_ROWS": LONG_HISTORY_ROWS,
    "LONGEST_REPRIEVE": LONGEST_REPRIEVE,
    "MAX_SKIPPED_EVENTS": MAX_SKIPPED_EVENTS,
    "MAX_UNREAD_EVENTS": MAX_UNREAD_EVENTS,
    "MAX_WOKEN_LANES": MAX_WOKEN_LANES,
    "PLAIN_RANK": PLAIN_RANK,
    "TURN_STEP": TURN_STEP,
    "REMEMBERED_EVENT_IDS": REMEMBERED_EVENT_IDS,
    "SWEEPER_PATIENCE": SWEEPER_PATIENCE,
}
_READS: tuple[str, ...] = (
    "read",
    "history",
    "history_page",
    "outlook",
    "buffered_types",
    "served",
    "cursors",
    "read_cell",
    "due_alarms",
)
_READS += ("list_runs", "count_runs", "workflows", "survey")

# Declared flags make Redis refuse a script whole, before it starts, when it is full, read-only or cannot write its log.
# A full server still lets workers keep their leases, and lets pruning make room.
_FLAGS = dict.fromkeys(_READS, " flags=no-writes")
_FLAGS |= dict.fromkeys(("renew", "attend", "prune", "sweep"), " flags=allow-oom")
_FUNCTION = re.compile(r"^(local function (\w+)\(.*\n(?:(?: .*)?\n)*end\n)", re.MULTILINE)


class Script(NamedTuple):
    source: str
    sha: str
    writes: bool


def _read_folder(folder: str) -> dict[str, str]:
    files = (resources.files(__package__) / folder).iterdir()
    return {file.name.removesuffix(".lua"): file.read_text("utf-8") for file in files if file.name.endswith(".lua")}


@cache
def _words(code: str) -> frozenset[str]:
    return frozenset(re.findall(r"\w+", re.sub(r"(?m)^ *--.*", "", code)))


def _without_unused_functions(source: str) -> str:
    """Redis makes every function of a script anew for each call."""
    *pieces, rest = _FUNCTION.split(source)
    kept, used = [rest], set(_words(rest))
    while pieces:  # backwards, since a function can be used only after it is defined
        name, function, before = pieces.pop(), pieces.pop(), pieces.pop()
        for code in (function, before) if name in used else (before,):
            kept.append(code)
            used |= _words(code)
    return "".join(reversed(kept))


@cache
def scripts() -> dict[str, Script]:
    bodies, of_cells = _read_folder("lua"), _read_folder("lua/cells")
    for_cells = of_cells.pop("prelude")
    bodies |= {name: f"{for_cells}\n{body}" for name, body in (of_cells | {"prune": bodies["prune"]}).items()}
    generations = _read_folder("lua/generations")
    for_generations = generations.pop("prelude")
    generations |= {name: bodies[name] for name in ("finish", "cancel", "restart")}
    bodies |= {name: f"{for_generations}\n{body}" for name, body in generations.items()}
    finding = _read_folder("lua/finding")
    for_finding = finding.pop("prelude")
    bodies |= {name: f"{for_finding}\n{body}" for name, body in finding.items()}
    prelude = "".join(f"local {name} = {value!r}\n" for name, value in _CONSTANTS.items()) + bodies.pop("prelude")
    sources = {
        name: f"#!lua{_FLAGS.get(name, '')}\nlocal WRITES = {str(name not in _READS).lower()}\n"
        + _without_unused_functions(f"{prelude}\n{body}")
        for name, body in bodies.items()
    }
    return {
        name: Script(source, hashlib.sha1(source.encode(), usedforsecurity=False).hexdigest(), name not in _READS)
        for name, source in sources.items()
    }
