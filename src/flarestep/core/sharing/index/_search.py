"""Finds and counts the runs that a filter picks.

Each workflow and state is a sorted range of an index, and so is each tag. A search reads whichever is shortest, and
checks the rest of the filter on the runs that it meets there.
"""

import heapq
from collections.abc import Iterator
from itertools import islice
from typing import Any, NamedTuple

from flarestep.core.model._status import RunFilter, State
from flarestep.core.model.finding._overview import CountRow
from flarestep.core.sharing.index._paging import FEW_RUNS, Window, span_of, window_of
from flarestep.core.sharing.index._tables import Query, Tables
from flarestep.core.values._tags import terms_of

_RANGES_AT_ONCE = 20
_NEXT_WORKFLOW = "SELECT min(workflow) FROM flarestep_runs WHERE namespace = ?1 AND workflow >"
_WORKFLOWS = f"""WITH RECURSIVE names (name) AS (
    {_NEXT_WORKFLOW} '' UNION ALL SELECT ({_NEXT_WORKFLOW} name) FROM names WHERE name IS NOT NULL
) SELECT name FROM names WHERE name IS NOT NULL"""
_TAGGED = "flarestep_tags AS tagged CROSS JOIN flarestep_runs AS run"
_ENTRIES = "FROM flarestep_tags WHERE namespace = ? AND tag = ?"
_HAS_TAG = (
    "EXISTS (SELECT 1 FROM flarestep_tags AS other WHERE other.namespace = run.namespace AND other.tag = ?"
    " AND other.created_at = run.created_at AND other.run = run.seq)"
)


class _Range(NamedTuple):
    rows: str
    """SQL from FROM to the end of a WHERE."""
    values: tuple[Any, ...]
    time: str
    seq: str = "run.seq"

    def where(self, condition: str, *values: Any) -> "_Range":
        return self._replace(rows=f"{self.rows} AND {condition}", values=(*self.values, *values))

    def within(self, window: Window, time: str | None = None) -> "_Range":
        column = time or self.time
        return self.where(f"{column} >= ? AND {column} < ?", window.earliest, window.before[0])


def workflows(db: Tables) -> list[str]:
    return [name for (name,) in db.all(_WORKFLOWS, (db.namespace,))]


def find_places(db: Tables, where: RunFilter, limit: int, window: Window) -> list[tuple[int, int]]:
    """The time and the sequence number of up to `limit` runs, newest first."""
    places: list[tuple[int, int]] = []
    ranges = _ranges(db, where)
    while some := list(islice(ranges, _RANGES_AT_ONCE)):
        found = db.all_of([query for each in some for query in _newest(each, limit, window)])
        places = heapq.nlargest(limit, [*places, *(tuple(row) for rows in found for row in rows)])
        if len(places) == limit:  # nothing older can be on the page
            window = window._replace(earliest=places[-1][0])
    return places


def _newest(runs: _Range, limit: int, window: Window) -> list[Query]:
    """Two queries, because SQLite would serve `(time, seq) < (?, ?)` by walking the runs of that millisecond."""
    time, seq = window.before
    parts = [(runs.within(window), f"{runs.time} DESC, {runs.seq} DESC")]
    if seq and time >= window.earliest:
        parts.append((runs.where(f"{runs.time} = ? AND {runs.seq} < ?", time, seq), f"{runs.seq} DESC"))
    select = f"SELECT {runs.time}, {runs.seq}"
    return [(f"{select} {part.rows} ORDER BY {order} LIMIT ?", (*part.values, limit)) for part, order in parts]


def count_runs(db: Tables, where: RunFilter) -> list[CountRow]:
    if where == RunFilter(where.workflow, where.state):
        pairs = _pairs(db, where)
        queries = [count_of(db, *pair) for pair in pairs]
    else:
        parts = [each.within(window_of(where)) for each in _ranges(db, where)]
        if parts and _TAGGED in parts[0].rows:
            rows = db.all(f"SELECT run.workflow, run.state, count(*) {parts[0].rows} GROUP BY 1, 2", parts[0].values)
            return sorted(CountRow(workflow, State(state), runs) for workflow, state, runs in rows)
        # Each is of one workflow and state, and grouping would cost a sort.
        pairs = [(part.values[1], State(part.values[2])) for part in parts]
        queries = [(f"SELECT count(*) {part.rows}", part.values) for part in parts]
    counted = zip(pairs, db.all_of(queries), strict=True)
    return sorted(CountRow(*pair, runs) for pair, ((runs,),) in counted if runs)


def count_of(db: Tables, workflow: str, state: State) -> Query:
    source = "sum(runs) FROM flarestep_endings" if state.finished else "count(*) FROM flarestep_runs"
    return f"SELECT {source} WHERE namespace = ? AND workflow = ? AND state = ?", (db.namespace, workflow, state.value)


def _pairs(db: Tables, where: RunFilter) -> list[tuple[str, State]]:
    names = workflows(db) if where.workflow is None else [where.workflow]
    return [(name, state) for name in names for state in where.states]


def _ranges(db: Tables, where: RunFilter) -> Iterator[_Range]:
    tags = terms_of(where.tags)
    ranges = [_of_state(db, where, *pair) for pair in _pairs(db, where)]
    if tags and ranges:
        size, rarest = min((_size(db, _of_tag(db, tag)._replace(rows=_ENTRIES)), tag) for tag in tags)
        # A tag's runs are in order of creation. For another order they all have to be read.
        if size < FEW_RUNS or not (where.is_of_trouble or _are_few(db, ranges)):
            tags.remove(rarest)
            ranges = [_narrow_tagged(_of_tag(db, rarest), where)]
    for each in ranges:
        checked = each
        if where.is_of_trouble and (where.created_after, where.created_before) != (None, None):
            checked = each.within(span_of(where.created_after, where.created_before), "+run.created_at")
        for tag in tags:
            checked = checked.where(_HAS_TAG, tag)
        yield checked


def _of_state(db: Tables, where: RunFilter, workflow: str, state: State) -> _Range:
    rows = "FROM flarestep_runs AS run WHERE run.namespace = ? AND run.workflow = ? AND run.state = ?"
    return _narrow_to_trouble(_Range(rows, (db.namespace, workflow, state.value), "run.created_at"), where)


def _of_tag(db: Tables, tag: str) -> _Range:
    rows = f"FROM {_TAGGED} WHERE run.seq = tagged.run AND tagged.namespace = ? AND tagged.tag = ?"
    return _Range(rows, (db.namespace, tag), "tagged.created_at", "tagged.run")


def _narrow_tagged(tagged: _Range, where: RunFilter) -> _Range:
    states = [state.value for state in where.states]
    tagged = tagged.where(f"run.state IN ({', '.join('?' * len(states))})", *states)
    if where.workflow is not None:
        tagged = tagged.where("run.workflow = ?", where.workflow)
    return _narrow_to_trouble(tagged, where)


def _narrow_to_trouble(runs: _Range, where: RunFilter) -> _Range:
    if not where.is_of_trouble:
        return runs
    runs = runs._replace(time="run.troubled_at")
    return runs.where("run.cause IS NOT NULL") if where.cause is None else runs.where("run.cause = ?", where.cause)


def _size(db: Tables, runs: _Range, most: int = FEW_RUNS) -> int:
    return int(db.all(f"SELECT count(*) FROM (SELECT 1 {runs.rows} LIMIT ?) AS few", (*runs.values, most))[0][0])


def _are_few(db: Tables, ranges: list[_Range]) -> bool:
    room = FEW_RUNS
    return all((room := room - _size(db, each, room)) > 0 for each in ranges)
