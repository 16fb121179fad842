"""A run as a person should read it. The inspector and `flarestep show` both draw from this."""

import dataclasses
import heapq
from datetime import datetime, timedelta
from functools import cached_property
from itertools import islice
from typing import NamedTuple

from flarestep.client.views._calls import Call, group_calls
from flarestep.client.views._outcomes import is_firing, judge_calls
from flarestep.client.views._undoing import Consequence, consequences_of
from flarestep.client.views._wording import PENDING
from flarestep.core.calls._children import child_id
from flarestep.core.model._envelope import Envelope, RunAddress
from flarestep.core.model._failure import Failure
from flarestep.core.model._holds import EXPECTS, Hold
from flarestep.core.model._keys import Role, StepKey, unescape
from flarestep.core.model._records import is_version_1
from flarestep.core.model._status import History, RunStatus, State
from flarestep.core.model._unread import UnreadEvent
from flarestep.core.replay._current import CurrentStep, Phase
from flarestep.core.values._json import loads
from flarestep.core.values._names import to_cloudflare_name, to_instance_id

MOST_CHILDREN_ASKED = 100

_WORKING = ("step", "effect")
_TAKES_ANSWERS = (State.BLOCKED, State.RUNNING)


class HoldView(NamedTuple):
    hold: Hold
    call: Call | None
    turn: int
    """How many answers it has had."""
    takes_answers: bool
    provider_key: str | None
    cause: Failure | None
    """The error that left the effect in doubt."""
    misfit: str | None
    """What was wrong with the result in the last answer."""
    misfit_json: str | None


class AwaitedEvent(NamedTuple):
    type: str
    expects: str
    call: Call


