"""Runs, as text and as JSON."""

import dataclasses
import json
from datetime import UTC, datetime
from typing import Any

from flarestep.cli._backend import Backend
from flarestep.cli._exits import ExitCode
from flarestep.cli._holds import explain, hold_record
from flarestep.cli._terminal import Part, Terminal, indented
from flarestep.client.views._outcomes import state_of
from flarestep.core.model._keys import StepKey
from flarestep.core.model._status import History, RunStatus, State, StepInfo
from flarestep.core.values._codec import plain_value

STYLES = {"complete": "green", "failed": "red", "blocked": "bold yellow", "in-doubt": "yellow", "running": "cyan"}


def status_record(backend: Backend, status: RunStatus) -> dict[str, Any]:
    return {
        "workflow": status.workflow,
        "id": status.id,
        "instance_id": status.instance_id,
        "key": status.key,
        "tags": dict(status.tags),
        "state": status.state,
        "cause": status.cause,
        "troubled_at": status.troubled_at,
        "created_at": status.created_at,
        "updated_at": status.updated_at,
        "output": status.output,
        "error": status.error and status.error.to_dict(),
        "holds": [hold_record(backend, status, hold) for hold in status.holds],
        "unserved": status.unserved,
        "skipped_events": [dataclasses.asdict(event) for event in status.skipped_events],
        "unread_events": [dataclasses.asdict(event) for event in status.unread_events],
    }


def history_record(history: History, status: RunStatus) -> dict[str, Any]:
    envelope = history.envelope
    return {
        "payload": envelope and envelope.payload,
        "metadata": envelope and envelope.metadata,
        **(envelope.order if envelope else {}),
        "steps": [_step_record(step) | {"state": state_of(step, status)} for step in history.steps],
        "steps_complete": history.complete,
    }


def _step_record(step: StepInfo) -> dict[str, Any]:
    record = dataclasses.asdict(step) | {"error": step.error and step.error.to_dict()}
    del record["output_json"], record["record"]
    return record | {"output": plain_value(step.output_json or "null"), "role": StepKey.parse(step.name).role}


def report_outcome(terminal: Terminal, backend: Backend, status: RunStatus) -> ExitCode:
    """Print the result of a run that was waited for, or why there is none."""
    terminal.record(status_record(backend, status))
    if status.state is State.COMPLETE:
        terminal.line(json.dumps(status.output, indent=2, ensure_ascii=False))
        return ExitCode.OK
    if status.state is State.BLOCKED:
        terminal.note(f'The run "{status.id}" of "{status.workflow}" is blocked.\n', explain(backend, status))
        return ExitCode.BLOCKED
    if status.state.finished:
        terminal.note(indented(str(status.to_error()), 2).lstrip())
        terminal.note(f"For its steps: {backend.command('show', status.workflow, status.id)}")
        return ExitCode.FAILED
    terminal.note(f'The run "{status.id}" of "{status.workflow}" has not ended: it is {status.state}.')
    if explanation := explain(backend, status):
        terminal.note(explanation)
    return ExitCode.UNFINISHED


def styled(state: str) -> Part:
    return str(state), STYLES.get(state, "")


def show_time(moment: datetime | None) -> str:
    return f"{moment.astimezone(UTC):%Y-%m-%d %H:%M:%S}Z" if moment else ""
