"""A cron expression, read into the values that each of its fields allows."""

import re
from dataclasses import dataclass
from datetime import date
from typing import NamedTuple

from flarestep.core.values._errors import InvalidInputError, show

LAST_DAY = -1
EVERY_DAY = frozenset(range(1, 32))
LEAP_YEAR = 2000

_ALIASES = {
    "@hourly": "0 * * * *",
    "@daily": "0 0 * * *",
    "@midnight": "0 0 * * *",
    "@weekly": "0 0 * * 0",
    "@monthly": "0 0 1 * *",
    "@yearly": "0 0 1 1 *",
    "@annually": "0 0 1 1 *",
}
_UNRESTRICTED = ("*", "*/1", "?")
_VALUE = r"\d{1,2}|[a-z]{3}"
# Narrower than croniter, whose `R` needs entropy and whose `H`, `W` and `#` are no part of standard cron.
_TERM = re.compile(rf"(?:\*|(?P<low>{_VALUE})(?:-(?P<high>{_VALUE}))?)(?:/(?P<step>\d{{1,3}}))?", re.ASCII)


class _Field(NamedTuple):
    position: int
    name: str
    values: range
    hint: str


_MINUTE = _Field(0, "minute", range(60), "0 to 59")
_HOUR = _Field(1, "hour", range(24), "0 to 23")
_DAY = _Field(2, "day of month", range(1, 32), "1 to 31 or L for the last day")
_MONTH = _Field(3, "month", range(1, 13), "1 to 12 or JAN to DEC")
_WEEKDAY = _Field(4, "day of week", range(7), "0 to 7 (both are Sunday) or SUN to SAT")


@dataclass(frozen=True, slots=True)
class CronFields:
    """A date matches when its month does and it is in `days` or `weekdays`, or both if `needs_both`. Sunday is 0."""

    minutes: frozenset[int]
    hours: frozenset[int]
    days: frozenset[int]
    months: frozenset[int]
    weekdays: frozenset[int]
    is_interval: bool  # as opposed to fixed times of day, which do not repeat when clocks go back
    needs_both: bool

    def matches(self, day: date) -> bool:
        if day.month not in self.months:
            return False
        by_weekday, by_date = day.isoweekday() % 7 in self.weekdays, self.matches_day_of_month(day)
        return by_weekday and by_date if self.needs_both else by_weekday or by_date

    def matches_day_of_month(self, day: date) -> bool:
        return day.day in self.days or (LAST_DAY in self.days and day.day == _days_in(day.year, day.month))


def read_schedule(schedule: object) -> CronFields:
    minute, hour, day, month, weekday = _split(schedule)
    minutes, hours = _read_field(_MINUTE, minute, schedule), _read_field(_HOUR, hour, schedule)
    months = _read_field(_MONTH, month, schedule)
    weekdays = frozenset() if weekday in _UNRESTRICTED else _read_field(_WEEKDAY, weekday, schedule)
    days = frozenset() if day in _UNRESTRICTED else _read_field(_DAY, day, schedule)
    # As in crontab, either day field is enough only if neither starts with a star, so `*/2` narrows the other.
    needs_both = bool(days and weekdays) and "*" in (day[0], weekday[0])
    if not days and not weekdays:
        days = EVERY_DAY
    if (needs_both or not weekdays) and min(days) > max(_days_in(LEAP_YEAR, number) for number in months):
        raise InvalidInputError(
            f"The cron schedule {show(schedule)} never fires: none of its months has a day {min(days)}. "
            "Choose another day, or L for the last day of the month."
        )
    is_interval = len(hours) == len(_HOUR.values) or (minute.startswith("*") and len(minutes) > 1)
    return CronFields(minutes, hours, days, months, weekdays, is_interval, needs_both)


def _split(schedule: object) -> list[str]:
    if not isinstance(schedule, str):
        raise InvalidInputError(f"The cron schedule is {show(schedule)}. Pass text such as '0 9 * * MON-FRI'.")
    text = re.sub(r",\s+", ",", schedule.strip().lower())
    fields = _ALIASES.get(text, text).split()
    if len(fields) == 5:
        return fields
    if text.startswith("@"):
        remedy = f"Use five fields or one of {', '.join(_ALIASES)}."
    elif len(fields) > 5:
        remedy = "Seconds and years are not supported: keep minute, hour, day of month, month and day of week."
    else:
        remedy = "Give minute, hour, day of month, month and day of week, as in '0 9 * * MON-FRI'."
    raise InvalidInputError(f"The cron schedule {show(schedule)} is not five fields. {remedy}")


def _read_field(field: _Field, text: str, schedule: object) -> frozenset[int]:
    values: set[int] = set()
    for term in text.split(","):
        try:
            values |= _read_term(field, term)
        except ValueError:
            raise InvalidInputError(
                f"The cron schedule {show(schedule)} has {show(term)} as its {field.name}. "
                f"Use {field.hint}, with '*', lists (1,3), ranges (1-5) and steps (*/2) that fit the field."
            ) from None
    return frozenset(values)


def _read_term(field: _Field, term: str) -> set[int]:
    if field is _DAY and term == "l":
        return {LAST_DAY}
    parts = _TERM.fullmatch(term)
    # `*/90` would mean minute 0 of every hour, and nobody who writes it means that.
    if parts is None or not 1 <= int(parts["step"] or 1) <= len(field.values):
        raise ValueError(term)
    low, high = parts["low"], parts["high"]
    is_whole_week = field is _WEEKDAY and high in ("7", "07") and low != high
    if high and not is_whole_week and _expand(field, low) == _expand(field, high):
        return _expand(field, low)  # croniter reads `5-5` as every value, and cron as 5
    return _expand(field, term)


def _expand(field: _Field, term: str) -> set[int]:
    from croniter import croniter  # slow to import, which a Worker with no schedule should not pay for

    expression = " ".join(term if position == field.position else "*" for position in range(5))
    values = croniter.expand(expression)[0][field.position]
    return set(field.values) if "*" in values else {int(value) for value in values}


def _days_in(year: int, month: int) -> int:
    """`calendar` would tell, but its import costs a Worker 25 ms of its start."""
    return 31 if month == 12 else (date(year, month + 1, 1) - date(year, month, 1)).days
