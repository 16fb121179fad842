"""As much of a cell as has been fetched, and what decisions have found it to lack."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

from flarestep.core.model._envelope import RunAddress
from flarestep.core.sharing._draft import Fate, Item, NotLoaded
from flarestep.runtime._rows import Lease


class Span(NamedTuple):
    low: str
    high: str
    backwards: bool


class Standing(NamedTuple):
    fate: str
    epoch: str | None
    """That of its lease, if the run is running."""


class Snapshot:
    """A `Source`. A store fetches what is `wanted_`, and puts it in the attribute of the same name."""

    def __init__(self, run_ids: Iterable[str], spare_items: int) -> None:
        """A scan fetches `spare_items` more than it needs, since the requests before it may have removed as many."""
        self._spare_items, self._is_guessing = spare_items, False
        self.now = 0
        self.stored_state: str | None = None
        self.all_items: dict[str, str] | None = None
        self.due_alarms: dict[str, str] = {}
        self.values: dict[str, str | None] = {}
        self.scans: dict[Span, tuple[int, list[Item]]] = {}
        self.runs: dict[str, Standing] = {}
        self.wanted_values: dict[str, None] = {}
        self.wanted_scans: dict[Span, int] = {}
        self.wanted_runs = dict.fromkeys(run_ids)
        self.relied_on: dict[tuple[str, str, str], None] = {}
        """What decisions have taken to be so of runs: an id, its fate, and its epoch if that mattered."""

    @contextmanager
    def guessing(self) -> Iterator[None]:
        """Take what is lacking to be absent, so that one pass over a decision finds most of what it will read."""
        self._is_guessing = True
        try:
            yield
        finally:
            self._is_guessing = False

    def _note_lack(self) -> None:
        if not self._is_guessing:
            raise NotLoaded

    def state(self) -> str | None:
        return self.stored_state

    def get(self, rank: str) -> str | None:
        if self.all_items is not None:
            return self.all_items.get(rank)
        if rank not in self.values:
            self.wanted_values[rank] = None
            self._note_lack()
        return self.values.get(rank)

    def scan(self, low: str, high: str, limit: int, backwards: bool) -> list[Item]:
        if self.all_items is not None:
            items = [Item(*item) for item in self.all_items.items() if low <= item[0] < high]
            return (items[::-1] if backwards else items)[:limit]
        fetched, items = self.scans.get(span := Span(low, high, backwards), (0, []))
        if len(items) == fetched < limit:
            self.wanted_scans[span] = max(limit + self._spare_items, self.wanted_scans.get(span, 0))
            self._note_lack()
        return items[:limit]

    def fate_of(self, run: RunAddress) -> Fate:
        if run.instance_id not in self.runs:
            self.wanted_runs[run.instance_id] = None
            self._note_lack()
            return Fate.LIVE
        fate = self.runs[run.instance_id].fate
        self.relied_on[run.instance_id, fate, ""] = None
        return Fate(fate)

    def holds(self, lease: Lease) -> bool:
        if is_current := self.runs[lease.id].epoch == str(lease.epoch):
            self.relied_on[lease.id, Fate.LIVE, str(lease.epoch)] = None
        return is_current
