"""A failure as data, and the exception that is rebuilt from it."""

from __future__ import annotations

import builtins
import dataclasses
import traceback
from dataclasses import dataclass, field
from typing import Any, Literal, TypeAlias

from flarestep.core.model._attributes import capture_attributes, rebuild, without_inputs
from flarestep.core.values._errors import (
    NON_RETRYABLE_CLASSES,
    InvalidInputError,
    NonRetryableError,
    WorkflowError,
)
from flarestep.core.values._json import dumps, loads

FailureKind: TypeAlias = Literal["failed", "exhausted", "non-retryable"]

_MAX_MESSAGE = 8_000
_MAX_TRACEBACK = 6_000
_DETAIL_MARK = "\nflarestep-failure-v1 "
_BUGS = (
    NameError, AttributeError, TypeError, ImportError, SyntaxError, LookupError, ArithmeticError, AssertionError,
    InvalidInputError,
)  # fmt: skip
_BUG_NAMES = frozenset(
    (cls.__module__, cls.__name__)
    for cls in (*vars(builtins).values(), InvalidInputError)
    if isinstance(cls, type) and issubclass(cls, _BUGS)
) | {("flarestep.core._errors", "InvalidInputError")}
_MOST_CAUSES = 10

WITHDRAWN = "WithdrawnFromLimit"
"""The type of a failure which only says that a step left a limit's queue, because its branch had lost a race."""


@dataclass(frozen=True, slots=True)
class Failure:
    """Why a step or a run failed. It can be read by a process that lacks the error's class."""

    type: str
    message: str
    step: str | None = None
    traceback: str = ""
    attempts: int = 0
    kind: FailureKind = "failed"
    module: str = ""
    attributes: dict[str, Any] = field(default_factory=dict)
    undo: Failure | None = None
    """The undo that failed for good, which left the earlier ones unrun."""
    records: tuple[str, ...] = ()
    """The stored outcomes that a retry of the run forgets, each as `kind:name`."""
    set_aside: tuple[str, ...] = ()
    """The calls made while the error was being handled, which a retry sets aside."""
    is_bug: bool = False
    """Whether it is a programming error, such as a `NameError`, which blocks a run and undoes nothing."""
    typed_attributes: dict[str, list[Any]] = field(default_factory=dict, repr=False)
    """What it takes to rebuild the attributes that are not plain JSON."""
    sealed: str = field(default="", repr=False)
    """All the rest, encrypted, in a failure that is stored or that could not be opened."""

    def __str__(self) -> str:
        where = f'Step "{self.step}" failed: ' if self.step else ""
        is_missing = self.undo is not None and self.undo.type == "UndoMissing"  # its message says which have run
        lead = "then an undo was missing" if is_missing else "then an undo failed, and earlier ones did not run"
        undo = f"; {lead}. {self.undo}" if self.undo else ""
        return (
            f"{where}{self.type}{': ' if self.message else ''}{self.message}{' (encrypted)' * bool(self.sealed)}{undo}"
        )

    def outline(self) -> Failure:
        """Its names alone, which may be stored and logged in clear."""
        return Failure(self.type, "", self.step, undo=self.undo and self.undo.outline())

    @classmethod
    def capture(
        cls, error: BaseException, step: str | None = None, attempts: int = 0, kind: FailureKind = "failed"
    ) -> Failure:
        final = isinstance(error, NonRetryableError)
        message = _storable(without_inputs(_message_of(error))[:_MAX_MESSAGE])
        attributes, typed_attributes = capture_attributes(error, message) if final else ({}, {})
        return cls(
            type=type(error).__qualname__ if final else type(error).__name__,
            message=message,
            step=step,
            traceback=_storable(without_inputs("".join(traceback.format_exception(error)))[-_MAX_TRACEBACK:]),
            attempts=attempts,
            kind="non-retryable" if final else kind,
            module=type(error).__module__,
            attributes=attributes,
            typed_attributes=typed_attributes,
            is_bug=_is_bug(error),
        )

    def to_dict(self) -> dict[str, Any]:
        members = {member.name: getattr(self, member.name) for member in dataclasses.fields(self)}
        members["undo"] = self.undo and self.undo.to_dict()
        # Where the name would suggest a bug, a False is written out.
        always = ("type", "message", "is_bug") if (self.module, self.type) in _BUG_NAMES else ("type", "message")
        return {name: value for name, value in members.items() if value or name in always}

    @classmethod
    def from_dict(cls, data: dict[str, Any]) -> Failure:
        known = {member.name: data[member.name] for member in dataclasses.fields(cls) if member.name in data}
        known["undo"] = cls.from_dict(known["undo"]) if known.get("undo") else None
        known["records"] = tuple(known.get("records", ()))
        known["set_aside"] = tuple(known.get("set_aside", ()))
        known.setdefault("is_bug", (data.get("module"), data.get("type")) in _BUG_NAMES)  # version 1 did not say
        return cls(**known)

    def to_message(self) -> str:
        """Cloudflare keeps only an error's name and message, so the detail follows the readable part."""
        detail = dataclasses.replace(self, traceback=self.traceback[-1_500:], records=(), set_aside=())
        return f"{self}{_DETAIL_MARK}{dumps(detail.to_dict())}"

    @classmethod
    def from_message(cls, name: str, message: str) -> Failure:
        readable, mark, detail = message.rpartition(_DETAIL_MARK)
        if not mark:
            return cls(name, message)
        try:
            return cls.from_dict(loads(detail[: detail.rfind("}") + 1]))  # the engine may put it in quotes
        except (ValueError, TypeError):  # the service cut the message short
            return cls(name, readable)

    def to_error(self, run: str) -> WorkflowError:
        """The exception that workflow code sees, the same on the first run and on replay."""
        error: WorkflowError
        if self.kind == "non-retryable":
            error = rebuild(self._find_class(), self.message, self.attributes, self.typed_attributes)
        else:
            exhausted = self.kind == "exhausted"
            tries = f" after {self.attempts} attempt{'s' * (self.attempts != 1)}" if exhausted else ""
            message = f'Step "{self.step}" of {run} failed{tries}: {self.type}: {self.message}'
            error = (RetryExhaustedError if exhausted else StepFailedError)(message, self)
        return error

    def _find_class(self) -> builtins.type[NonRetryableError]:
        by_module = NON_RETRYABLE_CLASSES.get(self.type, {})
        if self.module in by_module:
            return by_module[self.module]
        # A class that moved to another module in a deploy must still be caught by the same handler.
        return next(iter(by_module.values())) if len(by_module) == 1 else NonRetryableError


