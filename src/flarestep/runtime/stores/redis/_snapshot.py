"""A cell as `read_cell` gives it, and a change as `write_cell` takes it."""

from collections.abc import Collection, Iterable
from typing import Any

from flarestep.core.model._envelope import RunAddress
from flarestep.core.sharing._draft import Draft, Fate, Item, NotLoaded
from flarestep.runtime._formats import fresh_salt, new_run, write_event
from flarestep.runtime._rows import Lease
from flarestep.runtime._store import cell_topic
from flarestep.runtime.stores.redis._rows import write_list, write_number, write_runs, write_text


class Snapshot:
    """A `Source` that notes what it lacks. Each read fetches all that was ever wanted, so it is of one moment."""

    def __init__(self, key: str, run_ids: Iterable[str], alarm_names: Iterable[str], spare_items: int) -> None:
        self._key, self._spare_items = key, spare_items
        self.now, self.version = 0, ""
        self._state: str | None = None
        self._whole: dict[str, str] | None = None
        self._values: dict[str, str | None] = {}
        self._scans: dict[tuple[str, str, bool], tuple[int, list[Item]]] = {}
        self._runs: dict[str, tuple[str, str | None]] = {}
        self.due_alarms: dict[str, str] = {}
        self._wanted_values: dict[str, None] = {}
        self._wanted_scans: dict[tuple[str, str, bool], int] = {}
        self._wanted_runs, self._wanted_alarms = dict.fromkeys(run_ids), list(alarm_names)
        self.relied_on: dict[tuple[str, str, str], None] = {}
        """What decisions have taken to be so of runs: an id, its fate, and its epoch if that mattered."""

    def read_words(self) -> list[str]:
        scans = [(low, high, str(int(back)), str(limit)) for (low, high, back), limit in self._wanted_scans.items()]
        words = [self._key, *write_list(self._wanted_values), *_write_rows(scans)]
        return [*words, *write_list(self._wanted_runs), *write_list(self._wanted_alarms)]

    def load(self, reply: Any) -> None:
        self.now, self.version, self._state, whole, values, scans, runs, alarms = reply
        self._whole = None if whole is None else dict(_read_items(whole))
        self._values = dict(zip(self._wanted_values, values, strict=True))
        found = zip(self._wanted_scans.items(), scans, strict=True)
        self._scans = {span: (limit, _read_items(items)) for (span, limit), items in found}
        self._runs = dict(zip(self._wanted_runs, runs, strict=True))
        named = zip(self._wanted_alarms, alarms, strict=True)
        self.due_alarms = {name: alarm.partition("\n")[2] for name, alarm in named if alarm}

    def state(self) -> str | None:
        return self._state

    def get(self, rank: str) -> str | None:
        if self._whole is not None:
            return self._whole.get(rank)
        if rank not in self._values:
            self._wanted_values[rank] = None
            raise NotLoaded
        return self._values[rank]

    def scan(self, low: str, high: str, limit: int, backwards: bool) -> list[Item]:
        if self._whole is not None:
            items = [Item(*item) for item in self._whole.items() if low <= item[0] < high]
            return (items[::-1] if backwards else items)[:limit]
        fetched, items = self._scans.get(span := (low, high, backwards), (0, []))
        if len(items) == fetched < limit:
            self._wanted_scans[span] = max(limit + self._spare_items, self._wanted_scans.get(span, 0))
            raise NotLoaded
        return items[:limit]

    def fate_of(self, run: RunAddress) -> Fate:
        if run.instance_id not in self._runs:
            self._wanted_runs[run.instance_id] = None
            raise NotLoaded
        fate = self._runs[run.instance_id][0]
        self.relied_on[run.instance_id, fate, ""] = None
        return Fate(fate)

    def holds(self, lease: Lease) -> bool:
        if is_current := self._runs[lease.id][1] == str(lease.epoch):
            self.relied_on[lease.id, Fate.LIVE, str(lease.epoch)] = None
        return is_current

    def write_words(self, draft: Draft) -> list[str]:
        letters = [
            (run.instance_id, kind, event.id, write_event(event, self.now)) for run, kind, event in draft.letters
        ]
        alarms = [
            (name, alarm.request, write_number(alarm.due), alarm.run.instance_id if alarm.run else "")
            if alarm
            else (name, "", "", "")
            for name, alarm in draft.alarms.items()
        ]
        return [
            *(self._key, self.version, cell_topic(self._key) if draft.changes_contents else ""),
            *_write_rows(self.relied_on),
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
