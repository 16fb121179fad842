"""Builds a history out of the entries in an instance's log."""

import dataclasses
from collections.abc import Iterable
from datetime import datetime
from typing import Any, Literal

from flarestep.client.cloudflare import _closing as closing
from flarestep.client.cloudflare._marks import ALL_UNDONE, CLAIM_MARK, origin_of, steps_used_at, without_occurrence
from flarestep.core.model._failure import Failure
from flarestep.core.model._status import UNDID_THE_REST, StepInfo, StepKind
from flarestep.core.model._wire import read_error
from flarestep.core.values._durations import from_epoch_millis
from flarestep.core.values._json import loads


class StepLog:
    def __init__(self) -> None:
        self._steps: dict[tuple[StepKind, str], StepInfo] = {}
        self._first_claim: StepInfo | None = None
        self.sealed_attempts: list[tuple[StepInfo, Failure, datetime | None]] = []
        self.is_undoing = self.began_in_version_1 = self.has_marked_step = False

    def entry(self, kind: StepKind, logged_name: str, config: Any = None) -> StepInfo | None:
        """The step that a log entry belongs to. A claim only marks the step that it is for."""
        name = without_occurrence(logged_name)
        self.is_undoing = self.is_undoing or kind == "undo"
        origin = origin_of(config) if kind == "step" else "unknown"
        self.began_in_version_1 = self.began_in_version_1 or origin == "version 1"
        self.has_marked_step = self.has_marked_step or origin in ("plain", "undoable")
        is_claim = kind == "step" and name.endswith(CLAIM_MARK)
        name = name.removesuffix(CLAIM_MARK) if is_claim else name
        initial: Literal["waiting", "running"] = "waiting" if kind in ("sleep", "wait") else "running"
        step = self._steps.setdefault((kind, name), StepInfo(name, kind, initial))
        step.side_effect = step.side_effect or is_claim
        step.undoable = step.undoable or origin == "undoable"
        return None if is_claim else step

    def note_claim(self, logged_name: str, error: Any, output: Any) -> None:
        """A side effect waits at its limit between the attempts of its claim. `error` is that of the last, if any."""
        step = self._steps["step", without_occurrence(logged_name).removesuffix(CLAIM_MARK)]
        if not step.attempts:
            step.error = read_error(error) if error else None
            step.state = "waiting" if error else "running"
        if self._first_claim is None and isinstance(output, str):
            self._first_claim = StepInfo(step.name + CLAIM_MARK, "step", "complete")
            self._first_claim.absorb(output)

    @property
    def salt(self) -> str:
        """The run's, which only a claim shows."""
        match loads((self._first_claim and self._first_claim.output_json) or "null"):
            case [_, _, str(salt)]:
                return salt
        return ""

    def note_failed_attempt(self, step: StepInfo, error: Failure | None, at: datetime | None) -> None:
        if error is not None and error.sealed:
            self.sealed_attempts.append((step, error, at))
        else:
            step.note_failed_attempt(error, at)

    @property
    def entries(self) -> Iterable[StepInfo]:
        """As they were logged, marks included."""
        return [*self._steps.values(), *filter(None, [self._first_claim])]

    @property
    def _last_begun(self) -> StepInfo | None:
        return next((step for step in reversed(self._steps.values()) if step.kind != "undo"), None)

    @property
    def retry_point(self) -> str | None:
        """Only while nothing has begun after it, since a restart from there would erase that too."""
        last = self._last_begun
        return last.name if last is not None and closing.is_retry_point(last.name) else None

    @property
    def has_just_been_retried(self) -> bool:
        """An undo that is logged here is left over from the failure, at which it had nothing to do."""
        last = self._last_begun
        return last is not None and closing.is_retry_note(last.name) and last.state == "complete"

    @property
    def is_closing(self) -> bool:
        """Whether the instance has begun to fail or to hand its run on."""
        last = self._last_begun
        return last is not None and closing.is_closing_mark(last.name) and not self.has_just_been_retried

    def has_kept(self, event_id: str) -> bool:
        """Whether the event reached a wait in time to outlast the instance. Only REST shows events."""
        waits = (step for step in self._steps.values() if step.event_id == event_id)
        return any(closing.is_unread(wait.name) or not self._was_handed_over_before(wait) for wait in waits)

    def _was_handed_over_before(self, wait: StepInfo) -> bool:
        handover = self._steps.get(("step", closing.HANDOVER))
        return bool(handover and handover.started_at and wait.ended_at and handover.started_at < wait.ended_at)

    def steps(self, now: int) -> list[StepInfo]:
        used = sum(1 + step.side_effect for step in self._steps.values() if step.kind in ("step", "wait"))
        for step in self._steps.values():
            if step.kind == "sleep" and (limit := steps_used_at(step.name)) is not None and used > limit:
                step.state = "complete"  # the limit has been raised, and nothing can end a sleep early
            if step.kind == "undo" and step.error is not None and step.error.type == ALL_UNDONE:
                step.state, step.error, step.output_json = "complete", None, UNDID_THE_REST
            # A sleep that is replayed after its end is refused by the engine, which then never logs it as done.
            if (
                step.kind == "sleep"
                and step.state == "waiting"
                and step.wake_at
                and step.wake_at <= from_epoch_millis(now)
            ):
                step.state, step.ended_at = "complete", step.wake_at
        sleeps = {name for kind, name in self._steps if kind == "sleep"}
        return [self._as_the_run_made_it(step) for step in self._steps.values() if _is_shown(step, sleeps)]

    def _as_the_run_made_it(self, step: StepInfo) -> StepInfo:
        if step.kind != "sleep" or (took := closing.split_took(step.name)) is None:
            return step
        source = self._steps.get(("wait", took[1])) or StepInfo(took[1], "wait", "complete")
        return dataclasses.replace(source, name=took[0], started_at=step.started_at, ended_at=step.started_at)


def _is_shown(step: StepInfo, sleeps: set[str]) -> bool:
    if closing.is_retry_note(step.name):
        return step.state == "complete" and closing.was_acted_on(step.name, sleeps)
    return step.kind == "undo" or step.name == closing.HANDOVER or not closing.is_closing_mark(step.name)
