"""The forms by which an operator answers a hold."""

from typing import NamedTuple

from flarestep.core.model._answers import read_answer
from flarestep.core.model._holds import AnswerKind, Hold


class AnswerForm(NamedTuple):
    kind: AnswerKind
    label: str
    statement: str
    """What the operator confirms."""
    button: str


_BUTTONS = {"done": "Resolve as Done", "not-done": "Resolve as NotDone", "keep": "Resolve as Keep"}
_USUAL = {
    "done": ("It is done already…", "I have checked this result. The run goes on with it, and the step does not run."),
    "not-done": ("Let it happen…", "I have checked that it has not happened. If I am wrong, it happens twice."),
    "keep": (
        "Keep the stored results…",
        "I have checked that the stored results belong to these calls. The run goes on with them, and repeats none.",
    ),
}
_PARTICULAR = {
    ("unresolved", "done"): ("It happened…", _USUAL["done"][1]),
    ("unresolved", "not-done"): (
        "It did not happen…",
        "I have checked that it did not happen and no longer can. If I am wrong, it happens twice.",
    ),
    ("undecodable", "done"): ("Replace the stored value…", _USUAL["done"][1]),
    ("undecodable", "not-done"): ("Pass over the event…", "The run does without this event, and waits for the next."),
    ("diverged", "keep"): (
        "It was only renamed…",
        "I have checked that this is the recorded call, renamed. It takes the stored results, and does not run.",
    ),
    ("arguments", "not-done"): ("Run it with the new arguments…", _USUAL["not-done"][1]),
    ("undo", "keep"): (
        "Leave it, and undo the others…",
        "This step stays in effect. The other steps are undone.",
    ),
}


def forms_for(hold: Hold) -> list[AnswerForm]:
    def form(kind: AnswerKind) -> AnswerForm:
        label, statement = _PARTICULAR.get((hold.state, kind), _USUAL[kind])
        runs_again = (hold.state, kind) == ("unresolved", "not-done")
        return AnswerForm(kind, label, statement, _BUTTONS[kind] + " and run it again" * runs_again)

    return [form(kind) for kind in hold.answers]


def typed_result(answer_json: str | None) -> str:
    """The result in an answer that did not fit, so that it can be corrected."""
    return read_answer(answer_json or "null")[1]
