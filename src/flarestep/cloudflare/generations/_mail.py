"""What a run's cell holds, and the changes that its requests are made of.

Its items, where RECEIPT numbers the events in order of arrival:

    unread/TYPE/RECEIPT   the id of an event that no generation has taken
    about/RECEIPT         its type and id, and its number among the taken ones
    body/RECEIPT          its JSON. This and `about` last until the generation that took it is over
    start/RECEIPT         the envelope of the generation that it begins if it is left unread
    id/DIGEST             marks a type and an id as known
    taken/NUMBER          the digest and the receipt of a taken event
"""

from typing import Any

from flarestep.client.cloudflare._marks import generation_id, with_receipt
from flarestep.core.model._envelope import Envelope, RunAddress
from flarestep.core.model._unread import MAX_UNREAD_EVENTS, REMEMBERED_EVENT_IDS
from flarestep.core.ports import Event
from flarestep.core.sharing._cell import Cell, sortable
from flarestep.core.sharing._draft import Fate
from flarestep.core.values._durations import SECOND
from flarestep.core.values._json import dumps, loads
from flarestep.core.values._names import digest

_STALLED = 5 * SECOND
_WAKE = "@wake"


def key_of(run: RunAddress) -> str:
    return f"run/{run.workflow}/{run.instance_id}"


