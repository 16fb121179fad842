"""A cell as `read_cell` gives it, and a change as `write_cell` takes it."""

from collections.abc import Collection
from typing import Any

from flarestep.core.sharing._draft import Draft, Item
from flarestep.runtime._formats import fresh_salt, new_run, write_event
from flarestep.runtime._store import cell_topic
from flarestep.runtime.stores.cells._snapshot import Snapshot, Standing
from flarestep.runtime.stores.redis._rows import write_list, write_number, write_runs, write_text


def read_words(key: str, snapshot: Snapshot, alarm_names: list[str]) -> list[str]:
    """Each read fetches all that was ever wanted, so the snapshot is of one moment."""
    scans = [(low, high, str(int(back)), str(limit)) for (low, high, back), limit in snapshot.wanted_scans.items()]
    words = [key, *write_list(snapshot.wanted_values), *_write_rows(scans)]
    return [*words, *write_list(snapshot.wanted_runs), *write_list(alarm_names)]


def load(snapshot: Snapshot, alarm_names: list[str], reply: tuple[int, str, Any, Any, Any, Any, Any, Any]) -> str:
    """Gives the cell's version."""
    snapshot.now, version, snapshot.stored_state, whole, values, scans, runs, alarms = reply
    snapshot.all_items = None if whole is None else dict(_read_items(whole))
    snapshot.values = dict(zip(snapshot.wanted_values, values, strict=True))
    found = zip(snapshot.wanted_scans.items(), scans, strict=True)
    snapshot.scans = {span: (limit, _read_items(items)) for (span, limit), items in found}
    snapshot.runs = dict(zip(snapshot.wanted_runs, map(Standing._make, runs), strict=True))
    named = zip(alarm_names, alarms, strict=True)
    snapshot.due_alarms = {name: alarm.partition("\n")[2] for name, alarm in named if alarm}
    return version


def write_words(key: str, version: str, snapshot: Snapshot, draft: Draft) -> list[str]:
    letters = [
        (run.instance_id, kind, event.id, write_event(event, snapshot.now)) for run, kind, event in draft.letters
    ]
    alarms = [
        (name, alarm.request, write_number(alarm.due), alarm.run.instance_id if alarm.run else "")
        if alarm
        else (name, "", "", "")
        for name, alarm in draft.alarms.items()
    ]
    return [
        *(key, version, cell_topic(key) if draft.changes_contents else ""),
        *_write_rows(snapshot.relied_on),
        *(str(int(draft.is_cleared)), str(int(draft.has_new_state))),
        (draft.has_new_state and draft.state()) or "",
        *_write_rows(draft.trims),
        *_write_rows([(rank, write_text(value)) for rank, value in draft.edits.items()]),
        *write_runs([new_run(envelope, fresh_salt()) for envelope in draft.starts]),
        *_write_rows(letters),
        *_write_rows(alarms),
    ]


def _write_rows(rows: Collection[tuple[str, ...]]) -> list[str]:
    return [str(len(rows)), *(word for row in rows for word in row)]


def _read_items(flat: list[str]) -> list[Item]:
    return list(map(Item, flat[::2], flat[1::2]))
