"""How each call stands, going by all its parts and by the run's status."""

from collections.abc import Callable
from datetime import datetime

from flarestep.client.views._calls import OPEN_STATES, Call, Part, block_at
from flarestep.core.model._answers import read_answer
from flarestep.core.model._failure import WITHDRAWN, Failure
from flarestep.core.model._keys import Role, StepKey, escape_name
from flarestep.core.model._status import History, RunStatus, State, StepInfo
from flarestep.core.values._json import loads
from flarestep.core.values._sealed import SealedError

_UNDER_WAY = ("running", "waiting")
_LOST_THE_RACE = "lost the race"
_STARTS_AGAIN = "starts again with the run"
# Errors that only say that a step is not due yet.
_PATIENT = ("AtLimit", "ConditionNeverMet", "Debounced", "RetryAfter")


def state_of(step: StepInfo, status: RunStatus) -> str:
    """A stored step's state, unless the run has left it behind while it was under way."""
    if step.state not in _UNDER_WAY:
        return step.state
    if (hold := block_at(step)) and not any(each.event_type == hold.event_type for each in status.holds):
        return "stopped" if status.state is State.CANCELLED else "cleared"
    return "stopped" if status.state.finished else step.state


def judge_calls(calls: list[Call], history: History, status: RunStatus) -> None:
    steps = history.steps
    races: _Races | None = None
    is_over = status.state.finished or history.pending in ("cancel", "undo")
    for call in calls:
        first = call.steps[0]
        if call.output_json and call.kind == "step" and len(call.steps) == 1 and not first.side_effect:
            continue
        if call.kind == "step" and any(step.side_effect for step in call.steps):
            call.kind = "effect"
        _take(call, call.steps[-1])
        if call.kind not in ("block", "note") and (error := _unreadable_part_of(call)):
            call.state, call.output_json, call.error = "unreadable", None, error
            continue
        _JUDGES[call.kind](call, steps, status)
        if call.error is not None and call.error.type == WITHDRAWN:
            call.state, call.remark, call.error = "stopped", _LOST_THE_RACE, None
        elif call.kind in ("sleep", "wait") and "/" in call.path:
            races = races or _Races(steps)
            if (lost_at := races.lost_at(call.path)) and (call.ended_at is None or call.ended_at > lost_at):
                call.state, call.remark, call.ended_at, call.output_json = "stopped", _LOST_THE_RACE, lost_at, None
        if call.state in OPEN_STATES and (status.state.finished or (is_over and call.state != "running")):
            call.state = "in-doubt" if _may_have_acted(call) else "stopped"
        elif call.state == "running" and status.state in (State.QUEUED, State.PAUSED):  # its worker has let go
            call.state, call.remark = ("in-doubt", "") if call.kind == "effect" else ("stopped", _STARTS_AGAIN)
        if call.state not in (*OPEN_STATES, "in-doubt") or is_over:
            call.wake_at = None


def _may_have_acted(call: Call) -> bool:
    """For a call that its run has left behind. A step with an undo changes the world too."""
    last = call.steps[-1]
    if call.kind == "effect":
        return call.state == "blocked" or (last.side_effect and last.attempts > 0 and last.ended_at is None)
    return call.kind == "step" and last.undoable and last.state == "running"


def _unreadable_part_of(call: Call) -> Failure | None:
    return next((step.error for step in call.steps if step.error and step.error.type == SealedError.__name__), None)


def _take(call: Call, step: StepInfo) -> None:
    call.state, call.ended_at, call.wake_at = step.state, step.ended_at, step.wake_at
    call.output_json, call.error = step.output_json, step.error


def _judge_step(call: Call, _steps: list[StepInfo], _status: RunStatus) -> None:
    call.attempts = sum(step.attempts for step in call.steps)
    if call.state == "waiting" and call.error is not None and call.error.type not in _PATIENT:
        call.state = "retrying"


def _judge_effect(call: Call, _steps: list[StepInfo], _status: RunStatus) -> None:
    parts = call.parts
    firings = [part for part in parts if is_firing(part)]
    call.attempts = sum(bool(part.step.attempts) for part in firings)  # a crash makes the engine count one twice
    _take(call, (firing := firings[-1]).step)
    if since := parts[parts.index(firing) + 1 :]:
        _follow_up(call, since[-1])
    if call.state == "complete" and since:
        call.error = None


