"""How envelopes and events are written into a store.

Both are a line of JSON, a newline, and then the payload as it came, so that storing it needs no parsing or quoting.
"""

import os
from collections.abc import Iterable, Sequence
from itertools import count
from typing import Any

from flarestep.core.model._envelope import Envelope, RunAddress
from flarestep.core.model._failure import Failure
from flarestep.core.model._keys import Role, StepKey
from flarestep.core.model._records import kind_of, read_record, write_record
from flarestep.core.model.finding._causes import RERUN_CAUSE, cause_of_failure, is_rerun_sleep
from flarestep.core.model.finding._labels import write_labels
from flarestep.core.ports import Delivery, Entry, Event, HeldEvent
from flarestep.core.values._codec import Codec
from flarestep.core.values._errors import InvalidInputError
from flarestep.core.values._json import dumps, loads
from flarestep.runtime._rows import EventRow, NewRun, Progress, StepRow

STORED_ENVELOPE_FORMAT = 2
"""Format 1 has a head of seven fields. Format 2 adds an object, whose unknown keys a reader ignores."""


def fresh_salt() -> str:
    return os.urandom(8).hex()


def new_run(envelope: Envelope, salt: str, starter_id: str | None = None) -> NewRun:
    tags = {"tags": envelope.tags} if envelope.tags else {}
    head = (
        envelope.name,
        envelope.trace_id,
        envelope.idempotency_key,
        envelope.created_millis,
        envelope.scheduled_millis,
        envelope.metadata,
        envelope.parent,
        {"v": STORED_ENVELOPE_FORMAT, "salt": salt, **envelope.order, **tags},
    )
    text = f"{dumps(head)}\n{envelope.payload_json}"
    parent_id = envelope.parent and envelope.parent.instance_id
    return NewRun(
        envelope.id,
        envelope.name,
        text,
        envelope.scheduled_millis,
        parent_id,
        starter_id,
        envelope.priority,
        envelope.group,
        write_labels(envelope),
    )


def read_envelope(instance_id: str, text: str) -> Envelope:
    head, _, payload = text.partition("\n")
    name, trace_id, key, created, scheduled, metadata, parent, *added = loads(head)
    extras: dict[str, Any] = added[0] if added else {"v": 1}
    if extras["v"] > STORED_ENVELOPE_FORMAT:
        raise InvalidInputError(
            f"The {RunAddress(name, instance_id)} is stored in format {extras['v']}, which is newer. Upgrade flarestep."
        )
    parent = parent and RunAddress(*parent)
    salt, priority, group = extras.get("salt", ""), extras.get("priority", 0), extras.get("group")
    tags = extras.get("tags") or {}
    return Envelope(
        instance_id,
        name,
        payload,
        trace_id,
        key,
        created,
        scheduled,
        metadata,
        parent,
        salt,
        priority,
        group,
        tags=tags,
    )


def write_event(event: Event, sent_at: int) -> str:
    return f"{dumps((event.id, sent_at))}\n{event.json}"


def held_rows(held: Sequence[HeldEvent]) -> list[EventRow]:
    return [EventRow(kind, event.id, write_event(event, sent_at)) for kind, (event, sent_at, _) in held]


def write_awaited(event_type: str, codec: Codec) -> str | None:
    """The data of a wait's row while it is open. Only a person needs it, and so it has none of a reserved type."""
    return None if event_type.startswith("@") else f"{event_type}\n{codec.shape}"


def read_awaited(wait: StepRow) -> tuple[str | None, str | None]:
    """The type of the event, and its shape."""
    event_type, _, shape = (wait.data or "").partition("\n")
    return event_type or None, shape or None


def read_delivery(wait: StepRow) -> Delivery | None:
    if wait.data is None or wait.progress is not Progress.DONE:
        return None
    head, _, payload = wait.data.partition("\n")
    event_id, sent_at = loads(head) if head else ("", wait.ended_at or 0)  # the store's own events are empty
    return Delivery(Event(event_id, payload or "null"), sent_at, wait.started_at)


_CLAIM = "claim:"  # no record begins so, and history therefore finds no outcome in it


def write_claim(fingerprint: str) -> str | None:
    """The data of a side effect's row from just before its body begins until its outcome is stored."""
    return _CLAIM + fingerprint if fingerprint else None


def read_claim(step: StepRow) -> str:
    return step.data.removeprefix(_CLAIM) if step.data and step.data.startswith(_CLAIM) else ""


def read_journal(rows: Sequence[StepRow]) -> list[Entry]:
    entries = []
    kind: Any
    for row in rows:
        kind, _, name = row.key.partition(":")
        is_taken_back = kind == "step" and not row.attempts and row.progress is not Progress.DONE
        if kind != "undo" and not is_taken_back:
            done = row.progress is Progress.DONE
            record = row.data if done and kind == "step" else None
            entries.append(Entry(kind, name, done, row.claimed, row.undoable, record))
    return entries


def cause_of_retrying(parked: Iterable[StepRow]) -> str | None:
    """Why a run whose steps, sleeps and waits these are waits to try something again, if it does."""
    for row in parked:
        if row.attempts and row.data and kind_of(row.data) == "failure":
            return cause_of_failure(read_record(row.data).failure)
        if is_rerun_sleep(row.key):
            return RERUN_CAUSE
    return None


def retry_note(steps: Sequence[StepRow], failure: Failure | None, now: int) -> StepRow:
    """Tells the next replay which calls to make again, and which to set aside. The store gives it its position."""
    taken = {step.key for step in steps}
    keys = (StepKey.of_run(Role.RETRY, number).id for number in count(1))
    key = next(each for each in keys if each not in taken)
    note = {"again": failure.records if failure else (), "aside": failure.set_aside if failure else ()}
    return StepRow(key, 0, Progress.DONE, 1, now, now, data=write_record("value", dumps(note), now))
