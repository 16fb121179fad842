"""The envelope: one request to run a workflow, and its form on the wire."""

from __future__ import annotations

import uuid
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any, NamedTuple

from flarestep.core.model._spans import trace_dispatch
from flarestep.core.values._codec import encode_metadata, plain_value
from flarestep.core.values._durations import (
    CENTURY,
    DAY,
    Duration,
    Time,
    from_epoch_millis,
    to_epoch_millis,
    to_iso,
    to_millis,
)
from flarestep.core.values._errors import InvalidInputError, show
from flarestep.core.values._formats import ENVELOPE_FORMAT
from flarestep.core.values._json import (
    MAX_DEPTH,
    MAX_MESSAGE_BYTES,
    byte_size,
    check_limits,
    dumps,
    loads,
    survives_javascript,
)
from flarestep.core.values._names import check_id, check_text, id_for_key, to_instance_id, to_run_id
from flarestep.core.values._order import check_group, check_priority
from flarestep.core.values._retention import OwnRetention
from flarestep.core.values._tags import MAX_WITH_INHERITED, Tags, check_tags
from flarestep.core.values.exact._notes import without_notes

MAX_ENVELOPE_BYTES = MAX_MESSAGE_BYTES - 256  # a request adds a few bytes around it
MADE_UP_KEY = "idem_"
"""How the idempotency key begins of a run that was dispatched without one."""
_RESERVED = "flarestep"


class RunAddress(NamedTuple):
    workflow: str
    instance_id: str

    def __str__(self) -> str:
        return f'run "{to_run_id(self.workflow, self.instance_id)}" of "{self.workflow}"'