def undo_missing(step: str | None) -> Failure:
    message = "A replay of the workflow had not reached this step, so its undo was unknown."
    return Failure("UndoMissing", f"{message} Undo it and earlier steps by hand.", step)


def cancelled_with(undo: Failure) -> Failure:
    """The error of a cancelled run, which has one only if an undo failed."""
    return Failure("Cancelled", "", undo=undo)


def sole_cause(error: BaseException) -> BaseException:
    """The one error that an exception group amounts to, or else the error as it is.

    A group of several stays a group, unless each is a `NonRetryableError`: then it amounts to the first. From a side
    effect that error says that nothing happened, which a group can say only if every cause does.
    """
    causes = _causes(error)
    if len(causes) == 1 or all(isinstance(one, NonRetryableError) for one in causes):
        return causes[0]
    return error


def _causes(error: BaseException) -> list[BaseException]:
    if isinstance(error, BaseExceptionGroup) and not isinstance(error, NonRetryableError):
        return [cause for member in error.exceptions for cause in _causes(member)]
    return [error]


def _is_bug(error: BaseException) -> bool:
    return any(isinstance(one, _BUGS) and not isinstance(one, NonRetryableError) for one in _causes(error))


def _message_of(error: BaseException) -> str:
    if (causes := _causes(error))[0] is not error:
        shown = [f"{type(one).__name__}: {_message_of(one)}" for one in causes[:_MOST_CAUSES]]
        return "; ".join(shown) + (f"; and {len(causes) - len(shown)} more" if len(causes) > len(shown) else "")
    try:
        return str(error)
    except Exception:
        return "(its __str__ raised)"


def _storable(text: str) -> str:
    return text.encode(errors="backslashreplace").decode()


class StepFailedError(WorkflowError):
    """A step failed for good. `failure` holds the original error's type name, message and traceback."""

    def __init__(self, message: str, failure: Failure) -> None:
        super().__init__(message)
        self.failure = failure


class RetryExhaustedError(StepFailedError):
    """A step failed on each of its attempts. `failure` describes the last."""
