"""What the index is told of a run. It holds names and times, and never a payload, a result or an error's message."""

from typing import Any, NamedTuple

from flarestep.core.model._envelope import Envelope, RunAddress
from flarestep.core.model._failure import Failure
from flarestep.core.model._holds import Hold
from flarestep.core.model._status import RunStatus, State
from flarestep.core.model.finding._causes import cause_of
from flarestep.core.model.finding._labels import read_labels, write_labels
from flarestep.core.values._durations import from_epoch_millis
from flarestep.core.values._json import dumps, loads
from flarestep.core.values._names import digest

SHARDS = 8
"""Part of the stored format, since a run's id picks its shard."""
KEY_PREFIX = "index/"
BOOKMARK_PREFIX = "cron-bookmark-"
"""How the id begins of an instance that is no run, and only keeps a schedule's place."""


def shard_of(run: RunAddress) -> int:
    return int(digest("index", run.instance_id)[:8], 16) % SHARDS


def is_indexed(envelope: Envelope) -> bool:
    return not envelope.run_id.startswith(BOOKMARK_PREFIX)


class Standing(NamedTuple):
    state: State
    cause: str | None = None
    outline: str | None = None
    """The error's type and step, and the holds without their reasons."""

    @classmethod
    def of(
        cls, state: State, error: Failure | None = None, holds: tuple[Hold, ...] = (), retrying: str | None = None
    ) -> "Standing":
        cause = cause_of(RunStatus("", "", state, None, error, holds)) or retrying
        named = [(hold.step, hold.state, hold.attempt, hold.event_type, hold.refuses) for hold in holds[:10]]
        return cls(state, cause, dumps((error and (error.type, error.step), named)) if error or holds else None)


class Report(NamedTuple):
    workflow: str
    instance_id: str
    created_at: int
    labels: str | None
    is_first: bool
    """Whether it is of the first generation. If that is newer than the one in the index, the id is in use again."""
    at: int
    """A report never replaces a later one."""
    standing: Standing | None
    """None if it has changed in a way that only Cloudflare knows."""

    @classmethod
    def of(cls, envelope: Envelope, at: int, standing: Standing | None, *, is_first: bool) -> "Report":
        return cls(*envelope.address, envelope.created_millis, write_labels(envelope), is_first, at, standing)

    @classmethod
    def read(cls, fields: list[Any]) -> "Report":
        *head, standing = fields
        return cls._make([*head, standing and Standing(State(standing[0]), *standing[1:])])


LISTED_COLUMNS = "workflow, id, state, created_at, updated_at, labels, cause, troubled_at, outline"


def read_listed(row: list[Any]) -> RunStatus:
    workflow, instance_id, state, created_at, updated_at, labels, cause, troubled_at, outline = row
    error, holds = loads(outline) if outline else (None, ())
    return RunStatus(
        workflow,
        instance_id,
        State(state),
        error=error and Failure(error[0], "", error[1]),
        holds=tuple(Hold(*head, refuses=tuple(refuses)) for *head, refuses in holds),  # type: ignore[misc]
        created_at=from_epoch_millis(created_at),
        updated_at=from_epoch_millis(updated_at),
        cause=cause,
        troubled_at=None if cause is None else from_epoch_millis(troubled_at),
        **read_labels(labels),
    )