@dataclass(slots=True)
class Envelope:
    """What was dispatched. `id` is the instance id, and the payload is held as its exact JSON text."""

    id: str
    name: str
    payload_json: str
    trace_id: str
    idempotency_key: str
    created_millis: int
    scheduled_millis: int | None = None
    metadata: dict[str, Any] = field(default_factory=dict)
    parent: RunAddress | None = None
    """The run that awaits this one."""
    salt: str = ""
    """Sets a stored run apart from any other that has had its id. The backend gives it, and no dispatch sends it."""
    priority: int = 0
    """Higher goes first."""
    group: str | None = None
    """Within a priority, the groups of a workflow take turns."""
    origin: str | None = None
    """On Cloudflare, the id of the run that this instance is a generation of, if the coordinator started it."""
    tags: dict[str, str] = field(default_factory=dict)
    retention: OwnRetention | None = field(default=None, compare=False)
    """Its workflow's, for a backend that has to know when the run is created. It is neither sent nor stored."""

    @property
    def address(self) -> RunAddress:
        return RunAddress(self.name, self.id)

    @property
    def run_id(self) -> str:
        return to_run_id(self.name, self.id)

    @property
    def given_key(self) -> str | None:
        """The idempotency key, unless it was made up for want of one."""
        return None if self.idempotency_key.startswith(MADE_UP_KEY) else self.idempotency_key

    @property
    def payload(self) -> Any:
        return plain_value(self.payload_json)

    @property
    def created_at(self) -> datetime:
        return from_epoch_millis(self.created_millis)

    @property
    def scheduled_at(self) -> datetime | None:
        """When a delayed run, or a cron occurrence, was due."""
        return None if self.scheduled_millis is None else from_epoch_millis(self.scheduled_millis)

    @property
    def order(self) -> dict[str, Any]:
        """The priority and the group, each only if it is set."""
        order: dict[str, Any] = {"priority": self.priority} if self.priority else {}
        if self.group is not None:
            order["group"] = self.group
        return order

    def to_json(self) -> str:
        """The wire form. `payload` is a plain object; where that is not exact, the text also travels in `metadata`."""
        text = self.payload_json
        plain = without_notes(text)
        if text[0] == "{" and plain == text and survives_javascript(text):
            return self._join(text, None)
        if plain[0] == "{" and byte_size(both := self._join(plain, text)) <= MAX_ENVELOPE_BYTES:
            return both
        return self._join("{}", text)

    def _join(self, payload: str, exact_payload: str | None) -> str:
        head: dict[str, Any] = {
            "id": self.id,
            "name": self.name,
            "traceId": self.trace_id,
            "idempotencyKey": self.idempotency_key,
            "createdAt": to_iso(self.created_millis),
        }
        if self.scheduled_millis is not None:
            head["scheduledAt"] = to_iso(self.scheduled_millis)
        reserved = self.order
        if exact_payload is not None:
            reserved["payload"] = exact_payload
        if self.metadata and not survives_javascript(exact_metadata := dumps(self.metadata)):
            reserved["metadata"] = exact_metadata
        if self.parent:
            reserved["parent"] = list(self.parent)
        if self.origin:
            reserved["origin"] = self.origin
        if self.tags:
            reserved["tags"] = self.tags
        if reserved or self.metadata:
            head["metadata"] = self.metadata | ({_RESERVED: {"v": ENVELOPE_FORMAT, **reserved}} if reserved else {})
        return f'{dumps(head)[:-1]},"payload":{payload}}}'

    def check_size(self) -> Envelope:
        # Escaping at most doubles the text, so a small envelope needs no measuring.
        if len(self.payload_json) < 64_000 and not self.metadata:
            return self
        if (size := byte_size(self.to_json())) > MAX_ENVELOPE_BYTES:
            raise InvalidInputError(
                f"The envelope of {self.address} is {size:,} bytes; the limit is {MAX_ENVELOPE_BYTES:,} (about 1 MiB). "
                "Store the data elsewhere and pass a reference."
            )
        return self

    @classmethod
    def from_wire(cls, data: Any, *, now: int, instance_id: str | None = None) -> Envelope:
        """Read a parsed envelope. With `instance_id`, the run already exists under that id."""
        if not isinstance(data, dict):
            raise InvalidInputError(f"An envelope is a JSON object, not {type(data).__name__}.")
        name = check_text(data.get("name"), "workflow name", 256)
        identity = instance_id or to_instance_id(name, check_id(data.get("id")))
        payload, metadata = _object(data, "payload"), dict(_object(data, "metadata"))
        reserved = _read_reserved(metadata.pop(_RESERVED, None))
        created, scheduled = _given(data, "createdAt"), data.get("scheduledAt")
        return cls(
            id=identity,
            name=name,
            payload_json=reserved.get("payload") or write_parsed(payload, "payload"),
            trace_id=check_text(_given(data, "traceId", f"trace_{identity}"), "traceId", 256),
            idempotency_key=check_text(_given(data, "idempotencyKey", MADE_UP_KEY + identity), "idempotencyKey", 512),
            created_millis=now if created is None else to_epoch_millis(created, "createdAt"),
            scheduled_millis=None if scheduled is None else _check_horizon(scheduled, "scheduledAt", now),
            metadata=loads(reserved["metadata"]) if "metadata" in reserved else metadata,
            parent=_read_parent(*reserved["parent"]) if "parent" in reserved else None,
            priority=check_priority(reserved.get("priority", data.get("priority"))),
            group=check_group(reserved.get("group", data.get("group"))),
            origin=check_text(reserved["origin"], "first generation's id", 271) if "origin" in reserved else None,
            tags=check_tags(reserved["tags"], MAX_WITH_INHERITED)
            if "tags" in reserved
            else check_tags(data.get("tags")),
        )

    def check_received(self) -> Envelope:
        """Hold an envelope from another sender to the limits that `make_envelope` applies."""
        check_json(self.payload_json, "payload")
        check_json(write_parsed(self.metadata, "metadata"), "metadata")
        return self.check_size()


def write_parsed(value: Any, what: str) -> str:
    """The text of a value that was read from JSON. In a Worker, pydantic reads deeper nesting than it can write."""
    try:
        return dumps(value)
    except ValueError:
        raise InvalidInputError(f"The {what} is nested more than {MAX_DEPTH} levels deep. Flatten it.") from None


def check_json(text: str, what: str) -> str:
    """Hold text from another sender to the limits. A number such as 1e999 has become Infinity by now."""
    try:
        loads(text)
    except ValueError as error:
        raise InvalidInputError(f"The {what} is not finite JSON: {error}. Send numbers that fit a double.") from None
    return check_limits(text, what)


