"""The text that an engine stores for a step: `{"v":2,"at":<epoch ms>,"call":"<fingerprint>","<kind>":<JSON>}`.

`call` is left out where there is nothing to say. Version 1 never has it, and may have `handling` in its place. A store
adds `"earlier":"<JSON>"` after it for a step that has had to be tried again, since it keeps only one record of a step.
"""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Literal, NamedTuple, TypeAlias, cast

from flarestep.core.model._failure import Failure
from flarestep.core.model._keys import Role, StepKey
from flarestep.core.values._codec import UnfitValueError
from flarestep.core.values._durations import from_epoch_millis, to_epoch_millis
from flarestep.core.values._formats import RECORD_FORMAT
from flarestep.core.values._json import dumps, loads

RecordKind: TypeAlias = Literal[
    "value",  # the result
    "blob",  # the key under which a large result was put away
    "failure",  # a final failure
    "doubt",  # the failure of a side effect that may have happened all the same
]

_HEAD = re.compile(
    r'\{"v":(?P<version>[12]),"at":(?P<at>\d+),(?:"call":"(?P<call>[^"]*)",|"handling":(?P<handling>"(?:[^"\\]|\\.)*"),)?'
    r'(?:"earlier":(?P<earlier>"(?:[^"\\]|\\.)*"),)?'
    r'"(?P<kind>value|blob|failure|doubt)":'
)

_PLAIN_HEAD = re.compile(r'\{"v":[12],"at":\d+,(?:"call":"[^"]*",)?"value":')

MAX_EARLIER_ERRORS = 5
_LONGEST_EARLIER_MESSAGE = 300


@dataclass(frozen=True, slots=True)
class EarlierError:
    """How an attempt failed that was not the step's last."""

    attempt: int
    at: datetime | None
    type: str
    message: str

    @classmethod
    def of(cls, failure: Failure, attempt: int, at: datetime | None) -> EarlierError:
        return cls(attempt, at, failure.type, failure.message[:_LONGEST_EARLIER_MESSAGE])


class Fingerprint(NamedTuple):
    """Which call a record was made for."""

    arguments: str = ""
    function: str = ""
    undoable: bool = False
    in_handler: bool = False
    """Whether an effect was called while an exception was being handled."""

    def __str__(self) -> str:
        return f"{self.arguments}|{self.function}|{'undo' * self.undoable}|{'handler' * self.in_handler}".rstrip("|")

    @classmethod
    def parse(cls, text: str) -> Fingerprint:
        arguments, function, undo, handler, *_ = f"{text}|||".split("|")
        return cls(arguments, function, bool(undo), bool(handler))


class Record(NamedTuple):
    kind: RecordKind
    json: str
    at: int

    @property
    def failure(self) -> Failure:
        return Failure.from_dict(loads(self.json))


def write_record(kind: RecordKind, json: str, at: int, fingerprint: str = "") -> str:
    if fingerprint:
        return f'{{"v":{RECORD_FORMAT},"at":{at},"call":"{fingerprint}","{kind}":{json}}}'
    return f'{{"v":{RECORD_FORMAT},"at":{at},"{kind}":{json}}}'


def write_failure(failure: Failure, at: int, kind: RecordKind = "failure", fingerprint: str = "") -> str:
    return write_record(kind, dumps(failure.to_dict()), at, fingerprint)


def read_record(text: str) -> Record:
    # Only the head is parsed here, so that a large value is parsed once, by its codec.
    head = _HEAD.match(text)
    if head is None:
        raise UnfitValueError(
            f"its record is not in format {RECORD_FORMAT} or older, so a newer flarestep may have written it"
        )
    return Record(cast(RecordKind, head["kind"]), text[head.end() : -1], int(head["at"]))


def value_in(text: str) -> str | None:
    """The JSON of a plain result, for a reader of many records. None if the record has anything more to say."""
    return text[head.end() : -1] if (head := _PLAIN_HEAD.match(text)) else None


def _from_head(text: str | None, part: str) -> str | None:
    head = None if text is None else _HEAD.match(text)
    return head[part] if head else None


def kind_of(text: str | None) -> str | None:
    return _from_head(text, "kind")


def fingerprint_of(text: str | None) -> str:
    return _from_head(text, "call") or ""


def had_undo(name: str, text: str | None) -> bool:
    """Whether the step stored under this name was given an undo. A `recover` only shares its effect's fingerprint."""
    if text is None or '|undo"' not in text:
        return False
    return Fingerprint.parse(fingerprint_of(text)).undoable and StepKey.parse(name).role != Role.RECOVER


def is_version_1(text: str | None) -> bool:
    return _from_head(text, "version") == "1"


def handled_step_of(text: str | None) -> str | None:
    """The failed step in whose `except` block a version 1 record was made."""
    quoted = _from_head(text, "handling")
    return quoted and loads(quoted)


def earlier_errors_of(text: str | None) -> tuple[EarlierError, ...]:
    rows = loads(loads(quoted)) if (quoted := _from_head(text, "earlier")) else ()
    return tuple(EarlierError(attempt, from_epoch_millis(at), *error) for attempt, at, *error in rows)


def with_earlier_errors(text: str, errors: Sequence[EarlierError]) -> str:
    """A record that has none yet, with the latest of these."""
    if not errors or (head := _HEAD.match(text)) is None:
        return text
    rows = [(e.attempt, e.at and to_epoch_millis(e.at), e.type, e.message) for e in errors[-MAX_EARLIER_ERRORS:]]
    place = head.start("kind") - 1
    return f'{text[:place]}"earlier":{dumps(dumps(rows))},{text[place:]}'


def has_result(text: str | None) -> bool:
    return text is not None and kind_of(text) != "failure"
