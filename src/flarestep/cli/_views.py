"""Runs, as text and as JSON."""

import dataclasses
import json
from collections.abc import Sequence
from datetime import UTC, datetime, timedelta
from typing import Any

from flarestep.cli._backend import Backend
from flarestep.cli._exits import ExitCode
from flarestep.cli._holds import explain, hold_record
from flarestep.cli._terminal import Part, Terminal, count_of, cut, indented
from flarestep.client.views._elapsed import elapsed
from flarestep.client.views._timeline import Row, rows_of, state_of
from flarestep.core.model._keys import StepKey
from flarestep.core.model._status import History, RunStatus, State, StepInfo
from flarestep.core.values._codec import plain_value
from flarestep.core.values._tags import write_tags

_STYLES = {"complete": "green", "failed": "red", "blocked": "bold yellow", "in-doubt": "yellow", "running": "cyan"}
_BAR_WIDTH = 16
_VALUE_WIDTH = 200
_STEPS_AT_EACH_END = 25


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


def print_run(terminal: Terminal, backend: Backend, status: RunStatus, history: History, *, full: bool) -> None:
    width, envelope = None if full else _VALUE_WIDTH, history.envelope
    facts: dict[str, Part | None] = {
        "Workflow": status.workflow,
        "Id": status.id,
        "Key": status.key,
        "Tags": " ".join(write_tags(status.tags)),
        "State": styled(status.state),
        "Created": show_time(status.created_at),
        "Starts": show_time(envelope.scheduled_at) if envelope else None,
        "Priority": str(envelope.priority) if envelope and envelope.priority else None,
        "Group": envelope.group if envelope else None,
        "Parent": str(envelope.parent) if envelope and envelope.parent else None,
        "Payload": cut(envelope.payload_json, width) if envelope else None,
        "Result": cut(status.output_json or "", width),
        "Error": indented(str(status.error or ""), 10).lstrip(),
    }
    for label, fact in facts.items():
        if fact:
            terminal.line((f"{label:<10}", "bold"), fact)
    if full and status.error and not status.error.step:
        terminal.line((indented(status.error.traceback, 10), "dim"))
    if rows := rows_of(history, status):
        terminal.line()
        _print_timeline(terminal, rows, status, full=full)
        _print_step_details(terminal, rows, full=full)
    if not history.complete:
        terminal.line("\nThe backend may have left steps out.")
    for event in status.skipped_events:
        terminal.line((f'Step "{event.step}" skipped the event {event.id} ({event.type}): ', "yellow"), event.reason)
    for unread in status.unread_events:
        terminal.line((f"The run never read the event {unread.id} ({unread.type}).", "yellow"))
    if explanation := explain(backend, status):
        terminal.line("\n", explanation)
    elif status.state is State.QUEUED and backend.needs_a_worker:
        terminal.line(f"\nIt waits for a worker that has this workflow: {backend.command('worker')}")


def _print_timeline(terminal: Terminal, rows: Sequence[Row], status: RunStatus, *, full: bool) -> None:
    times = [moment for row in rows for moment in (row.step.started_at, row.step.ended_at) if moment]
    now = datetime.now(UTC)
    first, last = min(times, default=now), max(times, default=now) if status.state.finished else max([*times, now])
    span = max(last - first, timedelta(milliseconds=1))
    lines: list[list[Part]] = []
    for position, row in enumerate(rows):
        is_near_an_end = min(position, len(rows) - 1 - position) < _STEPS_AT_EACH_END
        if not (full or is_near_an_end or row.state != "complete"):
            continue
        step, began, took, bar = row.step, "", "", ""
        if step.started_at:
            began = f"+{elapsed(start := step.started_at - first)}"
        if step.started_at and row.has_length:
            end, left = (step.ended_at or last) - first, min(int(start / span * _BAR_WIDTH), _BAR_WIDTH - 1)
            took, bar = elapsed(end - start), " " * left + "━" * max(round(end / span * _BAR_WIDTH) - left, 1)
        name = f"{row.name}: {row.remark}" if row.remark else row.name
        attempts = str(step.attempts or "") if row.kind != "note" else ""
        lines.append([name, row.kind, styled(row.state), attempts, began, took, (bar, _STYLES.get(row.state, "dim"))])
    terminal.table(["STEP", "KIND", "STATE", "ATTEMPTS", "BEGAN", "TOOK", ""], lines)
    if hidden := len(rows) - len(lines):
        terminal.line((f"{count_of(hidden, 'complete step')} left out. Pass --full for all.", "dim"))


def _print_step_details(terminal: Terminal, rows: Sequence[Row], *, full: bool) -> None:
    details: list[Part] = []
    for row, step in ((row, row.step) for row in rows if row.kind not in ("block", "note")):
        if step.error:
            details += [(f"\n{step.name}: ", "red"), indented(f"{step.error.type}: {step.error.message}", 2).lstrip()]
            if full and step.error.traceback:
                details.append((f"\n{indented(step.error.traceback, 2)}", "dim"))
        if row.state == "waiting" and step.wake_at and StepKey.parse(step.name).role is None:
            verb = {"sleep": "wakes", "wait": "times out"}.get(step.kind, "is tried again")
            details += [(f"\n{step.name} ", "cyan"), f"{verb} at {show_time(step.wake_at)}."]
        if full and step.output_json is not None:
            details += [(f"\n{step.name} = ", "green"), step.output_json]
    if details:
        terminal.line(*details)


def styled(state: str) -> Part:
    return str(state), _STYLES.get(state, "")


def show_time(moment: datetime | None) -> str:
    return f"{moment.astimezone(UTC):%Y-%m-%d %H:%M:%S}Z" if moment else ""
