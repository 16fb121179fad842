"""What one look at an instance says about its run, and whether that may be retried or restarted."""

import dataclasses
from contextlib import suppress
from typing import Any, NamedTuple

from flarestep.client.cloudflare._marks import ALL_UNDONE, SUPERSEDED, steps_used_at
from flarestep.client.cloudflare._step_log import StepLog
from flarestep.client.cloudflare._wording import ROLLBACK_MISSING
from flarestep.core.model._envelope import Envelope, RunAddress
from flarestep.core.model._failure import Failure, cancelled_with, undo_missing
from flarestep.core.model._holds import Hold, explanations_among, hold_at
from flarestep.core.model._keys import Role, StepKey
from flarestep.core.model._params import is_envelope, read_params
from flarestep.core.model._refusals import has_been_undone, has_not_failed, would_repeat_effects
from flarestep.core.model._skipped import skipped_among
from flarestep.core.model._status import DELAYED_START, History, Pending, RunStatus, State, StepInfo
from flarestep.core.model._wire import read_error, read_time
from flarestep.core.model.finding._causes import cause_of
from flarestep.core.values._durations import to_epoch_millis
from flarestep.core.values._errors import InvalidInputError, SendError, conflict
from flarestep.core.values._json import unwrap_exact

_CHILD_ROLES = (Role.CALL, Role.DISPATCH, Role.BATCH)


class Instance(NamedTuple):
    """One look at an instance."""

    status: RunStatus
    history: History
    word: str
    """Cloudflare's own status."""
    is_undoing: bool
    began_in_version_1: bool
    is_certain: bool = True
    """False if only silence shows that the history ends here, which is too little for a restart."""
    is_superseded: bool = False
    """Whether it has handed its run on to a later generation. It then says nothing of how the run stands."""
    is_flaresteps: bool = False
    """Whether its params or its steps show that. Any other Workflow would take an errand for a run."""
    log: StepLog | None = None
    """With the marks that the history leaves out. Only after a look at every step is it known which came last."""

    @property
    def retry_point(self) -> str | None:
        return None if self.log is None else self.log.retry_point

    @property
    def is_still(self) -> bool:
        return self.status.state.finished or self.word == "paused"

    @property
    def shows_whole_history(self) -> bool:
        return self.history.complete and self.is_certain

    @property
    def blocked_in(self) -> set[str]:
        """The names of the waits and sleeps that stand for its blocking holds."""
        waiting = (step.name for step in self.history.steps if step.state == "waiting")
        return {name for name in waiting if (hold := hold_at(name)) is not None and hold.blocks}

    @property
    def needs_no_cancel(self) -> bool:
        """A second terminate would start a second rollback beside the first."""
        return self.status.state is State.CANCELLED or (self.is_undoing and not self.status.state.finished)


