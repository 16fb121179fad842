"""What a client can learn about a run."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import datetime
from enum import StrEnum
from typing import Any, Literal, TypeAlias

from flarestep.core.model._envelope import Envelope, RunAddress
from flarestep.core.model._failure import Failure
from flarestep.core.model._holds import Hold, holds_among
from flarestep.core.model._packing import unpack
from flarestep.core.model._records import MAX_EARLIER_ERRORS, EarlierError, read_record
from flarestep.core.model._skipped import SkippedEvent
from flarestep.core.model._unread import UnreadEvent
from flarestep.core.values._codec import UnfitValueError, plain_value
from flarestep.core.values._durations import to_epoch_millis
from flarestep.core.values._errors import InvalidInputError, WorkflowError, show
from flarestep.core.values._names import to_run_id
from flarestep.core.values._retry_after import RetryAfter
from flarestep.core.values._sealed import is_sealed
from flarestep.core.values._tags import terms_of

StepKind: TypeAlias = Literal["step", "sleep", "wait", "undo"]
StepState: TypeAlias = Literal["running", "waiting", "complete", "failed", "in-doubt"]
Pending: TypeAlias = Literal["pause", "cancel", "undo"]

DELAYED_START = "sdk scheduledAt"  # the name that the TypeScript SDK gives this sleep
UNDID_THE_REST = '"all"'
"""The output of an undo on Cloudflare that has run the undos of earlier steps too, which then have no entries."""


class State(StrEnum):
    QUEUED = "queued"
    SCHEDULED = "scheduled"
    RUNNING = "running"
    WAITING = "waiting"
    PAUSED = "paused"
    BLOCKED = "blocked"
    COMPLETE = "complete"
    FAILED = "failed"
    CANCELLED = "cancelled"
    UNKNOWN = "unknown"

    @property
    def finished(self) -> bool:
        return self in _FINISHED

    @classmethod
    def read(cls, text: object) -> State:
        """Accept Cloudflare's and the TypeScript SDK's words as well as our own."""
        return _SPELLINGS.get(str(text).strip().lower(), cls.UNKNOWN)


_FINISHED = frozenset({State.COMPLETE, State.FAILED, State.CANCELLED})
_SPELLINGS = {state.value: state for state in State} | {
    "waitingforpause": State.RUNNING,
    "rollingback": State.RUNNING,
    "completed": State.COMPLETE,
    "success": State.COMPLETE,
    "errored": State.FAILED,
    "dead": State.FAILED,
    "canceled": State.CANCELLED,
    "terminated": State.CANCELLED,
}
TROUBLED = (State.WAITING, State.BLOCKED, State.FAILED)
"""The states of a run that is in trouble. A waiting run is so only if it waits to try something again."""


def check_state(text: object) -> State:
    if (state := State.read(text)) is State.UNKNOWN:
        raise InvalidInputError(f"The state {show(text)} is unknown. Use one of {', '.join(list(State)[:-1])}.")
    return state


@dataclass(frozen=True, slots=True)
class RunStatus:
    workflow: str
    instance_id: str
    state: State
    output_json: str | None = None
    error: Failure | None = None
    holds: tuple[Hold, ...] = ()
    created_at: datetime | None = None
    updated_at: datetime | None = None
    unserved: bool = False
    """The run is overdue, and no live worker has its workflow. Only a self-hosted store can tell."""
    skipped_events: tuple[SkippedEvent, ...] = ()
    """The latest events that did not fit the model of their wait, oldest first."""
    unread_events: tuple[UnreadEvent, ...] = ()
    """The events that a finished run never read."""
    key: str | None = None
    """The idempotency key that the run was dispatched with, if it was given one."""
    tags: Mapping[str, str] = field(default_factory=dict, hash=False)
    cause: str | None = None
    """Why the run has failed, is blocked or is retrying, in words that others share: `TimeoutError in charge`."""
    troubled_at: datetime | None = None
    """When it failed, or was first blocked or retrying for that cause."""

    @property
    def id(self) -> str:
        return to_run_id(self.workflow, self.instance_id)

    @property
    def output(self) -> Any:
        """The output as plain JSON values. `Run.result` gives it with its declared type."""
        return None if self.output_json is None else plain_value(self.output_json)

    @property
    def blocked_step(self) -> str | None:
        return next((hold.step for hold in self.holds if hold.blocks), None)

    @property
    def retrying(self) -> bool:
        """Whether the run waits to try something again. On Cloudflare only a listing can tell."""
        return self.state is State.WAITING and self.cause is not None

    @property
    def settled(self) -> bool:
        """Whether waiting longer is pointless: the run has ended, or needs an operator."""
        return self.state.finished or self.state is State.BLOCKED

    def to_error(self) -> RunFailedError | StepBlockedError:
        """Why a settled run has no result."""
        run = RunAddress(self.workflow, self.instance_id)
        if self.state is State.BLOCKED:
            advice = " ".join(str(hold) for hold in self.holds if hold.blocks)
            return StepBlockedError(f"The {run} is blocked. {advice}", self)
        ending = "failed" if self.state is State.FAILED else f"was {self.state}"
        return RunFailedError(f"The {run} {ending}. {self.error or ''}".strip(), self)


@dataclass(slots=True)
class StepInfo:
    """One entry of a run's history."""

    name: str
    kind: StepKind
    state: StepState
    attempts: int = 0
    started_at: datetime | None = None
    ended_at: datetime | None = None
    wake_at: datetime | None = None
    output_json: str | None = None
    error: Failure | None = None
    side_effect: bool = False
    undoable: bool = False
    """A backend that cannot tell says False. The record says so too."""
    record: str | None = field(default=None, repr=False)
    """A finished step's outcome as it is stored, which is what a replay reads."""
    event_id: str | None = None
    sent_at: datetime | None = None
    """These two are of the event that a wait took, where the backend shows them."""
    event_type: str | None = None
    expects: str | None = None
    """These two are the type and the shape of the event that an open wait is for, where the backend shows them."""
    earlier_errors: tuple[EarlierError, ...] = ()
    """Those of the latest attempts after which the step was tried again."""

    def note_failed_attempt(self, error: Failure | None, at: datetime | None) -> None:
        """For a backend that logs each attempt. Those that only put the step off have no failure of its own."""
        if error is not None and error.kind == "exhausted" and error.type != RetryAfter.__name__:
            latest = (*self.earlier_errors, EarlierError.of(error, error.attempts, at))
            self.earlier_errors = latest[-MAX_EARLIER_ERRORS:]

    def absorb(self, record_text: str) -> None:
        """Take the outcome from a stored record. To an engine, a recorded failure is a step that succeeded."""
        if is_sealed(whole := unpack(record_text)):  # it is yet to be opened, or cannot be
            self.record = whole
            return
        try:
            record = read_record(whole)
            if record.kind in ("failure", "doubt"):
                self.state = "failed" if record.kind == "failure" else "in-doubt"
                self.error = record.failure
            else:
                self.output_json = record.json if record.kind == "value" else f'{{"blob":{record.json}}}'
            self.record = whole
        except (UnfitValueError, ValueError):  # not one of our records, or cut short by the service
            self.output_json = None


