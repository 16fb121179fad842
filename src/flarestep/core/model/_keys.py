"""The key under which a call is stored, such as `items/3/charge#2@try2`. Keys are part of the stored formats.

    items/3/   charge   #2      @try2
    scope      name     count   roles, which mark what flarestep adds to a call

This module is the only one that spells a key or takes one apart.
"""

from __future__ import annotations

import re
from enum import StrEnum
from functools import lru_cache
from typing import Literal, TypeAlias, cast

from flarestep.core.values._names import MAX_STEP_NAME_LENGTH, check_text, digest, utf16_length

Kind: TypeAlias = Literal["step", "sleep", "wait"]

_ESCAPES = str.maketrans({"%": "%25", "/": "%2F", "#": "%23", "@": "%40"})
_ESCAPED = re.compile("%(25|2F|23|40)")
_LONGEST_PATH = MAX_STEP_NAME_LENGTH - 56  # the rest is room for roles
_SHORTENED = "%~"
_PATH = re.compile(r"(.*/)?(.*?)(?:#([2-9]|[1-9]\d+))?", re.DOTALL)
_COUNT_IN_SCOPE = re.compile(r"#\d+(?=/)")
_ROLE = re.compile(r"@([a-z]*)([^@]*)")


class Role(StrEnum):
    """In a key, a role may be followed by a detail, which is most often a number."""

    # Calls that are stored as steps, but are not `ctx.step`.
    NOW = "now"
    UUID = "uuid"
    DISPATCH = "dispatch"
    BATCH = "batch"
    CALL = "call"  # with a detail, a wait for the child or a look at it
    PATCH = "patch"
    VOID = "void"  # code that lacks the patch went on from there

    # Other places for a call's record.
    AGAIN = "again"  # it failed, and the run was retried
    ANEW = "anew"  # its own key holds the record of another call
    EARLY = "early"  # new code took it at a place that the run had passed

    # The stages of a side effect.
    CLAIM = "claim"
    TRY = "try"
    SETTLE = "settle"
    RECOVER = "recover"
    RESOLVE = "resolve"
    LATER = "later"  # the sleep that a `RetryAfter` asked for

    # The stages of a sleep or a wait.
    PART = "part"
    NEXT = "next"
    TIMER = "timer"
    ADOPT = "adopt"
    INVALID = "invalid"
    READ = "read"
    UNTIL = "until"
    SLEPT = "slept"
    WAITED = "waited"
    CHECKED = "checked"

    # Ledgers: of a race, of a map, and of an event type.
    TURN = "turn"
    REOPEN = "reopen"
    PASS = "pass"
    EVENTS = "events"

    # Blocks.
    STALE = "stale"
    BLOCK = "block"
    WHY = "why"
    ANSWER = "answer"
    ALERT = "alert"  # it dispatches a block's alert; with no path, an alert waits for the run that it is about
    MISFIT = "misfit"  # the result in an answer was not of the step's type

    # The run as a whole.
    PAYLOAD = "payload"
    DEBOUNCE = "debounce"
    PERMIT = "permit"  # it had to wait at its workflow's limit
    WORKFLOW = "workflow"
    RETRY = "retry"
    RERUN = "rerun"
    LONG = "long"  # its history has grown long enough to continue as new
    HANDOVER = "handover"  # on Cloudflare, the coordinator may have been told that this generation is over


_PLACES = (Role.AGAIN, Role.ANEW, Role.EARLY)


@lru_cache(maxsize=512)
def escape_name(name: str) -> str:
    return check_text(name, "step name", MAX_STEP_NAME_LENGTH).translate(_ESCAPES)


def unescape(path: str) -> str:
    """A path, or a name in it, as the workflow's code wrote it."""
    if "%" not in path:
        return path
    start, is_shortened, _ = path.partition(_SHORTENED)
    return _ESCAPED.sub(lambda found: chr(int(found[1], 16)), start) + "…" * bool(is_shortened)