class RunView:
    def __init__(self, status: RunStatus, history: History, now: datetime, unreadable: str | None = None) -> None:
        """`unreadable` says why the history could not be opened, if it is empty for that reason."""
        if history.envelope is not None:  # a run can be reached by its instance id under any workflow's name
            status = dataclasses.replace(status, workflow=history.envelope.name)
        if status.state is State.RUNNING and not status.holds:
            status = dataclasses.replace(status, holds=history.doubts)
        self.status, self.history, self.now, self.unreadable = status, history, now, unreadable
        self.by_id = group_calls(history.steps)
        self.calls = list(self.by_id.values())
        judge_calls(self.calls, history, status)
        self.children: dict[RunAddress, RunStatus] = {}

    @property
    def label(self) -> str:
        """The run's state, or the one that it is on its way to."""
        if self.history.pending and not self.status.state.finished:
            return PENDING[self.history.pending][0]
        return "retrying" if self.status.retrying else self.status.state.value

    @property
    def pending(self) -> str | None:
        return PENDING[self.history.pending][1] if self.history.pending and not self.status.state.finished else None

    @property
    def is_ending(self) -> bool:
        """Whether it has failed or was cancelled, or is on its way there."""
        return self.status.state in (State.FAILED, State.CANCELLED) or self.history.pending in ("cancel", "undo")

    @property
    def why_no_calls(self) -> str:
        if self.unreadable:
            return "Its steps cannot be shown."
        if self.status.state is State.RUNNING:
            return "No step has ended yet. One that is under way appears here within a few seconds."
        return "It made no step." if self.status.state.finished else "No step has begun."

    @cached_property
    def unsettled(self) -> list[Call]:
        return [call for call in self.calls if not call.is_settled]

    def slowest(self, count: int) -> list[tuple[timedelta, Call]]:
        """Of the steps and side effects. A sleep or a wait is meant to take long."""
        lengths = ((call.length(self.now), call) for call in self.calls if call.kind in _WORKING)
        return heapq.nlargest(count, ((length, call) for length, call in lengths if length), key=lambda each: each[0])

    def has_next_call(self, call: Call) -> bool:
        """Whether its line of code has gone on to another."""
        scope, later = StepKey.parse(call.path).scope, self.calls[self.calls.index(call) + 1 :]
        return any(each.kind not in ("note", "block") and each.path.startswith(scope) for each in later)

    # Children.

    def started_by(self, call: Call) -> list[RunAddress]:
        """The runs that a `call`, a `dispatch` or a `dispatch_many` has started."""
        if call.kind not in ("child", "dispatch"):
            return []
        key, ids = StepKey.parse(call.path), []
        workflow = self.status.workflow if key.is_shortened else unescape(key.name)
        for part in call.parts:
            if not part.step.output_json or (call.kind == "child" and part.key.detail(Role.CALL)):
                continue
            match loads(part.step.output_json):
                case [bool(), str(child)]:
                    ids.append(child)
                case bool() if (envelope := self._exact_envelope) is not None:  # version 1 kept no id
                    ids.append(child_id(envelope, part.key.without(Role.AGAIN).text))
                case list(started):
                    ids += started
        return [RunAddress(workflow, to_instance_id(workflow, each)) for each in dict.fromkeys(ids)]

    def children_to_ask(self, shown: list[Call]) -> list[RunAddress]:
        """The runs whose states only they can give, those of the calls that are shown first. See `learn`."""
        dispatched = (call for call in shown if call.kind == "dispatch")
        awaited = (call for call in (*shown, *self.unsettled) if call.kind == "child" and call.ended_at is None)
        started = map(self.started_by, (*awaited, *dispatched))
        return list(islice(dict.fromkeys(each[0] for each in started if len(each) == 1), MOST_CHILDREN_ASKED))

    def learn(self, children: dict[RunAddress, RunStatus]) -> None:
        self.children |= children
        for call in (call for call in self.unsettled if call.kind == "child" and call.ended_at is None):
            if status := next(filter(None, map(children.get, self.started_by(call))), None):
                call.state, call.error = status.state.value, status.error
                call.ended_at = status.updated_at if status.state.finished else None

    @property
    def stuck_children(self) -> list[RunStatus]:
        """Those that keep this run waiting until someone acts."""
        awaited = {child for call in self.unsettled if call.kind == "child" for child in self.started_by(call)}
        statuses = (status for child, status in self.children.items() if child in awaited)
        return [each for each in statuses if each.state in (State.BLOCKED, State.PAUSED) or each.unserved]

    # What the run waits for.

    @cached_property
    def awaited(self) -> list[AwaitedEvent]:
        """One for each type."""
        found: dict[str, AwaitedEvent] = {}
        for call in (call for call in self.unsettled if (call.kind, call.state) == ("wait", "waiting")):
            name = unescape(StepKey.parse(call.path).name)
            stored = next((step.event_type for step in call.steps if step.event_type), name)
            event_type = name if stored == to_cloudflare_name(name) else stored
            expects = next((step.expects for step in call.steps if step.expects), "")
            found.setdefault(event_type, AwaitedEvent(event_type, expects, call))
        return list(found.values())

    @property
    def unread(self) -> list[UnreadEvent]:
        return [each for each in self.status.unread_events or self.history.buffered if not each.type.startswith("@")]

    @cached_property
    def holds(self) -> list[HoldView]:
        """Those that block come first."""
        return [self._view_of(hold) for hold in sorted(self.status.holds, key=lambda hold: not hold.blocks)]

    def _view_of(self, hold: Hold) -> HoldView:
        call = self.by_id.get(f"block:{hold.event_type}") or self.effect_at(hold.step)
        parts = [part for part in (call.parts if call else ()) if hold.event_type[1:] in part.step.name]
        answered = [part.step for part in parts if part.step.kind == "wait" and part.step.state != "waiting"]
        note = next((part.step for part in parts[-2:] if part.role == Role.MISFIT and part.step.output_json), None)
        doubt = call.error if call and call.kind == "effect" else None
        if doubt is not None:
            hold = dataclasses.replace(hold, expects=doubt.attributes.get(EXPECTS, ""))
        is_answered = any(each.type == hold.event_type for each in self.history.buffered)
        is_open = hold.blocks and self.status.state in _TAKES_ANSWERS and not is_answered
        return HoldView(
            hold,
            call,
            len(answered),
            is_open,
            self.provider_key(call) if call else None,
            doubt and dataclasses.replace(doubt, attributes={}),
            loads(note.output_json or '""') if note else None,
            answered[-1].output_json if note and answered else None,
        )

    def effect_at(self, step: str) -> Call | None:
        call = self.by_id.get(f"step:{step}")
        return call if call is not None and call.kind == "effect" else None

    # What the run has done to the world.

    @cached_property
    def _exact_envelope(self) -> Envelope | None:
        """The envelope as the run's steps saw it. None where the history does not give its salt."""
        if (envelope := self.history.envelope) is None:
            return None
        is_known = envelope.salt or any(is_version_1(step.record) for step in self.history.steps)
        return dataclasses.replace(envelope, id=envelope.origin or envelope.id) if is_known else None

    def provider_key(self, call: Call, phase: Phase = "step") -> str | None:
        """What the call's body got from `current_step()`, and so what the provider can be searched by."""
        if call.kind not in _WORKING or (envelope := self._exact_envelope) is None:
            return None
        parts = [part for part in call.parts if is_firing(part)]
        name = next((part.step.error.step for part in parts if part.step.error and part.step.error.step), None)
        if name is None and (not parts or parts[0].key.has(Role.ANEW)):  # it may have kept its first key, or not
            return None
        return CurrentStep(envelope, name or call.path, 1, phase).idempotency_key

    @cached_property
    def consequences(self) -> list[Consequence]:
        return consequences_of(self.calls, self.status) if self.is_ending else []

    @property
    def may_be_retried(self) -> bool:
        is_undone = any(step.kind == "undo" for step in self.history.steps)
        return self.status.state is State.FAILED and not (is_undone or self.unreadable)
