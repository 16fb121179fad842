"""A workflow's schedule, and which of its occurrences to run after some were missed."""

from collections.abc import Iterator, Mapping
from dataclasses import KW_ONLY, dataclass, field
from datetime import datetime
from itertools import islice
from typing import Any, Literal, TypeAlias, get_args

from flarestep.core.cron._fields import read_schedule
from flarestep.core.cron._timetable import END_OF_TIME, START_OF_TIME, Timetable, find_zone
from flarestep.core.values._durations import (
    HOUR,
    SECOND,
    Duration,
    Time,
    from_epoch_millis,
    to_epoch_millis,
    to_iso,
    to_millis,
)
from flarestep.core.values._errors import InvalidInputError, show
from flarestep.core.values._names import check_text
from flarestep.core.values._tags import Tags, check_tags

MissedPolicy: TypeAlias = Literal["skip", "catch-up-latest", "catch-up-all"]

MAX_CRON_NAME_LENGTH = 100
MAX_CATCH_UP_RUNS = 10_000


@dataclass(frozen=True, slots=True)
class Cron:
    """Starts a workflow on a five-field cron schedule, read in `timezone`.

    `missed` says what runs after an outage: `skip` runs the latest occurrence if it is no older than `max_delay`,
    `catch-up-latest` runs it however old, and `catch-up-all` runs the last `max_runs`. Nothing before `since` runs.

    When clocks go back, a fixed time fires once and an hourly or `*/N`-minute schedule keeps its pace. When they go
    forward over 02:30, it fires at 03:30.
    """

    schedule: str
    _: KW_ONLY
    name: str
    timezone: str = "UTC"
    payload: Any = field(default=None, hash=False)
    metadata: Mapping[str, Any] | None = field(default=None, hash=False)
    tags: Tags | None = field(default=None, hash=False)
    missed: MissedPolicy = "skip"
    max_delay: Duration = "1h"
    max_runs: int | None = None
    since: Time | None = None
    since_millis: int | None = field(init=False, repr=False, compare=False)
    max_delay_millis: int = field(init=False, repr=False, compare=False)
    timetable: Timetable = field(init=False, repr=False, compare=False)

    def __post_init__(self) -> None:
        check_text(self.name, "cron name", MAX_CRON_NAME_LENGTH)
        spelling, zone = find_zone(self.timezone)
        since = None if self.since is None else to_epoch_millis(self.since, "cron since")
        object.__setattr__(self, "timezone", spelling)
        object.__setattr__(self, "timetable", Timetable(read_schedule(self.schedule), zone))
        object.__setattr__(self, "since_millis", since)
        object.__setattr__(self, "max_delay_millis", to_millis(self.max_delay, "cron max_delay"))
        object.__setattr__(self, "tags", None if self.tags is None else check_tags(self.tags))
        self._check_policy()
        if self.metadata is not None and not (
            isinstance(self.metadata, Mapping) and all(isinstance(key, str) for key in self.metadata)
        ):
            raise self._refusal("metadata", "Pass a dict with text keys.")

    def occurrences(self, after: Time, until: Time) -> Iterator[datetime]:
        """The schedule's times later than `after` and no later than `until`, whatever `since` and `missed` say.

        They are in UTC, because Python takes the two passes of a repeated local time to be equal.
        """
        instants = self.timetable.oldest_first(to_epoch_millis(after), to_epoch_millis(until))
        return map(from_epoch_millis, instants)

    def next_after(self, millis: int) -> int:
        """The first occurrence later than `millis` that `since` allows."""
        for instant in self.timetable.oldest_first(self._not_before_since(millis), END_OF_TIME):
            return instant
        raise InvalidInputError(f"The cron {show(self.name)} has no time after {millis} ms. Use an earlier time.")

    def due(self, cursor: int | None, now: int) -> list[int]:
        """The occurrences later than `cursor` that should start at `now`, oldest first."""
        after = self._not_before_since(START_OF_TIME if cursor is None else cursor)
        if self.missed == "skip":
            after = max(after, now - self.max_delay_millis - 1)
        # Searching back from now costs the same after a year's outage as after a minute's.
        return sorted(islice(self.timetable.newest_first(after, now), self.max_runs or 1))

    def run_key(self, workflow: str, millis: int) -> str:
        """The idempotency key of one occurrence, which lets competing schedulers make one run."""
        return f"{workflow}:{self.name}:{to_iso(millis)}"

    def _not_before_since(self, after: int) -> int:
        return after if self.since_millis is None else max(after, self.since_millis - 1)

    def _check_policy(self) -> None:
        if self.missed not in get_args(MissedPolicy):
            raise self._refusal("missed", "Use 'skip', 'catch-up-latest' or 'catch-up-all'.")
        if self.missed == "catch-up-all":
            if type(self.max_runs) is not int or not 1 <= self.max_runs <= MAX_CATCH_UP_RUNS:
                raise self._refusal("max_runs", f"'catch-up-all' needs a bound: use 1 to {MAX_CATCH_UP_RUNS:,}.")
        elif self.max_runs is not None:
            raise self._refusal("max_runs", "Remove it, or set missed='catch-up-all'.")
        if self.missed != "skip" and self.max_delay_millis != HOUR:
            raise self._refusal("max_delay", f"{show(self.missed)} has no such limit: remove it, or set missed='skip'.")
        if self.max_delay_millis < SECOND:
            raise self._refusal("max_delay", "Every wake-up is a little late, so nothing would run. Use '1s' or more.")

    def _refusal(self, option: str, remedy: str) -> InvalidInputError:
        return InvalidInputError(f"The cron {show(self.name)} has {option}={show(getattr(self, option))}. {remedy}")