@dataclass(frozen=True, slots=True)
class History:
    """A run's steps in the order they began, and what was dispatched."""

    steps: list[StepInfo]
    envelope: Envelope | None = None
    complete: bool = True
    """False where the backend could not vouch that no step is missing."""
    cursor: str | None = None
    """Of a page of steps: pass it back for the next. It is None after the last."""
    total: int | None = None
    """Of a page of steps: how many the whole history has."""
    pending: Pending | None = None
    """What an unfinished run is on its way to. It is `undo` if the run has failed, or if the backend does not say."""
    buffered: tuple[UnreadEvent, ...] = ()
    """The events that an unfinished run has not read, operators' answers among them. Only a store can tell."""

    @property
    def doubts(self) -> tuple[Hold, ...]:
        """The effects that wait for an operator. A store's status lacks them while another branch keeps it running."""
        waits = (step.name for step in self.steps if step.state == "waiting" and self.pending in (None, "pause"))
        return tuple(hold for hold in holds_among(waits) if hold.state == "unresolved")


@dataclass(frozen=True, slots=True)
class StepWindow:
    """Asks for a page of a history."""

    limit: int
    after: int | None = None
    """The position of the last step of the page before."""
    newest_first: bool = False


@dataclass(frozen=True, slots=True)
class RunFilter:
    """Picks the runs that meet all its conditions. Every bound in time is open."""

    workflow: str | None = None
    state: State | None = None
    created_after: int | None = None
    created_before: int | None = None
    tags: Mapping[str, str] = field(default_factory=dict, hash=False)
    key: str | None = None
    """An idempotency key or a run id."""
    cause: str | None = None
    troubled_after: int | None = None
    troubled_before: int | None = None
    retrying: bool = False

    @property
    def is_of_trouble(self) -> bool:
        """Whether it picks only runs that have a cause. Those are ordered by `troubled_at`, and not by creation."""
        details = (self.cause, self.troubled_after, self.troubled_before)
        return self.retrying or self.state in (State.FAILED, State.BLOCKED) or details != (None, None, None)

    @property
    def states(self) -> list[State]:
        """Those that a run which it picks can be in."""
        possible = [State.WAITING] if self.retrying else TROUBLED if self.is_of_trouble else State
        return [state for state in possible if self.state in (None, state)]

    def admits(self, run: RunStatus) -> bool:
        """Whether the run meets every condition but `key`."""
        return (
            self.workflow in (None, run.workflow)
            and run.state in self.states
            and set(terms_of(self.tags)) <= set(terms_of(run.tags))
            and _is_between(self.created_after, run.created_at, self.created_before)
            and (not self.is_of_trouble or (run.cause is not None and self.cause in (None, run.cause)))
            and _is_between(self.troubled_after, run.troubled_at, self.troubled_before)
        )


def _is_between(after: int | None, moment: datetime | None, before: int | None) -> bool:
    if moment is None:
        return after is None and before is None
    millis = to_epoch_millis(moment)
    return (after is None or after < millis) and (before is None or millis < before)


@dataclass(frozen=True, slots=True)
class RunPage:
    """Runs, newest first. Pass `cursor` back for the next page; it is None after the last."""

    runs: list[RunStatus]
    cursor: str | None


class RunFailedError(WorkflowError):
    """The awaited run failed or was cancelled. `status.error` says why."""

    def __init__(self, message: str, status: RunStatus) -> None:
        super().__init__(message)
        self.status = status


class StepBlockedError(WorkflowError):
    """The awaited run needs an operator. `status.blocked_step` names the step."""

    def __init__(self, message: str, status: RunStatus) -> None:
        super().__init__(message)
        self.status = status