class Mail:
    def __init__(self, cell: Cell, run: RunAddress) -> None:
        self._cell, self._run = cell, run

    @property
    def is_open(self) -> bool:
        return bool(self._cell.state)

    @property
    def instance(self) -> RunAddress:
        """That of the current generation."""
        return self._run._replace(instance_id=self._cell.state.get("instance", self._run.instance_id))

    @property
    def fate(self) -> Fate:
        """As far as the cell knows."""
        return Fate(self._cell.state.get("fate", Fate.LIVE))

    @property
    def is_cancelling(self) -> bool:
        return bool(self._cell.state.get("cancelling"))

    def open(self) -> None:
        if not self.is_open:
            counts = {"generation": 1, "receipts": 0, "taken": 0, "settled": 0}
            self._cell.state |= {"opened_at": self._cell.now, "instance": self._run.instance_id, "types": {}, **counts}
            self._cell.belong_to(self._run)

    # Generations.

    def look(self) -> None:
        """Catch up with what an instance cannot report: a failure, a terminate, a restart, or the end of retention."""
        fate, known = self._cell.fate_of(self.instance), self.fate
        if fate is Fate.GONE and known is not Fate.LIVE:
            self._cell.clear()
        elif fate is Fate.LIVE and known in (Fate.FAILED, Fate.CANCELLED):
            self.reopen()
        elif fate is not Fate.LIVE and known is Fate.LIVE:
            if fate in (Fate.CANCELLED, Fate.GONE):
                self.begin_cancelling()
            self.end(Fate.CANCELLED if fate is Fate.GONE else fate)

    def begin_cancelling(self) -> None:
        """What was sent before a cancel starts nothing after it."""
        if not self.is_cancelling:
            self._cell.state["cancelling"] = True
            self._cell.trim("start/")

    def end(self, fate: Fate) -> None:
        self._cell.state["fate"] = fate
        self._settle_taken()
        if fate is not Fate.FAILED:
            for rank, envelope_json in self._cell.first(1, "start/"):
                self._cell.remove(rank)
                self.begin_generation(envelope_json)

    def start_first(self, envelope_json: str) -> None:
        self.open()
        self._start(envelope_json)

    def begin_generation(self, envelope_json: str) -> None:
        state = self._cell.state
        self._settle_taken()
        self._cell.unwatch(self.instance)
        state["generation"] += 1
        state["instance"] = generation_id(f"{self._cell.key} {state['opened_at']}", state["generation"])
        self._cell.belong_to(self.instance)
        self._start(envelope_json)
        self.reopen()

    def _start(self, envelope_json: str) -> None:
        envelope = Envelope.from_wire(loads(envelope_json), now=self._cell.now, instance_id=self.instance.instance_id)
        envelope.origin, envelope.created_millis = self._run.instance_id, self._cell.now
        self._cell.start(envelope)

    def reopen(self) -> None:
        """The current instance is live, and has been sent nothing."""
        self._cell.state |= {"fate": Fate.LIVE, "cancelling": False}
        for event_type, line in self._types.items():
            line["sent"] = 0
            self._send_next(event_type)

    # Events.

    @property
    def _types(self) -> dict[str, dict[str, int]]:
        """For each type with unread events: their `count`, the receipt `sent` and not yet taken, and `at` what time."""
        types: dict[str, dict[str, int]] = self._cell.state["types"]
        return types

    def knows(self, event_type: str, event_id: str) -> bool:
        return self._cell.get(f"id/{digest(event_type, event_id)}") is not None

    def post(self, event_type: str, event: Event, start: str | None = None) -> None:
        cell = self._cell
        receipt = cell.state["receipts"] = cell.state["receipts"] + 1
        cell.put(f"id/{digest(event_type, event.id)}", "")
        cell.put(_rank("body", receipt), event.json)
        if start is not None:
            cell.put(_rank("start", receipt), start)
        self._line_up(receipt, event_type, event.id)
        self._send_next(event_type)
        self._wake_if_stalled(event_type)

    def _line_up(self, receipt: int, event_type: str, event_id: str) -> None:
        self._cell.put(_rank("about", receipt), dumps((event_type, event_id, None)))
        self._cell.put(_rank(_line_of(event_type), receipt), event_id)
        self._types.setdefault(event_type, {"count": 0, "sent": 0})["count"] += 1

    def _send_next(self, event_type: str) -> None:
        """Only once the last has been taken, so the order is the receipts' whatever the engine does with its buffer.

        The local engine overwrites and reorders that after a kill.
        """
        cell, line = self._cell, self._types.get(event_type)
        if line is None or line["sent"] or self.fate is not Fate.LIVE or self.is_cancelling:
            return
        for rank, event_id in cell.first(1, f"{_line_of(event_type)}/"):
            receipt = int(rank.rpartition("/")[2])
            line["sent"], line["at"] = receipt, cell.now
            body = cell.get(_rank("body", receipt)) or "null"
            cell.send(self.instance, event_type, Event(with_receipt(event_id, receipt), body))

    def _wake_if_stalled(self, event_type: str) -> None:
        """After a kill the local engine leaves an instance alone until it is sent something."""
        cell, line = self._cell, self._types[event_type]
        if line["sent"] and cell.now - line.get("at", 0) > _STALLED and self.fate is Fate.LIVE:
            line["at"] = cell.now
            cell.send(self.instance, _WAKE, Event(str(cell.now), "null"))

    def _about(self, receipt: int) -> Any:
        about = self._cell.get(_rank("about", receipt))
        return about and loads(about)

    def take(self, receipts: list[int], *, send_more: bool = True) -> None:
        cell = self._cell
        for receipt in receipts:
            if not (about := self._about(receipt)) or about[2] is not None:
                continue
            event_type, event_id, _ = about
            number = cell.state["taken"] = cell.state["taken"] + 1
            cell.remove(_rank(_line_of(event_type), receipt))
            cell.put(_rank("about", receipt), dumps((event_type, event_id, number)))
            cell.put(_rank("taken", number), f"{digest(event_type, event_id)} {receipt}")
            line = self._types[event_type]
            line["count"] -= 1
            line["sent"] = 0 if receipt == line["sent"] else line["sent"]
            if not line["count"]:
                del self._types[event_type]
            elif send_more:
                self._send_next(event_type)

    def put_back(self, receipt: int) -> None:
        if (about := self._about(receipt)) and about[2] is not None:
            self._cell.remove(_rank("taken", about[2]))
            self._line_up(receipt, *about[:2])

    def forget(self, receipt: int) -> None:
        """Its id may be used again."""
        self.take([receipt])
        if about := self._about(receipt):
            self._cell.remove(_rank("taken", about[2]))
            self._cell.remove(f"id/{digest(*about[:2])}")
            self._drop(receipt)

    def _drop(self, receipt: int) -> None:
        for part in ("about", "body", "start"):
            self._cell.remove(_rank(part, receipt))

    def _settle_taken(self) -> None:
        """None of those taken so far can be put back any more, so only the latest of their ids are kept."""
        cell, state = self._cell, self._cell.state
        if not (fresh := state["taken"] - state["settled"]):
            return
        for _, value in cell.first(fresh, "taken/", after=_rank("taken", state["settled"])):
            self._drop(int(value.split()[1]))
        state["settled"] = state["taken"]
        if state["taken"] > REMEMBERED_EVENT_IDS:
            for rank, value in cell.last(REMEMBERED_EVENT_IDS + fresh, "taken/")[REMEMBERED_EVENT_IDS:]:
                cell.remove(rank)
                cell.remove(f"id/{value.split()[0]}")

    def unread(self) -> list[tuple[str, str]]:
        events: list[tuple[str, str]] = []
        for event_type in sorted(self._types):
            items = self._cell.first(MAX_UNREAD_EVENTS - len(events), f"{_line_of(event_type)}/")
            events += [(event_type, event_id) for _, event_id in items]
        return events


def _rank(prefix: str, number: int) -> str:
    return f"{prefix}/{sortable(number)}"


def _line_of(event_type: str) -> str:
    return f"unread/{digest(event_type)}"
