"""What `recover` or an operator says about a step, and how an operator's answer travels."""

from dataclasses import dataclass
from typing import Any, Generic, TypeAlias, TypeVar

from flarestep.core.model._holds import AnswerKind
from flarestep.core.values._codec import encode_input
from flarestep.core.values._errors import InvalidInputError, show

T = TypeVar("T")


LOOK_AGAIN = "null"
"""An answer that settles nothing but wakes the run, so that newly deployed code gets its turn."""


_NOT_DONE = '{"done":false}'


_KEEP = '{"keep":true}'
_DONE = '{"done":true,"value":'


@dataclass(frozen=True, slots=True)
class Done(Generic[T]):
    """The effect happened, and this is its result."""

    value: T


@dataclass(frozen=True, slots=True)
class NotDone:
    """The effect did not happen, and no longer can."""


@dataclass(frozen=True, slots=True)
class Keep:
    """An operator's answer to a run that a change of code has blocked: what is stored stands."""


Answer: TypeAlias = Done[Any] | NotDone | Keep


def is_nudge(event_type: str, json: str) -> bool:
    """Whether an event is one of flarestep's own that only wakes a run, and holds no data."""
    return json == LOOK_AGAIN and event_type.startswith("@")


def write_answer(answer: Answer) -> str:
    if isinstance(answer, Done):
        return f"{_DONE}{encode_input(answer.value, 'result')}}}"
    if isinstance(answer, NotDone | Keep):
        return _KEEP if isinstance(answer, Keep) else _NOT_DONE
    raise InvalidInputError(f"The answer {show(answer)} is not Done(result), NotDone() or Keep(). Pass one of those.")


def read_answer(text: str) -> tuple[AnswerKind | None, str]:
    """Its kind, which is None if it settles nothing, and the JSON of the result in a `Done`."""
    if text.startswith(_DONE):
        return "done", text[len(_DONE) : -1]
    return "not-done" if text == _NOT_DONE else "keep" if text == _KEEP else None, ""
