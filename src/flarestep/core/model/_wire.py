"""Statuses and histories as the dispatch endpoint sends them. The TypeScript SDK ignores the keys it does not know."""

import dataclasses
from contextlib import suppress
from datetime import UTC, datetime
from typing import Any

from flarestep.core.model._envelope import Envelope, RunAddress
from flarestep.core.model._failure import Failure
from flarestep.core.model._holds import Hold
from flarestep.core.model._records import EarlierError
from flarestep.core.model._skipped import SkippedEvent
from flarestep.core.model._status import History, RunStatus, State, StepInfo
from flarestep.core.model._unread import UnreadEvent
from flarestep.core.values._durations import to_epoch_millis, to_iso, wall_clock
from flarestep.core.values._json import dumps, loads, unwrap_exact

_STEP_FIELDS = [field.name for field in dataclasses.fields(StepInfo)]


def write_status(status: RunStatus, shown_id: str) -> str:
    data: dict[str, Any] = {
        "id": shown_id,
        "name": status.workflow,
        # The TypeScript SDK has no word for blocked.
        "status": State.WAITING if status.state is State.BLOCKED else status.state,
        "state": status.state,
        "instanceId": status.instance_id,
        "createdAt": _write_time(status.created_at),
        "updatedAt": _write_time(status.updated_at),
        "holds": [dataclasses.asdict(hold) for hold in status.holds] or None,
        "unserved": status.unserved or None,
        "skippedEvents": [dataclasses.asdict(event) for event in status.skipped_events] or None,
        "unreadEvents": [dataclasses.asdict(event) for event in status.unread_events] or None,
        "idempotencyKey": status.key,
        "tags": status.tags or None,
        "cause": status.cause,
        "troubledAt": _write_time(status.troubled_at),
    }
    if error := status.error:
        data["error"] = {"name": error.type, "message": str(error), "failure": error.to_dict()}
    text = dumps({key: value for key, value in data.items() if value is not None})
    return text if status.output_json is None else f'{text[:-1]},"output":{status.output_json}}}'


def read_status(data: dict[str, Any], run: RunAddress) -> RunStatus:
    is_ours = "state" in data
    state = State.read(data.get("state") or data.get("status"))
    output = dumps(data.get("output")) if is_ours else unwrap_exact(data.get("output"))
    return RunStatus(
        run.workflow,
        data.get("instanceId", run.instance_id),
        state,
        output if state is State.COMPLETE else None,
        read_error(data.get("error")),
        tuple(_build(Hold, hold | {"refuses": tuple(hold.get("refuses", ()))}) for hold in data.get("holds", ())),
        read_time(data.get("createdAt")),
        read_time(data.get("updatedAt")),
        data.get("unserved") is True,
        tuple(map(SkippedEvent.from_dict, data.get("skippedEvents", ()))),
        unread_events=tuple(_build(UnreadEvent, event) for event in data.get("unreadEvents", ())),
        key=data.get("idempotencyKey") if is_ours else None,
        tags=dict(data.get("tags") or {}),
        cause=data.get("cause"),
        troubled_at=read_time(data.get("troubledAt")),
    )


def read_error(error: Any) -> Failure | None:
    """Read `{name, message}` as Cloudflare or a dispatch endpoint gives it."""
    if not error:
        return None
    if not isinstance(error, dict):
        return Failure.from_message("Error", str(error))
    if "failure" in error:
        return Failure.from_dict(error["failure"])
    return Failure.from_message(str(error.get("name", "Error")), str(error.get("message", "")))


def write_history(history: History) -> str:
    steps = list(map(_write_step, history.steps))
    envelope, salt = (loads(history.envelope.to_json()), history.envelope.salt) if history.envelope else (None, "")
    page = {} if history.total is None else {"cursor": history.cursor, "total": history.total}
    present = {name: value for name in ("pending", "buffered") if (value := getattr(history, name))}
    return dumps({"steps": steps, "envelope": envelope, "salt": salt, "complete": history.complete} | page | present)


def read_history(data: dict[str, Any]) -> History:
    steps = list(map(_read_step, data["steps"]))
    if envelope := data.get("envelope"):
        envelope = Envelope.from_wire(envelope, now=wall_clock(), instance_id=envelope["id"])
        envelope.salt = data.get("salt", "")
    buffered = tuple(_build(UnreadEvent, event) for event in data.get("buffered", ()))
    page = data.get("cursor"), data.get("total")
    return History(steps, envelope, data["complete"], *page, pending=data.get("pending"), buffered=buffered)


def _write_step(step: StepInfo) -> dict[str, Any]:
    data = {name: value for name in _STEP_FIELDS if (value := getattr(step, name)) not in (None, ())}
    if step.error:
        data["error"] = step.error.to_dict()
    if step.record and step.output_json and step.record.endswith(tail := step.output_json + "}"):
        data["record_head"] = data.pop("record").removesuffix(tail)  # or each result would be sent twice
    return data


def _read_step(data: dict[str, Any]) -> Any:
    fields = data | {key: read_time(data.get(key)) for key in ("started_at", "ended_at", "wake_at", "sent_at")}
    fields["error"] = data.get("error") and Failure.from_dict(data["error"])
    fields["earlier_errors"] = tuple(map(_read_earlier_error, data.get("earlier_errors", ())))
    if "record_head" in data:
        fields["record"] = data["record_head"] + data["output_json"] + "}"
    return _build(StepInfo, fields)


def _read_earlier_error(data: dict[str, Any]) -> Any:
    return _build(EarlierError, data | {"at": read_time(data.get("at"))})


def read_time(text: Any) -> datetime | None:
    """Cloudflare's times are in UTC, whether or not they say so."""
    moment = datetime.fromisoformat(text) if text else None
    return moment and moment.replace(tzinfo=moment.tzinfo or UTC)


def _write_time(moment: datetime | None) -> str | None:
    return None if moment is None else to_iso(to_epoch_millis(moment))


def _build(cls: Any, data: dict[str, Any]) -> Any:
    """A newer server may send more keys."""
    return cls(**{field.name: data[field.name] for field in dataclasses.fields(cls) if field.name in data})


def decoded(value: Any) -> Any:
    """The REST API's schema gives params and outputs as JSON text, and its examples give them as values."""
    with suppress(ValueError):
        return loads(value) if isinstance(value, str) else value
    return value
