"""What a run needs from its backend (`Engine`), and what a client needs (`Adapter`, `Lister`)."""

from __future__ import annotations

import uuid
from asyncio import Future
from collections.abc import Awaitable, Callable, Coroutine, Sequence
from dataclasses import dataclass
from enum import StrEnum
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, Protocol, TypeAlias, runtime_checkable

from flarestep.core.model._envelope import Envelope, RunAddress
from flarestep.core.model._failure import Failure
from flarestep.core.model._skipped import SkippedEvent
from flarestep.core.model._status import History, RunFilter, RunPage, RunStatus, StepWindow
from flarestep.core.values._codec import PLAIN, Codec
from flarestep.core.values._errors import WorkflowError
from flarestep.core.values._json import check_wrapped_size
from flarestep.core.values._names import check_text

if TYPE_CHECKING:
    from flarestep.core.model.finding._overview import Counts, Overview


class TryAgain(Exception):
    """Ends an attempt and asks the engine for another after a durable delay."""

    def __init__(self, delay_millis: int, failure: Failure) -> None:
        self.delay_millis, self.failure = delay_millis, failure


class Postponed(TryAgain):
    """Ends an attempt that is not to count, since it waits for something or a provider has turned it away."""

    def __init__(self, delay_millis: int, failure: Failure, last_record: str | None = None) -> None:
        super().__init__(delay_millis, failure)
        self.last_record = last_record
        """If there is one, it ends the step once `MOST_POSTPONEMENTS` such have come in a row."""


class Admission(Protocol):
    async def acquire(self) -> None:
        """Raises `Postponed` while the step has to wait."""

    async def release(self) -> None: ...


class UndoFailed(Exception):
    """An undo failed for good. The engine runs no further undo."""

    def __init__(self, failure: Failure) -> None:
        self.failure = failure


Isolation: TypeAlias = Literal["serializable", "repeatable read", "read committed"]


@dataclass(slots=True)
class TransactionCall:
    isolation: Isolation
    is_async: bool
    run: Callable[[Callable[[Any], Awaitable[str]]], Awaitable[str]] | None = None
    """The engine sets it before each attempt. It calls a function with a connection, again after each conflict, and
    commits the writes together with the record that the function returns. It gives the record that was stored."""


@dataclass(slots=True)
class UndoCall:
    attempt: Callable[[str | None, int], Coroutine[Any, Any, None]]
    """Gets the step's record, or None if it has none, and the attempt number. A body in flight ends first."""
    applies: Callable[[str | None], bool]
    """Whether there is anything to undo, given the same record. If not, the engine does not call `attempt`."""
    max_attempts: int
    timeout_millis: int
    is_moot: Callable[[], Awaitable[bool]] | None = None
    """Asks outside the run whether `attempt` would change nothing. For an engine on which an undo bars a retry."""
    transaction: TransactionCall | None = None


@dataclass(slots=True)
class Claim:
    fingerprint: str = ""
    """Is stored with it. Before an attempt whose claim was made earlier, the engine puts back what it stored then."""


@dataclass(slots=True)
class StepCall:
    name: str
    attempt: Callable[[int], Coroutine[Any, Any, str]]
    """Gets the attempt number, from 1. Returns the record to store, failures included, or raises `TryAgain`."""
    max_attempts: int
    timeout_millis: int
    """`attempt` keeps to these two by itself. They are for an engine that has limits of its own to set."""
    claim: Claim | None = None
    """With one, the attempt number is 1 only when no earlier attempt can have begun, in any process."""
    undo: UndoCall | None = None
    skips: SkippedEvent | None = None
    """The event that this step records as skipped. An engine that drops repeated ids has to forget this one."""
    may_wait: bool = False
    """Whether `attempt` may raise `Postponed`, which that of a claimed step never does."""
    before_claim: Admission | None = None
    transaction: TransactionCall | None = None
    """Only where `Services.has_database`. Its outcome is stored as that of a claimed step."""


class Entry(NamedTuple):
    """A step, a sleep or a wait that an earlier execution began."""

    kind: Literal["step", "sleep", "wait"]
    name: str
    done: bool
    """Whether its outcome is stored, so that asking for it again is answered without any waiting."""
    claimed: bool = False
    undoable: bool = False
    """An engine that cannot tell says False. A record says so too."""
    record: str | None = None
    """That of a step which is done. It may be left out unless records were asked for."""


class Event(NamedTuple):
    id: str
    json: str