class StepKey:
    __slots__ = ("count", "id", "kind", "name", "path", "roles", "scope", "text")

    def __init__(
        self, kind: Kind, scope: str = "", name: str = "", count: int = 1, roles: tuple[tuple[str, str], ...] = ()
    ) -> None:
        """`scope` is empty or ends in a slash, and `name` is escaped."""
        self.kind, self.scope, self.name, self.count, self.roles = kind, scope, name, count, roles
        path = scope + name if count == 1 else f"{scope}{name}#{count}"
        if len(path) > _LONGEST_PATH // 2 and utf16_length(path) > _LONGEST_PATH:
            path = f"{path[:80]}{_SHORTENED}{digest(path)}"
        self.path = path
        """The call as the workflow named it."""
        self.text = path + "".join([f"@{role}{detail}" for role, detail in roles]) if roles else path
        """The name that the engine gets."""
        self.id = f"{kind}:{self.text}"
        """Unique in a run, since a step, a sleep and a wait may share a name."""

    @classmethod
    def parse(cls, text: str, kind: Kind = "step") -> StepKey:
        path, at, roles = text.partition("@")
        scope, name, count = cast(re.Match[str], _PATH.fullmatch(path)).groups("")
        return cls(kind, scope, name, int(count or 1), tuple(_ROLE.findall(at + roles)))

    @classmethod
    def from_id(cls, key_id: str) -> StepKey:
        kind, _, text = key_id.partition(":")
        return cls.parse(text, cast(Kind, kind))

    @classmethod
    def of_run(cls, role: Role, detail: object = "", kind: Kind = "step") -> StepKey:
        return cls(kind).plus(role, detail, kind)

    def __str__(self) -> str:
        return self.text

    def __repr__(self) -> str:
        return f"<StepKey {self.id}>"

    def _with(self, kind: Kind, roles: tuple[tuple[str, str], ...]) -> StepKey:
        return StepKey(kind, self.scope, self.name, self.count, roles)

    def plus(self, role: Role, detail: object = "", kind: Kind = "step") -> StepKey:
        return self._with(kind, (*self.roles, (role, str(detail))))

    def extended(self, more: object, kind: Kind | None = None) -> StepKey:
        """With more detail on its last role."""
        *others, (role, detail) = self.roles
        return self._with(kind or self.kind, (*others, (role, f"{detail}{more}")))

    def placed(self, role: Role) -> StepKey:
        """Another place for the same call. The role goes first, so that the call's own stages can follow as usual."""
        return self._with(self.kind, ((role, ""), *self.roles))

    def without(self, *roles: Role) -> StepKey:
        return self._with(self.kind, tuple(each for each in self.roles if each[0] not in roles))

    def before(self, role: Role, kind: Kind = "step") -> StepKey:
        """The key to which this role was added."""
        return self._with(kind, self.roles[: [each for each, _ in self.roles].index(role)])

    def renamed(self, name: str | None = None, count: int | None = None) -> StepKey:
        return StepKey(self.kind, self.scope, name or self.name, count or self.count, self.roles)

    def first_use(self) -> StepKey:
        """Its namesake in the first use of each `parallel`, `map` or `race` around it."""
        return StepKey(self.kind, _COUNT_IN_SCOPE.sub("", self.scope), self.name, 1, self.roles)

    def detail(self, role: Role) -> str | None:
        """None if it lacks the role."""
        return next((detail for each, detail in self.roles if each == role), None)

    def has(self, role: Role) -> bool:
        return self.detail(role) is not None

    @property
    def role(self) -> str | None:
        """What flarestep stores here, or None if it is the workflow's own step, sleep or wait."""
        return next((role for role, _ in reversed(self.roles) if role not in _PLACES), None)

    @property
    def is_shortened(self) -> bool:
        """If so, a parsed key knows only the start of its scope, and neither its name nor its count."""
        return _SHORTENED in self.path

    def branch(self, label: str) -> str:
        """The scope of one branch of this `parallel`, `map` or `race`."""
        return f"{self.path}/{label}/"


def are_nested(scope: str, other: str) -> bool:
    """Whether one of two scopes is the other, or lies in it."""
    return scope.startswith(other) or other.startswith(scope)


def fork_of(scope: str, other: str) -> int:
    """Where two scopes part. A scope is a name and a label for each `parallel`, `map` or `race` around it."""
    parts = zip(scope.split("/"), other.split("/"), strict=False)
    return next((place for place, (one, two) in enumerate(parts) if one != two), 0)


def are_side_by_side(scope: str, other: str) -> bool:
    """Whether they lie in two branches of one `parallel`, `map` or `race`."""
    return fork_of(scope, other) % 2 == 1
