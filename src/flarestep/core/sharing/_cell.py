"""Requests, and the cell as a request sees it."""

from __future__ import annotations

import dataclasses
from abc import ABC, abstractmethod
from functools import cache
from typing import Any, ClassVar, Generic, TypeVar, dataclass_transform, get_type_hints

import pydantic

from flarestep.core.model._envelope import Envelope, RunAddress
from flarestep.core.ports import Event
from flarestep.core.sharing._draft import LAST, OWNER, Alarm, Draft, Fate, Item, Letter, Source
from flarestep.core.values._durations import DAY, SECOND
from flarestep.core.values._errors import InvalidInputError, show
from flarestep.core.values._json import byte_size, dumps, loads

Reply = TypeVar("Reply", covariant=True)

MAX_TEXT_BYTES = 1_900_000
"""Of a state, an item or an alarm's request. A Durable Object's row holds 2 MB."""
_MAX_NAME = 1024
_KINDS: dict[str, type[Request[Any]]] = {}


@dataclass_transform(frozen_default=True)
class Request(ABC, Generic[Reply]):
    """A subclass is a frozen dataclass. Its fields and its reply cross as JSON, by their annotations.

    Alarms store requests, so a `kind` and its fields are part of the stored format. A kind is known once its module
    has been imported, which `import flarestep` has to see to. With `writes=False` a request promises to change nothing,
    and a store takes no write lock for it.
    """

    kind: ClassVar[str]
    writes: ClassVar[bool]

    def __init_subclass__(cls, *, kind: str, writes: bool = True) -> None:
        super().__init_subclass__()
        cls.kind, cls.writes = kind, writes
        _KINDS[kind] = dataclasses.dataclass(frozen=True)(cls)

    @abstractmethod
    def decide(self, cell: Cell) -> Reply:
        """Read and change the cell, and nothing else: no I/O, no clock but `cell.now`, and no `except BaseException`.

        It may be run several times for one `ask`, and only the last counts. If it raises, nothing has changed, and the
        asker gets the error. A request whose reply was lost is asked again, so a repeat must do no harm.
        """


def write_request(request: Request[Any]) -> str:
    return f"{request.kind} {_schema(request.kind).dump_json(request).decode()}"


def read_request(text: str) -> Request[Any]:
    kind, _, fields = text.partition(" ")
    if kind not in _KINDS:
        raise InvalidInputError(f"The coordinator does not know the request {show(kind)}. Upgrade flarestep here.")
    request: Request[Any] = _schema(kind).validate_json(fields)
    return request


@cache
def _schema(kind: str) -> pydantic.TypeAdapter[Any]:
    return pydantic.TypeAdapter(_KINDS[kind])


@cache
def reply_schema(kind: str) -> pydantic.TypeAdapter[Any]:
    return pydantic.TypeAdapter(get_type_hints(_KINDS[kind].decide)["return"])


def sortable(number: int) -> str:
    """A number from 0 to 10**16 - 1 as part of a rank, so that ranks sort as the numbers do."""
    if not 0 <= number < 10**16:
        raise InvalidInputError(f"The number {number} cannot be part of a rank. Use 0 to 10**16 - 1.")
    return f"{number:016d}"


def check_name(name: str, what: str) -> str:
    if not 0 < len(name) <= _MAX_NAME or "\0" in name or LAST in name:
        raise InvalidInputError(f"The {what} {show(name)} is not legal. Use 1 to {_MAX_NAME:,} characters, and no NUL.")
    name.encode()  # half a surrogate pair raises here, before anything is written
    return name


def _check_size(text: str, what: str) -> str:
    if (size := byte_size(text)) > MAX_TEXT_BYTES:
        raise InvalidInputError(f"The {what} is {size:,} bytes; the limit is {MAX_TEXT_BYTES:,}. Store less in it.")
    return text