def make_event(json: str, event_id: str | None = None) -> Event:
    event = Event(uuid.uuid4().hex if event_id is None else check_text(event_id, "event id", 256), json)
    check_wrapped_size(json, "event")
    return event


class Delivery(NamedTuple):
    event: Event
    sent_at: int
    waiting_since: int | None = None
    """When the wait began, if the engine keeps that."""


class HeldEvent(NamedTuple):
    """An event that landed in a wait which nobody needed any more, such as that of a race's loser."""

    type: str
    delivery: Delivery


class StepFuture(Future[str]):
    """What `Engine.do` may return to save a turn of the event loop: it tells one observer the moment it is settled."""

    observer: Callable[[Future[str]], None] | None = None

    def set_result(self, result: str, /) -> None:
        super().set_result(result)
        if self.observer is not None:
            self.observer(self)


class Engine(Protocol):
    """Stores outcomes by name. No name is used twice for one kind of call in one execution.

    A future is settled once its outcome is durable, at once on replay, and never with an exception. When the engine
    aborts or suspends the run, futures simply stay pending, so user code has nothing to catch. Callers do not cancel
    them.
    """

    def do(self, call: StepCall) -> Future[str]: ...

    def sleep(self, name: str, millis: int) -> Future[None]: ...

    def sleep_until(self, name: str, epoch_millis: int) -> Future[None]: ...

    def wait_for_event(
        self, name: str, event_type: str, timeout_millis: int, codec: Codec = PLAIN
    ) -> Future[Delivery | None]:
        """Takes the oldest event of the type; None on timeout. The first timeout given for a name holds.

        `codec` is what will read the event. An engine with room for it keeps its shape, for whoever sends one.
        """

    def now(self) -> int: ...

    async def journal(self, *, with_records: bool = False) -> Sequence[Entry]:
        """All that earlier executions began, in that order. It is asked before any call, and may be asked again."""

    def steps_left(self) -> int | None:
        """How many more steps the run may take, if there is a limit."""


class Action(StrEnum):
    CANCEL = "cancel"
    PAUSE = "pause"
    RESUME = "resume"
    RETRY = "retry"
    RESTART = "restart"
    RESTART_REPEATING_EFFECTS = "restart-repeating-effects"


@runtime_checkable
class Adapter(Protocol):
    """Reaches the runs of one backend. Methods that address a run raise `NotFoundError` if there is none."""

    async def create(self, envelopes: Sequence[Envelope]) -> list[bool | WorkflowError]:
        """For each envelope in order: True if the run is new, False if it existed, or why it was not started."""

    async def status(self, run: RunAddress, wait_seconds: float = 0) -> RunStatus:
        """May hold the answer for up to `wait_seconds` while the run is not settled."""

    async def history(self, run: RunAddress) -> History: ...

    async def send_event(self, run: RunAddress, event_type: str, event: Event) -> None: ...

    async def control(self, run: RunAddress, action: Action) -> None: ...

    def now(self) -> int:
        """The backend's time, in epoch milliseconds, as near as it is known."""

    async def aclose(self) -> None: ...


@runtime_checkable
class Lister(Protocol):
    """Lists runs by workflow, state and time of creation. No other filter is given to one that is not a `Finder`."""

    async def list_runs(self, where: RunFilter, limit: int, cursor: str | None) -> RunPage: ...


@runtime_checkable
class Finder(Lister, Protocol):
    """Has an index of runs, and so honours every filter."""

    async def count_runs(self, where: RunFilter) -> Counts: ...

    async def overview(self, workflow: str | None) -> Overview: ...


@runtime_checkable
class Pager(Protocol):
    """Reads a page of a history for less than the whole would cost."""

    async def history_page(self, run: RunAddress, window: StepWindow) -> History: ...


@runtime_checkable
class Starter(Protocol):
    async def send_or_start(self, envelope: Envelope, event_type: str, event: Event) -> bool:
        """Give the event to the envelope's run, starting that or its next generation if need be. True if it did."""


@runtime_checkable
class Joiner(Protocol):
    async def within(self, transaction: object) -> Adapter:
        """An adapter whose runs and events are part of an application's open transaction. It needs no closing."""


class BlobStore(Protocol):
    """Holds values too large for a step record. A key is an instance id, a slash and hex digits."""

    async def put(self, key: str, text: str) -> None: ...

    async def get(self, key: str) -> str:
        """Raises `NotFoundError` if there is no such blob."""
