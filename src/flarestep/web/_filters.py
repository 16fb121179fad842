"""The filter in a page's address, which a list and an action on many runs both go by."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace

from flarestep.client._finding import ListOptions
from flarestep.core.model._status import State, check_state
from flarestep.core.values._tags import read_tags

RETRYING = "retrying"
"""Stands among the states for those waiting runs that wait to try something again."""


@dataclass(frozen=True, slots=True)
class Filter:
    workflow: str = ""
    state: str = ""
    cause: str = ""
    schedule: str = ""
    tag: str = ""

    @classmethod
    def read(cls, given: Mapping[str, str]) -> "Filter":
        found = cls(**{name: given.get(name, "").strip() for name in cls.__slots__})
        if not (state := found.state.lower()):
            return found
        return replace(found, state=state if state == RETRYING else check_state(found.state).value)

    def query(self, **changes: str) -> dict[str, str]:
        return {name: value for name, value in (asdict(self) | changes).items() if value}

    @property
    def options(self) -> ListOptions:
        return ListOptions(
            workflow=self.workflow or None,
            state=None if self.state in ("", RETRYING) else self.state,
            retrying=self.state == RETRYING,
            cause=self.cause or None,
            schedule=self.schedule or None,
            tags=read_tags([self.tag]) if self.tag else None,
        )

    @property
    def page(self) -> str:
        return {State.FAILED.value: "dead-letters", State.BLOCKED.value: "blocked"}.get(self.state, "runs")

    @property
    def is_of_trouble(self) -> bool:
        return bool(self.cause) or self.state in (State.FAILED, State.BLOCKED, RETRYING)
