"""Reads the steps of an instance as the REST API lists them."""

from typing import Any

from flarestep.client.cloudflare._marks import split_receipt, without_occurrence
from flarestep.client.cloudflare._step_log import StepLog
from flarestep.core.model._keys import Role, StepKey
from flarestep.core.model._status import StepKind
from flarestep.core.model._wire import decoded, read_error, read_time
from flarestep.core.values._json import is_wrapped, unwrap_exact

KINDS: dict[str, StepKind] = {"step": "step", "rollback": "undo", "sleep": "sleep", "waitForEvent": "wait"}


def is_cut(entry: dict[str, Any]) -> bool:
    """A long output is cut short, not always with a mark. What is left of it is no longer JSON."""
    output = entry.get("output")
    return entry["type"] in ("step", "waitForEvent") and isinstance(output, str) and decoded(output) is output


def explains_a_block(entry: dict[str, Any]) -> bool:
    return StepKey.parse(without_occurrence(entry["name"])).role == Role.WHY


def log_step(log: StepLog, entry: dict[str, Any]) -> None:
    if entry["type"] == "rollback" and log.has_just_been_retried:
        return
    if (step := log.entry(KINDS[entry["type"]], entry["name"], entry.get("config"))) is None:
        errors = [attempt["error"] for attempt in entry.get("attempts") or () if attempt.get("error")]
        log.note_claim(entry["name"], errors[-1] if errors and not entry.get("success") else None, record_in(entry))
        return
    step.started_at = step.started_at or read_time(entry.get("start"))
    if step.kind in ("sleep", "wait"):
        if entry.get("finished") or entry.get("error"):
            step.state, step.ended_at = "failed" if entry.get("error") else "complete", read_time(entry.get("end"))
        elif step.kind == "sleep":
            step.wake_at = read_time(entry.get("end"))
        if entry.get("output") is not None:
            step.output_json = unwrap_exact(payload := decoded(entry["output"]))
            step.event_id = split_receipt(str(payload["id"]))[1] if is_wrapped(payload) and "id" in payload else None
        return
    attempts = entry.get("attempts") or []
    step.attempts, step.ended_at = len(attempts), read_time(entry.get("end"))
    step.error = read_error(attempts[-1].get("error")) if attempts else None
    for attempt in attempts:
        log.note_failed_attempt(step, read_error(attempt.get("error")), read_time(attempt.get("end")))
    if entry.get("success") is None:
        step.state = "waiting" if step.error else "running"
        return
    step.state = "complete" if entry["success"] else "failed"
    if (record := record_in(entry)) is not None:
        step.absorb(record)


def record_in(entry: dict[str, Any]) -> str | None:
    if not (entry.get("success") and isinstance(output := entry.get("output"), str)):
        return None
    return output if output.startswith("{") else str(decoded(output))