def describe_instance(
    run: RunAddress, facts: dict[str, Any], log: StepLog, params: Any, now: int, *, complete: bool
) -> Instance:
    """`facts` has Cloudflare's `status`, `output`, `error`, `rollback` and `queued`."""
    word, steps = str(facts.get("status")), log.steps(now)
    state, error = State.read(word), read_error(facts.get("error"))
    envelope: Envelope | None = None
    queued = read_time(facts.get("queued"))
    with suppress(InvalidInputError):
        envelope = read_params(params, run.instance_id, to_epoch_millis(queued) if queued else now)
        envelope.salt = log.salt
    failed_undos = [step for step in steps if step.kind == "undo" and step.state == "failed"]
    undo = next((step.error or Failure("UndoFailed", "", step.name) for step in failed_undos), None)
    if (undo := undo or read_error((facts.get("rollback") or {}).get("error"))) and undo.type != ALL_UNDONE:
        if undo.type == ROLLBACK_MISSING:
            undo = undo_missing(failed_undos[0].name if failed_undos else None)
        error = dataclasses.replace(error, undo=undo) if error else cancelled_with(undo)
    is_undoing = log.is_undoing or word == "rollingBack"
    pending = [] if state.finished or is_undoing else [step for step in steps if step.state == "waiting"]
    holds = _holds(pending, steps)
    if state in (State.RUNNING, State.WAITING) and word != "waitingForPause":
        if any(hold.blocks for hold in holds):
            state = State.BLOCKED
        elif pending and not any(step.state == "running" for step in steps):
            state = State.SCHEDULED if StepKey.parse(pending[0].name).path == DELAYED_START else State.WAITING
    going_to: Pending | None = "undo" if is_undoing else "pause" if word == "waitingForPause" else None
    if is_superseded := state is State.COMPLETE and facts.get("output") == SUPERSEDED:
        state = State.UNKNOWN
    output = unwrap_exact(facts.get("output")) if state is State.COMPLETE else None
    workflow = envelope.name if envelope else run.workflow
    skipped = skipped_among((step.name, step.output_json) for step in steps if step.state == "complete")
    created_at = envelope.created_at if envelope else queued
    status = RunStatus(workflow, run.instance_id, state, output, error, holds, created_at, skipped_events=skipped)
    labels: dict[str, Any] = {"key": envelope.given_key, "tags": envelope.tags} if envelope else {}
    status = dataclasses.replace(status, cause=cause_of(status), **labels)
    return Instance(
        status,
        History(steps, envelope, complete, pending=None if state.finished else going_to),
        word,
        is_undoing,
        log.began_in_version_1,
        is_superseded=is_superseded,
        is_flaresteps=log.has_marked_step or log.retry_point is not None or is_envelope(params),
        log=log,
    )


def _holds(pending: list[StepInfo], steps: list[StepInfo]) -> tuple[Hold, ...]:
    marked = [step for step in pending if "@" in step.name and step.kind != "step"]
    explanations = explanations_among((step.name, step.output_json) for step in steps) if marked else {}
    holds = []
    for step in marked:
        hold = hold_at(step.name, explanations)
        # Version 1, which explained nothing, left the wait for an unreadable value open once new code read it.
        if hold is None or (hold.state == "undecodable" and not hold.reason and not _is_last(step, steps)):
            continue
        if (used := steps_used_at(step.name)) is not None:
            hold = dataclasses.replace(hold, reason=f"The run has used {used:,} steps, and its limit allows no more.")
        holds.append(hold)
    return tuple(holds)


def _is_last(wait: StepInfo, steps: list[StepInfo]) -> bool:
    scope = wait.name[: wait.name.rfind("/") + 1]
    return not any(step.name.startswith(scope) for step in steps[steps.index(wait) + 1 :])


def check_retryable(run: RunAddress, instance: Instance) -> None:
    status = instance.status
    if status.state is not State.FAILED:
        raise has_not_failed(run)
    if instance.retry_point is not None and (status.error is None or status.error.undo is None):
        return
    if not (instance.is_undoing or instance.shows_whole_history):
        raise SendError(f"Cloudflare has not shown the history of {run}, which a retry needs.", retryable=True)
    if instance.is_undoing or any(step.undoable for step in instance.history.steps):
        raise has_been_undone(run)
    raise conflict(
        f"The {run} has left no place to go on from. It failed under the previous version of flarestep, with no step "
        "to spare, or outside its workflow's code. Use restart(), or dispatch a new run."
    )


def check_has_no_effects(run: RunAddress, instance: Instance) -> None:
    if any(step.side_effect for step in instance.history.steps):
        raise would_repeat_effects(run)


def check_restartable(run: RunAddress, instance: Instance) -> None:
    check_has_no_effects(run, instance)
    # A restart erases the signs that the ids of its children were made without a salt.
    if instance.began_in_version_1 and any(StepKey.parse(s.name).role in _CHILD_ROLES for s in instance.history.steps):
        raise would_repeat_effects(run, "has started a child under the previous version of flarestep")
    if not (instance.is_still and instance.shows_whole_history):
        raise would_repeat_effects(run, "may have begun a side effect")
