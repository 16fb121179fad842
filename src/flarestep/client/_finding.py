"""The options by which a client finds runs and pages through a history."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, TypeAlias, TypedDict

from flarestep.core.define._workflow import Workflow, name_of
from flarestep.core.model._envelope import RunAddress
from flarestep.core.model._status import History, RunFilter, State, StepWindow, check_state
from flarestep.core.model.finding._causes import MAX_CAUSE_LENGTH
from flarestep.core.ports import Adapter, Finder, Lister, Pager
from flarestep.core.values._durations import Time, to_epoch_millis
from flarestep.core.values._errors import InvalidInputError, show, unsupported
from flarestep.core.values._names import check_text
from flarestep.core.values._tags import SCHEDULE_TAG, Tags, check_tags

Target: TypeAlias = Workflow[Any, Any] | str

_TIMES = ("created_after", "created_before", "troubled_after", "troubled_before")
_WHOLE_HISTORY = 10**9


class ListOptions(TypedDict, total=False):
    workflow: Target | None
    state: State | str | None
    tags: Tags | None
    key: str | None
    """An idempotency key or a run id."""
    schedule: str | None
    """The name of the `Cron` that started the runs."""
    cause: str | None
    retrying: bool
    created_after: Time | None
    created_before: Time | None
    troubled_after: Time | None
    """Of when a run failed, or was first blocked or retrying for its cause."""
    troubled_before: Time | None


def check_option_names(options: Mapping[str, Any], known: frozenset[str], what: str) -> None:
    if unknown := options.keys() - known:
        names = ", ".join(sorted(known))
        raise InvalidInputError(f"The {what} option {show(min(unknown))} is unknown. Use one of {names}.")


def make_filter(options: Mapping[str, Any]) -> RunFilter:
    check_option_names(options, ListOptions.__optional_keys__, "filter")
    given = {name: value for name, value in options.items() if value is not None}
    if not isinstance(retrying := given.get("retrying", False), bool):
        raise InvalidInputError(f"The filter option retrying is {show(retrying)}. Pass True, or leave it out.")
    where: dict[str, Any] = {name: to_epoch_millis(given[name], name) for name in _TIMES if name in given}
    where["tags"] = check_tags(given.get("tags"))
    if "schedule" in given:
        where["tags"] |= check_tags({SCHEDULE_TAG: given["schedule"]})
    if "workflow" in given:
        where["workflow"] = name_of(given["workflow"])
    if "state" in given:
        where["state"] = check_state(given["state"])
    if "key" in given:
        where["key"] = _typed_text(given["key"], "key", 512)
    if "cause" in given:
        where["cause"] = " ".join(_typed_text(given["cause"], "cause", 2 * MAX_CAUSE_LENGTH).split())
    return RunFilter(**where, retrying=retrying)


def _typed_text(text: object, what: str, limit: int) -> str:
    return check_text(text.strip() if isinstance(text, str) else text, what, limit)


def check_page_size(limit: int) -> int:
    if type(limit) is not int or not 1 <= limit <= 1000:
        raise InvalidInputError(f"The page limit is {show(limit)}. Use 1 to 1,000.")
    return limit


def lister_of(adapter: Adapter, where: RunFilter) -> Lister:
    is_plain = where == RunFilter(where.workflow, where.state, where.created_after, where.created_before)
    if is_plain and isinstance(adapter, Lister):
        return adapter
    return finder_of(adapter, "Listing runs" if is_plain else "Finding runs by tag, key, schedule or trouble")


def finder_of(adapter: Adapter, what: str) -> Finder:
    if not isinstance(adapter, Finder):
        raise unsupported(
            f"{what} needs a store, or a Worker with the coordinator, which Cloudflare's REST API cannot reach. "
            "Use the URL of the Worker's dispatch endpoint."
        )
    return adapter


def make_window(limit: int | None, cursor: str | None, newest_first: bool) -> StepWindow | None:
    """None asks for the whole history as it is."""
    if limit is None and cursor is None and not newest_first:
        return None
    if cursor is not None and not (
        isinstance(cursor, str) and cursor.isascii() and cursor.isdigit() and len(cursor) < 10
    ):
        raise InvalidInputError(f"The cursor {show(cursor)} is not one that a history gave out. Start again.")
    size = _WHOLE_HISTORY if limit is None else check_page_size(limit)
    return StepWindow(size, None if cursor is None else int(cursor), bool(newest_first))


def size_of(window: StepWindow) -> int | None:
    """The `limit` from which it was made."""
    return None if window.limit == _WHOLE_HISTORY else window.limit


async def read_steps(adapter: Adapter, window: StepWindow | None, run: RunAddress) -> History:
    if window is None:
        return await adapter.history(run)
    if isinstance(adapter, Pager):
        return await adapter.history_page(run, window)
    return cut_page(await adapter.history(run), window)


def cut_page(whole: History, window: StepWindow) -> History:
    """For a backend that gives a history only whole. A step's position is its place in it."""
    count, after = len(whole.steps), window.after
    if window.newest_first:
        rest = range(count if after is None else min(after, count))[::-1]
    else:
        rest = range(0 if after is None else after + 1, count)
    cursor = str(rest[window.limit - 1]) if len(rest) > window.limit else None
    return replace(whole, steps=[whole.steps[place] for place in rest[: window.limit]], cursor=cursor, total=count)
