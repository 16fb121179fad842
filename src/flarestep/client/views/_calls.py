"""A history, regrouped into the calls that the workflow's code made.

flarestep stores several steps for one call: the firings of a side effect and the answers about them, the turns of a
wait, the looks at a child. Here they are the *parts* of one `Call`. Its ledgers and other bookkeeping are left out.
"""

from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import Literal, NamedTuple, TypeAlias

from flarestep.core.model._failure import Failure
from flarestep.core.model._holds import Hold, hold_at
from flarestep.core.model._keys import Role, StepKey, unescape
from flarestep.core.model._status import DELAYED_START, StepInfo
from flarestep.core.values._json import loads

CallKind: TypeAlias = Literal["step", "effect", "sleep", "wait", "child", "dispatch", "block", "note"]
_Place: TypeAlias = tuple[str, str, CallKind, str]
"""The id, the path, the kind and the remark of a call."""

THE_RUN = "(run)"
OPEN_STATES = ("running", "waiting", "retrying", "blocked")

_OF_NO_KNOWN_END = ("stopped", "cleared", "in-doubt", "answered")
_KINDS: dict[str | None, CallKind] = {
    Role.PART: "sleep",
    **dict.fromkeys((Role.NEXT, Role.TIMER, Role.ADOPT, Role.INVALID, Role.READ, Role.UNTIL), "wait"),
    **dict.fromkeys((Role.TRY, Role.SETTLE, Role.RECOVER, Role.RESOLVE, Role.LATER), "step"),
    **dict.fromkeys((Role.DISPATCH, Role.BATCH), "dispatch"),
    Role.CALL: "child",
}
_BOOKKEEPING = frozenset(
    (Role.SLEPT, Role.WAITED, Role.CHECKED, Role.TURN, Role.REOPEN, Role.PASS, Role.EVENTS, Role.WHY, Role.ALERT)
)
_NOTES = (Role.RETRY, Role.ANSWER, Role.PATCH, Role.VOID, Role.PAYLOAD)
_BEFORE_THE_CODE: dict[str | None, str] = {
    Role.DEBOUNCE: "debounce",
    Role.PERMIT: "at its limit",
    Role.RERUN: "before a retry",
}


class Part(NamedTuple):
    step: StepInfo
    key: StepKey

    @property
    def role(self) -> str | None:
        return self.key.role


@dataclass(slots=True, eq=False)
class Call:
    id: str
    """Unique in its run."""
    path: str
    kind: CallKind
    remark: str
    steps: list[StepInfo]
    state: str
    """`running`, `waiting`, `retrying`, `blocked`, `complete`, `failed`, `in-doubt`, `timed-out` or `cancelled`; or
    `answered` if an operator settled it and the backend does not show how, `stopped` if the run has left it behind,
    `cleared` for a block that is over, `unreadable` if its record cannot be opened, and `noted`.
    A child that has not ended has the state of its run."""
    started_at: datetime | None
    ended_at: datetime | None
    attempts: int = 0
    output_json: str | None = None
    error: Failure | None = None
    wake_at: datetime | None = None
    undos: tuple[StepInfo, ...] = ()

    @property
    def name(self) -> str:
        return unescape(self.path) or THE_RUN

    @property
    def parts(self) -> list[Part]:
        return [Part(step, StepKey.parse(step.name)) for step in self.steps]

    @property
    def is_settled(self) -> bool:
        """Whether it needs nobody's attention."""
        return self.state in ("complete", "answered", "cleared", "noted")

    @property
    def next_move(self) -> str:
        """What happens at `wake_at`."""
        if self.kind == "effect" and self.state == "in-doubt":
            return "is checked"
        return {"sleep": "wakes", "wait": "times out"}.get(self.kind, "is tried again")

    def length(self, now: datetime) -> timedelta | None:
        """None where nothing records when it ceased to matter."""
        start, end = self.started_at, self.ended_at or (None if self.state in _OF_NO_KNOWN_END else now)
        if start is None or end is None or self.kind == "note":
            return None
        return end - start if end > start else timedelta(0)


def group_calls(steps: list[StepInfo]) -> dict[str, Call]:
    """By id, in the order that they began. Each has the state of its first part, until it is judged."""
    calls: dict[str, Call] = {}
    for step in steps:
        is_plain = step.kind == "step" and "@" not in step.name  # by far the commonest case
        place: _Place | None = ("step:" + step.name, step.name, "step", "") if is_plain else _place_of(step)
        if place is None:
            continue
        if (call := calls.get(place[0])) is None:
            if step.kind != "undo":
                state, began, ended = step.state, step.started_at, step.ended_at
                calls[place[0]] = Call(*place, [step], state, began, ended, step.attempts, step.output_json, step.error)
        elif step.kind == "undo":
            call.undos += (step,)
        else:
            call.steps.append(step)
    return calls


def block_at(step: StepInfo) -> Hold | None:
    hold = hold_at(step.name) if step.kind in ("sleep", "wait") else None
    return hold if hold is not None and hold.blocks else None


def id_of_step(name: str) -> str | None:
    """The id of the call that a step of this stored name belongs to."""
    place = _place_of(StepInfo(name, "step", "complete"))
    return place and place[0]


def _place_of(step: StepInfo) -> _Place | None:
    """That of the call which a step is a part of."""
    key = StepKey.parse(step.name)
    if key.role == Role.MISFIT:
        wait = StepInfo(key.before(Role.MISFIT).text, "wait", "complete")
        return _place_of(wait)
    if (hold := block_at(step)) is not None and hold.state != "unresolved":
        return f"block:{hold.event_type}", StepKey.parse(hold.step).path, "block", hold.state
    if key.role in _NOTES:
        return (f"note:{step.name}", key.path, "note", remark) if (remark := _remark(key, step)) else None
    if key.path == DELAYED_START:
        return "sleep:@start", "", "sleep", "delayed start"
    if key.role in _BEFORE_THE_CODE:
        return f"{step.kind}:{step.name}", "", "sleep", _BEFORE_THE_CODE[key.role]
    if key.role in _BOOKKEEPING or not key.path:
        return None
    own = key.without(Role.AGAIN, Role.ANEW, Role.EARLY)
    first = own.roles[0][0] if own.roles else None
    kind = _KINDS.get(first) or ("step" if step.kind == "undo" else step.kind)
    label = first if first in (Role.NOW, Role.UUID) else kind
    elsewhere = "".join(f"@{role}" for role in (Role.ANEW, Role.EARLY) if key.has(role))
    return f"{label}:{key.path}{elsewhere}", key.path, kind, ""


def _remark(key: StepKey, step: StepInfo) -> str | None:
    """None for a note that only serves a block, which has a row of its own."""
    match key.role, loads(step.output_json or "null"):
        case Role.RETRY, {"bug": dict()}:
            return None
        case Role.RETRY, _:
            return "retried"
        case Role.ANSWER, {"ruling": [kind, *_]}:
            return f"answered {kind}"
        case Role.ANSWER, _:
            return "answered"
        case Role.PATCH, _:
            return f"patched from use {key.detail(Role.PATCH)}"
        case Role.VOID, _:
            return "went on without the patch"
    return "payload stored"
