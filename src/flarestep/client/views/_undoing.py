"""What a run that failed or was cancelled has left behind in the world, and what it has taken back."""

from typing import Literal, NamedTuple, TypeAlias

from flarestep.client.views._calls import Call, id_of_step
from flarestep.core.model._failure import Failure, undo_missing
from flarestep.core.model._keys import Role
from flarestep.core.model._records import had_undo
from flarestep.core.model._status import UNDID_THE_REST, RunStatus, StepInfo

Fate: TypeAlias = Literal["undone", "undoing", "undo-failed", "not-undone", "no-undo", "other-run"]

FATES: dict[Fate, str] = {
    "undone": "It was undone.",
    "undoing": "It is being undone.",
    "undo-failed": "Its undo failed, so it may still be in effect.",
    "not-undone": "Its undo has not run, so it is still in effect.",
    "no-undo": "It has no undo, so it is still in effect.",
    "other-run": "It started another run. Only that run's own history says what of it is still in effect.",
}
_MAY_HAVE_HAPPENED = ("complete", "answered", "in-doubt", "unreadable")
_MISSING = undo_missing(None).type


class Consequence(NamedTuple):
    call: Call
    fate: Fate
    error: Failure | None = None
    """That of its undo."""

    @property
    def stands(self) -> bool:
        return self.fate != "undone"

    @property
    def label(self) -> str:
        doubt = "in doubt" if self.call.state == "in-doubt" else "in effect"
        return {"not-undone": doubt, "no-undo": doubt}.get(self.fate, self.fate.replace("-", " "))

    def __str__(self) -> str:
        doubt = " Whether it took effect is in doubt." * (self.stands and self.call.state == "in-doubt")
        return FATES[self.fate].replace("is still", "may be" if doubt else "is still") + doubt


def consequences_of(calls: list[Call], status: RunStatus) -> list[Consequence]:
    """Of each side effect, step with an undo and child, the latest first, which is the order that undos run in.

    Nothing is called undone without a record that says so.
    """
    failure = status.error.undo if status.error else None
    failed_id = id_of_step(failure.step) if failure and failure.step else None
    is_missing = failure is not None and failure.type == _MISSING
    waived = {call.path for call in calls if call.kind == "note" and _waives_an_undo(call)}
    # On Cloudflare one handler may run the undos of earlier steps, and only its own ending says how far it came.
    is_vouched_for, found = False, []
    for call in reversed(calls):
        is_vouched_for = is_vouched_for or any(_has_undone_others(undo, failure) for undo in call.undos)
        if call.kind in ("child", "dispatch"):
            found += [Consequence(call, "other-run")] * (call.steps[0].state == "complete")
        elif call.kind not in ("step", "effect") or not (call.state in _MAY_HAVE_HAPPENED or call.id == failed_id):
            continue
        elif not (call.undos or any(step.undoable or had_undo(step.name, step.record) for step in call.steps)):
            found += [Consequence(call, "no-undo")] * (call.kind == "effect")
        elif failure and call.id == failed_id:
            found.append(Consequence(call, "not-undone" if is_missing else "undo-failed", failure))
        elif call.path in waived or (failure and _names(failure, call)):
            found.append(Consequence(call, "not-undone"))
        else:
            found.append(Consequence(call, "undone") if is_vouched_for else _by_its_own_record(call, status))
        is_vouched_for = is_vouched_for and (is_missing or call.id != failed_id)
    return found


def _has_undone_others(undo: StepInfo, failure: Failure | None) -> bool:
    if undo.error is None or failure is None:
        return undo.output_json == UNDID_THE_REST
    is_another_steps = failure.step is not None and id_of_step(failure.step) != id_of_step(undo.name)
    return undo.state == "failed" and (is_another_steps or failure.message.endswith("Every other undo has run."))


def _waives_an_undo(note: Call) -> bool:
    return (note.parts[0].key.detail(Role.ANSWER) or "").startswith("-undo-")


def _names(failure: Failure, call: Call) -> bool:
    """Undos that the code lacked are listed only in the message."""
    _, _, listed = failure.message.partition("undo of " if "undo of " in failure.message else "no undo for ")
    return any(f'"{step.name}"' in listed for step in call.steps)


def _by_its_own_record(call: Call, status: RunStatus) -> Consequence:
    if not call.undos:
        return Consequence(call, "not-undone")
    undo = call.undos[-1]
    if call.kind == "step" and call.state == "in-doubt":  # with no result, its handler had nothing to go by
        return Consequence(call, "not-undone")
    fates: dict[str, Fate] = {"complete": "undone", "failed": "undo-failed"}
    return Consequence(call, fates.get(undo.state, "undo-failed" if status.state.finished else "undoing"), undo.error)


def advice_after(consequences: list[Consequence]) -> str:
    """For a failed run that cannot be retried, since some of it has been undone."""
    if standing := [f'"{each.call.name}"' for each in consequences if each.stands]:
        listed = ", ".join(standing[:5]) + f" and {len(standing) - 5:,} more" * (len(standing) > 5)
        return (
            f"It cannot be retried, since its undos have begun. A new run would repeat {listed}, "
            "which may still be in effect. Settle that before you dispatch one."
        )
    return "Each of its side effects has been undone, so it cannot be retried. A new run starts afresh."