class Cell:
    """Reads see the changes made so far. Each costs the same however many items, and however many cells, there are.

    A cell with no state, items, alarms or watches takes no room anywhere. On Redis each read that depends on an earlier
    one can cost a round trip, so read a window at once and not its items one by one.
    """

    def __init__(self, key: str, now: int, source: Source) -> None:
        self.key = key
        self.now = now
        """The backend's time, in epoch milliseconds."""
        self._draft = Draft(source)
        self.state: dict[str, Any] = loads(self._draft.state() or "{}")
        """Plain JSON, to change in place. It is read and written whole, so whatever grows belongs in items."""

    def get(self, rank: str) -> str | None:
        return self._draft.get(rank)

    def first(self, limit: int, prefix: str = "", *, after: str | None = None) -> list[Item]:
        """The lowest items whose ranks begin with `prefix`, in order. `after` is a whole rank, and is left out."""
        return self._draft.scan(prefix if after is None else max(prefix, after + "\1"), prefix + LAST, limit, False)

    def last(self, limit: int, prefix: str = "") -> list[Item]:
        """The highest items whose ranks begin with `prefix`, the highest first."""
        return self._draft.scan(prefix, prefix + LAST, limit, True)

    def put(self, rank: str, value: str) -> None:
        """Add or replace an item. Ranks sort as Python's strings do, and prefixes keep several lists in one cell."""
        self._draft.edits[check_name(rank, "rank")] = _check_size(value, "item")

    def remove(self, rank: str) -> None:
        self._draft.edits[check_name(rank, "rank")] = None

    def trim(self, prefix: str = "", *, before: str | None = None) -> None:
        """Remove, unread, the items whose ranks begin with `prefix`. The whole rank `before` and those above stay."""
        self._draft.trim(prefix, prefix + LAST if before is None else min(before, prefix + LAST))

    def clear(self) -> None:
        """Remove the state, the items, the alarms, the watches and the owner. What was sent or started still goes."""
        self.state = {}
        self._draft.clear()

    def send(self, run: RunAddress, event_type: str, event: Event) -> None:
        """Post an event, which is dropped only if the run has ended or is gone. A run gets its events in order.

        On a store that is part of the same transaction. On Cloudflare it follows, and is tried until it succeeds, so
        the run may get a copy. Give the event an id that a repeat of the request would give it too.
        """
        self._draft.letters.append(Letter(run, event_type, event))

    def start(self, envelope: Envelope) -> None:
        """Start a run unless its id exists, as surely as `send` posts, and before any event that this request sends."""
        self._draft.starts.append(envelope)

    def fate_of(self, run: RunAddress) -> Fate:
        """On a store this holds until the change is made. On Cloudflare it costs a call, and was so a moment ago."""
        return self._draft.fate_of(run)

    def set_alarm(self, at: int, request: Request[Any], name: str = "") -> None:
        """Have this cell asked `request`, once, at that time or soon after. It replaces the alarm of that name.

        Self-hosted, any worker rings it. If the request raises, that is logged and it is asked again later.
        """
        self._set(f"alarm:{name}", Alarm(write_request(request), max(int(at), 0)))

    def cancel_alarm(self, name: str = "") -> None:
        self._draft.alarms[f"alarm:{name}"] = None

    def watch(self, run: RunAddress, request: Request[Any], *, every: int = 30 * SECOND) -> None:
        """Have this cell asked `request`, once, when the run has ended or is gone. It replaces the run's last watch.

        A store knows at once. Cloudflare tells nobody, so the object looks `every` so many milliseconds, which costs a
        request each time, and also when an event that it sends is refused. A run that ends by itself should therefore
        say so, and leave to this what it cannot report. Watching again never puts the next look off.
        """
        self._set(f"end:{run.instance_id}", Alarm(write_request(request), None, run, every))

    def unwatch(self, run: RunAddress) -> None:
        self._draft.alarms[f"end:{run.instance_id}"] = None

    def belong_to(self, run: RunAddress) -> None:
        """Be cleared when this run, and no earlier owner, is pruned. On Cloudflare that is within a day of it."""
        self._set(OWNER, Alarm(write_request(Clear()), None, run, DAY))

    def expire_at(self, at: int | None) -> None:
        """Be cleared at that time or soon after, and not at one given earlier. None is never."""
        self._draft.alarms["expiry"] = None if at is None else Alarm(write_request(Clear()), max(int(at), 0))

    def _set(self, name: str, alarm: Alarm) -> None:
        _check_size(alarm.request, "alarm's request")
        self._draft.alarms[check_name(name, "alarm's name")] = alarm


class Clear(Request[None], kind="clear"):
    def decide(self, cell: Cell) -> None:
        cell.clear()


def decide(key: str, request: Request[Reply], now: int, source: Source) -> tuple[Reply, Draft]:
    """For backends: the reply, and the change that they are to make before they give it."""
    cell = Cell(check_name(key, "key"), now, source)
    reply, draft = request.decide(cell), cell._draft
    draft.set_state(_check_size(dumps(cell.state), "state") if cell.state else None)
    if not request.writes and draft.has_changes:
        raise InvalidInputError(f"The request {request.kind} changed its cell. Declare it without writes=False.")
    return reply, draft
