"""What passes through the Store port: runs, steps, events and leases, and a store's answers about them."""

from collections.abc import Sequence
from enum import IntEnum, StrEnum
from operator import attrgetter
from typing import NamedTuple

from flarestep.core.model._status import State
from flarestep.core.values._durations import DAY
from flarestep.core.values._retention import OwnRetention

CANCELLING = "cancel"
"""The `ending` of a run that is to be cancelled. That of a failing run is its failure, as JSON."""

LONG_HISTORY_ROWS = 32
"""From how many steps on a run is costly to load and to replay."""


class Lease(NamedTuple):
    id: str
    epoch: int
    """Rises with each lease of an id, even after a prune. Only a running run's current epoch may write."""


class Signal(IntEnum):
    """What a store tells the holder of a lease. Where several apply, the highest."""

    GO = 0
    PAUSE = 1
    END = 2  # the run has an `ending`
    LOST = 3  # the lease is not current, and nothing was written


class Verdict(StrEnum):
    OK = "ok"
    MISSING = "missing"
    ENDED = "ended"
    NOT_FAILED = "not-failed"
    UNDONE = "undone"
    HAS_EFFECTS = "has-effects"
    CHILD_PRUNED = "child-pruned"


class Progress(IntEnum):
    RUNNING = 0
    WAITING = 1
    DONE = 2


class StepRow(NamedTuple):
    key: str
    """`kind:name`, where the kind is step, sleep, wait or undo."""
    position: int
    progress: Progress
    attempts: int
    started_at: int
    ended_at: int | None = None
    wake_at: int | None = None
    claimed: bool = False
    undoable: bool = False
    data: str | None = None


STEP_ORDER = attrgetter("position", "key")


class NewRun(NamedTuple):
    id: str
    workflow: str
    envelope: str
    start_at: int | None = None
    parent_id: str | None = None
    """The run that awaits this one."""
    starter_id: str | None = None
    """The run whose step dispatched this one, and would do so again after a restart."""
    priority: int = 0
    group: str | None = None
    labels: str | None = None
    """As `write_labels` gives them. The run keeps them through all its generations, and `tags_among` are indexed."""


class Retention(NamedTuple):
    """For how many milliseconds a finished run is kept."""

    usual: int = 7 * DAY
    failed: int = 30 * DAY

    def of(self, state: State) -> int:
        return self.failed if state is State.FAILED else self.usual

    def under(self, own: OwnRetention) -> "Retention":
        return Retention(self.usual if own.usual is None else own.usual, own.of_failed(self.failed))


DEFAULT_RETENTION = Retention()


class RunRow(NamedTuple):
    id: str
    workflow: str
    state: State
    created_at: int
    updated_at: int
    due: int | None
    output: str | None
    error: str | None
    holds: Sequence[str]
    skipped: tuple[str, ...] = ()
    """The lines given to `skip_event`, oldest first."""
    unread: tuple[tuple[str, str], ...] = ()
    """The types and ids of a finished run's unconsumed events, as `MAX_UNREAD_EVENTS` says. Reserved ones are not."""
    labels: str | None = None
    cause: str | None = None
    """What `park` or `finish` was last given, until the run is reopened. It counts only in a `TROUBLED` state."""
    troubled_at: int | None = None


class StepPage(NamedTuple):
    envelope: str
    steps: Sequence[StepRow]
    total: int
    has_more: bool


class Outlook(NamedTuple):
    """What lies ahead of an unfinished run."""

    pausing: bool = False
    is_cancelling: bool = False
    is_failing: bool = False
    unread: tuple[tuple[str, str], ...] = ()
    """As in `RunRow`, but with the reserved events too. Those of the store's own have an empty id."""


class EventRow(NamedTuple):
    """An event that a wait consumed, to be put back in front of those of its type. It is not if its id is unknown."""

    type: str
    id: str
    data: str


class LongHistory(NamedTuple):
    """Stands in for `LONG_HISTORY_ROWS` steps or more, which the worker may still have. If not, it reads `history`."""

    last_epoch: int
    """That of the lease before this one. If it ended with `park`, nothing has changed the steps since."""


class LeasedRun(NamedTuple):
    lease: Lease
    envelope: str
    steps: Sequence[StepRow] | LongHistory
    recoveries: int
    """Leases that have run out since a step was last done."""
    ending: str | None
    pausing: bool
    digest_key: str = ""
    """That of an encrypted run, which is given where its envelope is opened."""


class LeasedRuns(NamedTuple):
    runs: Sequence[LeasedRun]
    next_due: int | None
    """The earliest `due` among the candidates, after these leases."""
