"""What `flarestep show` prints."""

from collections.abc import Sequence
from datetime import timedelta
from typing import Any

from flarestep.cli._backend import Backend
from flarestep.cli._holds import explain
from flarestep.cli._terminal import Part, Terminal, count_of, cut, indented
from flarestep.cli._views import STYLES, show_time, styled
from flarestep.client.views._calls import Call
from flarestep.client.views._elapsed import elapsed
from flarestep.client.views._run import RunView
from flarestep.client.views._story import story_of
from flarestep.client.views._undoing import advice_after
from flarestep.core.model._failure import Failure
from flarestep.core.model._status import State
from flarestep.core.values._codec import plain_value
from flarestep.core.values._names import to_run_id
from flarestep.core.values._tags import write_tags

_BAR_WIDTH = 16
_VALUE_WIDTH = 200
_CALLS_AT_EACH_END = 25
_MOST_LISTED = 20
_SLOWEST_SHOWN = 3


def calls_record(view: RunView) -> dict[str, Any]:
    return {
        "pending": view.history.pending,
        "calls": [_call_record(view, call) for call in view.calls],
        "awaited": [{"type": each.type, "expects": each.expects or None} for each in view.awaited],
    }


def _call_record(view: RunView, call: Call) -> dict[str, Any]:
    return {
        **{name: getattr(call, name) for name in ("name", "kind", "state", "remark", "attempts")},
        **{name: getattr(call, name) for name in ("started_at", "ended_at", "wake_at")},
        "output": plain_value(call.output_json or "null"),
        "error": call.error and call.error.to_dict(),
        "runs": [{"workflow": each.workflow, "id": to_run_id(*each)} for each in view.started_by(call)],
    }


def print_run(terminal: Terminal, backend: Backend, view: RunView, *, full: bool) -> None:
    status = view.status
    _print_facts(terminal, view, full=full)
    if view.calls:
        terminal.line()
        _print_timeline(terminal, view, full=full)
        if details := [part for call in view.calls for part in _details_of(call, full=full)]:
            terminal.line(*details)
    if not view.history.complete:
        terminal.line("\nThe backend may have left steps out.")
    _print_consequences(terminal, view, full=full)
    _print_what_it_awaits(terminal, backend, view)
    if explanation := explain(backend, status):
        terminal.line("\n", explanation)
    elif status.state is State.QUEUED and backend.needs_a_worker:
        terminal.line(f"\nIt waits for a worker that has this workflow: {backend.command('worker')}")
    for held in view.holds[:_MOST_LISTED]:
        facts = {"Provider's key": held.provider_key, "Result's shape": held.hold.expects, "Last answer": held.misfit}
        for label, fact in facts.items():
            if fact and held.hold.blocks:
                terminal.line(f'{label} at "{held.hold.step}": {fact}')


def _print_facts(terminal: Terminal, view: RunView, *, full: bool) -> None:
    status, envelope, width = view.status, view.history.envelope, None if full else _VALUE_WIDTH
    facts: dict[str, Part | None] = {
        "Workflow": status.workflow,
        "Id": status.id,
        "Key": status.key,
        "Tags": " ".join(write_tags(status.tags)),
        "State": styled(status.state),
        "Pending": view.pending,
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


def _print_timeline(terminal: Terminal, view: RunView, *, full: bool) -> None:
    calls, now = view.calls, view.now
    times = [moment for call in calls for moment in (call.started_at, call.ended_at) if moment]
    first, last = min(times, default=now), max(times, default=now) if view.status.state.finished else max([*times, now])
    span = max(last - first, timedelta(milliseconds=1))
    lines: list[list[Part]] = []
    for position, call in enumerate(calls):
        is_near_an_end = min(position, len(calls) - 1 - position) < _CALLS_AT_EACH_END
        if not (full or is_near_an_end or call.state != "complete"):
            continue
        began, took, bar = "", "", ""
        if call.started_at:
            began = f"+{elapsed(start := call.started_at - first)}"
        if (length := call.length(last)) is not None:
            width = max(round(length / span * _BAR_WIDTH), 1)
            took, bar = elapsed(length), " " * min(int(start / span * _BAR_WIDTH), _BAR_WIDTH - width) + "━" * width
        name, attempts = f"{call.name}: {call.remark}" if call.remark else call.name, str(call.attempts or "")
        lines.append([name, call.kind, styled(call.state), attempts, began, took, (bar, STYLES.get(call.state, "dim"))])
    terminal.table(["STEP", "KIND", "STATE", "ATTEMPTS", "BEGAN", "TOOK", ""], lines)
    if hidden := len(calls) - len(lines):
        terminal.line((f"{count_of(hidden, 'complete step')} left out. Pass --full for all.", "dim"))
        slowest = ", ".join(f"{call.name} ({elapsed(length)})" for length, call in view.slowest(_SLOWEST_SHOWN))
        terminal.line(f"Slowest: {slowest}" if slowest else "")


def _details_of(call: Call, *, full: bool) -> Sequence[Part]:
    details: list[Part] = []
    if call.error:
        details += [(f"\n{call.name}: ", "red"), _brief(call.error)]
        if full and call.error.traceback:
            details.append((f"\n{indented(call.error.traceback, 2)}", "dim"))
    if call.wake_at:
        details += [(f"\n{call.name} ", "cyan"), f"{call.next_move} at {show_time(call.wake_at)}."]
    for line in story_of(call) if full else ():
        details += [(f"\n{call.name} ", "dim"), f"{show_time(line.at)} {line.text} {_brief(line.error)}".rstrip()]
    if full and call.output_json is not None:
        details += [(f"\n{call.name} = ", "green"), call.output_json]
    return details


def _brief(error: Failure | None) -> str:
    return indented(f"{error.type}: {error.message}", 2).lstrip() if error else ""


def _print_consequences(terminal: Terminal, view: RunView, *, full: bool) -> None:
    if view.may_be_retried or not (found := sorted(view.consequences, key=lambda each: not each.stands)):
        return
    terminal.line()
    for each in found if full else found[:_MOST_LISTED]:
        key = f" Provider's key: {key}" if each.stands and (key := view.provider_key(each.call)) else ""
        terminal.line((f"{each.call.name}: ", "yellow" if each.stands else "green"), f"{each}{key}")
    if not full and len(found) > _MOST_LISTED:
        terminal.line((f"{len(found) - _MOST_LISTED:,} more left out. Pass --full for all.", "dim"))
    if view.status.state is State.FAILED:
        terminal.line(advice_after(found))


def _print_what_it_awaits(terminal: Terminal, backend: Backend, view: RunView) -> None:
    for child in view.stuck_children[:_MOST_LISTED]:
        state, command = (
            "not served" if child.unserved else child.state,
            backend.command("show", child.workflow, child.id),
        )
        terminal.line((f"It waits for a child that is {state}: ", "yellow"), command)
    for awaited in view.awaited[:_MOST_LISTED]:
        terminal.line(f'It waits for the event "{awaited.type}"', f": {awaited.expects}" if awaited.expects else ".")
    for event in view.status.skipped_events:
        terminal.line((f'Step "{event.step}" skipped the event {event.id} ({event.type}): ', "yellow"), event.reason)
    verb = "never read" if view.status.state.finished else "has not read"
    for unread in view.unread:
        terminal.line((f"The run {verb} the event {unread.id} ({unread.type}).", "yellow"))