def _given(data: dict[str, Any], key: str, default: str | None = None) -> Any:
    return default if data.get(key) in (None, "") else data[key]


def _read_parent(workflow: str, instance_id: str) -> RunAddress:
    return RunAddress(check_text(workflow, "parent's workflow name", 256), check_text(instance_id, "parent's id", 271))


def _object(data: dict[str, Any], key: str) -> dict[str, Any]:
    value = data.get(key)
    if value is None:
        return {}
    if not isinstance(value, dict):
        raise InvalidInputError(f"The envelope's {key} is a {type(value).__name__}. Send a JSON object.")
    return value


def _read_reserved(reserved: Any) -> dict[str, Any]:
    match reserved:
        case None:
            return {}
        case {"v": int(version)} if version > ENVELOPE_FORMAT:
            raise InvalidInputError(f"The envelope is in format {version}, which is newer. Upgrade flarestep here.")
        case {"v": int()} if _is_well_formed(reserved):
            return dict(reserved)
    raise InvalidInputError(f"The metadata key '{_RESERVED}' is reserved and holds {show(reserved)}. Rename it.")


def _is_well_formed(reserved: dict[str, Any]) -> bool:
    match reserved.get("payload", ""), reserved.get("metadata", "{}"), reserved.get("parent", ["", ""]):
        case str(), str(metadata), [str(), str()]:
            try:
                return isinstance(exact := loads(metadata), dict) and _RESERVED not in exact
            except ValueError:
                return False
    return False


def _check_horizon(moment: Time, what: str, now: int) -> int:
    millis = to_epoch_millis(moment, what)
    if millis > now + CENTURY:
        raise InvalidInputError(f"The {what} {show(moment)} is over {CENTURY // DAY} days ahead. Choose a nearer one.")
    return max(millis, 0)


def make_envelope(
    workflow: str,
    payload_json: str,
    now: int,
    *,
    id: str | None = None,
    idempotency_key: str | None = None,
    delay: Duration | None = None,
    at: Time | None = None,
    trace_id: str | None = None,
    metadata: dict[str, Any] | None = None,
    parent: RunAddress | None = None,
    priority: int | None = None,
    group: str | None = None,
    tags: Tags | None = None,
) -> Envelope:
    if id is not None and idempotency_key is not None:
        raise InvalidInputError("Both id= and idempotency_key= name the run, so they could disagree. Pass one.")
    if delay is not None and at is not None:
        raise InvalidInputError("Both delay= and at= say when the run starts. Pass one.")
    if metadata is not None and _RESERVED in (metadata := encode_metadata(metadata)):
        raise InvalidInputError(f"The metadata key '{_RESERVED}' is reserved. Rename it.")
    fresh = str(uuid.uuid4())
    if idempotency_key is not None:
        instance_id = id_for_key(workflow, _wire_text(idempotency_key, "idempotency key", 512))
    else:
        instance_id = f"wf_{fresh}" if id is None else to_instance_id(workflow, check_id(id))
    scheduled = None if at is None else _check_horizon(at, "start time", now)
    if delay is not None and (wait := to_millis(delay, "delay", longest=CENTURY)):
        scheduled = now + wait
    trace = f"trace_{fresh}" if trace_id is None else _wire_text(trace_id, "trace id", 256)
    key = idempotency_key or MADE_UP_KEY + fresh
    envelope = Envelope(instance_id, workflow, payload_json, trace, key, now, scheduled, metadata or {}, parent)
    if priority is not None or group is not None:
        envelope.priority, envelope.group = check_priority(priority), check_group(group)
    if tags is not None:
        envelope.tags = check_tags(tags)
    trace_dispatch(envelope)
    return envelope.check_size()


def _wire_text(text: object, what: str, limit: int) -> str:
    checked = check_text(text, what, limit)
    if checked != checked.strip():
        raise InvalidInputError(f"The {what} {show(checked)} starts or ends with white space. Strip it.")
    return checked