def _follow_up(call: Call, last: Part) -> None:
    """What has come of a firing that was in doubt or turned away. `last` is the latest step about it."""
    step = last.step
    call.wake_at = step.wake_at if (step.kind, step.state) == ("sleep", "waiting") else None
    if last.role == Role.LATER:
        call.state, call.remark, call.ended_at = "waiting", "told to try later", None
    elif last.role == Role.MISFIT or (last.role == Role.RESOLVE and step.state == "waiting"):
        call.state, call.ended_at = "blocked", None
    elif last.role == Role.RECOVER and step.state == "complete":
        _take(call, step)
        call.remark = "found by recover"
    elif last.role == Role.RECOVER and step.error and found_no_effect(step.error):
        is_last = step.error.attributes.get("is_last", True)
        call.state, call.remark = "failed" if is_last else "retrying", "did not happen"
        call.ended_at = step.ended_at if is_last else None
    elif last.role == Role.RESOLVE and step.state == "complete":
        kind, result = read_answer(step.output_json or "null")
        if kind == "not-done":
            call.state, call.remark = "retrying", "did not happen"
        elif kind == "done" or step.output_json is None:
            call.state, call.remark = "complete" if kind else "answered", "settled by an operator"
            call.output_json, call.ended_at = result or None, step.ended_at


def _judge_wait(call: Call, steps: list[StepInfo], _status: RunStatus) -> None:
    call.attempts = 0
    parts = [part for part in call.parts if part.role != Role.READ and (part.role, part.step.kind) != _DEADLINE]
    if not parts:
        call.state, call.output_json = "waiting", None
        return
    _take(call, step := (last := parts[-1]).step)
    if last.role == Role.ADOPT and step.state == "complete":
        name = loads(step.output_json or "null")
        call.output_json = next((each.output_json for each in steps if (each.kind, each.name) == ("wait", name)), None)
        call.state = "complete" if name else "timed-out"
    elif last.role in (Role.INVALID, Role.ADOPT):
        call.state, call.output_json, call.ended_at = "waiting", None, None
    elif step.state == "failed" or (step.kind == "sleep" and step.state == "complete"):
        call.state, call.error = "timed-out", None


_DEADLINE = (Role.UNTIL, "step")


def _judge_child(call: Call, _steps: list[StepInfo], _status: RunStatus) -> None:
    call.attempts, last = 0, call.parts[-1]
    detail, step = last.key.detail(Role.CALL) or "", last.step
    if not detail and step.state != "complete":  # it has not been started
        return
    seen = step.error.attributes if step.error else {}
    if detail.endswith("-read") and step.state == "complete":
        return
    if step.state == "failed" and State.read(seen.get("state")).finished:
        call.state, call.error = seen["state"], seen.get("error") and Failure.from_dict(seen["error"])
    else:
        call.state, call.ended_at, call.wake_at, call.output_json, call.error = "waiting", None, None, None, None


def _judge_dispatch(call: Call, steps: list[StepInfo], status: RunStatus) -> None:
    _judge_step(call, steps, status)
    call.attempts = 0


def _judge_sleep(call: Call, _steps: list[StepInfo], _status: RunStatus) -> None:
    call.attempts, call.output_json = 0, None


def _judge_block(call: Call, _steps: list[StepInfo], status: RunStatus) -> None:
    """New code that heals a block leaves its last wait open, so only the run's status says whether it still holds."""
    wait = next((step for step in reversed(call.steps) if step.kind != "step"), call.steps[-1])
    call.state = {"waiting": "blocked", "stopped": "stopped"}.get(state_of(wait, status), "cleared")
    call.attempts, call.ended_at, call.output_json, call.error, call.wake_at = 0, wait.ended_at, None, None, None


def _judge_note(call: Call, _steps: list[StepInfo], _status: RunStatus) -> None:
    call.state, call.attempts, call.output_json = "noted", 0, None


_JUDGES: dict[str, Callable[[Call, list[StepInfo], RunStatus], None]] = {
    "step": _judge_step,
    "effect": _judge_effect,
    "sleep": _judge_sleep,
    "wait": _judge_wait,
    "child": _judge_child,
    "dispatch": _judge_dispatch,
    "block": _judge_block,
    "note": _judge_note,
}


def is_firing(part: Part) -> bool:
    return part.step.side_effect or (part.step.kind == "step" and part.role in (None, Role.TRY))


def found_no_effect(error: Failure) -> bool:
    """Whether this is how a `recover` is recorded that answered `NotDone`."""
    return error.type == "NotDone"


class _Races:
    """An engine cannot end the sleeps and waits of a race's losers, so only the race's ledger shows that they lost."""

    def __init__(self, steps: list[StepInfo]) -> None:
        self._winners: dict[str, tuple[str, datetime | None]] = {}
        for step in (step for step in steps if "@" in step.name and step.output_json):
            key = StepKey.parse(step.name)
            if key.role == Role.TURN and (winner := (loads(step.output_json or "null") or {}).get("winner")):
                self._winners[key.path] = escape_name(winner), step.ended_at

    def lost_at(self, path: str) -> datetime | None:
        names = path.split("/")
        for depth in range(1, len(names) - 1, 2):
            winner, decided_at = self._winners.get("/".join(names[:depth]), (names[depth], None))
            if winner != names[depth]:
                return decided_at
        return None
