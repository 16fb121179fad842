"""What a store should find among rows that are given in order of creation. It shares no code with the stores."""

import json
import math
from collections import Counter

from flarestep.core.model._status import State

STUCK = (State.FAILED, State.BLOCKED)
SLOT = 300_000


def is_troubled(row):
    return row.cause is not None and row.state in (*STUCK, State.WAITING)


def is_between(after, time, before):
    return (-math.inf if after is None else after) < time < (math.inf if before is None else before)


def listing(rows, where):
    found = [
        row._replace(output=None, unread=())
        for row in rows
        if where.workflow in (None, row.workflow) and where.state in (None, row.state)
        if is_between(where.created_after, row.created_at, where.created_before)
        if all(row.labels and json.loads(row.labels)[1].get(name) == value for name, value in where.tags.items())
    ]
    if where.state in STUCK or where.retrying or where.cause or where.troubled_after or where.troubled_before:
        found = [
            row
            for row in found
            if is_troubled(row) and where.cause in (None, row.cause)
            if row.state is State.WAITING or not where.retrying
            if is_between(where.troubled_after, row.troubled_at, where.troubled_before)
        ]
        found.sort(key=lambda row: row.troubled_at)
    return found[::-1]


def counts(rows, where):
    return _counted((row.workflow, row.state) for row in listing(rows, where))


def _counted(keys):
    return sorted((*key, count) for key, count in Counter(keys).items())


def _grouped(pairs):
    groups = {}
    for key, time in pairs:
        groups.setdefault(key, []).append(time)
    return sorted((*key, len(times), min(times), max(times)) for key, times in groups.items())


def survey(rows, endings, workflow, now):
    rows = [row for row in rows if workflow in (None, row.workflow)]
    troubled = list(filter(is_troubled, rows))
    states = (((row.workflow, row.state), row.troubled_at if row.state in STUCK else row.created_at) for row in rows)
    due = (((row.workflow,), row.due) for row in rows if row.due is not None and row.due <= now)
    return [
        [group[:-1] for group in _grouped(states)],
        _grouped(((row.workflow, row.state, row.cause), row.troubled_at) for row in troubled),
        _counted((row.workflow, row.state) for row in troubled if row.state is State.WAITING),
        [group[:-1] for group in _grouped(due)],
        _counted((time - time % SLOT, state) for time, name, state in endings if workflow in (None, name)),
    ]
