"""Searches and surveys as the scripts in `lua/finding` take and give them."""

from collections import Counter
from collections.abc import Awaitable, Callable
from typing import Any

from flarestep.core.model._status import RunFilter, State
from flarestep.core.model.finding._overview import CountRow
from flarestep.core.sharing.index._paging import cursor_after, span_of, window_of
from flarestep.core.values._tags import terms_of
from flarestep.runtime._rows import RunRow
from flarestep.runtime.stores.redis._rows import read_row, write_list


def _write_workflows(workflow: str | None) -> list[str]:
    return write_list([] if workflow is None else [workflow])


def write_search(where: RunFilter, limit: int, cursor: str | None) -> list[str]:
    window, created = window_of(where, limit, cursor), ["", ""]
    if where.is_of_trouble and (where.created_after, where.created_before) != (None, None):
        span = span_of(where.created_after, where.created_before)
        created = [str(span.earliest), str(span.before[0])]
    return [
        *_write_workflows(where.workflow),
        *write_list(where.states),
        *write_list(terms_of(where.tags)),
        *(str(int(where.is_of_trouble)), where.cause or "", *created),
        *map(str, (window.earliest, 0, *window.before, limit)),
    ]


def read_page(reply: Any) -> tuple[list[RunRow], str | None]:
    rows, reached = reply
    return [read_row(row) for row in rows], reached and cursor_after(*reached)


async def count_runs(submit: Callable[..., Awaitable[Any]], where: RunFilter) -> list[CountRow]:
    counts: Counter[tuple[str, State]] = Counter()
    cursor = None
    while True:
        rows, reached = await submit("count_runs", tuple, *write_search(where, 1, cursor))
        counts.update({(workflow, State(state)): runs for workflow, state, runs in rows})
        if reached is None:
            return sorted(CountRow(*pair, runs) for pair, runs in counts.items() if runs)
        cursor = cursor_after(*reached)


def write_survey(workflow: str | None) -> list[str]:
    return [*_write_workflows(workflow), *write_list(list(State))]
