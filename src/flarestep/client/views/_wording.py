"""What holds a run up, and what to do about it."""

from typing import Literal, NamedTuple, TypeAlias

from flarestep.core.model._holds import Hold
from flarestep.core.model._keys import Role, StepKey, unescape
from flarestep.core.model._status import RunStatus, State

Resumption: TypeAlias = Literal["resumed", "looking", "running", "unchanged"]

RESUMPTIONS: dict[Resumption, str] = {
    "resumed": "It was paused, and now goes on.",
    "looking": (
        "It was blocked, and looks again: with the code that is deployed now, and by asking recover about an effect in "
        "doubt, if its step has one. If that settles nothing, it blocks again."
    ),
    "running": "It was running, and goes on. A pause that had not yet taken hold is withdrawn.",
    "unchanged": "It was neither paused nor blocked, so it goes on as before.",
}
WOKEN = "The run has been woken, and waits for a worker to look again."

PENDING: dict[str, tuple[str, str]] = {
    "pause": ("pausing", "It has been asked to pause, and does so once the steps under way have ended."),
    "cancel": (
        "cancelling",
        "It has been cancelled. It ends once the steps under way have ended and its undos have run.",
    ),
    "undo": ("undoing", "It has failed or was cancelled, and ends once its undos have run."),
}
"""What a run that is on its way to another state is called, and what that means."""

_OPTIONS = {"done": ("--done", "RESULT_JSON"), "not-done": ("--not-done",), "keep": ("--keep",)}
_OF_THE_RUN: dict[str | None, str] = {Role.WORKFLOW: "the workflow's own code", Role.PAYLOAD: "the run's payload"}


class Remedy(NamedTuple):
    action: str
    """`resume`, or the kind of an answer."""
    when: str
    words: tuple[str, ...]
    """Of a command line, after `flarestep`."""


def count_of(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def name_of_step(stored: str) -> str:
    return unescape(StepKey.parse(stored).path) or stored


def place_of(hold: Hold) -> str:
    key = StepKey.parse(hold.step)
    return f'step "{unescape(hold.step)}"' if key.path else _OF_THE_RUN.get(key.role, "the run")


def reason_for(hold: Hold) -> str:
    """An effect in doubt has no stored explanation, and neither has a block that the first release made."""
    if hold.reason:
        return hold.reason
    if hold.attempt:
        return f"Attempt {hold.attempt} of this side effect began, and no result was stored."
    return "What is stored does not fit the code that is deployed."


def remedies_for(status: RunStatus, hold: Hold) -> list[Remedy]:
    if not hold.blocks:
        return []
    run = (status.workflow, status.id)
    # With the attempt, a command that is repeated by mistake cannot answer a later doubt about the same step.
    attempt = ("--attempt", str(hold.attempt))
    answers = []
    for kind, when in hold.answers.items():
        options = (*attempt, *_OPTIONS[kind])
        rest = (*options, "--", hold.step) if hold.step.startswith("-") else (hold.step, *options)
        answers.append(Remedy(kind, when[0].upper() + when[1:], ("resolve", *run, *rest)))
    if hold.awaits_code:
        return [Remedy("resume", "After a deploy, to look again now", ("resume", *run)), *answers]
    return [*answers, Remedy("resume", "To ask its recover again, if it has one", ("resume", *run))]


def no_worker_for(status: RunStatus) -> str:
    return (
        f'The run is overdue, and no live worker has the workflow "{status.workflow}". Start one that has it. '
        "If the workflow was renamed or removed, deploy it again under this name, or cancel the run."
    )


def why_no_answer(status: RunStatus) -> str:
    """For a hold that blocks, and takes no answer just now."""
    if status.state is State.PAUSED:
        return "Resume the run to answer."
    return WOKEN if status.state is State.QUEUED else "An answer is on its way to the run."


def resumption_of(before: RunStatus) -> Resumption:
    """What resuming does to a run in this state."""
    if any(hold.blocks for hold in before.holds):
        return "looking"
    if before.state is State.PAUSED:
        return "resumed"
    return "running" if before.state is State.RUNNING else "unchanged"
